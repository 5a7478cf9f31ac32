from typing import NamedTuple

import numpy as np
import pytest
from numba import cuda, float32

import tensorcore as tc
from tensorcore import ptx
from tensorcore.runtime import device


class Coefficients(NamedTuple):
    slope: float
    offset: int


@cuda.jit
def apply_affine(out, x, coefficients):
    i = cuda.grid(1)
    if i < len(x):
        out[i] = x[i] * coefficients.slope + coefficients.offset


@cuda.jit
def swap_halves(source, out):
    """Each block of a cluster of two loads one box by TMA, and stores the other's."""
    barrier = ptx.dynamic_shared()
    box = barrier + 1024
    rank = ptx.cluster_rank()
    if cuda.threadIdx.x == 0:
        ptx.mbarrier_init(barrier, 1)
        ptx.mbarrier_init_fence()
        ptx.mbarrier_expect(barrier, 4 * 8 * 4)
        ptx.tma_load(box, source, (4 * rank, 0), barrier)
        ptx.mbarrier_wait(barrier, 0)
    ptx.cluster_arrive()
    ptx.cluster_wait()
    value = cuda.local.array(1, float32)
    load_remote(value, ptx.cluster_address(box + 4 * cuda.threadIdx.x, rank ^ 1))
    out[4 * rank + cuda.threadIdx.x // 8, cuda.threadIdx.x % 8] = value[0]
    ptx.cluster_arrive()
    ptx.cluster_wait()


load_remote = ptx.load("shared::cluster", 4)


@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-1], np.s_[1::2], np.s_[::9]])
def test_numpy_arguments_are_written_back(default_device, view):
    x = np.arange(50.0)
    actual = np.full(50, np.nan)
    expected = actual.copy()
    expected[view] = x[view] * 0.5 + 2**40
    tc.launch(apply_affine, 2, 32, actual[view], x[view], Coefficients(0.5, 2**40))
    np.testing.assert_array_equal(actual, expected)


def test_swapped_bytes_and_read_only_inputs(default_device):
    x = np.broadcast_to(np.array(3.0, ">f8"), 5)
    out = np.zeros(5, ">f8")
    tc.launch(apply_affine, 1, 32, out, x, Coefficients(2.0, 1))
    np.testing.assert_array_equal(out, 7)


def test_a_plain_launch_runs_on_the_simulator():
    out = np.zeros(5)
    with tc.simulate("t4"):
        apply_affine[1, 32](out, np.arange(5.0), Coefficients(2.0, 1))
    np.testing.assert_array_equal(out, [1, 3, 5, 7, 9])


@pytest.mark.parametrize("kernel_arch", ["sm_90a"], indirect=True)
def test_clusters_tensor_maps_and_large_shared_memory(kernel_arch):
    x = np.arange(64, dtype=np.float32).reshape(8, 8)
    out = np.zeros((8, 8), np.float32)
    tc.launch(swap_halves, 2, 32, tc.TensorMap(x, (4, 8)), out, shared=200_000, cluster=2)
    np.testing.assert_array_equal(out, np.roll(x, 4, axis=0))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"shared": 70_000}, "70,000 bytes of shared memory; t4 has 65,536"), ({"cluster": 2}, "t4 does not have")],
)
def test_features_that_the_gpu_lacks_are_rejected(options, message):
    with tc.simulate("t4"), pytest.raises(ValueError, match=message):
        tc.launch(apply_affine, 2, 32, np.zeros(1), np.zeros(1), Coefficients(1.0, 1), **options)


def test_other_arguments_are_rejected(default_device):
    with pytest.raises(TypeError, match="not list"):
        tc.launch(apply_affine, 1, 1, [0.0], np.zeros(1), Coefficients(1.0, 1))
    with pytest.raises(TypeError, match=r"@cuda\.jit kernel, not function"):
        tc.launch(lambda: None, 1, 1)


def test_with_no_gpu_the_error_names_the_simulator(monkeypatch):
    monkeypatch.setattr(device, "get_unavailable_reason", lambda: "no NVIDIA driver was found; install one")
    with pytest.raises(tc.NoGpuError, match=r"no NVIDIA driver.*tc\.simulate"):
        tc.launch(apply_affine, 1, 1, np.zeros(1), np.zeros(1), Coefficients(1.0, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch", "numba"])
def test_device_arrays_are_used_in_place(library):
    module = pytest.importorskip(library)
    to_device = {
        "cupy": lambda a: module.asarray(a),
        "torch": lambda a: module.tensor(a).cuda(),
        "numba": cuda.to_device,
    }
    out = to_device[library](np.zeros(5))
    tc.launch(apply_affine, 1, 32, out, np.arange(5.0), Coefficients(2.0, 1))
    np.testing.assert_array_equal(cuda.as_cuda_array(out).copy_to_host(), [1, 3, 5, 7, 9])


def test_a_record_is_passed_by_reference(default_device):
    @cuda.jit
    def advance(particle):
        particle.position += particle.speed

    particles = np.array([(0, 0), (1.5, 2)], [("position", "f8"), ("speed", "f4")])
    tc.launch(advance, 1, 1, particles[1])
    assert particles["position"].tolist() == [0, 3.5]


def test_a_read_only_array_can_be_read_and_not_written(default_device, tmp_path):
    @cuda.jit
    def add_first(source, destination):
        cuda.atomic.add(destination, 0, source[0])

    np.save(tmp_path / "values.npy", np.arange(4.0))
    read_only = np.load(tmp_path / "values.npy", mmap_mode="r")[::-1]
    actual = np.zeros(1)
    tc.launch(add_first, 1, 1, read_only, actual)
    assert actual[0] == 3
    with pytest.raises(ValueError, match="add_first wrote to a read-only array"):
        tc.launch(add_first, 1, 1, actual, read_only)
    assert read_only[0] == 3
