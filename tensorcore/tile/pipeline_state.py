"""The mutable state of a pipeline: its positions among the stages, and in each array."""

from dataclasses import dataclass
from typing import Any, Self

from tensorcore.ptx import tracing
from tensorcore.ptx.tracing import Record, Value, Variable, call
from tensorcore.tile.barriers import PipelineState, advance_state
from tensorcore.tile.global_tile import GlobalArray, GlobalTile


@dataclass(frozen=True, kw_only=True, eq=False)
class StageCounter(Record):
    """A mutable `PipelineState`."""

    stage_count: int
    stage_index: Variable
    phase: Variable

    @classmethod
    def allocate(cls, stage_count: int) -> Self:
        return cls(stage_count=stage_count, stage_index=Variable.allocate(), phase=Variable.allocate())

    def take_state(self, guard: Value | None = None) -> Any:
        """Return the current state, and move to the next one if `guard` holds."""
        state: Any = PipelineState._make((self.stage_index.get(), self.phase.get()))
        next_state = call(advance_state, state, self.stage_count)
        for variable, old, new in zip((self.stage_index, self.phase), state, next_state, strict=True):
            variable.set(new if guard is None else tracing.select(guard, new, old))
        return state


@dataclass(frozen=True, kw_only=True, eq=False)
class Cursor(Record):
    """The next tile to load from one array."""

    array: GlobalArray
    origin: tuple[Variable, ...]
    steps: tuple[Variable, ...]

    def start(self, source: GlobalTile) -> None:
        for axis, step in enumerate(self.array.steps):
            self.origin[axis].set(source.origin[axis])
            self.steps[axis].set(step if axis == source.sequence_axis else 0)

    def take_tile(self, guard: Value) -> GlobalTile:
        """Return the current tile, and move to the next one if `guard` holds."""
        origin = tuple(index.get() for index in self.origin)
        for index, step in zip(self.origin, self.steps, strict=True):
            index.add(tracing.select(guard, step.get(), 0))
        count = tracing.to_int32(1)
        return GlobalTile(block=self.array.block, array=self.array, origin=origin, sequence_axis=None, count=count)
