"""Merges pointwise layers that read one tensor, as in an Inception block or in separate query, key and value layers.

The merged layer reads that tensor once, in one launch, and each of the former results is a slice of its channels.
"""

import itertools
from collections import defaultdict

import numpy as np

from tensorcore.graph import operators
from tensorcore.graph.ir import Graph, Node, make_literal, make_node, update_node
from tensorcore.graph.passes.epilogues import has_addend
from tensorcore.graph.sizes import require_fixed

_CHANNEL_MULTIPLE = 8  # keeps each slice aligned


def merge_sibling_layers(graph: Graph) -> Graph:
    groups = {layer: layers for layers in _list_siblings(graph) for layer in layers}
    slices: dict[Node, Node] = {}

    def rewrite_node(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node in groups:
            if node not in slices:
                slices.update(_merge_layers(groups[node], inputs[0]))
            return slices[node]
        if isinstance(node.operator, operators.Concat) and node.inputs[0] in groups:
            return _extend_concatenation(node, inputs)
        return update_node(node, inputs)

    return graph.map_nodes(rewrite_node)


def _list_siblings(graph: Graph) -> list[list[Node]]:
    """A layer that writes a result, or a slice of a concatenation, would need a copy once it is merged.

    The exception is the first operand of a concatenation along the channels. One of those can come last in a group.
    """
    nodes = graph.list_nodes()
    concatenations = [node for node in nodes if isinstance(node.operator, operators.Concat)]
    extensible = {node for node in concatenations if _concatenates_channels(node)} - set(graph.outputs)
    leading = {node.inputs[0] for node in extensible}
    excluded = {*graph.outputs, *(operand for node in concatenations for operand in node.inputs[1:])}
    excluded.update(node.inputs[0] for node in concatenations if node not in extensible)
    candidates = defaultdict[tuple[Node, operators.Operator], list[Node]](list)
    for node in nodes:
        if _is_mergeable(node) and node not in excluded:
            candidates[node.inputs[0], node.operator].append(node)
    groups = (
        [layer for layer in layers if layer not in leading] + [layer for layer in layers if layer in leading][:1]
        for layers in candidates.values()
    )
    return [group for group in groups if len(group) > 1]


def _is_mergeable(node: Node) -> bool:
    match node.operator:
        case operators.Linear() | operators.Conv2d(group_count=1) if not has_addend(node):
            _, weight, bias = node.inputs
            is_pointwise = weight.shape[2:] in ((), (1, 1))
            is_constant = weight.array is not None and bias.array is not None
            return is_pointwise and is_constant and require_fixed(weight.shape[0]) % _CHANNEL_MULTIPLE == 0
    return False


def _get_channel_axis(layer: Node) -> int:
    return len(layer.shape) - 1 if isinstance(layer.operator, operators.Linear) else 1


def _concatenates_channels(node: Node) -> bool:
    return node.operator == operators.Concat(axis=_get_channel_axis(node.inputs[0]))


def _merge_layers(layers: list[Node], x: Node) -> dict[Node, Node]:
    """Return the slice that replaces each layer."""
    weight, bias = (make_literal(np.concatenate([layer.inputs[index].array for layer in layers])) for index in (1, 2))
    name = " + ".join(dict.fromkeys(layer.name for layer in layers))
    merged = make_node(layers[0].operator, x, weight, bias, name=name)
    axis = _get_channel_axis(merged)
    bounds = itertools.accumulate((require_fixed(layer.shape[axis]) for layer in layers), initial=0)
    return {
        layer: make_node(operators.Slice(axis=axis, start=start, stop=stop), merged, name=layer.name)
        for layer, (start, stop) in zip(layers, itertools.pairwise(bounds), strict=True)
    }


def _extend_concatenation(node: Node, inputs: tuple[Node, ...]) -> Node:
    """Concatenate the whole merged layer, which then writes in place, and slice off the channels of its siblings."""
    first, *others = inputs
    assert isinstance(first.operator, operators.Slice)
    extended = update_node(node, (*first.inputs, *others))
    return update_node(first, [extended], stop=extended.shape[first.operator.axis])
