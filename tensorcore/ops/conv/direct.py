"""Direct convolution on CUDA cores."""

import math

import numpy as np

from tensorcore.dtypes import get_accumulator_dtype
from tensorcore.kernels.indexing import make_fast_divmod
from tensorcore.kernels.simt.direct_conv import Box, BoxAxis, OutputTiling, make_direct_kernel
from tensorcore.ops.conv.direct_config import DirectConfig, select_config
from tensorcore.ops.conv.problem import Conv2dProblem
from tensorcore.ops.images import get_window_axes
from tensorcore.ops.implementation import Implementation
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import ALIGNMENT, Tensor, ceil_div

_MONOTONIC_ACTIVATIONS = (None, "relu", "relu6", "tanh", "sigmoid")


class DirectConv(Implementation[Conv2dProblem, DirectConfig]):
    name = "direct"
    config_type = DirectConfig

    def get_unsupported_reason(self, problem: Conv2dProblem) -> Exception | None:
        epilogue = problem.epilogue
        if problem.shortcut or problem.weight.dtype != problem.dtype or problem.group_count != 1:
            return ValueError("the direct algorithm takes operands of one type, one group and no shortcut")
        is_monotonic = epilogue.activation in _MONOTONIC_ACTIVATIONS and not (
            epilogue.is_scaled or epilogue.function or epilogue.final_steps
        )
        if problem.pool_size != 1 and (epilogue.residual or not is_monotonic):
            return ValueError(
                "the direct kernel pools before its epilogue, which must be a bias and a monotonic activation"
            )
        if not self.list_configs(problem):
            return ValueError(
                f"a window that spans {problem.window.span} pixels is too large for `direct`: use `im2col`"
            )
        return None

    def list_configs(self, problem: Conv2dProblem) -> list[DirectConfig]:
        config = select_config(problem.target, problem.x, problem.out, problem.window, problem.pool_size)
        return [config] if config else []

    def plan_launches(self, plan: Plan, problem: Conv2dProblem, config: DirectConfig) -> None:
        out = problem.out
        window = problem.window
        image_count, _, _, filter_count = out.shape
        patch_height, patch_width = config.get_patch_size(window)
        row_stride = config.get_row_stride(window)
        filter_height, filter_width = window.size
        block_filters = config.filters_per_block
        chunk = config.channels_per_chunk
        x = _make_box(
            problem.x,
            offset=config.get_filter_element_count(window),
            sizes=(patch_width, patch_height, chunk, config.tile_images),
            strides=(1, row_stride, patch_height * row_stride, chunk * patch_height * row_stride),
        )
        weight = _make_box(
            problem.weight,
            offset=block_filters,
            sizes=(filter_width, filter_height, chunk, block_filters),
            strides=(block_filters, filter_width * block_filters, filter_height * filter_width * block_filters, 1),
        )
        lengths = out.shape[2], out.shape[1], image_count
        tile_shape = config.tile_shape[::-1]
        tile_counts = tuple(map(ceil_div, lengths, tile_shape))
        tiling = OutputTiling(
            lengths=lengths,
            tile_shape=tuple(map(make_fast_divmod, tile_shape)),
            tile_counts=tuple(map(make_fast_divmod, tile_counts)),
        )
        epilogue = problem.reshape_epilogue(plan, image_count)
        lowered = epilogue.lower(problem.dtype, out.reshape(image_count, -1, filter_count), specialize=True)
        plan.launch(
            make_direct_kernel(problem.dtype, lowered.spec, config.thread_tile, _get_store_width(out, config)),
            math.prod(tile_counts) * ceil_div(filter_count, block_filters),
            config.thread_count,
            x,
            weight,
            lowered.params,
            tiling,
            *get_window_axes(problem.x, window),
            shared=config.get_shared_bytes(window, problem.dtype),
        )


def _make_box(tensor: Tensor, offset: int, sizes: tuple[int, ...], strides: tuple[int, ...]) -> Box:
    """`offset` and `strides` are in elements of shared memory, for the axes (W, H, C, N) of an (N, H, W, C) tensor."""
    itemsize = get_accumulator_dtype(tensor.dtype).itemsize
    ordered = tensor.transpose(2, 1, 3, 0)
    width, height, channels, images = (
        BoxAxis(
            size=make_fast_divmod(size),
            length=length,
            global_stride_bytes=np.int64(global_stride),
            shared_stride_bytes=stride * itemsize,
        )
        for size, length, global_stride, stride in zip(sizes, ordered.shape, ordered.byte_strides, strides, strict=True)
    )
    return Box(
        address=tensor.address,
        shared_offset=offset * itemsize,
        element_count=math.prod(sizes),
        axes=(width, height, channels, images),
    )


def _get_store_width(out: Tensor, config: DirectConfig) -> int:
    """Return the most filters that are adjacent and aligned at every pixel."""
    if out.strides[3] != 1:
        return 1
    first_element = (out.buffer.misalignment + out.offset) // out.dtype.itemsize
    max_width = ALIGNMENT // out.dtype.itemsize
    return math.gcd(max_width, config.thread_tile.filter_count, out.shape[3], first_element, *out.strides[:3])


DIRECT = DirectConv()
