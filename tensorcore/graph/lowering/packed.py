"""Lowers the layers of `tc.binary.Network`."""

import math
from collections.abc import Sequence

import numpy as np

from tensorcore.graph.ir import Node
from tensorcore.graph.lowering.context import CHANNELS_LAST, LoweringContext
from tensorcore.graph.packed_operators import CooperativeLayers, PackedLayer
from tensorcore.ops.binary import algorithms
from tensorcore.ops.binary.popcount import WORD_BITS, plan_cooperative_network
from tensorcore.ops.binary.problem import POINTWISE_WINDOW, BinaryConvProblem, BinaryEpilogueSpec, make_conv_problem
from tensorcore.ops.elementwise.copy import ensure_aligned, ensure_contiguous
from tensorcore.runtime.tensor import Tensor


def lower_packed_layer(context: LoweringContext, node: Node, operator: PackedLayer) -> Tensor:
    x, *constants = node.inputs
    problem = _make_problem(context, operator, context.get_strided(x), constants)
    algorithms.plan_layer(context.plan, problem, operator.algorithm)
    return _get_result(operator, problem)


def lower_cooperative_layers(context: LoweringContext, node: Node, operator: CooperativeLayers) -> Tensor:
    x = context.get_strided(node.inputs[0])
    problems = []
    for layer, constants in operator.split_constants(node.inputs[1:]):
        problems.append(_make_problem(context, layer, x, constants))
        x = _get_result(layer, problems[-1])
    plan_cooperative_network(context.plan, problems, WORD_BITS[operator.layers[0].algorithm])
    return x


def _make_problem(
    context: LoweringContext, layer: PackedLayer, x: Tensor, constants: Sequence[Node]
) -> BinaryConvProblem:
    tensors = {}
    for name, node in zip(("filters", *layer.vector_names), constants, strict=True):
        is_packed = name == "invert_mask" or (name == "filters" and not layer.has_real_input)
        dtype = "int32" if is_packed else "float32"
        if node.array is None or node.array.dtype != dtype:
            raise ValueError(f"the {name} of a packed layer must be a constant in {dtype}")
        tensors[name] = context.get_strided(node)
    filters = tensors.pop("filters")
    lookup_table = tensors.pop("lookup_table", None)
    return make_conv_problem(
        context.plan,
        _prepare_images(context, layer, x),
        filters,
        channel_count=layer.channel_count,
        window=layer.window or POINTWISE_WINDOW,
        epilogue=BinaryEpilogueSpec(pool_size=layer.pool_size, **tensors),
        lookup_table=lookup_table,
    )


def _prepare_images(context: LoweringContext, layer: PackedLayer, x: Tensor) -> Tensor:
    """Return (N, H, W, C) or (N, H, W, words), with one pixel for a linear layer."""
    plan = context.plan
    if layer.has_real_input == (x.dtype == np.int32):
        raise ValueError(f"{layer.describe()} cannot read {x.dtype}")
    if layer.has_real_input:
        if not layer.window:
            x = ensure_contiguous(plan, x, x.dtype).reshape(x.shape[0], math.prod(x.shape[1:]), 1, 1)
        x = x.transpose(*CHANNELS_LAST)
        return x if x.dtype in (np.uint8, np.float32) else ensure_contiguous(plan, x, np.dtype(np.float32))
    x = ensure_contiguous(plan, x.transpose(0, *range(2, x.ndim), 1), x.dtype)
    words = ensure_aligned(plan, x.reshape(-1))
    return words.reshape(*x.shape) if layer.window else words.reshape(x.shape[0], 1, 1, -1)


def _get_result(layer: PackedLayer, problem: BinaryConvProblem) -> Tensor:
    return problem.out.transpose(0, 3, 1, 2) if layer.window else problem.out[:, 0, 0]
