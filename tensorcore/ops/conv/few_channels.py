"""Convolution of few channels on tensor cores.

An implicit GEMM loads one filter tap at a time, and a pixel of a few bytes leaves nearly all of each load empty. So the
window's columns are first folded into the channels, and its rows too if the whole window is small or is a patch.
"""

import math
from dataclasses import replace
from typing import Any

from tensorcore.ops import im2col
from tensorcore.ops.conv.algorithms import plan_implicit_conv2d
from tensorcore.ops.conv.problem import Conv2dProblem, get_implicit_gemm_error
from tensorcore.ops.elementwise.copy import make_padded_copy, reshape_or_copy
from tensorcore.ops.implementation import Implementation
from tensorcore.ops.window import Window
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import Tensor, get_chunk_size, round_up

_MAX_PIXEL_BYTES = 16
_MAX_WINDOW_BYTES = 128  # for both axes to be folded
_K_TILE_BYTES = 32  # The kernels load multiples of this.


class FewChannelsConv(Implementation[Conv2dProblem, Any]):
    name = "few-channels"

    def get_unsupported_reason(self, problem: Conv2dProblem) -> Exception | None:
        x = problem.x
        if x.shape[3] * x.dtype.itemsize > _MAX_PIXEL_BYTES or problem.window.size[1] == 1 or problem.shortcut:
            return ValueError(f"folding needs at most {_MAX_PIXEL_BYTES} bytes a pixel, a wide filter and no shortcut")
        if _get_folded_bytes(x, _split_window(problem)[0]) > im2col.WORKSPACE:
            return ValueError(f"one folded image of shape {x.shape[1:]} exceeds the workspace")
        return get_implicit_gemm_error(problem)

    def pack_weights(self, plan: Plan, problem: Conv2dProblem) -> Conv2dProblem:
        window = Window(_split_window(problem)[0].size)
        if not plan.is_constant(problem.weight):
            return replace(problem, weight=_plan_fold(plan, problem.weight, window))
        filter_count = problem.weight.shape[0]
        shape = filter_count, *_get_folded_shape(problem.weight, window)
        windows = problem.weight.reshape(filter_count, -1, *window.size, problem.weight.shape[3])
        rows = reshape_or_copy(plan, windows.transpose(0, 1, 4, 2, 3), *shape[:3], -1)
        return replace(problem, weight=make_padded_copy(plan, rows, shape, rows.dtype))

    def plan_launches(self, plan: Plan, problem: Conv2dProblem, config: None) -> None:
        folded_window, remaining_window = _split_window(problem)
        image_count = problem.x.shape[0]
        max_chunk_size = im2col.WORKSPACE // _get_folded_bytes(problem.x, folded_window)
        chunk_size = get_chunk_size(image_count, max_chunk_size)
        for start in range(0, image_count, chunk_size):
            chunk = slice(start, start + chunk_size)
            epilogue = problem.epilogue.map_tiles(lambda tensor: tensor[chunk])  # noqa: B023
            epilogue = replace(epilogue, first_row=epilogue.first_row + start * problem.pixel_count // image_count)
            x = _plan_fold(plan, problem.x[chunk], folded_window)
            plan_implicit_conv2d(
                plan, replace(problem, x=x, out=problem.out[chunk], window=remaining_window, epilogue=epilogue)
            )


def _split_window(problem: Conv2dProblem) -> tuple[Window, Window]:
    """Return the part of the window that is folded, and the part that remains."""
    window = problem.window
    is_small = problem.x.shape[3] * math.prod(window.size) * problem.dtype.itemsize <= _MAX_WINDOW_BYTES
    if is_small or window.stride[0] >= window.size[0] > 1:  # Folding rows that do not overlap duplicates nothing.
        return window, Window((1, 1))
    horizontal = Window(
        size=(1, window.size[1]),
        stride=(1, window.stride[1]),
        padding=(0, window.padding[1]),
        dilation=(1, window.dilation[1]),
        extra_padding=(0, window.extra_padding[1]),
    )
    vertical = Window(
        size=(window.size[0], 1),
        stride=(window.stride[0], 1),
        padding=(window.padding[0], 0),
        dilation=(window.dilation[0], 1),
        extra_padding=(window.extra_padding[0], 0),
    )
    return horizontal, vertical


def _get_folded_shape(x: Tensor, window: Window) -> tuple[int, int, int]:
    pixel_bytes = round_up(x.shape[3] * math.prod(window.size) * x.dtype.itemsize, _K_TILE_BYTES)
    return *window.get_output_size(*x.shape[1:3]), pixel_bytes // x.dtype.itemsize


def _get_folded_bytes(x: Tensor, window: Window) -> int:
    return math.prod(_get_folded_shape(x, window)) * x.dtype.itemsize


def _plan_fold(plan: Plan, x: Tensor, window: Window) -> Tensor:
    folded = plan.empty((x.shape[0], *_get_folded_shape(x, window)), x.dtype)
    im2col.plan_im2col_rows(plan, x, folded.reshape(-1, folded.shape[3]), window)
    return folded


FEW_CHANNELS = FewChannelsConv()
