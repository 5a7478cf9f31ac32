import numpy as np
import pytest

import tensorcore as tc
from tensorcore.dtypes import bfloat16
from tensorcore.ops.conv import grouped
from tensorcore.ops.conv.problem import Conv2dProblem
from tensorcore.ops.epilogue import Epilogue
from tensorcore.ops.window import Window
from tensorcore.runtime.operation import Operation
from tensorcore.runtime.plan import Constant, Plan
from tensorcore.target import GPUS, make_target
from tests.ops.images import LAYOUTS
from tests.reference import convolve_nhwc, make_small_integers


def convolve_groups(x, weight, window):
    """Convolve (N, H, W, C) images with (K, R, S, C / groups) filters."""
    group_count = x.shape[3] // weight.shape[3]
    groups = zip(np.split(x, group_count, 3), np.split(weight, group_count), strict=True)
    return np.concatenate([convolve_nhwc(images, filters, window) for images, filters in groups], 3)


def make_operands(channel_count, filter_count, group_count, window, dtype, image_size=(9, 10)):
    rng = np.random.default_rng(channel_count)
    x = make_small_integers(rng, (2, *image_size, channel_count), dtype)
    weight = make_small_integers(rng, (filter_count, *window.size, channel_count // group_count), dtype)
    return x, weight, make_small_integers(rng, filter_count, np.int32 if dtype == np.int8 else np.float32)


def make_problem(plan, x, weight, bias, window):
    out = plan.empty((x.shape[0], *window.get_output_size(*x.shape[1:3]), weight.shape[0]), x.dtype)
    return Conv2dProblem(
        target=plan.target,
        x=x,
        weight=weight,
        out=out,
        window=window,
        epilogue=Epilogue(bias=bias, activation="relu"),
        group_count=x.shape[3] // weight.shape[3],
    )


def check_conv2d(channel_count, filter_count, group_count, window, dtype, layout="channels last", **keywords):
    x, weight, bias = make_operands(channel_count, filter_count, group_count, window, dtype)
    expected = (convolve_groups(x, weight, window) + bias).transpose(0, 3, 1, 2)
    residual = make_small_integers(np.random.default_rng(1), expected.shape, dtype)
    result = tc.conv2d(
        LAYOUTS[layout](x.transpose(0, 3, 1, 2)),
        weight.transpose(0, 3, 1, 2),
        bias,
        window.stride,
        window.padding,
        window.dilation,
        group_count,
        residual=residual,
        activation="relu",
        **keywords,
    )
    np.testing.assert_array_equal(result, np.maximum(expected + residual, 0).astype(result.dtype))


WINDOW_3X3 = Window((3, 3), padding=(1, 1))
IRREGULAR_WINDOW = Window((2, 3), stride=(2, 1), padding=(1, 2), dilation=(3, 2))


@pytest.mark.parametrize("counts", [(16, 16, 16), (40, 40, 10)], ids=["depthwise", "grouped"])
def test_groups_with_a_bias_a_residual_and_relu(default_device, counts):
    check_conv2d(*counts, WINDOW_3X3, np.float16)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("counts", "window", "dtype", "layout"),
    [
        ((16, 16, 16), Window((5, 5), (2, 2), (2, 2)), bfloat16, "contiguous"),
        ((6, 6, 6), IRREGULAR_WINDOW, np.float16, "channels last"),
        ((5, 5, 5), WINDOW_3X3, np.float32, "reversed"),
        ((8, 16, 8), WINDOW_3X3, np.float16, "misaligned"),
        ((72, 48, 3), IRREGULAR_WINDOW, np.float16, "contiguous"),
        ((96, 96, 2), Window((2, 5), (1, 2), (0, 3)), np.float16, "channels last"),
        ((112, 112, 2), WINDOW_3X3, bfloat16, "channels last"),
        ((192, 192, 2), Window((1, 1)), np.float16, "channels last"),
        ((34, 38, 2), WINDOW_3X3, np.float32, "contiguous"),
        ((6, 9, 3), IRREGULAR_WINDOW, np.int8, "strided"),
        ((4, 4, 4), WINDOW_3X3, np.float64, "fortran"),
    ],
)
def test_every_dtype_layout_and_group_width(kernel_arch, counts, window, dtype, layout):
    check_conv2d(*counts, window, dtype, layout)


@pytest.mark.exhaustive
@pytest.mark.parametrize("algorithm", ["direct", "im2col", "implicit"])
def test_a_requested_algorithm_runs_each_group(default_device, algorithm):
    check_conv2d(16, 24, 2, WINDOW_3X3, np.float16, algorithm=algorithm)


@pytest.mark.exhaustive
@pytest.mark.parametrize("counts", [(16, 16, 16), (16, 16, 2), (6, 9, 3)])
def test_an_epilogue_function_gets_the_pixel_and_the_filter(default_device, counts):
    x, weight, _ = make_operands(*counts, WINDOW_3X3, np.float16)
    result = tc.conv2d(
        x.transpose(0, 3, 1, 2),
        weight.transpose(0, 3, 1, 2),
        padding=1,
        groups=counts[2],
        epilogue=lambda value, row, column: value + row * 100 + column,
        out_dtype=np.float32,
    )
    expected = convolve_groups(x, weight, WINDOW_3X3) + np.arange(180).reshape(2, 9, 10, 1) * 100 + np.arange(counts[1])
    np.testing.assert_array_equal(result.transpose(0, 2, 3, 1), expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("implementation", "counts"), [(grouped.DEPTHWISE, (24, 24, 24)), (grouped.GROUPED_MMA, (48, 48, 6))]
)
@pytest.mark.parametrize("window", [WINDOW_3X3, Window((3, 3), (2, 2), (1, 1)), Window((7, 7), padding=(3, 3))])
def test_every_configuration_is_exact_and_spills_nothing(default_device, implementation, counts, window):
    x, weight, bias = make_operands(*counts, window, np.float16)

    def plan_configs(plan, x):
        problems = []
        weights = plan.constant(Constant(weight)), plan.constant(Constant(bias))
        for config in implementation.list_configs(make_problem(plan, x, *weights, window)):
            problems.append(make_problem(plan, x, *weights, window))
            implementation.plan(plan, problems[-1], config)
        assert len(plan.launches) == len(problems) > 1, "constant filters are packed on the host"
        assert [tc.inspect(launch).spills for launch in plan.launches] == [0] * len(problems)
        return tuple(problem.out for problem in problems)

    for result in Operation(plan_configs)([x]):
        np.testing.assert_array_equal(result, np.maximum(convolve_groups(x, weight, window) + bias, 0).astype(x.dtype))


def test_the_depthwise_kernel_gives_a_thread_fewer_pixels_in_a_small_problem():
    def select_pixel_count(batch_size):
        plan = Plan(make_target(GPUS["h100"]))
        x = plan.empty((batch_size, 14, 14, 384), np.float16)
        problem = make_problem(plan, x, plan.empty((384, 3, 3, 1), np.float16), None, WINDOW_3X3)
        return grouped.DEPTHWISE.select_config(problem).pixels_per_thread

    assert (select_pixel_count(1), select_pixel_count(128)) == (2, 7)


@pytest.mark.parametrize(
    ("filter_shape", "groups", "message"),
    [((6, 2, 1, 1), 0, "positive integer"), ((6, 2, 1, 1), 2, "in each of 2 groups"), ((6, 2, 1, 1), 4, "6 filters")],
)
def test_invalid_groups_are_rejected(default_device, filter_shape, groups, message):
    with pytest.raises(ValueError, match=message):
        tc.conv2d(np.zeros((1, 8, 2, 2), np.float16), np.zeros(filter_shape, np.float16), groups=groups)


@pytest.mark.parametrize(("channel_count", "filter_count", "group_count"), [(32, 32, 8), (120, 80, 5), (72, 72, 3)])
def test_an_infinity_affects_only_its_own_group(default_device, channel_count, filter_count, group_count):
    window = Window((3, 3), stride=(2, 1), padding=(1, 1))
    x, weight, _ = make_operands(channel_count, filter_count, group_count, window, np.float16)
    x[0, 4, 5, channel_count // 2] = np.inf
    x[1, 8, 9, 0] = np.nan
    with np.errstate(invalid="ignore"):
        expected = convolve_groups(x, weight, window).transpose(0, 3, 1, 2)
    result = tc.conv2d(x.transpose(0, 3, 1, 2), weight.transpose(0, 3, 1, 2), None, (2, 1), 1, groups=group_count)
    np.testing.assert_array_equal(result, expected)
