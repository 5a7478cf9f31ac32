"""SIMT GEMM cases beyond `tc.matmul`'s property tests: each tile, split-K, and grids above the driver's limits."""

from dataclasses import replace

import numpy as np
import pytest

import tensorcore as tc
from tensorcore.kernels.simt.warptiled import SimtConfig
from tensorcore.runtime.tensor import round_up
from tensorcore.target import GPUS, make_target
from tensorcore.tuning.simt import estimate_costs
from tests.reference import make_small_integers

SMALL_CONFIG = SimtConfig(tile_m=32, tile_n=32, tile_k=64, thread_n=4, warp_count_k=8)


def check_gemm(shape, algorithm, config=None, dtype="f4", orders="CCC"):
    """Compare with NumPy on small integers, whose sums are exact in every dtype and summation order."""
    batch_count, m, n, k = shape
    rng = np.random.default_rng(0)

    def make_matrices(row_count, column_count, order):
        values = make_small_integers(rng, (batch_count, round_up(row_count, 16), round_up(column_count, 16)), dtype)
        return (values if order == "C" else values.mT.copy().mT)[:, :row_count, :column_count]

    a = make_matrices(m, k, orders[0])
    b = make_matrices(n, k, orders[1])
    out = make_matrices(m, n, orders[2])
    bias = rng.integers(-9, 9, n).astype(dtype)
    residual = make_matrices(m, n, "C")
    tc.matmul(a, b.mT, bias=bias, residual=residual, activation="relu", out=out, algorithm=algorithm, config=config)
    assert np.array_equal(out, np.maximum(a.astype("f8") @ b.mT + bias + residual, 0))


def select_config(gpu, dtype, size, k):
    costs = estimate_costs(make_target(GPUS[gpu]), np.dtype(dtype), 1, size, size, k)
    return min(costs, key=costs.get)


@pytest.mark.parametrize("algorithm", ["naive", "tiled"])
def test_one_thread_per_element(default_device, algorithm):
    check_gemm((2, 17, 33, 65), algorithm)


@pytest.mark.parametrize("kernel_arch", ["sm_90a", "sm_75"], indirect=True)
def test_split_k_among_warps_and_blocks(kernel_arch):
    check_gemm((2, 70, 33, 333), "warptiled", SMALL_CONFIG, orders="CCF")
    check_gemm((2, 33, 35, 333), "warptiled", replace(SMALL_CONFIG, split_k=3))


def test_fp64_vectors_wider_than_a_copy(default_device):
    check_gemm((1, 19, 37, 135), "warptiled", dtype="f8")


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i4"])
@pytest.mark.parametrize("orders", ["CFC", "FCF"])
@pytest.mark.parametrize("size", [64, 700, 4096])
def test_each_tile(default_device, dtype, orders, size):
    config = select_config("t4" if size == 64 else "h100", dtype, size, 256)
    check_gemm((1, config.tile_m + 3, config.tile_n + 5, 4 * config.tile_k + 7), "warptiled", config, dtype, orders)


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ["naive", "tiled", "warptiled"])
def test_tile_count_above_the_grid_limit(default_device, algorithm):
    check_gemm((1, 65536 * 32 + 1, 2, 3), algorithm)
    check_gemm((65537, 2, 2, 3), algorithm)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_configs_fit_the_gpu_and_split_only_small_outputs(gpu, dtype):
    large_config = select_config(gpu, dtype, 4096, 4096)
    long_k_config = select_config(gpu, dtype, 32, 100_000)
    assert large_config.split_k == 1 < long_k_config.split_k and large_config.tile_m > long_k_config.tile_m
    assert all(
        config.get_shared_bytes(np.dtype(dtype)) <= GPUS[gpu].max_shared_bytes
        for config in (large_config, long_k_config)
    )


@pytest.mark.parametrize(
    ("config", "message"), [(SimtConfig(tile_m=96), "powers of two"), (SimtConfig(warp_count_k=8), "warp_count_k")]
)
def test_invalid_config_raises(default_device, config, message):
    with pytest.raises(ValueError, match=message):
        check_gemm((1, 4, 4, 4), "warptiled", config)
