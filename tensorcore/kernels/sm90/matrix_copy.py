"""Moves a warp's `wgmma` accumulator values to and from swizzled shared memory, 16 bytes a lane at a time."""

import functools
from typing import NamedTuple

import numpy as np
from numba import cuda, int32

from tensorcore import ptx
from tensorcore.dtypes import get_ptx_type
from tensorcore.jit.numba_compat import get_numba_type
from tensorcore.kernels.elements import make_element_codec
from tensorcore.kernels.sm90.tiles import BOX_BYTES
from tensorcore.kernels.types import Registers


class MatrixCopy(NamedTuple):
    load: ptx.Op  # (values, address)
    store: ptx.Op  # (address, values)
    store_relu: ptx.Op | None = None


@functools.cache
def make_matrix_copy(dtype: np.dtype, transpose: bool) -> MatrixCopy:
    """With `transpose`, the accumulator's rows are the columns in memory. 32-bit types cannot be transposed."""
    if dtype.itemsize == 1:
        return _make_uint8_copy(transpose)
    return _make_16bit_copy(dtype, transpose) if dtype.itemsize == 2 else _make_32bit_copy(dtype)


def get_uint8_filter_order(transpose: bool) -> tuple[int, int, int]:
    """Return the shape of each 16 filters whose first two axes must be swapped for a uint8 output.

    `stmatrix` moves pairs of bytes, and a lane's values are not adjacent channels unless the filters are permuted.
    """
    return (8, 2, 1) if transpose else (4, 2, 2)


def _make_16bit_copy(dtype: np.dtype, transpose: bool) -> MatrixCopy:
    ldmatrix = ptx.ldmatrix(4, transpose)
    stmatrix = ptx.stmatrix(4, transpose)
    decode = make_element_codec(dtype).decode

    @ptx.device
    def load(values: Registers, address: int) -> None:
        words = cuda.local.array(4, int32)
        ldmatrix(words, address)
        for i in ptx.unroll(8):
            values[i] = decode(words[i >> 1] >> ((i & 1) * 16))

    def make_store(relu: bool) -> ptx.Op:
        pack = ptx.pack(get_ptx_type(dtype), relu)

        @ptx.device
        def store(address: int, values: Registers) -> None:
            words = cuda.local.array(4, int32)
            for i in ptx.unroll(4):
                words[i] = pack(values[2 * i], values[2 * i + 1])
            stmatrix(address, words)

        return store

    return MatrixCopy(load=load, store=make_store(relu=False), store_relu=make_store(relu=True))


def _make_32bit_copy(dtype: np.dtype) -> MatrixCopy:
    """A lane moves a pair of values in each of two rows, 8 apart."""
    element_type = get_numba_type(dtype)
    load_pair = ptx.load("shared", 8)
    store_pair = ptx.store("shared", 8, floats=bool(dtype == np.float32))

    @ptx.device
    def load(values: Registers, address: int) -> None:
        words = cuda.local.array(4, element_type)
        load_pair(words, address)
        load_pair(words[2:], address + 8 * BOX_BYTES)
        for i in ptx.unroll(4):
            values[i] = words[i]

    @ptx.device
    def store(address: int, values: Registers) -> None:
        store_pair(address, values)
        store_pair(address + 8 * BOX_BYTES, values[2:])

    return MatrixCopy(load=load, store=store)


def _make_uint8_copy(transpose: bool) -> MatrixCopy:
    """`store` takes int32 values, and saturates them."""
    ldmatrix = ptx.ldmatrix(4, transpose)
    stmatrix = ptx.stmatrix(4, transpose)

    @ptx.device
    def get_value_index(word: int, byte: int) -> int:
        if transpose:
            return 4 * word + (byte & 1) * 2 + (byte >> 1)
        return (word >> 1) * 8 + (byte >> 1) * 4 + (word & 1) * 2 + (byte & 1)

    @ptx.device
    def load(values: Registers, address: int) -> None:
        words = cuda.local.array(4, int32)
        ldmatrix(words, address)
        for word in ptx.unroll(4):
            for byte in ptx.unroll(4):
                values[get_value_index(word, byte)] = ptx.permute_bytes(words[word], 0, 0x4440 + byte)

    @ptx.device
    def store(address: int, values: Registers) -> None:
        words = cuda.local.array(4, int32)
        for word in ptx.unroll(4):
            high = ptx.pack_uint8(values[get_value_index(word, 2)], values[get_value_index(word, 3)], 0)
            words[word] = ptx.pack_uint8(values[get_value_index(word, 0)], values[get_value_index(word, 1)], high)
        stmatrix(address, words)

    return MatrixCopy(load=load, store=store)
