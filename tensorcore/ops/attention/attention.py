"""`attention`, with the semantics of PyTorch's `scaled_dot_product_attention`."""

from typing import Any

from tensorcore.kernels.attention import AttentionConfig
from tensorcore.ops.attention.plan import get_output_shape, plan_attention
from tensorcore.ops.tracing import traceable
from tensorcore.runtime.operation import Operation
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import Tensor


@traceable
def attention(
    query: Any,
    key: Any,
    value: Any,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    config: AttentionConfig | None = None,
) -> Any:
    """`softmax(scale * query @ key.T) @ value` for fp16 or bf16 arrays of shape (batch, heads, length, head_dim).

    `scale` is `head_dim ** -0.5` by default. With `is_causal`, query `i` attends to keys 0 to `i`. The keys' length
    can differ from the queries', and the values' `head_dim` from the keys'; either `head_dim` is at most 256. The
    batch and head axes broadcast. Memory is linear in the length. `config` overrides the kernel's tiles.
    """
    if query is None or key is None or value is None:
        raise TypeError("query, key and value must be arrays, not None")
    return _run_attention((query, key, value), bool(is_causal), None if scale is None else float(scale), config)


def _plan_result(
    plan: Plan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    scale: float | None,
    config: AttentionConfig | None,
) -> Tensor:
    out = plan.empty(get_output_shape(query, key, value), query.dtype)
    plan_attention(plan, query, key, value, out, is_causal=is_causal, scale=scale, config=config)
    return out


_run_attention = Operation(_plan_result)
