"""The interface of a decoder: the `Instruction` that it reads, and the `Assembler` that collects its micro-ops."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensorcore.simulator.execution import lanewise, state
from tensorcore.simulator.execution.dataflow import Dataflow
from tensorcore.simulator.execution.memory_layout import MemoryLayout, encode_literal, round_up
from tensorcore.simulator.execution.native import CompiledFunction, Handler
from tensorcore.simulator.execution.special_registers import SPECIAL_REGISTERS
from tensorcore.simulator.execution.syntax import (
    FLOAT_BITS,
    TYPE_BITS,
    FloatLiteral,
    Function,
    Label,
    Name,
    NegatedPredicate,
    Operand,
    Statement,
    SymbolOffset,
    Variable,
)


class UnsupportedFormError(Exception):
    """A decoder does not implement this form of its instruction. `Program` adds the opcode and the line."""


class RegisterSlot(NamedTuple):
    """A register of the simulated warp, by its offset in bytes."""

    offset: int


class Instruction:
    """A statement whose modifiers a decoder consumes. An unconsumed modifier makes it unsupported."""

    def __init__(self, statement: Statement, name: str) -> None:
        self.name = name
        self.operands = statement.operands
        self.modifiers = statement.opcode[len(name) :].split(".")[1:]

    def take(self, options: Collection[str], default: str = "") -> str:
        """Consume and return the first modifier that is in `options`, or return `default`."""
        for modifier in self.modifiers:
            if modifier in options:
                self.modifiers.remove(modifier)
                return modifier
        return default

    def require(self, options: Collection[str]) -> str:
        if not (modifier := self.take(options)):
            raise UnsupportedFormError(f"expected one of .{', .'.join(options)}")
        return modifier

    def take_flag(self, modifier: str) -> bool:
        return bool(self.take((modifier,)))

    def ignore(self, *options: str) -> None:
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in options]


Decoder = Callable[["Assembler", Instruction], None]
DECODERS: dict[tuple[str, bool], tuple[Decoder, int]] = {}  # by name, and whether the types are floating-point


def register_decoder(*names: str, is_float: bool | None = None, min_sm: int = 0) -> Callable[[Decoder], Decoder]:
    """Register a decoder for the opcodes that start with one of `names`, on sm_`min_sm` and later.

    `is_float` restricts it to instructions with, or without, a floating-point type.
    """

    def register(decoder: Decoder) -> Decoder:
        for has_float_type in (False, True) if is_float is None else (is_float,):
            DECODERS.update({(name, has_float_type): (decoder, min_sm) for name in names})
        return decoder

    return register


@dataclass(eq=False)
class Frame:
    """A function at one call depth. Each has its own micro-ops, registers and local memory, so no stack is needed."""

    function: Function
    depth: int
    start: Label = field(default_factory=lambda: Label("start"))


class BranchTarget(NamedTuple):
    """A label in a frame, which links to a program counter."""

    frame: Frame
    label: Label


#: A callable takes the GPU's name. An array links to its address.
type Argument = int | RegisterSlot | BranchTarget | np.ndarray | Callable[[str], np.ndarray]


class UnlinkedOp(NamedTuple):
    """A micro-op before linking resolves its arguments to integers."""

    handler: Handler | None  # None for a branch
    arguments: tuple[Argument, ...]
    lane_mask: int
    guard: tuple[RegisterSlot, bool] | None  # and whether it is negated
    instrumentation: str  # "races" or "counts" if the micro-op serves only that option, else empty
    statement: Statement


class Assembler:
    def __init__(self, layout: MemoryLayout, entry: Function) -> None:
        self.layout = layout
        self.ops: list[UnlinkedOp] = []
        self.slots: dict[Hashable, RegisterSlot] = {}
        self.constants: dict[RegisterSlot, int] = {}
        self.special_registers = {name: self.get_slot(name) for name in state.CLUSTER_REGISTERS}
        self.labels: dict[BranchTarget, int] = {}
        self.frame = Frame(function=entry, depth=0)
        self.frames = [self.frame]
        self.local_offsets: dict[tuple[Frame, Variable], int] = {}
        self.local_bytes = 0
        self.granule_bytes = 16  # the narrowest shared-memory access
        self.features: set[str] = set()
        self.min_sm = 0
        self.guard: tuple[RegisterSlot, bool] | None = None
        self.temporary_count = 0
        self.statement: Statement
        self.dataflow: Dataflow  # of the current frame

    def begin_statement(self, statement: Statement) -> None:
        self.statement = statement
        self.temporary_count = 0
        self.min_sm = 0
        self.guard = None
        if isinstance(statement.guard, NegatedPredicate):
            self.guard = self.get_source(statement.guard.predicate), True
        elif statement.guard:
            self.guard = self.get_source(statement.guard), False

    def require_sm(self, min_sm: int) -> None:
        """Record that the current instruction needs sm_`min_sm` or later."""
        self.min_sm = max(self.min_sm, min_sm)

    def get_slot(self, key: Hashable) -> RegisterSlot:
        if key not in self.slots:
            self.slots[key] = RegisterSlot(len(self.slots) * state.REGISTER_BYTES)
        return self.slots[key]

    def allocate_temporary(self) -> RegisterSlot:
        """Return a register that is live until the end of the current instruction."""
        self.temporary_count += 1
        return self.get_slot(("temporary", self.temporary_count))

    def get_constant(self, value: int) -> RegisterSlot:
        value = (value + 2**63) % 2**64 - 2**63
        slot = self.get_slot(("constant", value))
        self.constants[slot] = value
        return slot

    def get_special_register(self, name: str) -> RegisterSlot:
        return self.special_registers.setdefault(name, self.get_slot(name))

    def get_register_key(self, name: Name) -> Hashable:
        """Return the key that identifies register `name` in the current frame."""
        return self.frame, name.resolve(), name.text

    def get_destination(self, operand: Operand) -> RegisterSlot:
        """Return the register that a destination operand names."""
        if not isinstance(operand, Name):
            raise ValueError("expected a register")
        if operand.text == "_":
            return self.allocate_temporary()
        if getattr(operand.resolve(), "space", None) != "reg":
            raise ValueError(f"{operand.text} is not a declared register")
        return self.get_slot(self.get_register_key(operand))

    def get_source(self, operand: Operand, ptx_type: str = "b64") -> RegisterSlot:
        """Return a register with the value of `operand`. A literal is encoded as `ptx_type`."""
        if isinstance(operand, NegatedPredicate):
            return self.compute(lanewise.invert, self.get_source(operand.predicate))
        if isinstance(operand, int) and ptx_type in ("f32", "f64"):
            operand = FloatLiteral(bits=int(np.float64(operand).view(np.uint64)), width=64)
        if isinstance(operand, int | FloatLiteral):
            return self.get_constant(encode_literal(operand, FLOAT_BITS.get(ptx_type, TYPE_BITS[ptx_type])))
        base, offset = (
            self.resolve_address(*operand) if isinstance(operand, SymbolOffset) else self.resolve_address(operand, 0)
        )
        return self.compute(lanewise.add, base, offset) if offset else base

    def get_sources(self, operands: list[Operand], ptx_type: str = "b64") -> list[RegisterSlot]:
        return [self.get_source(operand, ptx_type) for operand in operands]

    def resolve_address(self, name: Operand, offset: int) -> tuple[RegisterSlot, int]:
        """Resolve `name + offset` to a base register and a constant offset."""
        if isinstance(name, int):
            return self.get_constant(name + offset), 0
        if not isinstance(name, Name):
            raise ValueError("expected a register, a variable or an integer")
        variable = name.resolve()
        if variable is None and name.text == "WARP_SZ":
            return self.get_constant(32 + offset), 0
        if variable is None and name.text in (*state.CLUSTER_REGISTERS, *SPECIAL_REGISTERS):
            return self.get_special_register(name.text), offset
        if variable is None:
            raise UnsupportedFormError(f"{name.text} is neither declared nor a supported special register")
        if not isinstance(variable, Variable):
            raise UnsupportedFormError(f"it takes the address of {name.text}")
        if variable.space == "reg":
            return self.get_slot(self.get_register_key(name)), offset
        if variable.space == "local":
            if (self.frame, variable) not in self.local_offsets:
                start = round_up(self.local_bytes, variable.alignment)
                self.local_offsets[self.frame, variable] = start
                self.local_bytes = start + variable.size_bytes
            return self.get_constant(self.local_offsets[self.frame, variable] + offset), 0
        if variable not in self.layout.offsets:
            raise UnsupportedFormError(f"it takes the address of {name.text}, a device function's parameter")
        offset += self.layout.offsets[variable]
        if variable.space in ("shared", "param"):
            return self.get_special_register(f"{variable.space} base"), offset
        return self.get_constant(offset), 0

    def get_label(self, operand: Operand) -> BranchTarget:
        if not (isinstance(operand, Name) and isinstance(operand.resolve(), Label)):
            raise ValueError("expected a defined label")
        return BranchTarget(frame=self.frame, label=operand.resolve())

    def emit(
        self, handler: Handler | None, *arguments: Argument, lane_mask: int = state.ALL_LANES, instrumentation: str = ""
    ) -> None:
        """Append a micro-op. An integer argument for a `Register` parameter becomes a constant register."""
        parameter_types = handler.parameter_types[2:] if handler else ["int"]
        values = tuple(
            self.get_constant(value) if parameter_type == "Register" and isinstance(value, int) else value
            for parameter_type, value in zip(parameter_types, arguments, strict=True)
        )
        if any(
            (parameter_type == "Register") != isinstance(value, RegisterSlot)
            for parameter_type, value in zip(parameter_types, values, strict=True)
        ):
            raise ValueError("an operand has the wrong type")
        self.ops.append(
            UnlinkedOp(
                handler=handler,
                arguments=values,
                lane_mask=lane_mask,
                guard=self.guard,
                instrumentation=instrumentation,
                statement=self.statement,
            )
        )

    def compute(
        self, operation: CompiledFunction, *sources: RegisterSlot | int, out: RegisterSlot | None = None
    ) -> RegisterSlot:
        """Emit a micro-op that applies the scalar `operation` to each lane, and return its destination."""
        out = out or self.allocate_temporary()
        self.emit(lanewise.make_handler(operation), out, *lanewise.pad_sources(operation, sources))
        return out

    @contextmanager
    def guard_with(self, predicate: RegisterSlot) -> Iterator[None]:
        """Guard the micro-ops emitted in this context by `predicate` and the instruction's own guard."""
        outer_guard = self.guard
        if outer_guard:
            self.guard = None
            outer_predicate = self.compute(lanewise.invert, outer_guard[0]) if outer_guard[1] else outer_guard[0]
            predicate = self.compute(lanewise.bitwise_and, outer_predicate, predicate)
        self.guard = predicate, False
        yield
        self.guard = outer_guard
