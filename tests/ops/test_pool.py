import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorcore as tc
from tensorcore.dtypes import bfloat16
from tests.ops.images import (
    LAYOUTS,
    UNIT_ROUNDOFF,
    assert_close,
    extract_windows,
    integer_pairs,
    layouts,
    make_random_array,
)


def mark_exhaustive(*values):
    return [pytest.param(value, marks=pytest.mark.exhaustive) for value in values]


@st.composite
def draw_pool_case(draw, dtype, max_dilation=1):
    size = draw(integer_pairs(1, 4))
    stride = draw(integer_pairs(1, 3))
    dilation = draw(integer_pairs(1, max_dilation))
    padding = tuple(draw(st.integers(0, n // 2)) for n in size)
    image_size = [(n - 1) * d + draw(st.integers(1, 9)) for n, d in zip(size, dilation, strict=True)]
    x = make_random_array((draw(st.integers(1, 3)), draw(st.sampled_from([1, 3, 16])), *image_size), dtype)
    return draw(layouts)(x), size, stride, padding, dilation


@pytest.mark.parametrize("dtype", ["f2", *mark_exhaustive(bfloat16, "f4", "f8", "i1", "u1", "i4")])
@given(data=st.data())
def test_max_pool(default_device, dtype, data):
    x, *geometry = data.draw(draw_pool_case(dtype, max_dilation=2))
    result = tc.max_pool2d(x, *geometry)
    assert result.dtype == x.dtype
    assert np.array_equal(result, extract_windows(x.astype("f8"), *geometry, fill=-np.inf).max((4, 5)))


@pytest.mark.parametrize("dtype", ["f2", *mark_exhaustive(bfloat16, "f4", "f8")])
@given(data=st.data())
def test_average_pool(default_device, dtype, data):
    x, *geometry, _ = data.draw(draw_pool_case(dtype))
    patches = extract_windows(x.astype("f8"), *geometry)
    rounding_count = 1 if x.itemsize == 2 else 17
    tolerance = (rounding_count * UNIT_ROUNDOFF[x.dtype] + 2**-20 * (x.itemsize == 2)) * abs(patches).mean((4, 5))
    assert_close(tc.avg_pool2d(x, *geometry), patches.mean((4, 5)), tolerance + 2**-25 * (x.dtype == "f2"))


@pytest.mark.exhaustive
@settings(max_examples=100)
@given(draw_pool_case("f4", max_dilation=2), st.booleans(), st.booleans(), st.sampled_from([None, 3]))
def test_every_option_matches_pytorch(default_device, case, ceil_mode, count_include_pad, divisor):
    torch = pytest.importorskip("torch")
    x, *geometry, dilation = case
    x = np.round(x)  # Rounding creates ties.
    expected = torch.nn.functional.max_pool2d(
        torch.tensor(x.copy()), *geometry, dilation, ceil_mode, return_indices=True
    )
    values, indices = tc.max_pool2d(x, *geometry, dilation, ceil_mode, return_indices=True)
    assert np.array_equal(values, expected[0]) and np.array_equal(indices, expected[1])
    options = *geometry, ceil_mode, count_include_pad, divisor
    assert np.array_equal(tc.avg_pool2d(x, *options), torch.nn.functional.avg_pool2d(torch.tensor(x.copy()), *options))


def test_ceil_mode_keeps_a_partial_window(default_device):
    image = np.arange(9, dtype="f2").reshape(1, 3, 3)
    assert tc.max_pool2d(image, 2, ceil_mode=True).tolist() == [[[4, 5], [7, 8]]]
    assert tc.avg_pool2d(image, 2, ceil_mode=True).tolist() == [[[2, 3.5], [6.5, 8]]]


@pytest.mark.parametrize("layout", ["contiguous", "channels last"])
def test_nan_and_memory_format_are_preserved(kernel_arch, layout):
    x = LAYOUTS[layout](make_random_array((2, 8, 6, 6), "f2"))
    x[1, 3, 0, 0] = np.nan
    x[0, 2, 3, 3] = np.nan
    result = tc.max_pool2d(x, 2)
    expected = extract_windows(x, (2, 2), (2, 2)).max((4, 5))
    assert np.array_equal(result, expected, equal_nan=True)
    assert result.strides == LAYOUTS[layout](expected).strides


def test_empty_batch(default_device):
    assert tc.max_pool2d(np.zeros((0, 3, 4, 4), "f2"), 2).shape == (0, 3, 2, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((5,), "does not fit a 4×4 image"),
        ((2, 0), "stride"),
        ((2, 2, 2), "half"),
        ((2.5,), "kernel_size"),
        ((0,), "size"),
    ],
)
def test_invalid_window_raises(default_device, arguments, message):
    with pytest.raises(ValueError, match=message):
        tc.max_pool2d(np.zeros((1, 1, 4, 4), "f2"), *arguments)
