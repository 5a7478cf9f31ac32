"""The WMMA instructions, bound through `cuda.declare_device`. `tc.wmma` wraps them in typed fragments.

A fragment is an array of 32-bit registers. An `order` is "row" or "col", and a `stride` counts elements.
"""

import functools
from typing import Annotated, Any

from tensorcore.dtypes import ELEMENT_TYPES
from tensorcore.ptx import validation
from tensorcore.ptx.binding import Binding, Op, instruction
from tensorcore.ptx.operands import B32, FLOAT, WIDE, WORD, Operand, Register, reads, writes

Shape = tuple[int, int, int]

_K16_SHAPES = (16, 16, 16), (32, 8, 16), (8, 32, 16)

#: The shapes of each operand type and of each accumulator type, and the accumulator types of each operand type.
OPERAND_SHAPES = {
    "f16": _K16_SHAPES,
    "bf16": _K16_SHAPES,
    "tf32": ((16, 16, 8),),
    "s8": _K16_SHAPES,
    "u8": _K16_SHAPES,
    "b1": ((8, 8, 128),),
}
ACCUMULATOR_SHAPES = {
    "f16": _K16_SHAPES,
    "f32": (*_K16_SHAPES, (16, 16, 8)),
    "s32": (*_K16_SHAPES, (8, 8, 32), (8, 8, 128)),
}
ACCUMULATOR_TYPES = {"f16": ("f16", "f32"), "bf16": ("f32",), "tf32": ("f32",), "s8": ("s32",), "u8": ("s32",)}


def wmma_registers(operand: str, shape: Shape, kind: str) -> int:
    """The number of registers in a fragment of operand "a", "b" or "c"."""
    _check_fragment("wmma_registers", operand, shape, kind)
    m, n, k = shape
    if operand == "c":
        return m * n // (64 if kind == "f16" else 32)
    return 8 if kind == "f16" else (m if operand == "a" else n) * k * ELEMENT_TYPES[kind].bits // 1024


@functools.cache
def wmma_load(operand: str, shape: Shape, kind: str, order: str, space: str = "", binding: Binding = "lto") -> Op:
    """`wmma_load("a", (16, 16, 16), "f16", "row")(fragment, address, stride)`. With no `space`, a generic address.

    PTX: `wmma.load.<operand>.sync.aligned`
    """
    _check_fragment("wmma_load", operand, shape, kind)
    _check_layout("wmma_load", order, space)
    qualifiers = f"{operand}.sync.aligned.{order}.{_format_shape(shape)}{space and '.'}{space}.{kind}"

    @instruction(f"wmma.load.{qualifiers} $fragment, [$address], $stride;", binding=binding)
    def wmma_load(
        fragment: Annotated[Any, writes(wmma_registers(operand, shape, kind), _get_register_class(kind), kind)],
        address: Annotated[Any, _make_address_operand(space)],
        stride: B32,
    ) -> None: ...

    return wmma_load


@functools.cache
def wmma_store(shape: Shape, kind: str, order: str, space: str = "", binding: Binding = "lto") -> Op:
    """`wmma_store((16, 16, 16), "f32", "row")(address, fragment, stride)` writes an accumulator.

    PTX: `wmma.store.d.sync.aligned`
    """
    _check_fragment("wmma_store", "c", shape, kind)
    _check_layout("wmma_store", order, space)
    qualifiers = f"d.sync.aligned.{order}.{_format_shape(shape)}{space and '.'}{space}.{kind}"

    @instruction(f"wmma.store.{qualifiers} [$address], $fragment, $stride;", binding=binding)
    def wmma_store(
        address: Annotated[Any, _make_address_operand(space)],
        fragment: Annotated[Any, reads(wmma_registers("c", shape, kind), _get_register_class(kind), kind)],
        stride: B32,
    ) -> None: ...

    return wmma_store


@functools.cache
def wmma_mma(shape: Shape, kind: str, total: str, a_order: str, b_order: str, binding: Binding = "lto") -> Op:
    """`wmma_mma((16, 16, 16), "f16", "f32", "row", "col")(d, a, b, c)`: a warp sets d = a @ b + c.

    PTX: `wmma.mma.sync.aligned`
    """
    validation.check_choice("wmma_mma", "kind", kind, ACCUMULATOR_TYPES)
    validation.check_choice("wmma_mma", "total", total, ACCUMULATOR_TYPES[kind], f"for kind={kind!r}")
    _check_fragment("wmma_mma", "a", shape, kind)
    for name, order in ("a_order", a_order), ("b_order", b_order):
        validation.check_choice("wmma_mma", name, order, ("row", "col"))
    type_suffix = f"{total}.{total}" if kind == "f16" else f"{total}.{kind}.{kind}.{total}"
    count = wmma_registers("c", shape, total)
    register = _get_register_class(total)

    @instruction(
        f"wmma.mma.sync.aligned.{a_order}.{b_order}.{_format_shape(shape)}.{type_suffix} $d, $a, $b, $c;",
        binding=binding,
    )
    def wmma_mma(
        d: Annotated[Any, writes(count, register, total)],
        a: Annotated[Any, reads(wmma_registers("a", shape, kind), ptx_type=kind)],
        b: Annotated[Any, reads(wmma_registers("b", shape, kind), ptx_type=kind)],
        c: Annotated[Any, reads(count, register, total)],
    ) -> None: ...

    return wmma_mma


def _check_fragment(function: str, operand: str, shape: Shape, kind: str) -> None:
    validation.check_choice(function, "operand", operand, ("a", "b", "c"))
    shapes = ACCUMULATOR_SHAPES if operand == "c" else OPERAND_SHAPES
    validation.check_choice(function, "kind", kind, shapes, f"for operand {operand}")
    validation.check_choice(function, "shape", shape, shapes[kind], f"for kind={kind!r}")


def _check_layout(function: str, order: str, space: str) -> None:
    validation.check_choice(function, "order", order, ("row", "col"))
    validation.check_choice(function, "space", space, ("", "global", "shared", "shared::cta"))


def _format_shape(shape: Shape) -> str:
    return "m{}n{}k{}".format(*shape)


def _get_register_class(kind: str) -> Register:
    return FLOAT if kind == "f32" else WORD


def _make_address_operand(space: str) -> Operand:
    return Operand(WORD if "shared" in space else WIDE)
