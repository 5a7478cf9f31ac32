"""Declares a pipeline: its stage count, its shared memory and its barriers."""

from typing import Any

from tensorcore import ptx
from tensorcore.ptx import tracing
from tensorcore.ptx.tracing import Variable, call, traced, when
from tensorcore.tile.barriers import STAGE_BARRIER_BYTES, get_empty_barrier, get_full_barrier
from tensorcore.tile.block import Block, allocate_shared, get_thread_index
from tensorcore.tile.copies import uses_cp_async, uses_registers, uses_tma
from tensorcore.tile.global_tile import GlobalArray
from tensorcore.tile.layout import TILE_ALIGNMENT
from tensorcore.tile.pipeline_state import Cursor, StageCounter
from tensorcore.tile.pipelines import Pipeline, describe_pipeline, list_stage_offsets
from tensorcore.tile.specialization import get_role_state
from tensorcore.tile.transfers import get_max_staging_bytes
from tensorcore.tile.validation import check_constant, describe, require

_MAX_STAGE_COUNT = 16
_MAX_DEFAULT_STAGE_COUNT = 4
_PRODUCER_WARP_COUNT = 4


@traced
def pipeline(*arrays: Any, stage_count: Any = None) -> Pipeline:
    """Declare a pipeline whose stages each hold one tile of each array. All threads call this once, outside loops.

    By default it has as many stages, up to 4, as fit in shared memory beside the staging buffers of `store`.
    """
    require(arrays, "pipeline", "expected at least one TiledArray")
    for array in arrays:
        require(isinstance(array, GlobalArray), "pipeline", f"expected a TiledArray, not {describe(array)}")
        require(1 not in array.tile_shape, "pipeline", f"cannot hold {array}: read a row or a column with tile.load")
    block: Block = arrays[0].block
    stage_bytes = list_stage_offsets(arrays)[-1]
    if stage_count is None:
        reserved_bytes = 0 if block.is_turing else get_max_staging_bytes(block) + TILE_ALIGNMENT
        available_bytes = block.max_shared_bytes // block.min_blocks_per_sm - reserved_bytes
        stage_count = min(max(available_bytes // stage_bytes, 1), _MAX_DEFAULT_STAGE_COUNT)
    check_constant("pipeline", "stage_count", stage_count, range(1, _MAX_STAGE_COUNT + 1))
    roles = get_role_state()
    require(not roles.has_split_roles, "pipeline", "declare every pipeline before calling tile.is_producer")
    has_warp = roles.pipeline_count < _PRODUCER_WARP_COUNT or not block.options.warp_specialized
    require(has_warp, "pipeline", f"a warp-specialized kernel has at most {_PRODUCER_WARP_COUNT} pipelines")
    description = describe_pipeline(arrays, stage_count)
    stages = allocate_shared(stage_count * stage_bytes, TILE_ALIGNMENT, description)
    barrier_bytes = stage_count * STAGE_BARRIER_BYTES
    first_warp = block.warp_count if block.has_producer and all(map(uses_tma, arrays)) else block.warp_count - 4
    result = Pipeline(
        block=block,
        stage_count=stage_count,
        cursors=tuple(
            Cursor(
                array=array,
                origin=tuple(Variable.allocate() for _ in array.shape),
                steps=tuple(Variable.allocate() for _ in array.shape),
            )
            for array in arrays
        ),
        stages=stages,
        barriers=stages if block.is_turing else allocate_shared(barrier_bytes, 8, f"the barriers of {description}"),
        issuing_warp=tracing.to_int32(first_warp + roles.pipeline_count % _PRODUCER_WARP_COUNT),
        writer=StageCounter.allocate(stage_count),
        reader=StageCounter.allocate(stage_count),
        releaser=StageCounter.allocate(stage_count),
        free_count=Variable.allocate(stage_count),
        queued_count=Variable.allocate(),
    )
    roles.pipeline_count += 1
    if not block.is_turing:
        _initialize_barriers(result)
    return result


def _initialize_barriers(pipeline: Pipeline) -> None:
    arrival_count = int(any(map(uses_tma, pipeline.arrays)))
    for predicate in uses_cp_async, uses_registers:
        arrival_count += any(map(predicate, pipeline.arrays)) * pipeline.block.thread_count
    warp_count = pipeline.block.warp_count * pipeline.cluster_size
    with when(get_thread_index() == 0):
        for stage_index in range(pipeline.stage_count):
            call(ptx.mbarrier_init, call(get_full_barrier, pipeline.barriers, stage_index), arrival_count)
            call(ptx.mbarrier_init, call(get_empty_barrier, pipeline.barriers, stage_index), warp_count)
        for array in filter(uses_tma, pipeline.arrays):
            call(ptx.tma_prefetch_map, array.load_map)
    if pipeline.block.is_hopper:
        call(ptx.mbarrier_init_fence)
    if pipeline.cluster_size > 1:
        _sync_cluster()
        tracing.at_function_exit(_sync_cluster)  # Other blocks may still arrive at this one's barriers.
    else:
        call(ptx.barrier_sync, 0, pipeline.block.launched_thread_count)


def _sync_cluster() -> None:
    call(ptx.cluster_arrive_relaxed)
    call(ptx.cluster_wait)
