"""Batches of images in PyTorch's two memory formats, viewed as (N, H, W, C)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from tensorcore.kernels.windows import ImageStrides, WindowAxis
from tensorcore.ops.window import Pair, Window
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import Tensor

_WINDOW_MINIMUMS = {"size": 1, "stride": 1, "dilation": 1, "padding": 0, "extra_padding": 0}


def view_as_nhwc(x: Tensor) -> Tensor:
    """Return the (N, H, W, C) view of an (N, C, H, W) batch or a (C, H, W) image."""
    if x.ndim not in (3, 4):
        raise ValueError(f"images must have shape (N, C, H, W) or (C, H, W), not {x.shape}")
    return (x if x.ndim == 4 else x[None]).transpose(0, 2, 3, 1)


def view_as_nchw(x: Tensor, out_nhwc: Tensor) -> Tensor:
    """Invert `view_as_nhwc` for an output. It has a batch axis only if the input `x` has one."""
    out = out_nhwc.transpose(0, 3, 1, 2)
    return out if x.ndim == 4 else out[0]


def is_channels_last(x_nhwc: Tensor) -> bool:
    return 0 < abs(x_nhwc.strides[3]) <= abs(x_nhwc.strides[2])


def allocate_images(plan: Plan, shape: Sequence[int], dtype: DTypeLike, channels_last: bool) -> Tensor:
    """Return a new (N, H, W, C) tensor in either memory format."""
    if channels_last:
        return plan.empty(shape, dtype)
    batch_size, height, width, channel_count = shape
    return plan.empty((batch_size, channel_count, height, width), dtype).transpose(0, 2, 3, 1)


def check_output_size(window: Window, height: int, width: int) -> Pair:
    """Return the output height and width. Raise ValueError if `window` is invalid or does not fit the image."""
    for name, minimum in _WINDOW_MINIMUMS.items():
        if min(getattr(window, name)) < minimum:
            raise ValueError(f"a window's {name} must be at least {minimum}, not {getattr(window, name)}")
    output_size = window.get_output_size(height, width)
    if min(*output_size, height, width) < 1:
        raise ValueError(
            f"a {window.size[0]}×{window.size[1]} window with dilation {window.dilation} does not fit "
            f"a {height}×{width} image with padding {window.padding}"
        )
    return output_size


def get_window_axes(x_nhwc: Tensor, window: Window) -> tuple[WindowAxis, WindowAxis]:
    """Return the kernel parameters of `window` along H and along W."""
    window_h, window_w = (
        WindowAxis(
            length=x_nhwc.shape[1 + axis],
            size=window.size[axis],
            stride=window.stride[axis],
            padding=window.padding[axis],
            dilation=window.dilation[axis],
        )
        for axis in range(2)
    )
    return window_h, window_w


def get_image_strides(x_nhwc: Tensor) -> ImageStrides:
    image, row, column, channel = map(np.int64, x_nhwc.byte_strides)
    return ImageStrides(image=image, row=row, column=column, channel=channel)
