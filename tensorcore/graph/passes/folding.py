"""Folds views of constants, and per-channel scales and shifts such as a batch norm's, into the weights."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from tensorcore.graph import operators
from tensorcore.graph.ir import Graph, Node, get_function, make_literal, update_node
from tensorcore.graph.passes.epilogues import has_addend, list_layer_operands
from tensorcore.graph.passes.rewriting import UseCounts

_NUMPY_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
}


def fold_constants(node: Node, use_counts: UseCounts) -> Node | None:
    """A result is never larger than its largest operand, so folding cannot exhaust the memory."""
    arrays = [operand.array for operand in node.inputs if operand.array is not None]
    if not arrays or len(arrays) < len(node.inputs):
        return None
    match node.operator:
        case operators.Reshape():
            return make_literal(arrays[0].reshape(node.shape))  # type: ignore[arg-type]
        case operators.Permute(axes=axes):
            return make_literal(arrays[0].transpose(axes))
        case operators.Slice(axis=axis, start=start, stop=stop, step=step):
            return make_literal(arrays[0].take(range(start, stop, step), axis))
    function = _NUMPY_FUNCTIONS.get(get_function(node) or "")
    if function is None or all(operand.shape != node.shape for operand in node.inputs):
        return None
    with np.errstate(all="ignore"):
        return make_literal(function(*arrays))


def fold_channel_scale(node: Node, use_counts: UseCounts) -> Node | None:
    function = get_function(node)
    if function not in ("multiply", "divide") or not (match := _match_channel_constant(node, use_counts)):
        return None
    layer, scale = match
    x, weight, bias, *_ = layer.inputs
    if has_addend(layer) or weight.array is None or (function == "divide" and not scale.all()):
        return None
    apply_scale = _NUMPY_FUNCTIONS[function]
    scaled_weight = apply_scale(weight.array, scale.reshape(-1, *[1] * (weight.array.ndim - 1)))
    return update_node(layer, (x, make_literal(scaled_weight), make_literal(apply_scale(bias.array, scale))))


def fold_channel_shift(node: Node, use_counts: UseCounts) -> Node | None:
    function = get_function(node)
    if function not in ("add", "subtract") or not (match := _match_channel_constant(node, use_counts)):
        return None
    layer, shift = match
    x, weight, bias, *addends = layer.inputs
    return update_node(layer, (x, weight, make_literal(_NUMPY_FUNCTIONS[function](bias.array, shift)), *addends))


def split_factor(node: Node, use_counts: UseCounts) -> tuple[Node, float]:
    """Return a node and a finite positive number whose product is `node`."""
    function = get_function(node)
    if function in ("multiply", "divide") and use_counts[node] == 1:
        for x, constant in [node.inputs, node.inputs[::-1]][: 2 if function == "multiply" else 1]:
            array = constant.array
            if array is not None and array.size == 1 and 0 < array.item() < np.inf and x.shape == node.shape:
                return x, array.item() if function == "multiply" else 1 / array.item()
    return node, 1


def check_weight_range(graph: Graph, dtype: np.dtype) -> None:
    limit = float(ml_dtypes.finfo(dtype).max)
    for node in graph.list_nodes():
        if isinstance(node.operator, operators.Conv2d | operators.Linear | operators.Stem):
            for array in (operand.array for operand in (*node.inputs[1:2], *node.inputs[4:])):
                if array is not None and limit < (magnitude := max(array.max(), -array.min())):
                    raise ValueError(
                        f"the weights of layer {node.name!r} reach {magnitude:.3g} after folding, which overflows "
                        f"{dtype}: use precision='bf16' or 'fp32'"
                    )


def _match_channel_constant(node: Node, use_counts: UseCounts) -> tuple[Node, np.ndarray] | None:
    """Match a function of a layer with a constant bias, and of a finite constant that varies only by channel."""
    is_commutative = get_function(node) in ("add", "multiply")
    for layer, other in list_layer_operands(node, use_counts):
        array = other.array
        if array is None or layer.inputs[2].array is None or not (is_commutative or layer is node.inputs[0]):
            continue
        channel_axis = -3 if isinstance(layer.operator, operators.Conv2d) else -1
        is_per_channel = array.size == 1 or (array.ndim >= -channel_axis and array.shape[channel_axis] == array.size)
        if is_per_channel and np.isfinite(array).all():
            return layer, array.ravel()
    return None
