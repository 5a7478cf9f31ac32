"""Run-time variables and control flow in a traced function."""

import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Literal, Self

from llvmlite import ir
from numba.cuda import cgutils, types

from tensorcore.jit.numba_compat import TypingError
from tensorcore.ptx.language import find_latches, make_loop_metadata
from tensorcore.ptx.tracing.records import Record
from tensorcore.ptx.tracing.values import Integer, Value, cast_value, emit_value, get_trace, use_trace

_NO_UNROLL = "llvm.loop.unroll.disable"
#: Numba's name for a basic block of the bytecode, or `on_edge`'s for a block that precedes one.
_SOURCE_BLOCK_NAME = re.compile(r"B\d+|(true|false|latch)(\.\d+)?")


@dataclass(frozen=True, kw_only=True, eq=False)
class Variable(Record):
    """A mutable int32. It stays in a register if the functions that receive it are inlined."""

    pointer: Value

    @classmethod
    def allocate(cls, initial_value: Integer = 0) -> Self:
        pointer_type = types.CPointer(types.int32)
        variable = cls(pointer=emit_value(pointer_type, lambda builder: cgutils.alloca_once(builder, ir.IntType(32))))
        variable.set(initial_value)
        return variable

    def get(self) -> Value:
        return emit_value(types.int32, lambda builder: builder.load(self.pointer.llvm_value))

    def set(self, value: Integer) -> None:
        if builder := get_trace().builder:
            builder.store(cast_value(value, types.int32).llvm_value, self.pointer.llvm_value)

    def add(self, value: Integer) -> None:
        self.set(self.get() + value)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Execute the enclosed code if `condition` holds. Only a `Variable` carries a result out of it."""
    builder = get_trace().builder
    with builder.if_then(condition.llvm_value) if builder else nullcontext():
        yield


@contextmanager
def loop_while(get_condition: Callable[[], Value]) -> Iterator[None]:
    """Repeat the enclosed code while the condition holds. The loop is never unrolled."""
    if not (builder := get_trace().builder):
        yield
        return
    header, body, end = (builder.append_basic_block(name) for name in ("while", "do", "done"))
    builder.branch(header)
    builder.position_at_end(header)
    builder.cbranch(get_condition().llvm_value, body, end)
    builder.position_at_end(body)
    yield
    builder.branch(header).set_metadata("llvm.loop", make_loop_metadata(builder.module, _NO_UNROLL))
    builder.position_at_end(end)


def get_function_state[State](key: Hashable, create: Callable[[], State]) -> State:
    """Return one result of `create` for the whole calling function. Its code, without branches, runs at the entry."""
    if not (builder := get_trace().builder):
        return create()
    states = vars(builder.function).setdefault("traced_states", {})
    if key not in states:
        with builder.goto_entry_block():
            states[key] = create()
    return states[key]


class _Deferred(ir.instructions.Comment):
    """Edits a function when it is first printed, by which time Numba has lowered all its blocks."""

    def __init__(self, function: ir.Function, edit: Callable[[], None]) -> None:
        super().__init__(function.entry_basic_block, "deferred")
        self.edits = [edit]
        function.entry_basic_block.instructions.insert(0, self)

    def descr(self, lines: list[str]) -> None:
        while self.edits:
            self.edits.pop()()
        super().descr(lines)


def at_function_exit(emit: Callable[[], None]) -> None:
    """Emit instructions, without branches, before each return of the calling function. Each `emit` counts once."""
    trace = get_trace()
    if not (builder := trace.builder):
        return

    def insert_before_returns() -> None:
        for block in builder.function.blocks:
            if isinstance(block.terminator, ir.Ret):
                builder.debug_metadata = block.terminator.metadata.get("dbg")
                with use_trace(trace), builder.goto_block(block):
                    emit()

    get_function_state(emit, lambda: _Deferred(builder.function, insert_before_returns))


def _find_source_branch(block: ir.Block) -> tuple[ir.Block, list[ir.Block]]:
    """Return the next block that ends in a branch of the caller's source, and its successors.

    This skips the branches within one statement, such as those of `enumerate`.
    """
    while True:
        successors = [operand for operand in block.terminator.operands if isinstance(operand, ir.Block)]
        if all(_SOURCE_BLOCK_NAME.fullmatch(successor.name) for successor in successors):
            return block, successors
        block = successors[-1]


@contextmanager
def on_edge(edge: Literal["true", "false", "latch"]) -> Iterator[None]:
    """Execute the enclosed code on one edge of the next branch in the caller's source.

    In `Record.advance`, that branch is the loop's: "true" starts each iteration, "latch" ends it, and "false" exits.
    An unconditional branch has only the "true" edge. Testing the condition again instead would leave branches that
    cost a loop its uniform registers, and would keep the code out of the basic block of the caller's.
    """
    if not (builder := get_trace().builder):
        yield
        return
    header = builder.block
    if header.name.endswith(".if"):  # Its values would not reach the edge.
        raise TypingError("`zip` cannot take an iterator of tc.tile: use `enumerate`, or one pipeline for both arrays")
    first_block = builder.append_basic_block(edge)
    builder.position_at_end(first_block)
    yield
    last_block = builder.block
    builder.unreachable()
    builder.position_at_end(header)

    def split_edge() -> None:
        if edge == "latch":
            successor, predecessors = find_latches(header)
        else:
            branching_block, successors = _find_source_branch(header)
            if len(successors) <= (edge == "false"):
                return
            successor = successors[edge == "false"]
            predecessors = [branching_block]
        for block in predecessors:
            block.terminator.replace_usage(successor, first_block)
        last_block.terminator = ir.Branch(last_block, "br", [successor])
        last_block.instructions[-1] = last_block.terminator
        if edge == "latch":
            last_block.terminator.set_metadata("llvm.loop", make_loop_metadata(builder.module, _NO_UNROLL))

    _Deferred(builder.function, split_edge)
