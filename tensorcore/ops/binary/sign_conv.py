"""Plans a convolution of signs whose epilogue stores real values and the next layer's signs."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tensorcore.kernels.binary import sign_packing
from tensorcore.kernels.binary.sign_conv import (
    COUNT_OFFSET,
    INVALID_PIXEL,
    INVALID_TAP,
    MAX_PADDED_SPAN,
    MMA_N_COUNT,
    THREAD_COUNT,
    TILE_K,
    WARP_COUNT,
    SignConvParams,
    SignConvTile,
    WindowAxis,
    make_sign_conv_kernel,
)
from tensorcore.kernels.epilogue import steps
from tensorcore.kernels.epilogue.expression import EpilogueParams, EpilogueSpec
from tensorcore.kernels.epilogue.signs import GROUP_CHANNEL_COUNT, SignParams, get_channel_order, get_vector_length
from tensorcore.kernels.indexing import make_fast_divmod
from tensorcore.kernels.matrices import make_strided_matrices
from tensorcore.ops.constants import convert_constant, pad_array
from tensorcore.ops.elementwise.copy import ensure_aligned, make_padded_copy
from tensorcore.ops.epilogue import EpilogueStep, lower_steps
from tensorcore.ops.implementation import Implementation
from tensorcore.ops.window import Window
from tensorcore.runtime.plan import Constant, Plan
from tensorcore.runtime.tensor import Tensor, ceil_div, round_up
from tensorcore.target import Target

_MAX_PADDED_K = 2**19  # A count reaches 4 K, and must stay below 2^22.
_MAX_ROW_COUNT = 2**31 - 256


class PackedSigns(NamedTuple):
    """Contiguous (..., words) signs in two bit planes. Their order depends on the `dtype` of the real values."""

    words: Tensor
    dtype: np.dtype


class SignOutput(NamedTuple):
    """A sign is +1 where `value > upper`, −1 where `value < lower`, and otherwise 0. Both are fp32 constants."""

    words: Tensor
    lower: Tensor
    upper: Tensor


@dataclass(frozen=True, kw_only=True)
class SignConvProblem:
    """`steps(dot * scale + bias)`, stored to `out` if `stores_values`, and as signs to `signs`.

    `x` is (N, H, W, words), and `weight` is a (K, C, R, S) constant of −1, 0 and +1. `scale` and `bias` are fp32
    constants. `out` and the one optional tile among the steps' operands are (pixels, K), with K padded to whole,
    aligned vectors. `out` may be that tile.
    """

    target: Target
    x: PackedSigns
    negated_channels: tuple[int, ...] = ()  # of `x`
    weight: Tensor
    is_ternary: bool  # whether a weight may be 0
    window: Window
    scale: Tensor
    bias: Tensor
    steps: tuple[EpilogueStep, ...] = ()
    out: Tensor
    stores_values: bool = True
    pooled_out: Tensor | None = None  # replaces `out` with the 2×2 means of an even height and width
    signs: SignOutput | None = None

    @property
    def vectors_per_pixel(self) -> int:
        return self.x.words.shape[3] // 4

    @property
    def k_tile_count(self) -> int:
        return ceil_div(math.prod(self.window.size) * self.vectors_per_pixel, 4)

    @property
    def tile_count_n(self) -> int:
        return ceil_div(self.out.shape[1], GROUP_CHANNEL_COUNT)


@dataclass(frozen=True, kw_only=True)
class SignConvConfig:
    """A warp's tile has 32 pixels for throughput, or 16 for latency. Only the latter can split K between warps."""

    warp_m: int
    split_k: int = 1


class SignConv(Implementation[SignConvProblem, SignConvConfig]):
    """1-bit `mma.sync`, on every kernel family."""

    name = "sign convolution"
    config_type = SignConvConfig

    def get_unsupported_reason(self, problem: SignConvProblem) -> Exception | None:
        if not is_supported_filter(problem.weight.shape[1], problem.window):
            return ValueError(f"{self.name} cannot take {problem.weight.shape[1]} channels in {problem.window}")
        if problem.x.words.size // 4 >= 2**31:
            return ValueError(f"the signs of one call span at most 32 GB, not {problem.x.words.nbytes:,} bytes")
        if problem.out.shape[0] > _MAX_ROW_COUNT:
            return ValueError(f"{self.name} has at most {_MAX_ROW_COUNT:,} pixels, not {problem.out.shape[0]:,}")
        return None

    def list_configs(self, problem: SignConvProblem) -> list[SignConvConfig]:
        return [SignConvConfig(warp_m=32), *(SignConvConfig(warp_m=16, split_k=count) for count in (1, 2, 4))]

    def select_config(self, problem: SignConvProblem) -> SignConvConfig:
        """Use the large tile if it gives each warp scheduler a warp. Otherwise split K while that still holds."""
        scheduler_count = 4 * problem.target.multiprocessor_count
        if ceil_div(problem.out.shape[0], 32) * problem.tile_count_n >= scheduler_count:
            return SignConvConfig(warp_m=32)
        warp_count = ceil_div(problem.out.shape[0], 16) * problem.tile_count_n
        max_split_k = min(scheduler_count // warp_count, problem.k_tile_count // 2)
        return SignConvConfig(warp_m=16, split_k=max(count for count in (1, 2, 4) if count <= max(max_split_k, 1)))

    def plan_launches(self, plan: Plan, problem: SignConvProblem, config: SignConvConfig) -> None:
        target = problem.target
        uses_xor = not target.supports_mma_sync
        tile = _make_tile(problem, config)
        spec, epilogue_params = _lower_epilogue(plan, problem, uses_xor)
        filters = convert_constant(
            plan,
            problem.weight,
            _pack_filters,
            problem.negated_channels,
            get_vector_length(problem.x.dtype),
            get_vector_length(problem.out.dtype),
            problem.is_ternary,
        )
        tile_count = ceil_div(problem.out.shape[0], tile.warp_m * WARP_COUNT // config.split_k)
        axis_x = _make_window_axis(problem, 1)
        params = SignConvParams(
            x=problem.x.words.address,
            vectors_per_pixel=problem.vectors_per_pixel,
            axis_y=_make_window_axis(problem, 0),
            axis_x=axis_x,
            pixel_count=problem.out.shape[0],
            pooled_width=make_fast_divmod(ceil_div(axis_x.output_size.value, 2)),
            taps=plan.constant(Constant(_make_tap_table(problem))).address,
            filters=filters.address,
            k_tile_count=problem.k_tile_count,
            split_k_shift=config.split_k.bit_length() - 1,
            tile_count=tile_count,
            # Consecutive launches go in opposite directions, so each starts with the rows that are still in L2.
            is_reversed=len(plan.launches) % 2 == 1,
        )
        kernel, smem_bytes = make_sign_conv_kernel(
            tile,
            spec,
            is_ternary=problem.is_ternary,
            is_pooled=bool(problem.pooled_out),
            uses_xor=uses_xor,
            use_pdl=target.supports_pdl,
        )
        max_cta_count_m = max(1, tile.min_blocks_per_sm * target.multiprocessor_count // problem.tile_count_n)
        grid = problem.tile_count_n, min(tile_count, max_cta_count_m)
        arguments = params, epilogue_params, _make_sign_params(problem.signs)
        plan.launch(kernel, grid, THREAD_COUNT, *arguments, shared=smem_bytes, use_pdl=target.supports_pdl)


SIGN_CONV = SignConv()


def is_supported_filter(channel_count: int, window: Window) -> bool:
    is_small = all(span <= MAX_PADDED_SPAN or not size for span, size in zip(window.span, window.padding, strict=True))
    padded_k = round_up(channel_count, GROUP_CHANNEL_COUNT) * math.prod(window.size)
    return is_small and not any(window.extra_padding) and padded_k <= _MAX_PADDED_K


def allocate_sign_words(plan: Plan, shape: tuple[int, ...]) -> Tensor:
    """Return the words for the signs of a tensor of `shape`, whose last axis is the channels."""
    return plan.empty((*shape[:-1], 4 * ceil_div(shape[-1], GROUP_CHANNEL_COUNT)), np.int32)


def plan_pack_signs(plan: Plan, rows: Tensor, signs: SignOutput) -> None:
    """Pack the signs of (rows, channels) values in fp16, bf16 or fp32."""
    rows = ensure_aligned(plan, rows, get_vector_length(rows.dtype))
    row_count, channel_count = rows.shape
    group_count = ceil_div(channel_count, GROUP_CHANNEL_COUNT)
    lower, upper = (
        make_padded_copy(plan, vector, (group_count * GROUP_CHANNEL_COUNT,), vector.dtype)
        for vector in (signs.lower, signs.upper)
    )
    use_pdl = plan.target.supports_pdl
    plan.launch(
        sign_packing.make_pack_signs_kernel(rows.dtype, use_pdl),
        (ceil_div(row_count, sign_packing.TILE_M), group_count),
        sign_packing.THREAD_COUNT,
        make_strided_matrices(rows[None]),
        row_count,
        channel_count,
        _make_sign_params(SignOutput(words=signs.words, lower=lower, upper=upper)),
        use_pdl=use_pdl,
    )


def _make_sign_params(signs: SignOutput | None) -> SignParams:
    if signs is None:
        return SignParams(address=np.int64(0), word_count=0, lower=np.int64(0), upper=np.int64(0))
    words, lower, upper = signs
    return SignParams(address=words.address, word_count=words.shape[-1], lower=lower.address, upper=upper.address)


def _make_tile(problem: SignConvProblem, config: SignConvConfig) -> SignConvTile:
    """The residual and the filters are held in registers, which limits the occupancy."""
    if config.warp_m == 16:
        k_tiles_in_flight = 3 if problem.is_ternary else 5
        return SignConvTile(warp_m=16, k_tiles_in_flight=k_tiles_in_flight, min_blocks_per_sm=2, supports_split_k=True)
    operands = (operand for step in problem.steps for operand in step.operands)
    has_fp32_tile = any(operand.ndim == 2 and operand.dtype == np.float32 for operand in operands)
    # Three blocks leave 168 registers, and only Hopper's code fits in those.
    min_blocks_per_sm = 3 if problem.target.supports_wgmma and not (has_fp32_tile or problem.is_ternary) else 2
    return SignConvTile(warp_m=32, k_tiles_in_flight=1, min_blocks_per_sm=min_blocks_per_sm, supports_split_k=False)


def _make_window_axis(problem: SignConvProblem, axis: int) -> WindowAxis:
    window = problem.window
    input_size = problem.x.words.shape[1:3]
    return WindowAxis(
        input_size=input_size[axis],
        stride=window.stride[axis],
        padding=window.padding[axis],
        output_size=make_fast_divmod(window.get_output_size(*input_size)[axis]),
    )


def _make_tap_table(problem: SignConvProblem) -> np.ndarray:
    """`SignConvParams` describes the table. A tap is never padding along an axis that has none."""
    window = problem.window
    r, s, vector = np.indices((*window.size, problem.vectors_per_pixel)).reshape(3, -1)
    y = r * window.dilation[0]
    x = s * window.dilation[1]
    table = np.tile(np.array([0, INVALID_TAP], np.int32), (4 * problem.k_tile_count, 1))
    table[: len(y), 0] = (y * problem.x.words.shape[2] + x) * problem.vectors_per_pixel + vector
    row_bits = 1 << y if window.padding[0] else 0
    column_bits = 0x10000 << x if window.padding[1] else 0
    table[: len(y), 1] = INVALID_PIXEL | row_bits | column_bits
    return table


def _lower_epilogue(plan: Plan, problem: SignConvProblem, uses_xor: bool) -> tuple[EpilogueSpec, EpilogueParams]:
    """The operands are padded like the output's rows, and `n` excludes that padding."""

    def pad_operand(operand: Tensor) -> Tensor:
        return make_padded_copy(plan, operand, problem.out.shape[1:], operand.dtype) if operand.ndim == 1 else operand

    sequence = [
        replace(step, operands=tuple(map(pad_operand, step.operands)))
        for step in (*_list_count_steps(plan, problem, uses_xor), *problem.steps)
    ]
    spec, params, _ = lower_steps(sequence, np.dtype(np.float32), problem.out)
    output = problem.pooled_out or problem.out
    return spec, params._replace(
        output=make_strided_matrices(output[None] if problem.stores_values else None), n=problem.weight.shape[0]
    )


def _list_count_steps(plan: Plan, problem: SignConvProblem, uses_xor: bool) -> list[EpilogueStep]:
    """Return the steps from the kernel's count to `dot * scale + bias`. Only the last one rounds."""
    k = problem.k_tile_count * TILE_K
    scale = problem.scale
    if uses_xor:
        product_count = 1 + problem.is_ternary
        offsets = convert_constant(plan, scale, np.full_like, -product_count * k - COUNT_OFFSET)
        scale = convert_constant(plan, scale, np.divide, -product_count)
    else:
        arguments = problem.negated_channels, problem.is_ternary, k
        offsets = convert_constant(plan, problem.weight, _compute_count_offsets, *arguments)
    return [
        EpilogueStep(function=steps.get_add(np.dtype(np.float32)), operands=(offsets,)),
        EpilogueStep(function=steps.scale_and_add, operands=(scale, problem.bias)),
    ]


def _negate_channels(weight: np.ndarray, negated_channels: tuple[int, ...]) -> np.ndarray:
    values = weight.astype(np.int8)
    values[:, list(negated_channels)] *= -1
    return values


def _compute_count_offsets(
    weight: np.ndarray, negated_channels: tuple[int, ...], is_ternary: bool, k: int
) -> np.ndarray:
    rows = _negate_channels(weight, negated_channels).reshape(len(weight), -1)
    offsets = -np.count_nonzero(rows, axis=1) if is_ternary else k - 2 * np.count_nonzero(rows > 0, axis=1)
    return (offsets - COUNT_OFFSET).astype(np.float32)


def _pack_filters(
    weight: np.ndarray,
    negated_channels: tuple[int, ...],
    input_vector_length: int,
    output_vector_length: int,
    is_ternary: bool,
) -> np.ndarray:
    """Return (K, C, R, S) weights as fragments of operand B: (groups, K tiles, planes, 4 vectors, 32 lanes, 4 words).

    A word holds the weights of two words of signs. Binary weights have only the plane of +1.
    """
    filter_count, channel_count, height, width = weight.shape
    shape = round_up(filter_count, GROUP_CHANNEL_COUNT), height, width, round_up(channel_count, GROUP_CHANNEL_COUNT)
    values = pad_array(_negate_channels(weight, negated_channels).transpose(0, 2, 3, 1), shape, np.dtype(np.int8))
    bit_channels = get_channel_order(input_vector_length)[:, ::-1].ravel()
    rows = values.reshape(shape[0], -1, GROUP_CHANNEL_COUNT)[..., bit_channels]
    rows = rows.reshape(shape[0], -1)
    rows = pad_array(rows, (shape[0], round_up(rows.shape[1], TILE_K)), rows.dtype)
    # Column 2 t + e of `mma` j gives value 2 j + e of lane t.
    columns = get_channel_order(output_vector_length).reshape(4, MMA_N_COUNT, 2).transpose(1, 0, 2).ravel()
    rows = rows.reshape(-1, GROUP_CHANNEL_COUNT, rows.shape[1])[:, columns]
    planes = np.stack([rows > 0, rows < 0][: 1 + is_ternary])
    words = np.ascontiguousarray(np.packbits(planes, axis=-1, bitorder="little")).view(np.int32)
    # plane, group, j // 2, j % 2, column, K tile, lane % 4, register
    words = words.reshape(*planes.shape[:2], 4, 2, 8, -1, 4, 2)
    return words.transpose(1, 5, 0, 2, 4, 6, 3, 7)
