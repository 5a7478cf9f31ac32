"""Stores a staged subtile transposed, in an output whose rows are adjacent in memory, such as NCHW images."""

from typing import NamedTuple

from numba import cuda, int32, int64, uint8, uint16, uint32

from tensorcore import ptx
from tensorcore.kernels.indexing import FastDivmod, fast_divmod
from tensorcore.kernels.sm90.tiles import BOX_BYTES, TileCoord
from tensorcore.kernels.types import DeviceAddress, Int64, Registers
from tensorcore.tile.layout import VECTOR_BYTES, make_swizzle

_VECTORS_IN_FLIGHT = 2


class PlanarOutput(NamedTuple):
    """(images, pixels, columns) with contiguous pixels. A GEMM's rows, counted through its batch, are the pixels."""

    address: DeviceAddress
    image_stride_bytes: Int64
    column_stride_bytes: int
    pixel_count: FastDivmod  # of an image


def make_planar_store(tile_m: int, subtile_n: int, itemsize: int) -> ptx.Op:
    """Return a function with which one warp stores some staged rows. A lane takes a row, so each store is coalesced."""
    bits_type = {1: uint8, 2: uint16, 4: uint32}[itemsize]
    vector_length = VECTOR_BYTES // itemsize
    step_length = _VECTORS_IN_FLIGHT * vector_length
    swizzle = make_swizzle(BOX_BYTES)
    load_vector = ptx.load("shared", VECTOR_BYTES)

    @ptx.device
    def store_values(address: int, stride_bytes: int, words: Registers, count: int) -> None:
        stride_bytes = ptx.opaque(stride_bytes)  # Hoisted out of the loops, its multiples would spill.
        for i in ptx.unroll(step_length):
            word = words[i // vector_length, (i % vector_length) * itemsize // 4]
            if i < count:
                ptx.global_pointer(address + i * stride_bytes, bits_type)[0] = word >> (8 * (i * itemsize % 4))

    @ptx.device
    def store_row(address: int, stride_bytes: int, staging: int, row: int, column_count: int) -> None:
        words = cuda.local.array((_VECTORS_IN_FLIGHT, 4), int32)
        for column in ptx.loop(0, column_count, step_length):
            box_index, byte = divmod(uint32(column * itemsize), uint32(BOX_BYTES))
            for j in ptx.unroll(_VECTORS_IN_FLIGHT):
                row_offset = swizzle(row, byte + j * VECTOR_BYTES)
                load_vector(words[j], int32(staging + (box_index * tile_m + row) * BOX_BYTES + row_offset))
            remaining_count = int32(column_count - column)
            if remaining_count >= step_length:  # With a constant count, the stores need no predicates.
                store_values(address, stride_bytes, words, step_length)
            else:
                store_values(address, stride_bytes, words, remaining_count)
            address += step_length * stride_bytes

    @ptx.device
    def store_planes(
        output: PlanarOutput, staging: int, origin: TileCoord, rows: tuple[int, int], m: int, n: int
    ) -> None:
        """`origin` is that of the subtile, and `rows` is a range within it."""
        start, stop = rows
        stride_bytes = output.column_stride_bytes
        column_count = min(int32(n - origin.column), int32(subtile_n))
        for row in ptx.loop(start + (cuda.threadIdx.x & 31), min(stop, int32(m - origin.row)), 32):
            image, pixel = fast_divmod(int32(origin.batch * m + origin.row + row), output.pixel_count)
            address = output.address + image * output.image_stride_bytes + pixel * itemsize
            store_row(address + int64(origin.column) * stride_bytes, stride_bytes, staging, row, column_count)

    return store_planes
