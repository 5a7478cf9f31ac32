"""Calls can be captured in CUDA graphs, and no release of a resource invalidates a capture."""

import gc
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from cuda.bindings import driver

import tensorcore as tc
from tensorcore.runtime import lifetime, streams
from tests.runtime.interop import DLPackArray, import_cuda_torch, make_network

SUCCESS = driver.CUresult.CUDA_SUCCESS
CAPTURING_STREAM = 10
IDLE_STREAM = 11


@pytest.fixture
def torch():
    return import_cuda_torch()


@pytest.fixture
def mock_driver(monkeypatch):
    """A driver on which `CAPTURING_STREAM` is capturing, with an empty release queue."""
    gc.collect()
    mock = Mock(CUresult=driver.CUresult, CUstreamCaptureMode=driver.CUstreamCaptureMode, capture_mode=None)

    def exchange_capture_mode(mode):
        previous_mode = mock.capture_mode
        mock.capture_mode = mode
        return SUCCESS, previous_mode

    mock.cuThreadExchangeStreamCaptureMode = exchange_capture_mode
    mock.cuStreamIsCapturing = lambda stream: (SUCCESS, stream == CAPTURING_STREAM)
    mock.cuEventCreate = lambda flags: (SUCCESS, object())
    mock.cuEventRecord.return_value = (SUCCESS,)
    monkeypatch.setattr(streams, "driver", mock)
    monkeypatch.setattr(lifetime, "driver", mock)
    monkeypatch.setattr(lifetime, "release_queue", deque())
    return mock


def test_a_destructor_runs_only_outside_a_capture_and_in_relaxed_mode(mock_driver):
    capture_modes = []
    entry = lifetime.PendingRelease(destructor=lambda: capture_modes.append(mock_driver.capture_mode))
    lifetime.release_after_collection(set(), entry)
    lifetime.release_completed(CAPTURING_STREAM)
    assert capture_modes == []
    lifetime.release_completed(IDLE_STREAM)
    assert capture_modes == [driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED]
    assert mock_driver.capture_mode is None


def test_resources_are_retained_until_every_stream_completes(mock_driver):
    tracker = lifetime.UsageTracker("weights")
    for stream in (streams.DEFAULT_STREAM, IDLE_STREAM, IDLE_STREAM):
        tracker.record_use(stream)
    del tracker
    mock_driver.cuEventQuery.side_effect = [(SUCCESS,), (driver.CUresult.CUDA_ERROR_NOT_READY,), (SUCCESS,), (SUCCESS,)]
    lifetime.release_completed(IDLE_STREAM)
    assert [entry.resources for entry in lifetime.release_queue] == ["weights"]
    lifetime.release_completed(IDLE_STREAM)
    assert not lifetime.release_queue
    assert mock_driver.cuEventDestroy.call_count == 2


@pytest.mark.gpu
def test_plans_are_evicted_during_captures(torch):
    model, inputs, expected = make_network(seed=0)
    inputs = torch.tensor(inputs).cuda()
    for batch_size in range(1, 12):  # These plans, each with a graph, fill the model's cache.
        model(inputs[:batch_size])
    captures = []
    for batch_size in range(1, 12):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captures.append((graph, model(inputs[:batch_size])))
    del model
    gc.collect()
    make_network(seed=1)[0](inputs)  # This would reuse the memory of weights that were released.
    for graph, actual in captures:
        graph.replay()
        np.testing.assert_array_equal(actual.cpu().numpy(), expected[: len(actual)])


@pytest.mark.gpu
@pytest.mark.parametrize("use_thread", [False, True])
def test_a_model_is_collected_during_a_capture(torch, use_thread):
    model, inputs, expected = make_network(seed=0)
    inputs = torch.tensor(inputs).cuda()
    unused_models = [make_network(seed=1)[0]]
    unused_models[0](inputs)
    idle_stream = torch.cuda.Stream()

    def collect_model():
        unused_models.clear()
        gc.collect()
        lifetime.release_completed(idle_stream.cuda_stream)  # as a call on that stream does

    graph = torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1, initializer=torch.cuda.synchronize) as executor:
        executor.submit(gc.collect).result()
        with torch.cuda.graph(graph):
            if use_thread:
                executor.submit(collect_model).result()
            else:
                collect_model()
            actual = model(inputs)  # Its first call, which uploads its weights.
    graph.replay()
    np.testing.assert_array_equal(actual.cpu().numpy(), expected)


@pytest.mark.gpu
def test_a_first_call_in_a_global_cupy_capture_with_an_empty_pool():
    import cupy

    model, inputs, expected = make_network(seed=0)
    inputs = cupy.asarray(inputs)
    cupy.cuda.Device().synchronize()
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc), cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        try:
            actual = model(inputs)
        finally:
            graph = stream.end_capture()
        graph.launch(stream)
        np.testing.assert_array_equal(actual.get(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("is_torch_first", [True, False])
@pytest.mark.parametrize("library", ["cupy", "numba", "dlpack"])
def test_a_capture_with_operands_of_two_libraries(torch, library, is_torch_first):
    import cupy
    from numba import cuda

    tensor = torch.ones(33, 33, device="cuda", dtype=torch.float16)  # An odd size needs a workspace.
    converters = {
        "cupy": cupy.asarray,
        "numba": cuda.to_device,
        "dlpack": lambda x: DLPackArray(torch.tensor(x).cuda()),
    }
    other = converters[library](np.ones((33, 33), np.float16))
    operands = (tensor, other) if is_torch_first else (other, tensor)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = tc.matmul(*operands)
    tensor.fill_(2)
    graph.replay()
    torch.cuda.synchronize()
    assert (cupy.asarray(result) == 66).all()


@pytest.mark.gpu
def test_a_numpy_result_is_rejected_during_a_capture():
    import cupy

    host_array = np.ones((16, 16), np.float16)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            with pytest.raises(RuntimeError, match="during a CUDA graph capture"):
                tc.matmul(host_array, host_array)
        finally:
            stream.end_capture()
