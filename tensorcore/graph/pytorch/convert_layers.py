"""Converts ATen's convolutions, products, normalizations, pools and resampling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorcore.graph import operators
from tensorcore.graph.ir import Node
from tensorcore.graph.operators import require
from tensorcore.graph.pytorch.registry import Call, register
from tensorcore.graph.sizes import broadcast_shapes, multiply_sizes, require_fixed

type Ints = Sequence[int]


def _view_as_images(call: Call, x: Node, spatial_rank: int) -> Node:
    """Add the batch axis of an unbatched input, and a height of 1 to a one-dimensional one."""
    require(spatial_rank <= 2, f"it has {spatial_rank} spatial axes")
    leading_shape = (1, *x.shape[:-spatial_rank])[-2:]
    return call.builder.reshape(x, (*leading_shape, *(1, *x.shape[-spatial_rank:])[-2:]))


def _expand_to_pair(values: Ints, spatial_rank: int, height_value: int) -> Ints:
    return (height_value, values[0]) if spatial_rank == 1 else values


@register("convolution")
def convert_convolution(
    call: Call,
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Ints,
    padding: Any,
    dilation: Ints,
    is_transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Node:
    builder = call.builder
    rank = len(weight.shape) - 2
    x = _view_as_images(call, x, rank)
    filters: Any = _view_as_images(call, weight, rank)
    if weight.array is not None and rank == 1:
        filters = weight.array[:, :, None]
    stride, dilation = (_expand_to_pair(values, rank, 1) for values in (stride, dilation))
    padding = padding if isinstance(padding, str) else _expand_to_pair(padding, rank, 0)
    if is_transposed:
        extra_size = _expand_to_pair(output_padding, rank, 0)
        result = builder.conv_transpose2d(x, filters, bias, stride, padding, extra_size, groups, dilation)
    else:
        result = builder.conv2d(x, filters, bias, stride, padding, dilation, groups)
    return builder.reshape(result, call.shape)


@register("conv1d conv1d.padding conv2d conv2d.padding")
def convert_conv(
    call: Call, x: Node, weight: Node, bias: Node | None, stride: Ints, padding: Any, dilation: Ints, groups: int
) -> Node:
    return convert_convolution(call, x, weight, bias, stride, padding, dilation, False, [0], groups)


@register("conv_transpose1d conv_transpose2d.input")
def convert_conv_transpose(call: Call, x: Node, weight: Node, bias: Node | None, *geometry: Any) -> Node:
    stride, padding, output_padding, groups, dilation = geometry
    return convert_convolution(call, x, weight, bias, stride, padding, dilation, True, output_padding, groups)


@register("linear")
def convert_linear(call: Call, x: Node, weight: Node, bias: Node | None) -> Node:
    return call.builder.linear(x, weight, bias)


@register("matmul mm bmm mv dot")
def convert_matmul(call: Call, a: Node, b: Node) -> Node:
    return call.builder.matmul(a, b)


@register("addmm baddbmm")
def convert_addmm(call: Call, addend: Node, a: Node, b: Node, beta: float, alpha: float) -> Node:
    builder = call.builder
    product = builder.matmul(a, b)
    product = product if alpha == 1 else builder.apply("multiply", product, alpha)
    if beta == 0:
        return product
    return builder.apply("add", product, addend if beta == 1 else builder.apply("multiply", addend, beta))


@register("scaled_dot_product_attention")
def convert_attention(
    call: Call,
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None,
    dropout_probability: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Node:
    """The importer has made a boolean mask additive."""
    require(dropout_probability == 0, "it has dropout, as in training mode")
    builder = call.builder
    leading_shape = (1, 1, *call.shape[:-2])[-max(2, len(call.shape) - 2) :]

    def merge_leading_axes(x: Node) -> Node:
        if enable_gqa and x is not mask and x.shape[-3] != leading_shape[-1]:
            repeat_count = require_fixed(leading_shape[-1]) // require_fixed(x.shape[-3])
            x = builder.take(x, np.arange(require_fixed(x.shape[-3])).repeat(repeat_count).tolist(), -3)
        x = builder.broadcast_to(x, broadcast_shapes(x.shape, (*leading_shape, 1, 1)))
        return builder.reshape(x, (multiply_sizes(leading_shape[:-1]), *x.shape[-3:]))

    query, key, value = map(merge_leading_axes, (query, key, value))
    mask = merge_leading_axes(mask) if mask and len(leading_shape) > 2 else mask
    return builder.reshape(builder.attention(query, key, value, mask, is_causal=is_causal, scale=scale), call.shape)


@register("batch_norm")
def convert_batch_norm(
    call: Call, x: Node, weight: Node | None, bias: Node | None, mean: Node, variance: Node, *options: Any
) -> Node:
    is_training, _momentum, eps, _use_cudnn = options
    require(not is_training, "it uses the statistics of the batch, as in training mode")
    return call.builder.batch_norm(x, mean, variance, weight, bias, eps)


@register("_native_batch_norm_legit_no_training")
def convert_native_batch_norm(call: Call, *arguments: Any) -> tuple[Node]:
    x, weight, bias, mean, variance, _momentum, eps = arguments
    return (call.builder.batch_norm(x, mean, variance, weight, bias, eps),)


@register("layer_norm")
def convert_layer_norm(
    call: Call, x: Node, shape: Ints, weight: Node | None, bias: Node | None, eps: float, _use_cudnn: bool
) -> Node:
    return call.builder.layer_norm(x, shape, weight, bias, eps)


@register("native_layer_norm")
def convert_native_layer_norm(call: Call, *arguments: Any) -> tuple[Node]:
    return (call.builder.layer_norm(*arguments),)


@register("group_norm")
def convert_group_norm(
    call: Call, x: Node, group_count: int, weight: Node | None, bias: Node | None, eps: float, _use_cudnn: bool
) -> Node:
    builder = call.builder
    groups = builder.reshape(x, (x.shape[0], group_count, -1))
    x = builder.reshape(builder.layer_norm(groups, [require_fixed(groups.shape[2])], eps=eps), x.shape)
    for function, vector in ("multiply", weight), ("add", bias):
        if vector:
            x = builder.apply(function, x, builder.reshape(vector, (-1, *[1] * (len(x.shape) - 2))))
    return x


@register("instance_norm")
def convert_instance_norm(
    call: Call, x: Node, weight: Node | None, bias: Node | None, mean: Node, variance: Node, *options: Any
) -> Node:
    use_input_statistics, _momentum, eps, use_cudnn = options
    if not use_input_statistics:
        return call.builder.batch_norm(x, mean, variance, weight, bias, eps)
    require(mean is None and variance is None, "it updates its running statistics, as in training mode")
    return convert_group_norm(call, x, require_fixed(x.shape[1]), weight, bias, eps, use_cudnn)


@register("softmax.int")
def convert_softmax(call: Call, x: Node, axis: int, _dtype: Any) -> Node:
    return call.builder.softmax(x, axis)


@register("log_softmax.int")
def convert_log_softmax(call: Call, x: Node, axis: int, _dtype: Any) -> Node:
    return call.builder.softmax(x, axis, is_log=True)


register("_softmax")(convert_softmax)
register("_log_softmax")(convert_log_softmax)


def _register_pools(rank: int) -> None:
    def parse_geometry(size: Ints, stride: Ints, padding: Ints) -> tuple[Ints, Ints, Ints]:
        return (
            _expand_to_pair(size, rank, 1),
            _expand_to_pair(stride or size, rank, 1),
            _expand_to_pair(padding, rank, 0),
        )

    @register(f"max_pool{rank}d")
    def convert_max_pool(
        call: Call, x: Node, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
    ) -> Node:
        geometry = *parse_geometry(size, stride, padding), _expand_to_pair(dilation, rank, 1)
        return call.builder.reshape(
            call.builder.max_pool2d(_view_as_images(call, x, rank), *geometry, ceil_mode), call.shape
        )

    @register(f"max_pool{rank}d_with_indices")
    def convert_max_pool_with_indices(call: Call, *arguments: Any) -> tuple[Node]:
        return (convert_max_pool(call, *arguments),)

    @register(f"avg_pool{rank}d")
    def convert_avg_pool(call: Call, x: Node, size: Ints, stride: Ints, padding: Ints, *options: Any) -> Node:
        pooled = call.builder.avg_pool2d(
            _view_as_images(call, x, rank), *parse_geometry(size, stride, padding), *options
        )
        return call.builder.reshape(pooled, call.shape)

    @register(f"adaptive_avg_pool{rank}d" + " _adaptive_avg_pool2d" * (rank == 2))
    def convert_adaptive_pool(call: Call, x: Node, size: Ints, is_maximum: bool = False) -> Node:
        images = _view_as_images(call, x, rank)
        pooled = call.builder.adaptive_pool2d(images, _expand_to_pair(size, rank, 1), is_maximum=is_maximum)
        return call.builder.reshape(pooled, call.shape)

    @register(f"adaptive_max_pool{rank}d")
    def convert_adaptive_max_pool(call: Call, x: Node, size: Ints) -> tuple[Node]:
        return (convert_adaptive_pool(call, x, size, is_maximum=True),)


@register("avg_pool3d")
def convert_depth_pool(call: Call, x: Node, size: Ints, stride: Ints, padding: Ints, *options: Any) -> Node:
    """Local response normalization pools along the depth alone, so a plane can be one row of an image."""
    size, stride, padding = (np.broadcast_to(values, 3).tolist() for values in (size, stride or size, padding))
    require(size[1:] == stride[1:] == [1, 1], "it pools along more than the first of its 3 spatial axes")
    images = call.builder.reshape(x, (*(1, *x.shape[:-3])[-2:], x.shape[-3], -1))
    pooled = call.builder.avg_pool2d(images, (size[0], 1), (stride[0], 1), (padding[0], 0), *options)
    return call.builder.reshape(pooled, call.shape)


def _register_interpolation(name: str, mode: str) -> None:
    def interpolate(call: Call, x: Node, align_corners: bool, scale_factors: Sequence[float | None]) -> Node:
        height, width = map(require_fixed, call.shape[2:])
        factor_h, factor_w = (factor and float(factor) for factor in scale_factors)
        for size, new_size, factor in zip(x.shape[2:], (height, width), (factor_h, factor_w), strict=True):
            # PyTorch's own kernels disagree about these cases: some ignore the factor.
            is_special = new_size in (size, 2 * size) and factor and not math.isclose(factor * size, new_size)  # type: ignore[operator, arg-type]
            require(not is_special, f"the scale factor {factor} takes size {size} to {new_size}: pass `size` instead")
        operator = operators.Interpolate(
            size=(height, width), mode=mode, align_corners=align_corners, scale_factors=(factor_h, factor_w)
        )
        return call.builder.add_node(operator, x)

    has_corners = not mode.startswith("nearest")

    @register(f"{name}.vec")
    def convert_vector_form(call: Call, x: Node, _size: Ints, *options: Any) -> Node:
        return interpolate(call, x, has_corners and options[0], options[-1] or (None, None))

    @register(name)
    def convert_scalar_form(call: Call, x: Node, _size: Ints, *options: Any) -> Node:
        return interpolate(call, x, has_corners and options[0], options[-2:])


_register_pools(1)
_register_pools(2)
_register_interpolation("upsample_nearest2d", "nearest")
_register_interpolation("_upsample_nearest_exact2d", "nearest-exact")
_register_interpolation("upsample_bilinear2d", "bilinear")
_register_interpolation("upsample_bicubic2d", "bicubic")
