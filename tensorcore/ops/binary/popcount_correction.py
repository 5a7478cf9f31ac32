"""Plans the kernel that computes the popcount correction for the 1-bit GEMM kernels."""

import math

import numpy as np

from tensorcore.kernels.binary.popcount_correction import THREAD_COUNT, BorderClasses, PopcountCorrection, make_kernel
from tensorcore.kernels.indexing import make_fast_divmod
from tensorcore.ops.binary.problem import BinaryConvProblem
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import ceil_div, round_up
from tensorcore.tuning.sm90 import BASE_CONFIGS


def plan_popcount_correction(plan: Plan, problem: BinaryConvProblem) -> PopcountCorrection:
    classes_y = _get_border_classes(problem, axis=0)
    classes_x = _get_border_classes(problem, axis=1)
    # The epilogues read the column terms of whole tiles, with no bounds check.
    padded_n = max(round_up(problem.column_count, config.tile_n) for config in BASE_CONFIGS)
    row_terms = plan.empty((problem.pixel_count, 2), np.int32)
    column_terms = plan.empty((classes_y.class_count.value, classes_x.class_count.value, padded_n), np.int32)
    correction = PopcountCorrection(
        row_terms=row_terms.address, column_terms=column_terms.address, row_count=problem.pixel_count
    )
    term_count = problem.pixel_count + column_terms.size
    vectors_per_filter_row = problem.window.size[1] * problem.x.shape[3] // 4
    lane_shift = min(5, int(math.log2(vectors_per_filter_row)))
    use_pdl = plan.target.supports_pdl
    plan.launch(
        make_kernel(use_pdl),
        ceil_div(term_count << lane_shift, THREAD_COUNT),
        THREAD_COUNT,
        problem.make_params(),
        correction,
        classes_y,
        classes_x,
        make_fast_divmod(padded_n),
        lane_shift,
        term_count,
        use_pdl=use_pdl,
    )
    return correction


def _get_border_classes(problem: BinaryConvProblem, axis: int) -> BorderClasses:
    stride = problem.window.stride[axis]
    padding = problem.window.padding[axis]
    first_interior = ceil_div(padding, stride)
    last_interior = (problem.x.shape[1 + axis] + padding - problem.window.size[axis]) // stride
    repeat_count = max(0, last_interior - first_interior)
    return BorderClasses(
        interior_start=first_interior,
        repeat_count=repeat_count,
        class_count=make_fast_divmod(problem.out.shape[1 + axis] - repeat_count),
    )
