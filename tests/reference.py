"""Reference implementations in float64 NumPy."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def make_small_integers(rng, shape, dtype):
    """Return values whose products and sums are exact in any accumulator, so that results compare equal."""
    return rng.integers(-3, 4, shape).astype(dtype)


def make_gemm_operand(rng, shape, dtype, is_transposed):
    """Return small integers of shape (batch, rows, K). K is contiguous unless `is_transposed`."""
    batch_count, row_count, k = shape
    if is_transposed:
        return make_small_integers(rng, (batch_count, k, row_count), dtype).mT
    return make_small_integers(rng, shape, dtype)


def extract_windows_nhwc(x, window, fill=0):
    """Return the (N, P, Q, C, R, S) sliding windows of (N, H, W, C) images."""
    padding_h, padding_w = window.padding
    stride_h, stride_w = window.stride
    dilation_h, dilation_w = window.dilation
    padded = np.pad(
        x.astype(float), [(0, 0), (padding_h, padding_h), (padding_w, padding_w), (0, 0)], constant_values=fill
    )
    windows = sliding_window_view(padded, window.span, axis=(1, 2))
    return windows[:, ::stride_h, ::stride_w, :, ::dilation_h, ::dilation_w]


def convolve_nhwc(x, weight, window):
    """Convolve (N, H, W, C) images with (K, R, S, C) filters."""
    return np.tensordot(extract_windows_nhwc(x, window), weight.astype(float), [(4, 5, 3), (1, 2, 3)])
