"""Binary layers on the sm80 GEMM kernel, with 1-bit `mma.sync`."""

import functools

import numpy as np

from tensorcore.kernels.binary.epilogue import BinaryEpilogueParams, make_sm80_epilogue
from tensorcore.kernels.binary.layer import OutputMode
from tensorcore.kernels.sm80.gemm import GemmKernel, make_gemm_kernel, make_tile_scheduler
from tensorcore.kernels.sm80.instructions import make_mma_sync
from tensorcore.kernels.sm80.loaders import MatrixOperand, make_image_loader, make_matrix_loader
from tensorcore.kernels.sm80.tiles import TileShape
from tensorcore.ops.binary.problem import BinaryConvProblem
from tensorcore.ops.binary.tensor_core import TensorCoreConv
from tensorcore.ops.conv.sm80 import make_image_operand
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import Tensor

TILE = TileShape(m=128, n=128, k_bytes=64, warp_count_m=2, warp_count_n=2, stage_count=4)


class MmaConv(TensorCoreConv[None]):
    name = "binary mma"

    def get_unsupported_reason(self, problem: BinaryConvProblem) -> Exception | None:
        if not problem.target.supports_mma_sync:
            return ValueError(f"{self.name} needs Ampere or later, not {problem.target}")
        return super().get_unsupported_reason(problem)

    def plan_gemm(self, plan: Plan, problem: BinaryConvProblem, config: None, params: BinaryEpilogueParams) -> None:
        m = problem.pixel_count
        n = problem.filter_count
        k_bytes = problem.filters[0].nbytes

        def make_operand(words: Tensor, extent: int) -> MatrixOperand:
            return MatrixOperand(
                address=words.address, batch_stride=np.int64(0), row_stride=np.int64(k_bytes), extent=extent
            )

        a = make_operand(problem.x, m) if problem.is_gemm else make_image_operand(problem.x, problem.window)
        b = make_operand(problem.filters, n)
        kernel, shared_bytes = _make_kernel(problem.is_gemm, problem.epilogue.output_mode)
        grid, scheduler = make_tile_scheduler(TILE, batch_count=1, m=m, n=n, k_bytes=k_bytes, split_k=1)
        plan.launch(kernel, grid, TILE.thread_count, a, b, params, scheduler, shared=shared_bytes)


@functools.cache
def _make_kernel(is_gemm: bool, mode: OutputMode) -> GemmKernel:
    make_a_loader = make_matrix_loader if is_gemm else make_image_loader
    return make_gemm_kernel(TILE, make_mma_sync("b1"), make_sm80_epilogue(TILE, mode), make_a_loader=make_a_loader)
