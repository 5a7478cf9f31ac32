"""Grouped convolution: a depthwise kernel, one on tensor cores, one for everything else, or a launch for each group."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorcore.kernels import grouped_conv
from tensorcore.kernels.indexing import make_fast_divmod
from tensorcore.kernels.simt import depthwise_conv
from tensorcore.kernels.simt.grouped_conv import THREAD_COUNT, make_naive_grouped_kernel
from tensorcore.ops.conv.pixel_rows import get_fusion_error, get_vector_kernel_error, stage_pixel_rows
from tensorcore.ops.conv.problem import Conv2dProblem
from tensorcore.ops.elementwise.copy import ensure_aligned, ensure_contiguous, reshape_or_copy
from tensorcore.ops.elementwise.resample import take_elements
from tensorcore.ops.images import get_image_strides, get_window_axes
from tensorcore.ops.implementation import Implementation
from tensorcore.ops.vectorization import get_vector_length
from tensorcore.ops.window import Window
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import ALIGNMENT, ceil_div

_MAX_DEPTHWISE_FILTER_WIDTH = 11
_MAX_COLUMN_COUNT = 15  # input pixels that a thread holds in registers
_MAX_UNROLLED_LOAD_COUNT = 30
_MIN_DEPTHWISE_THREADS_PER_SM = 256  # With fewer, latency dominates, and each thread gets less work.
_MIN_GROUPED_BLOCKS_PER_SM = 2
# From this many channels and filters in a group, a GEMM for each group is preferred to the one grouped kernel.
_MIN_SPLIT_WIDTH = 96
_MIN_SPLIT_WIDTH_OVER_NAIVE = 16


@dataclass(frozen=True, kw_only=True)
class StripConfig:
    pixels_per_thread: int  # adjacent ones of an output row


class DepthwiseConv(Implementation[Conv2dProblem, StripConfig]):
    name = "depthwise"
    config_type = StripConfig

    def get_unsupported_reason(self, problem: Conv2dProblem) -> Exception | None:
        if not problem.group_count == problem.x.shape[3] == problem.out.shape[3]:
            return ValueError("the depthwise kernel needs one channel and one filter in each group")
        if problem.window.size[1] > _MAX_DEPTHWISE_FILTER_WIDTH or problem.out.size >= 2**31:
            return ValueError(
                f"the depthwise kernel needs filters at most {_MAX_DEPTHWISE_FILTER_WIDTH} wide, and 32-bit indices"
            )
        return get_vector_kernel_error(problem)

    def list_configs(self, problem: Conv2dProblem) -> list[StripConfig]:
        """Prefer the fewest instructions for a row, unless that leaves the GPU short of threads."""
        window = problem.window
        width = problem.out.shape[2]
        vector_count = ceil_div(problem.out.size // width * problem.dtype.itemsize, ALIGNMENT)
        min_thread_count = _MIN_DEPTHWISE_THREADS_PER_SM * problem.target.multiprocessor_count

        def count_columns(pixel_count: int) -> int:
            return (pixel_count - 1) * window.stride[1] + window.size[1]

        def estimate_cost(pixel_count: int) -> int:
            thread_cost = 2 * count_columns(pixel_count) + (pixel_count + 1) * window.size[1]
            return max(vector_count * ceil_div(width, pixel_count), min_thread_count) * thread_cost

        counts = [count for count in (7, 4, 2) if count_columns(count) <= _MAX_COLUMN_COUNT]
        counts = sorted(counts, key=estimate_cost) if window.dilation[1] == 1 else []
        return [StripConfig(pixels_per_thread=count) for count in (*counts, 1)]

    def pack_weights(self, plan: Plan, problem: Conv2dProblem) -> Conv2dProblem:
        """Lay out the filters as (R, S, C) in fp32, so that the kernel converts only the images."""
        weight = ensure_contiguous(plan, problem.weight[..., 0].transpose(1, 2, 0), np.dtype(np.float32))
        return replace(problem, weight=ensure_aligned(plan, weight.reshape(-1)).reshape(*weight.shape))

    def plan_launches(self, plan: Plan, problem: Conv2dProblem, config: StripConfig) -> None:
        window = problem.window
        pixel_count = config.pixels_per_thread
        if pixel_count > 1 and window.dilation[1] > 1:
            raise ValueError(f"a dilated filter needs pixels_per_thread=1, not {pixel_count}")
        x = problem.x if problem.x.strides[3] == 1 else ensure_contiguous(plan, problem.x, problem.dtype)
        image_count, output_height, output_width, channel_count = problem.out.shape
        load_count = window.size[0] * ((pixel_count - 1) * window.stride[1] + window.size[1])
        is_unrolled = pixel_count <= 2 and load_count <= _MAX_UNROLLED_LOAD_COUNT
        with stage_pixel_rows(plan, problem, 1) as (out, spec, epilogue):
            tile = depthwise_conv.DepthwiseTile(
                pixel_count=pixel_count,
                vector_length=min(get_vector_length(x), get_vector_length(x, out)),
                filter_width=window.size[1],
                stride=window.stride[1],
                unrolled_row_count=window.size[0] if is_unrolled else 1,
            )
            vector_count = channel_count // tile.vector_length
            strip_count = ceil_div(output_width, pixel_count)
            window_h, window_w = get_window_axes(x, window)
            params = depthwise_conv.DepthwiseParams(
                x=x.address,
                image_stride_bytes=np.int64(x.byte_strides[0]),
                row_stride_bytes=np.int64(x.byte_strides[1]),
                pixel_stride_bytes=np.int64(x.byte_strides[2]),
                tap_step_bytes=np.int64(x.byte_strides[2] * window.dilation[1]),
                weight=problem.weight.address,
                tap_stride_bytes=channel_count * 4,
                thread_count=image_count * output_height * strip_count * vector_count,
                vector_count=make_fast_divmod(vector_count),
                output_height=make_fast_divmod(output_height),
                strip_count=make_fast_divmod(strip_count),
                output_width=output_width,
                window_h=window_h,
                window_w=window_w,
            )
            use_pdl = plan.target.supports_pdl
            kernel = depthwise_conv.make_depthwise_kernel(x.dtype, spec, tile, plan.target.supports_mma_sync, use_pdl)
            block_count = ceil_div(params.thread_count, depthwise_conv.THREAD_COUNT)
            plan.launch(kernel, block_count, depthwise_conv.THREAD_COUNT, params, epilogue, use_pdl=use_pdl)


class GroupedMmaConv(Implementation[Conv2dProblem, StripConfig]):
    name = "grouped mma"
    config_type = StripConfig

    def get_unsupported_reason(self, problem: Conv2dProblem) -> Exception | None:
        if not problem.target.supports_mma_sync or problem.dtype.itemsize != 2:
            return ValueError(f"the grouped mma kernel needs 16-bit floats and Ampere or later, not {problem.target}")
        if problem.x.shape[3] % grouped_conv.VECTOR_LENGTH or problem.out.shape[3] % grouped_conv.VECTOR_LENGTH:
            return ValueError("the grouped mma kernel needs channel and filter counts that are multiples of 8")
        if problem.weight.shape[3] == 1:
            return ValueError("the grouped mma kernel needs more than one channel in each group")
        return get_vector_kernel_error(problem)

    def list_configs(self, problem: Conv2dProblem) -> list[StripConfig]:
        """Prefer the fewest loads and products, unless that leaves the GPU short of threads."""
        min_block_count = _MIN_GROUPED_BLOCKS_PER_SM * problem.target.multiprocessor_count

        def estimate_cost(config: StripConfig) -> float:
            strip = _make_strip(problem.window, config.pixels_per_thread)
            tap_cost = strip.input_count / strip.tap_count + 2 + 2 * ceil_div(strip.pixel_count, 2)
            return max(_count_grouped_blocks(problem, config), min_block_count) * tap_cost

        return sorted((StripConfig(pixels_per_thread=count) for count in (8, 7, 4, 2)), key=estimate_cost)

    def pack_weights(self, plan: Plan, problem: Conv2dProblem) -> Conv2dProblem:
        filter_count, height, width, channel_count = problem.weight.shape
        arguments = filter_count, height * width, channel_count, problem.group_count
        weight = take_elements(
            plan, reshape_or_copy(plan, problem.weight, -1), grouped_conv.get_filter_indices, *arguments
        )
        return replace(problem, weight=weight)

    def plan_launches(self, plan: Plan, problem: Conv2dProblem, config: StripConfig) -> None:
        x = ensure_aligned(plan, problem.x)
        image_count, output_height, output_width, filter_count = problem.out.shape
        tiling = _select_filter_tiling(problem)
        strip = _make_strip(problem.window, config.pixels_per_thread)
        window_h, window_w = get_window_axes(x, problem.window)
        params = grouped_conv.GroupedParams(
            x=x.address,
            x_strides=get_image_strides(x),
            input_step=window_w.stride if strip.tap_count == 1 else 1,
            filters=problem.weight.address,
            filter_tile_count=make_fast_divmod(len(tiling.first_channels)),
            filters_per_tile=tiling.filters_per_tile,
            filters_per_group=make_fast_divmod(filter_count // problem.group_count),
            channels_per_group=x.shape[3] // problem.group_count,
            k_tile_count=tiling.k_tile_count,
            image_count=image_count,
            output_height=make_fast_divmod(output_height),
            strip_count=make_fast_divmod(ceil_div(output_width, strip.pixel_count)),
            output_width=output_width,
            window_h=window_h,
            window_w=window_w,
        )
        use_pdl = plan.target.supports_pdl
        block_count = _count_grouped_blocks(problem, config)
        with stage_pixel_rows(plan, problem, ALIGNMENT // problem.out.dtype.itemsize) as (_, spec, epilogue):
            kernel = grouped_conv.make_grouped_kernel(x.dtype, spec, strip, use_pdl)
            plan.launch(kernel, block_count, grouped_conv.THREAD_COUNT, params, epilogue, use_pdl=use_pdl)


class NaiveGroupedConv(Implementation[Conv2dProblem, None]):
    name = "naive grouped"

    def get_unsupported_reason(self, problem: Conv2dProblem) -> Exception | None:
        return get_fusion_error(problem)

    def plan_launches(self, plan: Plan, problem: Conv2dProblem, config: None) -> None:
        image_count, _, output_width, filter_count = problem.out.shape
        out = problem.out.reshape(image_count, -1, filter_count)
        lowered = problem.reshape_epilogue(plan, image_count).lower(problem.dtype, out)
        blocks_per_image = ceil_div(out.size // image_count, THREAD_COUNT)
        if blocks_per_image * THREAD_COUNT >= 2**31:
            raise ValueError(f"one output image of shape {problem.out.shape[1:]} exceeds the limit of 2^31 elements")
        plan.launch(
            make_naive_grouped_kernel(problem.dtype, lowered.spec),
            image_count * blocks_per_image,
            THREAD_COUNT,
            problem.x.address,
            problem.weight.address,
            get_image_strides(problem.x),
            get_image_strides(problem.weight),
            *get_window_axes(problem.x, problem.window),
            *map(make_fast_divmod, (blocks_per_image, output_width, filter_count, filter_count // problem.group_count)),
            problem.weight.shape[3],
            lowered.params,
        )


def should_split_groups(problem: Conv2dProblem) -> bool:
    """Return whether to run each group as an ungrouped convolution. A user's function needs the whole column index."""
    width = min(problem.weight.shape[3], problem.out.shape[3] // problem.group_count)
    min_width = _MIN_SPLIT_WIDTH if GROUPED_MMA.can_implement(problem) else _MIN_SPLIT_WIDTH_OVER_NAIVE
    return width >= min_width and not problem.epilogue.function


def split_groups(problem: Conv2dProblem) -> Iterator[Conv2dProblem]:
    """Yield the ungrouped problem of each group."""
    if error := get_fusion_error(problem):
        raise error
    channel_count = problem.weight.shape[3]
    filter_count = problem.out.shape[3] // problem.group_count
    for group in range(problem.group_count):
        filters = slice(group * filter_count, (group + 1) * filter_count)
        epilogue = problem.epilogue.map_tiles(lambda tensor: tensor[..., filters])  # noqa: B023
        yield replace(
            problem,
            x=problem.x[..., group * channel_count : (group + 1) * channel_count],
            weight=problem.weight[filters],
            out=problem.out[..., filters],
            epilogue=replace(
                epilogue,
                bias=epilogue.bias and epilogue.bias[filters],
                scale=epilogue.scale and epilogue.scale[filters],
            ),
            group_count=1,
        )


def _make_strip(window: Window, pixel_count: int) -> grouped_conv.Strip:
    """The taps of a filter row share their loads if the pixels' windows overlap, and the loads fit the registers."""
    strip = grouped_conv.Strip(pixel_count=pixel_count, tap_count=window.size[1], stride=window.stride[1])
    can_share = window.dilation[1] == 1 and strip.stride < strip.tap_count and strip.input_count <= _MAX_COLUMN_COUNT
    return strip if can_share else strip._replace(tap_count=1, stride=1)


def _select_filter_tiling(problem: Conv2dProblem) -> grouped_conv.FilterTiling:
    channels_per_group = problem.x.shape[3] // problem.group_count
    return grouped_conv.select_filter_tiling(problem.out.shape[3], channels_per_group, problem.group_count)


def _count_grouped_blocks(problem: Conv2dProblem, config: StripConfig) -> int:
    image_count, height, width, _ = problem.out.shape
    strip_count = image_count * height * ceil_div(width, config.pixels_per_thread)
    return ceil_div(strip_count, grouped_conv.STRIPS_PER_BLOCK) * len(_select_filter_tiling(problem).first_channels)


DEPTHWISE = DepthwiseConv()
GROUPED_MMA = GroupedMmaConv()
NAIVE_GROUPED = NaiveGroupedConv()
#: From the fastest.
IMPLEMENTATIONS: tuple[Implementation[Conv2dProblem, Any], ...] = (DEPTHWISE, GROUPED_MMA, NAIVE_GROUPED)
