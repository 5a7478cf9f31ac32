"""Pipelines, the scheduler, products and stores, on small integers whose sums are exact."""

import functools
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numba import cuda

import tensorcore as tc
from tensorcore import tile
from tensorcore.dtypes import bfloat16

exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)
seeds = st.integers(0, 2**32 - 1)
SENTINEL = -512


@functools.cache
def make_gemm(thread_count=128, stage_count=None, **options):
    @tile.configure(**options)
    @cuda.jit(launch_bounds=thread_count)
    def gemm(a, b, c):
        pipeline = tile.pipeline(a, b, stage_count=stage_count)
        if tile.is_producer():
            for i, j in tile.schedule(c):
                pipeline.produce(a[i, :], b[:, j])
            return
        for i, j in tile.schedule(c):
            accumulator = tile.zeros(c.tile_shape)
            for a_tile, b_tile in pipeline.stream(a[i, :], b[:, j]):
                accumulator = tile.mma(a_tile, b_tile, accumulator)
            tile.store(c[i, j], accumulator)

    return gemm


def make_view(shape, dtype, layout):
    """Return an array of sentinels, and a view of `shape` inside it."""
    if layout == "transposed":
        storage, view = make_view(shape[::-1], dtype, "aligned")
        return storage, view.T
    rows, columns = shape
    storage = np.full((rows + 2, (2 * columns + 23) // 8 * 8), SENTINEL, dtype)
    column_slices = {
        "aligned": slice(8, 8 + columns),
        "unaligned": slice(1, 1 + columns),
        "strided": slice(2 * columns, 0, -2),
    }
    return storage, storage[1:-1, column_slices[layout]]


def check_gemm(kernel, thread_count, shape, tile_shape, seed, *, layouts=("aligned",) * 3, dtypes=None, grid=2):
    m, n, k = shape
    tile_m, tile_n, tile_k = tile_shape
    dtype, output_dtype = dtypes or (np.float16, np.float16)
    rng = np.random.default_rng(seed)
    a = make_view((m, k), dtype, layouts[0])[1]
    b = make_view((k, n), dtype, layouts[1])[1]
    storage, c = make_view((m, n), output_dtype, layouts[2])
    a[:] = rng.integers(-2, 3, a.shape)
    b[:] = rng.integers(-2, 3, b.shape)
    tc.launch(
        kernel,
        grid,
        thread_count,
        tile.TiledArray(a, (tile_m, tile_k)),
        tile.TiledArray(b, (tile_k, tile_n), multicast=True),
        tile.TiledArray(c, (tile_m, tile_n)),
    )
    np.testing.assert_array_equal(c, (a.astype(np.float32) @ b.astype(np.float32)).astype(output_dtype))
    c[:] = SENTINEL
    assert (storage == SENTINEL).all()


@settings(max_examples=8)
@given(m=st.integers(1, 300), n=st.integers(1, 20), k=st.integers(1, 30), grid=st.integers(1, 5), seed=seeds)
def test_gemm_matches_numpy_for_any_shape_and_grid(kernel_arch, m, n, k, grid, seed):
    check_gemm(make_gemm(), 128, (m, 8 * n, 8 * k), (64, 64, 32), seed, grid=grid)


@pytest.mark.parametrize("kernel_arch", ["sm_90a", "sm_80", exhaustive("sm_75")], indirect=True)
@settings(max_examples=5)
@given(m=st.integers(1, 600), n=st.integers(1, 20), k=st.integers(1, 40), seed=seeds)
def test_options_do_not_change_the_result(kernel_arch, m, n, k, seed):
    kernel = make_gemm(256, warp_specialized=True, cluster_size=2, warp_count_n=2)
    check_gemm(kernel, 256, (m, 8 * n, 8 * k), (128, 96, 32), seed, grid=4)


@pytest.mark.parametrize(
    ("layouts", "shape"),
    [
        (("transposed", "unaligned", "strided"), (72, 75, 139)),
        exhaustive(("aligned", "aligned", "aligned"), (70, 75, 139)),
        exhaustive(("transposed", "transposed", "transposed"), (72, 88, 136)),
        exhaustive(("strided", "strided", "unaligned"), (70, 75, 139)),
        exhaustive(("aligned", "aligned", "aligned"), (70, 72, 0)),
    ],
    ids=str,
)
def test_gemm_reads_and_writes_any_strides(kernel_arch, layouts, shape):
    check_gemm(make_gemm(warp_specialized=True), 128, shape, (64, 32, 32), seed=1, layouts=layouts)


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", ["aligned", "transposed", "unaligned"])
@pytest.mark.parametrize(
    ("thread_count", "stage_count", "tile_shape", "options"),
    [
        (128, 1, (64, 16, 16), {}),
        (128, 2, (128, 80, 48), {}),
        (256, 3, (256, 32, 32), {"cluster_size": 2}),
        (384, 1, (192, 48, 80), {"warp_specialized": True}),
        (256, None, (128, 256, 64), {"warp_specialized": True, "cluster_size": 2, "warp_count_n": 4}),
    ],
    ids=str,
)
def test_every_swizzle_and_stage_count(kernel_arch, thread_count, stage_count, tile_shape, options, layout):
    kernel = make_gemm(thread_count, stage_count, **options)
    check_gemm(kernel, thread_count, (296, 280, 264), tile_shape, seed=2, layouts=(layout, layout, "aligned"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernel_arch", ["sm_90a", "sm_80"], indirect=True)
@pytest.mark.parametrize("output_dtype", [bfloat16, np.float32, np.int32], ids=str)
@pytest.mark.parametrize("output_layout", ["aligned", "strided"])
def test_bfloat16_operands_and_every_output_type(kernel_arch, output_dtype, output_layout):
    layouts = ("aligned", "aligned", output_layout)
    check_gemm(make_gemm(), 128, (70, 88, 72), (64, 80, 32), seed=3, layouts=layouts, dtypes=(bfloat16, output_dtype))


@cuda.jit(launch_bounds=128)
def multiply_chain(x, w, out):
    """For each matrix of a batch, `(x @ w) @ (x @ w).T`: a register operand times a transposed shared tile."""
    inputs = tile.pipeline(x, w, stage_count=2)
    buffer = tile.shared((64, 32), x.dtype)
    for batch, head, i, j in tile.schedule(out):
        inputs.load(x[batch, head, 0, 0], w[0, 0])
        x_tile, w_tile = inputs.wait()
        product = tile.cast(tile.mma(x_tile, w_tile), x.dtype)
        inputs.release()
        tile.sync()
        tile.store(buffer, product)
        tile.sync()
        tile.store(out[batch, head, i, j], tile.mma(tile.load(buffer), buffer.T) + tile.mma(product, buffer.T))


@settings(max_examples=4)
@given(batch_count=st.integers(1, 3), head_count=st.integers(1, 3), row_count=st.integers(1, 16), seed=seeds)
def test_a_product_is_the_next_operand(kernel_arch, batch_count, head_count, row_count, seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(-2, 3, (batch_count, head_count, 4 * row_count, 48)).astype(np.float16)
    w = rng.integers(-2, 3, (48, 32)).astype(np.float16)
    out = np.zeros((*x.shape[:3], x.shape[2]), np.float32)
    arrays = map(tile.TiledArray, (x, w, out), ((64, 48), (48, 32), (64, 64)))
    tc.launch(multiply_chain, 2, 128, *arrays)
    product = x.astype(np.float32) @ w.astype(np.float32)
    np.testing.assert_array_equal(out, 2 * product @ product.mT)


@cuda.jit(launch_bounds=128)
def multiply_two(x, w1, w2, out):
    pipeline = tile.pipeline(x, w1, w2)
    first = tile.zeros(out.tile_shape)
    second = tile.zeros(out.tile_shape)
    for x_tile, w1_tile, w2_tile in pipeline.stream(x[0, :], w1[:, 0], w2[:, 0]):
        first, second = tile.mma(x_tile, (w1_tile, w2_tile), (first, second))
    tile.store(out[0, 0], first - 3 * second)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("orders", "n", "tile_k", "joined_n"),
    [("CC", 64, 32, 128), ("FF", 48, 64, 96), ("CF", 64, 32, 64), ("CC", 32, 32, 32), ("FF", 32, 128, 32)],
)
def test_a_tuple_of_operands_gives_each_product(kernel_arch, orders, n, tile_k, joined_n):
    rng = np.random.default_rng(4)
    x = rng.integers(-2, 3, (128, 200)).astype(np.float16)
    w1, w2 = (rng.integers(-2, 3, (200, n)).astype(np.float16, order=order) for order in orders)
    out = np.zeros((128, n), np.float32)
    arrays = list(map(tile.TiledArray, (x, w1, w2, out), ((128, tile_k), (tile_k, n), (tile_k, n), (128, n))))
    tc.launch(multiply_two, 1, 128, *arrays)
    np.testing.assert_array_equal(out, x.astype(np.float32) @ (w1 - 3 * w2))
    if kernel_arch == "sm_90a":
        assert set(re.findall(r"m64n(\d+)k16", tc.inspect(multiply_two, *arrays).ptx)) == {str(joined_n)}


@cuda.jit(launch_bounds=128)
def sum_tiles(x, out, start, stop):
    """Sum tiles `start` to `stop` of each row but the third. A row's loads start before the previous store."""
    pipeline = tile.pipeline(x, stage_count=3)
    pipeline.load(x[0, start:stop])
    for i in range(x.tile_counts[0]):
        accumulator = tile.zeros(x.tile_shape)
        for index, x_tile in enumerate(pipeline.consume(x[i, start:stop].count)):
            if index == 2:
                continue
            accumulator += tile.load(x_tile)
        if i + 1 < x.tile_counts[0]:
            pipeline.load(x[i + 1, start:stop])
        tile.store(out[i, 0], accumulator)


@pytest.mark.parametrize("kernel_arch", ["sm_90a", exhaustive("sm_80"), exhaustive("sm_75")], indirect=True)
@settings(max_examples=8)
@given(start=st.integers(0, 4), stop=st.integers(0, 9), seed=seeds)
def test_a_slice_selects_tiles_as_in_numpy(kernel_arch, start, stop, seed):
    x = np.random.default_rng(seed).integers(-9, 10, (150, 7 * 16)).astype(np.float32)
    out = np.ones((150, 16), np.float32)
    tc.launch(sum_tiles, 1, 128, tile.TiledArray(x, (64, 16)), tile.TiledArray(out, (64, 16)), start, stop)
    tiles = x.reshape(150, 7, 16)[:, start:stop]
    np.testing.assert_array_equal(out, tiles.sum(axis=1) - tiles[:, 2:3].sum(axis=1))


def make_large_arguments():
    matrix = np.ones((256, 256), np.float16)
    return [tile.TiledArray(matrix.copy(), shape) for shape in ((128, 64), (64, 256), (128, 256))]


@pytest.mark.parametrize(
    ("gpu", "mnemonic", "count"),
    [("h100", "HGMMA.64x256x16.F32", 4), ("a100", "HMMA.16816.F32", 128), exhaustive("t4", "HMMA.1688.F32", 256)],
)
def test_the_large_tile_has_no_spills_or_serialized_products(gpu, mnemonic, count):
    inspection = tc.inspect(make_gemm(256, warp_specialized=True, warp_count_n=4), *make_large_arguments(), gpu=gpu)
    assert inspection.instructions[mnemonic] == count
    assert inspection.stack == 0
    assert inspection.sass.count("USETMAXREG") == (2 if gpu == "h100" else 0)
    assert len(re.findall(r"HGMMA.*gsb0", inspection.sass)) == (gpu == "h100")  # one commit for the four


@pytest.mark.exhaustive
@pytest.mark.parametrize("gpu", ["h100", "a100", "t4"])
def test_the_large_tile_has_no_bank_conflicts(gpu):
    with tc.simulate(gpu, count=True) as simulation:
        tc.launch(make_gemm(256, warp_specialized=True, warp_count_n=4), 1, 256, *make_large_arguments())
    [(_, counters)] = simulation.launches
    assert counters.shared_transactions > 0
    assert counters.bank_conflicts == 0


def test_the_persistent_grid_is_one_wave_of_whole_clusters():
    kernel = make_gemm(cluster_size=2)
    large, small = (tile.TiledArray(np.empty((rows, 64), np.float16), (64, 64)) for rows in (64 * 500, 64 * 3))
    for gpu, expected in ("h100", [132, 4]), ("t4", [40, 3]):
        with tc.simulate(gpu):
            assert [tile.get_persistent_grid(kernel, array) for array in (large, small)] == expected
