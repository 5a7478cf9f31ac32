import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorcore as tc
from tensorcore.dtypes import bfloat16
from tests.binary.reference import assert_bits, to_signs
from tests.ops.images import layouts, make_random_array

EXHAUSTIVE_DTYPES = [
    pytest.param(dtype, marks=pytest.mark.exhaustive) for dtype in ("f2", bfloat16, "f8", "i1", "i4", "i8")
]


@pytest.mark.parametrize("dtype", ["f4", *EXHAUSTIVE_DTYPES])
@given(other_sizes=st.lists(st.integers(1, 5), min_size=1, max_size=3), data=st.data())
def test_pack_round_trips_any_axis_and_layout(default_device, dtype, other_sizes, data):
    axis = data.draw(st.integers(0, len(other_sizes)))
    length = data.draw(st.sampled_from([1, 16, 33, 65, 128, 257, 400]))
    x = data.draw(layouts)(make_random_array((*other_sizes[:axis], length, *other_sizes[axis:]), dtype))
    bits = tc.binary.pack(x, axis)
    assert_bits(bits, x)
    assert np.array_equal(tc.binary.unpack(bits, dtype), to_signs(x))


@pytest.mark.parametrize("dtype", ["f4", *EXHAUSTIVE_DTYPES[:3]])
@pytest.mark.parametrize("axis", [0, -1])
def test_both_zeros_are_plus_one_and_nan_is_minus_one(kernel_arch, dtype, axis):
    min_subnormal = np.array(1, f"u{np.dtype(dtype).itemsize}").view(dtype)
    values = np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, min_subnormal, -min_subnormal], dtype)
    actual = tc.binary.unpack(tc.binary.pack(np.tile(values, (40, 5)), axis))
    assert np.array_equal(actual, np.tile([1, 1, -1, -1, 1, -1, 1, -1], (40, 5)))


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0,)])
def test_empty_arrays(default_device, shape):
    assert tc.binary.unpack(tc.binary.pack(np.zeros(shape, "f4"))).shape == shape


def test_a_transpose_shares_its_words(default_device):
    x = make_random_array((3, 70), "f4")
    assert_bits(tc.binary.pack(x).T, x.T)


def test_invalid_arguments_raise(default_device):
    for dtype in "u1", bool, "c8":
        with pytest.raises(TypeError, match="floats or signed integers"):
            tc.binary.pack(np.ones(3, dtype))
    with pytest.raises(ValueError, match="axis 2"):
        tc.binary.pack(np.ones((3, 3)), axis=2)
    with pytest.raises(TypeError, match="not ndarray"):
        tc.binary.unpack(np.ones(4, "i4"))
    with pytest.raises(ValueError, match="129 bits take 8 int32, not 4"):
        tc.binary.unpack(tc.binary.Bits(np.ones(4, "i4"), 0, 129))
