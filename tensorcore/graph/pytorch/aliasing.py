"""Finds the in-place operations of an ATen graph whose effect is visible other than through their own result."""

import operator

import torch
from torch.fx import Node

#: Operations that may return their argument, although their schema does not say so.
_UNDECLARED_ALIASES = ("dropout", "type_as", "einsum", "atleast_", "meshgrid", "broadcast_tensors", "cartesian_prod")


def is_mutating(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


class AliasAnalysis:
    """Groups the nodes that may share memory. A group's root is the node that allocated it."""

    def __init__(self, graph: torch.fx.Graph) -> None:
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._groups: dict[Node, list[Node]] = {}
        for node in graph.nodes:
            group = self._groups[node.all_input_nodes[0]] if _may_alias_input(node) else []
            group.append(node)
            self._groups[node] = group

    def mutates_argument(self, node: Node) -> bool:
        """Return whether the in-place `node` writes a placeholder, or more than its first operand."""
        written = [argument.alias_info and argument.alias_info.is_write for argument in node.target._schema.arguments]
        return any(written[1:]) or self._groups[node][0].op == "placeholder" or self._groups[node][0] is node

    def list_views(self, node: Node) -> list[Node]:
        """Return the nodes that share memory with `node`, except the one that allocated it."""
        return self._groups[node][1:]

    def list_live_aliases(self, node: Node) -> list[Node]:
        """Return the earlier nodes that share memory with `node`, and that are read after it."""
        position = self._positions[node]
        return [
            alias
            for alias in self._groups[node]
            if self._positions[alias] < position and any(self._positions[user] > position for user in alias.users)
        ]


def _may_alias_input(node: Node) -> bool:
    if node.op != "call_function" or not node.all_input_nodes:
        return False
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.target is operator.getitem and _may_alias_input(node.all_input_nodes[0])
    schema = node.target._schema
    return any(result.alias_info for result in schema.returns) or any(
        name in schema.name for name in _UNDECLARED_ALIASES
    )
