import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numba import cuda, float32, types

import tensorcore as tc
from tensorcore import ptx
from tensorcore.dtypes import bfloat16
from tensorcore.jit import compiler
from tensorcore.kernels.epilogue.activations import get_activation
from tensorcore.kernels.indexing import fast_divmod, make_fast_divmod

tanh = get_activation("tanh", np.dtype(np.float32))


@cuda.jit
def accumulate_in_loops(out, start, stop, step):
    registers = cuda.local.array((8, 16), float32)
    for i in ptx.unroll(8):
        for j in ptx.unroll(16):
            registers[i, j] = 0
    for k in ptx.loop(start, stop, step):
        if k == 7:
            continue
        if k > 40:
            break
        for i in ptx.unroll(8):
            for j in ptx.unroll(16):
                if j != i:
                    registers[i, j] += float32(k * j)
    for i in ptx.unroll(8):
        for j in ptx.unroll(16):
            out[i, j] = registers[i, j]


@given(st.integers(-5, 10), st.integers(-5, 60), st.integers(1, 9))
def test_loops_run_as_range_does(default_device, start, stop, step):
    out = np.full((8, 16), np.nan, np.float32)
    tc.launch(accumulate_in_loops, 1, 1, out, start, stop, step)
    index_sum = sum(k for k in range(start, min(stop, 41), step) if k != 7)
    np.testing.assert_array_equal(out, index_sum * np.arange(16) * (1 - np.eye(8, 16)))


@cuda.jit
def index_tuple_before_loop(out, factors):
    for i in ptx.unroll(3):
        factor = factors[i]
        for j in ptx.unroll(4):
            out[i, j] = factor * j


def test_a_loop_can_follow_a_tuple_with_a_variable_index(default_device):
    out = np.zeros((3, 4), np.int64)
    tc.launch(index_tuple_before_loop, 1, 1, out, (2, 3, 5))
    np.testing.assert_array_equal(out, np.outer([2, 3, 5], np.arange(4)))


def test_an_unrolled_array_stays_in_registers():
    request = compiler.CompileRequest(accumulate_in_loops, (types.float32[:, ::1], *[types.int64] * 3), "sm_75", "ptx")
    assert b".local" not in compiler.compile_kernel(request).code


@cuda.jit
def convert_elements(x, f16_values, bf16_values, round_trips, tanh_values):
    i = cuda.grid(1)
    f16_values[i] = ptx.narrow(x[i], f16_values)
    bf16_values[i] = ptx.narrow(x[i], bf16_values)
    round_trips[0, i] = ptx.widen(f16_values[i])
    round_trips[1, i] = ptx.widen(bf16_values[i])
    tanh_values[i] = tanh(x[i])


def test_conversions_round_as_numpy_does_and_tanh_is_close(default_device):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal(4096) * 10 ** rng.uniform(-8, 4, 4096)).astype(np.float32)
    x[:7] = np.nan, np.inf, -np.inf, 0, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11
    round_trips = np.zeros((2, len(x)), np.float32)
    tanh_values = np.zeros_like(x)
    tc.launch(
        convert_elements, 16, 256, x, np.zeros(len(x), np.float16), np.zeros(len(x), bfloat16), round_trips, tanh_values
    )
    np.testing.assert_array_equal(round_trips, [x.astype(dtype).astype(np.float32) for dtype in (np.float16, bfloat16)])
    np.testing.assert_allclose(tanh_values, np.tanh(x.astype(float)), rtol=1e-6)


@cuda.jit
def divide_elements(dividends, divisor, out):
    out[0, cuda.threadIdx.x], out[1, cuda.threadIdx.x] = fast_divmod(dividends[cuda.threadIdx.x], divisor)


@given(st.integers(1, 2**31 - 1) | st.integers(1, 300))
def test_division_by_a_reciprocal_is_exact(default_device, value):
    int32_max = 2**31 - 1
    dividends = np.array([0, value - 1, value, int32_max // value * value - 1, int32_max], np.int32)
    out = np.zeros((2, 5), np.int32)
    tc.launch(divide_elements, 1, 5, dividends, make_fast_divmod(value), out)
    np.testing.assert_array_equal(out, np.divmod(dividends, value))
