"""Plans sums, means, extrema and Euclidean norms along one axis."""

import numpy as np

from tensorcore.kernels.indexing import make_fast_divmod
from tensorcore.kernels.matrices import StridedMatrices, make_strided_matrices
from tensorcore.kernels.reduction import (
    LOADS_IN_FLIGHT,
    THREAD_COUNT,
    ReductionParams,
    ThreadField,
    make_reduction_kernel,
)
from tensorcore.ops.vectorization import get_vector_length
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import Tensor, ceil_div

REDUCTIONS = ("sum", "mean", "max", "min", "norm")
_MIN_ITEM_LANE_COUNT = 4  # adjacent vectors, so that a load uses whole sectors
_BLOCKS_PER_SM = 4
_MIN_SPLIT_ITERATION_COUNT = 4  # A thread with fewer iterations finishes sooner than a second launch would.


def plan_reduction(plan: Plan, reduction: str, x: Tensor, out: Tensor) -> None:
    """Reduce (outer, rows, inner) `x` to (outer, inner) `out`. With few results, a second launch combines splits."""
    if not out.size:
        return
    outer_count, row_count, inner_count = x.shape
    vector_length = get_vector_length(x, out)
    item_count = out.size // vector_length
    row_lane_count = _select_row_lane_count(row_count, inner_count // vector_length)
    block_count = ceil_div(item_count * row_lane_count, THREAD_COUNT)
    iteration_count = ceil_div(row_count, row_lane_count * LOADS_IN_FLIGHT)
    split_count = min(iteration_count, _BLOCKS_PER_SM * plan.target.multiprocessor_count // block_count)
    if split_count < _MIN_SPLIT_ITERATION_COUNT:
        _plan_pass(plan, reduction, x, out[:, None], row_count, is_first=True, is_last=True)
        return
    partials = plan.empty((outer_count, split_count, inner_count), np.float32)
    _plan_pass(plan, reduction, x, partials, row_count, is_first=True, is_last=False)
    _plan_pass(plan, reduction, partials, out[:, None], row_count, is_first=False, is_last=True)


def _select_row_lane_count(row_count: int, vector_count: int) -> int:
    max_lane_count = THREAD_COUNT if vector_count == 1 else THREAD_COUNT // _MIN_ITEM_LANE_COUNT
    return min(1 << (ceil_div(row_count, LOADS_IN_FLIGHT) - 1).bit_length(), max_lane_count)


def _plan_pass(
    plan: Plan, reduction: str, x: Tensor, out: Tensor, total_row_count: int, *, is_first: bool, is_last: bool
) -> None:
    """`out` is (outer, splits, inner). A minimum is the negated maximum of the negated values."""
    outer_count, split_count, inner_count = out.shape
    vector_length = get_vector_length(x, out)
    vector_count = inner_count // vector_length
    rows_per_split = ceil_div(x.shape[1], split_count)
    row_lane_count = _select_row_lane_count(rows_per_split, vector_count)
    item_lane_count = THREAD_COUNT // row_lane_count
    are_rows_innermost = vector_count == 1
    sign = -1.0 if reduction == "min" else 1.0

    def describe_vectors(tensor: Tensor) -> StridedMatrices:
        matrices = make_strided_matrices(tensor)
        return matrices._replace(column_stride=matrices.column_stride * vector_length)

    params = ReductionParams(
        x=describe_vectors(x),
        out=describe_vectors(out),
        item_count=outer_count * vector_count,
        vector_count=make_fast_divmod(vector_count),
        row_count=x.shape[1],
        rows_per_split=rows_per_split,
        item_lanes=ThreadField(shift=(row_lane_count.bit_length() - 1) * are_rows_innermost, size=item_lane_count),
        row_lanes=ThreadField(shift=0 if are_rows_innermost else item_lane_count.bit_length() - 1, size=row_lane_count),
        input_scale=sign,
        output_scale=1 / total_row_count if reduction == "mean" and is_last else sign,
        square_input=reduction == "norm" and is_first,
        sqrt_output=reduction == "norm" and is_last,
    )
    use_pdl = plan.target.supports_pdl
    kernel = make_reduction_kernel(
        dtype=x.dtype,
        output_dtype=out.dtype,
        is_maximum=reduction in ("max", "min"),
        vector_length=vector_length,
        use_pdl=use_pdl,
    )
    grid = ceil_div(params.item_count, item_lane_count), split_count
    plan.launch(kernel, grid, THREAD_COUNT, params, use_pdl=use_pdl)
