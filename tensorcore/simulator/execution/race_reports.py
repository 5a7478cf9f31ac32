"""Builds the `RaceError` for a race or a missing fence, which names both accesses."""

from __future__ import annotations

from typing import NamedTuple

from tensorcore.simulator import errors
from tensorcore.simulator.execution import races, reports, state, wgmma_fences
from tensorcore.simulator.execution.contexts import ClusterContext

RACE_FAULTS = (state.SHARED_RACE, state.GLOBAL_RACE, state.MISSING_PROXY_FENCE, state.MISSING_WGMMA_FENCE)

_WAIT_OPCODES = {
    state.CP_ASYNC_AGENT: "cp.async.wait_group",
    state.BULK_STORE_AGENT: "cp.async.bulk.wait_group",
    state.WGMMA_AGENT: "wgmma.wait_group",
}


class _Conflict(NamedTuple):
    """The descriptions of the faulting access and of the previous one."""

    current: str
    previous_name: str
    previous_location: str
    previous_thread: str  # empty for an asynchronous operation that completes on an mbarrier
    agent_type: int
    is_same_warp: bool
    is_same_cluster: bool


def make_race_error(context: ClusterContext) -> errors.SimulationError:
    if context["fault"] == state.MISSING_WGMMA_FENCE:
        return reports.make_located_error(context, errors.MissingFenceError, _describe_wgmma_fence(context))
    conflict = _decode_conflict(context)
    previous = f"a {conflict.previous_name}{conflict.previous_thread} ({conflict.previous_location})"
    error_type: reports.ErrorType = errors.RaceError
    if context["fault"] == state.MISSING_PROXY_FENCE:
        error_type = errors.MissingFenceError
        message = f"no fence.proxy.async separates this asynchronous {conflict.current} from {previous}: "
        message += "the writer needs one after the write, and before the barrier"
    elif not conflict.is_same_cluster:
        message = f"race: nothing orders this {conflict.current} after {previous}: "
        message += "blocks need atomics, a threadfence and an atomic flag, or a grid barrier"
    elif conflict.agent_type == state.THREAD_AGENT:
        message = f"race: no barrier separates this {conflict.current} from {previous}"
        message += ": lanes of one warp need at least a syncwarp" * conflict.is_same_warp
    else:
        error_type = errors.MissingWaitError
        required_wait = "a wait on that copy's mbarrier"
        if conflict.agent_type in _WAIT_OPCODES:
            required_wait = f"a {_WAIT_OPCODES[conflict.agent_type]}, "
            required_wait += "and then a barrier if another thread executed the wait"
        message = f"this {conflict.current} may come before an asynchronous {conflict.previous_name} has finished "
        message += f"({conflict.previous_location}): it needs {required_wait}"
    return reports.make_located_error(context, error_type, message)


def _decode_conflict(context: ClusterContext) -> _Conflict:
    stamp = context["fault_argument0"]
    address = context["fault_argument1"]
    access, previous_access = divmod(context["fault_argument2"], 2)
    if context["fault"] == state.GLOBAL_RACE:
        location = reports.describe_offset(address, "global", context.launch.global_ranges)
        cluster_index = context["fault_origin"] & state.LOW_32_MASK
    else:
        location = reports.describe_offset(address, "shared", context.launch.shared_ranges)
        cluster_index = context["index"]
    agent_type, warp = divmod((stamp >> races.AGENT_SHIFT) & races.AGENT_MASK, len(context.warps))
    block, thread = reports.get_thread_indices(context, cluster_index, warp, stamp & 31)
    previous_thread = f" by {'the warp of ' * bool(stamp & races.MULTIPLE_LANES)}thread {thread} of block {block}"
    return _Conflict(
        current=f"{reports.ACCESS_NAMES[access]} {location}",
        previous_name=reports.ACCESS_NAMES[previous_access],
        previous_location=reports.describe_location(context, (stamp >> races.PC_SHIFT) & races.PC_MASK),
        previous_thread=previous_thread if agent_type < state.AGENT_TYPE_COUNT else "",
        agent_type=agent_type,
        is_same_warp=warp == context["fault_warp"],
        is_same_cluster=cluster_index == context["index"],
    )


def _describe_wgmma_fence(context: ClusterContext) -> str:
    pc = context["fault_argument0"]
    if pc == wgmma_fences.NO_PREVIOUS_ACCESS:
        return "no wgmma.fence precedes the warpgroup's first wgmma"
    operand = "accumulator" if context["fault_argument1"] else "A fragment"
    location = reports.describe_location(context, pc)
    return f"no wgmma.fence separates this wgmma from an access to a register of its {operand} ({location})"
