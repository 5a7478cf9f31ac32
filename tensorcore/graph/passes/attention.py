"""Recognizes attention that a module writes as a product, a softmax and a product, and simplifies masks."""

import functools
from typing import NamedTuple

from tensorcore.graph import operators
from tensorcore.graph.ir import Node, get_function, make_function_node, make_node, update_node
from tensorcore.graph.passes.folding import split_factor
from tensorcore.graph.passes.rewriting import UseCounts
from tensorcore.graph.sizes import Shape, is_fixed, multiply_sizes

_CASTS = ("round_to_float16", "round_to_bfloat16")


class _Addend(NamedTuple):
    node: Node
    sum_shape: Shape  # a view of the scores, to which `node` broadcasts


class _Scores(NamedTuple):
    """`scale * product + sum(addends)`."""

    product: Node
    scale: float
    addends: tuple[_Addend, ...] = ()


def recognize_attention(node: Node, use_counts: UseCounts) -> Node | None:
    if not isinstance(node.operator, operators.Matmul):
        return None
    weights, value = node.inputs
    softmax = _skip_views(weights, use_counts)
    if softmax.operator != operators.Softmax(is_log=False) or use_counts[softmax] > 1:
        return None
    scores = _match_scores(softmax.inputs[0], use_counts)
    if not scores:
        return None
    shape = max(scores.product.shape, softmax.shape, key=len)  # `einsum` merges the heads with the batch.
    query, transposed_key = scores.product.inputs
    is_broadcast = query.shape[:-2] != transposed_key.shape[:-2]
    if is_broadcast or value.shape[:-2] != weights.shape[:-2] or not is_fixed((*shape[-2:], *node.shape[-1:])):
        return None
    item_rank = 3 if len(shape) > 3 else 2
    if any(addend.sum_shape[-item_rank:] != shape[-item_rank:] for addend in scores.addends):
        return None
    masks = [_reshape_mask(addend, item_rank) for addend in scores.addends]
    if len({mask.shape[0] for mask in masks} - {1}) > 1:
        return None
    query, query_scale = split_factor(query, use_counts)
    transposed_key, key_scale = split_factor(transposed_key, use_counts)
    leading_shape = multiply_sizes(shape[:-item_rank]), shape[-3] if item_rank == 3 else 1
    query, transposed_key, value = (
        _reshape(operand, (*leading_shape, *operand.shape[-2:])) for operand in (query, transposed_key, value)
    )
    inputs = [query, make_node(operators.Permute(axes=(0, 1, 3, 2)), transposed_key), value]
    if masks:
        inputs.append(functools.reduce(functools.partial(make_function_node, "add", name=node.name), masks))
    operator = operators.Attention(scale=scores.scale * query_scale * key_scale)
    return _reshape(make_node(operator, *inputs, name=node.name), node.shape)


def simplify_mask(node: Node, use_counts: UseCounts) -> Node | None:
    """Attention broadcasts its mask itself, and needs none that is all zeros."""
    if not isinstance(node.operator, operators.Attention) or len(node.inputs) < 4:
        return None
    *operands, mask = node.inputs
    if isinstance(mask.operator, operators.Broadcast):
        return update_node(node, (*operands, *mask.inputs))
    return update_node(node, operands) if mask.array is not None and not mask.array.any() else None


def _skip_views(node: Node, use_counts: UseCounts) -> Node:
    """Skip the reshapes that keep each matrix, and casts: the kernel rounds only the weights, to the values' type."""
    while use_counts[node] == 1 and (
        get_function(node) in _CASTS
        or (isinstance(node.operator, operators.Reshape) and node.shape[-2:] == node.inputs[0].shape[-2:])
    ):
        (node,) = node.inputs
    return node


def _match_scores(node: Node, use_counts: UseCounts) -> _Scores | None:
    node = _skip_views(node, use_counts)
    if use_counts[node] > 1:
        return None
    if isinstance(node.operator, operators.Matmul):
        return _Scores(product=node, scale=1)
    unscaled, factor = split_factor(node, use_counts)
    if unscaled is not node:
        scores = _match_scores(unscaled, use_counts)
        return scores._replace(scale=scores.scale * factor) if scores and not scores.addends else None
    function = get_function(node)
    for term, other in (node.inputs, node.inputs[::-1]) if function in ("add", "multiply") else ():
        if term is other or term.shape != node.shape or not (scores := _match_scores(term, use_counts)):
            continue
        if function == "add":
            return scores._replace(addends=(*scores.addends, _Addend(node=other, sum_shape=node.shape)))
        if scores.product is term and other.array is not None and other.shape[-2:] == (1, 1):  # a factor for each head
            query, transposed_key = term.inputs
            scaled_query = make_function_node("multiply", query, other, name=node.name)
            return scores._replace(product=update_node(term, (scaled_query, transposed_key)))
    return None


def _reshape_mask(addend: _Addend, item_rank: int) -> Node:
    """Return the addend with 4 axes. It repeats along the first, which merges all but the last `item_rank` axes."""
    node, sum_shape = addend
    shape = (1,) * (len(sum_shape) - len(node.shape)) + node.shape
    batch_rank = len(sum_shape) - item_rank
    first_varying_axis = next((axis for axis in range(batch_rank) if shape[axis] != 1), batch_rank)
    period_shape = sum_shape[first_varying_axis:batch_rank]
    repeated_shape = *shape[:first_varying_axis], *period_shape, *shape[batch_rank:]
    node = make_node(operators.Broadcast(shape=repeated_shape), _reshape(node, shape))
    return _reshape(node, (multiply_sizes(period_shape), *(1, *shape[batch_rank:])[-3:]))


def _reshape(node: Node, shape: Shape) -> Node:
    return make_node(operators.Reshape(shape=shape), node, name=node.name)
