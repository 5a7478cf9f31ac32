"""The constants of the timing model for each simulated GPU.

The values here are initial ones. `python -m experiments.timing --fit` adjusts them to the times of its microbenchmarks,
and writes the result to `fitted_parameters.json`, which takes precedence.
"""

import functools
import json
from dataclasses import dataclass, replace
from pathlib import Path

from tensorcore.target import KIB

FITTED_PATH = Path(__file__).with_name("fitted_parameters.json")
FITTED_FORMAT = {"format": "tensorcore.timing_parameters", "version": 1}


@dataclass(frozen=True, kw_only=True)
class TimingParameters:
    """The defaults are an H100 SXM's. A latency is in cycles. An interval is the cycles that a unit is occupied."""

    # From data sheets and the CUDA programming guide. These intervals are for one warp on one of four schedulers.
    clock_hertz: float = 1.98e9
    fp32_interval: float = 1
    integer_interval: float = 2
    fp64_interval: float = 2
    special_function_interval: float = 8
    fp64_mma_operations_per_cycle: float = 256
    fp32_accumulation_factor: float = 1  # the time of an `mma` with fp32 accumulators, relative to fp16 ones
    l1_bytes: float = 256 * KIB  # shared memory included
    l2_bytes: float = 50 * KIB * KIB

    # Peak rates measured on an H100. The operations are on fp16, for one multiprocessor.
    mma_operations_per_cycle: float = 2510
    wgmma_operations_per_cycle: float = 3550
    binary_xor_factor: float = 7  # the time of a 1-bit `mma` with XOR, relative to one with AND
    dram_bytes_per_second: float = 3.0e12

    # Approximate: typical values for the architecture, which only a fit confirms.
    arithmetic_latency: float = 4
    uniform_interval: float = 2  # of the integer unit for values that are equal in all lanes
    uniform_latency: float = 6
    fp64_latency: float = 8
    special_function_latency: float = 18
    branch_latency: float = 10
    instruction_fetch_latency: float = 1.5  # for each instruction, the first time that a multiprocessor executes it
    mma_latency: float = 24
    wgmma_latency: float = 60
    barrier_latency: float = 24
    mbarrier_latency: float = 40
    cluster_latency: float = 200  # of a barrier or an access to another block's shared memory
    grid_barrier_latency: float = 2200
    fence_latency: float = 500
    shared_latency: float = 24
    l1_latency: float = 33
    l2_latency: float = 270
    dram_latency: float = 560
    tma_latency: float = 300  # in addition to that of L2
    shared_interval: float = 1  # for each transaction of 128 bytes
    l1_line_interval: float = 1  # for each cache line of a request
    tma_row_interval: float = 1.5
    tma_im2col_row_interval: float = 3
    shared_atomic_interval: float = 2
    global_atomic_interval: float = 2  # for each update of one sector
    atomic_unit_count: float = 64  # sectors that L2 updates concurrently
    load_bytes_per_cycle: float = 64  # from L2 to one multiprocessor
    store_bytes_per_cycle: float = 32
    l2_load_bytes_per_cycle: float = 2900  # for all multiprocessors
    l2_store_bytes_per_cycle: float = 1900
    lone_load_factor: float = 1  # the cost in L2 of a request for a single sector, relative to other sectors
    lone_store_factor: float = 1
    l2_merge_factor: float = 3  # the most requests for one whole line that cost as much as one
    l2_partial_merge_factor: float = 2  # the same for a TMA row that is aligned only to a sector
    l2_resident_fraction: float = 0.6  # of L2: a launch with no more data has no misses, and with twice that no hits
    block_interval: float = 130  # between two blocks that start on one multiprocessor
    block_latency: float = 300  # from the exit of a block to the start of its successor
    launch_seconds: float = 1.1e-6  # between two kernels in a CUDA graph
    dependent_launch_seconds: float = 0.7e-6  # the same with programmatic dependent launch
    prologue_overlap_seconds: float = 1.5e-6  # that such a kernel runs before the previous one ends


_H100 = TimingParameters()
_A100 = replace(
    _H100,
    clock_hertz=1.41e9,
    fp32_interval=2,
    fp64_interval=4,
    fp64_mma_operations_per_cycle=128,
    l1_bytes=192 * KIB,
    l2_bytes=40 * KIB * KIB,
    mma_operations_per_cycle=2048,
    binary_xor_factor=1,
    dram_bytes_per_second=1.4e12,  # 90% of the data sheet's, as on the H100
    dram_latency=470,
    launch_seconds=1.5e-6,
)
_INITIAL_PARAMETERS = {
    "h100": _H100,
    "h200": replace(_H100, dram_bytes_per_second=4.3e12),
    "a100": _A100,
    "ada": replace(
        _A100,
        clock_hertz=2.52e9,
        fp32_interval=1,
        fp64_interval=64,
        fp64_latency=50,
        fp64_mma_operations_per_cycle=4,
        fp32_accumulation_factor=2,
        l1_bytes=128 * KIB,
        l2_bytes=72 * KIB * KIB,
        mma_operations_per_cycle=1024,
        dram_bytes_per_second=0.91e12,
        dram_latency=540,
        l2_load_bytes_per_cycle=1900,
        l2_store_bytes_per_cycle=1250,
        l2_merge_factor=1,
        launch_seconds=1.1e-6,
    ),
    "t4": replace(
        _A100,
        clock_hertz=1.59e9,
        fp64_interval=64,
        fp64_latency=50,
        l1_bytes=96 * KIB,
        l2_bytes=4 * KIB * KIB,
        mma_operations_per_cycle=1024,
        dram_bytes_per_second=0.27e12,
        l2_latency=190,
        shared_interval=2,
        l1_line_interval=2,
        atomic_unit_count=32,
        load_bytes_per_cycle=32,
        l2_load_bytes_per_cycle=800,
        l2_store_bytes_per_cycle=800,
        l2_merge_factor=1,
        launch_seconds=2e-6,
    ),
}
#: GPUs that differ only in their DRAM, so that the fit of either serves both.
_SIBLINGS = {"h100": "h200", "h200": "h100"}


def get_initial_parameters(gpu: str) -> TimingParameters:
    return _INITIAL_PARAMETERS[gpu]


def load_fitted_values() -> dict[str, dict[str, float]]:
    """Return the fitted values by GPU and by parameter."""
    document = json.loads(FITTED_PATH.read_text())
    if {key: document.get(key) for key in FITTED_FORMAT} != FITTED_FORMAT:
        raise ValueError(f"{FITTED_PATH} does not have the format {FITTED_FORMAT}")
    return dict(document["gpus"])


@functools.cache
def get_parameters(gpu: str) -> TimingParameters:
    fitted = load_fitted_values()
    sibling_values = fitted.get(_SIBLINGS.get(gpu, gpu), {})
    values = {name: value for name, value in sibling_values.items() if name != "dram_bytes_per_second"}
    return replace(get_initial_parameters(gpu), **values | fitted.get(gpu, {}))
