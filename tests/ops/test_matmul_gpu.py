"""`tc.matmul` tests that need a GPU: other libraries' arrays, streams, graphs, threads and very large results."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda

import tensorcore as tc
from tests.reference import make_small_integers

pytestmark = pytest.mark.gpu
SLEEP_CYCLES = 50_000_000


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return module


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def make_operands(m=72, n=40, k=147, seed=0):
    """Return `a`, `b` and their product. An odd `k` needs a workspace and several launches."""
    rng = np.random.default_rng(seed)
    a = make_small_integers(rng, (m, k), np.float16)
    b = make_small_integers(rng, (k, n), np.float16)
    return a, b, (a.astype(np.float32) @ b.astype(np.float32)).astype(np.float16)


def test_result_has_the_array_type_of_cupy_and_numba_inputs(cupy):
    a, b, expected = make_operands()
    for to_device, to_host_method in (cupy.asarray, "get"), (cuda.to_device, "copy_to_host"):
        result = tc.matmul(to_device(a), to_device(b))
        assert type(result) is type(to_device(a))
        np.testing.assert_array_equal(getattr(result, to_host_method)(), expected)


def test_array_interface_mask_and_read_only_flag_are_checked(cupy):
    a, b, expected = map(cupy.asarray, make_operands())

    def wrap_array_interface(array, **entries):
        return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__ | entries)

    assert (
        cupy.asarray(tc.matmul(wrap_array_interface(a, data=(a.data.ptr, True)), wrap_array_interface(b))) == expected
    ).all()
    with pytest.raises(ValueError, match="read-only"):
        tc.matmul(a, b, out=wrap_array_interface(expected, data=(expected.data.ptr, True)))
    with pytest.raises(TypeError, match="masked"):
        tc.matmul(wrap_array_interface(a, mask=wrap_array_interface(a > 0)), b)


def test_views_of_device_arrays(cupy, kernel_arch):
    a, b, expected = make_operands()
    misaligned = cupy.concatenate([cupy.zeros(1, a.dtype), cupy.asarray(a).ravel()])[1:].reshape(a.shape)
    np.testing.assert_array_equal(tc.matmul(misaligned[::-1], cupy.asarray(b)[:, ::2]).get(), expected[::-1, ::2])


def test_pytorch_in_bf16_and_with_gradients(torch):
    layer = torch.nn.Linear(64, 32, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(5, 64, device="cuda", dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match="inference only"):
        tc.linear(x, layer.weight, layer.bias)
    with torch.no_grad():
        torch.testing.assert_close(tc.linear(x, layer.weight, layer.bias), layer(x))
        assert tc.matmul(x, layer.weight.T, out_dtype=torch.float32).dtype == torch.float32


def test_call_is_ordered_after_pending_writes_on_the_current_stream(torch):
    a, b, expected = (torch.as_tensor(array, device="cuda") for array in make_operands())
    pending_input = torch.full_like(a, torch.nan)
    tc.matmul(pending_input, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLEEP_CYCLES)
        result = tc.matmul(pending_input.copy_(a), b)
        assert not torch.cuda.current_stream().query(), "the call waited for the GPU"
        assert torch.equal(result, expected)


def test_pytorch_graph_reads_weights_modified_in_place(torch, kernel_arch):
    a, b, expected = (torch.as_tensor(array, device="cuda") for array in make_operands())
    assert torch.equal(tc.matmul(a, b), expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = tc.matmul(a, b)
    b.neg_()
    graph.replay()
    assert torch.equal(result, -expected)
    assert torch.equal(tc.matmul(a, b), -expected)


def test_cupy_graph_retains_its_workspace(cupy):
    a, b, expected = map(cupy.asarray, make_operands())
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        tc.matmul(a, b)
        stream.begin_capture()
        result = tc.matmul(a, b)
        graph = stream.end_capture()
        later_allocations = [cupy.full(size, 7, np.uint8) for size in range(512, 65536, 512)]
        graph.launch(stream)
        assert (result == expected).all()
        assert all((array == 7).all() for array in later_allocations)


def test_replayed_plan_rebinds_arrays_without_synchronizing(torch):
    problems = [
        [torch.as_tensor(array, device="cuda") for array in make_operands(m=75, seed=seed)] for seed in range(4)
    ]
    warmup_results = [tc.matmul(a, b) for a, b, _ in problems * 2]
    del warmup_results[:4]  # The next results reuse this memory, since a new allocation would synchronize.
    torch.cuda._sleep(10 * SLEEP_CYCLES)
    results = [tc.matmul(a, b) for a, b, _ in problems]
    assert not torch.cuda.current_stream().query(), "a call waited for the GPU"
    assert all(torch.equal(result, expected) for result, (_, _, expected) in zip(results, problems, strict=True))


def test_concurrent_calls_from_threads(cupy):
    def run_matmuls(seed):
        with cupy.cuda.Stream(non_blocking=True):
            a, b, expected = map(cupy.asarray, make_operands(seed=seed))
            return all((result == expected).all() for result in [tc.matmul(a, b) for _ in range(200)])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run_matmuls, range(4)))


def test_split_k_is_deterministic(cupy, kernel_arch):
    a = cupy.random.default_rng(0).standard_normal((64, 16384), np.float32).astype(np.float16)
    assert tc.explain(a, a.T).config.split_k > 1
    first, *others = (tc.matmul(a, a.T, out_dtype=np.float32) for _ in range(20))
    assert all((other == first).all() for other in others)


@pytest.mark.parametrize("algorithm", ["naive", "warptiled", "wmma", "auto"])
def test_more_than_2_to_the_31_outputs_and_65535_tiles(cupy, algorithm):
    m = 2**24 + 300
    n = 136
    cupy.get_default_memory_pool().free_all_blocks()
    if cupy.cuda.Device().mem_info[0] < 3 * m * n:
        pytest.skip("needs 7 GB")
    rng = cupy.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape, np.int8).astype(np.float16) for shape in ((m, 8), (8, n)))
    result = tc.matmul(a, b, algorithm=algorithm, out=cupy.full((m, n), np.nan, np.float16))
    for start in range(0, m, 2**20):
        assert (result[start : start + 2**20] == a[start : start + 2**20] @ b).all()


def test_arrays_on_different_devices_raise(torch):
    with pytest.raises(ValueError, match=r"cpu.*GPU"):
        tc.matmul(torch.ones(4, 4, device="cuda"), torch.ones(4, 4))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "distribution", [lambda x: x, abs, lambda x: x * (8 * x.flip(0)).exp()], ids=["normal", "positive", "wide"]
)
def test_split_is_as_accurate_as_cublas(torch, distribution):
    torch.manual_seed(0)
    a, b = (distribution(torch.randn(4096, 4096, device="cuda").clamp(-4, 4)) for _ in range(2))
    exact = a.double() @ b.double()
    scale = a.double().abs() @ b.double().abs()
    split_error = ((tc.matmul(a, b, precision="split") - exact) / scale).norm()
    cublas_error = ((a @ b - exact) / scale).norm()
    assert split_error <= cublas_error
