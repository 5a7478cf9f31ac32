"""Warp specialization on Hopper: a producer warpgroup, and consumer warpgroups that alternate on the tensor cores."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorcore import ptx
from tensorcore.ptx import tracing
from tensorcore.ptx.tracing import Record, Value, call, traced, when
from tensorcore.tile.block import CONSUMER_BARRIER, WARPGROUP_THREADS, Block, get_block, get_warp_index
from tensorcore.tile.validation import check_constant

_REGISTERS_PER_SM = 65536
_MAX_CONSUMER_REGISTERS = 240
_FIRST_ORDERED_BARRIER = CONSUMER_BARRIER + 1


@dataclass
class RoleState:
    """What the calling function has compiled so far."""

    pipeline_count: int = 0
    has_split_roles: bool = False


def get_role_state() -> RoleState:
    return tracing.get_function_state("roles", RoleState)


@traced
def is_producer() -> Value:
    """Whether this thread is in the producer warpgroup, whose registers go to the others. False where there is none.

    Call it once, in an `if`, after the pipelines are declared. The producer's branch must end the kernel.
    """
    block = get_block()
    get_role_state().has_split_roles = True
    if not block.has_producer:
        return tracing.convert(False, np.bool_)
    result = get_warp_index() >= block.warp_count
    thread_count = block.launched_thread_count
    initial_count = _REGISTERS_PER_SM // (thread_count * block.min_blocks_per_sm) // 8 * 8
    producer_count = block.options.producer_registers
    consumer_count = (initial_count * thread_count - producer_count * WARPGROUP_THREADS) // block.thread_count // 8 * 8
    if producer_count < initial_count < _MAX_CONSUMER_REGISTERS:
        # The assembler drops `setmaxnreg` if the two roles share any code after it. One test folds away on each edge.
        adjustments = [
            (result, ptx.release_registers, producer_count),
            (~result, ptx.claim_registers, min(consumer_count, _MAX_CONSUMER_REGISTERS)),
        ]
        for edge in "true", "false":
            with tracing.on_edge(edge):
                for has_role, instruction, register_count in adjustments:
                    with when(has_role):
                        call(instruction, register_count)
            adjustments.reverse()
    return result


@dataclass(frozen=True, kw_only=True, eq=False)
class OrderedBarrier(Record):
    """One named barrier for each consumer warpgroup, at which the previous warpgroup arrives."""

    EXPORTS = ("wait", "arrive")

    block: Block
    is_enabled: bool
    warpgroup_index: Value

    @property
    def warpgroup_count(self) -> int:
        return self.block.thread_count // WARPGROUP_THREADS

    def wait(self) -> None:
        """Wait until the previous warpgroup has called `arrive`."""
        if self.is_enabled:
            call(ptx.barrier_sync, self.warpgroup_index + _FIRST_ORDERED_BARRIER, 2 * WARPGROUP_THREADS)

    def arrive(self) -> None:
        """Let the next warpgroup pass its `wait`."""
        if self.is_enabled:
            next_index = (self.warpgroup_index + 1) % self.warpgroup_count
            call(ptx.barrier_arrive, next_index + _FIRST_ORDERED_BARRIER, 2 * WARPGROUP_THREADS)


@traced
def ordered_barrier(enabled: Any = True) -> OrderedBarrier:
    """Declare the barrier that lets consumer warpgroups through `wait()` in rotation, each after an `arrive()`.

    Around products, it overlaps one warpgroup's elementwise work with another's tensor-core work ("ping-pong").
    A kernel has at most one. It does nothing unless it is `enabled` and there is a producer warpgroup.
    """
    check_constant("ordered_barrier", "enabled", enabled, range(2))
    block = get_block()
    # Without a producer, a warpgroup that refills a pipeline would wait for one that waits at this barrier.
    is_enabled = bool(enabled) and block.has_producer and block.thread_count > WARPGROUP_THREADS
    barrier = OrderedBarrier(block=block, is_enabled=is_enabled, warpgroup_index=get_warp_index() >> 2)
    with when(barrier.warpgroup_index == barrier.warpgroup_count - 1):
        barrier.arrive()
    return barrier
