import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorcore as tc
from tensorcore.dtypes import bfloat16
from tensorcore.kernels.simt.warptiled import SimtConfig
from tensorcore.ops import im2col
from tensorcore.ops.conv import conv2d, direct
from tensorcore.ops.conv.problem import Conv2dProblem
from tensorcore.ops.images import allocate_images
from tensorcore.ops.window import Window
from tensorcore.runtime.operation import Operation
from tensorcore.runtime.plan import Plan
from tensorcore.target import GPUS, make_target
from tests.ops.images import (
    LAYOUTS,
    UNIT_ROUNDOFF,
    assert_close,
    extract_windows,
    integer_pairs,
    layouts,
    make_random_array,
)
from tests.reference import make_small_integers

ACTIVATIONS = {None: lambda x: x, "relu": lambda x: np.maximum(x, 0), "tanh": np.tanh}
ALGORITHM_DTYPES = {
    "direct": ["f4", "f2", bfloat16, "f8", "i1", "u1", "i4"],
    "im2col": ["f4", "f2", bfloat16, "f8", "i1", "i4"],
    "implicit": ["f2", bfloat16, "i1"],
}
#: The quick suite runs each algorithm's first dtype.
VARIANTS = [
    pytest.param(algorithm, dtype, marks=[pytest.mark.exhaustive] * (i > 0))
    for algorithm, dtypes in ALGORITHM_DTYPES.items()
    for i, dtype in enumerate(dtypes)
]


def compute_reference(x, weight, *geometry):
    reference_dtype = np.int64 if x.dtype.kind in "iu" else np.float64
    return np.einsum(
        "ncpqrs,kcrs->nkpq",
        extract_windows(x.astype(reference_dtype), weight.shape[2:], *geometry),
        weight.astype(reference_dtype),
    )


def check_conv2d(x, weight, bias=None, geometry=((1, 1), (0, 0), (1, 1)), activation=None, **options):
    result = tc.conv2d(x, weight, bias, *geometry, activation=activation, **options)
    accumulator = compute_reference(x, weight, *geometry)
    channel_bias = 0 if bias is None else bias.astype(accumulator.dtype)[:, None, None]
    if x.dtype.kind in "iu":
        assert result.dtype == np.int32
        assert np.array_equal(result, ACTIVATIONS[activation]((accumulator + channel_bias).astype(np.int32)))
        return result
    # The standard summation error bound, doubled since tensor cores truncate, plus the errors of tanh and the output.
    relative_error = UNIT_ROUNDOFF[np.dtype("f8" if x.dtype == "f8" else "f4")] * 2 * (weight[0].size + 1)
    relative_error += 2**-9 * (options.get("precision") == "tf32")
    expected = ACTIVATIONS[activation](accumulator + channel_bias)
    tolerance = relative_error * (compute_reference(abs(x), abs(weight), *geometry) + abs(channel_bias)) + 2**-25 * (
        x.dtype == "f2"
    )
    tolerance += (UNIT_ROUNDOFF[x.dtype] + 1e-6 * (activation == "tanh" and x.dtype != "f8")) * abs(expected)
    assert result.dtype == x.dtype
    assert_close(result, expected, tolerance)
    return result


def limit_workspace(monkeypatch, workspace_bytes):
    """Set `WORKSPACE`, and use an empty plan cache so that no plan for another limit is reused."""
    monkeypatch.setattr(im2col, "WORKSPACE", workspace_bytes)
    monkeypatch.setattr(conv2d, "_run_conv2d", Operation(conv2d._plan_call, out=True))


def make_problem(plan, x_shape, weight_shape, channels_last):
    """Return an unpadded fp32 problem on new tensors. The shapes are (N, H, W, C) and (K, R, S, C)."""
    window = Window(size=weight_shape[1:3])
    out_shape = (x_shape[0], *window.get_output_size(*x_shape[1:3]), weight_shape[0])
    return Conv2dProblem(
        target=plan.target,
        x=allocate_images(plan, x_shape, "f4", channels_last),
        weight=allocate_images(plan, weight_shape, "f4", channels_last=False),
        out=allocate_images(plan, out_shape, "f4", channels_last),
        window=window,
    )


@st.composite
def draw_conv_case(draw, dtype, channel_counts=(1, 3, 8, 21)):
    size = draw(integer_pairs(1, 4))
    stride = draw(integer_pairs(1, 3))
    padding = draw(integer_pairs(0, 3))
    dilation = draw(integer_pairs(1, 2))
    image_size = [
        max((n - 1) * d - 2 * p, 0) + draw(st.integers(1, 12)) for n, p, d in zip(size, padding, dilation, strict=True)
    ]
    channel_count = draw(st.sampled_from(channel_counts))
    filter_count = draw(st.sampled_from([1, 7, 24]))
    x = make_random_array((draw(st.integers(1, 3)), channel_count, *image_size), dtype)
    weight = make_random_array((filter_count, channel_count, *size), dtype, 1)
    is_integer = x.dtype.kind in "iu"
    bias = draw(st.sampled_from([None, make_random_array((filter_count,), "i4" if is_integer else dtype)]))
    activation = draw(st.sampled_from(list(ACTIVATIONS)[: 2 if is_integer else 3]))
    return draw(layouts)(x), draw(layouts)(weight), bias, (stride, padding, dilation), activation


@pytest.mark.parametrize(("algorithm", "dtype"), VARIANTS)
@given(data=st.data())
def test_conv2d_matches_numpy(default_device, algorithm, dtype, data):
    check_conv2d(*data.draw(draw_conv_case(dtype)), algorithm=algorithm)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["f2", bfloat16, "f4", "i1"])
@pytest.mark.parametrize("channel_count", [1, 40])
def test_auto_runs_on_every_architecture(kernel_arch, dtype, channel_count):
    check_conv2d(
        make_random_array((2, channel_count, 9, 8), dtype),
        make_random_array((24, channel_count, 3, 3), dtype),
        activation="relu",
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(("algorithm", "precision"), [("implicit", "tf32"), ("im2col", "tf32"), ("auto", "split")])
def test_fp32_on_tensor_cores(default_device, algorithm, precision):
    check_conv2d(
        make_random_array((2, 40, 9, 8), "f4"),
        make_random_array((24, 40, 3, 3), "f4"),
        algorithm=algorithm,
        precision=precision,
    )


@pytest.mark.parametrize(
    "config",
    [
        SimtConfig(tile_m=128, tile_n=64, tile_k=32, stage_count=2, min_blocks_per_sm=4),
        SimtConfig(tile_m=32, tile_n=32, tile_k=128, thread_n=4, stage_count=2, warp_count_k=8, split_k=2),
    ],
    ids=["large tile", "split-K"],
)
@given(data=st.data())
def test_fp32_implicit_gemm_matches_numpy(default_device, config, data):
    check_conv2d(*data.draw(draw_conv_case("f4", channel_counts=(16, 48))), algorithm="implicit", config=config)


@pytest.mark.parametrize("filter_count", [2, 72])
def test_a_pointwise_nchw_convolution_copies_nothing(kernel_arch, filter_count):
    rng = np.random.default_rng(0)
    x = make_small_integers(rng, (2, 40, 24, 23), "f2")
    weight = make_small_integers(rng, (filter_count, 40, 1, 1), "f2")
    bias = make_small_integers(rng, filter_count, "f2")
    residual = make_small_integers(rng, (2, filter_count, 24, 23), "f2")
    expected = compute_reference(x, weight, (1, 1), (0, 0), (1, 1)) + bias[:, None, None] + residual
    np.testing.assert_array_equal(tc.conv2d(x, weight, bias, residual=residual, activation="relu"), expected.clip(0))
    with tc.simulate(count=True) as simulation:
        tc.conv2d(x, weight, bias, residual=residual, activation="relu")
    assert len(simulation.launches) == 1


def test_fp32_is_not_rounded_to_tf32_by_default(default_device):
    x = np.full((1, 64, 1, 1), 1024.5, "f4")
    weight = np.eye(64, dtype="f4")[:, :, None, None]
    assert np.array_equal(tc.conv2d(x, weight), x)
    assert np.array_equal(tc.conv2d(x, weight, algorithm="implicit"), x)
    with pytest.raises(ValueError, match="tf32"):
        tc.conv2d(x[:, :20], weight[:, :20], algorithm="implicit")


@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "dilation"),
    [((1, 2, 70, 150), (50, 2, 5, 5), 1), ((2, 300, 9, 9), (9, 300, 3, 3), 1), ((1, 1, 130, 130), (3, 1, 2, 2), 60)],
    ids=["many tiles", "many channel chunks", "wide window"],
)
def test_direct_with_inputs_larger_than_shared_memory(default_device, x_shape, weight_shape, dilation):
    geometry = (1, 1), (2, 1), (dilation, dilation)
    check_conv2d(
        make_random_array(x_shape, "f4"),
        make_random_array(weight_shape, "f4"),
        make_random_array(weight_shape[:1], "f4"),
        geometry,
        algorithm="direct",
    )


@pytest.mark.parametrize("layout", ["contiguous", "channels last"])
def test_direct_reuses_a_tile_for_many_filters(default_device, monkeypatch, layout):
    select_config = direct.select_config
    monkeypatch.setattr(direct, "select_config", lambda *args: replace(select_config(*args), filters_per_block=64))
    check_conv2d(
        LAYOUTS[layout](make_random_array((3, 2, 7, 40), "f4")),
        make_random_array((76, 2, 3, 3), "f4"),
        algorithm="direct",
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(("filter_count", "size"), [(50, 5), (64, 3)])
def test_direct_with_unrolled_filter_width(default_device, filter_count, size):
    check_conv2d(
        make_random_array((40, 4, 32, 32), "f4"),
        make_random_array((filter_count, 4, size, size), "f4"),
        algorithm="direct",
    )


@pytest.mark.parametrize("layout", ["contiguous", "channels last"])
@pytest.mark.parametrize("workspace_bytes", [1_500, 20_000])
def test_im2col_runs_in_chunks(default_device, monkeypatch, layout, workspace_bytes):
    limit_workspace(monkeypatch, workspace_bytes)
    check_conv2d(
        LAYOUTS[layout](make_random_array((5, 3, 9, 9), "f4")),
        make_random_array((7, 3, 3, 3), "f4"),
        algorithm="im2col",
    )


def test_workspace_of_a_large_problem_is_bounded():
    plan = Plan(make_target(GPUS["h100"]))
    problem = make_problem(plan, (64, 224, 224, 256), (256, 3, 3, 256), channels_last=False)
    conv2d.plan_conv2d(plan, problem, algorithm="im2col")
    _, workspace_bytes = plan.pack_scratch([problem.x.buffer, problem.weight.buffer, problem.out.buffer])
    assert 0 < workspace_bytes < 1.1 * im2col.WORKSPACE


@pytest.mark.parametrize("algorithm", ALGORITHM_DTYPES)
@pytest.mark.parametrize("layout", ["contiguous", "channels last"])
def test_memory_format_is_preserved_and_nan_stays_local(default_device, algorithm, layout):
    x = LAYOUTS[layout](make_random_array((2, 3, 6, 6), ALGORITHM_DTYPES[algorithm][0]))
    weight = make_random_array((24, 3, 3, 3), ALGORITHM_DTYPES[algorithm][0])
    x[1, 2, 0, 0] = np.nan
    result = tc.conv2d(x, weight, activation="relu", algorithm=algorithm)
    assert result.strides == LAYOUTS[layout](result).strides
    assert np.array_equal(np.isnan(result), np.isnan(compute_reference(x, weight)))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("algorithm", "dtype"),
    [("direct", "f4"), ("im2col", "f2"), ("auto", "f4"), ("implicit", "f2"), ("implicit", "i1")],
)
@given(size=integer_pairs(1, 4), dilation=integer_pairs(1, 3), channel_count=st.sampled_from([3, 16]), layout=layouts)
def test_same_padding_puts_an_odd_row_or_column_last(
    kernel_arch, algorithm, dtype, size, dilation, channel_count, layout
):
    rng = np.random.default_rng(0)
    x = layout(make_small_integers(rng, (2, channel_count, 9, 10), dtype))
    weight = make_small_integers(rng, (8, channel_count, *size), dtype)
    totals = [(length - 1) * step for length, step in zip(size, dilation, strict=True)]
    padded = np.pad(x, [(0, 0), (0, 0), *((total // 2, total - total // 2) for total in totals)])
    result = tc.conv2d(x, weight, padding="same", dilation=dilation, algorithm=algorithm)
    np.testing.assert_array_equal(result, compute_reference(padded, weight, (1, 1), (0, 0), dilation))


def test_string_padding_unbatched_input_and_empty_batches(default_device):
    x = make_random_array((3, 6, 7), "f4")
    weight = make_random_array((7, 3, 2, 3), "f4")
    padded = np.pad(x, [(0, 0), (0, 1), (1, 1)])
    assert np.array_equal(tc.conv2d(x, weight, padding="same"), check_conv2d(padded[None], weight)[0])
    assert tc.conv2d(x, weight, padding="valid").shape == (7, 5, 5)
    assert tc.conv2d(x[None][:0], weight).shape == (0, 7, 5, 5)
    assert tc.conv2d(x, weight[:0]).shape == (0, 5, 5)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"weight": np.zeros((4, 2, 3, 3), "f4")}, ValueError, "3 channels, and the filters 2"),
        ({"weight": np.zeros((4, 3, 3), "f4")}, ValueError, r"\(K, C, R, S\)"),
        ({"weight": np.zeros((4, 3, 3, 3), "f2")}, TypeError, "float32.*float16"),
        ({"weight": np.zeros((4, 3, 9, 3), "f4")}, ValueError, "9×3 window .* does not fit a 8×8 image"),
        ({"x": np.zeros((8, 8), "f4")}, ValueError, r"\(N, C, H, W\)"),
        ({"x": np.zeros((1, 3, 8, 8), "i8")}, TypeError, "int64"),
        ({"bias": np.zeros(5, "f4")}, ValueError, "bias has shape"),
        ({"stride": 0}, ValueError, "stride"),
        ({"padding": -1}, ValueError, "padding"),
        ({"padding": "full"}, ValueError, "'same'"),
        ({"padding": "same", "stride": 2}, ValueError, "stride"),
        ({"groups": 3}, ValueError, "3 groups"),
        ({"activation": "softmax"}, ValueError, "relu"),
        ({"algorithm": "fft"}, ValueError, "implicit"),
        ({"precision": "half"}, ValueError, "tf32"),
        ({"algorithm": "direct", "rung": "tiled"}, ValueError, "im2col"),
    ],
)
def test_invalid_arguments_raise(default_device, overrides, error, message):
    with pytest.raises(error, match=message):
        tc.conv2d(**{"x": np.zeros((1, 3, 8, 8), "f4"), "weight": np.zeros((4, 3, 3, 3), "f4")} | overrides)


@pytest.mark.parametrize(
    "dtype", ["f4", *(pytest.param(dtype, marks=pytest.mark.exhaustive) for dtype in ("f2", "i1", "f8"))]
)
@given(data=st.data())
def test_im2col_and_filter_transform(default_device, dtype, data):
    x, weight, _, geometry, _ = data.draw(draw_conv_case(dtype))
    expected = extract_windows(x, weight.shape[2:], *geometry).transpose(0, 2, 3, 1, 4, 5)
    assert np.array_equal(
        tc.im2col(x, weight.shape[2:], *geometry), expected.reshape(math.prod(expected.shape[:3]), -1)
    )
    assert np.array_equal(tc.filter_transform(weight), weight.reshape(len(weight), -1).T)


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ALGORITHM_DTYPES)
def test_more_than_two_billion_outputs(algorithm):
    cupy = pytest.importorskip("cupy")
    x = cupy.random.default_rng(0).integers(-9, 9, (1030, 128, 128, 8)).astype("f2").transpose(0, 3, 1, 2)
    weight = np.random.default_rng(0).integers(-2, 3, (128, 8, 3, 3)).astype("f2")
    result = tc.conv2d(x, cupy.asarray(weight), padding=1, algorithm=algorithm)
    assert np.array_equal(result[-1:].get(), compute_reference(x[-1:].get(), weight, (1, 1), (1, 1)))


@pytest.mark.parametrize("layout", ["contiguous", "channels last"])
def test_pointwise_filter_does_not_copy_the_input(default_device, layout):
    x = LAYOUTS[layout](make_random_array((2, 8, 32, 32), "f4"))
    weight = make_random_array((7, 8, 1, 1), "f4")
    check_conv2d(x, weight, make_random_array((7,), "f4"))
    plan = Plan(make_target(GPUS["h100"]))
    conv2d.plan_conv2d(plan, make_problem(plan, (2, 32, 32, 8), (7, 1, 1, 8), channels_last=layout == "channels last"))
    assert len(plan.launches) == 1


@pytest.mark.parametrize("size", [3, 7], ids=["whole window", "window columns"])
def test_few_channels_are_folded_in_chunks(default_device, monkeypatch, size):
    limit_workspace(monkeypatch, 20_000)
    x = LAYOUTS["channels last"](make_random_array((5, 3, 19, 20), "f2"))
    weight = make_random_array((20, 3, size, size), "f2")  # The direct mma kernel would take 24 filters.
    check_conv2d(x, weight, geometry=((2, 2), (3, 2), (1, 1)), algorithm="implicit")


def test_im2col_skips_bounds_checks_only_in_the_interior(default_device):
    x = make_random_array((2, 4, 5, 60), "f4")
    expected = extract_windows(x, (3, 3), (1, 1), (2, 2), (2, 2)).transpose(0, 2, 3, 1, 4, 5)
    assert np.array_equal(tc.im2col(x, 3, padding=2, dilation=2), expected.reshape(-1, 36))
