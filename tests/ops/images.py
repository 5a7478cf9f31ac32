"""Test images in many layouts, and NumPy helpers for the references of image operations."""

import numpy as np
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from tensorcore.dtypes import bfloat16

LAYOUTS = {
    "contiguous": np.ascontiguousarray,
    "channels last": lambda x: np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1),
    "fortran": np.asfortranarray,
    "reversed": lambda x: np.flip(np.ascontiguousarray(np.flip(x))),
    "strided": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "misaligned": lambda x: np.concatenate([np.zeros(1, x.dtype), x.ravel()])[1:].reshape(x.shape),
}
layouts = st.sampled_from(sorted(LAYOUTS)).map(LAYOUTS.get)

#: The largest relative error of rounding to each dtype.
UNIT_ROUNDOFF = {np.dtype("f2"): 2**-11, bfloat16: 2**-8, np.dtype("f4"): 2**-24, np.dtype("f8"): 2**-53}


def integer_pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def make_random_array(shape, dtype, seed=0):
    rng = np.random.default_rng([seed, *shape])
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return rng.standard_normal(shape).astype(dtype)


def extract_windows(x, size, stride=(1, 1), padding=(0, 0), dilation=(1, 1), fill=0):
    """Return the (N, C, P, Q, R, S) sliding windows of (N, C, H, W) images."""
    padded = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)], constant_values=fill)
    span = [(n - 1) * d + 1 for n, d in zip(size, dilation, strict=True)]
    return sliding_window_view(padded, span, (2, 3))[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def assert_close(result, expected, tolerance):
    """Check each element against its own absolute `tolerance`. NaN always fails."""
    assert result.shape == expected.shape
    mismatches = ~(abs(result.astype(np.float64) - expected) <= tolerance)
    assert not mismatches.any(), (
        f"{mismatches.sum()} of {mismatches.size} elements exceed the tolerance, first at {np.argwhere(mismatches)[0]}"
    )
