"""Plans the packing of signs into bits, and the unpacking."""

import math
from typing import NamedTuple

import numpy as np

from tensorcore.dtypes import FLOAT_DTYPES
from tensorcore.kernels.binary import packing
from tensorcore.kernels.binary.packing import THREAD_COUNT
from tensorcore.kernels.indexing import make_fast_divmod
from tensorcore.ops.elementwise.copy import reshape_or_copy
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import Tensor, ceil_div


class PackedTensor(NamedTuple):
    """Contiguous int32 words, whose last axis holds `length` signs."""

    words: Tensor
    length: int


def get_word_count(length: int) -> int:
    """Return the number of int32 words of a packed row, which is padded to a multiple of 128 bits."""
    return 4 * ceil_div(length, 128)


def pack_on_host(is_positive: np.ndarray) -> np.ndarray:
    """Pack the last axis of a boolean array into int32 words."""
    length = is_positive.shape[-1]
    padded = np.pad(is_positive, [(0, 0)] * (is_positive.ndim - 1) + [(0, 32 * get_word_count(length) - length)])
    return np.ascontiguousarray(np.packbits(padded, axis=-1, bitorder="little")).view(np.int32)


def plan_pack(plan: Plan, x: Tensor, axis: int) -> PackedTensor:
    _check_signed(x.dtype)
    outer_shape = x.shape[:axis]
    length = x.shape[axis]
    inner_shape = x.shape[axis + 1 :]
    word_count = get_word_count(length)
    words = plan.empty((*outer_shape, *inner_shape, word_count), np.int32)
    if words.size:
        outer_size = math.prod(outer_shape)
        inner_size = math.prod(inner_shape)
        x = reshape_or_copy(plan, x, outer_size, length, inner_size)
        is_vectorized = x.transpose(0, 2, 1).is_aligned
        segment_count = 32 * word_count // packing.get_segment_length(x.dtype, is_vectorized)
        params = packing.PackParams(
            address=x.address,
            byte_strides=tuple(map(np.int64, x.byte_strides)),
            length=length,
            segment_count=make_fast_divmod(segment_count),
            inner_size=make_fast_divmod(inner_size),
            is_segment_fastest=is_vectorized or inner_size == 1,
            thread_count=outer_size * inner_size * segment_count,
        )
        kernel = packing.make_pack_kernel(x.dtype, is_vectorized)
        plan.launch(kernel, ceil_div(params.thread_count, THREAD_COUNT), THREAD_COUNT, params, words.address)
    return PackedTensor(words=words, length=length)


def plan_unpack(plan: Plan, packed: PackedTensor, dtype: np.dtype) -> Tensor:
    """Return a tensor of ±1, with the packed axis last."""
    _check_signed(dtype)
    words, length = packed
    values = plan.empty((*words.shape[:-1], length), dtype)
    if vector_count := words.size // 4:
        kernel = packing.make_unpack_kernel(dtype)
        grid = ceil_div(32 * vector_count, THREAD_COUNT)
        vectors_per_row = make_fast_divmod(words.shape[-1] // 4)
        plan.launch(kernel, grid, THREAD_COUNT, words.address, values.address, length, vectors_per_row, vector_count)
    return values


def _check_signed(dtype: np.dtype) -> None:
    if dtype not in FLOAT_DTYPES and dtype.kind != "i":
        raise TypeError(f"signs must be floats or signed integers, where x >= 0 is +1, not {dtype}")
