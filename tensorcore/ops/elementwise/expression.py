"""Plans a fused elementwise expression of broadcast tensors and numbers."""

from collections.abc import Sequence

import numpy as np

from tensorcore.kernels.elementwise import (
    THREAD_COUNT,
    ElementwiseParams,
    Expression,
    InputSpec,
    StridedOperand,
    make_elementwise_kernel,
)
from tensorcore.kernels.indexing import make_fast_divmod
from tensorcore.ops.vectorization import coalesce_axes, get_axis_order, get_vector_length
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import Tensor, ceil_div

_MIN_RANK = 3  # Fewer axes are padded to this many, so that they share a kernel.
_MAX_GRID_THREAD_COUNT = 2**31 - THREAD_COUNT


def plan_expression(plan: Plan, expression: Expression, inputs: Sequence[Tensor | float], out: Tensor) -> None:
    """Evaluate `expression` in fp32 and round once. Tensors are fp16, bf16 or fp32, and broadcast to `out`."""
    if not out.size:
        return
    order = get_axis_order(out)
    operands = [out, *(item for item in inputs if isinstance(item, Tensor))]
    operands = coalesce_axes([tensor.broadcast_to(out.shape).transpose(*order) for tensor in operands], _MIN_RANK)
    vector_length = get_vector_length(*(tensor for tensor in operands if tensor.strides[-1] or tensor is operands[0]))
    remaining_tensors = iter(operands[1:])
    specs = tuple(
        InputSpec(dtype=item.dtype, is_uniform=next(remaining_tensors).strides[-1] == 0)
        if isinstance(item, Tensor)
        else InputSpec(dtype=None, is_uniform=True)
        for item in inputs
    )
    kernel = make_elementwise_kernel(
        expression=expression,
        inputs=specs,
        output_dtype=out.dtype,
        rank=operands[0].ndim,
        vector_length=vector_length,
        supports_packed_cvt=plan.target.supports_mma_sync,
        use_pdl=plan.target.supports_pdl,
    )
    out_operand, *input_operands = (
        StridedOperand(address=tensor.address, strides=_get_vector_strides(tensor, vector_length))
        for tensor in operands
    )
    *outer_sizes, inner_size = operands[0].shape
    thread_count = out.size // vector_length
    if thread_count > _MAX_GRID_THREAD_COUNT:
        raise ValueError(f"an elementwise result of shape {out.shape} exceeds the limit of 2^31 vectors")
    params = ElementwiseParams(
        thread_count=thread_count,
        sizes=tuple(map(make_fast_divmod, (inner_size // vector_length, *outer_sizes[::-1]))),
        out=out_operand,
        tensors=tuple(input_operands),
        scalars=tuple(float(item) for item in inputs if not isinstance(item, Tensor)),
    )
    plan.launch(kernel, ceil_div(thread_count, THREAD_COUNT), THREAD_COUNT, params, use_pdl=plan.target.supports_pdl)


def _get_vector_strides(tensor: Tensor, vector_length: int) -> tuple[np.int64, ...]:
    *outer_strides, inner_stride = tensor.byte_strides
    return tuple(map(np.int64, (inner_stride * vector_length, *outer_strides[::-1])))
