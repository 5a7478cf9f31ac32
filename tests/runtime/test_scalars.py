"""Run-time scalars: a new value reaches the kernel, and makes no new plan."""

import numpy as np
import pytest
from numba import cuda

import tensorcore as tc
from tensorcore.runtime import launch
from tensorcore.runtime.operation import Operation
from tensorcore.runtime.tensor import ScalarArgument

pytestmark = pytest.mark.usefixtures("default_device")


@cuda.jit
def store_nested(out, index, values):
    out[index] = values[1][0]
    out[index + 1] = values[0]


def make_store_operation(launch_count, planned_dtypes):
    def plan_store(plan, first, second, out):
        planned_dtypes.append((first.dtype, second.dtype, out.buffer.aliases_input))
        for index in range(launch_count):
            plan.launch(store_nested, 1, 1, out, 2 * index, (second, (first,)))
        return out

    return Operation(plan_store, out=True)


@pytest.mark.parametrize("launch_count", [1, 3], ids=["direct", "graph"])
@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.float32, np.int64, np.float64])
def test_values_are_read_at_each_call(dtype, launch_count):
    planned_dtypes = []
    operation = make_store_operation(launch_count, planned_dtypes)
    out = np.zeros(2 * launch_count, dtype)
    for first, second in np.array([(1, -3), (0, -3), (-7, 0)]).astype(dtype):
        operation([ScalarArgument(first), ScalarArgument(second), out])
        assert out.tolist() == [first, second] * launch_count
    assert planned_dtypes == [(dtype, dtype, False)]


@pytest.mark.gpu
@pytest.mark.parametrize("launch_count", [1, 3])
def test_a_capture_records_the_values_of_its_call(launch_count):
    cupy = pytest.importorskip("cupy")
    operation = make_store_operation(launch_count, [])
    with cupy.cuda.Stream(non_blocking=True) as stream:
        out = cupy.zeros(2 * launch_count, np.float32)
        stream.begin_capture()
        operation([ScalarArgument(np.float32(1)), ScalarArgument(np.float32(2)), out])
        graph = stream.end_capture()
        operation([ScalarArgument(np.float32(3)), ScalarArgument(np.float32(4)), out])
        assert out.get().tolist() == [3, 4] * launch_count
        graph.launch(stream)
        assert out.get().tolist() == [1, 2] * launch_count


@pytest.mark.parametrize("value", [1.0, np.complex64(1), np.longdouble(1), np.str_("a"), np.zeros(())])
def test_only_real_numpy_scalars_are_accepted(value):
    with pytest.raises(TypeError, match="NumPy bool, integer or float"):
        ScalarArgument(value)


def test_an_unwrapped_scalar_is_not_an_operand():
    with pytest.raises((TypeError, ValueError)):
        tc.matmul(np.float32(1), np.ones((2, 2), np.float32))


@pytest.mark.parametrize("signature", [None, "void(complex64[:], int16, float32, complex64)"])
def test_launch_makes_one_plan_for_all_values(signature):
    def store(out, integer, real, number):
        out[0] = integer
        out[1] = real
        out[2] = number

    kernel = cuda.jit(signature)(store) if signature else cuda.jit(store)
    out = np.zeros(3, np.complex64)
    for values in (-2, 0.5, 3.0), (0, -1.25, 0.0), (300, 0.0, -8.0):
        tc.launch(kernel, 1, 1, out, *values)
        assert out.tolist() == list(values)
    assert sum(kernel in key[3][0] for key in launch._launch_operation._programs) == 1
