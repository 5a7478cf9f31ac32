"""Decompositions of the ATen operations for which PyTorch has none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def decompose_encoder_layer(
    x: Tensor,
    width: int,
    head_count: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    projection_weight: Tensor,
    projection_bias: Tensor,
    uses_gelu: bool,
    is_norm_first: bool,
    eps: float,
    *others: Any,
) -> Any:
    """`torch.compile` passes on the fused form of `nn.TransformerEncoderLayer`. One with a mask stays as it is."""
    if any(option is not None for option in others[8:]):
        return NotImplemented
    first_norm, second_norm, first_linear, second_linear = (others[index : index + 2] for index in (0, 2, 4, 6))

    def apply_attention(x: Tensor) -> Tensor:
        heads = functional.linear(x, qkv_weight, qkv_bias).unflatten(-1, (3, head_count, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads.unbind())
        return functional.linear(attended.transpose(1, 2).flatten(2), projection_weight, projection_bias)

    def apply_mlp(x: Tensor) -> Tensor:
        activate = functional.gelu if uses_gelu else functional.relu
        return functional.linear(activate(functional.linear(x, *first_linear)), *second_linear)

    for apply_block, norm in (apply_attention, first_norm), (apply_mlp, second_norm):
        if is_norm_first:
            x = x + apply_block(functional.layer_norm(x, (width,), *norm, eps))
        else:
            x = functional.layer_norm(x + apply_block(x), (width,), *norm, eps)
    return x


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten._transformer_encoder_layer_fwd.default: decompose_encoder_layer
}
