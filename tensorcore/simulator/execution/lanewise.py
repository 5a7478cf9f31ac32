"""Elementwise handlers, and the scalar operations that all instruction families share.

An operation receives an integer type as two extra operands: the mask of its bits, and its sign bit (0 if unsigned).
"""

from __future__ import annotations

from functools import cache

from tensorcore.simulator.execution.intrinsics import allocate_lanes, bit_length, copy_lanes, shift_right_logical
from tensorcore.simulator.execution.native import CompiledFunction, Handler, Register, inline_function
from tensorcore.simulator.execution.state import Warp
from tensorcore.simulator.execution.syntax import TYPE_BITS

MAX_SOURCE_COUNT = 6
SIGN_BIT_64 = -(2**63)


def get_arity(operation: CompiledFunction) -> int:
    return operation.py_func.__code__.co_argcount


def pad_sources[Source](operation: CompiledFunction, sources: tuple[Source, ...]) -> tuple[Source | int, ...]:
    if len(sources) != get_arity(operation):
        raise ValueError("wrong operand count")
    return sources + (0,) * (MAX_SOURCE_COUNT - len(sources))


@cache
def make_handler(operation: CompiledFunction) -> Handler:
    source_count = get_arity(operation)

    def apply_to_lanes(
        warp: Warp,
        mask: int,
        out: Register,
        a: Register,
        b: Register,
        c: Register,
        d: Register,
        e: Register,
        f: Register,
    ) -> int:
        results = allocate_lanes()  # an unaliased buffer lets LLVM vectorize the loop
        for lane in range(bit_length(mask)):
            results[lane] = operation(*(a[lane], b[lane], c[lane], d[lane], e[lane], f[lane])[:source_count])
        copy_lanes(out, results, mask)
        return 0

    return Handler(apply_to_lanes, operation)


def get_mask_and_sign(ptx_type: str) -> tuple[int, int]:
    bits = TYPE_BITS[ptx_type]
    return (1 << bits) - 1, (ptx_type[0] == "s") << (bits - 1)


@inline_function
def move(a: int) -> int:
    return a


@inline_function
def add(a: int, b: int) -> int:
    return a + b


@inline_function
def invert(a: int) -> int:
    return ~a


@inline_function
def bitwise_and(a: int, b: int) -> int:
    return a & b


@inline_function
def bitwise_or(a: int, b: int) -> int:
    return a | b


@inline_function
def bitwise_xor(a: int, b: int) -> int:
    return a ^ b


@inline_function
def select(a: int, b: int, predicate: int) -> int:
    return a if predicate & 1 else b


@inline_function
def extend_integer(a: int, mask: int, sign: int) -> int:
    """Sign-extend or zero-extend the bits of `a` under `mask`."""
    return ((a & mask) ^ sign) - sign


@inline_function
def extract_bits(a: int, shift: int, mask: int, sign: int) -> int:
    return extend_integer(shift_right_logical(a, shift), mask, sign)


@inline_function
def insert_bits(a: int, field: int, shift: int, mask: int) -> int:
    return (a & ~(mask << shift)) | ((field & mask) << shift)


@inline_function
def get_sort_key(a: int, mask: int, sign: int) -> int:
    """Return an int64 whose signed order is the order of `a` in its type."""
    return (a & mask) ^ sign ^ SIGN_BIT_64


@inline_function
def minimum(a: int, b: int, mask: int, sign: int) -> int:
    return a if get_sort_key(a, mask, sign) < get_sort_key(b, mask, sign) else b


@inline_function
def maximum(a: int, b: int, mask: int, sign: int) -> int:
    return a if get_sort_key(a, mask, sign) > get_sort_key(b, mask, sign) else b


BITWISE_OPERATIONS = {"and": bitwise_and, "or": bitwise_or, "xor": bitwise_xor}
MIN_MAX_OPERATIONS = {"min": minimum, "max": maximum}
