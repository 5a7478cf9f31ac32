"""Each operation on register tiles against NumPy. One kernel computes many, since compiling takes the time."""

import functools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numba import cuda, float32, int32
from numba.cuda import types

import tensorcore as tc
from tensorcore import tile
from tensorcore.dtypes import bfloat16

TILE_SHAPE = (64, 32)
seeds = st.integers(0, 2**32 - 1)
warp_counts_n = pytest.mark.parametrize("warp_count_n", [1, pytest.param(2, marks=pytest.mark.exhaustive)])


@cuda.jit(device=True)
def add_coordinates(value, row, column):
    return value + 100 * row + column


def compute_elementwise(x_array, y_array, out, scalar):
    x = tile.load(x_array[0, 0])
    y = tile.load(y_array[0, 0])
    rows = tile.row_indices(x)
    columns = tile.column_indices(x)
    tile.store(out[0, 0, 0], x + y - scalar)
    tile.store(out[1, 0, 0], (2 - abs(x)) * -y)
    tile.store(out[2, 0, 0], x / y + 3 / y)
    tile.store(out[3, 0, 0], tile.maximum(x, y) - tile.minimum(x, 1))
    tile.store(out[4, 0, 0], tile.where(((x < y) & ~(rows >= columns)) | (x == 1), x, -7.0))
    tile.store(out[5, 0, 0], (x <= y) + 2 * (x > 0) + 4 * ((x != y) ^ (0 < y)))  # noqa: SIM300
    tile.store(out[6, 0, 0], tile.apply(add_coordinates, x, rows, columns))
    tile.store(out[7, 0, 0], tile.cast(x * 1.375, int32) + tile.full(x.shape, scalar, int32))
    tile.store(out[8, 0, 0], tile.cast(x * 1001, types.float16))
    tile.store(out[9, 0, 0], tile.cast(x * 1001, types.bfloat16))
    tile.store(out[10, 0, 0], tile.exp2(x))
    tile.store(out[11, 0, 0], tile.exp(x))
    tile.store(out[12, 0, 0], tile.reciprocal(y))
    tile.store(out[13, 0, 0], tile.sigmoid(x))
    tile.store(out[14, 0, 0], tile.apply(math.sqrt, y * y))
    tile.store(out[15, 0, 0], tile.log(2 + tile.sqrt(abs(x)) + tile.rsqrt(abs(y)) + tile.tanh(rows)))


def compute_integer_arithmetic(x_array, table, out):
    x = tile.load(x_array[0, 0])
    counts = tile.column_indices(x) % 4
    tile.store(out[0, 0, 0], x // 3 + x % -5 + 100 // (counts + 1) + 7 % (counts + 1))
    tile.store(out[1, 0, 0], (x >> counts) + (x << 2) + (1 << counts) + (-64 >> counts))
    tile.store(out[2, 0, 0], x**2 + x**counts + 2**counts)
    tile.store(out[3, 0, 0], (x / 4) ** 3 + (x / 4) // 0.75 + (x / 4) % 0.75)
    tile.store(out[4, 0, 0], tile.apply(lambda i, values, j: values[i, j], abs(x), table, counts))
    tile.store(out[5, 0, 0], abs(x) ** 1.5)


def compute_reductions(x_array, bias, row_results, column_results):
    x = tile.load(x_array[0, 0]) + tile.load(bias[0, 0])
    tile.store(row_results[0, 0], tile.row_sum(x))
    tile.store(row_results[0, 1], tile.row_max(x))
    tile.store(row_results[0, 2], tile.row_min(tile.cast(x, int32)))
    tile.store(row_results[0, 3], tile.row_sum(x > tile.column_sum(x) * float32(1 / 64)))
    tile.store(column_results[0, 0], tile.column_sum(x))
    tile.store(column_results[1, 0], tile.column_max(tile.pin(x)))
    tile.store(column_results[2, 0], tile.column_min(x - tile.row_max(x)))
    tile.store(column_results[3, 0], tile.zeros((1, 32)) + tile.column_sum(tile.row_sum(x)))


@functools.cache
def make_kernel(function, warp_count_n):
    return tile.configure(warp_count_n=warp_count_n)(cuda.jit(launch_bounds=128)(function))


@warp_counts_n
@settings(max_examples=5)
@given(row_count=st.integers(1, 64), vector_count=st.integers(1, 4), scalar=st.integers(-9, 9), seed=seeds)
def test_elementwise_operations_match_numpy(kernel_arch, warp_count_n, row_count, vector_count, scalar, seed):
    rng = np.random.default_rng(seed)
    shape = (row_count, 8 * vector_count)
    x = rng.integers(-8, 9, shape).astype(np.float32)
    y = rng.choice([-4, -2, -0.5, 1, 2, 8], shape).astype(np.float32)
    out = np.zeros((16, *shape), np.float32)
    arrays = (tile.TiledArray(array, TILE_SHAPE) for array in (x, y.astype(np.float16), out))
    tc.launch(make_kernel(compute_elementwise, warp_count_n), 1, 128, *arrays, scalar)
    rows, columns = np.indices(shape)
    exact = [
        x + y - scalar,
        (2 - abs(x)) * -y,
        x / y + 3 / y,
        np.maximum(x, y) - np.minimum(x, 1),
        np.where(((x < y) & ~(rows >= columns)) | (x == 1), x, -7),
        (x <= y) + 2 * (x > 0) + 4 * ((x != y) ^ (y > 0)),
        x + 100 * rows + columns,
        (x * 1.375).astype(np.int32) + scalar,
        (x * 1001).astype(np.float16),
        (x * 1001).astype(bfloat16).astype(np.float32),
    ]
    np.testing.assert_array_equal(out[:10], exact)
    logarithm = np.log(2 + abs(x) ** 0.5 + abs(y) ** -0.5 + np.tanh(rows))
    np.testing.assert_allclose(out[10:], [2**x, np.exp(x), 1 / y, 1 / (1 + np.exp(-x)), abs(y), logarithm], rtol=2e-6)


@pytest.mark.exhaustive
@settings(max_examples=3)
@given(seed=seeds)
def test_division_shifts_powers_and_gathers_match_numpy(default_device, seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(-20, 21, TILE_SHAPE, np.int32)
    table = rng.standard_normal((21, 4), np.float32)
    out = np.zeros((6, *TILE_SHAPE), np.float32)
    arguments = tile.TiledArray(x, TILE_SHAPE), table, tile.TiledArray(out, TILE_SHAPE)
    tc.launch(make_kernel(compute_integer_arithmetic, 1), 1, 128, *arguments)
    counts = np.arange(32) % 4
    exact = [
        x // 3 + x % -5 + 100 // (counts + 1) + 7 % (counts + 1),
        (x >> counts) + (x << 2) + (1 << counts) + (-64 >> counts),
        x**2 + x**counts + 2**counts,
        (x / 4) ** 3 + (x / 4) // 0.75 + (x / 4) % 0.75,
        table[abs(x), counts],
    ]
    np.testing.assert_array_equal(out[:5], exact)
    np.testing.assert_allclose(out[5], abs(x) ** 1.5, rtol=2e-6)


@warp_counts_n
@settings(max_examples=5)
@given(row_count=st.integers(1, 64), column_count=st.integers(1, 32), seed=seeds)
def test_reductions_and_broadcasts_match_numpy(kernel_arch, warp_count_n, row_count, column_count, seed):
    rng = np.random.default_rng(seed)
    x = np.zeros(TILE_SHAPE, np.float32)
    x[:row_count, :column_count] = rng.integers(-50, 51, (row_count, column_count))
    reversed_x = x[:, ::-1].astype(bfloat16)[:, ::-1]
    bias = rng.integers(-50, 51, (1, 32)).astype(np.float16)
    row_results = np.zeros((64, 4), np.float16)
    column_results = np.zeros((4, 32), np.float32)
    arrays = (reversed_x[:row_count, :column_count], bias, row_results, column_results)
    tile_shapes = (TILE_SHAPE, (1, 32), (64, 1), (1, 32))
    tc.launch(make_kernel(compute_reductions, warp_count_n), 1, 128, *map(tile.TiledArray, arrays, tile_shapes))
    x += bias
    expected_rows = [x.sum(1), x.max(1), x.min(1), (x > x.mean(0)).sum(1)]
    expected_columns = [x.sum(0), x.max(0), (x - x.max(1, keepdims=True)).min(0), np.full(32, x.sum())]
    np.testing.assert_array_equal(row_results.T, np.float16(expected_rows))
    np.testing.assert_array_equal(column_results, expected_columns)


@cuda.jit(launch_bounds=128)
def transpose(x, out, row, column):
    buffer = tile.shared((64, 64), x.dtype)
    tile.store(buffer, tile.load(x[row, column]))
    tile.sync()
    tile.store(out[0, 0], tile.load(buffer.T))
    tile.store(out[-1, 0], tile.load(buffer))
    tile.store(out[0, 1], tile.load(buffer))


@pytest.mark.parametrize("kernel_arch", ["sm_80", pytest.param("sm_90a", marks=pytest.mark.exhaustive)], indirect=True)
@settings(max_examples=10)
@given(row=st.integers(-1, 2), column=st.integers(-1, 2))
def test_tiles_outside_the_array_load_zeros_and_store_nothing(kernel_arch, row, column):
    x = np.random.default_rng(0).standard_normal((100, 72)).astype(np.float16)
    out = np.ones((64, 64), np.float16)
    tc.launch(transpose, 1, 128, tile.TiledArray(x, (64, 64)), tile.TiledArray(out, (64, 64)), row, column)
    padded = np.pad(x, ((64, 128), (64, 128)))
    np.testing.assert_array_equal(out.T, padded[64 * (row + 1) :, 64 * (column + 1) :][:64, :64])
