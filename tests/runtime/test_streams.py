"""Calls are ordered after the producers of their operands, and memory outlives the queued work that uses it."""

import gc
import weakref

import numpy as np
import pytest
from numba import cuda

import tensorcore as tc
from tensorcore.runtime.arrays import to_numpy
from tests.runtime.interop import SLEEP_CYCLES, DLPackArray, InterfaceArray, import_cuda_torch, make_network

pytestmark = pytest.mark.gpu
SIZE = 32


@pytest.fixture
def torch():
    return import_cuda_torch()


@pytest.fixture
def ones(torch):
    """A matrix of ones. The kernels are loaded first, because loading can synchronize the device."""
    matrix = torch.ones(SIZE, SIZE, device="cuda", dtype=torch.float16)
    tc.matmul(DLPackArray(matrix), DLPackArray(matrix))
    torch.zeros_like(matrix).fill_(1)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    return matrix


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, DLPackArray], ids=["torch", "dlpack"])
def test_to_numpy_waits_for_the_arrays_stream(torch, ones, wrap):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLEEP_CYCLES)
        actual = to_numpy(wrap(ones.fill_(3)))
    assert (actual == 3).all()


def test_a_call_waits_for_a_dlpack_producer_without_blocking_the_host(torch, ones):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLEEP_CYCLES)
        operand = DLPackArray(ones.fill_(2))
        result = tc.matmul(operand, operand)
        assert not torch.cuda.current_stream().query()
    assert (result.copy_to_host() == 4 * SIZE).all()


def test_a_dlpack_output_is_complete_on_the_producers_stream(torch, ones):
    output = torch.zeros_like(ones)
    tc.matmul(ones, ones, out=DLPackArray(output))
    output.zero_()
    torch.cuda.synchronize()
    torch.cuda._sleep(SLEEP_CYCLES)
    tc.matmul(ones, ones, out=DLPackArray(output))
    with torch.cuda.stream(torch.cuda.Stream()):
        assert (output.cpu() == SIZE).all()


def test_a_call_waits_for_the_stream_of_a_cuda_array_interface(torch, ones):
    import cupy

    operand = torch.zeros_like(ones)
    stream = cupy.cuda.Stream(non_blocking=True)
    exported = InterfaceArray(operand, stream)
    tc.matmul(ones, exported)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        torch.cuda._sleep(SLEEP_CYCLES)
        operand.fill_(2)
    assert (tc.matmul(ones, exported) == 2 * SIZE).all()


def test_a_call_waits_for_jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")

    @jax.jit
    def compute_slowly(identity, value):
        return (jax.numpy.linalg.matrix_power(identity, 1024)[:SIZE, :SIZE] * value).astype(np.float16)

    identity = jax.numpy.eye(4096)
    for value in (1, 2, 3):
        operand = compute_slowly(identity, value)
        np.testing.assert_array_equal(tc.matmul(operand, operand).copy_to_host(), np.eye(SIZE) * value**2)


def test_an_imported_operand_is_retained_until_the_call_completes(torch, ones):
    torch.cuda._sleep(SLEEP_CYCLES)
    operand = DLPackArray(ones)
    reference = weakref.ref(operand)
    tc.matmul(operand, operand)
    del operand
    tc.matmul(ones, ones)
    assert reference() is not None
    torch.cuda.synchronize()
    tc.matmul(ones, ones)
    assert reference() is None


@pytest.mark.parametrize("protocol", ["numba", "interface"])
def test_a_result_keeps_its_stream_alive(protocol):
    import cupy

    host_array = np.ones((SIZE, SIZE), np.float16)
    if protocol == "numba":
        operand = cuda.to_device(host_array, cuda.stream())
        stream_owner = weakref.ref(operand.stream)
    else:
        operand = InterfaceArray(cupy.asarray(host_array), cupy.cuda.Stream())
        stream_owner = weakref.ref(operand)
    result = tc.matmul(operand, operand)
    del operand
    cuda.synchronize()
    tc.matmul(host_array, host_array)  # This releases what the first call retained.
    gc.collect()
    assert stream_owner() is not None
    assert (result.copy_to_host() == SIZE).all()


def test_weights_outlive_a_queued_call_and_are_then_released(torch):
    import cupy

    model, inputs, expected = make_network(seed=0)
    next_model, _, _ = make_network(seed=1)
    inputs = torch.tensor(inputs).cuda()
    gc.collect()
    torch.cuda.synchronize()
    model(inputs)
    one_model_bytes = cupy.get_default_memory_pool().used_bytes()
    with torch.cuda.stream(torch.cuda.Stream()):
        model(inputs)
        torch.cuda._sleep(SLEEP_CYCLES)
        actual = model(inputs)
    del model
    gc.collect()
    next_model(inputs)
    torch.cuda.synchronize()
    np.testing.assert_array_equal(actual.cpu().numpy(), expected)
    next_model(inputs)
    assert cupy.get_default_memory_pool().used_bytes() <= one_model_bytes
