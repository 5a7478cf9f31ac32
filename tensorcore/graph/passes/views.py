"""Merges views, and moves them out from between a linear layer and the functions that its epilogue can compute."""

from tensorcore.graph import operators
from tensorcore.graph.ir import Node, get_function, make_node, update_node
from tensorcore.graph.passes.epilogues import can_extend_epilogue, has_addend
from tensorcore.graph.passes.rewriting import UseCounts
from tensorcore.kernels.epilogue.activations import ACTIVATIONS
from tensorcore.ops.vectorization import invert_order

_EPILOGUE_FUNCTIONS = ("add", "subtract", "multiply", "divide", *ACTIVATIONS)


def merge_views(node: Node, use_counts: UseCounts) -> Node | None:
    match node.operator, node.inputs:
        case operators.Reshape(), [Node(operator=operators.Reshape()) as inner]:
            return update_node(node, inner.inputs)
        case operators.Reshape(), [inner] if _moves_only_unit_axes(inner):
            return update_node(node, inner.inputs)
        case operators.Permute(axes=axes), [Node(operator=operators.Permute(axes=inner_axes)) as inner]:
            return update_node(node, inner.inputs, axes=tuple(inner_axes[axis] for axis in axes))
    return None


def drop_broadcasts(node: Node, use_counts: UseCounts) -> Node | None:
    """An elementwise function broadcasts its operands itself, and can then fuse with what computes them."""
    if not isinstance(node.operator, operators.Elementwise):
        return None
    inputs = [item.inputs[0] if isinstance(item.operator, operators.Broadcast) else item for item in node.inputs]
    replacement = update_node(node, inputs)
    return replacement if replacement is not node and replacement.shape == node.shape else None


def hoist_view_above_linear(node: Node, use_counts: UseCounts) -> Node | None:
    """A view that only rearranges the rows of a linear layer's result can rearrange those of its input instead."""
    if not isinstance(node.operator, operators.Reshape | operators.Permute):
        return None
    (layer,) = node.inputs
    if not isinstance(layer.operator, operators.Linear) or use_counts[layer] > 1 or has_addend(layer):
        return None
    x, *weights = layer.inputs
    if isinstance(node.operator, operators.Reshape) and node.shape[-1:] == layer.shape[-1:]:
        return update_node(layer, (update_node(node, [x], shape=(*node.shape[:-1], x.shape[-1])), *weights))
    if isinstance(node.operator, operators.Permute) and node.operator.axes[-1] == len(node.shape) - 1:
        return update_node(layer, (update_node(node, [x]), *weights))
    return None


def sink_permute_below_function(node: Node, use_counts: UseCounts) -> Node | None:
    """`f(permute(layer), y)` becomes `permute(f(layer, inverse permute(y)))`, as in a ConvNeXt block."""
    if get_function(node) not in _EPILOGUE_FUNCTIONS:
        return None
    if any(can_extend_epilogue(operand, use_counts) for operand in node.inputs):
        return None  # The permute would move from one layer to the other, and back again.
    for view in node.inputs:
        is_candidate = use_counts[view] == 1 and view.shape == node.shape
        if (
            isinstance(view.operator, operators.Permute)
            and is_candidate
            and can_extend_epilogue(view.inputs[0], use_counts)
        ):
            inverse = operators.Permute(axes=invert_order(view.operator.axes))
            operands = [
                view.inputs[0] if operand is view else make_node(inverse, _expand_rank(operand, len(node.shape)))
                for operand in node.inputs
            ]
            return update_node(view, [update_node(node, operands)])
    return None


def _expand_rank(node: Node, rank: int) -> Node:
    return make_node(operators.Reshape(shape=(1,) * (rank - len(node.shape)) + node.shape), node)


def _moves_only_unit_axes(node: Node) -> bool:
    """Return whether `node` is a permute that keeps the order of the elements, as `einsum` emits."""
    if not isinstance(node.operator, operators.Permute):
        return False
    axes = [axis for axis, size in zip(node.operator.axes, node.shape, strict=True) if size != 1]
    return axes == sorted(axes)
