"""The Numba type behind `tc.wmma`: an array in registers whose type records its operand, shape and layout."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.datamodel.models import ArrayModel
from numba.cuda.extending import intrinsic, register_model, typeof_impl

from tensorcore.dtypes import ELEMENT_TYPES
from tensorcore.jit.numba_compat import (
    Signature,
    TargetContext,
    TypedIntrinsic,
    TypingContext,
    TypingError,
    get_numba_type,
)
from tensorcore.ptx.wmma import ACCUMULATOR_SHAPES, ACCUMULATOR_TYPES, OPERAND_SHAPES, Shape, wmma_registers

#: The PTX type of each Numba type that a fragment can hold.
_OPERAND_TYPES = {get_numba_type(ELEMENT_TYPES[name].dtype): name for name in ACCUMULATOR_TYPES}
_ACCUMULATOR_TYPES = {get_numba_type(ELEMENT_TYPES[name].dtype): name for name in ACCUMULATOR_SHAPES}

OPERANDS = {"matrix_a": "a", "matrix_b": "b", "accumulator": "c"}
ORDERS = {"row_major": "row", "col_major": "col"}


class ConstantString(str):
    """A string that stays a compile-time constant when a kernel reads it from a module."""


typeof_impl.register(ConstantString)(lambda name, context: types.StringLiteral(str(name)))


class FragmentSpec(NamedTuple):
    """The arguments with which a fragment was declared."""

    use: str
    shape: Shape
    element_type: types.Type
    order: str | None

    @property
    def ptx_type(self) -> str:
        return (_ACCUMULATOR_TYPES if self.use == "accumulator" else _OPERAND_TYPES)[self.element_type]

    @property
    def register_count(self) -> int:
        return wmma_registers(OPERANDS[self.use], self.shape, self.ptx_type)

    def __str__(self) -> str:
        parts = self.use, *self.shape, self.element_type, *filter(None, [self.order])
        return f"fragment({', '.join(map(str, parts))})"


class FragmentType(types.Array):
    """The last axis holds this lane's elements, and any others count fragments."""

    def __init__(self, spec: FragmentSpec, counts: tuple[int, ...]) -> None:
        self.spec = spec
        self.counts = counts
        super().__init__(spec.element_type, len(counts) + 1, "C", name=f"{spec}{list(counts) or ''}")

    @property
    def key(self) -> object:
        return self.spec, self.counts

    @property
    def mangling_args(self) -> object:
        return self.name, ()

    def copy(
        self,
        dtype: types.Type | None = None,
        ndim: int | None = None,
        layout: str | None = None,
        readonly: bool | None = None,
    ) -> types.Array:
        """Numba types an indexed array with this: integers select fragments, and anything else gives a plain array."""
        if dtype is None and layout == "C" and ndim and ndim < self.ndim:
            return FragmentType(self.spec, self.counts[self.ndim - ndim :])
        return types.Array(self.dtype, self.ndim, "C").copy(dtype, ndim, layout, readonly)

    def unify(self, context: TypingContext, other: types.Type) -> None:
        """One variable cannot hold fragments of two types."""

    def can_convert_to(self, context: TypingContext, other: types.Type) -> object:
        return None if isinstance(other, FragmentType) else super().can_convert_to(context, other)


register_model(FragmentType)(ArrayModel)


@intrinsic
def fragment(
    context: TypingContext, use: Any, m: Any, n: Any, k: Any, dtype: Any, order: Any = None, count: Any = None
) -> TypedIntrinsic | None:
    """A warp's tile of one operand of an m×n×k product, uninitialized. Every argument is a compile-time constant.

    `use` is `matrix_a`, `matrix_b` or `accumulator`; the first two need an `order`, `row_major` or `col_major`.
    float32 operands are read as tf32. `fragment[i]` is one of this lane's `len(fragment)` elements, in any order.
    With a `count` such as `(2, 4)`, the result is an array of fragments, to be indexed in `ptx.unroll` loops.
    """
    if isinstance(use, types.UnicodeType):  # Numba first tries without the constants' values
        return None
    argument_types = (use, m, n, k, dtype, *(types.none if value is None else value for value in (order, count)))
    use = get_constant("use", use, OPERANDS)
    shape = (get_constant("m", m), get_constant("n", n), get_constant("k", k))
    is_accumulator = use == "accumulator"
    ptx_types = _ACCUMULATOR_TYPES if is_accumulator else _OPERAND_TYPES
    element_type = getattr(dtype, "dtype", dtype)
    counts = get_constant("count", count) or ()
    if element_type not in ptx_types:
        raise TypingError(f"{use} holds {' or '.join(map(str, ptx_types))}, not {element_type}")
    shapes = (ACCUMULATOR_SHAPES if is_accumulator else OPERAND_SHAPES)[ptx_types[element_type]]
    if shape not in shapes:
        raise TypingError(f"{element_type} has the shapes {', '.join(map(str, shapes))}, not {shape}")
    order = get_constant("order", order, [None] if is_accumulator else ORDERS)
    spec = FragmentSpec(use=use, shape=shape, element_type=element_type, order=order)
    return FragmentType(spec, counts if isinstance(counts, tuple) else (counts,))(*argument_types), _allocate_fragment


def get_constant(name: str, argument_type: Any, allowed: Collection[object] | None = None) -> Any:
    """Return the compile-time value of an argument from its Numba type. It must be one of `allowed`."""
    if argument_type is None or isinstance(argument_type, str | types.NoneType | types.Omitted):
        value = getattr(argument_type, "value", argument_type if isinstance(argument_type, str) else None)
    elif isinstance(argument_type, types.BaseTuple):
        value = tuple(get_constant(name, item) for item in argument_type)
    elif isinstance(argument_type, types.Literal):
        value = argument_type.literal_value
    else:
        raise TypingError(f"`{name}` must be a compile-time constant, not a variable {argument_type}")
    if allowed is not None and value not in allowed:
        raise TypingError(f"`{name}` must be {' or '.join(map(str, allowed))}, not {value}")
    return value


def _allocate_fragment(
    context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
) -> ir.Value:
    fragment_type = signature.return_type
    register_count = fragment_type.spec.register_count
    itemsize = fragment_type.dtype.bitwidth // 8
    shape = (*fragment_type.counts, register_count * 4 // itemsize)
    register_type = ir.FloatType() if fragment_type.spec.ptx_type == "f32" else ir.IntType(32)
    storage = cgutils.alloca_once(
        builder, ir.ArrayType(register_type, math.prod(fragment_type.counts) * register_count)
    )
    array = context.make_array(fragment_type)(context, builder)
    int64 = ir.IntType(64)
    context.populate_array(
        array,
        data=builder.bitcast(storage, array.data.type),
        shape=[int64(size) for size in shape],
        strides=[int64(math.prod(shape[axis + 1 :]) * itemsize) for axis in range(len(shape))],
        itemsize=int64(itemsize),
        meminfo=None,
    )
    return array._getvalue()
