"""The host code of a call on a GPU, run against a mock driver that records each launch's parameters."""

import ctypes
from collections import deque
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from cuda.bindings import driver
from numba import cuda

from tensorcore.runtime import arrays, device, gpu, lifetime, operation, streams
from tensorcore.runtime.operation import Operation
from tensorcore.runtime.tensor import ScalarArgument
from tensorcore.target import GPUS

SUCCESS = driver.CUresult.CUDA_SUCCESS
RESULT_ADDRESS = 1 << 20


class MockArray(SimpleNamespace):
    def __init__(self, address, size=4, device_index=0):
        super().__init__(address=address, device_index=device_index, dtype=np.dtype("f4"), shape=(size,), strides=(4,))


class MockBackend(arrays.ArrayBackend):
    def describe(self, array):
        return (array.shape, array.address % 16), array.address, array.device_index

    def allocate(self, tensor, device_index, operand):
        return MockArray(RESULT_ADDRESS, tensor.size), RESULT_ADDRESS


@cuda.jit
def ignore_arguments(source_address, scale, result_address):
    pass


@pytest.fixture
def recorder(monkeypatch):
    """An operation on GPU 0, with the kernel family of each plan and the arguments of each launch."""
    recorder = SimpleNamespace(kernel_archs=[], launches=[], context="primary", make_call=Mock(wraps=operation.Call))

    def plan_scale(plan, source, scale, other=None):
        recorder.kernel_archs.append(plan.target.kernel_arch)
        result = plan.empty(source.shape, source.dtype)
        plan.launch(ignore_arguments, 1, 1, source.address, scale.astype(np.float32), result.address)
        return result

    def record_launch(config, function, pointers, extra):
        parameter_types = ctypes.c_uint64, ctypes.c_float, ctypes.c_uint64
        parameters = zip(parameter_types, (ctypes.c_void_p * 3).from_address(pointers), strict=True)
        recorder.launches.append(tuple(c_type.from_address(address).value for c_type, address in parameters))
        return (SUCCESS,)

    recorder.driver = Mock(CUlaunchConfig=driver.CUlaunchConfig, cuLaunchKernelEx=record_launch)
    recorder.driver.cuDevicePrimaryCtxRetain.return_value = (SUCCESS, "primary")
    recorder.driver.cuThreadExchangeStreamCaptureMode.return_value = (SUCCESS, None)
    recorder.driver.cuCtxGetCurrent = lambda: (SUCCESS, recorder.context)
    recorder.operation = Operation(plan_scale)
    monkeypatch.delenv("TENSORCORE_PATH", raising=False)
    monkeypatch.setattr(gpu, "driver", recorder.driver)
    monkeypatch.setattr(streams, "driver", recorder.driver)
    monkeypatch.setattr(gpu, "_load_function", Mock())
    monkeypatch.setattr(device, "query_device_properties", lambda index: GPUS["a100"])
    monkeypatch.setattr(gpu, "get_cuda_device", Mock(return_value=gpu.CudaDevice(0)))
    monkeypatch.setattr(lifetime, "release_queue", deque())
    monkeypatch.setattr(operation, "Call", recorder.make_call)
    monkeypatch.setitem(arrays.backends_by_type, MockArray, MockBackend())
    return recorder


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
def test_the_fast_path_binds_each_calls_addresses_and_scalars(recorder, dtype):
    calls = [(256, -2), (256, -2), (256, 0), (512, 0), (256, 3)]
    for address, scale in calls:
        assert recorder.operation([MockArray(address), ScalarArgument(dtype(scale)), None]).shape == (4,)
    assert recorder.launches == [(address, scale, RESULT_ADDRESS) for address, scale in calls]
    assert recorder.make_call.call_count == 1
    assert recorder.kernel_archs == ["sm_80"]


def test_a_new_layout_or_kernel_family_makes_a_new_plan(recorder, monkeypatch):
    for size, setting in (4, ""), (4, ""), (8, ""), (8, "sm_75"), (8, "sm_75"), (4, ""):
        monkeypatch.setenv("TENSORCORE_PATH", setting)
        assert recorder.operation([MockArray(256, size), ScalarArgument(np.float32(1))]).shape == (size,)
    assert recorder.kernel_archs == ["sm_80", "sm_80", "sm_75"]


def test_the_context_is_entered_only_if_it_is_not_current(recorder):
    for context, expected_count in ("primary", 0), ("primary", 0), ("other", 1):
        recorder.context = context
        recorder.operation([MockArray(256), ScalarArgument(np.float32(1))])
        assert recorder.driver.cuCtxPushCurrent.call_count == expected_count
        assert recorder.driver.cuCtxPopCurrent.call_count == expected_count


def test_operands_on_two_gpus_are_rejected_after_a_cached_call(recorder):
    scale = ScalarArgument(np.float32(1))
    recorder.operation([MockArray(256), scale, MockArray(512)])
    with pytest.raises(ValueError, match="GPU 0 and GPU 1"):
        recorder.operation([MockArray(256), scale, MockArray(512, device_index=1)])
