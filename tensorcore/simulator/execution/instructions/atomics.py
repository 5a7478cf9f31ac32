"""`atom` and `red`."""

from __future__ import annotations

from functools import cache

from tensorcore.simulator.execution import addresses, lanewise, races, state
from tensorcore.simulator.execution.addresses import emit_translation, resolve_address, take_space
from tensorcore.simulator.execution.assembler import (
    Assembler,
    Instruction,
    RegisterSlot,
    UnsupportedFormError,
    register_decoder,
)
from tensorcore.simulator.execution.instructions import memory
from tensorcore.simulator.execution.instructions.floating import SINGLE_ONE, SINGLE_SIGN, fma_single_bits
from tensorcore.simulator.execution.instructions.integer import emit_pack
from tensorcore.simulator.execution.instructions.rounding import (
    FORMATS,
    NEAREST,
    flush_subnormal,
    narrow_float,
    widen_float,
)
from tensorcore.simulator.execution.instrumentation import emit_instrumentation
from tensorcore.simulator.execution.intrinsics import (
    as_double,
    atomic_exchange,
    find_first_set,
    get_double_bits,
    load_unsigned,
    store_unsigned,
)
from tensorcore.simulator.execution.native import CompiledFunction, Handler, Register, inline_function
from tensorcore.simulator.execution.state import Warp
from tensorcore.simulator.execution.syntax import FLOAT_BITS, TYPE_BITS

type OperationCall = tuple[CompiledFunction, *tuple[int, ...]]

_SINGLE_EXPONENT_MASK = 0x7F800000


@inline_function
def replace_value(old: int, new: int) -> int:
    return new


@inline_function
def compare_and_swap(old: int, expected: int, new: int, mask: int) -> int:
    return old if (old ^ expected) & mask else new


@inline_function
def increment_or_decrement(old: int, bound: int, is_increment: int, mask: int) -> int:
    old_key = lanewise.get_sort_key(old, mask, 0)
    bound_key = lanewise.get_sort_key(bound, mask, 0)
    if is_increment:
        return 0 if old_key >= bound_key else old + 1
    return bound if old == 0 or old_key > bound_key else old - 1


@inline_function
def add_single(old: int, a: int, exponent_mask: int) -> int:
    """Add two float32 values. An operand or result with no bit under `exponent_mask` is flushed to zero."""
    result = fma_single_bits(
        flush_subnormal(old, exponent_mask, SINGLE_SIGN), SINGLE_ONE, flush_subnormal(a, exponent_mask, SINGLE_SIGN)
    )
    return flush_subnormal(result, exponent_mask, SINGLE_SIGN)


@inline_function
def add_double(old: int, a: int) -> int:
    return get_double_bits(as_double(old) + as_double(a))


@inline_function
def add_narrow(old: int, a: int, fraction_bits: int, exponent_bits: int, max_finite_pattern: int) -> int:
    x = widen_float(old, fraction_bits, exponent_bits, max_finite_pattern)
    y = widen_float(a, fraction_bits, exponent_bits, max_finite_pattern)
    return narrow_float(add_double(x, y), fraction_bits, exponent_bits, max_finite_pattern, NEAREST, 0)


@cache
def _make_handler(operation: CompiledFunction) -> Handler:
    source_count = lanewise.get_arity(operation)

    def update_memory(
        warp: Warp,
        mask: int,
        out: Register,
        pointers: Register,
        size_bytes: int,
        a: Register,
        b: Register,
        c: Register,
        d: Register,
    ) -> int:
        lock = warp.cluster.launch.atomic_lock
        while atomic_exchange(lock, 1):
            pass
        while mask:
            lane = find_first_set(mask)
            old = load_unsigned(pointers[lane], size_bytes)
            new = operation(*(old, a[lane], b[lane], c[lane], d[lane])[:source_count])
            if (new ^ old) << (64 - 8 * size_bytes):
                store_unsigned(pointers[lane], size_bytes, new)
                warp.cluster.write_count += 1
            out[lane] = old
            mask &= mask - 1
        atomic_exchange(lock, 0)
        return 0

    return Handler(update_memory, operation)


def _select_operation(name: str, ptx_type: str, space: int) -> OperationCall:
    """Return the scalar operation of atomic `name`, followed by its constant arguments."""
    mask, sign = lanewise.get_mask_and_sign(ptx_type)
    if ptx_type not in FLOAT_BITS:
        untyped_operations = lanewise.BITWISE_OPERATIONS | {"add": lanewise.add, "exch": replace_value}
        table: dict[str, OperationCall] = {mnemonic: (operation,) for mnemonic, operation in untyped_operations.items()}
        table |= {mnemonic: (operation, mask, sign) for mnemonic, operation in lanewise.MIN_MAX_OPERATIONS.items()}
        table |= {
            "cas": (compare_and_swap, mask),
            "inc": (increment_or_decrement, 1, mask),
            "dec": (increment_or_decrement, 0, mask),
        }
        return table[name]
    if name != "add":
        raise UnsupportedFormError("the only floating-point atomic is add")
    if ptx_type == "f32":  # only global atomics flush subnormals
        return add_single, _SINGLE_EXPONENT_MASK if space in (addresses.GLOBAL, addresses.GENERIC) else -1
    return (add_double,) if ptx_type == "f64" else (add_narrow, *FORMATS[ptx_type])


@register_decoder("atom", "red")
def _decode_atomic(asm: Assembler, instruction: Instruction) -> None:
    instruction.ignore("noftz")
    name = instruction.require(("add", "and", "or", "xor", "min", "max", "exch", "cas", "inc", "dec"))
    ptx_type = instruction.require(TYPE_BITS)
    space = take_space(instruction)
    order = memory.take_order(instruction)
    operands = memory.strip_cache_hints(instruction)
    scalar_type = ptx_type.removesuffix("x2")
    destinations, address, first_operand, *other_operands = (
        operands if instruction.name == "atom" else [None, *operands]
    )
    values = memory.take_vector(instruction, first_operand)
    size_bytes = max(TYPE_BITS[scalar_type] // 8, 1)
    element_bytes = max(TYPE_BITS[ptx_type] // 8, 1)
    operation, *constants = _select_operation(name, scalar_type, space)

    pointers = emit_translation(asm, resolve_address(asm, address), space, element_bytes * len(values), state.WRITE)
    if order in ("release", "acq_rel"):
        memory.emit_release(asm)
    emit_instrumentation(asm, pointers, space, element_bytes * len(values), state.WRITE, flags=races.STRONG)
    destinations = destinations if isinstance(destinations, list) else [destinations] * len(values)
    for index, (out, value) in enumerate(zip(destinations, asm.get_sources(values, ptx_type), strict=True)):
        old_values = [asm.allocate_temporary() for _ in range(element_bytes // size_bytes)]
        for half, old in enumerate(old_values):
            offset = index * element_bytes + half * size_bytes
            element_pointers = asm.compute(lanewise.add, pointers, offset) if offset else pointers
            part = asm.compute(lanewise.extract_bits, value, 16, -1, 0) if half else value
            sources: list[RegisterSlot | int] = [old, part, *asm.get_sources(other_operands), *constants]
            arguments = lanewise.pad_sources(operation, tuple(sources))
            asm.emit(_make_handler(operation), old, element_pointers, size_bytes, *arguments[1:5])
        if out and len(old_values) > 1:
            emit_pack(asm, old_values, 16, asm.get_destination(out))
        elif out:
            asm.compute(
                lanewise.extend_integer,
                old_values[0],
                *lanewise.get_mask_and_sign(ptx_type),
                out=asm.get_destination(out),
            )
    if instruction.name == "atom":
        memory.emit_acquire(asm)
        asm.emit(memory.charge_polling)
