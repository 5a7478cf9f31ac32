"""Global average pooling: the mean of each channel over a whole image."""

import functools

from numba import cuda, float32, int32

from tensorcore import ptx
from tensorcore.jit.numba_compat import Kernel
from tensorcore.kernels.types import DeviceAddress, Registers

THREAD_COUNT = 64
CHANNELS_PER_BLOCK = 64
_CHANNELS_PER_THREAD = 8
_PIXEL_LANE_COUNT = 8  # Adjacent lanes that share channels. Each accumulates every eighth pixel.
_LOADS_IN_FLIGHT = 8

_store_vector = ptx.store("global", 16)


@functools.cache
def make_global_pool_kernel(itemsize: int, use_pdl: bool) -> Kernel:
    """Reduce contiguous (N, pixels, C) fp16 or uint8 to fp16 sums times `scale`. The grid is (N, C / 64)."""
    load_vector = ptx.load("global", _CHANNELS_PER_THREAD * itemsize)

    @ptx.device
    def extract_element(words: Registers, index: int) -> float:
        if itemsize == 2:
            return ptx.from_f16(words[index >> 1] >> ((index & 1) * 16))
        return float32((words[index >> 2] >> ((index & 3) * 8)) & 0xFF)

    @cuda.jit(launch_bounds=THREAD_COUNT)
    def global_pool(x: DeviceAddress, out: DeviceAddress, pixel_count: int, channel_count: int, scale: float) -> None:
        pixel_lane = cuda.threadIdx.x & 7
        channel = cuda.blockIdx.y * CHANNELS_PER_BLOCK + (cuda.threadIdx.x >> 3) * _CHANNELS_PER_THREAD
        accumulator = cuda.local.array(_CHANNELS_PER_THREAD, float32)
        words = cuda.local.array((_LOADS_IN_FLIGHT, 4), int32)
        for i in ptx.unroll(_CHANNELS_PER_THREAD):
            accumulator[i] = 0
        if use_pdl:
            ptx.wait_for_previous_kernel()
            ptx.start_next_kernel()
        for first_pixel in ptx.loop(pixel_lane, pixel_count, _PIXEL_LANE_COUNT * _LOADS_IN_FLIGHT):
            for j in ptx.unroll(_LOADS_IN_FLIGHT):
                pixel = min(first_pixel + _PIXEL_LANE_COUNT * j, pixel_count - 1)
                index = (cuda.blockIdx.x * pixel_count + pixel) * channel_count + channel
                load_vector(words[j], x + index * itemsize)
            for j in ptx.unroll(_LOADS_IN_FLIGHT):
                if first_pixel + _PIXEL_LANE_COUNT * j < pixel_count:
                    for i in ptx.unroll(_CHANNELS_PER_THREAD):
                        accumulator[i] = ptx.add(accumulator[i], extract_element(words[j], i))
        for i in ptx.unroll(_CHANNELS_PER_THREAD):
            for bit in ptx.unroll(3):  # a butterfly reduction over the pixel lanes
                accumulator[i] = ptx.add(accumulator[i], cuda.shfl_xor_sync(-1, accumulator[i], 1 << bit))
            accumulator[i] = ptx.multiply(accumulator[i], scale)
        for i in ptx.unroll(_CHANNELS_PER_THREAD // 2):
            words[0, i] = ptx.to_f16(accumulator[2 * i]) | (ptx.to_f16(accumulator[2 * i + 1]) << 16)
        if pixel_lane == 0:
            _store_vector(out + (cuda.blockIdx.x * channel_count + channel) * 2, words[0])

    return global_pool
