"""Decomposes fp32 values into three bf16 terms whose sum is exact, so that tensor cores can multiply them in full."""

from typing import NamedTuple

from numba import cuda, float32, int32, uint16

from tensorcore import ptx
from tensorcore.kernels.indexing import FastDivmod, fast_divmod
from tensorcore.kernels.matrices import StridedMatrices
from tensorcore.kernels.types import Int64

VECTOR_SIZE = 4  # adjacent values that one thread decomposes
THREAD_COUNT = 256
_PAIR_COUNT = VECTOR_SIZE // 2

_load_vector = ptx.load("global", 16)
_store_vector = ptx.store("global", 8)


class DecomposeParams(NamedTuple):
    """Both arrays have aligned, contiguous rows. Vectors past the extent of the source become zeros."""

    source: StridedMatrices
    destination: StridedMatrices
    term_offsets: tuple[Int64, ...]  # the bytes from the destination to its high, middle and low terms
    vector_count: int
    row_count: FastDivmod
    vectors_per_row: FastDivmod
    source_row_count: int
    source_vectors_per_row: int


@ptx.device
def decompose_value(value: float) -> tuple[int, int, int]:
    """Return the bits of the high, middle and low terms.

    An infinity goes in the low term, which is multiplied only by the other operand's high term, and so never by a
    remainder of zero.
    """
    if not abs(value) < float32(3.39e38):  # Rounding would overflow.
        high = uint16(ptx.bitcast(value, int32) >> 16) if abs(value) <= float32(3.4028235e38) else uint16(0)
    else:
        high = ptx.to_bf16(value)
    remainder = ptx.add(value, -ptx.from_bf16(high))
    middle = ptx.to_bf16(remainder) if abs(remainder) < float32(3.39e38) else uint16(0)
    return high, middle, ptx.to_bf16(ptx.add(remainder, -ptx.from_bf16(middle)))


@cuda.jit
def decompose_bf16x3(params: DecomposeParams) -> None:
    index = int32(cuda.blockIdx.x * THREAD_COUNT + cuda.threadIdx.x)
    if index >= params.vector_count:
        return
    source = params.source
    destination = params.destination
    batch_row, vector_index = fast_divmod(index, params.vectors_per_row)
    batch, row = fast_divmod(batch_row, params.row_count)
    values = cuda.local.array(VECTOR_SIZE, float32)
    terms = cuda.local.array((3, _PAIR_COUNT), int32)
    for i in ptx.unroll(VECTOR_SIZE):
        values[i] = 0
    if row < params.source_row_count and vector_index < params.source_vectors_per_row:
        _load_vector(values, source.address + batch * source.batch_stride + row * source.row_stride + vector_index * 16)
    for i in ptx.unroll(_PAIR_COUNT):
        even = decompose_value(values[2 * i])
        odd = decompose_value(values[2 * i + 1])
        for term in ptx.unroll(3):
            terms[term, i] = ptx.join_halves(even[term], odd[term])
    address = destination.address + batch * destination.batch_stride + row * destination.row_stride + vector_index * 8
    for term in ptx.unroll(3):
        _store_vector(address + params.term_offsets[term], terms[term])
