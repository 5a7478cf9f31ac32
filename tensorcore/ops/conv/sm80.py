"""Convolution as an implicit GEMM on the sm80 kernel."""

from dataclasses import replace

import numpy as np

from tensorcore.dtypes import FLOAT_DTYPES, get_accumulator_dtype
from tensorcore.kernels.indexing import make_fast_divmod
from tensorcore.kernels.sm80.loaders import ImageOperand
from tensorcore.kernels.sm80.tiles import VECTOR_BYTES
from tensorcore.ops.conv.problem import Conv2dProblem, get_implicit_gemm_error
from tensorcore.ops.elementwise.copy import ensure_aligned, reshape_or_copy, stage_reshaped_output
from tensorcore.ops.epilogue import Epilogue
from tensorcore.ops.gemm.limbs import decompose_if_int32, get_mainloop_bytes
from tensorcore.ops.gemm.sm80 import Operands, get_wmma_error, list_dtype_configs, make_matrix_operand, plan_sm80_kernel
from tensorcore.ops.implementation import Implementation
from tensorcore.ops.window import Window
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import Tensor, get_byte_bounds, round_up
from tensorcore.tuning.sm80 import ProblemShape, Sm80Config


class Sm80Conv(Implementation[Conv2dProblem, Sm80Config]):
    name = "sm80 implicit"
    config_type = Sm80Config

    def get_unsupported_reason(self, problem: Conv2dProblem) -> Exception | None:
        if problem.shortcut and not problem.epilogue.accepts_partial_sum:
            return ValueError(
                "the sm80 kernel adds a shortcut as a residual, so it cannot scale the sum "
                "or use a residual after the activation"
            )
        error = get_implicit_gemm_error(problem)
        return (
            error if problem.target.supports_mma_sync else error or get_wmma_error(problem.dtype, problem.weight.dtype)
        )

    def list_configs(self, problem: Conv2dProblem) -> list[Sm80Config]:
        shape = ProblemShape(
            batch_count=1, m=problem.pixel_count, n=problem.out.shape[3], k_bytes=_get_k_bytes(problem), is_im2col=True
        )
        return list_dtype_configs(shape, problem.dtype, problem.target, is_padded=not problem.target.supports_mma_sync)

    def pack_weights(self, plan: Plan, problem: Conv2dProblem) -> Conv2dProblem:
        """Pad the channels to whole vectors, and flatten to (1, K, R × S × C). Limbs depend on the configuration."""
        if problem.dtype == np.int32:
            return problem
        weight = ensure_aligned(plan, problem.weight, VECTOR_BYTES // problem.dtype.itemsize)
        return replace(problem, weight=reshape_or_copy(plan, weight, 1, weight.shape[0], -1))

    def plan_launches(self, plan: Plan, problem: Conv2dProblem, config: Sm80Config) -> None:
        if problem.shortcut:
            problem = replace(problem, epilogue=replace(problem.epilogue, residual=self._plan_shortcut(plan, problem)))
        x, weight = (decompose_if_int32(plan, tensor, config.tile_k_bytes) for tensor in (problem.x, problem.weight))
        if problem.dtype == np.int32:
            weight = weight.reshape(1, weight.shape[0], -1)
        operands = Operands(
            a=make_image_operand(ensure_aligned(plan, x, VECTOR_BYTES // x.dtype.itemsize), problem.window),
            b=make_matrix_operand(plan, weight)[0],
            a_dtype=x.dtype,
            b_dtype=weight.dtype,
            k_bytes=_get_k_bytes(problem, config.tile_k_bytes),
        )
        epilogue = problem.reshape_epilogue(plan)
        algorithm = "mma" if problem.target.supports_mma_sync else "wmma"
        with stage_reshaped_output(plan, problem.out, 1, problem.pixel_count, -1) as out:
            plan_sm80_kernel(plan, operands, out, epilogue, config, algorithm)

    def _plan_shortcut(self, plan: Plan, problem: Conv2dProblem) -> Tensor:
        """Return the shortcut plus the residual, from a launch of its own."""
        shortcut = problem.shortcut
        assert shortcut is not None
        is_float = problem.dtype in FLOAT_DTYPES and problem.out.dtype in FLOAT_DTYPES
        out = plan.empty(problem.out.shape, problem.out.dtype if is_float else get_accumulator_dtype(problem.dtype))
        epilogue = Epilogue(residual=problem.epilogue.residual)
        self.plan(
            plan,
            replace(
                problem,
                x=shortcut.x,
                weight=shortcut.weight,
                out=out,
                window=shortcut.window,
                epilogue=epilogue,
                shortcut=None,
            ),
        )
        return out


def make_image_operand(x: Tensor, window: Window) -> ImageOperand:
    """Describe (N, H, W, C) images whose pixels are whole, aligned vectors."""
    if get_byte_bounds(x.shape, x.strides, x.dtype.itemsize)[1] >= VECTOR_BYTES << 31:
        raise ValueError(f"images of shape {x.shape} span more than the 32 GB that one convolution can address")
    height, width = window.get_output_size(x.shape[1], x.shape[2])
    image_stride, row_stride, pixel_stride = (stride // VECTOR_BYTES for stride in x.byte_strides[:3])
    return ImageOperand(
        address=x.address,
        strides=(image_stride, row_stride, pixel_stride),
        size=(x.shape[1], x.shape[2]),
        vectors_per_pixel=make_fast_divmod(x.shape[3] * x.dtype.itemsize // VECTOR_BYTES),
        filter_width=make_fast_divmod(window.size[1]),
        stride=window.stride,
        padding=window.padding,
        dilation=window.dilation,
        output_size=(make_fast_divmod(height), make_fast_divmod(width)),
        extent=x.shape[0] * height * width,
    )


def _get_k_bytes(problem: Conv2dProblem, tile_k_bytes: int = 64) -> int:
    filter_height, filter_width = problem.window.size
    pixel_bytes = get_mainloop_bytes(problem.dtype, problem.x.shape[3], tile_k_bytes)
    return filter_height * filter_width * round_up(pixel_bytes, VECTOR_BYTES)


SM80 = Sm80Conv()
