"""Converts ATen's views, copies, concatenations, padding and indexing by constants."""

import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tensorcore.graph.builder import Value
from tensorcore.graph.ir import Node
from tensorcore.graph.operators import Gather, require
from tensorcore.graph.pytorch.registry import Call
from tensorcore.graph.pytorch.registry import register as register_arithmetic
from tensorcore.graph.sizes import Size, is_fixed, multiply_sizes, replace_size, require_fixed
from tensorcore.ops.window import Window

register = functools.partial(register_arithmetic, allows_integers=True)
_MAX_EXACT_INDEX = 2**24  # Constants are in fp32.


@register(
    "view _unsafe_view reshape view_as reshape_as flatten.using_ints unflatten.int unsqueeze squeeze squeeze.dim "
    "squeeze.dims contiguous clone detach alias lift_fresh_copy"
)
def convert_reshape(call: Call, x: Node, *_arguments: Any) -> Node:
    return call.builder.reshape(x, call.shape)


@register("expand expand_as broadcast_to")
def convert_expand(call: Call, x: Node, *_arguments: Any) -> Node:
    return call.builder.broadcast_to(x, call.shape)


@register_arithmetic("copy fill.Scalar fill.Tensor full_like")
def convert_copy(call: Call, _destination: Node, source: Value, *_options: Any) -> Node | torch.Tensor:
    """A tensor of one number is returned as PyTorch's, so that the operations on it are folded."""
    if isinstance(source, int | float) and is_fixed(call.shape):
        return torch.full(call.shape, source, dtype=call.dtype)
    return call.builder.broadcast_to(source, call.shape)


register_arithmetic("zeros zeros_like new_zeros zero")(lambda call, *_: convert_copy(call, _[0], 0))
register_arithmetic("ones ones_like new_ones")(lambda call, *_: convert_copy(call, _[0], 1))
register_arithmetic("full")(lambda call, size, value, *_: convert_copy(call, size, value))
register_arithmetic("new_full")(lambda call, x, size, value, *_: convert_copy(call, x, value))


@register("permute")
def convert_permute(call: Call, x: Node, axes: Sequence[int]) -> Node:
    return call.builder.permute(x, axes)


@register("transpose.int swapaxes swapdims t mT")
def convert_transpose(call: Call, x: Node, first: int = -2, second: int = -1) -> Node:
    axes = list(range(len(x.shape)))
    if len(axes) > 1:
        axes[first], axes[second] = axes[second], axes[first]
    return call.builder.permute(x, axes)


@register("numpy_T")
def convert_reverse_axes(call: Call, x: Node) -> Node:
    return call.builder.permute(x, range(len(x.shape))[::-1])


@register("slice.Tensor")
def convert_slice(call: Call, x: Node, axis: int, start: Size | None, stop: Size | None, step: int) -> Node:
    if not start and step == 1 and stop in (None, sys.maxsize, x.shape[axis]):
        return x
    return call.builder.slice(x, axis, require_fixed(start or 0), None if stop is None else require_fixed(stop), step)


@register("narrow")
def convert_narrow(call: Call, x: Node, axis: int, start: int, length: int) -> Node:
    start = require_fixed(start) % require_fixed(x.shape[axis])
    return convert_slice(call, x, axis, start, start + length, 1)


@register("select.int")
def convert_select(call: Call, x: Node, axis: int, index: int) -> Node:
    return call.builder.reshape(convert_narrow(call, x, axis, index, 1), call.shape)


@register("unbind.int")
def convert_unbind(call: Call, x: Node, axis: int) -> list[Node]:
    return [convert_select(call, x, axis, index) for index in range(require_fixed(x.shape[axis]))]


@register("split_with_sizes split.sizes")
def convert_split_with_sizes(call: Call, x: Node, sizes: Sequence[int], axis: int) -> list[Node]:
    bounds = itertools.accumulate(map(require_fixed, sizes), initial=0)
    return [call.builder.slice(x, axis, start, stop) for start, stop in itertools.pairwise(bounds)]


@register("split.Tensor")
def convert_split(call: Call, x: Node, size: int, axis: int) -> list[Node]:
    starts = range(0, require_fixed(x.shape[axis]), require_fixed(size))
    return [call.builder.slice(x, axis, start, start + size) for start in starts]


@register("chunk")
def convert_chunk(call: Call, x: Node, _count: int, axis: int) -> list[Node]:
    return convert_split(call, x, require_fixed(call.shape[axis]), axis)


@register("cat concat concatenate")
def convert_concat(call: Call, values: Sequence[Node], axis: int) -> Node:
    return call.builder.concat(values, axis)


@register("stack")
def convert_stack(call: Call, values: Sequence[Node], axis: int) -> Node:
    shape = replace_size(call.shape, axis % len(call.shape), 1)
    return call.builder.concat([call.builder.reshape(value, shape) for value in values], axis)


@register_arithmetic("slice_scatter")
def convert_slice_scatter(
    call: Call, x: Node, source: Node, axis: int, start: int | None, stop: int | None, step: int
) -> Node:
    if source.shape == x.shape:
        return source
    require(step == 1, f"its step is {step}")
    size = require_fixed(x.shape[axis])
    start, stop, _ = slice(require_fixed(start or 0), stop and require_fixed(stop)).indices(size)
    before = [call.builder.slice(x, axis, 0, start)] if start else []
    after = [call.builder.slice(x, axis, stop, size)] if stop < size else []
    return call.builder.concat([*before, source, *after], axis)


@register_arithmetic("select_scatter")
def convert_select_scatter(call: Call, x: Node, source: Node, axis: int, index: int) -> Node:
    index = require_fixed(index) % require_fixed(x.shape[axis])
    source = call.builder.reshape(source, replace_size(x.shape, axis % len(x.shape), 1))
    return convert_slice_scatter(call, x, source, axis, index, index + 1, 1)


@register("repeat")
def convert_repeat(call: Call, x: Node, repeat_counts: Sequence[Size]) -> Node:
    builder = call.builder
    sizes = (1,) * (len(repeat_counts) - len(x.shape)) + x.shape
    x = builder.reshape(x, [item for size in sizes for item in (1, size)])
    return builder.reshape(
        builder.broadcast_to(x, [*itertools.chain(*zip(repeat_counts, sizes, strict=True))]), call.shape
    )


@register("pixel_shuffle")
def convert_pixel_shuffle(call: Call, x: Node, factor: int) -> Node:
    blocks = call.builder.reshape(x, (multiply_sizes(x.shape[:-3]), -1, factor, factor, *x.shape[-2:]))
    return call.builder.reshape(call.builder.permute(blocks, (0, 1, 4, 2, 5, 3)), call.shape)


@register("pixel_unshuffle")
def convert_pixel_unshuffle(call: Call, x: Node, factor: int) -> Node:
    blocks = call.builder.reshape(x, (multiply_sizes(x.shape[:-3]), -1, call.shape[-2], factor, call.shape[-1], factor))
    return call.builder.reshape(call.builder.permute(blocks, (0, 1, 3, 5, 2, 4)), call.shape)


@register("channel_shuffle")
def convert_channel_shuffle(call: Call, x: Node, group_count: int) -> Node:
    groups = call.builder.reshape(x, (x.shape[0], group_count, -1, *x.shape[2:]))
    return call.builder.reshape(convert_transpose(call, groups, 1, 2), call.shape)


@register_arithmetic("pad")
def convert_pad(call: Call, x: Node, pad: Sequence[int], mode: str, value: float | None) -> Node:
    return call.builder.pad(x, pad, mode, value or 0)


register_arithmetic("constant_pad_nd")(lambda call, x, pad, value: call.builder.pad(x, pad, "constant", value))
register("reflection_pad1d reflection_pad2d")(lambda call, x, pad: call.builder.pad(x, pad, "reflect"))
register("replication_pad1d replication_pad2d")(lambda call, x, pad: call.builder.pad(x, pad, "replicate"))


@register("flip")
def convert_flip(call: Call, x: Node, axes: Sequence[int]) -> Node:
    for axis in axes:
        x = call.builder.take(x, range(require_fixed(x.shape[axis]))[::-1], axis)
    return x


@register("roll")
def convert_roll(call: Call, x: Node, shifts: Sequence[int], axes: Sequence[int]) -> Node:
    require(axes, "it rolls the flattened tensor")
    for shift, axis in zip(shifts, axes, strict=True):
        x = call.builder.take(x, np.roll(np.arange(require_fixed(x.shape[axis])), require_fixed(shift)).tolist(), axis)
    return x


@register("unfold")
def convert_unfold(call: Call, x: Node, axis: int, size: int, step: int) -> Node:
    """`Tensor.unfold`: the windows along `axis`, with a new last axis within each."""
    builder = call.builder
    axis %= len(x.shape)
    indices = np.arange(require_fixed(call.shape[axis]))[:, None] * step + np.arange(size)
    windows = builder.take(x, indices.ravel().tolist(), axis)
    windows = builder.reshape(windows, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return builder.permute(windows, (*range(axis + 1), *range(axis + 2, len(call.shape)), axis + 1))


@register_arithmetic("im2col")
def convert_im2col(call: Call, x: Node, size: Sequence[int], *geometry: Sequence[int]) -> Node:
    """`functional.unfold`. Gathering each tap's rows and columns gives (…, C, R, P, S, Q)."""
    builder = call.builder
    dilation, padding, stride = geometry
    window = Window(size=(size[0], size[1]), stride=(stride[0], stride[1]), dilation=(dilation[0], dilation[1]))
    x = builder.pad(x, [padding[1], padding[1], padding[0], padding[0]])
    height, width = window.get_output_size(*map(require_fixed, x.shape[-2:]))
    for axis, length in enumerate((height, width)):
        indices = np.arange(size[axis])[:, None] * dilation[axis] + np.arange(length) * stride[axis]
        x = builder.take(x, indices.ravel().tolist(), axis - 2)
    taps = builder.reshape(x, (multiply_sizes(x.shape[:-2]), size[0], height, size[1], width))
    return builder.reshape(builder.permute(taps, (0, 1, 3, 2, 4)), call.shape)


@register_arithmetic("col2im")
def convert_col2im(call: Call, x: Node, _output_size: Sequence[int], size: Sequence[int], *geometry: Any) -> Node:
    """`functional.fold`. Along each axis, a pixel sums the few (tap, window) pairs that cover it."""
    builder = call.builder
    dilation, padding, stride = (np.broadcast_to(values, 2).tolist() for values in geometry)
    lengths = tuple(map(require_fixed, call.shape[-2:]))
    window = Window(size=(size[0], size[1]), stride=tuple(stride), padding=tuple(padding), dilation=tuple(dilation))
    window_counts = window.get_output_size(*lengths)
    taps = builder.reshape(x, (multiply_sizes(call.shape[:-2]), *size, *window_counts))
    x = builder.reshape(builder.permute(taps, (0, 1, 3, 2, 4)), (taps.shape[0], size[0] * window_counts[0], -1))
    for axis, (length, window_count) in enumerate(zip(lengths, window_counts, strict=True)):
        pixels = np.arange(size[axis])[:, None] * dilation[axis] + np.arange(window_count) * stride[axis]
        sources = [np.flatnonzero(pixels == padding[axis] + pixel).tolist() for pixel in range(length)]
        indices = tuple(itertools.chain(*itertools.zip_longest(*sources, fillvalue=-1))) or (-1,) * length
        terms = builder.add_node(Gather(axes=(axis + 1,), indices=(indices,)), x)
        terms = builder.reshape(terms, (*x.shape[: axis + 1], -1, length, *x.shape[axis + 2 :]))
        x = builder.reduce("sum", terms, axis + 1)
    return builder.reshape(x, call.shape)


@register("index_select")
def convert_index_select(call: Call, x: Node, axis: int, indices: Node) -> Node:
    if indices.array is None or require_fixed(x.shape[axis]) > _MAX_EXACT_INDEX:
        raise ValueError("its indices must be constants, below 2^24")
    return call.builder.reshape(call.builder.take(x, indices.array.astype(int).ravel().tolist(), axis), call.shape)


@register("index.Tensor")
def convert_index(call: Call, x: Node, indices: Sequence[Node | None]) -> Node:
    """The importer has refused boolean indices."""
    indexed_axes = [(axis, index) for axis, index in enumerate(indices) if index]
    require(len(indexed_axes) == 1, "it has an index tensor for more than one axis")
    return convert_index_select(call, x, *indexed_axes[0])
