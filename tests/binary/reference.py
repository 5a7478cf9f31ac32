"""NumPy references for binary layers."""

import numpy as np
import pytest

import tensorcore as tc
from tests.ops.images import extract_windows

parametrize_algorithms = pytest.mark.parametrize(
    "kernel_arch, algorithm",
    [
        ("sm_90a", "wgmma"),
        ("sm_80", "mma"),
        ("sm_75", "popcount"),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [("sm_90a", "mma"), ("sm_90a", "popcount32"), ("sm_90a", "auto"), ("sm_80", "auto")]
        ),
    ],
    indirect=["kernel_arch"],
)


def to_signs(x):
    return np.where(x >= 0, 1.0, -1.0)


def reference_conv2d(x, weight, stride=(1, 1), padding=(0, 0)):
    input_windows = extract_windows(np.asarray(x, float), weight.shape[2:], stride, padding)
    return np.tensordot(input_windows, weight, [(1, 4, 5), (1, 2, 3)]).transpose(0, 3, 1, 2)


def max_pool(x):
    return extract_windows(x, (2, 2), (2, 2)).max((4, 5))


def broadcast_channels(values):
    return np.reshape(values, (-1, 1, 1))


def assert_bits(bits, expected):
    """Check the signs and their zero padding, which the next layer relies on."""
    assert isinstance(bits, tc.binary.Bits) and bits.shape == expected.shape
    actual = np.unpackbits(np.ascontiguousarray(bits.words).view(np.uint8), axis=-1, bitorder="little")
    assert np.array_equal(np.moveaxis(actual[..., : bits.length], -1, bits.axis), expected >= 0)
    assert actual.shape[-1] % 128 == 0 and not actual[..., bits.length :].any()
