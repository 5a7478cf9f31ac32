"""Selects the layers that int8 speeds up, and the activations that are stored in 8 bits alone."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorcore.graph import operators
from tensorcore.graph.ir import Graph, Node
from tensorcore.graph.passes.binary import find_sign_sources
from tensorcore.graph.quantization.statistics import Channels
from tensorcore.graph.sizes import is_fixed, resolve_shape
from tensorcore.runtime.tensor import ALIGNMENT

# A launch that only converts moves 3 bytes for each element. int8 saves that much time in about this many products.
_MIN_PRODUCTS_PER_CONVERTED_ELEMENT = 1024
_MIN_PRODUCTS_PER_CONVERSION = 2**22  # for each item of the batch
_GLOBAL_MEAN = operators.Reduce(reduction="mean", axes=(2, 3))


class Operand(NamedTuple):
    """An activation that a layer multiplies, with its weights."""

    activation: Channels
    weight: np.ndarray
    is_padded: bool


@dataclass(frozen=True, kw_only=True)
class Selection:
    """An operand of one of `layers` that is not in `stored` is converted from fp16."""

    layers: list[Node]
    stored: dict[Node, Channels]


def get_channel_axis(node: Node) -> int:
    """Of the result of a layer or a pool, and of its operands."""
    return len(node.shape) - 1 if isinstance(node.operator, operators.Linear) else 1


def list_operands(layer: Node) -> list[Operand]:
    """Return the input and that of a projection shortcut, or nothing unless this is a layer with constant weights."""
    operator = layer.operator
    if not isinstance(operator, operators.Conv2d | operators.Linear | operators.Stem) or layer.inputs[2].array is None:
        return []
    is_padded = isinstance(operator, operators.Conv2d) and operator.window.is_padded
    operands = []
    for index in (0, 3) if len(layer.inputs) == 5 else (0,):
        x, weight = layer.inputs[index : index + 2]
        if weight.array is None:
            return []
        operands.append(Operand(Channels(x, get_channel_axis(layer)), weight.array, is_padded and index == 0))
    return operands


def get_residual(node: Node) -> Node | None:
    is_layer = isinstance(node.operator, operators.Conv2d | operators.Linear)
    return node.inputs[3] if is_layer and len(node.inputs) == 4 else None


def get_activation(node: Node) -> str | None:
    return getattr(node.operator, "activation", None)


def get_pool_source(node: Node) -> Node:
    """Return the tensor whose integers the max-pools that end at `node` copy."""
    return get_pool_source(node.inputs[0]) if isinstance(node.operator, operators.MaxPool) else node


def group_nodes(nodes: Iterable[Node], edges: Iterable[tuple[Node, Node]]) -> list[list[Node]]:
    """Return the connected components."""
    groups = {node: [node] for node in nodes}
    for first, second in edges:
        if groups[first] is not groups[second]:
            groups.update(dict.fromkeys(merged := groups[first] + groups[second], merged))
    return list({id(group): group for group in groups.values()}.values())


def select_layers(
    graph: Graph,
    *,
    fp16_layers: Collection[Node] = (),
    signed: Collection[Node] = (),
    unscalable: Collection[Node] = (),
) -> Selection:
    """`signed` nodes have negative values, and the fp16 weights of `unscalable` ones cannot absorb a scale.

    Leaving one layer in fp16 can make its neighbours need conversions, so this repeats until every conversion pays.
    """
    readers = defaultdict(list)
    for node in graph.list_nodes():
        for operand in set(node.inputs):
            readers[operand].append(node)
    sign_sources = find_sign_sources(graph)  # Rounding these would flip the signs of binary layers.
    excluded = {*fp16_layers, *sign_sources}
    unscalable = {*unscalable, *sign_sources}
    layers = [node for node in graph.list_nodes() if node not in excluded and _is_candidate(node, signed)]
    while True:
        stored = _select_stored(graph, readers, set(layers), signed, unscalable)
        product_counts: dict[Channels, int] = defaultdict(int)
        for layer in layers:
            row_count = _count_elements(layer) // len(layer.inputs[1].array)  # type: ignore[arg-type]
            for activation, weight, _ in list_operands(layer):
                node = activation.node
                is_fused = isinstance(node.operator, operators.Elementwise) and len(readers[node]) == 1
                if node not in stored and not (is_fused and node not in graph.outputs):
                    product_counts[activation] += row_count * weight.size
        unprofitable = {
            activation
            for activation, count in product_counts.items()
            if count < _MIN_PRODUCTS_PER_CONVERTED_ELEMENT * _count_elements(activation.node)
            or count < _MIN_PRODUCTS_PER_CONVERSION
        }
        if not unprofitable:
            return Selection(layers=layers, stored=stored)
        layers = [
            layer for layer in layers if not any(item.activation in unprofitable for item in list_operands(layer))
        ]


def _count_elements(node: Node) -> int:
    return math.prod(resolve_shape(node.shape, 1))


def _is_candidate(node: Node, signed: Collection[Node]) -> bool:
    operands = list_operands(node)
    if not operands or len(node.shape) < 2 or getattr(node.operator, "group_count", 1) > 1:
        return False
    x = operands[0].activation.node
    is_one_pixel = len(x.shape) == 4 and x.shape[2:] == operands[0].weight.shape[2:] == (1, 1)  # a head, or a gate
    needs_two_dtypes = len(operands) > 1 and operands[0].is_padded and x in signed
    has_aligned_rows = all(operand.weight.shape[1] % ALIGNMENT == 0 for operand in operands)
    return has_aligned_rows and is_fixed(x.shape[1:]) and not (is_one_pixel or needs_two_dtypes)


def _select_stored(
    graph: Graph,
    readers: dict[Node, list[Node]],
    layers: set[Node],
    signed: Collection[Node],
    unscalable: Collection[Node],
) -> dict[Node, Channels]:
    """A layer and its residual, and a pool or a concatenation and its operands, are all in 8 bits or none is."""
    nodes = graph.list_nodes()
    edges = [(node, residual) for node in nodes if node in layers and (residual := get_residual(node))]
    edges += [(node, operand) for node in nodes if _copies_integers(node) for operand in node.inputs]
    stored: dict[Node, Channels] = {}
    for group in group_nodes(nodes, edges):
        group_readers = [reader for node in group for reader in readers[node]]
        uses = [item for reader in group_readers if reader in layers for item in list_operands(reader)]
        uses = [item for item in uses if item.activation.node in group]
        axes = {item.activation.axis for item in uses}
        axes |= {
            get_channel_axis(node)
            for node in (*group, *group_readers)
            if not isinstance(node.operator, operators.Elementwise)
        }
        residuals = [get_pool_source(residual) for node in group if (residual := get_residual(node))]
        requirements = (
            uses and len(axes) == 1,
            all(
                _can_store_uint8(node, layers) and node not in unscalable and node not in graph.outputs
                for node in group
            ),
            all(reader in layers or _can_read_uint8(reader) for reader in group_readers),
            # Padding is the integer 0, which a zero point would shift.
            not any(item.is_padded and _has_zero_point(item.activation.node, signed) for item in uses),
            # A residual's scales are one multiple of the result's, which leaves them no other constraint.
            not any(isinstance(node.operator, operators.Concat) for node in residuals),
            not (residuals and "relu6" in map(get_activation, group)),
        )
        if all(requirements):
            stored.update({node: Channels(node, min(axes)) for node in group})
    return {node: stored[node] for node in nodes if node in stored}


def _copies_integers(node: Node) -> bool:
    return isinstance(node.operator, operators.MaxPool) or (node.operator == operators.Concat(axis=1))


def _has_zero_point(node: Node, signed: Collection[Node]) -> bool:
    """A max-pool keeps its input's, even where none of its own values is negative."""
    return any(_has_zero_point(item, signed) for item in node.inputs) if _copies_integers(node) else node in signed


def _can_read_uint8(node: Node) -> bool:
    return _copies_integers(node) or isinstance(node.operator, operators.Elementwise) or node.operator == _GLOBAL_MEAN


def _can_store_uint8(node: Node, layers: set[Node]) -> bool:
    """An epilogue scales before its activation, so that must commute with a scale, or be a saturation."""
    if not list_operands(node):
        return _copies_integers(node) or isinstance(node.operator, operators.Elementwise)
    has_aligned_rows = len(list_operands(node)[0].weight) % ALIGNMENT == 0
    can_scale = node in layers or not get_residual(node)
    return has_aligned_rows and can_scale and get_activation(node) in (None, "relu", "relu6")
