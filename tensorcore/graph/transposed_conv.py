"""A transposed convolution as a convolution with one set of filters for each output phase, and a pixel shuffle."""

import numpy as np

from tensorcore.graph import operators
from tensorcore.graph.ir import Node, make_literal, make_node
from tensorcore.graph.operators import require
from tensorcore.graph.sizes import require_fixed
from tensorcore.ops.window import Pair, Window
from tensorcore.runtime.tensor import ceil_div


def expand_transposed_conv2d(
    x: Node, weight: np.ndarray, bias: np.ndarray, window: Window, output_padding: Pair, group_count: int, name: str
) -> Node:
    """`weight` is (C, K / groups, R, S).

    Before cropping, output `q * stride + phase` is the sum over `t` of `x[q - t] * weight[t * stride + phase]`.
    """
    is_valid = min(*window.stride, *window.dilation, group_count) > 0 and min(*window.padding, *output_padding) >= 0
    require(
        is_valid and len(weight) % group_count == 0, f"invalid transposed convolution: {window}, {group_count} groups"
    )
    channel_count, filters_per_group = weight.shape[:2]
    stride_h, stride_w = window.stride
    tap_count_h, tap_count_w = map(ceil_div, window.span, window.stride)
    dilated = np.zeros((channel_count, filters_per_group, tap_count_h * stride_h, tap_count_w * stride_w), np.float32)
    dilated[..., : window.span[0] : window.dilation[0], : window.span[1] : window.dilation[1]] = weight
    phases = dilated.reshape(group_count, -1, filters_per_group, tap_count_h, stride_h, tap_count_w, stride_w)
    filters = np.flip(phases, (3, 5)).transpose(0, 4, 6, 2, 1, 3, 5)
    biases = np.broadcast_to(bias.reshape(group_count, 1, 1, filters_per_group), filters.shape[:4])

    paddings, crops = zip(
        *(_get_axis_geometry(require_fixed(x.shape[2 + axis]), window, output_padding, axis) for axis in range(2)),
        strict=True,
    )
    result = make_node(
        operators.Conv2d(window=Window((tap_count_h, tap_count_w), padding=paddings), group_count=group_count),
        x,
        make_literal(filters.reshape(-1, *filters.shape[4:])),
        make_literal(biases.ravel()),
        name=name,
    )
    batch_size, _, height, width = result.shape
    for operator in (
        operators.Reshape(shape=(batch_size, *filters.shape[:4], height, width)),
        operators.Permute(axes=(0, 1, 4, 5, 2, 6, 3)),
        operators.Reshape(shape=(batch_size, len(bias), height * stride_h, width * stride_w)),
        *(operators.Slice(axis=axis, start=crop.start, stop=crop.stop) for axis, crop in enumerate(crops, 2)),
    ):
        result = make_node(operator, result, name=name)
    return result


def _get_axis_geometry(length: int, window: Window, output_padding: Pair, axis: int) -> tuple[int, range]:
    """Return the least padding of the convolution that covers the result, and the result's range in its output."""
    stride = window.stride[axis]
    start = window.padding[axis]
    stop = (length - 1) * stride + window.span[axis] + output_padding[axis] - start
    full_padding = ceil_div(window.span[axis], stride) - 1
    padding = max(full_padding - start // stride, ceil_div(stop, stride) - length, 0)
    offset = (padding - full_padding) * stride
    return padding, range(start + offset, stop + offset)
