"""The mbarriers of a circular buffer of stages. A full barrier counts the bytes loaded, an empty one the consumers."""

from typing import NamedTuple

from numba import int32

from tensorcore import ptx

STAGE_BARRIER_BYTES = 16


class PipelineState(NamedTuple):
    stage_index: int
    phase: int  # the parity of its mbarriers


@ptx.device
def make_initial_state() -> PipelineState:
    return PipelineState(int32(0), int32(0))


@ptx.device
def advance_state(state: PipelineState, stage_count: int) -> PipelineState:
    wraps = int32(state.stage_index + 1) == stage_count
    return PipelineState(int32(0 if wraps else state.stage_index + 1), int32(state.phase ^ wraps))


@ptx.device
def get_full_barrier(smem_base: int, stage_index: int) -> int:
    return int32(smem_base + STAGE_BARRIER_BYTES * stage_index)


@ptx.device
def get_empty_barrier(smem_base: int, stage_index: int) -> int:
    return int32(smem_base + STAGE_BARRIER_BYTES * stage_index + 8)
