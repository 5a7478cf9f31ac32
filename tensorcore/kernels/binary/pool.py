"""A 2×2 max-pool of packed signs, which is the OR of their bits."""

from numba import cuda, int32, int64

from tensorcore import ptx
from tensorcore.kernels.binary.layer import ConvShape, OutputParams, get_pixel_coord, store_word
from tensorcore.kernels.indexing import FastDivmod, fast_divmod
from tensorcore.kernels.types import DeviceAddress

THREAD_COUNT = 256


@cuda.jit(launch_bounds=THREAD_COUNT)
def pool_bits(
    words: DeviceAddress, image_size: tuple[int, int], word_count: FastDivmod, shape: ConvShape, output: OutputParams
) -> None:
    """`words` is (N, *image_size, word_count). Each thread stores one output word."""
    pixel, word_index = fast_divmod(cuda.blockIdx.x * THREAD_COUNT + cuda.threadIdx.x, word_count)
    if pixel < shape.pixel_count:
        image, y, x = get_pixel_coord(shape, pixel)
        bits = int32(0)
        for tap in ptx.unroll(4):
            input_pixel = (int64(image) * image_size[0] + 2 * y + (tap >> 1)) * image_size[1] + 2 * x + (tap & 1)
            bits = int32(bits | ptx.global_pointer(words, int32)[input_pixel * word_count.value + word_index])
        store_word(output, pixel, word_index, bits)
