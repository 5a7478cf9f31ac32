"""Lowers convolutions and matrix products."""

import math
import weakref
from dataclasses import replace

import numpy as np

from tensorcore.graph import operators
from tensorcore.graph.ir import Node
from tensorcore.graph.lowering.context import CHANNELS_LAST, LoweringContext
from tensorcore.graph.lowering.views import get_view_order
from tensorcore.ops.conv.algorithms import IMPLICIT_IMPLEMENTATIONS
from tensorcore.ops.conv.conv2d import plan_conv2d
from tensorcore.ops.conv.problem import Conv2dProblem, ProjectionShortcut
from tensorcore.ops.conv.stem import StemProblem, StemWeights, plan_stem
from tensorcore.ops.elementwise.copy import ensure_rows, stage_reshaped_output
from tensorcore.ops.epilogue import Epilogue
from tensorcore.ops.gemm.algorithms import plan_gemm
from tensorcore.ops.gemm.matmul import reshape_matmul_operands
from tensorcore.ops.gemm.problem import GemmProblem
from tensorcore.ops.images import view_as_nhwc
from tensorcore.ops.vectorization import AxisOrder
from tensorcore.ops.window import Window
from tensorcore.runtime.plan import Constant
from tensorcore.runtime.tensor import Tensor

_MAX_FEW_CHANNEL_COUNT = 4
#: By the nodes of the filters and of the bias. Each holds its packed forms.
_stem_weights: weakref.WeakKeyDictionary[Node, dict[Node, StemWeights]] = weakref.WeakKeyDictionary()


def lower_conv2d(context: LoweringContext, node: Node, operator: operators.Conv2d) -> Tensor:
    out = context.allocate(node, CHANNELS_LAST)
    _plan_convolution(context, _make_conv_problem(context, node, operator, out))
    return out


def lower_pooled_conv2d(context: LoweringContext, node: Node, operator: operators.PooledConv2d) -> Tensor:
    """The result is not channels last: the direct kernel is then faster, and flattening copies nothing."""
    out = context.allocate(node, (0, 1, 2, 3))
    problem = _make_conv_problem(context, node, operator.layer, out)
    plan_conv2d(context.plan, replace(problem, pool_size=operators.FUSED_POOL_WINDOW.size[0]), "direct")
    return out


def lower_stem(context: LoweringContext, node: Node, operator: operators.Stem) -> Tensor:
    x, weight, bias = node.inputs
    if weight.array is None or bias.array is None:
        raise ValueError("the stem's filters and bias must be constants")
    if bias not in (cache := _stem_weights.setdefault(weight, {})):
        cache[bias] = StemWeights(weight=Constant(weight.array.transpose(CHANNELS_LAST)), bias=Constant(bias.array))
    images = context.get_operand(x) if context.is_quantized(x) else context.get_strided(x)
    out = context.allocate(node, CHANNELS_LAST, is_dense=True)
    problem = StemProblem(
        target=context.plan.target, x=images, weights=cache[bias], out=view_as_nhwc(out), has_relu=operator.has_relu
    )
    plan_stem(context.plan, problem)
    return out


def lower_linear(context: LoweringContext, node: Node, operator: operators.Linear) -> Tensor:
    """The rows are multiplied in their order in memory, which the result keeps."""
    plan = context.plan
    x, weight, _, *residuals = _get_layer_inputs(node)
    order = get_row_order(context, x)
    out = context.allocate(node, order)
    row_count = math.prod(out.shape[:-1])
    a, *tiles = (
        ensure_rows(plan, _get_activations(context, node, item, order).transpose(*order), context.get_shape(item)[-1])
        for item in (x, *residuals)
    )
    b = _get_weights(context, node, weight, (0, 1))
    rows = out.transpose(*order).reshape(row_count, -1)
    epilogue = _make_epilogue(context, node, operator, next(iter(tiles), None))
    # On Hopper only a convolution stores uint8 in one launch, and on Turing only one multiplies uint8 by int8.
    if rows.dtype == np.uint8 or (a.dtype != b.dtype and not plan.target.supports_mma_sync):
        convolution = Conv2dProblem(
            target=plan.target,
            x=a[:, None, None],
            weight=b[:, None, None],
            out=rows[:, None, None],
            window=Window((1, 1)),
            epilogue=epilogue,
        )
        _plan_convolution(context, convolution)
    else:
        problem = GemmProblem(
            target=plan.target,
            a=a[None],
            b=b[None],
            out=rows[None],
            epilogue=epilogue.map_tiles(lambda tile: tile[None]),
            precision=context.linear_precision,
        )
        plan_gemm(plan, problem)
    return out


def lower_int8_layer(context: LoweringContext, node: Node, operator: operators.Int8Layer) -> Tensor:
    layer = operator.layer
    if isinstance(layer, operators.Conv2d):
        return lower_conv2d(context, node, layer)
    return lower_linear(context, node, layer)


def lower_matmul(context: LoweringContext, node: Node, operator: operators.Matmul) -> Tensor:
    plan = context.plan
    a, b = map(context.get_operand, node.inputs)
    a, b, _ = reshape_matmul_operands(plan, a, b, fold_batch=True)
    out = context.allocate(node, tuple(range(len(node.shape))))
    with stage_reshaped_output(plan, out, *a.shape[:2], b.shape[1]) as matrices:
        plan_gemm(plan, GemmProblem(target=plan.target, a=a, b=b, out=matrices))
    return out


def get_row_order(context: LoweringContext, node: Node) -> tuple[int, ...]:
    """Return the order in memory of the leading axes of `node`, followed by its last axis."""
    last_axis = len(node.shape) - 1
    return *(axis for axis in get_view_order(context.get_view(node)) if axis != last_axis), last_axis


def get_rows(context: LoweringContext, node: Node, order: tuple[int, ...]) -> Tensor:
    """Return `node` as a matrix with contiguous rows, whose leading axes are in `order`."""
    tensor = context.get_operand(node, order)
    return ensure_rows(context.plan, tensor.transpose(*order), tensor.shape[-1])


def _get_layer_inputs(node: Node) -> tuple[Node, ...]:
    return node.inputs[:-1] if isinstance(node.operator, operators.Int8Layer) else node.inputs


def _get_activations(context: LoweringContext, layer: Node, operand: Node, order: AxisOrder) -> Tensor:
    if not isinstance(layer.operator, operators.Int8Layer):
        return context.get_operand(operand, order)
    if not context.is_quantized(layer.inputs[0]):
        raise ValueError(f"the input of the int8 layer {layer.name!r} is not quantized")
    return context.get_native_operand(operand, order)


def _get_weights(context: LoweringContext, layer: Node, operand: Node, order: AxisOrder) -> Tensor:
    is_int8 = isinstance(layer.operator, operators.Int8Layer)
    return context.get_operand(operand, order, np.dtype(np.int8) if is_int8 else None)


def _make_epilogue(
    context: LoweringContext, node: Node, operator: operators.Conv2d | operators.Linear, residual: Tensor | None
) -> Epilogue:
    epilogue = Epilogue(
        bias=context.get_vector(node.inputs[2]),
        residual=residual,
        activation=operator.activation,
        final_steps=operator.final_steps,
    )
    if isinstance(node.operator, operators.Int8Layer):
        return replace(epilogue, scale=context.get_vector(node.inputs[-1]), residual_scale=node.operator.residual_scale)
    return epilogue


def _make_conv_problem(context: LoweringContext, node: Node, operator: operators.Conv2d, out: Tensor) -> Conv2dProblem:
    images, filters, _, *addends = _get_layer_inputs(node)
    # Few channels are gathered from any layout, so a conversion of their dtype need not transpose them.
    if context.get_shape(images)[1] <= _MAX_FEW_CHANNEL_COUNT and not isinstance(node.operator, operators.Int8Layer):
        x = context.get_operand(images)
    else:
        x = _get_activations(context, node, images, CHANNELS_LAST)
    addend = view_as_nhwc(_get_activations(context, node, addends[0], CHANNELS_LAST)) if addends else None
    shortcut = None
    if addend and operator.shortcut_stride:
        projection = view_as_nhwc(_get_weights(context, node, addends[1], CHANNELS_LAST))
        shortcut = ProjectionShortcut(x=addend, weight=projection, stride=operator.shortcut_stride)
    return Conv2dProblem(
        target=context.plan.target,
        x=view_as_nhwc(x),
        weight=view_as_nhwc(_get_weights(context, node, filters, CHANNELS_LAST)),
        out=view_as_nhwc(out),
        window=operator.window,
        epilogue=_make_epilogue(context, node, operator, None if shortcut else addend),
        group_count=operator.group_count,
        shortcut=shortcut,
    )


def _plan_convolution(context: LoweringContext, problem: Conv2dProblem) -> None:
    """A shortcut that no kernel can fuse has a launch of its own, and becomes the residual."""
    plan = context.plan
    shortcut = problem.shortcut
    if shortcut and not _can_use_tensor_cores(problem):
        residual = plan.empty(problem.out.shape, context.dtype)
        problem = replace(problem, shortcut=None)
        projection = replace(
            problem,
            x=shortcut.x,
            weight=shortcut.weight,
            out=residual,
            window=shortcut.window,
            epilogue=Epilogue(scale=problem.epilogue.scale),
        )
        _plan_convolution(context, projection)
        problem = replace(problem, epilogue=replace(problem.epilogue, residual=residual))
    plan_conv2d(plan, problem)


def _can_use_tensor_cores(problem: Conv2dProblem) -> bool:
    return any(implementation.can_implement(problem) for implementation in IMPLICIT_IMPLEMENTATIONS)
