"""Folds a batch norm and the following sign activation into one threshold."""

from typing import NamedTuple

import numpy as np

from tensorcore.binary.bits import Array


class Threshold(NamedTuple):
    """A channel is +1 where `sign * sum >= value`."""

    value: np.ndarray
    sign: np.ndarray


def fold_batch_norm(mean: Array, variance: Array, gamma: Array = 1, beta: Array = 0, eps: float = 1e-5) -> Threshold:
    """Return the threshold that is equivalent to `gamma * (sum - mean) / sqrt(variance + eps) + beta >= 0`.

    A negative `gamma` reverses the comparison. Where `gamma` is zero, the channel is constant and `value` is infinite.
    """
    vectors = np.broadcast_arrays(*(to_numpy(vector).astype(np.float64) for vector in (mean, variance, gamma, beta)))
    mean, variance, gamma, beta = vectors
    if not (np.isfinite(vectors).all() and (variance + eps > 0).all()):
        raise ValueError("a batch norm needs finite mean, variance, gamma and beta, and a positive variance + eps")
    sign = np.where(gamma < 0, -1, 1).astype(np.int8)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        value = sign * (mean - beta * np.sqrt(variance + eps) / gamma)
    value = np.where(gamma == 0, np.where(beta >= 0, -np.inf, np.inf), value)
    return Threshold(value=round_up_to_float32(value), sign=sign)


def round_up_to_float32(threshold: np.ndarray) -> np.ndarray:
    """Round toward +∞, which preserves `sum >= threshold` for every fp32 sum."""
    with np.errstate(over="ignore"):
        nearest = threshold.astype(np.float32)
    return np.where(nearest < threshold, np.nextafter(nearest, np.float32(np.inf)), nearest)


def to_numpy(values: Array) -> np.ndarray:
    """Convert numbers, or a NumPy, CuPy or PyTorch array."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values  # NumPy has no bf16.
    return np.asarray(values.get() if hasattr(values, "__cuda_array_interface__") else values)
