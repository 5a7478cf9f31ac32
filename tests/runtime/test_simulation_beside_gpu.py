"""Numba on a real GPU before, during and after `tc.simulate()`."""

import contextvars
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_array_equal

import tensorcore as tc

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*(Grid size|Host array)")]


def make_doubling_kernel(signature=None):
    def double(values):
        values[cuda.grid(1)] *= 2

    return cuda.jit(signature)(double)


def assert_doubles(kernel, is_simulated):
    stream = cuda.stream()
    values = cuda.to_device(np.arange(32.0), stream)
    kernel[1, 32](values)
    kernel.forall(32, 32, stream)(values)
    host = values.copy_to_host()
    stream.synchronize()
    kernel[1, 32](host)
    assert_array_equal(host, 8 * np.arange(32))
    assert isinstance(values, np.ndarray) == is_simulated


@pytest.mark.parametrize("signature", [None, "void(float64[::1])"])
def test_one_kernel_runs_on_both_devices(signature):
    gpu_kernel = make_doubling_kernel(signature)
    assert_doubles(gpu_kernel, is_simulated=False)
    with tc.simulate("a100"):
        simulated_kernel = make_doubling_kernel(signature)
        assert_doubles(gpu_kernel, is_simulated=True)
        assert_doubles(simulated_kernel, is_simulated=True)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(contextvars.Context().run, assert_doubles, gpu_kernel, False).result()
    assert_doubles(gpu_kernel, is_simulated=False)
    assert_doubles(simulated_kernel, is_simulated=False)


def test_a_gpus_arrays_can_be_copied_and_freed_in_a_simulation():
    arrays = [cuda.to_device(np.arange(32.0), cuda.stream()) for _ in range(20)]  # Numba frees more than 10 at once.
    with tc.simulate():
        assert_array_equal(arrays[0][8:].copy_to_host(), np.arange(8, 32))
        with pytest.raises(TypeError, match="such as one on a GPU"):
            make_doubling_kernel()[1, 32](arrays[0])
        del arrays[1:]
        gc.collect()
        cuda.close()
    assert_array_equal(arrays[0].copy_to_host(), np.arange(32))


def test_a_simulated_array_is_a_host_array_afterwards():
    with tc.simulate():
        stream = cuda.stream()
        values = cuda.to_device(np.arange(32.0), stream)
    make_doubling_kernel()[1, 32, stream](values)
    assert_array_equal(values.copy_to_host(), 2 * np.arange(32))
