"""`tc.load_kernel`, on the GPU or the simulator."""

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_array_equal

import tensorcore as tc
from tensorcore.dtypes import bfloat16
from tensorcore.simulator.errors import OutOfBoundsError, RaceError, UnsupportedInstructionError

CPP = r"""
extern "C" __global__ void axpy(float a, const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n)
        y[i] += a * x[i];
}

namespace demo {
template <typename T> __global__ void reverse(T* values) {
    extern __shared__ __align__(8) char memory[];
    T* tile = reinterpret_cast<T*>(memory);
    tile[threadIdx.x] = values[threadIdx.x];
    __syncthreads();
    values[threadIdx.x] = tile[blockDim.x - 1 - threadIdx.x];
}
}

struct Affine { char sign; double scale; };
__global__ void mix(bool flag, short count, Affine affine, long long offset, double factor, int* unused, double* out) {
    out[0] = flag;
    out[1] = count;
    out[2] = affine.sign * affine.scale;
    out[3] = offset;
    out[4] = factor;
    out[5] = unused == nullptr;
}

__global__ void rotate(int* values) {
    __shared__ int tile[64];
    tile[threadIdx.x] = values[threadIdx.x];
    values[threadIdx.x] = tile[(threadIdx.x + 1) % 64];
}
"""

PTX = """// Two kernels { in one module
.version 8.0
.target sm_75
.address_size 64

.visible .entry clear(.param .u64 out)
{
    .reg .b64 %rd<2>;
    ld.param.u64 %rd1, [out];
    st.global.u32 [%rd1], 0;
    ret;
}

.visible .entry fill(
    .param .u64 .ptr .global .align 4 out, /* one word for each thread */
    .param .s32 value
)
{
    .reg .b32 %r<3>;
    .reg .b64 %rd<3>;
    ld.param.u64 %rd1, [out];
    ld.param.s32 %r1, [value];
    mov.u32 %r2, %tid.x;
    mad.wide.u32 %rd2, %r2, 4, %rd1;

    // the store
    st.global.u32 [%rd2], %r1;
    ret;
}
"""

TMA_CPP = r"""
struct __align__(128) TensorMap { char bytes[128]; };

__global__ void store_box(int value, const __grid_constant__ TensorMap map) {
    __shared__ __align__(128) int box[8][8];
    for (int i = 0; i < 64; i++) box[i / 8][i % 8] = value + i;
    unsigned address = __cvta_generic_to_shared(box);
    asm volatile("fence.proxy.async;" ::: "memory");
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {8, 0}], [%1];"
                 :: "l"(&map), "r"(address) : "memory");
    asm volatile("cp.async.bulk.commit_group;");
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}
"""


def get_line_number(source, text):
    return source[: source.index(text)].count("\n") + 1


def test_cpp_numbers_take_the_types_of_their_parameters(default_device):
    x = np.arange(100, dtype=np.float32)
    y = np.ones(100, np.float32)
    axpy = tc.load_kernel(CPP, "axpy")
    tc.launch(axpy, 2, 64, 2, x, y, 100)
    tc.launch(axpy, 2, 64, 0.5, x, y, np.int64(50))
    assert_array_equal(y, 1 + 2 * x + 0.5 * x * (x < 50))


def test_a_template_in_a_namespace_with_dynamic_shared_memory(default_device):
    values = np.arange(96.0)
    tc.launch(tc.load_kernel(CPP, "demo::reverse<double>"), 1, 96, values, shared=values.nbytes)
    assert_array_equal(values, np.arange(96.0)[::-1])


def test_small_integers_structs_and_null_pointers(default_device):
    affine = np.array((-3, 1.5), np.dtype([("sign", "i1"), ("scale", "f8")], align=True))[()]
    out = np.zeros(6)
    tc.launch(tc.load_kernel(CPP, "mix"), 1, 1, True, -7, affine, -(2**40), 0.1, None, out)
    assert_array_equal(out, [1, -7, -4.5, -(2**40), 0.1, 1])


def test_16_bit_floats(default_device):
    source = """
    #include <cstdint>
    #include <float.h>
    #include <limits.h>
    #include <stdio.h>
    #include <cuda.h>
    #include <cuda_runtime.h>
    #include <cuda_bf16.h>
    #include <cuda_fp16.h>
    static_assert(sizeof(uint16_t) == sizeof(__half) && sizeof(CUtensorMap) == 128 && INT_MAX < FLT_MAX);
    __global__ void add(__half a, __nv_bfloat16 b, float* out) { *out = __half2float(a) + __bfloat162float(b); }
    """
    add = tc.load_kernel(source, "add")
    out = np.zeros(1, np.float32)
    tc.launch(add, 1, 1, np.float16(1.5), bfloat16.type(256), out)
    assert out[0] == 257.5
    with pytest.raises(TypeError, match=r"argument 0 of add: .* pass a NumPy float16"):
        tc.launch(add, 1, 1, 1.5, bfloat16.type(256), out)


@pytest.mark.parametrize("kernel_arch", ["sm_90a"], indirect=True)
def test_a_tensor_map_is_passed_by_value(kernel_arch):
    out = np.zeros((8, 16), np.int32)
    tc.launch(tc.load_kernel(TMA_CPP, "store_box"), 1, 1, 100, tc.TensorMap(out, (8, 8)))
    assert_array_equal(out, np.hstack([np.zeros((8, 8)), 100 + np.arange(64).reshape(8, 8)]))


def test_each_kernel_of_a_ptx_module(default_device):
    out = np.zeros(40, np.int32)
    tc.launch(tc.load_kernel(PTX, "fill"), 1, 33, out, -5)
    tc.launch(tc.load_kernel(PTX, "clear"), 1, 1, out)
    assert_array_equal(out, [0] + [-5] * 32 + [0] * 7)


@pytest.mark.gpu
def test_device_arrays_are_passed_by_address():
    import cupy

    out = cupy.zeros(8, np.int32)
    for value, start in (1, 0), (2, 4):
        tc.launch(tc.load_kernel(PTX, "fill"), 1, 3, out[start:], value)
    assert_array_equal(out.get(), [1, 1, 1, 0, 2, 2, 2, 0])


@pytest.mark.parametrize(("source", "name", "argument_count"), [(PTX, "fill", 2), (CPP, "rotate", 1)], ids=["ptx", "c"])
def test_machine_code_compiles_with_no_gpu(source, name, argument_count):
    arguments = (np.zeros(1, np.int32), 1)[:argument_count]
    assert "STG.E" in tc.inspect(tc.load_kernel(source, name), *arguments, gpu="a100").instructions


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ((np.zeros(1),), TypeError, "fill takes 2 arguments, not 1"),
        ((np.zeros(1), 1.5), TypeError, "argument 1 of fill: the parameter is an integer"),
        ((np.zeros(1), 2**32), OverflowError, "does not fit in 32 bits"),
        ((np.zeros(1), np.zeros(1)), TypeError, "has 4 bytes, and a pointer has 8"),
        ((np.zeros(8)[::2], 1), TypeError, "must be contiguous"),
        (([0], 1), TypeError, "not list"),
    ],
)
def test_invalid_arguments_are_rejected(default_device, arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        tc.launch(tc.load_kernel(PTX, "fill"), 1, 1, *arguments)


def test_invalid_sources_are_rejected(default_device):
    with pytest.raises(ValueError, match="no kernel named 'other'; its kernels are: clear, fill"):
        tc.load_kernel(PTX, "other")
    with pytest.raises(ValueError, match='"other" is undefined'):
        tc.load_kernel(CPP, "other")
    with pytest.raises(ValueError, match=r'\(2\): error: identifier "missing" is undefined'):
        tc.load_kernel("\n__global__ void broken() { missing(); }", "broken")


@pytest.mark.parametrize(
    ("source", "name", "arguments", "error_type", "text"),
    [
        (CPP, "axpy", (1, np.zeros(64, "f4"), np.zeros(63, "f4"), 64), OutOfBoundsError, "y[i] += a * x[i];"),
        (CPP, "rotate", (np.arange(64, dtype="i4"),), RaceError, "values[threadIdx.x] = tile[(threadIdx.x + 1) % 64];"),
        (PTX, "fill", (np.zeros(63, "i4"), 1), OutOfBoundsError, "st.global.u32 [%rd2], %r1;"),
    ],
    ids=["c", "race", "ptx"],
)
def test_a_fault_names_its_source_line(source, name, arguments, error_type, text):
    with tc.simulate(), pytest.raises(error_type) as caught:
        tc.launch(tc.load_kernel(source, name), 1, 64, *arguments)
    assert (caught.value.kernel, caught.value.line) == (name, get_line_number(source, text))
    assert text in str(caught.value)


def test_an_unsupported_instruction_is_named():
    source = PTX.replace("mov.u32 %r2, %tid.x;", "vabsdiff.u32.u32.u32 %r2, %r1, %r1;")
    line_number = get_line_number(source, "vabsdiff")
    with tc.simulate(), pytest.raises(UnsupportedInstructionError, match=f"line {line_number}: vabsdiff"):
        tc.launch(tc.load_kernel(source, "fill"), 1, 1, np.zeros(1, "i4"), 1)


def test_a_triton_kernel(default_device, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    triton = pytest.importorskip("triton")
    import triton.language as tl
    from triton.backends.compiler import GPUTarget

    @triton.jit
    def scale(x, factor, n):
        index = tl.program_id(0) * 128 + tl.arange(0, 128)
        tl.store(x + index, factor * tl.load(x + index, index < n), index < n)

    source = triton.compiler.ASTSource(scale, {"x": "*fp32", "factor": "fp32", "n": "i32"})
    compiled = triton.compile(source, target=GPUTarget("cuda", 80, 32))
    kernel = tc.load_kernel(compiled.asm["ptx"], "scale")
    x = np.arange(200, dtype=np.float32)
    tc.launch(kernel, 2, 32 * compiled.metadata.num_warps, x, 3, 200, None, None)
    assert_array_equal(x, 3 * np.arange(200))
    with tc.simulate(), pytest.raises(OutOfBoundsError, match=r"tl\.store\(x \+ index") as caught:
        tc.launch(kernel, 2, 32 * compiled.metadata.num_warps, x, 3.0, 201, None, None)
    assert caught.value.file == __file__


@pytest.mark.exhaustive
def test_a_triton_kernel_with_its_own_tensor_maps(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    triton = pytest.importorskip("triton")
    import triton.language as tl
    from triton.backends.compiler import GPUTarget

    @triton.jit
    def subtract_row_maximum(x, row_count):
        descriptor = tl.make_tensor_descriptor(x, [row_count, 64], [64, 1], [64, 64])
        rows = descriptor.load([tl.program_id(0) * 64, 0])
        descriptor.store([tl.program_id(0) * 64, 0], rows - tl.max(rows, 1)[:, None])

    source = triton.compiler.ASTSource(subtract_row_maximum, {"x": "*fp16", "row_count": "i32"})
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    kernel = tc.load_kernel(compiled.asm["ptx"], "subtract_row_maximum")
    x = np.random.default_rng(0).integers(-99, 99, (100, 64)).astype(np.float16)
    expected = x - x.max(1, keepdims=True)
    with tc.simulate():
        scratch = cuda.device_array(2 * compiled.metadata.global_scratch_size, np.uint8)
        tc.launch(kernel, 2, 32 * compiled.metadata.num_warps, x, 100, scratch, None, shared=compiled.metadata.shared)
    assert_array_equal(x, expected)
