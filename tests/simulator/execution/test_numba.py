"""The features of Numba's CUDA manual, as plain launches. Tests with `default_device` also run on a GPU."""

import cmath
import inspect
import math

import numpy as np
import pytest
from numba import cuda, float32, int32
from numba.cuda import random as cuda_random

import tensorcore as tc
from tensorcore.simulator import errors

RANDOM = np.random.default_rng(0)
TILE = 16


@cuda.jit
def tiled_matmul(a, b, c):
    a_tile = cuda.shared.array((TILE, TILE), float32)
    b_tile = cuda.shared.array((TILE, TILE), float32)
    column, row = cuda.grid(2)
    x = cuda.threadIdx.x
    y = cuda.threadIdx.y
    accumulator = float32(0)
    for start in range(0, a.shape[1], TILE):
        a_tile[y, x] = a[row, start + x] if row < a.shape[0] and start + x < a.shape[1] else 0
        b_tile[y, x] = b[start + y, column] if column < b.shape[1] and start + y < b.shape[0] else 0
        cuda.syncthreads()
        for k in range(TILE):
            accumulator += a_tile[y, k] * b_tile[k, x]
        cuda.syncthreads()
    if row < c.shape[0] and column < c.shape[1]:
        c[row, column] = accumulator


def test_tiled_matmul(default_device):
    a = RANDOM.integers(-9, 9, (37, 50)).astype("f4")
    b = RANDOM.integers(-9, 9, (50, 21)).astype("f4")
    c = np.zeros((37, 21), "f4")
    tiled_matmul[(2, 3), (TILE, TILE)](a, b, c)
    np.testing.assert_array_equal(c, a @ b)


def test_reduction_in_dynamic_shared_memory(default_device):
    @cuda.jit
    def reduce_sum(values, result):
        partial = cuda.shared.array(0, np.int64)
        thread = cuda.threadIdx.x
        partial[thread] = 0
        for i in range(cuda.grid(1), len(values), cuda.gridsize(1)):
            partial[thread] += values[i]
        stride = cuda.blockDim.x // 2
        while stride:
            cuda.syncthreads()
            if thread < stride:
                partial[thread] += partial[thread + stride]
            stride //= 2
        if thread == 0:
            cuda.atomic.add(result, 0, partial[0])

    values = RANDOM.integers(-(2**40), 2**40, 5000)
    result = np.zeros(1, np.int64)
    reduce_sum[7, 128, 0, 1024](values, result)
    assert result[0] == values.sum()


def test_atomics(default_device):
    @cuda.jit
    def apply_atomics(values, floats, integers, unsigned):
        i = cuda.grid(1)
        cuda.atomic.max(floats, 0, values[i])
        cuda.atomic.nanmin(floats, 1, values[i])
        cuda.atomic.sub(floats, 2, 0.5)
        cuda.atomic.add(integers, i % 3, 1)
        cuda.atomic.xor(integers, 3, int32(i * i))
        cuda.atomic.add(integers, 4, cuda.atomic.cas(integers, 5, 0, 7) == 0)
        cuda.atomic.inc(unsigned, 0, 9)

    values = RANDOM.normal(size=333)
    floats = np.zeros(3)
    integers = np.zeros(6, "i4")
    unsigned = np.zeros(1, "u4")
    apply_atomics[3, 111](values, floats, integers, unsigned)
    assert floats.tolist() == [values.max(), values.min(), -166.5]
    assert integers.tolist() == [111, 111, 111, np.bitwise_xor.reduce(np.arange(333) ** 2), 1, 7]
    assert unsigned[0] == 3


def test_warp_and_block_votes(default_device):
    @cuda.jit
    def record_votes(out):
        thread = cuda.threadIdx.x
        full_mask = 0xFFFFFFFF
        accumulator = float(thread)
        for stride in (16, 8, 4, 2, 1):
            accumulator += cuda.shfl_xor_sync(full_mask, accumulator, stride)
        cuda.syncwarp()
        out[thread, 0] = accumulator
        out[thread, 1] = cuda.popc(cuda.ballot_sync(full_mask, thread % 3 == 0))
        out[thread, 2] = cuda.syncthreads_count(int32(thread > 9))
        out[thread, 3] = cuda.match_any_sync(full_mask, thread // 4) & full_mask
        out[thread, 4] = cuda.ffs(thread) + cuda.clz(cuda.laneid) + cuda.warpsize

    out = np.zeros((64, 5), np.int64)
    record_votes[1, 64](out)
    assert out[40].tolist() == [sum(range(32, 64)), 11, 54, 0xF00, 4 + 28 + 32]


@cuda.jit
def sum_three_shared_values(x, out):
    values = cuda.shared.array(0, float32)
    values[cuda.threadIdx.x] = x[cuda.threadIdx.x]
    cuda.syncthreads()
    out[cuda.threadIdx.x] = values[0] + values[1] + values[2]


def test_a_load_that_the_compiler_widens_is_checked_only_where_it_is_used():
    x = np.float32([1, 2, 4])
    out = np.zeros(3, np.float32)
    with tc.simulate():
        assert "ld.shared.v4" in tc.inspect(sum_three_shared_values, x, out).ptx
        tc.launch(sum_three_shared_values, 1, 3, x, out, shared=12)
        assert out.tolist() == [7] * 3
        with pytest.raises(errors.OutOfBoundsError):
            tc.launch(sum_three_shared_values, 1, 2, x, out, shared=8)


def test_grid_barrier(default_device):
    @cuda.jit
    def reverse_rows(rows):
        column = cuda.grid(1)
        grid = cuda.cg.this_grid()
        for row in range(1, len(rows)):
            rows[row, column] = rows[row - 1, rows.shape[1] - 1 - column] + column
            grid.sync()

    rows, expected = np.zeros((2, 6, 1280), np.int32)
    reverse_rows[20, 64](rows)
    for row in range(1, 6):
        expected[row] = expected[row - 1, ::-1] + np.arange(1280)
    np.testing.assert_array_equal(rows, expected)


PRIMES = np.array([2, 3, 5, 7, 11], np.int16)


@cuda.jit(device=True)
def compute_fibonacci(n):
    previous = 1
    current = 0
    for _ in range(n):
        previous, current = current, previous + current
    return current


def test_local_and_constant_arrays_and_device_functions(default_device):
    @cuda.jit
    def kernel(order, out):
        thread = cuda.threadIdx.x
        local_values = cuda.local.array(5, np.int64)
        primes = cuda.const.array_like(PRIMES)
        for i in range(5):
            local_values[order[i]] = primes[i] * thread
        out[thread] = local_values[thread % 5] + compute_fibonacci(thread)

    out = np.zeros(12, np.int64)
    kernel[1, 12](np.arange(5)[::-1].copy(), out)
    thread = np.arange(12)
    np.testing.assert_array_equal(out, PRIMES[4 - thread % 5] * thread + [0, 1, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89])


def _evaluate_math_functions(x, out):
    out[0] = math.sin(x)
    out[1] = math.cos(x * x * x)
    out[2] = math.tan(x)
    out[3] = math.exp(x / 8)
    out[4] = math.log(x)
    out[5] = math.sqrt(x)
    out[6] = math.pow(x, x / 64)
    out[7] = math.tanh(x / 16)
    out[8] = math.atan2(x, 3)
    out[9] = math.erf(x / 32)
    out[10] = math.lgamma(x + 3)
    out[11] = math.hypot(x, 2)
    out[12] = math.fmod(x, 0.75)
    out[13] = math.floor(x)
    out[14] = round(x)
    out[15] = x // 0.25
    out[16] = math.log1p(x)
    out[17] = math.asinh(x)
    out[18] = math.sin(x * 2.0**70)
    out[19] = abs(cmath.exp(x * 1j) + 2)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-6), ("f8", 2e-15)])
def test_libdevice_functions(default_device, dtype, tolerance):
    evaluate_on_device = cuda.jit(device=True)(_evaluate_math_functions)

    @cuda.jit
    def kernel(values, out):
        evaluate_on_device(values[cuda.threadIdx.x], out[cuda.threadIdx.x])

    values = (RANDOM.integers(1, 256, 64) / 4).astype(dtype)
    out, expected = np.zeros((2, 64, 20))
    kernel[1, 64](values, out)
    for x, row in zip(values.tolist(), expected, strict=True):
        _evaluate_math_functions(x, row)
    np.testing.assert_allclose(out, expected, rtol=tolerance)


def test_random_numbers_match_the_host(default_device):
    @cuda.jit
    def fill_random(states, out):
        for i in range(out.shape[1]):
            out[cuda.grid(1), i] = cuda_random.xoroshiro128p_uniform_float32(states, cuda.grid(1))

    states = np.empty(40, cuda_random.xoroshiro128p_dtype)
    out = np.zeros((40, 3), "f4")
    cuda_random.init_xoroshiro128p_states_cpu(states, 1, 0)
    host_states = states.copy()
    fill_random[2, 20](states, out)
    assert out.tolist() == [
        [cuda_random.xoroshiro128p_uniform_float32(host_states, thread) for _ in range(3)] for thread in range(40)
    ]


def test_half_precision(default_device):
    @cuda.jit
    def kernel(x, out):
        thread = cuda.threadIdx.x
        out[thread] = cuda.fp16.hmax(x[thread] * x[thread], x[thread]) - x[0]

    x = RANDOM.normal(size=32).astype("f2")
    out = np.zeros(32, "f2")
    kernel[1, 32](x, out)
    np.testing.assert_array_equal(out, np.maximum(x * x, x) - x[0])


def test_print_output_is_in_block_order(capsys):
    @cuda.jit
    def print_block_index():
        if cuda.threadIdx.x == 1:
            print("block", cuda.blockIdx.x, -1.5, cuda.blockIdx.x > 0)

    with tc.simulate():
        print_block_index[50, 2]()
    assert capsys.readouterr().out.splitlines() == [f"block {i} -1.500000 {i > 0}" for i in range(50)]


@cuda.jit(device=True)
def read_next(tile, thread):
    return tile[(thread + 1) % 64]


@cuda.jit
def rotate_without_barrier(values):
    tile = cuda.shared.array(64, float32)
    thread = cuda.threadIdx.x
    tile[thread] = values[thread]
    values[thread] = read_next(tile, thread)


def test_error_reports_the_python_source_lines():
    with tc.simulate(), pytest.raises(errors.RaceError) as caught:
        rotate_without_barrier[1, 64](np.arange(64, dtype="f4"))
    error = caught.value
    first_line = inspect.getsourcelines(read_next.py_func)[1]
    assert (error.kernel, error.file, error.line) == ("rotate_without_barrier", __file__, first_line + 2)
    assert "return tile[(thread + 1) % 64]" in str(error)
    assert "values[thread] = read_next(tile, thread)" in str(error)
