"""The `wgmma` GEMM algorithm."""

import functools
from dataclasses import replace

import numpy as np

from tensorcore.dtypes import get_accumulator_dtype
from tensorcore.kernels.sm90.loaders import TRANSPOSED_BOX_ROWS, GemmOperands, Loader, OperandMaps, make_gemm_loader
from tensorcore.ops.elementwise.copy import ensure_aligned, get_aligned_row_bytes
from tensorcore.ops.epilogue import Epilogue
from tensorcore.ops.gemm.limbs import decompose_if_int32, get_mainloop_bytes
from tensorcore.ops.gemm.problem import GemmProblem, drop_broadcast_batch, get_tensor_core_error
from tensorcore.ops.gemm.sm90_launch import make_operand_maps, plan_sm90_kernel
from tensorcore.ops.gemm.split_k import plan_reduce
from tensorcore.ops.implementation import Implementation
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import ALIGNMENT, CACHE_LINE_BYTES, Tensor, TiledMap, ceil_div, round_up
from tensorcore.tuning.sm90 import ProblemShape, Sm90Config, list_configs, list_partitioned_configs, select_config


class Sm90Gemm(Implementation[GemmProblem, Sm90Config]):
    name = "wgmma"
    config_type = Sm90Config

    def get_unsupported_reason(self, problem: GemmProblem) -> Exception | None:
        if not problem.target.supports_wgmma:
            return ValueError(f"wgmma needs Hopper, not {problem.target}")
        if problem.dtype == np.float64:
            return TypeError("wgmma has no instruction for float64")
        return get_tensor_core_error(self.name, problem.target, problem.dtype, problem.precision)

    def list_configs(self, problem: GemmProblem) -> list[Sm90Config]:
        shape = get_problem_shape(problem)
        partitioned = _list_partitioned_configs(problem, shape, select_config(shape, problem.target))
        return partitioned + list_configs(shape, problem.target)

    def select_config(self, problem: GemmProblem) -> Sm90Config:
        shape = get_problem_shape(problem)
        config = select_config(shape, problem.target)
        return next(iter(_list_partitioned_configs(problem, shape, config)), config)

    def plan_launches(self, plan: Plan, problem: GemmProblem, config: Sm90Config) -> None:
        if config.k_partition_count > 1:
            self._plan_partitions(plan, problem, config)
            return
        a, is_a_transposed = _prepare_operand(plan, problem.a, config)
        b, is_b_transposed = _prepare_operand(plan, problem.b, config)
        if (is_a_transposed or is_b_transposed) and config.tile_k_bytes != 128:
            raise ValueError(f"a transposed operand needs tile_k_bytes=128, not {config.tile_k_bytes}")
        shape = get_problem_shape(replace(problem, a=a, b=b), config.tile_k_bytes)
        config = replace(config, promotion_interval=config.promotion_interval or shape.promotion_interval)
        make_operands = functools.partial(
            make_gemm_operands, a, b, is_a_transposed=is_a_transposed, is_b_transposed=is_b_transposed
        )
        plan_sm90_kernel(plan, shape, config, make_operands, a=a, b=b, out=problem.out, epilogue=problem.epilogue)

    def _plan_partitions(self, plan: Plan, problem: GemmProblem, config: Sm90Config) -> None:
        """The partitions are whole cache lines of K. What remains of K is one more."""
        count = config.k_partition_count
        batch_count, m, n = problem.out.shape
        line_length = CACHE_LINE_BYTES // problem.dtype.itemsize
        length = problem.k // (count * line_length) * line_length
        if batch_count > 1 or not length:
            raise ValueError(f"k_partition_count={count} needs one matrix, and a K of at least {count * line_length}")
        stop = count * length
        shape = count + (stop < problem.k), m, round_up(n, ALIGNMENT // 4)
        sums = plan.empty(shape, get_accumulator_dtype(problem.dtype))[..., :n]
        a, b = (matrix[0, :, :stop].reshape(-1, count, length).transpose(1, 0, 2) for matrix in (problem.a, problem.b))
        partitions = replace(problem, a=a, b=b, out=sums[:count], epilogue=Epilogue())
        self.plan(plan, partitions, replace(config, k_partition_count=1))
        if stop < problem.k:
            self.plan(plan, replace(partitions, a=problem.a[..., stop:], b=problem.b[..., stop:], out=sums[count:]))
        plan_reduce(plan, sums[:, None], problem.out, problem.epilogue)


def _list_partitioned_configs(problem: GemmProblem, shape: ProblemShape, config: Sm90Config) -> list[Sm90Config]:
    """The K tiles of int32 operands count the passes over their limbs, so they are not ranges of K."""
    return [] if problem.dtype == np.int32 else list_partitioned_configs(shape, config, problem.target)


def get_problem_shape(problem: GemmProblem, tile_k_bytes: int = 128) -> ProblemShape:
    """An output of 1 or 8 bytes is staged in the accumulator's 4. Sums are promoted every 128 steps of K."""
    batch_count, m, n = problem.out.shape
    return ProblemShape(
        batch_count=batch_count,
        m=m,
        n=n,
        k_tile_count=ceil_div(get_mainloop_bytes(problem.dtype, problem.k, tile_k_bytes), tile_k_bytes),
        tile_k_bytes=tile_k_bytes,
        output_itemsize=2 if problem.out.dtype.itemsize == 2 else 4,
        a_row_stride_bytes=_get_row_stride_bytes(problem.a),
        b_row_stride_bytes=_get_row_stride_bytes(problem.b),
        promotion_interval=min(problem.dtype.itemsize, 2) * problem.promote_accumulator,
    )


def make_gemm_operands(
    a: Tensor, b: Tensor, config: Sm90Config, rows: range, is_a_transposed: bool = False, is_b_transposed: bool = False
) -> tuple[GemmOperands, Loader]:
    """Return the loader and its argument, for operands that TMA can read. One with a single batch is broadcast."""
    tile_k = config.tile_k_bytes // a.dtype.itemsize
    round_to_tf32 = a.dtype == np.float32  # `wgmma` would truncate.

    def make_maps(matrices: Tensor, is_transposed: bool, rows: range, box_rows: int) -> OperandMaps:
        if is_transposed:
            padded_rows = range(rows.start, round_up(rows.stop, ALIGNMENT // matrices.dtype.itemsize))
            return make_operand_maps(
                padded_rows, TRANSPOSED_BOX_ROWS, lambda count: TiledMap(matrices.T, (1, tile_k, count))
            )
        return make_operand_maps(
            rows, box_rows, lambda count: TiledMap(matrices, (1, count, tile_k), config.tile_k_bytes, round_to_tf32)
        )

    operands = GemmOperands(
        a=make_maps(a, is_a_transposed, rows, config.tile_m // config.cluster_n),
        b=make_maps(b, is_b_transposed, range(b.shape[1]), config.tile_n // config.cluster_m),
        a_batch_stride=int(a.shape[0] > 1),
        b_batch_stride=int(b.shape[0] > 1),
    )
    return operands, make_gemm_loader(config.tile, a.dtype.itemsize, is_a_transposed, is_b_transposed)


def _prepare_operand(plan: Plan, operand: Tensor, config: Sm90Config) -> tuple[Tensor, bool]:
    """Return the operand where TMA can read it, and whether K is its strided axis, which only 16-bit types allow."""
    matrices = decompose_if_int32(plan, drop_broadcast_batch(operand), config.tile_k_bytes)
    if matrices.dtype.itemsize == 2 and not matrices.is_aligned and matrices.strides[1] == 1 and matrices.shape[1] > 8:
        return ensure_aligned(plan, matrices.T).T, True
    return ensure_aligned(plan, matrices), False


def _get_row_stride_bytes(operand: Tensor) -> int:
    """Return the stride that the kernel will see, after any copy that TMA needs."""
    if operand.dtype == np.int32:  # Its limbs are padded to whole K tiles.
        return CACHE_LINE_BYTES
    stride_bytes = max(operand.byte_strides[1:])
    return get_aligned_row_bytes(stride_bytes) if stride_bytes % ALIGNMENT else stride_bytes


WGMMA = Sm90Gemm()
