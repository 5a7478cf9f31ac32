"""Moves a whole elementwise expression into the epilogue of the layer before it, such as a leaky ReLU or a late sum."""

import math

from tensorcore.graph import operators
from tensorcore.graph.ir import Node, update_node
from tensorcore.graph.passes.epilogues import has_addend
from tensorcore.graph.passes.rewriting import UseCounts
from tensorcore.kernels.elementwise import Expression
from tensorcore.kernels.epilogue.activations import ACTIVATIONS
from tensorcore.kernels.scalar_functions import COMMUTATIVE_FUNCTIONS
from tensorcore.ops.epilogue import FinalStep

#: An epilogue unrolls its steps for each register while the tensor cores idle, so only short functions qualify.
_SHORT_FUNCTIONS = {*COMMUTATIVE_FUNCTIONS, *ACTIVATIONS, "subtract", "leaky_relu", "hardsigmoid", "gelu_tanh", "mish"}
_MAX_STEP_COUNT = 4


def fuse_final_steps(node: Node, use_counts: UseCounts) -> Node | None:
    """Each function must read the previous result, and besides it only a number or, once, a residual."""
    if not isinstance(node.operator, operators.Elementwise):
        return None
    for index, operand in enumerate(node.inputs):
        match = operand.shape == node.shape and _match_chain(node.operator.expression, node.inputs, index)
        if match and (fused := _append_steps(operand, *match, use_counts)):
            return fused
    return None


def _match_chain(
    expression: Expression, inputs: tuple[Node, ...], first_slot: int
) -> tuple[list[FinalStep], list[Node]] | None:
    """Return the steps that start from `inputs[first_slot]`, and their operands other than numbers."""
    steps: list[FinalStep] = []
    residuals = []
    for function, slots in expression:
        previous_slot = len(inputs) + len(steps) - 1 if steps else first_slot
        if function in COMMUTATIVE_FUNCTIONS and slots[1] == previous_slot:
            slots = slots[::-1]
        if function not in _SHORT_FUNCTIONS or slots[0] != previous_slot:
            return None
        number = None
        for slot in slots[1:]:
            if slot >= len(inputs) or inputs[slot] is inputs[first_slot]:
                return None
            array = inputs[slot].array
            if array is not None and array.size == 1 and not math.isnan(array.item()):
                number = array.item()
            else:
                residuals.append(inputs[slot])
        steps.append(FinalStep(function=function, number=number))
    return steps, residuals


def _append_steps(layer: Node, steps: list[FinalStep], residuals: list[Node], use_counts: UseCounts) -> Node | None:
    """Steps with no residual also pass through a reshape or a permute."""
    operator = layer.operator
    if use_counts[layer] > 1 or len(steps) > _MAX_STEP_COUNT:
        return None
    if isinstance(operator, operators.Reshape | operators.Permute) and not residuals:
        fused = _append_steps(layer.inputs[0], steps, residuals, use_counts)
        return fused and update_node(layer, [fused])
    if not isinstance(operator, operators.Conv2d | operators.Linear) or operator.final_steps:
        return None
    if residuals and (has_addend(layer) or [residual.shape for residual in residuals] != [layer.shape]):
        return None
    return update_node(layer, (*layer.inputs, *residuals), final_steps=tuple(steps))
