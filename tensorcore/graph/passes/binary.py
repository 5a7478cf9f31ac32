"""Finds the layers that multiply signs by weights of −α, 0 and +α, and fuses the functions after them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tensorcore.graph import operators
from tensorcore.graph.binary_operators import BinaryLayer, Signs
from tensorcore.graph.ir import Graph, Node, get_function, make_literal, make_node, update_node
from tensorcore.graph.passes import folding
from tensorcore.graph.passes.rewriting import UseCounts, rewrite_graph
from tensorcore.graph.passes.step_functions import NUMPY_FUNCTIONS, get_constant
from tensorcore.graph.passes.thresholds import ScaledSigns, absorb_monotonic_function, get_channel_vector, match_signs
from tensorcore.graph.sizes import is_fixed, require_fixed
from tensorcore.kernels.scalar_functions import COMMUTATIVE_FUNCTIONS
from tensorcore.ops.binary.sign_conv import is_supported_filter
from tensorcore.ops.window import Window

_SIGN_FUNCTIONS = ("sign", "less", "less_equal")
_MAX_FUNCTION_COUNT = 8
_MIN_FLATTENED_CHANNEL_COUNT = 16  # Each pixel is padded to 64 channels.
#: A straight-through estimator rounds α at the magnitude of the latent weight. So weights may differ from
#: ±α by this many units in the last place of the module's type, and in fp32 by the relative minimum.
_WEIGHT_TOLERANCE_ULPS = 8
_MIN_WEIGHT_TOLERANCE = 2**-15


class _ScaledWeights(NamedTuple):
    levels: np.ndarray  # −1, 0 or +1
    scales: np.ndarray  # for each filter


def recognize_binary_layers(graph: Graph) -> Graph:
    """Return the graph with its `BinaryLayer`s, or `graph` itself if it has none. This precedes the other passes."""
    if not any(get_function(node) in _SIGN_FUNCTIONS for node in graph.list_nodes()):
        return graph
    epsilon = float(ml_dtypes.finfo(_get_module_dtype(graph)).eps)
    tolerance = max(_WEIGHT_TOLERANCE_ULPS * epsilon, _MIN_WEIGHT_TOLERANCE)
    get_signs = functools.cache(match_signs)  # Layers with the same input share its signs.

    def convert_node(node: Node, inputs: tuple[Node, ...]) -> Node:
        node = update_node(node, inputs)
        return _convert_layer(node, get_signs, tolerance) or node

    converted = rewrite_graph(graph, [folding.fold_constants]).map_nodes(convert_node)
    if not any(isinstance(node.operator, BinaryLayer) for node in converted.list_nodes()):
        return graph
    return rewrite_graph(rewrite_graph(converted, [absorb_monotonic_function]), [fuse_binary_epilogue])


def find_fp32_nodes(graph: Graph) -> set[Node]:
    """Return the nodes to compute in fp32 at any precision: in an fp32 module, all that a binary layer depends on.

    One flipped sign changes hundreds of sums, and those flip more. So rounding to 16 bits is not a small error here: it
    changes the class of several percent of the images.
    """
    return find_sign_sources(graph) if _get_module_dtype(graph) == np.float32 else set()


def find_sign_sources(graph: Graph) -> set[Node]:
    """Return every node that the input of a binary layer depends on."""
    nodes: set[Node] = set()
    for node in reversed(graph.list_nodes()):
        if node in nodes or isinstance(node.operator, Signs):
            nodes.update(node.inputs)
    return nodes


def fuse_binary_epilogue(node: Node, use_counts: UseCounts) -> Node | None:
    """Append a function of a binary layer, and of a channel constant or a residual, to the layer's epilogue."""
    function = get_function(node)
    if function is None or len(node.inputs) > 2:
        return None
    for layer, *others in [node.inputs, node.inputs[::-1]][: 2 if function in COMMUTATIVE_FUNCTIONS else 1]:
        operator = layer.operator
        if not isinstance(operator, BinaryLayer) or use_counts[layer] > 1 or layer.shape != node.shape:
            continue
        operands = others
        if others:
            axis = operator.get_channel_axis(node.shape)
            vector = get_channel_vector(get_constant(others[0]), node.shape, axis)
            if vector is not None:
                if folded := _fold_channel_constant(layer, operator, function, vector):
                    return folded
                operands = [make_literal(vector)]
            elif others[0] is layer or others[0].shape != node.shape or _has_residual(layer):
                continue
        if len(operator.functions) < _MAX_FUNCTION_COUNT:
            return update_node(layer, (*layer.inputs, *operands), functions=(*operator.functions, function))
    return None


def _get_module_dtype(graph: Graph) -> np.dtype:
    """Return the type that the module itself computes in, which is that of its floating-point inputs."""
    names = [node.operator.dtype for node in graph.inputs if isinstance(node.operator, operators.Input)]
    return np.dtype(next((name for name in names if name in operators.FLOAT_DTYPE_NAMES), graph.output_dtypes[0]))


def _convert_layer(node: Node, get_signs: Callable[[Node, int], ScaledSigns | None], tolerance: float) -> Node | None:
    operator = node.operator
    if not isinstance(operator, operators.Conv2d | operators.Linear) or len(node.inputs) > 3:
        return None
    x, weight, bias = node.inputs
    window = operator.window if isinstance(operator, operators.Conv2d) else None
    if weight.array is None or bias.array is None or len(x.shape) < 2 or getattr(operator, "group_count", 1) > 1:
        return None
    flattens_images = not window and _is_flattened_images(x)
    if flattens_images:
        (x,) = x.inputs
    filter_shape = weight.shape[1:] if window else x.shape[1:] if flattens_images else (x.shape[-1], 1, 1)
    channel_count, height, width = map(require_fixed, filter_shape)
    if not is_supported_filter(channel_count, window or Window((height, width))):
        return None
    signs = get_signs(x, 1 if window or flattens_images else len(x.shape) - 1)
    if not signs or not (weights := _factor_weights(weight.array, tolerance)):
        return None
    layer = BinaryLayer(
        window=window,
        flattens_images=flattens_images,
        is_ternary=not weights.levels.all(),
        functions=(operator.activation,) if operator.activation else (),
    )
    levels = make_literal(weights.levels.reshape(-1, channel_count, height, width))
    return make_node(layer, signs.signs, levels, make_literal(weights.scales * signs.scale), bias, name=node.name)


def _is_flattened_images(node: Node) -> bool:
    if not isinstance(node.operator, operators.Reshape):
        return False
    shape = node.inputs[0].shape
    is_flatten = len(shape) == 4 and node.shape[:-1] == shape[:1] and is_fixed(shape[1:])
    return is_flatten and require_fixed(shape[1]) >= _MIN_FLATTENED_CHANNEL_COUNT


def _factor_weights(weight: np.ndarray, tolerance: float) -> _ScaledWeights | None:
    """Each filter's weights must be −α, 0 or +α to within `tolerance × α`. A filter of zeros gets ones, and α = 0."""
    rows = weight.reshape(len(weight), -1)
    if not np.isfinite(rows).all():
        return None
    magnitudes = np.abs(rows)
    is_nonzero = magnitudes >= magnitudes.max(axis=1, keepdims=True) / 2
    scales = np.nanmedian(np.where(is_nonzero, magnitudes, np.nan), axis=1, keepdims=True)
    if (np.abs(magnitudes - is_nonzero * scales) > tolerance * scales).any():
        return None
    return _ScaledWeights(levels=is_nonzero * np.where(rows < 0, -1, 1), scales=scales[:, 0])


def _has_residual(layer: Node) -> bool:
    return any(operand.shape == layer.shape for operand in layer.inputs[4:])


def _fold_channel_constant(layer: Node, operator: BinaryLayer, function: str, vector: np.ndarray) -> Node | None:
    """A factor folds before any other function, and a shift also after an addition."""
    signs, weight, scale, bias, *operands = layer.inputs
    if function in ("multiply", "divide") and not operator.functions and (function == "multiply" or vector.all()):
        scale = make_literal(NUMPY_FUNCTIONS[function](scale.array, vector))
    elif function not in ("add", "subtract") or set(operator.functions) - {"add"}:
        return None
    bias = make_literal(NUMPY_FUNCTIONS[function](bias.array, vector))
    return update_node(layer, (signs, weight, scale, bias, *operands))
