"""Lowers attention."""

import numpy as np

from tensorcore.graph import operators
from tensorcore.graph.ir import Node
from tensorcore.graph.lowering.context import LoweringContext
from tensorcore.kernels.row_normalization import RowFunction
from tensorcore.ops.attention.plan import get_unsupported_reason, plan_attention
from tensorcore.ops.elementwise.copy import reshape_or_copy, stage_reshaped_output
from tensorcore.ops.epilogue import Epilogue
from tensorcore.ops.gemm.algorithms import plan_gemm
from tensorcore.ops.gemm.problem import GemmProblem
from tensorcore.ops.normalization.rows import plan_row_function
from tensorcore.runtime.plan import Constant, Plan
from tensorcore.runtime.tensor import Tensor, round_up

_HEADS_INNER = (0, 2, 1, 3)  # The output projection reads a token's heads as one row.
_ROW_MULTIPLE = 8


def lower_attention(context: LoweringContext, node: Node, operator: operators.Attention) -> Tensor:
    query, key, value = map(context.get_operand, node.inputs[:3])
    mask = _get_mask(context, node.inputs[3]) if len(node.inputs) > 3 else None
    plan = context.plan
    if not get_unsupported_reason(plan.target, query, value):
        out = context.allocate(node, _HEADS_INNER, query.dtype)
        plan_attention(plan, query, key, value, out, mask=mask, is_causal=operator.is_causal, scale=operator.scale)
    else:
        out = context.allocate(node, _HEADS_INNER)
        _plan_unfused_attention(
            plan, query, key, value, out, mask=mask, is_causal=operator.is_causal, scale=operator.scale
        )
    return out


def _get_mask(context: LoweringContext, node: Node) -> Tensor:
    """Return the mask with 4 axes. A constant stays in fp32."""
    tensor = context.get_operand(node) if context.is_quantized(node) else context.get_strided(node)
    return tensor.broadcast_to((1, 1, 1, 1, *tensor.shape)[-4:])


def _plan_unfused_attention(
    plan: Plan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    *,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
) -> None:
    """A product, a softmax and a product. The scores are stored in fp32, so no scale or mask overflows."""
    batch_size, head_count, query_length, _ = query.shape
    key_length = key.shape[2]
    batch_count = batch_size * head_count
    query, key, value = (
        reshape_or_copy(plan, tensor, batch_count, *tensor.shape[2:]) for tensor in (query, key, value)
    )
    padded_shape = batch_count, query_length, round_up(key_length, _ROW_MULTIPLE)
    scores = plan.empty(padded_shape, np.float32)[..., :key_length]
    probabilities = plan.empty(padded_shape, query.dtype)[..., :key_length]
    if is_causal:
        mask = plan.constant(Constant(np.triu(np.full((1, 1, query_length, key_length), -np.inf, np.float32), 1)))
    if mask:
        repeated_shape = batch_size // mask.shape[0], mask.shape[0], head_count, query_length, key_length
        mask = reshape_or_copy(plan, mask.broadcast_to(repeated_shape), *scores.shape)
    epilogue = Epilogue(scale=plan.constant(Constant(np.full(key_length, scale, np.float32))), residual=mask)
    plan_gemm(plan, GemmProblem(target=plan.target, a=query, b=key, out=scores, epilogue=epilogue))
    rows, normalized_rows = (tensor.reshape(-1, key_length) for tensor in (scores, probabilities))
    plan_row_function(plan, RowFunction.SOFTMAX, rows, normalized_rows, zero_masked_rows=True)
    with stage_reshaped_output(plan, out, batch_count, *out.shape[2:]) as matrices:
        plan_gemm(plan, GemmProblem(target=plan.target, a=probabilities, b=value.T, out=matrices))
