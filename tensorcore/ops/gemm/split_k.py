"""Plans the kernel that adds partial sums and applies the epilogue."""

import itertools

import numpy as np

from tensorcore.kernels.indexing import make_fast_divmod
from tensorcore.kernels.matrices import make_strided_matrices
from tensorcore.kernels.split_k import THREAD_COUNT, ReduceParams, make_reduce_kernel
from tensorcore.ops.epilogue import Epilogue
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import Tensor, ceil_div

_MAX_ELEMENT_COUNT = 2**31 - THREAD_COUNT  # of one launch


def list_chunks(out: Tensor, max_batch_count: int, max_row_count: int) -> list[tuple[slice, slice]]:
    """Return slices of the batches and the rows that cover a (batch, M, N) output."""
    batches = [slice(start, start + max_batch_count) for start in range(0, out.shape[0], max_batch_count)]
    rows = [slice(start, start + max_row_count) for start in range(0, out.shape[1], max_row_count)]
    return list(itertools.product(batches, rows))


def plan_reduce(plan: Plan, partial_sums: Tensor, out: Tensor, epilogue: Epilogue) -> None:
    """Add (partitions, batch, M, N) accumulators into `out`, which may have any dtype and strides."""
    _, m, n = out.shape
    use_pdl = plan.target.supports_pdl
    max_batch_count = max(_MAX_ELEMENT_COUNT // (m * n), 1)
    for batches, rows in list_chunks(out, max_batch_count, max(_MAX_ELEMENT_COUNT // n, 1)):
        chunk = out[batches, rows]
        lowered = epilogue.slice_rows(batches, rows).lower(partial_sums.dtype, chunk)
        first_partition = make_strided_matrices(partial_sums[0, batches, rows])
        params = ReduceParams(
            # The address is that of all partitions, which start at the same element.
            partial_sums=first_partition._replace(address=partial_sums[:, batches, rows].address),
            partition_stride_bytes=np.int64(partial_sums.byte_strides[0]),
            split_k=partial_sums.shape[0],
            element_count=chunk.size,
            m=make_fast_divmod(chunk.shape[1]),
            n=make_fast_divmod(n),
        )
        block_count = ceil_div(chunk.size, THREAD_COUNT)
        kernel = make_reduce_kernel(lowered.spec, use_pdl)
        plan.launch(kernel, block_count, THREAD_COUNT, params, lowered.params, use_pdl=use_pdl)
