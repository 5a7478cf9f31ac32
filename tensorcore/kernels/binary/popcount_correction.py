"""Converts the AND-popcounts of tensor cores to ±1 dot products. Over the K values that are not padding,

    dot = 4 × popcount(a AND w) − 2 × popcount(a) + (K − 2 × popcount(w)).

The second term depends on the row. The third depends on the column and on the row's border class: the set of taps that
fall in the padding. All interior positions share one class. One small kernel computes both terms before the GEMM.
"""

import functools
from typing import NamedTuple

from numba import cuda, int32, int64, uint32

from tensorcore import ptx
from tensorcore.jit.numba_compat import Kernel
from tensorcore.kernels.binary import layer
from tensorcore.kernels.binary.layer import VECTOR_BYTES, BinaryConvParams, ConvShape, OutputMode
from tensorcore.kernels.indexing import FastDivmod, fast_divmod
from tensorcore.kernels.types import DeviceAddress, Registers

THREAD_COUNT = 256

load_vector = ptx.load("global", VECTOR_BYTES)
load_pair = ptx.load("global", 8)


class BorderClasses(NamedTuple):
    """Along one axis, the `repeat_count` positions after `interior_start` share its class. Others have their own."""

    interior_start: int
    repeat_count: int
    class_count: FastDivmod


class PopcountCorrection(NamedTuple):
    """The two int32 tables. A threshold is subtracted from the column terms, so the epilogue only tests a sign."""

    row_terms: DeviceAddress  # (row_count, 2): the term, and the offset of the row's border class in `column_terms`
    column_terms: DeviceAddress  # (border classes, padded columns)
    row_count: int


@ptx.device
def _get_border_class(classes: BorderClasses, position: int) -> int:
    return int32(position - min(max(position - classes.interior_start, 0), classes.repeat_count))


@ptx.device
def _get_first_position(classes: BorderClasses, border_class: int) -> int:
    return int32(border_class + classes.repeat_count * (border_class > classes.interior_start))


@ptx.device
def _get_tap_range(shape: ConvShape, axis: int, origin: int) -> tuple[int, int]:
    """Return the start and stop of the in-bounds taps along `axis`."""
    start = int32(max(0, -origin))
    return start, int32(max(start, min(shape.filter_size[axis], shape.input_size[axis] - origin)))


@functools.cache
def make_kernel(use_pdl: bool) -> Kernel:
    """`1 << lane_shift` lanes reduce each of the `term_count` terms. The row terms have the lowest indices."""
    run_pdl_prologue = layer.make_pdl_prologue(use_pdl)

    @cuda.jit(launch_bounds=THREAD_COUNT)
    def compute_popcount_correction(
        params: BinaryConvParams,
        correction: PopcountCorrection,
        classes_y: BorderClasses,
        classes_x: BorderClasses,
        padded_n: FastDivmod,
        lane_shift: int,
        term_count: int,
    ) -> None:
        shape = params.shape
        thread = cuda.threadIdx.x
        lanes_per_term = int32(1 << lane_shift)
        index = int32(min(cuda.blockIdx.x * (THREAD_COUNT >> lane_shift) + (thread >> lane_shift), term_count))
        is_row = index < correction.row_count
        column = int32(0)
        if is_row:
            image, y, x = layer.get_pixel_coord(shape, index)
            class_offset = _get_border_class(classes_y, y) * classes_x.class_count.value
            border_class = int32(class_offset + _get_border_class(classes_x, x))
            top, left = layer.get_window_origin(shape, y, x)
            address = layer.get_input_address(params, image, top, left)
            row_stride_bytes = int64(shape.input_size[1]) * params.pixel_bytes
        else:
            border_class, column = fast_divmod(index - correction.row_count, padded_n)
            class_y, class_x = fast_divmod(border_class, classes_x.class_count)
            y = _get_first_position(classes_y, class_y)
            x = _get_first_position(classes_x, class_x)
            top, left = layer.get_window_origin(shape, y, x)
            row_stride_bytes = int64(shape.filter_size[1]) * params.pixel_bytes
            address = params.filters + min(column, shape.filter_count - 1) * shape.filter_size[0] * row_stride_bytes
        r_start, r_stop = _get_tap_range(shape, 0, top)
        s_start, s_stop = _get_tap_range(shape, 1, left)
        run_pdl_prologue()
        words = cuda.local.array(4, uint32)
        popcount = int32(0)
        lane_offset = (thread & (lanes_per_term - 1)) * VECTOR_BYTES
        for r in ptx.loop(r_start, r_stop, 1):
            first_offset = s_start * params.pixel_bytes + lane_offset
            for offset in ptx.loop(first_offset, s_stop * params.pixel_bytes, lanes_per_term * VECTOR_BYTES):
                load_vector(words, address + r * row_stride_bytes + offset)
                for i in ptx.unroll(4):
                    popcount = int32(popcount + int32(cuda.popc(words[i])))
        popcount = layer.sum_over_lanes(popcount, thread, lanes_per_term)
        if lane_offset == 0 and is_row:
            row_entry = ptx.global_pointer(correction.row_terms + 8 * int64(index), int32)
            row_term = -2 * popcount
            column_terms_offset = border_class * padded_n.value
            row_entry[0] = row_term
            row_entry[1] = column_terms_offset
        elif lane_offset == 0 and index < term_count:
            threshold = layer.load_integer_threshold(params, column) if params.output.mode == OutputMode.BITS else 0
            k = (r_stop - r_start) * (s_stop - s_start) * shape.channel_count
            column_term = k - 2 * popcount - threshold
            ptx.global_pointer(correction.column_terms, int32)[index - correction.row_count] = column_term

    return compute_popcount_correction


@functools.cache
def make_corrector(column_count: int) -> ptx.Op:
    """`apply_correction` converts a warp's popcounts for 16 rows and `column_count` columns to dot products.

    In `mma` and `wgmma`, register `4 j + 2 h + e` holds row `lane // 4 + 8 h` and column `8 j + 2 (lane % 4) + e`.
    """

    @ptx.device
    def apply_correction(
        accumulator: Registers, correction: PopcountCorrection, first_row: int, first_column: int
    ) -> None:
        lane = cuda.threadIdx.x & 31
        row_entries = cuda.local.array((2, 2), int32)
        column_terms = cuda.local.array(2, int32)
        column_addresses = cuda.local.array(2, int64)
        for h in ptx.unroll(2):
            row = min(first_row + 8 * h + (lane >> 2), correction.row_count - 1)
            load_pair(row_entries[h], correction.row_terms + 8 * row)
            column_addresses[h] = correction.column_terms + 4 * (row_entries[h, 1] + first_column + 2 * (lane & 3))
        for j in ptx.unroll(column_count // 8):
            for h in ptx.unroll(2):
                if h == 0 or row_entries[1, 1] != row_entries[0, 1]:
                    load_pair(column_terms, column_addresses[h] + 32 * j)
                for e in ptx.unroll(2):
                    register = 4 * j + 2 * h + e
                    accumulator.flat[register] = 4 * accumulator.flat[register] + row_entries[h, 0] + column_terms[e]

    return apply_correction
