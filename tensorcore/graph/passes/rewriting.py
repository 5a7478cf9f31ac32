"""Applies local rewrite rules to a graph until none matches."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from tensorcore.graph.ir import Graph, Node, update_node

#: How many nodes and outputs read each node. A node that reads another twice counts once.
type UseCounts = Counter[Node]
#: Returns a node with the same value as its argument, or None if it does not match.
type Rule = Callable[[Node, UseCounts], Node | None]


def count_uses(graph: Graph) -> UseCounts:
    return Counter([*graph.outputs, *(operand for node in graph.list_nodes() for operand in set(node.inputs))])


def rewrite_graph(graph: Graph, rules: Sequence[Rule]) -> Graph:
    """Each sweep visits a node after its inputs, and applies the first rule that matches."""
    while (rewritten := _sweep_graph(graph, rules)).outputs != graph.outputs:
        graph = rewritten
    return graph


def _sweep_graph(graph: Graph, rules: Sequence[Rule]) -> Graph:
    use_counts = count_uses(graph)

    def replace_node(node: Node, replacement: Node, old_inputs: Iterable[Node]) -> Node:
        """Move the uses of `node`, which holds one use of each of `old_inputs`, to `replacement`."""
        if replacement is not node:
            _update_use_count(use_counts, replacement, use_counts.pop(node, 0))
            for operand in old_inputs:
                _update_use_count(use_counts, operand, -1)
        return replacement

    def rewrite_node(node: Node, inputs: tuple[Node, ...]) -> Node:
        node = replace_node(node, update_node(node, inputs), dict(zip(node.inputs, inputs, strict=True)).values())
        replacement = next(filter(None, (rule(node, use_counts) for rule in rules)), node)
        return replace_node(node, replacement, set(node.inputs))

    return graph.map_nodes(rewrite_node)


def _update_use_count(use_counts: UseCounts, node: Node, change: int) -> None:
    """A node that gains its first use, or loses its last, does the same to its inputs."""
    was_used = use_counts[node] > 0
    use_counts[node] += change
    if was_used != (use_counts[node] > 0):
        for operand in set(node.inputs):
            _update_use_count(use_counts, operand, -1 if was_used else 1)
