"""Fuses elementwise nodes into expressions, whose intermediate values stay in fp32 registers."""

from tensorcore.graph import operators
from tensorcore.graph.ir import Node, update_node
from tensorcore.graph.passes.rewriting import UseCounts
from tensorcore.kernels.elementwise import Instruction

_MAX_INSTRUCTION_COUNT = 16


def fuse_expressions(node: Node, use_counts: UseCounts) -> Node | None:
    """Inline the expressions that only `node` reads. One that is broadcast is then evaluated for each use."""
    if not isinstance(node.operator, operators.Elementwise):
        return None
    instruction_count = len(node.operator.expression)
    inlined: list[Node] = []
    for operand in dict.fromkeys(node.inputs):
        if isinstance(operand.operator, operators.Elementwise) and use_counts[operand] == 1:
            instruction_count += len(operand.operator.expression)
            if instruction_count <= _MAX_INSTRUCTION_COUNT:
                inlined.append(operand)
    if not inlined:
        return None
    members = [*inlined, node]
    inputs = list(dict.fromkeys(operand for member in members for operand in member.inputs if operand not in inlined))
    slots = {operand: slot for slot, operand in enumerate(inputs)}
    expression: list[Instruction] = []
    for member in members:
        assert isinstance(member.operator, operators.Elementwise)
        member_slots = [slots[operand] for operand in member.inputs]
        for function, operands in member.operator.expression:
            expression.append(Instruction(function=function, operands=tuple(member_slots[index] for index in operands)))
            member_slots.append(len(inputs) + len(expression) - 1)
        slots[member] = member_slots[-1]
    return update_node(node, inputs, expression=tuple(expression))
