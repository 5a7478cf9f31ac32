"""Plans layer norm and softmax along the rows of a matrix."""

import numpy as np

from tensorcore.kernels.row_normalization import THREAD_COUNT, RowFunction, RowParams, make_row_kernel
from tensorcore.ops.vectorization import get_vector_length
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import Tensor, ceil_div

_MAX_LATENCY_BOUND_THREADS_PER_SM = 512


def plan_row_function(
    plan: Plan,
    function: RowFunction,
    x: Tensor,
    out: Tensor,
    *,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 0.0,
    zero_masked_rows: bool = False,
) -> None:
    """`x` and `out` are matrices with contiguous rows. `weight` and `bias` are contiguous, and have one dtype."""
    if not out.size:
        return
    row_count, length = x.shape
    affine = [vector for vector in (weight, bias) if vector]
    vector_length = min(get_vector_length(x, out), get_vector_length(x, out, *affine))
    vector_count = length // vector_length
    vectors_per_thread = 8 if vector_length == 1 else 4
    is_latency_bound = row_count * vector_count <= _MAX_LATENCY_BOUND_THREADS_PER_SM * plan.target.multiprocessor_count
    if is_latency_bound and vector_count <= THREAD_COUNT:
        vectors_per_thread = 1
    lane_count = min(ceil_div(vector_count, vectors_per_thread), THREAD_COUNT)
    params = RowParams(
        x=x.address,
        out=out.address,
        x_row_stride=np.int64(x.byte_strides[0]),
        out_row_stride=np.int64(out.byte_strides[0]),
        row_count=row_count,
        vector_count=vector_count,
        lane_bits=(lane_count - 1).bit_length(),
        weight=weight.address if weight else np.int64(0),
        bias=bias.address if bias else np.int64(0),
        inverse_length=1 / length,
        eps=float(eps),
        zero_masked_rows=zero_masked_rows,
    )
    use_pdl = plan.target.supports_pdl
    kernel = make_row_kernel(
        function=function,
        dtype=x.dtype,
        output_dtype=out.dtype,
        affine_dtype=affine[0].dtype if affine else x.dtype,
        vector_length=vector_length,
        vectors_per_thread=vectors_per_thread,
        supports_packed_cvt=plan.target.supports_mma_sync,
        use_pdl=use_pdl,
    )
    plan.launch(kernel, ceil_div(row_count, THREAD_COUNT >> params.lane_bits), THREAD_COUNT, params, use_pdl=use_pdl)
