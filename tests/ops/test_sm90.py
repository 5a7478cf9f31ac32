"""Every tile and cluster of the sm90 GEMM, and the weight-stationary convolution, against NumPy."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorcore as tc
from tensorcore.dtypes import bfloat16
from tensorcore.ops.conv import sm90 as sm90_conv
from tensorcore.ops.conv.algorithms import plan_implicit_conv2d
from tensorcore.ops.conv.problem import Conv2dProblem, ProjectionShortcut
from tensorcore.ops.conv.weight_stationary import WeightStationaryConfig
from tensorcore.ops.epilogue import Epilogue
from tensorcore.ops.gemm.problem import GemmProblem
from tensorcore.ops.gemm.sm90 import WGMMA
from tensorcore.ops.window import Window
from tensorcore.runtime.operation import Operation
from tensorcore.target import GPUS, make_target
from tensorcore.tuning import sm90 as tuning
from tensorcore.tuning.sm90 import (
    BASE_CONFIGS,
    ProblemShape,
    Sm90Config,
    list_configs,
    select_config,
    split_tail_launch,
)
from tests.ops.images import integer_pairs
from tests.reference import convolve_nhwc, make_gemm_operand, make_small_integers

pytestmark = pytest.mark.parametrize("kernel_arch", ["sm_90a"], indirect=True)


def make_config(*, tile_m=64, tile_n=64, warpgroup_count=1, stage_count=3, **fields):
    return Sm90Config(
        tile_m=tile_m, tile_n=tile_n, consumer_warpgroup_count=warpgroup_count, stage_count=stage_count, **fields
    )


H100 = make_target(GPUS["h100"])
QUICK_CONFIGS = [
    make_config(),
    make_config(stage_count=2, split_k=2),
    make_config(stage_count=4, split_k=8),
    make_config(tile_m=128, tile_n=256, warpgroup_count=2, cluster_m=2),
    make_config(cluster_n=2),
    make_config(stage_count=2, cluster_m=2, cluster_n=2),
]
EXHAUSTIVE_CONFIGS = [
    *(replace(base, stage_count=3, cluster_m=size, cluster_n=size) for base in BASE_CONFIGS for size in (1, 2)),
    *(
        replace(base, stage_count=3, split_k=count)
        for base in BASE_CONFIGS
        if base.tile.supports_split_k
        for count in (2, 4, 8)
    ),
    *(
        make_config(tile_m=128, tile_n=64, warpgroup_count=2, stage_count=5, tile_k_bytes=size, cluster_m=2)
        for size in (32, 64)
    ),
]
CONFIGS = QUICK_CONFIGS + [pytest.param(config, marks=pytest.mark.exhaustive) for config in EXHAUSTIVE_CONFIGS]


@Operation
def run_conv(plan, x, weight, bias, residual, shortcut_x, shortcut_weight, window, activation, config):
    out = plan.empty((x.shape[0], *window.get_output_size(*x.shape[1:3]), weight.shape[0]), x.dtype)
    epilogue = Epilogue(bias=bias, residual=residual, activation=activation)
    shortcut = shortcut_x and ProjectionShortcut(x=shortcut_x, weight=shortcut_weight, stride=2)
    problem = Conv2dProblem(
        target=plan.target, x=x, weight=weight, out=out, window=window, epilogue=epilogue, shortcut=shortcut
    )
    plan_implicit_conv2d(plan, problem, config)
    return out


@Operation
def run_gemm(plan, a, b, bias, residual, dtype, config):
    out = plan.empty((*a.shape[:2], b.shape[1]), dtype)
    epilogue = Epilogue(bias=bias, residual=residual, activation="relu")
    WGMMA.plan(plan, GemmProblem(target=plan.target, a=a, b=b, out=out, epilogue=epilogue, precision="tf32"), config)
    return out


@Operation
def run_gemm_into_view(plan, a, b, storage, row_step, config):
    view = storage[:, 1:-1, -1 - b.shape[2] : -1]
    WGMMA.plan(plan, GemmProblem(target=plan.target, a=a, b=b.T, out=view[:, ::row_step]), config)
    assert len(plan.launches) == 1
    return storage


def check_conv(data, shape, filter_count, window, config, dtype=np.float16, has_shortcut=False):
    """Small integers keep every sum exact, so the results must be equal."""
    rng = np.random.default_rng(data.draw(st.integers(0, 1000)))
    x = make_small_integers(rng, shape, dtype)
    weight = make_small_integers(rng, (filter_count, *window.size, shape[3]), dtype)
    expected = convolve_nhwc(x, weight, window)
    bias = None
    residual = None
    shortcut_x = None
    shortcut_weight = None
    if data.draw(st.booleans()):
        bias = make_small_integers(rng, filter_count, data.draw(st.sampled_from([dtype, np.float32])))
        expected += bias.astype(float)
    if data.draw(st.booleans()):
        residual = make_small_integers(rng, expected.shape, dtype)
        expected += residual.astype(float)
    if has_shortcut:
        shortcut_x = make_small_integers(rng, (shape[0], 2 * expected.shape[1] - 1, 2 * expected.shape[2], 72), dtype)
        shortcut_weight = make_small_integers(rng, (filter_count, 1, 1, 72), dtype)
        expected += convolve_nhwc(shortcut_x, shortcut_weight, Window(size=(1, 1), stride=(2, 2)))
    activation = data.draw(st.sampled_from([None, "relu"]))
    actual = run_conv((x, weight, bias, residual, shortcut_x, shortcut_weight), window, activation, config)
    expected = np.maximum(expected, 0) if activation else expected
    np.testing.assert_array_equal(actual.astype(float), expected.astype(dtype).astype(float))


@pytest.mark.parametrize("config", CONFIGS, ids=str)
@settings(max_examples=6)
@given(data=st.data())
def test_conv(kernel_arch, config, data):
    def draw_pair(low, high):
        return data.draw(integer_pairs(low, high))

    window = Window(size=draw_pair(3, 4), stride=draw_pair(1, 2), padding=draw_pair(0, 2), dilation=draw_pair(1, 2))
    shape = data.draw(st.integers(1, 3)), *draw_pair(7, 20), data.draw(st.sampled_from([8, 40, 64, 136]))
    filter_count = data.draw(st.sampled_from([64, 8, 72, 264]))
    check_conv(data, shape, filter_count, window, config, has_shortcut=data.draw(st.booleans()))


@settings(max_examples=2)
@given(data=st.data())
def test_persistent_blocks_process_many_tiles(kernel_arch, data):
    check_conv(data, (3, 80, 75, 8), 64, Window(size=(1, 2)), make_config(cluster_m=2))
    check_conv(data, (7, 60, 81, 24), 64, Window(size=(3, 3), padding=(1, 1)), WeightStationaryConfig(patch_height=8))


@pytest.mark.parametrize("cluster_m", [1, 2])
@settings(max_examples=2)
@given(data=st.data())
def test_tail_launch_covers_rows_after_the_last_full_wave(kernel_arch, cluster_m, data):
    """The tail launch starts at a row that is not a multiple of its `tile_m`."""
    config = make_config(cluster_m=cluster_m, split_tail=True)
    shape = ProblemShape(batch_count=1, m=4 * 37 * 40, n=136, k_tile_count=2)
    uncached = {name: getattr(tuning, name).__wrapped__ for name in ("_get_search_space", "_list_fitting_configs")}
    with patch.multiple(tuning, BASE_CONFIGS=[make_config(tile_m=192, tile_n=128, warpgroup_count=3)], **uncached):
        (head, _), (tail, tail_config) = split_tail_launch(shape, config, H100)
        assert head.m + tail.m == shape.m and head.m % tail_config.tile_m
        check_conv(data, (4, 37, 41, 8), 136, Window(size=(1, 2)), config)


@settings(max_examples=2)
@given(data=st.data())
def test_three_warpgroups_can_split_k(kernel_arch, data):
    for split_k in 2, 4:
        check_conv(
            data,
            (2, 12, 13, 64),
            72,
            Window(size=(3, 3)),
            make_config(tile_m=192, tile_n=64, warpgroup_count=3, stage_count=2, split_k=split_k),
        )
    with pytest.raises(ValueError, match="12 warps"):
        make_config(tile_m=192, tile_n=64, warpgroup_count=3, stage_count=2, split_k=8)


def test_tail_launch_is_bit_identical_and_uses_absolute_rows(kernel_arch):
    def add_row(value, row, column):
        return value + row % 7

    rng = np.random.default_rng(0)
    a = rng.standard_normal((72, 4400)).astype(np.float16).T
    b = rng.standard_normal((72, 104)).astype(np.float16)
    config = make_config(cluster_n=2, split_tail=True)
    assert len(split_tail_launch(ProblemShape(batch_count=1, m=4400, n=104, k_tile_count=2), config, H100)) == 2
    expected = tc.matmul(a, b, epilogue=add_row, config=replace(config, split_tail=False))
    np.testing.assert_array_equal(tc.matmul(a, b, epilogue=add_row, config=config), expected)


@settings(max_examples=2)
@given(data=st.data())
def test_filters_padded_to_cache_lines(kernel_arch, data):
    with patch.object(sm90_conv, "_should_pad_filters", return_value=True):
        check_conv(data, (2, 9, 11, 80), 72, Window(size=(2, 3), padding=(1, 0)), make_config(stage_count=4))


@pytest.mark.parametrize(
    ("patch_height", "dtype"),
    [(8, np.float16), (28, np.float16), pytest.param(20, bfloat16, marks=pytest.mark.exhaustive)],
)
@settings(max_examples=8)
@given(data=st.data())
def test_weight_stationary_conv(kernel_arch, patch_height, dtype, data):
    shape = data.draw(st.tuples(st.integers(1, 3), st.integers(3, 40), st.integers(3, 20), st.sampled_from([64, 24])))
    window = Window(size=(3, 3), padding=data.draw(integer_pairs(0, 2)))
    config = WeightStationaryConfig(patch_height=patch_height)
    check_conv(data, shape, data.draw(st.sampled_from([64, 8, 136])), window, config, dtype)


def test_the_weight_stationary_kernel_reads_and_writes_slices_of_channels(kernel_arch):
    rng = np.random.default_rng(0)
    window = Window(size=(3, 3), padding=(1, 1))
    shapes = (2, 9, 11, 32), (24, 3, 3, 32), (2, 9, 11, 40), (2, 9, 11, 48)
    x, weight, residual, storage = (make_small_integers(rng, shape, np.float16) for shape in shapes)
    expected = storage.copy()
    expected[..., 8:32] = convolve_nhwc(x, weight, window) + residual[..., 16:]

    def plan_conv(plan, x, weight, residual, storage):
        epilogue = Epilogue(residual=residual[..., 16:])
        problem = Conv2dProblem(
            target=plan.target, x=x, weight=weight, out=storage[..., 8:32], window=window, epilogue=epilogue
        )
        plan_implicit_conv2d(plan, problem, WeightStationaryConfig(patch_height=8))
        assert len(plan.launches) == 1
        return storage

    np.testing.assert_array_equal(Operation(plan_conv)((x, weight, residual, storage)), expected)


@pytest.mark.parametrize(
    ("out_dtype", "config"),
    [
        (np.float16, make_config(split_k=2)),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                (np.float16, make_config(split_k=8)),
                (np.float16, make_config(tile_m=128, tile_n=256, warpgroup_count=2, cluster_m=2)),
                (np.float16, make_config(tile_m=192, tile_n=192, warpgroup_count=3, epilogue_subtile_count=3)),
                (np.float32, make_config(epilogue_subtile_count=2, epilogue_stage_count=2)),
            ]
        ),
    ],
    ids=str,
)
@settings(max_examples=6)
@given(image_count=st.integers(1, 5), size=integer_pairs(2, 13), filter_count=st.integers(2, 270))
def test_nchw_output_is_stored_directly(kernel_arch, out_dtype, config, image_count, size, filter_count):
    rng = np.random.default_rng(0)
    window = Window(size=(3, 3), padding=(1, 1))
    x = make_small_integers(rng, (image_count, *size, 24), np.float16)
    weight = make_small_integers(rng, (filter_count, 3, 3, 24), np.float16)
    residual = make_small_integers(rng, (image_count, *size, 272), out_dtype)[..., :filter_count]
    storage = np.full((image_count, filter_count + 2, *size), 7, out_dtype)
    expected = storage.copy()
    expected[:, 1:-1] = (convolve_nhwc(x, weight, window) + residual).transpose(0, 3, 1, 2)

    def plan_conv(plan, x, weight, residual, storage):
        out = storage[:, 1:-1].transpose(0, 2, 3, 1)
        epilogue = Epilogue(residual=residual)
        problem = Conv2dProblem(target=plan.target, x=x, weight=weight, out=out, window=window, epilogue=epilogue)
        plan_implicit_conv2d(plan, problem, config)
        assert plan.launches[-1].kernel.__name__ == "sm90_gemm" and tc.inspect(plan.launches[-1]).spills == 0
        return storage

    np.testing.assert_array_equal(Operation(plan_conv)((x, weight, residual, storage)), expected)


EXHAUSTIVE_GEMM_CASES = [
    (
        np.float16,
        np.float16,
        (False, True),
        make_config(tile_m=128, tile_n=256, warpgroup_count=2, stage_count=4, epilogue_subtile_count=2, cluster_m=2),
    ),
    (
        np.float16,
        np.float16,
        (False, False),
        make_config(tile_m=192, tile_n=192, warpgroup_count=3, stage_count=4, epilogue_subtile_count=3, cluster_n=2),
    ),
    (
        np.float16,
        np.float32,
        (True, False),
        make_config(tile_m=128, tile_n=256, warpgroup_count=2, epilogue_subtile_count=2),
    ),
    (
        np.float16,
        np.float32,
        (True, True),
        make_config(tile_m=128, tile_n=192, warpgroup_count=2, cluster_m=2, cluster_n=2),
    ),
    (bfloat16, bfloat16, (True, True), make_config(cluster_m=2)),
    (
        np.float32,
        np.float32,
        (False, False),
        make_config(tile_m=128, tile_n=128, warpgroup_count=2, promotion_interval=2),
    ),
]


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "transposed", "config"),
    [
        (np.int8, np.int32, (False, False), make_config(split_k=2)),
        (np.float16, np.float16, (True, False), make_config(cluster_m=2, cluster_n=2)),
        *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in EXHAUSTIVE_GEMM_CASES),
    ],
)
@settings(max_examples=6)
@given(sizes=st.tuples(st.integers(1, 2), st.integers(9, 300), st.integers(9, 300), st.integers(130, 400)))
def test_gemm(kernel_arch, dtype, out_dtype, transposed, config, sizes):
    batch_count, m, n, k = sizes
    rng = np.random.default_rng(0)
    a = make_gemm_operand(rng, (batch_count, m, k), dtype, is_transposed=transposed[0])
    b = make_gemm_operand(rng, (batch_count, n, k), dtype, is_transposed=transposed[1])
    bias = make_small_integers(rng, n, out_dtype)
    residual = make_small_integers(rng, (batch_count, m, n), out_dtype)
    expected = np.maximum(a.astype(float) @ b.astype(float).mT + bias.astype(float) + residual.astype(float), 0)
    actual = run_gemm((a, b, bias, residual), out_dtype, config)
    np.testing.assert_array_equal(actual.astype(float), expected.astype(out_dtype).astype(float))


@pytest.mark.parametrize(
    "config",
    [
        make_config(epilogue_stage_count=2),
        pytest.param(
            make_config(tile_n=192, epilogue_subtile_count=3, epilogue_stage_count=2), marks=pytest.mark.exhaustive
        ),
        pytest.param(make_config(cluster_m=2, epilogue_stage_count=2), marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_two_staging_buffers_alternate_over_many_tiles(kernel_arch, config):
    rng = np.random.default_rng(0)
    shapes = (1, 18_000, 24), (1, 136, 24), 136, (1, 18_000, 136)
    a, b, bias, residual = (make_small_integers(rng, shape, np.float16) for shape in shapes)
    expected = np.maximum(a.astype(float) @ b.astype(float).mT + bias + residual, 0)
    np.testing.assert_array_equal(run_gemm((a, b, bias, residual), np.float16, config), expected)


@pytest.mark.parametrize("transposed", [(False, True), pytest.param((True, False), marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("k", [65536, 70000])
def test_a_small_output_partitions_a_long_k(kernel_arch, transposed, k):
    rng = np.random.default_rng(0)
    a = make_gemm_operand(rng, (1, 24, k), np.float16, is_transposed=transposed[0])[0]
    b = make_gemm_operand(rng, (1, 40, k), np.float16, is_transposed=transposed[1])[0].T
    bias = make_small_integers(rng, 40, np.float32)
    assert tc.explain(a, b).config.k_partition_count > 1
    actual = tc.matmul(a, b, bias=bias, activation="relu", out_dtype=np.float32)
    np.testing.assert_array_equal(actual, np.maximum(a.astype(float) @ b.astype(float) + bias, 0))


@pytest.mark.parametrize(("m", "k_tile_count", "expected"), [(100_000, 2, 2), (100_000, 3, 1), (1000, 2, 1)])
def test_a_short_k_over_several_waves_gets_two_staging_buffers(kernel_arch, m, k_tile_count, expected):
    shape = ProblemShape(batch_count=1, m=m, n=256, k_tile_count=k_tile_count)
    assert select_config(shape, H100).epilogue_stage_count == expected


@pytest.mark.parametrize(
    "config",
    [
        make_config(stage_count=2, split_k=2),
        make_config(tile_m=128, tile_n=256, warpgroup_count=2, epilogue_subtile_count=2, cluster_m=2),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [np.float16, pytest.param(np.float32, marks=pytest.mark.exhaustive)])
@settings(max_examples=6)
@given(m=st.integers(1, 150), n=st.integers(1, 300), offset=st.integers(0, 8), row_step=st.sampled_from([1, -1]))
def test_unaligned_output_is_stored_directly_and_within_bounds(kernel_arch, config, dtype, m, n, offset, row_step):
    rng = np.random.default_rng(0)
    a = make_small_integers(rng, (2, m, 136), np.float16)
    b = make_small_integers(rng, (2, n, 136), np.float16).mT
    expected = np.full((2, m + 2, offset + n + 1), 7, dtype)
    actual = run_gemm_into_view((a, b, expected.copy()), row_step, config)
    expected[:, 1:-1, offset:-1][:, ::row_step] = a.astype(float) @ b.astype(float)
    np.testing.assert_array_equal(actual, expected)


@given(st.tuples(*[st.integers(1, 20000)] * 3), st.sampled_from([32, 64, 128]), st.sampled_from([0, 1, 2, 4]))
@pytest.mark.parametrize("row_stride_bytes", [128, 16])
def test_every_problem_has_a_config(kernel_arch, row_stride_bytes, sizes, tile_k_bytes, output_itemsize):
    m, n, k_tile_count = sizes
    shape = ProblemShape(
        batch_count=1,
        m=m,
        n=n,
        k_tile_count=k_tile_count,
        tile_k_bytes=tile_k_bytes,
        output_itemsize=output_itemsize,
        a_row_stride_bytes=row_stride_bytes,
        b_row_stride_bytes=row_stride_bytes,
    )
    config = select_config(shape, H100)
    assert replace(config, split_tail=False) in list_configs(shape, H100)
    assert sum(launch_shape.m for launch_shape, _ in split_tail_launch(shape, config, H100)) == m
    assert all(config.split_k <= k_tile_count for config in list_configs(shape, H100))
