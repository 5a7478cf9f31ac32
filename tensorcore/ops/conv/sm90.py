"""Convolution as an implicit GEMM on the sm90 kernel, whose TMA loads gather the pixels."""

import functools
import math
from dataclasses import replace

import numpy as np

from tensorcore.kernels.indexing import make_fast_divmod
from tensorcore.kernels.sm90.loaders import ConvOperands, Loader, OperandMaps, make_conv_loader
from tensorcore.kernels.sm90.matrix_copy import get_uint8_filter_order
from tensorcore.ops.conv.problem import Conv2dProblem, ProjectionShortcut, get_implicit_gemm_error
from tensorcore.ops.elementwise.copy import (
    ensure_aligned,
    ensure_contiguous,
    make_padded_copy,
    reshape_or_copy,
    try_reshape,
)
from tensorcore.ops.gemm.limbs import decompose_if_int32, get_mainloop_bytes
from tensorcore.ops.gemm.sm90_launch import make_operand_maps, plan_sm90_kernel
from tensorcore.ops.implementation import Implementation
from tensorcore.ops.window import Window
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import (
    ALIGNMENT,
    CACHE_LINE_BYTES,
    Im2colMap,
    NoTensorMap,
    Tensor,
    TiledMap,
    ceil_div,
    round_up,
)
from tensorcore.tuning.sm90 import COST_MODEL, ProblemShape, Sm90Config, estimate_cycles, list_configs, select_config

_NO_MAPS = OperandMaps(full_map=NoTensorMap, tail_map=NoTensorMap, box_rows=0, tail_start=0, row_stop=0)


class Sm90Conv(Implementation[Conv2dProblem, Sm90Config]):
    name = "sm90 implicit"
    config_type = Sm90Config

    def get_unsupported_reason(self, problem: Conv2dProblem) -> Exception | None:
        if not problem.target.supports_wgmma:
            return ValueError(f"wgmma needs Hopper, not {problem.target}")
        if problem.dtype == np.float64:
            return TypeError("wgmma has no instruction for float64")
        if problem.dtype == np.int32 and (problem.shortcut or problem.out.dtype == np.uint8):
            return TypeError("the sm90 kernel takes int32 operands with neither a shortcut nor a uint8 output")
        if not can_gather(problem.window):
            return ValueError(f"TMA's im2col mode cannot describe {problem.window}")
        return get_implicit_gemm_error(problem)

    def list_configs(self, problem: Conv2dProblem) -> list[Sm90Config]:
        return list_configs(get_problem_shape(problem), problem.target)

    def select_config(self, problem: Conv2dProblem) -> Sm90Config:
        return select_config(get_problem_shape(problem), problem.target)

    def pack_weights(self, plan: Plan, problem: Conv2dProblem) -> Conv2dProblem:
        """Lay out the filters as (K, taps, C)."""
        if problem.dtype == np.int32:  # The decomposition into limbs reads any strides.
            weight = problem.weight
            return replace(problem, weight=reshape_or_copy(plan, weight, weight.shape[0], -1, weight.shape[3]))
        pack = functools.partial(pack_filters, plan, is_uint8_output=_stores_uint8(problem), transpose=False)
        problem = replace(problem, weight=pack(problem.weight))
        if _should_pad_filters(replace(problem, shortcut=None)):
            problem = replace(
                problem, weight=ensure_aligned(plan, problem.weight, CACHE_LINE_BYTES // problem.dtype.itemsize)
            )
        return replace(
            problem, shortcut=problem.shortcut and replace(problem.shortcut, weight=pack(problem.shortcut.weight))
        )

    def plan_launches(self, plan: Plan, problem: Conv2dProblem, config: Sm90Config) -> None:
        x = ensure_aligned(plan, decompose_if_int32(plan, problem.x, config.tile_k_bytes))
        weight = decompose_if_int32(plan, problem.weight, config.tile_k_bytes)
        shortcut = problem.shortcut and replace(problem.shortcut, x=ensure_aligned(plan, problem.shortcut.x))
        shape = get_problem_shape(problem, config.tile_k_bytes)
        make_operands = functools.partial(make_conv_operands, x, weight, problem.window, shortcut=shortcut)
        epilogue = problem.reshape_epilogue(plan)
        if shape.output_itemsize == 1 and config.tile_n % (128 * config.epilogue_subtile_count):
            raise ValueError(f"{config} cannot store uint8: each epilogue subtile must be a multiple of 128 columns")
        plan_sm90_kernel(plan, shape, config, make_operands, a=x, b=weight, out=problem.out, epilogue=epilogue)


def can_gather(window: Window) -> bool:
    """Return whether TMA's im2col mode can describe `window`."""
    return max(window.stride) <= 8 and max(max(window.padding) + max(window.extra_padding), *window.span) <= 127


def get_problem_shape(problem: Conv2dProblem, tile_k_bytes: int = 0) -> ProblemShape:
    """A K tile holds channels of one tap, so few channels get a short one."""
    itemsize = problem.dtype.itemsize
    pixel_bytes = problem.x.shape[3] * itemsize

    def count_k_tiles(x: Tensor, size_bytes: int) -> int:
        return ceil_div(get_mainloop_bytes(problem.dtype, x.shape[3], size_bytes), size_bytes)

    tile_k_bytes = tile_k_bytes or min((128, 64, 32), key=lambda size: count_k_tiles(problem.x, size) * (size + 24))
    k_tile_count = math.prod(problem.window.size) * count_k_tiles(problem.x, tile_k_bytes)
    if problem.shortcut:
        k_tile_count += count_k_tiles(problem.shortcut.x, tile_k_bytes)
    is_staged_as_is = problem.out.dtype.itemsize == 2 or _stores_uint8(problem)
    return ProblemShape(
        batch_count=1,
        m=problem.pixel_count,
        n=problem.weight.shape[0],
        k_tile_count=k_tile_count,
        tile_k_bytes=tile_k_bytes,
        output_itemsize=problem.out.dtype.itemsize if is_staged_as_is else 4,
        a_row_stride_bytes=pixel_bytes,
        b_row_stride_bytes=problem.weight.shape[-1] * itemsize,
        is_im2col=True,
    )


def pack_filters(plan: Plan, weight: Tensor, *, is_uint8_output: bool, transpose: bool) -> Tensor:
    """Return (K, R, S, C) filters as (K, taps, C) where TMA can read them, in the order that the epilogue needs."""
    filter_count, _, _, channel_count = weight.shape
    if is_uint8_output:
        groups = weight.reshape(filter_count // 16, *get_uint8_filter_order(transpose), *weight.shape[1:])
        weight = ensure_contiguous(plan, groups.transpose(0, 2, 1, 3, 4, 5, 6), weight.dtype).reshape(*weight.shape)
    rows = try_reshape(weight, (-1, channel_count))
    if not (rows and rows.is_aligned):
        row_length = round_up(channel_count, ALIGNMENT // weight.dtype.itemsize)
        rows = make_padded_copy(plan, weight, (*weight.shape[:3], row_length), weight.dtype).reshape(-1, row_length)
    return rows.reshape(filter_count, -1, rows.shape[1])[..., :channel_count]


def make_conv_operands(
    x: Tensor,
    weight: Tensor,
    window: Window,
    config: Sm90Config,
    rows: range,
    shortcut: ProjectionShortcut | None = None,
) -> tuple[ConvOperands, Loader]:
    """Return the loader and its argument, for images and (K, taps, C) filters that TMA can read."""
    tile_k = config.tile_k_bytes // x.dtype.itemsize
    swizzle = config.tile_k_bytes
    round_to_tf32 = x.dtype == np.float32  # `wgmma` would truncate.

    def make_maps(image: Tensor, filters: Tensor, window: Window) -> tuple[OperandMaps, OperandMaps]:
        lower = -window.padding[0], -window.padding[1]
        bottom, right = (window.padding[axis] + window.extra_padding[axis] for axis in (0, 1))
        upper = bottom - window.span[0] + 1, right - window.span[1] + 1
        image_maps = make_operand_maps(
            rows,
            config.tile_m // config.cluster_n,
            lambda count: Im2colMap(image, lower, upper, window.stride, count, tile_k, swizzle, round_to_tf32),
        )
        filter_maps = make_operand_maps(
            range(filters.shape[0]),
            config.tile_n // config.cluster_m,
            lambda count: TiledMap(filters, (count, 1, tile_k), swizzle, round_to_tf32),
        )
        return image_maps, filter_maps

    image_maps, filter_maps = make_maps(x, weight, window)
    shortcut_maps = make_maps(shortcut.x, shortcut.weight, shortcut.window) if shortcut else (_NO_MAPS, _NO_MAPS)
    output_height, output_width = window.get_output_size(*x.shape[1:3])
    k_tiles_per_tap = ceil_div(x.shape[3], tile_k)
    operands = ConvOperands(
        image=image_maps,
        filters=filter_maps,
        shortcut_image=shortcut_maps[0],
        shortcut_filters=shortcut_maps[1],
        output_height=make_fast_divmod(output_height),
        output_width=make_fast_divmod(output_width),
        k_tiles_per_tap=make_fast_divmod(k_tiles_per_tap),
        filter_width=make_fast_divmod(window.size[1]),
        stride=window.stride,
        padding=window.padding,
        dilation=window.dilation,
        shortcut_start=k_tiles_per_tap * weight.shape[1],
        shortcut_stride=shortcut.stride if shortcut else 0,
    )
    return operands, make_conv_loader(config.tile, x.dtype.itemsize)


def _stores_uint8(problem: Conv2dProblem) -> bool:
    """Return whether the kernel itself stores uint8, which needs the filters permuted in groups of 16."""
    return problem.out.dtype == np.uint8 and problem.weight.shape[0] % 16 == 0


def _should_pad_filters(problem: Conv2dProblem) -> bool:
    """Return whether to copy the filters to whole cache lines, which makes a convolution about an eighth faster."""
    shape = get_problem_shape(problem)
    if (
        shape.b_row_stride_bytes % CACHE_LINE_BYTES == 0
        or shape.b_row_stride_bytes <= CACHE_LINE_BYTES // 2
        or shape.m <= 4096
    ):
        return False
    return estimate_cycles(shape, select_config(shape, problem.target), problem.target) > 16 * COST_MODEL.launch_cycles


SM90 = Sm90Conv()
