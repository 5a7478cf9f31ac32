"""The syntax tree of a PTX module."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorcore.dtypes import ELEMENT_TYPES

#: A `Name`, `int`, `FloatLiteral`, `SymbolOffset`, `NegatedPredicate`, `DestinationPair` or `Address`, or a list of
#: them. Decoders unpack it by position.
type Operand = Any
#: A `Variable`, `Label` or `Function`; None for an undeclared name.
type Symbol = Any

FLOAT_BITS = {name: element_type.bits for name, element_type in ELEMENT_TYPES.items() if element_type.is_float}
FLOAT_BITS |= {f"{name}x2": 2 * bits for name, bits in FLOAT_BITS.items() if bits <= 16}
INTEGER_BITS = {f"{prefix}{bits}": bits for prefix in "bsu" for bits in (8, 16, 32, 64)} | {"pred": 1}
TYPE_BITS = INTEGER_BITS | FLOAT_BITS


@dataclass(eq=False)
class Variable:
    """A declaration in any state space, registers included."""

    name: str
    space: str
    size_bytes: int  # 0 for an array of unspecified length
    alignment: int
    item_bytes: int
    count: int | None = None  # of the registers that `name<count>` declares
    initializer: list[Operand] = field(default_factory=list)


@dataclass(eq=False)
class Label:
    name: str
    targets: list[Name] = field(default_factory=list)  # nonempty for a `.branchtargets` list


@dataclass(eq=False)
class Scope:
    parent: Scope | None = None
    symbols: dict[str, Symbol] = field(default_factory=dict)


class Name(NamedTuple):
    """An identifier, with the scope in which it was written."""

    text: str
    scope: Scope

    def resolve(self) -> Symbol:
        """Look up the name in its scope and the enclosing scopes."""
        prefix = self.text.rstrip("0123456789")
        scope: Scope | None = self.scope
        while scope:
            if self.text in scope.symbols:
                return scope.symbols[self.text]
            register_range = scope.symbols.get(prefix + "<>")
            if register_range and prefix != self.text and int(self.text[len(prefix) :][:18]) < register_range.count:
                return register_range
            scope = scope.parent
        return None


class FloatLiteral(NamedTuple):
    """A floating-point literal."""

    bits: int
    width: int


class SymbolOffset(NamedTuple):
    base: Name
    offset: int


class NegatedPredicate(NamedTuple):
    predicate: Name


class DestinationPair(NamedTuple):
    """Two destinations, written `first|second`."""

    first: Operand
    second: Operand


class Address(NamedTuple):
    base: Name | int
    offset: int
    coordinates: list[Operand]  # after a tensor map


class SourceLocation(NamedTuple):
    """A `.loc` directive: a source line, and the call site that it was inlined into."""

    file: int
    line: int
    caller: SourceLocation | None


class Statement(NamedTuple):
    """An instruction. Operands in braces or parentheses are lists."""

    opcode: str
    operands: list[Operand]
    guard: Name | NegatedPredicate | None
    line: int  # in the PTX
    location: SourceLocation | None


@dataclass(eq=False)
class Function:
    name: str
    is_entry: bool
    results: list[Variable]
    parameters: list[Variable]
    directives: dict[str, list[int]]  # such as .maxntid
    body: list[Statement | Label] | None = None


@dataclass
class Module:
    target: str = ""
    functions: list[Function] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)  # in the global, constant and shared spaces
    files: dict[int, str] = field(default_factory=dict)
