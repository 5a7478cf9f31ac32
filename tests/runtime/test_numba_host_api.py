"""Programs written for plain Numba, inside `tc.simulate()`. PYTEST_DONT_REWRITE, since a kernel here asserts."""

import contextvars
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import cuda
from numba.cuda import random as cuda_random
from numpy.testing import assert_array_equal

import tensorcore as tc
from tensorcore.simulator.errors import LaunchError, OutOfBoundsError, SimulationError, TrapError

pytestmark = pytest.mark.filterwarnings("ignore:.*(Grid size|Host array)")


@pytest.fixture(autouse=True)
def simulate_h100():
    with tc.simulate():
        yield


@cuda.jit
def add(a, b, out):
    i = cuda.grid(1)
    if i < len(out):
        out[i] = a[i] + b[i]


def test_a_signature_converts_numbers_and_rejects_other_arrays():
    @cuda.jit(["void(float64[:], float32)", "void(int64[::1], int32)"])
    def fill(out, value):
        out[0] = value

    floats = np.zeros(1)
    integers = np.zeros(1, np.int64)
    fill[1, 1](floats, 0.1)
    fill[1, 1](integers, 2**32 + 2)
    assert (floats[0], integers[0]) == (float(np.float32(0.1)), 2)
    for arguments in (np.zeros(1, "f4"), 1), (np.zeros((1, 1)), 1), (floats,), (1, 1):
        with pytest.raises(TypeError, match=r"No matching definition|fit no signature of fill"):
            fill[1, 1](*arguments)


def make_halving_kernel(signature):
    half = cuda.jit(signature, device=True)(lambda x: x / 2)

    @cuda.jit
    def kernel(out):
        out[0] = half(out[0])

    return kernel


def test_a_device_functions_signature_converts_its_arguments():
    kernels = [make_halving_kernel("int32(int32)"), make_halving_kernel("float32(float32)")]
    out = np.full((2, 1), 7.5)
    for kernel, row in zip(kernels, out, strict=True):
        kernel[1, 1](row)
    assert_array_equal(out, [[3], [3.75]])


@pytest.mark.parametrize(("size", "thread_count"), [(1000, 0), (70, 33), (0, 0)])
def test_forall(size, thread_count):
    a = np.arange(size, dtype="f4")
    out = np.zeros(size, "f4")
    add.forall(size, thread_count)(a, a, out)
    assert_array_equal(out, 2 * a)


def test_device_arrays_are_copies():
    host = np.arange(50, dtype="f4")
    stream = cuda.stream()
    with stream.auto_synchronize():
        a = cuda.to_device(host, stream)
        b = cuda.device_array_like(host)
        out = cuda.device_array(50, np.float32)
        assert np.isnan(out.copy_to_host()).all()
        b.copy_to_device(host + 1)
        host[:] = 0
        add[2, 32, stream](a, b, out)
    cuda.synchronize()
    assert type(out.copy_to_host()) is np.ndarray
    assert out.copy_to_host(host) is host
    assert_array_equal(host, 2 * np.arange(50) + 1)


def test_sectors_do_not_depend_on_the_host_address():
    memory = np.zeros(40, "f4")
    counts = set()
    for start in 0, 4:
        with tc.simulate(count=True) as simulation:
            add[1, 32](*[memory[start : start + 32]] * 3)
        counts.add(simulation.launches[0][1].global_store_sectors)
    assert counts == {4}


def test_assert_stops_a_kernel_built_for_debugging():
    @cuda.jit(debug=True, opt=False)
    def check(values):
        assert values[cuda.grid(1)] >= 0

    check[2, 4](np.arange(8))
    with pytest.raises(TrapError, match=r"assert values\[cuda.grid\(1\)\] >= 0") as caught:
        check[2, 4](5 - np.arange(8))
    assert (caught.value.block, caught.value.thread) == ((1, 0, 0), (2, 0, 0))
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert isinstance(error, AssertionError)
        assert (error.file, str(error)) == (__file__, str(caught.value))


def test_a_declared_signature_keeps_the_globals_of_its_definition():
    kernels = []
    for factor in 2, 3:

        @cuda.jit("void(int64[:])")
        def scale(values):
            values[0] *= factor  # noqa: B023

        kernels.append(scale)
    actual = np.ones((2, 1), np.int64)
    for kernel, row in zip(kernels, actual, strict=True):
        kernel[1, 1](row)
    assert_array_equal(actual, [[2], [3]])


def test_a_declared_layout_is_enforced():
    @cuda.jit("void(float64[::1, :])")
    def mark(matrix):
        matrix[1, 0] = 1

    matrix = np.zeros((3, 2), order="F")
    mark[1, 1](matrix)
    assert_array_equal(matrix, [[0, 0], [1, 0], [0, 0]])
    with pytest.raises(TypeError, match="fit no signature"):
        mark[1, 1](np.zeros((3, 2)))


def test_a_device_array_is_captured_by_address():
    table = cuda.to_device(np.array([1.0, 0.0]))

    @cuda.jit
    def look_up(out):
        out[0] = table[0]
        table[1] += 1

    out = np.zeros(1)
    look_up[1, 1](out)
    table[0] = 5
    look_up[1, 1](out)
    assert (out[0], table[1]) == (5, 2)


def test_a_device_array_is_numbas_and_numpys():
    matrix = cuda.to_device(np.arange(6.0).reshape(2, 3))
    assert isinstance(matrix, cuda.devicearray.DeviceNDArray)
    assert (matrix.sum(), type(matrix + 1), matrix.alloc_size) == (15, np.ndarray, 48)
    row = cuda.as_cuda_array(matrix[1])
    add[1, 32](row, row, row)
    assert_array_equal(matrix.copy_to_host(), [[0, 1, 2], [6, 8, 10]])
    assert [part.copy_to_host().tolist() for part in row.split(2)] == [[6, 8], [10]]
    assert not np.shares_memory(matrix.T, matrix)
    assert_array_equal(matrix.T.copy_to_host(), [[0, 6], [1, 8], [2, 10]])
    with pytest.raises(TypeError, match="incompatible dtype"):
        matrix.copy_to_device(np.zeros((2, 3), np.float32))


def test_an_operation_on_device_arrays_returns_one():
    matrix = np.arange(4, dtype=np.float32).reshape(2, 2)
    assert_array_equal(tc.matmul(matrix, cuda.to_device(matrix), algorithm="naive").copy_to_host(), matrix @ matrix)
    assert type(tc.matmul(matrix, matrix, algorithm="naive")) is np.ndarray


def test_device_memory_is_freed_with_its_last_view():
    context = cuda.current_context()
    array = cuda.device_array(1 << 20, np.uint8)
    view = cuda.as_cuda_array(array[8:])
    allocation = weakref.ref(array.gpu_data)
    del array
    free_bytes = context.get_memory_info().free
    assert allocation() is not None
    del view
    context.deallocations.clear()
    context.memory_manager.deallocations.clear()
    assert allocation() is None
    assert context.get_memory_info().free >= free_bytes + (1 << 20)
    with pytest.raises(cuda.driver.CudaAPIError, match="OUT_OF_MEMORY"):
        cuda.device_array(1 << 40)


def test_pinned_mapped_and_managed_arrays():
    pinned = cuda.pinned_array(4)
    managed = cuda.managed_array(4)
    mapped = cuda.mapped_array(4)
    pinned[:] = 1
    managed[:] = 2
    add[1, 32](pinned, managed, mapped)
    assert mapped.tolist() == [3] * 4
    host = np.zeros(4)
    with cuda.mapped(host) as device_view:
        add[1, 32](mapped, managed, device_view)
    assert_array_equal(host, [5] * 4)


def test_host_arrays_are_copied_as_their_hints_say():
    memory = np.arange(8.0)
    add[1, 32](memory[::-2], cuda.In(np.ones(4)[::-1]), memory[::2])
    assert_array_equal(memory, [8, 1, 6, 3, 4, 5, 2, 7])
    out = np.zeros(4)
    add[1, 32](np.ones(4), np.ones(4), cuda.In(out))
    assert not out.any()


def test_a_write_to_a_read_only_array_is_rejected():
    @cuda.jit
    def increment(values):
        cuda.atomic.add(values, 0, 1)

    data = bytes(bytearray(8))
    with pytest.raises(ValueError, match="read-only"):
        increment[1, 1](np.frombuffer(data))
    assert not any(data)


def test_a_kernel_may_access_only_its_slice_or_what_a_pointer_addresses():
    @cuda.jit("void(CPointer(float64), float64[::1])")
    def copy_third(source, out):
        out[2] = source[2]

    source = cuda.to_device(np.arange(3.0))
    address = source.__cuda_array_interface__["data"][0]
    out = cuda.to_device(np.zeros(3))
    copy_third[1, 1](address, out)
    assert out[2] == 2
    with pytest.raises(OutOfBoundsError, match=r"out\[2\] = source\[2\]"):
        copy_third[1, 1](address, out[:2])


def test_a_pointer_outside_simulated_memory_is_rejected():
    class ForeignArray:
        def __init__(self):
            self.__cuda_array_interface__ = {"version": 3, "data": (4096, False), "shape": (4,), "typestr": "<f8"}

    with pytest.raises(TypeError, match="not in the simulated GPU's memory"):
        add[1, 32](np.ones(4), np.ones(4), ForeignArray())


def test_streams_and_events():
    stream = cuda.stream()
    start = cuda.event()
    end = cuda.event()
    calls = []
    start.record(stream)
    stream.add_callback(lambda *arguments: calls.append(arguments), "data")
    start.wait(cuda.default_stream())
    with pytest.raises(cuda.driver.CudaAPIError, match="two recorded events"):
        start.elapsed_time(end)
    end.record(stream)
    assert end.query()
    assert cuda.event_elapsed_time(start, end) == -end.elapsed_time(start) > 0
    assert calls == [(stream, 0, "data")]
    assert cuda.device_array(4, stream=stream)[1:].__cuda_array_interface__["stream"] == int(stream)
    matrix = cuda.device_array((1, 4))
    assert [matrix.ravel(stream=stream).stream, matrix.squeeze(stream=stream).stream] == [stream, stream]
    assert matrix.stream == 0


@pytest.mark.parametrize(("gpu", "capability", "block_count"), [("h100", (9, 0), 132 * 8), ("t4", (7, 5), 40 * 4)])
def test_device_queries_and_cooperative_grid_sizes(gpu, capability, block_count):
    with tc.simulate(gpu):

        @cuda.jit("void(int64[::1])")
        def synchronize_grid(out):
            cuda.cg.this_grid().sync()
            out[0] = 1

        assert cuda.is_available()
        assert [device.compute_capability for device in cuda.gpus] == [capability]
        assert cuda.select_device(0).WARP_SIZE == 32
        (overload,) = synchronize_grid.overloads.values()
        assert overload.max_cooperative_grid_blocks(256) == block_count
        with pytest.raises(LaunchError, match=f"at most {block_count} blocks"):
            synchronize_grid[block_count + 1, 256](np.zeros(1, np.int64))


@pytest.mark.parametrize("gpu", ["h100", "a100"])
def test_resource_queries_match_cuobjdump(gpu):
    with tc.simulate(gpu):

        @cuda.jit("void(int32[::1])", launch_bounds=96)
        def shuffle(values):
            tile = cuda.shared.array(100, np.int32)
            stack = cuda.local.array(50, np.int32)
            for index in range(values[0]):
                stack[values[index]] = index
            tile[cuda.threadIdx.x] = stack[values[2]]
            cuda.syncthreads()
            values[3] = tile[values[4]]

        inspection = tc.inspect(shuffle, np.zeros(5, np.int32))
        assert shuffle.get_regs_per_thread() == inspection.registers
        assert shuffle.get_local_mem_per_thread() == inspection.stack == 200
        assert (shuffle.get_shared_mem_per_block(), shuffle.get_max_threads_per_block()) == (400, 96)
        assert "bar.sync" in shuffle.inspect_asm(shuffle.signatures[0])


def test_ufuncs_and_reductions():
    @cuda.vectorize(["float32(float32, float32)"])
    def multiply(a, b):
        return a * b

    @cuda.guvectorize(["void(float32[:], float32[:])"], "(n)->()")
    def sum_rows(row, out):
        out[0] = 0
        for value in row:
            out[0] += value

    matrix = np.arange(300, dtype=np.float32).reshape(3, 100)
    assert_array_equal(sum_rows(multiply(cuda.to_device(matrix), np.float32(2))).copy_to_host(), 2 * matrix.sum(1))
    assert cuda.reduce(lambda a, b: a + b)(matrix.ravel()) == matrix.sum()


@pytest.mark.exhaustive
def test_random_numbers_match_the_hosts():
    @cuda.jit
    def draw(states, out):
        out[cuda.grid(1)] = cuda_random.xoroshiro128p_uniform_float64(states, cuda.grid(1))

    states = cuda_random.create_xoroshiro128p_states(8, seed=1)
    host_states = states.copy_to_host()
    out = np.zeros(8)
    draw[1, 8](states, out)
    assert_array_equal(out, [cuda_random.xoroshiro128p_uniform_float64(host_states, index) for index in range(8)])


@pytest.mark.parametrize(
    ("call", "feature"),
    [
        (lambda: cuda.device_array(1).get_ipc_handle(), "IPC"),
        (lambda: cuda.get_current_device().MEMORY_CLOCK_RATE, "MEMORY_CLOCK_RATE"),
        (lambda: cuda.current_context().can_access_peer(0), "cuDeviceCanAccessPeer"),
    ],
)
def test_a_missing_feature_is_named(call, feature):
    with pytest.raises(SimulationError, match=f"the simulator does not support .*{feature}"):
        call()


def test_other_threads_are_not_simulated_and_can_copy_its_arrays():
    array = cuda.to_device(np.arange(3), cuda.stream())

    def use_outside():
        array.stream.synchronize()
        array.copy_to_device(np.arange(3) + 1)
        is_simulated = cuda.is_available() and "Simulated" in str(cuda.get_current_device().name)
        return is_simulated, cuda.is_cuda_array(array), array[1:].copy_to_host().tolist()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(contextvars.Context().run, use_outside).result() == (False, False, [2, 3])
