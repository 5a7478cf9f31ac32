"""Plans attention on tensors of shape (batch, heads, length, head_dim) with any strides."""

import math

import numpy as np

from tensorcore import tile
from tensorcore.dtypes import bfloat16
from tensorcore.kernels.attention import AttentionConfig, make_attention_kernel
from tensorcore.ops.attention.config import MAX_HEAD_DIM, get_tile_width, select_config
from tensorcore.ops.elementwise.copy import ensure_aligned, plan_copy, stage_aligned_output
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import ALIGNMENT, Tensor
from tensorcore.target import Target

_DTYPES = (np.dtype(np.float16), bfloat16)


def get_output_shape(query: Tensor, key: Tensor, value: Tensor) -> tuple[int, ...]:
    """Validate the operands, whose batch and head axes broadcast."""
    shapes = f"query {query.shape}, key {key.shape} and value {value.shape}"
    if {query.ndim, key.ndim, value.ndim} != {4}:
        raise ValueError(f"attention takes arrays of shape (batch, heads, length, head_dim), not {shapes}")
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError(f"query, key and value must have one type, not {query.dtype}, {key.dtype} and {value.dtype}")
    if query.shape[3] != key.shape[3]:
        raise ValueError(f"query and key must have one head_dim: the shapes are {shapes}")
    if key.shape[2] != value.shape[2]:
        raise ValueError(f"key and value must have one length: the shapes are {shapes}")
    try:
        batch_shape = np.broadcast_shapes(query.shape[:2], key.shape[:2], value.shape[:2])
    except ValueError:
        raise ValueError(f"the batch and head axes of {shapes} do not broadcast") from None
    return (*batch_shape, query.shape[2], value.shape[3])


def get_unsupported_reason(target: Target, query: Tensor, value: Tensor) -> Exception | None:
    """Return the reason why the kernel cannot compute valid operands, if there is one."""
    if query.dtype not in _DTYPES:
        return TypeError(f"attention takes float16, bfloat16, not {query.dtype}")
    if query.dtype == bfloat16 and not target.supports_mma_sync:
        return TypeError(f"attention on bfloat16 needs Ampere or later, not {target}")
    if not 1 <= query.shape[3] <= MAX_HEAD_DIM or value.shape[3] > MAX_HEAD_DIM:
        return ValueError(f"head_dim must be from 1 to {MAX_HEAD_DIM}: query is {query.shape}, and value {value.shape}")
    return None


def plan_attention(
    plan: Plan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    *,
    is_causal: bool,
    scale: float | None,
    mask: Tensor | None = None,
    config: AttentionConfig | None = None,
) -> None:
    """Write `softmax(scale * query @ key.T + mask) @ value` to `out`. A `scale` of None is `head_dim ** -0.5`.

    `mask` has 4 axes. It repeats along the first two, and broadcasts along the others.
    A tensor is used in place if its last axis is contiguous and its other strides are positive multiples of 16 bytes.
    """
    shape = get_output_shape(query, key, value)
    if (out.shape, out.dtype) != (shape, query.dtype):
        raise ValueError(f"out is {out.dtype} of shape {out.shape}, and the result is {query.dtype} of shape {shape}")
    target = plan.target
    if error := get_unsupported_reason(target, query, value):
        raise error
    key_length, head_dim = key.shape[2:]
    if not (out.size and key_length):
        plan_copy(plan, out[..., :0], out)  # The sum over no keys is zero.
        return
    config = config or select_config(
        target, (*shape[:3], max(head_dim, shape[3])), key_length, is_causal, has_mask=bool(mask)
    )
    exponent_scale = (1 if mask else math.log2(math.e)) * (head_dim**-0.5 if scale is None else scale)
    kernel = make_attention_kernel(
        config,
        is_causal=is_causal,
        has_mask=bool(mask),
        has_one_key_tile=target.supports_wgmma and key_length <= config.tile_n,
        is_scale_positive=bool(np.float32(exponent_scale) > 0),
        use_pdl=target.supports_pdl,
    )

    def prepare_operand(tensor: Tensor, tile_rows: int) -> tile.TiledArray:
        broadcast = tensor.broadcast_to((*shape[:2], *tensor.shape[2:]))
        aligned = ensure_aligned(plan, broadcast, ALIGNMENT // tensor.dtype.itemsize)
        return tile.TiledArray(aligned, (tile_rows, get_tile_width(tensor.shape[3])))

    operands = list(map(prepare_operand, (query, key, value), (config.tile_m, config.tile_n, config.tile_n)))
    mask_tiles = mask and tile.TiledArray(
        mask.broadcast_to((*mask.shape[:2], shape[2], key_length)), (config.tile_m, config.tile_n)
    )
    with stage_aligned_output(plan, out) as rows:
        output = tile.TiledArray(rows, (config.tile_m, get_tile_width(shape[3])))
        tile_count = math.prod(output.get_tile_counts())
        grid = tile.get_persistent_grid(kernel, output, target) if config.is_persistent else tile_count
        plan.launch(
            kernel,
            grid,
            config.thread_count,
            *operands,
            output,
            exponent_scale,
            mask_tiles,
            use_pdl=target.supports_pdl,
        )
