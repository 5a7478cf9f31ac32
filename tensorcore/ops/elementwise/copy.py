"""Plans copies, and converts tensors to layouts that a kernel can load or store."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from tensorcore.kernels.copy import MAX_OUTER_RANK, THREAD_COUNT, VECTOR_BYTES, CopyAxis, CopyParams, make_copy_kernel
from tensorcore.kernels.indexing import make_fast_divmod
from tensorcore.ops.constants import convert_constant, pad_array
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import ALIGNMENT, CACHE_LINE_BYTES, Tensor, ceil_div, round_up

_UNIT_AXIS = CopyAxis(destination_size=1, source_size=1, source_stride_bytes=0, destination_stride_bytes=0)
# In a transpose, a block loads at least this much along the source's innermost axis.
_MIN_TRANSPOSE_BYTES = 128
_MIN_TRANSPOSE_ROW_COUNT = 64
_MAX_BLOCK_Z = 64  # CUDA's limit


def plan_copy(plan: Plan, source: Tensor, destination: Tensor) -> None:
    """Copy with any strides, converting the dtype. Where `destination` is longer on an axis, pad with zeros.

    An axis of length 1 is padded too: to repeat it, pass `source.broadcast_to(...)`. Missing leading axes broadcast.
    """
    source = source.broadcast_to(destination.shape[: destination.ndim - source.ndim] + source.shape)
    if any(size > limit for size, limit in zip(source.shape, destination.shape, strict=True)):
        raise ValueError(f"cannot copy an array of shape {source.shape} into one of shape {destination.shape}")
    if source.dtype == destination.dtype:  # Only the item size matters, so dtypes share kernels.
        storage_dtype = np.dtype(f"u{source.dtype.itemsize}")
        source = replace(source, dtype=storage_dtype)
        destination = replace(destination, dtype=storage_dtype)
    if destination.size:
        _plan_copy_axes(plan, source, destination, _coalesce_axes(source, destination))


def ensure_aligned(plan: Plan, tensor: Tensor, multiple: int = 1) -> Tensor:
    """Return `tensor`, or a copy, with aligned contiguous rows whose length is zero-padded to a `multiple`."""
    if tensor.is_aligned and tensor.shape[-1] % multiple == 0:
        return tensor
    row_length = round_up(tensor.shape[-1], multiple)
    shape = _get_aligned_shape((*tensor.shape[:-1], row_length), tensor.dtype)
    return make_padded_copy(plan, tensor, shape, tensor.dtype)[..., :row_length]


def make_padded_copy(plan: Plan, tensor: Tensor, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
    """Return a contiguous copy, zero-padded to `shape`: made once on the host for a constant, or else by a launch."""
    if plan.is_constant(tensor):
        return convert_constant(plan, tensor, pad_array, shape, dtype)
    result = plan.empty(shape, dtype)
    plan_copy(plan, tensor, result)
    return result


def get_aligned_row_bytes(row_bytes: int) -> int:
    """Return the row stride of an aligned copy. Long rows start on cache lines, which TMA loads faster."""
    return round_up(row_bytes, CACHE_LINE_BYTES if row_bytes > 4 * CACHE_LINE_BYTES else ALIGNMENT)


@contextmanager
def stage_aligned_output(plan: Plan, out: Tensor) -> Iterator[Tensor]:
    """Yield `out` if it is aligned and aliases no input, or else aligned scratch that is copied to it on exit."""
    if out.is_aligned and not out.buffer.aliases_input:
        yield out
    else:
        scratch = plan.empty(_get_aligned_shape(out.shape, out.dtype), out.dtype)[..., : out.shape[-1]]
        yield scratch
        plan_copy(plan, scratch, out)


def ensure_contiguous(plan: Plan, tensor: Tensor, dtype: np.dtype) -> Tensor:
    """Return `tensor`, or a copy, that is C-contiguous and has `dtype`."""
    if tensor.dtype == dtype and tensor.is_contiguous:
        return tensor
    return make_padded_copy(plan, tensor, tensor.shape, dtype)


def reshape_or_copy(plan: Plan, tensor: Tensor, *shape: int) -> Tensor:
    """Reshape as NumPy does: return a view if the strides allow one, or else a copy."""
    return try_reshape(tensor, shape) or ensure_contiguous(plan, tensor, tensor.dtype).reshape(*shape)


def ensure_rows(plan: Plan, tensor: Tensor, row_length: int) -> Tensor:
    """Return `tensor`, or a copy, as a matrix whose rows are contiguous and have `row_length` elements."""
    rows = try_reshape(tensor, (-1, row_length))
    if rows and (rows.strides[1] == 1 or row_length == 1):
        return rows
    return ensure_contiguous(plan, tensor, tensor.dtype).reshape(-1, row_length)


@contextmanager
def stage_reshaped_output(plan: Plan, out: Tensor, *shape: int) -> Iterator[Tensor]:
    """Yield a view of `out` if one exists and aliases no input, or else scratch that is copied to `out` on exit."""
    if not out.buffer.aliases_input and (view := try_reshape(out, shape)):
        yield view
    else:
        scratch = plan.empty(out.shape, out.dtype)
        yield scratch.reshape(*shape)
        plan_copy(plan, scratch, out)


def try_reshape(tensor: Tensor, shape: Sequence[int]) -> Tensor | None:
    """Return a view of `tensor` with `shape`, or None if that needs a copy."""
    try:
        return tensor.reshape(*shape)
    except ValueError:
        return None


def _get_aligned_shape(shape: Sequence[int], dtype: np.dtype) -> tuple[int, ...]:
    return *shape[:-1], get_aligned_row_bytes(shape[-1] * dtype.itemsize) // dtype.itemsize


def _coalesce_axes(source: Tensor, destination: Tensor) -> list[CopyAxis]:
    """Return the fewest axes that describe the copy, by increasing destination stride."""
    axes = [
        CopyAxis(
            destination_size=destination.shape[index],
            source_size=source.shape[index],
            source_stride_bytes=source.byte_strides[index],
            destination_stride_bytes=destination.byte_strides[index],
        )
        for index in range(destination.ndim)
        if (destination.shape[index], source.shape[index]) != (1, 1)
    ]
    coalesced: list[CopyAxis] = []
    for axis in sorted(axes, key=lambda axis: abs(axis.destination_stride_bytes)):
        if coalesced and _can_coalesce(coalesced[-1], axis):
            inner = coalesced.pop()
            axis = inner._replace(
                destination_size=inner.destination_size * axis.destination_size,
                source_size=inner.source_size * axis.source_size,
            )
        coalesced.append(axis)
    return coalesced or [_UNIT_AXIS]


def _can_coalesce(inner: CopyAxis, outer: CopyAxis) -> bool:
    return (
        inner.source_size == inner.destination_size
        and outer.source_stride_bytes == inner.source_size * inner.source_stride_bytes
        and outer.destination_stride_bytes == inner.destination_size * inner.destination_stride_bytes
    )


def _plan_copy_axes(plan: Plan, source: Tensor, destination: Tensor, axes: list[CopyAxis]) -> None:
    """Add one launch, or one for each index of the axes that exceed the kernel's rank."""
    if len(axes) <= MAX_OUTER_RANK + 2:
        _plan_copy_launch(plan, source, destination, axes)
        return
    *inner_axes, outermost = axes
    zero_fill_axes = [inner_axes[0]._replace(source_size=0), *inner_axes[1:]]
    for index in range(outermost.destination_size):
        _plan_copy_axes(
            plan,
            replace(source, offset=source.offset + index * outermost.source_stride_bytes),
            replace(destination, offset=destination.offset + index * outermost.destination_stride_bytes),
            inner_axes if index < outermost.source_size else zero_fill_axes,
        )


def _plan_copy_launch(plan: Plan, source: Tensor, destination: Tensor, axes: list[CopyAxis]) -> None:
    column_axis, *other_axes = axes
    transposed_axes = [
        axis for axis in other_axes if 0 < abs(axis.source_stride_bytes) < abs(column_axis.source_stride_bytes)
    ]
    if transposed_axes:
        row_axis = min(transposed_axes, key=lambda axis: abs(axis.source_stride_bytes))
        min_row_count = max(_MIN_TRANSPOSE_BYTES // source.dtype.itemsize, _MIN_TRANSPOSE_ROW_COUNT)
        max_block_x = THREAD_COUNT // min(row_axis.destination_size, min_row_count)
    else:
        row_axis = other_axes[0] if other_axes else _UNIT_AXIS
        max_block_x = THREAD_COUNT
    outer_axes = [axis for axis in other_axes if axis is not row_axis]
    padded_outer_axes = outer_axes + [_UNIT_AXIS] * (MAX_OUTER_RANK - len(outer_axes))
    plane_count = math.prod(axis.destination_size for axis in outer_axes)

    vector_count = ceil_div(column_axis.destination_size * destination.dtype.itemsize, VECTOR_BYTES)
    block_x = _get_balanced_tile_size(vector_count, max_block_x)
    block_y = _get_balanced_tile_size(row_axis.destination_size, THREAD_COUNT // block_x)
    block_z = min(plane_count, THREAD_COUNT // (block_x * block_y), _MAX_BLOCK_Z)
    column_tile_count = ceil_div(vector_count, block_x)
    row_tile_count = ceil_div(row_axis.destination_size, block_y)

    use_vector_stores = _can_vectorize(destination, [axis.destination_stride_bytes for axis in axes])
    use_vector_loads = use_vector_stores and _can_vectorize(source, [axis.source_stride_bytes for axis in axes])
    element_stride = 1 if use_vector_stores else block_x
    params = CopyParams(
        column_axis=_convert_to_int64(column_axis),
        row_axis=_convert_to_int64(row_axis),
        outer_axes=tuple(map(_convert_to_int64, padded_outer_axes)),
        outer_sizes=tuple(make_fast_divmod(axis.destination_size) for axis in padded_outer_axes),
        outer_rank=len(outer_axes),
        plane_count=plane_count,
        column_tile_count=make_fast_divmod(column_tile_count),
        row_tile_count=make_fast_divmod(row_tile_count),
        use_vector_loads=use_vector_loads,
        use_vector_stores=use_vector_stores,
        source_element_stride_bytes=np.int64(element_stride * column_axis.source_stride_bytes),
        destination_element_stride_bytes=np.int64(element_stride * column_axis.destination_stride_bytes),
    )
    use_pdl = plan.target.supports_pdl
    kernel = make_copy_kernel(source.dtype, destination.dtype, use_pdl)
    block_count = column_tile_count * row_tile_count * ceil_div(plane_count, block_z)
    block = (block_x, block_y, block_z)
    plan.launch(kernel, block_count, block, source.address, destination.address, params, use_pdl=use_pdl)


def _convert_to_int64(axis: CopyAxis) -> CopyAxis:
    return CopyAxis._make(map(np.int64, axis))


def _get_balanced_tile_size(extent: int, max_tile_size: int) -> int:
    """Return the size of the fewest equal tiles that cover `extent`. With many tiles, a partial one is negligible."""
    tile_count = ceil_div(extent, max_tile_size)
    return max_tile_size if tile_count > 8 else ceil_div(extent, tile_count)


def _can_vectorize(tensor: Tensor, byte_strides: list[int]) -> bool:
    """Whether the first of `byte_strides` is contiguous, and every row starts at an aligned address."""
    offsets = (tensor.buffer.misalignment + tensor.offset, *byte_strides[1:])
    return byte_strides[0] == tensor.dtype.itemsize and all(offset % ALIGNMENT == 0 for offset in offsets)
