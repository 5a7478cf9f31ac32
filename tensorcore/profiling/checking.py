"""Compare a result with its expected value element by element, on the GPU if both are device arrays."""

import math

import numpy as np

from tensorcore.profiling.types import Array

# 16-bit floats get 4 ULP. Wider floats get enough for a long sum that is accumulated in a different order.
DEFAULT_RTOLS = {"float16": 2**-8, "bfloat16": 2**-5, "float32": 1e-4, "float64": 1e-10}
CHUNK_ELEMENT_COUNT = 1 << 24  # bounds the float64 temporaries


def check(result: Array, expected: Array, *, rtol: float | None = None, atol: float | None = None) -> None:
    """Raise AssertionError unless every element has |result − expected| ≤ atol + rtol × |expected|. NaN always fails.

    The default `rtol` depends on the dtype of `result`, and is 0 for integers. `atol` defaults to `rtol` times the
    root mean square of `expected`, because a sum that cancels retains the rounding error of its terms.
    """
    if not hasattr(result, "dtype"):
        raise TypeError(f"result must be an array, not {type(result).__name__}: the call must return its result")
    if rtol is None:
        rtol = DEFAULT_RTOLS.get(str(result.dtype).removeprefix("torch."), 0.0)
    result = _to_numpy_or_cupy(result)
    expected = _to_numpy_or_cupy(expected)
    if isinstance(result, np.ndarray) and not isinstance(expected, np.ndarray):
        expected = expected.get()
    elif isinstance(expected, np.ndarray) and not isinstance(result, np.ndarray):
        result = result.get()
    shape = result.shape
    if shape != expected.shape:
        raise AssertionError(f"the result has shape {shape}, expected {expected.shape}")

    # NumPy functions dispatch to CuPy when their arguments are CuPy arrays.
    result = result.ravel()
    expected = expected.ravel()
    chunks = [slice(start, start + CHUNK_ELEMENT_COUNT) for start in range(0, result.size, CHUNK_ELEMENT_COUNT)]
    if atol is None:
        square_sum = sum(float(np.square(_zero_nonfinite(expected[chunk])).sum()) for chunk in chunks) if rtol else 0.0
        atol = rtol * math.sqrt(square_sum / max(result.size, 1))
    mismatch_count = 0
    first_index = 0
    for chunk in chunks:
        is_mismatch = ~_is_close(result[chunk], expected[chunk], rtol, atol)
        if is_mismatch.any():
            if not mismatch_count:
                first_index = chunk.start + int(is_mismatch.argmax())
            mismatch_count += int(is_mismatch.sum())
    if mismatch_count:
        coordinates = tuple(map(int, np.unravel_index(first_index, shape)))
        raise AssertionError(
            f"{mismatch_count:,} of {result.size:,} elements are wrong (rtol {rtol:.3g}, atol {atol:.3g}): "
            f"the first, at index {coordinates}, is {result[first_index]}, expected {expected[first_index]}"
        )


def _is_close(actual: Array, expected: Array, rtol: float, atol: float) -> Array:
    is_close = actual == expected
    if rtol or atol:
        with np.errstate(invalid="ignore"):
            error = abs(actual.astype(float) - expected.astype(float))
            is_close |= error <= atol + rtol * abs(_zero_nonfinite(expected))
    return is_close


def _zero_nonfinite(values: Array) -> Array:
    values = values.astype(float)
    return np.where(np.isfinite(values), values, 0.0)


def _to_numpy_or_cupy(array: Array) -> Array:
    """Return a CuPy view of a device array, or a NumPy view of a host array."""
    if hasattr(array, "detach"):  # PyTorch
        array = array.detach().float() if "bfloat" in str(array.dtype) else array.detach()
    if not hasattr(array, "__cuda_array_interface__"):
        return np.asarray(array)
    import cupy

    return cupy.asarray(array)
