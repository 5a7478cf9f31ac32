"""The layout, scheduler and `wgmma` loop of the two weight-stationary kernels: sm90 convolutions of stride 1.

A CTA keeps 128 filters in shared memory. Each of its warpgroups owns one 8×8 patch of the output and iterates over the
batch independently, so one warpgroup's epilogue overlaps the others' MMAs. The input of a patch is loaded once, as
planes of 16 bytes per pixel. Eight pixels of a row are then a core matrix of an unswizzled `wgmma` operand, and a tap
is an offset in the descriptor. The filters are permuted so that a thread's 32 accumulators for a pixel form one output
word.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from numba import cuda, int32, int64

from tensorcore import ptx
from tensorcore.kernels.binary import layer
from tensorcore.kernels.binary.layer import VECTOR_BYTES, LayerParams
from tensorcore.kernels.indexing import FastDivmod, fast_divmod, unsigned_divmod
from tensorcore.kernels.types import DeviceAddress, Registers
from tensorcore.runtime.tensor import ceil_div

PATCH_SIZE = 8
TILE_N = 128  # filters per CTA
WARPGROUP_COUNT = 3
THREAD_COUNT = 128 * WARPGROUP_COUNT
FILTERS_OFFSET = 4 * TILE_N  # in shared memory, after the int32 thresholds
# compute-sanitizer bounds-checks an operand whose core matrices overlap as if it were dense.
_TAIL_PADDING_BYTES = 64 * 32


@dataclass(frozen=True, kw_only=True)
class PatchLayout:
    """Shared memory: the thresholds, the filters, and `stage_count` input patches for each warpgroup."""

    filter_size: tuple[int, int]
    plane_count: int  # 16-byte vectors per pixel
    mma_n: int
    stage_count: int

    @property
    def input_width(self) -> int:
        return PATCH_SIZE + self.filter_size[1] - 1

    @property
    def input_pixel_count(self) -> int:
        return (PATCH_SIZE + self.filter_size[0] - 1) * self.input_width

    @property
    def k_vector_count(self) -> int:
        """The size of one filter, in 16-byte vectors."""
        return self.filter_size[0] * self.filter_size[1] * self.plane_count

    @property
    def mma_k_count(self) -> int:
        """A `wgmma` consumes two vectors along K. An odd count is padded with a filter vector of zeros."""
        return ceil_div(self.k_vector_count, 2)

    @property
    def stage_bytes(self) -> int:
        return self.plane_count * self.input_pixel_count * VECTOR_BYTES

    @property
    def stages_offset(self) -> int:
        return FILTERS_OFFSET + 2 * self.mma_k_count * self.mma_n * VECTOR_BYTES

    @property
    def smem_bytes(self) -> int:
        return self.stages_offset + WARPGROUP_COUNT * self.stage_count * self.stage_bytes + _TAIL_PADDING_BYTES


class PatchScheduler(NamedTuple):
    """Assigns `batch_stride` warpgroups to each patch position. Each processes every `batch_stride`th image."""

    patch_count: FastDivmod  # per image
    patch_count_x: FastDivmod
    batch_stride: int
    prefetch_weights: bool  # whether filters and thresholds may be read before the PDL wait


class WarpgroupTile(NamedTuple):
    """A warpgroup's first image and patch origin, and the calling thread's output words."""

    first_image: int
    y: int
    x: int
    output_address: DeviceAddress  # in image 0
    store_count: int  # how many of the thread's two words are in bounds
    invert_mask: int


@ptx.device
def get_filter_index(column: int) -> int:
    """Return the filter in a `wgmma` column. `get_register_index` inverts this permutation."""
    return int32(cuda.blockIdx.y * TILE_N + 16 * (column & 6) + 2 * (column & 8) + 8 * (column & 1) + (column >> 4))


@ptx.device
def get_register_index(bit: int, row: int) -> int:
    """Return the accumulator register of one bit of a thread's word, for its upper (0) or lower (1) pixel."""
    return 8 * (bit & 7) + 4 * (bit >> 4) + 2 * row + ((bit >> 3) & 1)


@ptx.device
def get_column_index(register: int) -> int:
    return 8 * (register >> 2) + 2 * (cuda.threadIdx.x & 3) + (register & 1)


@ptx.device
def get_warpgroup_tile(params: LayerParams, scheduler: PatchScheduler, warpgroup_index: int) -> WarpgroupTile:
    """A thread owns two vertically adjacent pixels. With pooling, only the quads of even columns store."""
    shape = params.shape
    thread = cuda.threadIdx.x
    pool_shift = shape.pool_size >> 1
    batch_offset, patch = fast_divmod(warpgroup_index * cuda.gridDim.x + cuda.blockIdx.x, scheduler.patch_count)
    patch_y, patch_x = fast_divmod(patch, scheduler.patch_count_x)
    y = (PATCH_SIZE * patch_y + 2 * ((thread >> 5) & 3)) >> pool_shift
    x = (PATCH_SIZE * patch_x + ((thread >> 2) & 7)) >> pool_shift
    is_storing = x < shape.output_width.value and ((thread >> 2) & pool_shift) == 0
    store_count = min(shape.output_height.value - y, 2 - pool_shift) if is_storing else 0
    word_index = int32(4 * cuda.blockIdx.y + (thread & 3))
    output_address = layer.get_output_address(params.output, y * shape.output_width.value + x, word_index)
    first_image = int32(batch_offset if batch_offset < scheduler.batch_stride else shape.batch_size)
    return WarpgroupTile(
        first_image=first_image,
        y=int32(PATCH_SIZE * patch_y),
        x=int32(PATCH_SIZE * patch_x),
        output_address=output_address,
        store_count=int32(store_count),
        invert_mask=layer.load_invert_mask(params.output, word_index),
    )


@ptx.device
def store_words(params: LayerParams, tile: WarpgroupTile, image: int, upper_word: int, lower_word: int) -> None:
    shape = params.shape
    row_stride = int64(shape.output_width.value) * params.output.row_length
    words = ptx.global_pointer(tile.output_address + image * (4 * shape.output_height.value * row_stride), int32)
    if shape.pool_size == 2:
        upper_word = int32(upper_word | lower_word)
        upper_word = int32(upper_word | ptx.shuffle(upper_word, cuda.threadIdx.x ^ 4))
    if tile.store_count > 0:
        words[0] = upper_word ^ tile.invert_mask
    if tile.store_count > 1:
        words[row_stride] = lower_word


@functools.cache
def make_filter_loader(layout: PatchLayout) -> ptx.Op:
    """`load_filters` issues the copies of the CTA's filters, from (filter, tap, plane) to (plane, tap, column)."""
    vector_count = layout.k_vector_count
    padded_vector_count = 2 * layout.mma_k_count
    plane_count = layout.plane_count
    mma_n = layout.mma_n

    @ptx.device
    def load_filters(params: LayerParams, smem_filters: int) -> None:
        for column in ptx.loop(cuda.threadIdx.x >> 2, TILE_N, THREAD_COUNT // 4):
            filter_index = get_filter_index(column)
            for vector in ptx.loop(cuda.threadIdx.x & 3, padded_vector_count, 4):
                tap, plane = unsigned_divmod(vector, plane_count)
                is_padding = filter_index >= params.shape.filter_count or vector == vector_count
                k_index = vector if vector == vector_count else plane * (vector_count // plane_count) + tap
                offset = 0 if is_padding else (int64(filter_index) * vector_count + vector) * VECTOR_BYTES
                source = params.filters + offset
                ptx.cp_async_or_zeros(smem_filters + (k_index * mma_n + column) * VECTOR_BYTES, source, is_padding)
        ptx.cp_async_commit()

    return load_filters


@functools.cache
def make_patch_mma(layout: PatchLayout, ptx_type: str) -> ptx.Op:
    """`issue_mma` issues and commits every `wgmma` of one patch."""
    mma = ptx.wgmma(layout.mma_n, ptx_type)
    filter_height, filter_width = layout.filter_size
    mma_k_count = layout.mma_k_count
    last_vector = layout.k_vector_count - 1
    input_width = layout.input_width
    pixel_count = layout.input_pixel_count
    mma_n = layout.mma_n

    @ptx.device
    def get_patch_offset(vector: int) -> int:
        """In a descriptor's units of 16 bytes."""
        plane, tap = unsigned_divmod(min(vector, last_vector), filter_height * filter_width)
        return plane * pixel_count + tap // filter_width * input_width + tap % filter_width

    @ptx.device
    def issue_mma(accumulator: Registers, smem_patch: int, smem_filters: int) -> None:
        a_descriptor = ptx.descriptor(smem_patch, 0, 0, input_width * VECTOR_BYTES)
        b_descriptor = ptx.descriptor(smem_filters, 0, mma_n * VECTOR_BYTES, 8 * VECTOR_BYTES)
        ptx.wgmma_fence()
        for mma_k_index in ptx.unroll(mma_k_count):
            first_offset = get_patch_offset(2 * mma_k_index)
            second_offset = get_patch_offset(2 * mma_k_index + 1)
            # The leading-dimension offset, from bit 16, is the distance between the two vectors.
            a = a_descriptor + first_offset + ((second_offset - first_offset) << 16)
            mma(accumulator, a, b_descriptor + 2 * mma_k_index * mma_n, mma_k_index > 0)
        ptx.wgmma_commit()

    return issue_mma
