import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorcore as tc
from tensorcore.dtypes import bfloat16
from tests.ops.images import UNIT_ROUNDOFF, assert_close, layouts, make_random_array

SHAPES = [(3, 8, 5, 5), (2, 3, 4, 8), (70, 5), (1, 3, 601), (2, 528, 1, 2), (2, 4, 2, 3, 2), (0, 3, 2, 2)]


@pytest.mark.parametrize(
    "dtype", ["f2", *(pytest.param(dtype, marks=pytest.mark.exhaustive) for dtype in (bfloat16, "f4", "f8"))]
)
@given(shape=st.sampled_from(SHAPES), layout=layouts, affine=st.booleans(), same_dtype=st.booleans())
def test_batch_norm_matches_numpy(default_device, dtype, shape, layout, affine, same_dtype):
    x = layout(make_random_array(shape, dtype))
    mean, variance, weight, bias = parameters = make_random_array((4, shape[1]), dtype if same_dtype else "f4")
    variance[:] = abs(variance)
    result = tc.batch_norm(x, mean, variance, *((weight, bias) if affine else ()), eps=1e-3)

    mean, variance, weight, bias = parameters.astype("f8").astype(np.longdouble).reshape(4, -1, *[1] * (x.ndim - 2))
    scaled = (x.astype("f8") - mean) / np.sqrt(variance + 1e-3) * (weight if affine else 1)
    expected = scaled + bias * affine
    accumulator_roundoff = UNIT_ROUNDOFF[np.dtype("f8" if dtype == "f8" else "f4")]
    tolerance = (
        UNIT_ROUNDOFF[x.dtype] * abs(expected) + 8 * accumulator_roundoff * abs(scaled) + 2**-25 * (dtype == "f2")
    )
    assert result.dtype == x.dtype
    assert_close(result, expected, tolerance)


def test_invalid_arguments_raise(default_device):
    x = np.zeros((2, 3, 4, 4), "f2")
    ones = np.ones(3, "f2")
    with pytest.raises(ValueError, match="inference only"):
        tc.batch_norm(x, ones, ones, training=True)
    with pytest.raises(ValueError, match=r"running_var has shape \(2,\), and there are 3 channels"):
        tc.batch_norm(x, ones, ones[:2])
