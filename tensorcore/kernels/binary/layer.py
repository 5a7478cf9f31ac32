"""The parameter structs of the binary kernels, and the device functions that they share."""

import enum
import functools
import math
from typing import NamedTuple

from numba import float32, int32, int64

from tensorcore import ptx
from tensorcore.kernels.indexing import FastDivmod, fast_divmod
from tensorcore.kernels.types import DeviceAddress, Int64

VECTOR_BYTES = 16
UNREACHABLE_SUM = 2**29


class OutputMode(enum.IntEnum):
    """What a layer stores."""

    SUMS = 0  # int32
    BITS = 1  # `sum >= threshold`, packed
    SCALED = 2  # `sum * scale + bias`, in fp32


class ConvShape(NamedTuple):
    """Pairs are (height, width). The last three fields describe the output after pooling."""

    batch_size: int
    input_size: tuple[int, int]
    channel_count: int
    filter_count: int
    filter_size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    pool_size: int  # 1 or 2
    output_height: FastDivmod
    output_width: FastDivmod
    pixel_count: int  # over the whole batch


class OutputParams(NamedTuple):
    """The output and its per-filter vectors. The address of an absent vector is 0."""

    address: DeviceAddress
    mode: int  # an `OutputMode`
    row_length: int  # 32-bit elements per pixel
    threshold: DeviceAddress
    invert_mask: DeviceAddress  # packed: the channels whose sign is inverted after pooling
    scale: DeviceAddress
    bias: DeviceAddress


class BinaryConvParams(NamedTuple):
    """A layer whose input is packed bits."""

    x: DeviceAddress
    filters: DeviceAddress
    pixel_bytes: int
    shape: ConvShape
    output: OutputParams


class FirstLayerParams(NamedTuple):
    """A layer whose input is fp32, or uint8 indices into a (channel_count, 256) fp32 lookup table."""

    x: DeviceAddress
    strides: tuple[Int64, ...]  # in elements, in (N, H, W, C) order
    lookup_table: DeviceAddress
    filters: DeviceAddress
    shape: ConvShape
    output: OutputParams


type LayerParams = BinaryConvParams | FirstLayerParams


@ptx.device
def get_pixel_coord(shape: ConvShape, pixel: int) -> tuple[int, int, int]:
    """Return the image, y and x of a linear output pixel index."""
    row, x = fast_divmod(pixel, shape.output_width)
    image, y = fast_divmod(row, shape.output_height)
    return image, y, x


@ptx.device
def get_window_origin(shape: ConvShape, y: int, x: int) -> tuple[int, int]:
    """Return the input coordinates of the first tap, for an output position before pooling."""
    return int32(y * shape.stride[0] - shape.padding[0]), int32(x * shape.stride[1] - shape.padding[1])


@ptx.device
def is_in_bounds(shape: ConvShape, y: int, x: int) -> bool:
    return (y >= 0) & (y < shape.input_size[0]) & (x >= 0) & (x < shape.input_size[1])


@ptx.device
def get_input_address(params: BinaryConvParams, image: int, y: int, x: int) -> int:
    input_size = params.shape.input_size
    return params.x + ((int64(image) * input_size[0] + y) * input_size[1] + x) * params.pixel_bytes


@ptx.device
def get_output_address(output: OutputParams, pixel: int, index: int) -> int:
    return output.address + (int64(pixel) * output.row_length + index) * 4


@ptx.device
def load_integer_threshold(params: BinaryConvParams, column: int) -> int:
    """Return the ceiling of a filter's threshold, or `UNREACHABLE_SUM` for NaN or an out-of-range `column`."""
    limit = float32(UNREACHABLE_SUM)
    is_valid = column < params.shape.filter_count
    threshold = ptx.global_pointer(params.output.threshold, float32)[column] if is_valid else limit
    return int32(math.ceil(max(threshold, -limit))) if threshold < limit else int32(UNREACHABLE_SUM)


@ptx.device
def load_invert_mask(output: OutputParams, word_index: int) -> int:
    return ptx.global_pointer(output.invert_mask, int32)[word_index] if output.invert_mask else int32(0)


@ptx.device
def store_word(output: OutputParams, pixel: int, word_index: int, bits: int) -> None:
    word = bits ^ load_invert_mask(output, word_index)
    ptx.global_pointer(get_output_address(output, pixel, word_index), int32)[0] = word


@ptx.device
def sum_over_lanes(value: int, lane: int, lane_count: int) -> int:
    """Butterfly reduction over each group of `lane_count` lanes, a power of two. The whole warp must call it."""
    for level in ptx.unroll(5):
        if (1 << level) < lane_count:
            value = int32(value + ptx.shuffle(value, lane ^ (1 << level)))
    return value


@functools.cache
def make_pdl_prologue(use_pdl: bool) -> ptx.Op:
    """With `use_pdl`, the prologue lets the next kernel start, and then waits for the previous one."""

    @ptx.device
    def run_pdl_prologue() -> None:
        if use_pdl:
            ptx.start_next_kernel()
            ptx.wait_for_previous_kernel()

    return run_pdl_prologue
