"""The simulator's tensor maps: 128-byte descriptors with the arguments and limits of the driver's."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tensorcore.simulator.errors import LaunchError
from tensorcore.simulator.execution.native import Int64Pointer, inline_function

MAP_BYTES = 128
# A map is 16 words: six header fields, then two words of bit fields per dimension.
MODE, ADDRESS, RANK, SWIZZLE, ROW_COUNT, ROW_BYTES, DIMENSIONS = range(7)
TILED, IM2COL = (int.from_bytes(tag, "little") for tag in (b"tiled v1", b"im2colv1"))
STRIDE_MASK = 2**40 - 1
ELEMENT_STRIDE_SHIFT = 40
BOX_EXTENT_SHIFT = 44
CORNER_BIAS = 2**15
TF32_FLAG = 1 << 60  # in the first word of dimension 0: the data type is TFLOAT32


@inline_function
def get_stride_bytes(tensor_map: Int64Pointer, axis: int) -> int:
    return tensor_map[DIMENSIONS + 2 * axis] & STRIDE_MASK


@inline_function
def get_element_stride(tensor_map: Int64Pointer, axis: int) -> int:
    return (tensor_map[DIMENSIONS + 2 * axis] >> ELEMENT_STRIDE_SHIFT) & 15


@inline_function
def get_box_extent(tensor_map: Int64Pointer, axis: int) -> int:
    return (tensor_map[DIMENSIONS + 2 * axis] >> BOX_EXTENT_SHIFT) & 0xFFFF


@inline_function
def is_tf32(tensor_map: Int64Pointer) -> bool:
    return (tensor_map[DIMENSIONS] & TF32_FLAG) != 0


@inline_function
def get_extent(tensor_map: Int64Pointer, axis: int) -> int:
    return (tensor_map[DIMENSIONS + 2 * axis + 1] & (2**32 - 1)) + 1


@inline_function
def get_lower_corner(tensor_map: Int64Pointer, axis: int) -> int:
    return ((tensor_map[DIMENSIONS + 2 * axis + 1] >> 32) & 0xFFFF) - CORNER_BIAS


@inline_function
def get_upper_corner(tensor_map: Int64Pointer, axis: int) -> int:
    return ((tensor_map[DIMENSIONS + 2 * axis + 1] >> 48) & 0xFFFF) - CORNER_BIAS


def encode_tiled(
    address: int,
    itemsize: int,
    shape: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    swizzle: int,
    round_to_tf32: bool = False,
) -> bytes:
    """Like `cuTensorMapEncodeTiled`: innermost dimension first, and strides in bytes from the second on."""
    _require(len(box) == len(shape), "box must have one extent per dimension of shape")
    _require(all(1 <= size <= 256 for size in box), f"each extent of box must be 1 to 256, not {tuple(box)}")
    return _encode_map(
        mode=TILED,
        address=address,
        itemsize=itemsize,
        shape=shape,
        strides=strides,
        swizzle=swizzle,
        round_to_tf32=round_to_tf32,
        row_count=math.prod(box[1:]),
        box=box,
        steps=[1] * len(shape),
        lower=[0] * len(shape),
        upper=[0] * len(shape),
    )


def encode_im2col(
    address: int,
    itemsize: int,
    shape: Sequence[int],
    strides: Sequence[int],
    lower: Sequence[int],
    upper: Sequence[int],
    channels: int,
    pixels: int,
    steps: Sequence[int],
    swizzle: int,
    round_to_tf32: bool = False,
) -> bytes:
    """Like `cuTensorMapEncodeIm2col`. `lower` and `upper` are the corners for the dimensions between C and N."""
    _require(3 <= len(shape) <= 5, f"im2col takes 3 to 5 dimensions, not {len(shape)}")
    _require(len(lower) == len(upper) == len(shape) - 2, "each corner has one offset for each spatial dimension")
    corner_limit = {3: 2**15, 4: 2**7, 5: 2**4}[len(shape)]
    _require(
        all(-corner_limit <= corner < corner_limit for corner in (*lower, *upper)),
        f"corners lie in [{-corner_limit}, {corner_limit - 1}]",
    )
    extents = (size + high - low for size, low, high in zip(shape[1:-1], lower, upper, strict=True))
    _require(all(extent > 0 for extent in extents), "the corners leave no pixel between them")
    _require(1 <= channels <= 256 and 1 <= pixels <= 1024, "a box has 1 to 256 channels and 1 to 1024 pixels")
    _require(len(steps) == len(shape) and all(1 <= step <= 8 for step in steps), "each dimension's step is 1 to 8")
    return _encode_map(
        mode=IM2COL,
        address=address,
        itemsize=itemsize,
        shape=shape,
        strides=strides,
        swizzle=swizzle,
        round_to_tf32=round_to_tf32,
        row_count=pixels,
        box=[channels] + [0] * (len(shape) - 1),
        steps=steps,
        lower=[0, *lower, 0],
        upper=[0, *upper, 0],
    )


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise LaunchError(f"invalid tensor map: {message}")


def _encode_map(
    *,
    mode: int,
    address: int,
    itemsize: int,
    shape: Sequence[int],
    strides: Sequence[int],
    swizzle: int,
    round_to_tf32: bool,
    row_count: int,
    box: Sequence[int],
    steps: Sequence[int],
    lower: Sequence[int],
    upper: Sequence[int],
) -> bytes:
    _require(1 <= len(shape) <= 5, f"a tensor has 1 to 5 dimensions, not {len(shape)}")
    _require(itemsize in (1, 2, 4, 8), f"an item has 1, 2, 4 or 8 bytes, not {itemsize}")
    _require(itemsize == 4 or not round_to_tf32, f"round_to_tf32 needs items of 4 bytes, not {itemsize}")
    _require(address > 0 and address % 16 == 0, f"the address {address:#x} is not a positive multiple of 16")
    _require(all(1 <= size <= 2**32 for size in shape), f"each dimension is 1 to 2³², not {tuple(shape)}")
    _require(len(strides) == len(shape) - 1, "every dimension but the first has a stride")
    _require(
        all(0 <= stride_bytes < 2**40 and stride_bytes % 16 == 0 for stride_bytes in strides),
        f"strides are multiples of 16 under 2⁴⁰, not {strides}",
    )
    _require(swizzle in (0, 32, 64, 128), f"a swizzle spans 0, 32, 64 or 128 bytes, not {swizzle}")
    row_bytes = box[0] * itemsize
    _require(row_bytes % 16 == 0, f"a box's rows are a multiple of 16 bytes, not {row_bytes}")
    _require(row_bytes <= swizzle or not swizzle, f"rows of {row_bytes} bytes do not fit a {swizzle}-byte swizzle")
    fields = [mode, address, len(shape), swizzle, row_count, row_bytes]
    for dimension in zip(shape, (itemsize, *strides), box, steps, lower, upper, strict=True):
        size, stride, box_extent, step, lower_corner, upper_corner = map(int, dimension)
        fields += [
            stride | (step << ELEMENT_STRIDE_SHIFT) | (box_extent << BOX_EXTENT_SHIFT),
            (size - 1) | ((lower_corner + CORNER_BIAS) << 32) | ((upper_corner + CORNER_BIAS) << 48),
        ]
    fields[DIMENSIONS] |= TF32_FLAG if round_to_tf32 else 0
    return np.array(fields, np.uint64).tobytes().ljust(MAP_BYTES, b"\0")
