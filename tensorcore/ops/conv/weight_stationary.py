"""Hopper's 3×3 convolution of at most 64 channels, whose filters stay in shared memory."""

from dataclasses import dataclass, replace

import numpy as np

from tensorcore.kernels.indexing import make_fast_divmod
from tensorcore.kernels.sm90.conv_weight_stationary import (
    CHANNEL_COUNT,
    PATCH_WIDTH,
    THREAD_COUNT,
    ConvParams,
    get_shared_bytes,
    make_conv_kernel,
)
from tensorcore.ops.conv.problem import Conv2dProblem, get_implicit_gemm_error
from tensorcore.ops.conv.sm90 import pack_filters
from tensorcore.ops.elementwise.copy import ensure_aligned, try_reshape
from tensorcore.ops.implementation import Implementation
from tensorcore.ops.window import Window
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import NoTensorMap, Tensor, TiledMap, ceil_div

PATCH_HEIGHTS = (28, 20, 16, 8)


@dataclass(frozen=True, kw_only=True)
class WeightStationaryConfig:
    patch_height: int


class WeightStationaryConv(Implementation[Conv2dProblem, WeightStationaryConfig]):
    name = "weight-stationary"
    config_type = WeightStationaryConfig

    def get_unsupported_reason(self, problem: Conv2dProblem) -> Exception | None:
        epilogue = problem.epilogue
        filter_count = problem.out.shape[3]
        is_uint8 = problem.dtype == np.uint8
        tiles = [tensor for tensor in (problem.out, epilogue.residual) if tensor]
        requirements = {
            "Hopper": problem.target.supports_wgmma,
            "3×3 filters with no stride or dilation": problem.window == Window((3, 3), padding=problem.window.padding),
            f"17 to {CHANNEL_COUNT} channels": 16 < problem.x.shape[3] <= CHANNEL_COUNT,
            "at most 256 filters, in groups of 16 bytes": filter_count <= 256
            and filter_count * problem.dtype.itemsize % 16 == 0,
            "16-bit floats, or uint8 with a scale": problem.dtype.itemsize == 2 or (is_uint8 and epilogue.is_scaled),
            "an output and a residual like the images, channels last": all(
                tensor.dtype == problem.dtype and tensor.is_aligned and try_reshape(tensor, (-1, filter_count))
                for tensor in tiles
            ),
            "an output that overlaps no input": not problem.out.buffer.aliases_input,
            "no shortcut, row scale or epilogue function": not (
                problem.shortcut or epilogue.row_scale or epilogue.function
            ),
        }
        if unmet := [requirement for requirement, is_met in requirements.items() if not is_met]:
            return ValueError(f"the weight-stationary kernel needs {'; '.join(unmet)}")
        return get_implicit_gemm_error(problem)

    def list_configs(self, problem: Conv2dProblem) -> list[WeightStationaryConfig]:
        block_count = max(problem.target.multiprocessor_count // ceil_div(problem.out.shape[3], CHANNEL_COUNT), 1)

        def estimate_cycles(patch_height: int) -> int:
            """A block's products in sequence, and one patch's loads and epilogue."""
            patches_per_block = ceil_div(_get_patch_count(problem.out, patch_height), block_count)
            return patches_per_block * (144 * patch_height + 250) + 100 * patch_height

        return [WeightStationaryConfig(patch_height=height) for height in sorted(PATCH_HEIGHTS, key=estimate_cycles)]

    def pack_weights(self, plan: Plan, problem: Conv2dProblem) -> Conv2dProblem:
        """View the filters as (taps, K, C)."""
        filters = pack_filters(plan, problem.weight, is_uint8_output=problem.dtype == np.uint8, transpose=True)
        return replace(problem, weight=filters.transpose(1, 0, 2))

    def plan_launches(self, plan: Plan, problem: Conv2dProblem, config: WeightStationaryConfig) -> None:
        out = problem.out
        epilogue = problem.epilogue
        height = config.patch_height
        box = 1, height, PATCH_WIDTH, CHANNEL_COUNT
        swizzle = CHANNEL_COUNT * problem.dtype.itemsize
        lowered = problem.reshape_epilogue(plan).lower(problem.dtype, out.reshape(1, -1, out.shape[3]))
        like_input = lowered.output_like_input
        early_inputs = [tensor for tensor in (problem.weight, epilogue.bias, epilogue.scale) if tensor]
        params = ConvParams(
            image_map=TiledMap(
                ensure_aligned(plan, problem.x), (1, height + 2, PATCH_WIDTH + 2, CHANNEL_COUNT), swizzle
            ),
            filter_map=TiledMap(problem.weight, (9, CHANNEL_COUNT, CHANNEL_COUNT), swizzle),
            output_map=TiledMap(out, box, swizzle),
            input_map=TiledMap(like_input.reshape(*out.shape), box, swizzle) if like_input else NoTensorMap,
            has_input=int(like_input is not None),
            epilogue=lowered.params,
            padding=problem.window.padding,
            patch_count=_get_patch_count(out, height),
            patch_count_h=make_fast_divmod(ceil_div(out.shape[1], height)),
            patch_count_w=make_fast_divmod(ceil_div(out.shape[2], PATCH_WIDTH)),
            is_reversed=len(plan.launches) % 2,
            prefetch_weights=int(all(map(plan.is_constant, early_inputs))),
        )
        filter_tile_count = ceil_div(out.shape[3], CHANNEL_COUNT)
        grid = min(params.patch_count, max(plan.target.multiprocessor_count // filter_tile_count, 1)), filter_tile_count
        kernel = make_conv_kernel(lowered.spec, problem.weight.dtype, height)
        plan.launch(kernel, grid, THREAD_COUNT, params, shared=get_shared_bytes(problem.dtype, height), use_pdl=True)


def _get_patch_count(out: Tensor, patch_height: int) -> int:
    return out.shape[0] * ceil_div(out.shape[1], patch_height) * ceil_div(out.shape[2], PATCH_WIDTH)


WEIGHT_STATIONARY = WeightStationaryConv()
