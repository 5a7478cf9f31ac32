import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorcore.dtypes import bfloat16
from tensorcore.ops.elementwise.copy import ensure_aligned, plan_copy, stage_aligned_output
from tensorcore.runtime.operation import Operation
from tensorcore.runtime.plan import Plan
from tensorcore.target import GPUS, make_target
from tests.ops.images import make_random_array

exhaustive = pytest.mark.exhaustive


@Operation
def copy_into(plan, source, destination):
    plan_copy(plan, source, destination)
    return destination


def draw_strided_view(draw, shape, dtype):
    """Return a view with permuted axes, some of them reversed or strided, and its base array."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in shape]
    base = make_random_array([shape[axis] * abs(steps[axis]) for axis in order], dtype)
    return base.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)], base


@pytest.mark.parametrize(
    ("source_dtype", "destination_dtype"),
    [
        ("f2", "f2"),
        ("f4", "f2"),
        *(
            pytest.param(*pair, marks=exhaustive)
            for pair in [("i1", "i1"), ("f4", "f4"), ("f8", "f8"), ("u1", "f4"), (bfloat16, "f8"), ("f4", bfloat16)]
        ),
    ],
)
@settings(max_examples=60)
@given(data=st.data())
def test_copy_with_any_strides_and_padding(default_device, source_dtype, destination_dtype, data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8, 16, 37]), max_size=4).filter(lambda s: np.prod(s) < 5000))
    padded_shape = [n + data.draw(st.sampled_from([0, 0, -n % 8])) for n in shape]
    source, _ = draw_strided_view(data.draw, shape, source_dtype)
    destination, base = draw_strided_view(data.draw, padded_shape, destination_dtype)
    initial_destination = destination.copy()
    initial_base = base.copy()
    expected = np.zeros(padded_shape, destination_dtype)
    expected[tuple(map(slice, shape))] = source
    copy_into((source, destination))
    assert np.array_equal(destination, expected)
    destination[...] = initial_destination
    assert np.array_equal(base, initial_base), "elements outside the view were written"


def test_rank_above_the_kernel_limit(default_device):
    source = make_random_array((2,) * 8, "f2").T
    destination = np.ones((3,) + (2,) * 7, "f2")
    copy_into((source, destination))
    assert np.array_equal(destination[:2], source) and not destination[2].any()


def test_missing_axes_broadcast_and_short_axes_are_padded(default_device):
    destination = copy_into((np.array([[1], [2]], "f2"), np.ones((3, 2, 2), "f2")))
    assert destination.tolist() == [[[1, 0], [2, 0]]] * 3


def test_only_unaligned_tensors_are_copied():
    plan = Plan(make_target(GPUS["h100"]))
    matrix = plan.empty((5, 16), "f2")
    with stage_aligned_output(plan, matrix) as staged:
        assert staged is matrix and ensure_aligned(plan, matrix, 8) is matrix and not plan.launches
    with stage_aligned_output(plan, matrix.T) as staged:
        assert staged.is_aligned and staged.shape == (16, 5)
    padded = ensure_aligned(plan, matrix[:, 1:4], 4)
    assert padded.is_aligned and padded.shape == (5, 4) and len(plan.launches) == 2


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    cupy = pytest.importorskip("cupy")
    row = cupy.arange(2**16 + 1).astype(np.uint8)
    matrix = copy_into((row, cupy.zeros((2**15 + 1, row.size), np.uint8)))
    result = copy_into((matrix, cupy.zeros_like(matrix)))
    assert (result[-1] == row).all() and (result[:, -2] == 255).all()
