"""Plans padding, gathering, interpolation and adaptive pooling, all from tables of taps along each axis."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from tensorcore.kernels.indexing import make_fast_divmod
from tensorcore.kernels.resample import THREAD_COUNT, ResampleParams, TapTable, make_resample_kernel
from tensorcore.ops.constants import convert_constant
from tensorcore.ops.images import get_image_strides, is_channels_last
from tensorcore.ops.vectorization import get_vector_length
from tensorcore.runtime.plan import Constant, Plan
from tensorcore.runtime.tensor import Tensor, ceil_div

INTERPOLATION_MODES = ("nearest", "nearest-exact", "bilinear", "bicubic")
_CUBIC_COEFFICIENT = -0.75
_MAX_GRID_THREAD_COUNT = 2**31 - THREAD_COUNT


class Taps(NamedTuple):
    """(outputs, taps) arrays: the input index and the weight of each tap. An index of -1 is no tap."""

    indices: np.ndarray
    weights: np.ndarray


def make_gather_taps(indices: np.ndarray) -> Taps:
    return Taps(indices=indices[:, None], weights=np.ones((len(indices), 1)))


def make_adaptive_taps(input_length: int, output_length: int) -> Taps:
    """Return the windows of an adaptive pool, weighted for their mean."""
    outputs = np.arange(output_length)[:, None]
    starts = outputs * input_length // output_length
    stops = -(-(outputs + 1) * input_length // output_length)
    indices = starts + np.arange((stops - starts).max())
    return Taps(indices=np.where(indices < stops, indices, -1), weights=np.ones(indices.shape) / (stops - starts))


def make_interpolation_taps(
    mode: str, input_length: int, output_length: int, align_corners: bool, scale_factor: float | None
) -> Taps:
    """Return the taps of PyTorch's `interpolate`, whose coordinates are computed in fp32."""
    outputs = np.arange(output_length, dtype=np.float32)
    if align_corners:
        positions = outputs * (np.float32(input_length - 1) / np.float32(max(output_length - 1, 1)))
    else:
        step = np.float32(1 / scale_factor) if scale_factor else np.float32(input_length) / np.float32(output_length)
        if mode in ("nearest", "nearest-exact"):
            positions = (outputs + 0.5 * (mode == "nearest-exact")) * step
            return make_gather_taps(np.minimum(positions.astype(int), input_length - 1))
        positions = (outputs + 0.5) * step - 0.5
    if mode == "bilinear":
        positions = np.maximum(positions, 0)
    indices = np.floor(positions)[:, None] + ((0, 1) if mode == "bilinear" else (-1, 0, 1, 2))
    distances = np.abs(positions[:, None] - indices)
    if mode == "bilinear":
        weights = 1 - distances
    else:
        inner_weights = ((_CUBIC_COEFFICIENT + 2) * distances - (_CUBIC_COEFFICIENT + 3)) * distances**2 + 1
        outer_weights = (((distances - 5) * distances + 8) * distances - 4) * _CUBIC_COEFFICIENT
        weights = np.where(distances <= 1, inner_weights, outer_weights)
    return Taps(indices=indices.clip(0, input_length - 1).astype(int), weights=weights)


def plan_resample(
    plan: Plan, x: Tensor, out: Tensor, rows: Taps, columns: Taps, *, is_maximum: bool = False, fill_value: float = 0.0
) -> None:
    """`x` is (N, H, W, C) and `out` (N, P, Q, C), in one of fp16, bf16 and fp32, with any strides."""
    if not out.size:
        return
    vector_length = get_vector_length(x, out)
    vector_count = out.shape[3] // vector_length
    thread_count = out.size // vector_length
    if thread_count > _MAX_GRID_THREAD_COUNT:
        raise ValueError(f"a resampled result of shape {out.shape} exceeds the limit of 2^31 vectors")
    x_strides = get_image_strides(x)
    out_strides = get_image_strides(out)
    params = ResampleParams(
        x=x.address,
        out=out.address,
        x_strides=x_strides._replace(channel=x_strides.channel * vector_length),
        out_strides=out_strides._replace(channel=out_strides.channel * vector_length),
        thread_count=thread_count,
        inner_vector_count=make_fast_divmod(vector_count if is_channels_last(out) else 1),
        outer_vector_count=make_fast_divmod(1 if is_channels_last(out) else vector_count),
        rows=_make_tap_table(plan, rows),
        columns=_make_tap_table(plan, columns),
        fill_value=float(fill_value),
    )
    use_pdl = plan.target.supports_pdl
    kernel = make_resample_kernel(dtype=x.dtype, is_maximum=is_maximum, vector_length=vector_length, use_pdl=use_pdl)
    plan.launch(kernel, ceil_div(thread_count, THREAD_COUNT), THREAD_COUNT, params, use_pdl=use_pdl)


def take_elements(plan: Plan, vector: Tensor, get_indices: Callable[..., np.ndarray], *arguments: Hashable) -> Tensor:
    """Return `vector[get_indices(*arguments)]`, with zeros for the index -1. A constant is gathered on the host."""
    if plan.is_constant(vector):
        return convert_constant(plan, vector, _take_on_host, get_indices, arguments)
    indices = get_indices(*arguments)
    out = plan.empty(indices.shape, vector.dtype)
    rows = make_gather_taps(np.arange(1))
    plan_resample(plan, vector[None, None, :, None], out.reshape(1, 1, -1, 1), rows, make_gather_taps(indices.ravel()))
    return out


def _take_on_host(vector: np.ndarray, get_indices: Callable[..., np.ndarray], arguments: tuple) -> np.ndarray:
    return np.append(vector, np.zeros(1, vector.dtype))[get_indices(*arguments)]


def _make_tap_table(plan: Plan, taps: Taps) -> TapTable:
    is_tap = taps.indices >= 0
    starts = np.concatenate([[0], is_tap.sum(axis=1).cumsum()]).astype(np.int32)
    arrays = starts, taps.indices[is_tap].astype(np.int32), taps.weights[is_tap].astype(np.float32)
    starts_address, indices_address, weights_address = (plan.constant(Constant(array)).address for array in arrays)
    return TapTable(
        starts=starts_address,
        indices=indices_address,
        weights=weights_address,
        output_length=make_fast_divmod(len(taps.indices)),
    )
