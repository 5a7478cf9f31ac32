"""Plans and tensor maps follow the limits of GPUs that the simulator does not model: MIG slices and Blackwell."""

import ctypes
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numba import cuda

import tensorcore as tc
from tensorcore import ptx
from tensorcore.ops.binary import algorithms
from tensorcore.ops.gemm.problem import GemmProblem
from tensorcore.ops.gemm.sm90 import WGMMA
from tensorcore.runtime import arrays, device, gpu
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import TENSOR_MAP_BYTES, TiledMap
from tensorcore.target import GPUS, make_target
from tensorcore.tuning.sm90 import Sm90Config

MIG_SLICE = replace(GPUS["h100"], name="a MIG slice", multiprocessor_count=6, max_cluster_size=6)


def plan_matmul(properties, m, n, k, config=None):
    plan = Plan(make_target(properties))
    a, b, out = (plan.empty((1, *shape), np.float16) for shape in ((m, k), (n, k), (m, n)))
    WGMMA.plan(plan, GemmProblem(target=plan.target, a=a, b=b, out=out), config)
    return plan


@given(sizes=st.tuples(st.integers(1, 600), st.integers(1, 600), st.integers(1, 20000)))
@example(sizes=(64, 64, 16384))
@pytest.mark.parametrize("max_cluster_size", [1, 2, 6])
def test_plans_stay_within_cluster_limit(max_cluster_size, sizes):
    plan = plan_matmul(replace(MIG_SLICE, max_cluster_size=max_cluster_size), *sizes)
    assert max(launch.cluster[0] for launch in plan.launches) <= max_cluster_size


def test_config_above_cluster_limit_raises():
    config = Sm90Config(tile_m=64, tile_n=64, consumer_warpgroup_count=1, stage_count=4, split_k=8)
    assert plan_matmul(GPUS["h100"], 64, 64, 16384, config).launches[0].cluster == (8, 1, 1)
    with pytest.raises(ValueError, match=r"split_k=8.*clusters of 8 blocks.*a MIG slice allows at most 6"):
        plan_matmul(MIG_SLICE, 64, 64, 16384, config)


@pytest.mark.parametrize(("reported", "expected"), [(6, 6), (16, 8)])
def test_device_queries_cluster_limit_from_driver(reported, expected):
    responses = {"cuOccupancyMaxPotentialClusterSize": reported, "cuFuncGetAttribute": 0}
    names = "DevicePrimaryCtxRetain CtxPushCurrent CtxPopCurrent ModuleLoadData ModuleGetFunction FuncSetAttribute"
    responses |= {f"cu{name}": None for name in names.split()}
    functions = {name: lambda *args, value=value: (0, value) for name, value in responses.items()}
    with (
        patch.multiple(gpu.driver, **functions),
        patch.object(device, "query_device_properties", return_value=GPUS["h100"]),
    ):
        assert gpu.CudaDevice(0).gpu.max_cluster_size == expected


@pytest.mark.gpu
def test_unpartitioned_hopper_gpu_allows_clusters_of_eight():
    properties = gpu.get_cuda_device(arrays.get_current_device_index()).gpu
    if properties.capability != (9, 0) or properties.multiprocessor_count < 100:
        pytest.skip("needs an unpartitioned Hopper GPU")
    assert properties.max_cluster_size == 8


@pytest.mark.parametrize(
    ("capability", "row_count", "is_cleared"),
    [((10, 0), 128, True), ((12, 0), 8, True), ((10, 0), 129, False), ((9, 0), 8, False), ((13, 0), 8, False)],
)
def test_blackwell_workaround_clears_bit_85_of_small_maps(capability, row_count, is_cleared):
    tensor = Plan(make_target(GPUS["h100"])).empty((row_count, 1024), np.uint8)[:, :64]
    encoded, storage = (ctypes.create_string_buffer(b"\xff" * TENSOR_MAP_BYTES, TENSOR_MAP_BYTES) for _ in range(2))
    slot = gpu._MapSlot(ctypes.addressof(storage), TiledMap(tensor, (8, 64)), capability)
    with patch.object(gpu, "_encode", return_value=SimpleNamespace(getPtr=lambda: ctypes.addressof(encoded))):
        slot.point_at(4096)
    assert int.from_bytes(storage.raw, "little") == 2 ** (8 * TENSOR_MAP_BYTES) - 1 - (is_cleared << 85)


binary_mma = ptx.mma("b1")


@cuda.jit
def multiply_bits(words):
    binary_mma(words[:4], words[4:8], words[8:10])


@pytest.mark.parametrize(("capability", "expected"), [((8, 9), "mma"), ((10, 0), "popcount"), ((12, 0), "popcount")])
def test_auto_uses_binary_mma_only_where_it_is_native(capability, expected):
    target = make_target(replace(GPUS["ada"], capability=capability))
    sass = tc.inspect(multiply_bits, np.zeros(10, np.int32), gpu=target.architecture).sass
    assert ("BMMA" in sass) == (expected == "mma") != ("IMMA" in sass)
    assert algorithms.resolve_algorithm(target, "auto") == expected
    assert algorithms.resolve_algorithm(target, "mma") == "mma"
