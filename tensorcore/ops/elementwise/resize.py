"""Resizes decoded images of any sizes into one normalized batch."""

from typing import Any

import numpy as np

from tensorcore.kernels.resize import ROWS_PER_THREAD, resize
from tensorcore.runtime.operation import Operation
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import Tensor, ceil_div

_BLOCK_X = 32
_BLOCK_Y = 4
_PIXEL_BYTES = 3


def get_oriented_views(
    offsets: np.ndarray, row_strides: np.ndarray, widths: np.ndarray, heights: np.ndarray, orientations: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the first five columns of the image table, which apply the EXIF `orientations`, 1 to 8, to RGB images."""
    is_transposed = orientations >= 5
    is_flipped_x = np.isin(orientations, (2, 3, 7, 8))
    is_flipped_y = np.isin(orientations, (3, 4, 6, 7))
    origins = offsets + is_flipped_x * (widths - 1) * _PIXEL_BYTES + is_flipped_y * (heights - 1) * row_strides
    x_strides = np.where(is_flipped_x, -_PIXEL_BYTES, _PIXEL_BYTES)
    y_strides = np.where(is_flipped_y, -row_strides, row_strides)
    transposed_columns = (y_strides, x_strides, heights, widths)
    return origins, *np.where(is_transposed, transposed_columns, (x_strides, y_strides, widths, heights))


def resize_and_normalize(
    pixels: Any, table: Any, crop_size: int, interpolation: str, mean: tuple[float, ...], std: tuple[float, ...]
) -> Any:
    """Return channels-last fp16 (N, 3, crop_size, crop_size) from flat uint8 `pixels` and an int32 (N, 9) `table`.

    `kernels.resize` names the table's columns. The caller must ensure that each row addresses only `pixels`.
    """
    return _resize((pixels, table), crop_size, interpolation == "bicubic", mean, std)


def _plan_resize(
    plan: Plan,
    pixels: Tensor,
    table: Tensor,
    crop_size: int,
    is_bicubic: bool,
    mean: tuple[float, ...],
    std: tuple[float, ...],
) -> Tensor:
    batch_size = table.shape[0]
    out = plan.empty((batch_size, crop_size, crop_size, 3), np.float16)
    scale = tuple(1 / (255 * channel_std) for channel_std in std)
    bias = tuple(-channel_mean / channel_std for channel_mean, channel_std in zip(mean, std, strict=True))
    grid = (batch_size, ceil_div(crop_size, _BLOCK_Y * ROWS_PER_THREAD), ceil_div(crop_size, _BLOCK_X))
    plan.launch(resize, grid, (_BLOCK_X, _BLOCK_Y), pixels, table, out, is_bicubic, scale, bias)
    return out.transpose(0, 3, 1, 2)


_resize = Operation(_plan_resize)
