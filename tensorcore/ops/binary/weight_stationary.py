"""The weight-stationary implementations on sm90, for thresholded convolutions of stride 1."""

import math

import numpy as np

from tensorcore.dtypes import bfloat16
from tensorcore.jit.numba_compat import Kernel
from tensorcore.kernels.binary import conv_weight_stationary, first_layer
from tensorcore.kernels.binary.layer import LayerParams, OutputMode
from tensorcore.kernels.binary.patches import PATCH_SIZE, THREAD_COUNT, TILE_N, WARPGROUP_COUNT, PatchScheduler
from tensorcore.kernels.indexing import make_fast_divmod
from tensorcore.ops.binary.problem import BinaryConvProblem, get_input_error, pack_first_layer_weights, pad_threshold
from tensorcore.ops.conv.sm90 import can_gather
from tensorcore.ops.implementation import Implementation
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import ceil_div

MIN_PATCH_UTILIZATION = 1 / 4
#: With more than one wave of warpgroups, their setup must be amortized over this many images.
MIN_MULTI_WAVE_BATCH_SIZE = 4
#: In a first layer, a thread holds one filter row in registers, and a warpgroup needs a thread for each input pixel.
MAX_FIRST_LAYER_ROW_LENGTH = 12
MAX_FIRST_LAYER_FILTER_HEIGHT = 9


class WeightStationaryConv(Implementation[BinaryConvProblem, None]):
    """1-bit `wgmma` with 128 filters in shared memory. The correction, threshold and pool are fused."""

    name = "weight-stationary binary convolution"

    def get_unsupported_reason(self, problem: BinaryConvProblem) -> Exception | None:
        if error := get_input_error(self.name, problem) or _get_patch_error(self.name, problem):
            return error
        if not problem.channel_count or not can_gather(problem.window):
            return ValueError(f"{self.name} needs at least one input channel, and filter sizes and padding up to 127")
        layout = conv_weight_stationary.make_layout(problem.window.size, problem.x.shape[3])
        is_k_valid = 128 * layout.k_vector_count < conv_weight_stationary.THRESHOLD_LIMIT
        if not is_k_valid or layout.smem_bytes > problem.target.max_shared_bytes:
            return ValueError(f"{TILE_N} filters of {problem.filters[0].nbytes:,} bytes do not fit in shared memory")
        if problem.x[0].nbytes >= 2**31:
            return ValueError(f"{self.name} has int32 offsets, and an image has {problem.x[0].nbytes:,} bytes")
        warpgroup_count = math.prod(_get_patch_grid(problem)) * ceil_div(problem.filter_count, TILE_N)
        is_single_wave = warpgroup_count <= WARPGROUP_COUNT * problem.target.multiprocessor_count
        if not is_single_wave and problem.x.shape[0] < MIN_MULTI_WAVE_BATCH_SIZE:
            return ValueError(f"{self.name} needs a single wave, or at least {MIN_MULTI_WAVE_BATCH_SIZE} images")
        return None

    def plan_launches(self, plan: Plan, problem: BinaryConvProblem, config: None) -> None:
        layout = conv_weight_stationary.make_layout(problem.window.size, problem.x.shape[3])
        weights = problem.filters, problem.epilogue.threshold
        _plan_launch(
            plan,
            problem,
            conv_weight_stationary.make_kernel(layout),
            problem.make_params(),
            smem_bytes=layout.smem_bytes,
            prefetch_weights=all(plan.is_constant(tensor) for tensor in weights if tensor),
        )


class WeightStationaryFirstLayer(Implementation[BinaryConvProblem, None]):
    """bf16 `wgmma` on the three bf16 terms of each fp32 input."""

    name = "weight-stationary first layer"

    def get_unsupported_reason(self, problem: BinaryConvProblem) -> Exception | None:
        filter_height, filter_width = problem.window.size
        row_length = filter_width * problem.channel_count
        if filter_height > MAX_FIRST_LAYER_FILTER_HEIGHT or row_length > MAX_FIRST_LAYER_ROW_LENGTH:
            return ValueError(
                f"{self.name} takes filters of up to {MAX_FIRST_LAYER_FILTER_HEIGHT} rows of "
                f"{MAX_FIRST_LAYER_ROW_LENGTH} values, not {filter_height} rows of {row_length}"
            )
        return get_input_error(self.name, problem, takes_real_input=True) or _get_patch_error(self.name, problem)

    def pack_weights(self, plan: Plan, problem: BinaryConvProblem) -> BinaryConvProblem:
        return pack_first_layer_weights(plan, problem, _pack_first_layer_filters, _make_threshold_exclusive)

    def plan_launches(self, plan: Plan, problem: BinaryConvProblem, config: None) -> None:
        assert problem.lookup_table
        layout = first_layer.make_layout(problem.window.size, problem.channel_count)
        _plan_launch(
            plan,
            problem,
            first_layer.make_kernel(problem.window.size, problem.channel_count, problem.x.dtype),
            problem.make_first_layer_params(),
            smem_bytes=layout.smem_bytes + problem.lookup_table.nbytes,
            prefetch_weights=True,
        )


def _pack_first_layer_filters(signs: np.ndarray) -> np.ndarray:
    """Repeat each row of (K, R, S, C) signs once per bf16 term, and zero-pad it to whole planes."""
    filter_count, filter_height, filter_width, channel_count = signs.shape
    layout = first_layer.make_layout((filter_height, filter_width), channel_count)
    repeated = np.tile(signs.reshape(filter_count, filter_height, -1), first_layer.TERM_COUNT)
    return np.pad(repeated, [(0, 0), (0, 0), (0, 8 * layout.plane_count - repeated.shape[2])]).astype(bfloat16)


def _make_threshold_exclusive(threshold: np.ndarray, column_count: int) -> np.ndarray:
    return np.nextafter(pad_threshold(threshold, column_count), np.float32(-np.inf))


def _get_patch_error(name: str, problem: BinaryConvProblem) -> Exception | None:
    """Return the reason that neither weight-stationary kernel can implement `problem`, if there is one."""
    if not problem.target.supports_wgmma:
        return ValueError(f"{name} needs Hopper, not {problem.target}")
    if problem.epilogue.output_mode != OutputMode.BITS or problem.window.stride != (1, 1):
        return ValueError(f"{name} needs a threshold and stride 1")
    position_count = math.prod(problem.out.shape[1:3]) * problem.epilogue.pool_size**2
    utilization = position_count / (math.prod(_get_patch_grid(problem)) * PATCH_SIZE**2)
    if utilization < MIN_PATCH_UTILIZATION:
        return ValueError(f"{name} needs a patch utilization of {MIN_PATCH_UTILIZATION:.0%}, not {utilization:.0%}")
    return None


def _get_patch_grid(problem: BinaryConvProblem) -> tuple[int, int]:
    """Return the number of patches along y and x in one image."""
    _, height, width, _ = problem.out.shape
    pool_size = problem.epilogue.pool_size
    return ceil_div(height * pool_size, PATCH_SIZE), ceil_div(width * pool_size, PATCH_SIZE)


def _plan_launch(
    plan: Plan,
    problem: BinaryConvProblem,
    kernel: Kernel,
    params: LayerParams,
    *,
    smem_bytes: int,
    prefetch_weights: bool,
) -> None:
    """Use the largest `batch_stride` that fits in one wave. Every SM gets one warpgroup before any gets two."""
    patch_count_y, patch_count_x = _get_patch_grid(problem)
    patch_count = patch_count_y * patch_count_x
    tile_count_n = ceil_div(problem.filter_count, TILE_N)
    sm_count = max(1, plan.target.multiprocessor_count // tile_count_n)  # per tile of filters
    batch_stride = max(1, min(problem.x.shape[0], WARPGROUP_COUNT * sm_count // patch_count))
    warpgroup_count = batch_stride * patch_count
    cta_count = max(min(sm_count, warpgroup_count), ceil_div(warpgroup_count, WARPGROUP_COUNT))
    scheduler = PatchScheduler(
        patch_count=make_fast_divmod(patch_count),
        patch_count_x=make_fast_divmod(patch_count_x),
        batch_stride=batch_stride,
        prefetch_weights=prefetch_weights,
    )
    plan.launch(kernel, (cta_count, tile_count_n), THREAD_COUNT, params, scheduler, shared=smem_bytes, use_pdl=True)
