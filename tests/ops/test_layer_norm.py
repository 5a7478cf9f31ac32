import numpy as np
import pytest

import tensorcore as tc
from tensorcore.dtypes import bfloat16
from tests.ops.images import LAYOUTS, UNIT_ROUNDOFF, assert_close, make_random_array


def check_layer_norm(x, normalized_shape, weight=None, bias=None):
    axes = tuple(range(-len(normalized_shape), 0))
    values = x.astype(float)
    normalized = (values - values.mean(axes, keepdims=True)) / np.sqrt(values.var(axes, keepdims=True) + 1e-5)
    expected = normalized * (1 if weight is None else weight.astype(float)) + (
        0 if bias is None else bias.astype(float)
    )
    result = tc.layer_norm(x, normalized_shape, weight, bias)
    assert result.dtype == x.dtype
    assert_close(result, expected, abs(expected) * UNIT_ROUNDOFF[x.dtype] + 1e-5)


@pytest.mark.parametrize("length", [8, 96, 768, 2056, 8200])
def test_rows_of_one_lane_to_several_chunks(default_device, length):
    weight, bias = make_random_array((2, length), np.float16)
    check_layer_norm(make_random_array((3, 5, length), np.float16) + np.float16(4), (length,), weight, bias)


@pytest.mark.parametrize("length", [8, 96, 776])
def test_enough_rows_for_several_vectors_in_a_thread(default_device, length):
    weight, bias = make_random_array((2, length), np.float16)
    check_layer_norm(make_random_array((600_000 // length, length), np.float16), (length,), weight, bias)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("dtype", "shape", "layout"),
    [(np.float32, (5, 12), "contiguous"), (bfloat16, (7,), "channels last"), (np.float16, (1,), "misaligned")],
)
def test_dtypes_layouts_and_several_axes(kernel_arch, dtype, shape, layout):
    x = LAYOUTS[layout](make_random_array((2, 9, *shape), dtype))
    check_layer_norm(x, shape)
    check_layer_norm(x, shape, make_random_array(shape, np.float32), make_random_array(shape, np.float16))


def test_an_empty_batch(default_device):
    assert tc.layer_norm(np.zeros((0, 8), np.float16), 8).shape == (0, 8)


@pytest.mark.parametrize(
    ("dtype", "arguments", "error", "message"),
    [
        (np.float16, (4,), ValueError, "does not end with"),
        (np.float16, (8.0,), ValueError, "integers"),
        (np.float16, (8, np.ones(4, np.float16)), ValueError, "weight has shape"),
        (np.int32, (8,), TypeError, "not int32"),
    ],
)
def test_invalid_arguments_are_rejected(default_device, dtype, arguments, error, message):
    with pytest.raises(error, match=message):
        tc.layer_norm(np.zeros((2, 8), dtype), *arguments)
