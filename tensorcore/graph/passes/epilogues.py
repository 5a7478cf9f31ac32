"""Moves residual additions and activations into the epilogue of a convolution or a linear layer."""

from collections.abc import Iterator

from tensorcore.graph import operators
from tensorcore.graph.ir import Node, get_function, update_node
from tensorcore.graph.passes.rewriting import UseCounts
from tensorcore.kernels.epilogue.activations import ACTIVATIONS


def can_extend_epilogue(layer: Node, use_counts: UseCounts) -> bool:
    """Return whether `layer` is a convolution or a linear layer with one consumer and no activation yet."""
    operator = layer.operator
    return (
        isinstance(operator, operators.Conv2d | operators.Linear) and not operator.activation and use_counts[layer] == 1
    )


def has_addend(layer: Node) -> bool:
    """Return whether `layer` has a residual or a projection shortcut."""
    return len(layer.inputs) > 3


def list_layer_operands(node: Node, use_counts: UseCounts) -> Iterator[tuple[Node, Node]]:
    """For a binary function, yield each operand whose epilogue could compute it, with the other operand."""
    for layer, other in node.inputs, node.inputs[::-1]:
        if can_extend_epilogue(layer, use_counts) and layer is not other and layer.shape == node.shape:
            yield layer, other


def fuse_residual(node: Node, use_counts: UseCounts) -> Node | None:
    if get_function(node) == "add":
        for layer, residual in list_layer_operands(node, use_counts):
            if not has_addend(layer) and residual.shape == node.shape:
                return update_node(layer, (*layer.inputs, residual))
    return None


def fuse_activation(node: Node, use_counts: UseCounts) -> Node | None:
    function = get_function(node)
    if function in ACTIVATIONS and can_extend_epilogue(layer := node.inputs[0], use_counts):
        return update_node(layer, layer.inputs, activation=function)
    return None
