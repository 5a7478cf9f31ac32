import re

import ml_dtypes
import numpy as np
import pytest
from numba import TypingError, cuda, float32, int32
from numba.cuda.types import bfloat16, float16, int8

import tensorcore as tc
from tensorcore import ptx, wmma
from tensorcore.jit import frontend

TYPES = {
    "f16": (np.float16, float16, np.float32, float32),
    "f16 accumulator": (np.float16, float16, np.float16, float16),
    "bf16": (ml_dtypes.bfloat16, bfloat16, np.float32, float32),
    "tf32": (np.float32, float32, np.float32, float32),
    "s8": (np.int8, int8, np.int32, int32),
}


def make_small_integers(shape, dtype, order="C"):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype, order=order)


def make_gemm_kernel(m=16, n=16, k=16, operand=float16, accumulator_type=float32, orders=(wmma.row_major,) * 3):
    a_order, b_order, c_order = orders

    @cuda.jit
    def gemm(a, b, c):
        row = cuda.blockIdx.y * m
        column = cuda.blockIdx.x * n
        a_fragment = wmma.fragment(wmma.matrix_a, m, n, k, operand, a_order)
        b_fragment = wmma.fragment(wmma.matrix_b, m, n, k, operand, b_order)
        accumulator = wmma.fragment(wmma.accumulator, m, n, k, accumulator_type)
        wmma.load_matrix_sync(accumulator, c[row:, column:], order=c_order)
        for k_start in range(0, a.shape[1], k):
            wmma.load_matrix_sync(a_fragment, a[row:, k_start:])
            wmma.load_matrix_sync(b_fragment, b[k_start:, column:])
            wmma.mma_sync(accumulator, a_fragment, b_fragment, accumulator)
        wmma.store_matrix_sync(c[row:, column:], accumulator, order=c_order)

    return gemm


@pytest.mark.parametrize(
    ("shape", "type_name", "orders"),
    [
        ((16, 16, 16), "f16", "CFC"),
        ((32, 8, 16), "f16", "FCF"),
        ((8, 32, 16), "f16 accumulator", "CCC"),
        ((32, 8, 16), "bf16", "FFC"),
        ((16, 16, 8), "tf32", "CFF"),
        ((8, 32, 16), "s8", "CFC"),
    ],
)
def test_each_shape_type_and_order(default_device, shape, type_name, orders):
    dtype, operand, accumulator_dtype, accumulator_type = TYPES[type_name]
    a = make_small_integers((64, 32), dtype, orders[0])
    b = make_small_integers((32, 96), dtype, orders[1])
    c = make_small_integers((64, 96), accumulator_dtype, orders[2])
    expected = a.astype(float) @ b.astype(float) + c
    kernel = make_gemm_kernel(
        *shape, operand, accumulator_type, [wmma.row_major if order == "C" else wmma.col_major for order in orders]
    )
    tc.launch(kernel, (96 // shape[1], 64 // shape[0]), 32, a, b, c)
    np.testing.assert_array_equal(c, expected)


@cuda.jit
def multiply_through_shared(a, b, c):
    """relu(1 + a @ b.T) for a 32×16 and b 16×16, with explicit strides as in C++."""
    tile = cuda.shared.array((32, 24), float16, alignment=32)
    for column in range(16):
        tile[cuda.threadIdx.x, column] = a[cuda.threadIdx.x, column]
    cuda.syncthreads()
    a_fragment = wmma.fragment(wmma.matrix_a, 16, 16, 16, float16, wmma.row_major)
    b_fragment = wmma.fragment(wmma.matrix_b, 16, 16, 16, np.float16, "col_major")
    accumulator = wmma.fragment(wmma.accumulator, 16, 16, 16, float32, count=(2, 1))
    wmma.fill_fragment(accumulator, 1)
    wmma.load_matrix_sync(b_fragment, b, 16)
    for i in ptx.unroll(2):
        wmma.load_matrix_sync(a_fragment, tile[16 * i :])
        wmma.mma_sync(accumulator[i, 0], a_fragment, b_fragment, accumulator[i, 0])
        for element_index in ptx.unroll(len(accumulator[i, 0])):
            accumulator[i, 0, element_index] = max(accumulator[i, 0, element_index], float32(0))
        wmma.store_matrix_sync(c[256 * i :], accumulator[i, 0], 16, wmma.mem_row_major)


def make_shared_arguments():
    return (
        make_small_integers((32, 16), np.float16),
        make_small_integers((16, 16), np.float16),
        np.full(512, np.nan, np.float32),
    )


@pytest.mark.filterwarnings("ignore:.*(Grid size|Host array)")
def test_plain_launch_with_shared_memory_and_arrays_of_fragments(default_device):
    a, b, c = make_shared_arguments()
    multiply_through_shared[1, 32](a, b, c)
    np.testing.assert_array_equal(c.reshape(32, 16), np.maximum(a @ b.T + 1, 0))


def test_a_kernel_links_with_line_information(default_device):
    a, b, c = make_shared_arguments()
    tc.launch(cuda.jit(lineinfo=True)(multiply_through_shared.py_func), 1, 32, a, b, c)
    np.testing.assert_array_equal(c.reshape(32, 16), np.maximum(a @ b.T + 1, 0))


def test_instructions_are_inlined_and_fragments_stay_in_registers():
    inspection = tc.inspect(multiply_through_shared, *make_shared_arguments(), gpu="a100")
    assert "wmma.mma.sync" in inspection.ptx
    assert inspection.instructions["HMMA.16816.F32"] == 4
    assert "CALL" not in inspection.sass
    assert "LDSM" in inspection.sass
    assert "isspacep" not in inspection.ptx
    assert (inspection.spills, inspection.stack, inspection.shared) == (0, 0, 32 * 24 * 2)
    assert f"sm_80: {inspection.registers} registers, 0 spills" in str(inspection)
    assert frontend.translate_kernel(
        multiply_through_shared, inspection.request.signature
    ).compute_digest()  # It can be cached.


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*(Grid size|Host array)")
def test_numba_inlines_the_instructions_too():
    multiply_through_shared[1, 32](*make_shared_arguments())
    [code] = multiply_through_shared.inspect_lto_ptx().values()
    assert "wmma.mma.sync" in code
    assert "call" not in code


def test_a_matrix_in_the_wrong_order_stops_the_kernel():
    a = make_small_integers((16, 16), np.float16)
    c = np.zeros((16, 16), np.float32)
    with tc.simulate(), pytest.raises(tc.simulator.SimulationError, match=r"(?s)trap.*load_matrix_sync\(a_fragment"):
        tc.launch(make_gemm_kernel(), 1, 32, a, a.T, c)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("wmma.mma_sync(c, b, a, c)", "one matrix_a fragment as `a`, not fragment(matrix_b, 16, 16, 16, float16"),
        ("wmma.mma_sync(c, a, wmma.fragment('matrix_b', 32, 8, 16, float16, 'row_major'), c)", "of one shape"),
        ("wmma.mma_sync(c, a, wmma.fragment('matrix_b', 16, 16, 16, int8, 'row_major'), c)", "operands of one type"),
        ("d = wmma.fragment('accumulator', 16, 16, 16, int32); wmma.mma_sync(d, a, b, d)", "in f16 or f32"),
        ("wmma.load_matrix_sync(a, memory)", "needs an array of float16"),
        ("wmma.load_matrix_sync(c, memory[0])", "needs an integer stride"),
        ("wmma.store_matrix_sync(memory, a)", "takes one accumulator fragment"),
        ("wmma.store_matrix_sync(memory, c, wmma.col_major)", "pass the order by name"),
        ("wmma.fragment(wmma.matrix_a, 16, 16, 32, float16, wmma.row_major)", "not (16, 16, 32)"),
        ("wmma.fragment(wmma.matrix_a, 16, 16, 16, float16)", "must be row_major or col_major"),
        ("wmma.fragment(wmma.accumulator, len(memory), 16, 16, float32)", "`m` must be a compile-time constant"),
    ],
)
def test_invalid_calls_are_reported_at_compile_time(line, message):
    source = f"""def invalid_kernel(memory):
        a = wmma.fragment(wmma.matrix_a, 16, 16, 16, float16, wmma.row_major)
        b = wmma.fragment(wmma.matrix_b, 16, 16, 16, float16, wmma.row_major)
        c = wmma.fragment(wmma.accumulator, 16, 16, 16, float32)
        {line}"""
    names = dict(globals())
    exec(source, names)
    with pytest.raises(TypingError, match=re.escape(message)):
        str(tc.inspect(cuda.jit(names["invalid_kernel"]), np.zeros((16, 16), np.float32)).ptx)
