"""LLVM intrinsics for handlers: raw memory access, bit casts and 32-lane vector operations."""

import sys
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from tensorcore.simulator.execution.native import INT64, INT64_POINTER, CompiledFunction

type TypedIntrinsic = tuple[Signature, Callable[..., ir.Value]]

_INT = types.int64
_DOUBLE = types.float64
_SINGLE = types.float32
_WARP_VECTOR = ir.VectorType(INT64, 32)
_INT1 = ir.IntType(1)
_INT8 = ir.IntType(8)
_INT32 = ir.IntType(32)


def _define_intrinsic(
    result: types.Type, *parameters: types.Type
) -> Callable[[Callable[..., ir.Value]], CompiledFunction]:
    """Return a decorator that makes an intrinsic of this signature from `emit(builder, *values)`."""

    def decorate(emit: Callable[..., ir.Value]) -> CompiledFunction:
        def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, values: list[ir.Value]) -> ir.Value:
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.void else value

        typed_intrinsic = result(*parameters), generate
        typers = (
            lambda _: typed_intrinsic,
            lambda _, a: typed_intrinsic,
            lambda _, a, b: typed_intrinsic,
            lambda _, a, b, c: typed_intrinsic,
        )
        return intrinsic(typers[len(parameters)])

    return decorate


def _call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    llvm_type = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, llvm_type, f"llvm.{name}"), values)


def _cast_to_pointer(builder: ir.IRBuilder, address: ir.Value, llvm_type: ir.Type) -> ir.Value:
    return builder.inttoptr(address, llvm_type.as_pointer())


shift_right_logical = _define_intrinsic(_INT, _INT, _INT)(lambda b, x, count: b.lshr(x, count))
divide_unsigned = _define_intrinsic(_INT, _INT, _INT)(lambda b, x, y: b.udiv(x, y))
popcount = _define_intrinsic(_INT, _INT)(lambda b, x: b.ctpop(x))
reverse_bits = _define_intrinsic(_INT, _INT)(lambda b, x: b.bitreverse(x))
find_first_set = _define_intrinsic(_INT, _INT)(lambda b, x: b.cttz(x, _INT1(0)))
bit_length = _define_intrinsic(_INT, _INT)(lambda b, x: b.sub(INT64(64), b.ctlz(x, _INT1(0))))

as_double = _define_intrinsic(_DOUBLE, _INT)(lambda b, x: b.bitcast(x, ir.DoubleType()))
get_double_bits = _define_intrinsic(_INT, _DOUBLE)(lambda b, x: b.bitcast(x, INT64))
as_single = _define_intrinsic(_SINGLE, _INT)(lambda b, x: b.bitcast(b.trunc(x, _INT32), ir.FloatType()))
get_single_bits = _define_intrinsic(_INT, _SINGLE)(lambda b, x: b.zext(b.bitcast(x, _INT32), INT64))
fma_double = _define_intrinsic(_DOUBLE, _DOUBLE, _DOUBLE, _DOUBLE)(
    lambda b, *x: _call_llvm(b, "fma.f64", x[0].type, *x)
)
fma_single = _define_intrinsic(_SINGLE, _SINGLE, _SINGLE, _SINGLE)(
    lambda b, *x: _call_llvm(b, "fma.f32", x[0].type, *x)
)

as_int64_pointer = _define_intrinsic(INT64_POINTER, _INT)(lambda b, address: _cast_to_pointer(b, address, INT64))
as_uint32_pointer = _define_intrinsic(types.CPointer(types.uint32), _INT)(
    lambda b, address: _cast_to_pointer(b, address, _INT32)
)
get_address = _define_intrinsic(_INT, INT64_POINTER)(lambda b, pointer: b.ptrtoint(pointer, INT64))
allocate_lanes = _define_intrinsic(INT64_POINTER)(lambda b: cgutils.alloca_once(b, INT64, size=32))
allocate_vectors = _define_intrinsic(INT64_POINTER)(lambda b: cgutils.alloca_once(b, INT64, size=32 * 8))  # `.v8.b64`
fetch_or = _define_intrinsic(_INT, INT64_POINTER, _INT)(lambda b, pointer, x: b.atomic_rmw("or", pointer, x, "seq_cst"))
store_release = _define_intrinsic(types.void, INT64_POINTER, _INT)(
    lambda b, pointer, x: b.store_atomic(x, pointer, "release", 8)
)
fetch_add = _define_intrinsic(_INT, INT64_POINTER, _INT)(
    lambda b, pointer, x: b.atomic_rmw("add", pointer, x, "seq_cst")
)
atomic_exchange = _define_intrinsic(_INT, INT64_POINTER, _INT)(
    lambda b, pointer, x: b.atomic_rmw("xchg", pointer, x, "seq_cst")
)


@_define_intrinsic(types.void, INT64_POINTER)
def prefetch_for_write(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    address = builder.bitcast(pointer, _INT8.as_pointer())
    _call_llvm(builder, "prefetch.p0", ir.VoidType(), address, _INT32(1), _INT32(3), _INT32(1))


@_define_intrinsic(types.void)
def yield_thread(builder: ir.IRBuilder) -> None:
    """Let the operating system run another thread, such as a lock's owner."""
    name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
    builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(_INT32, []), name), [])


@_define_intrinsic(types.void, _INT, _INT, _INT)
def copy_bytes(builder: ir.IRBuilder, destination: ir.Value, source: ir.Value, size_bytes: ir.Value) -> None:
    cgutils.raw_memmove(
        builder, _cast_to_pointer(builder, destination, _INT8), _cast_to_pointer(builder, source, _INT8), size_bytes, 1
    )


@_define_intrinsic(types.void, _INT, _INT, _INT)
def fill_bytes(builder: ir.IRBuilder, destination: ir.Value, byte: ir.Value, size_bytes: ir.Value) -> None:
    cgutils.memset(builder, _cast_to_pointer(builder, destination, _INT8), size_bytes, builder.trunc(byte, _INT8))


def _switch_on_size(builder: ir.IRBuilder, size_bytes: ir.Value, emit: Callable[[ir.Type], None]) -> None:
    """Call `emit` for each integer type of 1, 2, 4 or 8 bytes. LLVM folds the branches if `size_bytes` is constant."""
    for width in (1, 2, 4, 8):
        with builder.if_then(builder.icmp_signed("==", size_bytes, INT64(width))):
            emit(ir.IntType(8 * width))


@_define_intrinsic(_INT, _INT, _INT)
def load_unsigned(builder: ir.IRBuilder, address: ir.Value, size_bytes: ir.Value) -> ir.Value:
    """Load an unsigned integer of `size_bytes` bytes from `address`."""
    result = cgutils.alloca_once_value(builder, INT64(0))

    def load(llvm_type: ir.Type) -> None:
        builder.store(builder.zext(builder.load(_cast_to_pointer(builder, address, llvm_type), align=1), INT64), result)

    _switch_on_size(builder, size_bytes, load)
    return builder.load(result)


@_define_intrinsic(types.void, _INT, _INT, _INT)
def store_unsigned(builder: ir.IRBuilder, address: ir.Value, size_bytes: ir.Value, value: ir.Value) -> None:
    """Store the low `size_bytes` bytes of `value`."""
    _switch_on_size(
        builder,
        size_bytes,
        lambda llvm_type: builder.store(
            builder.trunc(value, llvm_type), _cast_to_pointer(builder, address, llvm_type), 1
        ),
    )


def _load_warp(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.load(builder.bitcast(pointer, _WARP_VECTOR.as_pointer()), align=8)


def _broadcast(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    first = builder.insert_element(_WARP_VECTOR(None), value, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, 32)(None))


def _select(builder: ir.IRBuilder, mask: ir.Value, if_true: ir.Value, if_false: ir.Value) -> ir.Value:
    return builder.select(builder.bitcast(builder.trunc(mask, _INT32), ir.VectorType(_INT1, 32)), if_true, if_false)


def _store_masked(builder: ir.IRBuilder, destination: ir.Value, values: ir.Value, mask: ir.Value) -> None:
    merged = _select(builder, mask, values, _load_warp(builder, destination))
    builder.store(merged, builder.bitcast(destination, _WARP_VECTOR.as_pointer()), align=8)


def _pack_mask(builder: ir.IRBuilder, flags: ir.Value) -> ir.Value:
    return builder.zext(builder.bitcast(flags, _INT32), INT64)


def _make_reduction(name: str, identity: int) -> CompiledFunction:
    def emit(builder: ir.IRBuilder, lanes: ir.Value, mask: ir.Value) -> ir.Value:
        values = _select(builder, mask, _load_warp(builder, lanes), _broadcast(builder, INT64(identity)))
        return _call_llvm(builder, f"vector.reduce.{name}.v32i64", INT64, values)

    return _define_intrinsic(_INT, INT64_POINTER, _INT)(emit)


# Operations on all 32 lanes. Those that take a mask ignore or preserve the inactive lanes.
copy_lanes = _define_intrinsic(types.void, INT64_POINTER, INT64_POINTER, _INT)(
    lambda b, destination, x, mask: _store_masked(b, destination, _load_warp(b, x), mask)
)
fill_lanes = _define_intrinsic(types.void, INT64_POINTER, _INT, _INT)(
    lambda b, destination, x, mask: _store_masked(b, destination, _broadcast(b, x), mask)
)
ballot = _define_intrinsic(_INT, INT64_POINTER)(
    lambda b, x: _pack_mask(b, b.trunc(_load_warp(b, x), ir.VectorType(_INT1, 32)))
)
match_lanes = _define_intrinsic(_INT, INT64_POINTER, _INT)(
    lambda b, x, value: _pack_mask(b, b.icmp_signed("==", _load_warp(b, x), _broadcast(b, value)))
)
reduce_min = _make_reduction("smin", 2**63 - 1)
reduce_max = _make_reduction("smax", -(2**63))
reduce_or = _make_reduction("or", 0)


@intrinsic
def get_element(_: object, first: types.Type, index: types.Type) -> TypedIntrinsic:
    """Return the pointer to element `index` of the struct array at `first`."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, values: list[ir.Value]) -> ir.Value:
        return builder.gep(values[0], [builder.mul(values[1], INT64(len(first.fields)))])

    return first(first, _INT), generate


@intrinsic
def view_array(_: object, address: types.Type, count: types.Type, element_class: types.Type) -> TypedIntrinsic:
    """View memory that Python keeps alive as a 1-D array. `numba.carray` would need reference counting."""
    array_type = types.Array(element_class.instance_type, 1, "C")

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, values: list[ir.Value]) -> ir.Value:
        array = context.make_array(array_type)(context, builder)
        size_bytes = INT64(array_type.dtype.bitwidth // 8)
        data = builder.inttoptr(values[0], array.data.type)
        context.populate_array(
            array, data=data, shape=[values[1]], strides=[size_bytes], itemsize=size_bytes, meminfo=None
        )
        return array._getvalue()

    return array_type(_INT, _INT, element_class), generate


@intrinsic
def call_function(_: object, address: types.Type, arguments: types.Type) -> TypedIntrinsic:
    """Call the handler at `address` with a tuple of 64-bit integers and pointers."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, values: list[ir.Value]) -> ir.Value:
        return _call_address(builder, values[0], cgutils.unpack_tuple(builder, values[1]))

    return _INT(_INT, arguments), generate


def _call_address(builder: ir.IRBuilder, address: ir.Value, arguments: list[ir.Value]) -> ir.Value:
    function_type = ir.FunctionType(INT64, [argument.type for argument in arguments])
    return builder.call(_cast_to_pointer(builder, address, function_type), arguments)


@intrinsic
def call_handler(
    _: object, micro_op: types.Type, warp: types.Type, mask: types.Type, registers: types.Type
) -> TypedIntrinsic:
    """Call the handler of `micro_op`, converting register offsets among its arguments to pointers.

    A handler declares only the arguments that it uses; the C calling convention ignores the others.
    """
    fields = list(micro_op.fields)

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, values: list[ir.Value]) -> ir.Value:
        def load_field(index: int) -> ir.Value:
            return builder.load(builder.gep(values[0], [INT64(index)]))

        arguments = list(values[1:3])
        flags = load_field(fields.index("register_flags"))
        for argument_index, index in enumerate(range(fields.index("argument0"), len(fields))):
            is_register = builder.trunc(builder.lshr(flags, INT64(argument_index)), _INT1)
            arguments.append(builder.add(load_field(index), builder.select(is_register, values[3], INT64(0))))
        return _call_address(builder, load_field(fields.index("handler")), arguments)

    return _INT(micro_op, warp, _INT, _INT), generate
