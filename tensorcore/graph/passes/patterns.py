"""Recognizes groups of layers that one kernel computes."""

from dataclasses import replace

from tensorcore.graph import operators
from tensorcore.graph.ir import Node, get_function, make_function_node, make_literal, make_node, update_node
from tensorcore.graph.passes.epilogues import has_addend, list_layer_operands
from tensorcore.graph.passes.folding import split_factor
from tensorcore.graph.passes.rewriting import UseCounts
from tensorcore.graph.sizes import is_fixed, require_fixed
from tensorcore.ops.conv import stem
from tensorcore.ops.window import Window

_MAX_FLATTENED_IMAGE_SIZE = 16
# Up to these, an fp32 convolution uses the direct kernel with or without a pool.
_MAX_POOLED_CHANNEL_COUNT = 4
_MAX_POOLED_SPAN = 16


def fuse_zero_padding(node: Node, use_counts: UseCounts) -> Node | None:
    """A convolution pads its own input, also with more after an axis than before it, as TensorFlow's "same" does."""
    if not isinstance(node.operator, operators.Conv2d):
        return None
    padded, *others = node.inputs
    gather = padded.operator
    if not isinstance(gather, operators.Gather) or gather.fill_value != 0 or min(gather.axes) < 2:
        return None
    (x,) = padded.inputs
    padding = list(node.operator.window.padding)
    extra_padding = list(node.operator.window.extra_padding)
    for axis, indices in zip(gather.axes, gather.indices, strict=True):
        before = indices.index(0) if 0 in indices else 0
        length = require_fixed(x.shape[axis])
        after = len(indices) - before - length
        if after < before or indices != (*[-1] * before, *range(length), *[-1] * after):
            return None
        padding[axis - 2] += before
        extra_padding[axis - 2] += after - before
    window = replace(
        node.operator.window, padding=(padding[0], padding[1]), extra_padding=(extra_padding[0], extra_padding[1])
    )
    return update_node(node, (x, *others), window=window)


def fuse_stem(node: Node, use_counts: UseCounts) -> Node | None:
    if node.operator != operators.MaxPool(window=stem.POOL_WINDOW):
        return None
    (layer,) = node.inputs
    has_relu = layer.operator == operators.Conv2d(window=stem.CONV_WINDOW, activation="relu")
    if not (has_relu or layer.operator == operators.Conv2d(window=stem.CONV_WINDOW)) or has_addend(layer):
        return None
    _, weight, bias = layer.inputs
    is_constant = weight.array is not None and bias.array is not None
    if is_constant and weight.shape[:2] == (stem.FILTER_COUNT, 3) and use_counts[layer] == 1:
        return make_node(operators.Stem(has_relu=has_relu), *layer.inputs, name=layer.name)
    return None


def fuse_pool(node: Node, use_counts: UseCounts) -> Node | None:
    """The direct kernel pools before its epilogue, which is exact for a monotonic activation."""
    if node.operator != operators.MaxPool(window=operators.FUSED_POOL_WINDOW):
        return None
    (layer,) = node.inputs
    operator = layer.operator
    if not isinstance(operator, operators.Conv2d) or not _is_plain_convolution(layer) or use_counts[layer] > 1:
        return None
    has_few_channels = require_fixed(layer.inputs[1].shape[1]) <= _MAX_POOLED_CHANNEL_COUNT
    is_direct = has_few_channels and 1 < max(operator.window.span) <= _MAX_POOLED_SPAN
    if is_direct and operator.activation in (None, "relu", "relu6", "tanh", "sigmoid"):
        return make_node(operators.PooledConv2d(layer=operator), *layer.inputs, name=layer.name)
    return None


def fuse_projection_shortcut(node: Node, use_counts: UseCounts) -> Node | None:
    """The sum of a convolution and a 1×1 convolution is one GEMM, whose K loop continues into the second image."""
    if get_function(node) != "add":
        return None
    pairs = list(list_layer_operands(node, use_counts))
    if len(pairs) < 2 or not all(map(_is_plain_convolution, node.inputs)):
        return None
    for layer, shortcut in pairs:
        assert isinstance(shortcut.operator, operators.Conv2d)
        stride = shortcut.operator.window.stride[0]
        if shortcut.operator.window == Window((1, 1), (stride, stride)) and stride <= operators.MAX_SHORTCUT_STRIDE:
            bias = make_function_node("add", layer.inputs[2], shortcut.inputs[2])
            inputs = *layer.inputs[:2], bias, *shortcut.inputs[:2]
            return update_node(layer, inputs, shortcut_stride=stride)
    return None


def convert_flattened_linear(node: Node, use_counts: UseCounts) -> Node | None:
    """A linear layer on flattened images is a convolution with one output pixel, which reads them channels last."""
    if not isinstance(node.operator, operators.Linear) or has_addend(node):
        return None
    x, weight, bias = node.inputs
    if not isinstance(x.operator, operators.Reshape) or weight.array is None:
        return None
    (images,) = x.inputs
    if len(images.shape) != 4 or x.shape[:-1] != images.shape[:1] or not is_fixed(images.shape[1:]):
        return None
    channel_count, height, width = map(require_fixed, images.shape[1:])
    if (
        isinstance(images.operator, operators.Input)
        or channel_count % 8
        or max(height, width) > _MAX_FLATTENED_IMAGE_SIZE
    ):
        return None
    filters = make_literal(weight.array.reshape(-1, channel_count, height, width))
    operator = operators.Conv2d(window=Window((height, width)), activation=node.operator.activation)
    convolution = make_node(operator, images, filters, bias, name=node.name)
    return make_node(operators.Reshape(shape=node.shape), convolution, name=node.name)


def recognize_silu(node: Node, use_counts: UseCounts) -> Node | None:
    """`x * sigmoid(factor * x)`, which CLIP uses for GELU, is `silu(factor * x) / factor`."""
    if get_function(node) == "multiply":
        for x, gate in node.inputs, node.inputs[::-1]:
            if get_function(gate) != "sigmoid":
                continue
            silu = make_function_node("silu", *gate.inputs, name=node.name)
            if gate.inputs == (x,):
                return silu
            unscaled, factor = split_factor(gate.inputs[0], use_counts)
            if unscaled is x and factor > 1:
                return make_function_node("multiply", silu, make_literal(1 / factor), name=node.name)
    return None


def _is_plain_convolution(node: Node) -> bool:
    return isinstance(node.operator, operators.Conv2d) and node.operator.group_count == 1 and not has_addend(node)
