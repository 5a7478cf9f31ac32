"""How kernels load, convert, multiply and store elements of each dtype."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import cuda, int32

from tensorcore import ptx
from tensorcore.dtypes import bfloat16, get_accumulator_dtype
from tensorcore.jit.numba_compat import get_numba_type
from tensorcore.kernels.types import NumbaType, Registers, Scalar
from tensorcore.kernels.vectors import ABSENT, TaggedVector, load_float

_MAX_ACCESS_BYTES = 16
_POINTER_CASTS = {"global": ptx.global_pointer, "shared": ptx.shared_pointer}


class ElementCodec(NamedTuple):
    """Numba has no local arrays of bf16, so a kernel holds 16-bit floats as their bits."""

    storage_type: NumbaType  # the type in memory
    decode: ptx.Op  # from that type to a number
    encode: ptx.Op  # from any number to that type


@functools.cache
def make_element_codec(dtype: np.dtype) -> ElementCodec:
    if dtype == np.float16:
        return ElementCodec(get_numba_type(np.dtype(np.uint16)), decode=ptx.from_f16, encode=ptx.to_f16)
    if dtype == bfloat16:
        return ElementCodec(get_numba_type(np.dtype(np.uint16)), decode=ptx.from_bf16, encode=ptx.to_bf16)
    storage_type = get_numba_type(dtype)

    @ptx.device
    def convert_value(value: Scalar) -> Scalar:
        return storage_type(value)

    return ElementCodec(storage_type, decode=convert_value, encode=convert_value)


@ptx.device
def _multiply_add_floats(a: float, b: float, c: float) -> float:
    return cuda.fma(a, b, c)


@ptx.device
def _multiply_add_integers(a: int, b: int, c: int) -> int:
    return int32(a * b + c)


def get_multiply_add(dtype: np.dtype) -> ptx.Op:
    """Return `a * b + c` in the accumulator's type: rounded once, or wrapped to 32 bits."""
    return _multiply_add_integers if dtype.kind in "iu" else _multiply_add_floats


@functools.cache
def make_tagged_loader(dtype: np.dtype) -> ptx.Op:
    """Return `load(vector, index)`: an element in the accumulator's type, or zero if the vector is absent."""
    accumulator_type = get_numba_type(get_accumulator_dtype(dtype))

    @ptx.device
    def load_native(vector: TaggedVector, index: int) -> Scalar:
        if vector.tag == ABSENT:
            return accumulator_type(0)
        return ptx.global_pointer(vector.address, accumulator_type)[index]

    return load_float if get_accumulator_dtype(dtype) == np.float32 else load_native


@functools.cache
def make_vector_loader(dtype: np.dtype, width: int, space: str = "global") -> ptx.Op:
    """Return `load(values, address)`, which loads `width` undecoded elements that are aligned for the widest access."""
    storage_type = make_element_codec(dtype).storage_type
    access_bytes = math.gcd(_MAX_ACCESS_BYTES, width * dtype.itemsize)
    elements_per_access = access_bytes // dtype.itemsize
    load = ptx.load(space, max(access_bytes, 4))
    cast_pointer = _POINTER_CASTS[space]

    @ptx.device
    def load_elements(values: Registers, address: int) -> None:
        for i in ptx.unroll(width):
            values[i] = cast_pointer(address, storage_type)[i]

    @ptx.device
    def load_vectors(values: Registers, address: int) -> None:
        vector = cuda.local.array(elements_per_access, storage_type, alignment=16)
        for i in ptx.unroll(width // elements_per_access):
            load(vector, address + i * access_bytes)
            for j in ptx.unroll(elements_per_access):
                values[i * elements_per_access + j] = vector[j]

    return load_vectors if access_bytes >= 4 and width > 1 else load_elements


@functools.cache
def make_vector_storer(dtype: np.dtype, width: int, space: str = "global") -> ptx.Op:
    """Return `store(address, values)`, which encodes `width` numbers as `dtype` and stores them likewise."""
    storage_type, _, encode = make_element_codec(dtype)
    access_bytes = math.gcd(_MAX_ACCESS_BYTES, width * dtype.itemsize)
    elements_per_access = access_bytes // dtype.itemsize
    store = ptx.store(space, max(access_bytes, 4))
    cast_pointer = _POINTER_CASTS[space]

    @ptx.device
    def store_elements(address: int, values: Registers) -> None:
        for i in ptx.unroll(width):
            cast_pointer(address, storage_type)[i] = encode(values[i])

    @ptx.device
    def store_vectors(address: int, values: Registers) -> None:
        vector = cuda.local.array(elements_per_access, storage_type, alignment=16)
        for i in ptx.unroll(width // elements_per_access):
            for j in ptx.unroll(elements_per_access):
                vector[j] = encode(values[i * elements_per_access + j])
            store(address + i * access_bytes, vector)

    return store_vectors if access_bytes >= 4 and width > 1 else store_elements


@functools.cache
def make_element_loader(dtype: np.dtype, result_dtype: np.dtype) -> Callable[[int], Scalar]:
    """Return `load_element(address)`, which reads one `dtype` element of global memory as `result_dtype`."""
    storage_type, decode, _ = make_element_codec(dtype)
    result_type = get_numba_type(result_dtype)

    @ptx.device
    def load_element(address: int) -> Scalar:
        return result_type(decode(ptx.global_pointer(address, storage_type)[0]))

    return load_element
