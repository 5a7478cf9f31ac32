"""A circular buffer of shared-memory stages that loads sequences of tiles ahead of their use.

| A stage is | With TMA                       | With `cp.async`          | On Turing       |
| filled by  | one thread                     | all threads              | all threads     |
| full at    | its full mbarrier              | its full mbarrier        | a block barrier |
| empty at   | its empty mbarrier, by warps   | a block barrier          | a block barrier |

Without a producer warpgroup, releasing a stage also starts the next load into it.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensorcore import ptx
from tensorcore.ptx import tracing
from tensorcore.ptx.tracing import Integer, Record, Value, Variable, call, when
from tensorcore.runtime.tensor import round_up
from tensorcore.tile.barriers import get_empty_barrier, get_full_barrier
from tensorcore.tile.block import Block, get_lane_index, get_warp_index, sync
from tensorcore.tile.copies import copy_with_threads, issue_tma_load, uses_cp_async, uses_registers, uses_tma
from tensorcore.tile.global_tile import GlobalArray, GlobalTile
from tensorcore.tile.layout import TILE_ALIGNMENT
from tensorcore.tile.multiply import get_overlap_count
from tensorcore.tile.pipeline_state import Cursor, StageCounter
from tensorcore.tile.shared_tile import SharedTile
from tensorcore.tile.validation import describe, require

_MAX_PENDING_GROUPS = 2


@dataclass(frozen=True, kw_only=True, eq=False)
class Pipeline(Record):
    EXPORTS = ("load", "produce", "wait", "release", "consume", "stream", "stage_count")

    block: Block
    stage_count: int
    cursors: tuple[Cursor, ...]
    stages: Value
    barriers: Value
    issuing_warp: Value  # of TMA loads
    writer: StageCounter
    reader: StageCounter
    releaser: StageCounter
    free_count: Variable  # of stages
    queued_count: Variable  # of loads that have not started

    def __str__(self) -> str:
        return describe_pipeline(self.arrays, self.stage_count)

    @property
    def arrays(self) -> list[GlobalArray]:
        return [cursor.array for cursor in self.cursors]

    @property
    def uses_threads(self) -> bool:
        """Whether all threads take part in filling a stage."""
        return not all(map(uses_tma, self.arrays))

    @property
    def has_producer(self) -> bool:
        return self.block.has_producer and not self.uses_threads

    @property
    def cluster_size(self) -> int:
        """The blocks that must release a stage before it is refilled."""
        return max(array.layout.multicast_count for array in self.arrays)

    def load(self, *sources: Any) -> None:
        """Queue a tile or a sequence of tiles for each array. The loads start as stages become free.

        Sequences end with the shortest, and a single tile is repeated beside them. The kernel traps if an earlier
        sequence still has loads that have not started. Where a producer warpgroup fills the stages, this does nothing.
        """
        count = self._check_sources("load", sources)
        if self.has_producer:
            return
        with when(self.queued_count.get() > 0):
            call(ptx.trap)
        self._queue(sources, count)
        with tracing.loop_while(self._can_issue):
            self._issue_next(tracing.convert(True, bool))

    def produce(self, *sources: Any) -> None:
        """The producer warpgroup's `load`. It returns once every load has started. Each pipeline has its own warp."""
        count = self._check_sources("produce", sources)
        if not self.has_producer:
            return
        with when(get_warp_index() == self.issuing_warp):
            self._queue(sources, count)
            with tracing.loop_while(lambda: self.queued_count.get() > 0):
                tiles = [cursor.take_tile(tracing.convert(True, bool)) for cursor in self.cursors]
                self._issue_tma_loads(tiles, self.writer.take_state())
                self.queued_count.add(-1)

    def wait(self) -> SharedTile | tuple[SharedTile, ...]:
        """Wait for the next stage. Return its shared tile, or a tuple of them if the pipeline has several arrays."""
        tiles = self.get_next_tiles()
        state = self.reader.take_state()
        if self.block.is_turing:
            sync()
        else:
            _wait_for_phase(self.block, call(get_full_barrier, self.barriers, state.stage_index), state.phase)
        return tiles

    def release(self) -> None:
        """Free the oldest stage that `wait` returned. The products that read it must be complete."""
        if self.uses_threads:
            sync()
        self.mark_stage_free()
        self.refill()

    def consume(self, count: Any) -> "StageIterator":
        """Iterate over the next `count` stages, waiting for each and releasing it once its products are complete."""
        return StageIterator(
            pipeline=self,
            remaining_count=Variable.allocate(tracing.to_int32(count, "`count`")),
            held_count=Variable.allocate(),
        )

    def stream(self, *sources: Any) -> "StageIterator":
        """`load` the sources, and `consume` them."""
        count = self._check_sources("stream", sources)
        self.load(*sources)
        return self.consume(count)

    def get_next_tiles(self) -> SharedTile | tuple[SharedTile, ...]:
        tiles = self._get_stage_tiles(self.reader.stage_index.get())
        return tiles[0] if len(tiles) == 1 else tiles

    def mark_stage_free(self) -> None:
        """If `uses_threads`, a block barrier must come between the stage's last use and its `refill`."""
        self.free_count.add(1)
        if any(map(uses_tma, self.arrays)):
            barrier = call(get_empty_barrier, self.barriers, self.releaser.take_state().stage_index)
            lane = get_lane_index()
            call(ptx.warp_sync)
            if self.cluster_size > 1:
                remote_barrier = call(ptx.cluster_address, barrier, lane % self.cluster_size)
                call(ptx.mbarrier_arrive_cluster, remote_barrier, guard=lane < self.cluster_size)
            else:
                call(ptx.mbarrier_arrive, barrier, guard=lane == 0)

    def refill(self) -> None:
        """Start the next queued load, if there is one and a stage is free."""
        if self.block.is_turing and self.stage_count == 1:  # Interleaved copies would take too many registers.
            with when(self._can_issue()):
                self._issue_next(tracing.convert(True, bool))
        elif not self.has_producer:
            self._issue_next(self._can_issue())

    def _check_sources(self, method: str, sources: tuple[Any, ...]) -> Integer:
        """Return the length of the sequence."""
        operation = f"pipeline.{method}"
        array_count = len(self.cursors)
        require(len(sources) == array_count, operation, f"{self} takes {array_count} sources, not {len(sources)}")
        for index, (source, array) in enumerate(zip(sources, self.arrays, strict=True)):
            message = f"source {index} must be tiles of {array}, such as array[i, :], not {describe(source)}"
            is_match = isinstance(source, GlobalTile) and source.array.layout == array.layout
            require(is_match and len(source.origin) == len(array.shape), operation, message)
            with when(source.array.address != array.address):
                call(ptx.trap)
        counts = [source.count for source in sources if source.sequence_axis is not None]
        return functools.reduce(tracing.minimum, counts) if counts else 1

    def _queue(self, sources: tuple[GlobalTile, ...], count: Integer) -> None:
        self.queued_count.set(count)
        for cursor, source in zip(self.cursors, sources, strict=True):
            cursor.start(source)

    def _can_issue(self) -> Value:
        return (self.queued_count.get() > 0) & (self.free_count.get() > 0)

    def _get_stage_tiles(self, stage_index: Value) -> tuple[SharedTile, ...]:
        *offsets, stage_bytes = list_stage_offsets(self.arrays)
        stage = self.stages + stage_index * stage_bytes
        return tuple(
            SharedTile(
                block=self.block,
                dtype=array.dtype,
                layout=array.layout.shared_layout,
                is_transposed=array.layout.is_transposed,
                stage_offset=offset,
                address=stage + offset,
            )
            for array, offset in zip(self.arrays, offsets, strict=True)
        )

    def _issue_next(self, guard: Value) -> None:
        """Copies by all threads are predicated, not branched over, so that they interleave with nearby products."""
        state = self.writer.take_state(guard)
        sources = [cursor.take_tile(guard) for cursor in self.cursors]
        for count in self.queued_count, self.free_count:
            count.add(tracing.select(guard, -1, 0))
        if any(map(uses_tma, self.arrays)):
            with when(guard & (get_warp_index() == self.issuing_warp)):
                self._issue_tma_loads(sources, state)
        if not self.uses_threads:
            return
        for source, destination in zip(sources, self._get_stage_tiles(state.stage_index), strict=True):
            if not uses_tma(source.array):
                copy_with_threads(source, destination, guard)
        barrier = call(get_full_barrier, self.barriers, state.stage_index)
        if self.block.is_hopper:
            call(ptx.async_proxy_fence)
        if any(map(uses_cp_async, self.arrays)):
            call(ptx.cp_async_arrive, barrier, guard=guard)
        if any(map(uses_registers, self.arrays)) and not self.block.is_turing:
            call(ptx.mbarrier_arrive, barrier, guard=guard)

    def _issue_tma_loads(self, sources: list[GlobalTile], state: Any) -> None:
        """A whole warp runs this. A branch to one lane would move the enclosing loop out of the uniform registers."""
        destinations = self._get_stage_tiles(state.stage_index)
        copies = [copy for copy in zip(sources, destinations, strict=True) if uses_tma(copy[0].array)]
        barrier = call(get_full_barrier, self.barriers, state.stage_index)
        _wait_for_phase(self.block, call(get_empty_barrier, self.barriers, state.stage_index), state.phase ^ 1)
        is_leader = call(ptx.elect)
        call(ptx.mbarrier_expect, barrier, sum(destination.size_bytes for _, destination in copies), guard=is_leader)
        for source, destination in copies:
            issue_tma_load(source, destination, barrier, is_leader)


def _wait_for_phase(block: Block, barrier: Value, parity: Value) -> None:
    test_phase = ptx.mbarrier_try_wait if block.is_hopper else ptx.mbarrier_test_wait
    with tracing.loop_while(lambda: ~call(test_phase, barrier, parity)):
        pass


def list_stage_offsets(arrays: Sequence[GlobalArray]) -> list[int]:
    """Return the offset of each array's tile in a stage, and then the stage's size."""
    sizes = (round_up(array.layout.shared_layout.size_bytes, TILE_ALIGNMENT) for array in arrays)
    return list(itertools.accumulate(sizes, initial=0))


def describe_pipeline(arrays: Sequence[GlobalArray], stage_count: int) -> str:
    tiles = " and ".join(f"{array.tile_shape[0]}×{array.tile_shape[1]} {array.dtype}" for array in arrays)
    return f"a pipeline with {stage_count} stage{'s' * (stage_count > 1)} of {tiles} tiles"


@dataclass(frozen=True, kw_only=True, eq=False)
class StageIterator(Record):
    """With enough stages, it holds each one into the next iteration, so that the tensor cores do not wait."""

    pipeline: Pipeline
    remaining_count: Variable
    held_count: Variable  # 0 or 1: the stages of earlier iterations that are not released yet

    def advance(self) -> tuple[Value, SharedTile | tuple[SharedTile, ...]]:
        pipeline = self.pipeline
        # A deferred copy by threads starts at the end of an iteration, so with two stages it is needed at once. That
        # costs nothing only on Turing, where it is synchronous.
        is_deferred = pipeline.stage_count > (2 if pipeline.uses_threads and not pipeline.block.is_turing else 1)
        with tracing.on_edge("latch"):
            self.remaining_count.add(-1)
            self._wait_for_products(allow_pending=is_deferred and not pipeline.uses_threads)
            if not is_deferred:
                pipeline.release()
            elif pipeline.uses_threads:
                pipeline.refill()
            else:
                self._release_held_stage()
            self.held_count.set(int(is_deferred))
        with tracing.on_edge("false"):
            self._wait_for_products(allow_pending=False)
            self._release_held_stage()
        with tracing.on_edge("true"):
            pipeline.wait()
            get_overlap_count().set(0)
            if is_deferred and pipeline.uses_threads:
                with when(self.held_count.get() > 0):
                    pipeline.mark_stage_free()
                if not pipeline.block.is_turing:  # There, `wait` is this barrier.
                    sync()
        return self.remaining_count.get() > 0, pipeline.get_next_tiles()

    def _release_held_stage(self) -> None:
        with when(self.held_count.get() > 0):
            self.pipeline.release()

    def _wait_for_products(self, allow_pending: bool) -> None:
        """Wait for every `wgmma`, or only for those of earlier iterations. The count of groups folds to a constant."""
        if not self.pipeline.block.is_hopper:
            return
        max_count = _MAX_PENDING_GROUPS if allow_pending else 0
        pending_count = tracing.minimum(get_overlap_count().get(), max_count)
        for count in range(max_count + 1):
            with when(pending_count == count):
                call(ptx.wgmma_wait, count)
