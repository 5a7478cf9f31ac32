"""WMMA for your own `@cuda.jit` kernels, after CUDA C++'s `nvcuda::wmma`. All 32 lanes of a warp make each call.

    a = wmma.fragment(wmma.matrix_a, 16, 16, 16, float16, wmma.row_major)
    wmma.load_matrix_sync(a, matrix[row:, k:])

Each function below runs when a kernel is compiled: it checks its arguments' types and returns the code for them.
"""

import functools
from typing import Any, cast

from numba.cuda import types
from numba.cuda.extending import overload

from tensorcore import ptx
from tensorcore.jit.numba_compat import TypingError
from tensorcore.ptx.binding import Function
from tensorcore.ptx.fragments import (
    OPERANDS,
    ORDERS,
    ConstantString,
    FragmentSpec,
    FragmentType,
    fragment,
    get_constant,
)
from tensorcore.ptx.wmma import ACCUMULATOR_TYPES

__all__ = ["fill_fragment", "fragment", "load_matrix_sync", "mma_sync", "store_matrix_sync"]

matrix_a, matrix_b, accumulator = map(ConstantString, OPERANDS)
row_major, col_major = map(ConstantString, ORDERS)
mem_row_major, mem_col_major = map(ConstantString, ORDERS)

_SPACES = "shared", ""  # only a load that names shared memory becomes `ldmatrix`


def _overload_for_kernels(specialize: Function) -> Function:
    @functools.wraps(specialize)
    def stub(*args: Any, **options: Any) -> None:
        raise RuntimeError(f"wmma.{specialize.__name__} can be called only inside a @cuda.jit kernel")

    overload(stub, target="cuda", prefer_literal=True, jit_options={"forceinline": True})(specialize)
    return cast(Function, stub)


@_overload_for_kernels
def fill_fragment(fragment: Any, value: Any) -> Any:
    """Set every element of a fragment, or of an array of fragments."""
    if not isinstance(fragment, FragmentType):
        raise TypingError(f"fill_fragment takes a fragment, not {fragment}")

    def fill(fragment: Any, value: Any) -> Any:
        for index in ptx.unroll(fragment.size):
            fragment.flat[index] = ptx.narrow(ptx.widen(value), fragment)

    return fill


@_overload_for_kernels
def load_matrix_sync(fragment: Any, memory: Any, stride: Any = None, order: Any = None) -> Any:
    """Load the tile at the start of `memory`, a global or shared array such as `a[row:, column:]`.

    An accumulator takes its `order` here, and the default is `row_major`. With no `stride`, `memory` is the matrix
    itself, and the kernel traps unless it is in that order. With a `stride`, the elements between rows (or columns),
    `memory` only marks the start. The start must be aligned to 32 bytes and the stride to 16, and the tile be whole.
    """
    spec = _get_spec("load_matrix_sync", "fragment", fragment)
    order, get_stride = _resolve_layout(spec, memory, stride, order)
    load_shared, load_generic = (
        ptx.wmma_load(OPERANDS[spec.use], spec.shape, spec.ptx_type, order, space) for space in _SPACES
    )

    def load(fragment: Any, memory: Any, stride: Any = None, order: Any = None) -> Any:
        if ptx.is_shared(memory):
            load_shared(fragment, ptx.shared_address(memory), get_stride(memory, stride))
        else:
            load_generic(fragment, ptx.address(memory), get_stride(memory, stride))

    return load


@_overload_for_kernels
def store_matrix_sync(memory: Any, fragment: Any, stride: Any = None, order: Any = None) -> Any:
    """Store an accumulator at the start of `memory`. The arguments are as in `load_matrix_sync`."""
    spec = _get_spec("store_matrix_sync", "fragment", fragment, accumulator)
    order, get_stride = _resolve_layout(spec, memory, stride, order)
    store_shared, store_generic = (ptx.wmma_store(spec.shape, spec.ptx_type, order, space) for space in _SPACES)

    def store(memory: Any, fragment: Any, stride: Any = None, order: Any = None) -> Any:
        if ptx.is_shared(memory):
            store_shared(ptx.shared_address(memory), fragment, get_stride(memory, stride))
        else:
            store_generic(ptx.address(memory), fragment, get_stride(memory, stride))

    return store


@_overload_for_kernels
def mma_sync(d: Any, a: Any, b: Any, c: Any) -> Any:
    """`d = a @ b + c` on tensor cores. `d` may be `c`."""
    d = _get_spec("mma_sync", "d", d, accumulator)
    a = _get_spec("mma_sync", "a", a, matrix_a)
    b = _get_spec("mma_sync", "b", b, matrix_b)
    c = _get_spec("mma_sync", "c", c, accumulator)
    if d != c:
        raise TypingError(f"mma_sync needs accumulators of one type, but d is {d} and c is {c}")
    if not a.shape == b.shape == c.shape:
        raise TypingError(f"mma_sync needs fragments of one shape, not {a}, {b} and {c}")
    if a.element_type != b.element_type:
        raise TypingError(f"mma_sync needs operands of one type, not {a} and {b}")
    if c.ptx_type not in (accumulator_types := ACCUMULATOR_TYPES[a.ptx_type]):
        raise TypingError(f"mma_sync sums products of {a.element_type} in {' or '.join(accumulator_types)}, not in {c}")
    instruction = ptx.wmma_mma(a.shape, a.ptx_type, c.ptx_type, ORDERS[a.order], ORDERS[b.order])

    def mma(d: Any, a: Any, b: Any, c: Any) -> Any:
        instruction(d, a, b, c)

    return mma


def _get_spec(function: str, name: str, argument_type: types.Type, use: str | None = None) -> FragmentSpec:
    if not isinstance(argument_type, FragmentType) or argument_type.counts or use not in (None, argument_type.spec.use):
        raise TypingError(f"{function} takes one {use + ' ' if use else ''}fragment as `{name}`, not {argument_type}")
    return argument_type.spec


def _resolve_layout(spec: FragmentSpec, memory: Any, stride: Any, order: Any) -> tuple[str, ptx.Op]:
    """Return PTX's name for the order, and the device function that returns the stride."""
    if not isinstance(memory, types.Array) or memory.dtype != spec.element_type:
        raise TypingError(f"{spec} needs an array of {spec.element_type}, such as a[row:, column:], not {memory}")
    order = (
        get_constant("order", order, [None, spec.order] if spec.order else [None, *ORDERS]) or spec.order or row_major
    )
    if isinstance(stride, types.Integer):
        return ORDERS[order], _get_explicit_stride
    if isinstance(stride, types.StringLiteral | types.UnicodeType):
        raise TypingError("the third argument is a stride: pass the order by name, as order=wmma.col_major")
    if memory.ndim != 2:
        raise TypingError(f"{memory} is not a matrix, so {spec} needs an integer stride")
    return ORDERS[order], _make_stride_getter(int(order == row_major), spec.element_type.bitwidth // 8)


@ptx.device
def _get_explicit_stride(memory: Any, stride: int) -> int:
    return stride


@functools.cache
def _make_stride_getter(contiguous_axis: int, itemsize: int) -> ptx.Op:
    @ptx.device
    def get_matrix_stride(matrix: Any, stride: None) -> int:
        if matrix.strides[contiguous_axis] != itemsize:
            ptx.trap()  # the matrix is not in the fragment's order, row_major or col_major
        return matrix.strides[1 - contiguous_axis] // itemsize

    return get_matrix_stride
