"""Selects the width of a kernel's vector accesses, and the order of a tensor's axes in memory."""

import math
from collections.abc import Sequence

from numpy.typing import DTypeLike

from tensorcore.ops.elementwise.copy import try_reshape
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import ALIGNMENT, Tensor

#: A permutation of a tensor's axes, from the outermost in memory to the innermost.
type AxisOrder = tuple[int, ...]


def get_vector_length(*tensors: Tensor) -> int:
    """Return the longest vector along the last axis, up to 16 bytes of the narrowest dtype, that all can access."""
    length = ALIGNMENT // min(tensor.dtype.itemsize for tensor in tensors)
    for tensor in tensors:
        if tensor.strides[-1] != 1:
            return 1
        first_element = (tensor.buffer.misalignment + tensor.offset) // tensor.dtype.itemsize
        outer_strides = (stride for size, stride in zip(tensor.shape[:-1], tensor.strides, strict=False) if size > 1)
        length = math.gcd(length, tensor.shape[-1], first_element, *outer_strides)
    return length


def get_axis_order(tensor: Tensor) -> AxisOrder:
    """Return the axes by decreasing stride. Those of size 1 and broadcast ones come first."""
    strides = [abs(stride) if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.strides, strict=True)]
    return tuple(sorted(range(tensor.ndim), key=lambda axis: -(strides[axis] or math.inf)))


def coalesce_axes(tensors: Sequence[Tensor], min_rank: int = 0) -> list[Tensor]:
    """Merge the adjacent axes that all `tensors`, which have one shape, can merge. Pad to `min_rank` in front."""
    shape = [size for size in tensors[0].shape if size > 1]
    for axis in reversed(range(1, len(shape))):
        merged = [*shape[: axis - 1], math.prod(shape[axis - 1 : axis + 1]), *shape[axis + 1 :]]
        if all(try_reshape(tensor, merged) for tensor in tensors):
            shape = merged
    return [tensor.reshape(*[1] * (min_rank - len(shape)), *shape) for tensor in tensors]


def invert_order(order: Sequence[int]) -> AxisOrder:
    return tuple(map(order.index, range(len(order))))


def allocate_in_order(plan: Plan, shape: Sequence[int], dtype: DTypeLike, order: Sequence[int]) -> Tensor:
    """Return a new dense tensor of `shape` whose axes lie in memory in `order`."""
    return plan.empty([shape[axis] for axis in order], dtype).transpose(*invert_order(order))
