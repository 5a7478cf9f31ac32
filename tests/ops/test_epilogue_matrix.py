"""Every implementation against every feature of the epilogue: each case matches NumPy, or is refused."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from tensorcore.ops.conv.direct import DIRECT
from tensorcore.ops.conv.direct_mma import DIRECT_MMA
from tensorcore.ops.conv.few_channels import FEW_CHANNELS
from tensorcore.ops.conv.im2col import Im2colConv
from tensorcore.ops.conv.problem import Conv2dProblem, ProjectionShortcut
from tensorcore.ops.conv.simt import SIMT_IMPLICIT
from tensorcore.ops.conv.sm80 import SM80
from tensorcore.ops.conv.sm90 import SM90
from tensorcore.ops.conv.weight_stationary import WEIGHT_STATIONARY
from tensorcore.ops.conv.winograd import WINOGRAD
from tensorcore.ops.epilogue import Epilogue, FinalStep
from tensorcore.ops.gemm.algorithms import IMPLEMENTATIONS
from tensorcore.ops.gemm.bf16x3 import Bf16x3Gemm
from tensorcore.ops.gemm.problem import GemmProblem
from tensorcore.ops.user_epilogue import bind_function, parse_epilogue
from tensorcore.ops.window import Window
from tensorcore.runtime.operation import Operation
from tests.ops.activations import ACTIVATIONS
from tests.reference import convolve_nhwc, make_small_integers

WINDOW = Window((3, 3), padding=(1, 1))
COLUMN_COUNT = 48


@dataclass(frozen=True)
class Kernel:
    implementation: object
    kernel_arch: str = "sm_90a"
    split_k: int = 1
    channel_count: int = 0  # for a convolution
    dtype: str = "f2"
    refused_features: frozenset = field(default_factory=frozenset)


def refuse(*names):
    return {"refused_features": frozenset(names)}


SCALED = "scale", "row scale", "residual scale", "dequantized", "requantized", "all"
FP32_CONV_REFUSALS = "shortcut", "scaled shortcut", "dequantized", "requantized"
KERNELS = {
    **{name: Kernel(IMPLEMENTATIONS[name]) for name in ("naive", "tiled", "warptiled", "wgmma")},
    "wmma": Kernel(IMPLEMENTATIONS["wmma"], "sm_75"),
    "mma": Kernel(IMPLEMENTATIONS["mma"], "sm_80"),
    "warptiled split-K": Kernel(IMPLEMENTATIONS["warptiled"], split_k=2),
    "mma split-K": Kernel(IMPLEMENTATIONS["mma"], "sm_80", split_k=2),
    "wgmma split-K": Kernel(IMPLEMENTATIONS["wgmma"], split_k=2),
    "bf16x3": Kernel(Bf16x3Gemm(IMPLEMENTATIONS["wgmma"]), dtype="f4", **refuse(*SCALED, "final residual")),
    "direct": Kernel(DIRECT, channel_count=3, **refuse("shortcut", "scaled shortcut")),
    "im2col": Kernel(Im2colConv(), channel_count=8, **refuse("shortcut", "scaled shortcut")),
    "direct mma": Kernel(
        DIRECT_MMA,
        "sm_80",
        channel_count=3,
        **refuse("shortcut", "scaled shortcut", "fp64 output", "dequantized", "requantized"),
    ),
    "winograd": Kernel(WINOGRAD, channel_count=8, dtype="f4", **refuse(*FP32_CONV_REFUSALS)),
    "simt conv": Kernel(SIMT_IMPLICIT, channel_count=16, dtype="f4", **refuse(*FP32_CONV_REFUSALS)),
    "few channels": Kernel(FEW_CHANNELS, channel_count=3, **refuse("shortcut", "scaled shortcut")),
    "sm80 conv": Kernel(SM80, "sm_80", channel_count=32, **refuse("scaled shortcut")),
    "sm90 conv": Kernel(SM90, channel_count=32),
    "weight-stationary": Kernel(
        WEIGHT_STATIONARY,
        channel_count=32,
        **refuse(
            "fp32 residual",
            "row scale",
            "function",
            "fp32 output",
            "fp64 output",
            "dequantized",
            "all",
            "shortcut",
            "scaled shortcut",
        ),
    ),
}


def add_position(value, row, column, table, factor):
    return value * factor + table[column] + row % 5


# The inputs that each feature has, and its other settings.
FEATURES = {
    "none": {},
    "bias, residual and relu": {"bias": True, "residual": "same", "activation": "relu"},
    "all": {
        "bias": True,
        "residual": "f4",
        "activation": "relu6",
        "scale": True,
        "row_scale": True,
        "residual_scale": 0.5,
        "function": True,
    },
    "requantized": {
        "dtype": "u1",
        "out_dtype": "u1",
        "scale": True,
        "bias": True,
        "residual": "same",
        "residual_scale": 0.5,
        "activation": "relu",
    },
    "shortcut": {"shortcut": True, "residual": "same", "bias": True},
    "scaled shortcut": {"shortcut": True, "scale": True},
    "bias": {"bias": True},
    "residual": {"residual": "same"},
    "fp32 residual": {"residual": "f4"},
    "scale": {"scale": True},
    "row scale": {"row_scale": True},
    "residual scale": {"residual": "same", "residual_scale": 0.25},
    "function": {"function": True},
    "final steps": {"residual": "same", "final_steps": (FinalStep("leaky_relu", 0.25), FinalStep("subtract", 3))},
    "final residual": {"residual": "same", "activation": "relu", "final_steps": (FinalStep("multiply"),)},
    "fp32 output": {"out_dtype": "f4", "bias": True},
    "fp64 output": {"out_dtype": "f8", "residual": "same"},
    "dequantized": {"dtype": "i1", "out_dtype": "f2", "scale": True},
    **{name: {"activation": name, "bias": True} for name in ACTIVATIONS if name},
}
FINAL_FUNCTIONS = {
    "leaky_relu": lambda x, slope: np.where(x > 0, x, x * slope),
    "subtract": np.subtract,
    "multiply": np.multiply,
}
QUICK_FEATURES = "none", "bias", "residual", "relu", "bias, residual and relu", "all", "shortcut"
QUICK_KERNELS = "naive", "warptiled", "mma", "mma split-K", "wgmma", "direct", "sm80 conv", "weight-stationary"


def list_cases():
    for kernel_name, kernel in KERNELS.items():
        for feature_name, feature in FEATURES.items():
            if feature.get("shortcut") and not kernel.channel_count:
                continue
            is_quick = (kernel_name in QUICK_KERNELS and feature_name in QUICK_FEATURES) or (
                kernel_name,
                feature_name,
            ) == ("sm90 conv", "requantized")
            marks = () if is_quick else pytest.mark.exhaustive
            yield pytest.param(
                kernel.kernel_arch, kernel, feature_name, id=f"{kernel_name}-{feature_name}", marks=marks
            )


@Operation
def run_problem(plan, a, b, out, bias, residual, scale, row_scale, shortcut_x, shortcut_weight, *arguments):
    *function_operands, kernel, activation, residual_scale, final_steps, function_key = arguments
    epilogue = Epilogue(
        bias=bias,
        residual=residual,
        activation=activation,
        final_steps=final_steps,
        function=bind_function(function_key, function_operands, a.dtype),
        scale=scale,
        row_scale=row_scale and row_scale.broadcast_to(out.shape),
        residual_scale=residual_scale,
    )
    if kernel.channel_count:
        shortcut = shortcut_x and ProjectionShortcut(x=shortcut_x, weight=shortcut_weight, stride=1)
        problem = Conv2dProblem(
            target=plan.target, x=a, weight=b, out=out, window=WINDOW, epilogue=epilogue, shortcut=shortcut
        )
    else:
        problem = GemmProblem(target=plan.target, a=a, b=b, out=out, epilogue=epilogue, precision="split")
    config = None
    if kernel.split_k > 1:
        config = replace(kernel.implementation.select_config(problem), split_k=kernel.split_k)
    kernel.implementation.plan(plan, problem, config)
    return out


@pytest.mark.parametrize(("kernel_arch", "kernel", "feature_name"), list(list_cases()), indirect=["kernel_arch"])
def test_result_matches_numpy_or_is_refused(kernel_arch, kernel, feature_name):
    feature = FEATURES[feature_name]
    rng = np.random.default_rng(0)
    dtype = np.dtype(feature.get("dtype", kernel.dtype))
    out_dtype = np.dtype(feature.get("out_dtype", dtype))

    def make_operand(*shape):
        return rng.integers(0, 3, shape).astype(dtype) if dtype == np.uint8 else make_small_integers(rng, shape, dtype)

    shortcut_x = shortcut_weight = None
    if kernel.channel_count:
        a = make_operand(2, 9, 7, kernel.channel_count)
        b = make_operand(COLUMN_COUNT, 3, 3, kernel.channel_count)
        expected = convolve_nhwc(a, b, WINDOW)
        rows = np.arange(2 * 9 * 7).reshape(2, 9, 7, 1)
        if feature.get("shortcut"):
            shortcut_x = make_operand(2, 9, 7, 16)
            shortcut_weight = make_operand(COLUMN_COUNT, 1, 1, 16)
            expected += convolve_nhwc(shortcut_x, shortcut_weight, Window((1, 1)))
    else:
        a = make_operand(2, 37, 272)
        b = make_operand(2, COLUMN_COUNT, 272)
        expected = a.astype(float) @ b.astype(float).mT
        rows = np.arange(37)[:, None]

    # Powers of two keep every step exact, so that only the activation and the last rounding can differ.
    row_scale = scale = bias = residual = None
    if feature.get("row_scale"):
        row_scale = np.exp2(rng.integers(-2, 1, (*expected.shape[:-1], 1))).astype("f4")
        expected *= row_scale
    if feature.get("scale"):
        scale = np.exp2(rng.integers(-2, 1, COLUMN_COUNT)).astype("f4")
        expected *= scale
    if feature.get("bias"):
        bias = make_small_integers(rng, COLUMN_COUNT, "f4")
        expected += bias
    if "residual" in feature:
        residual = rng.integers(0, 9, expected.shape).astype(out_dtype if feature["residual"] == "same" else "f4")
        expected += residual * feature.get("residual_scale", feature_name != "final residual")
    expected = ACTIVATIONS[feature.get("activation")](expected)
    final_steps = feature.get("final_steps", ())
    for function, number in final_steps:
        expected = FINAL_FUNCTIONS[function](expected, residual if number is None else number)
    function_key, function_operands = None, ()
    if feature.get("function"):
        table = make_small_integers(rng, COLUMN_COUNT, "f4")
        function_key, function_operands = parse_epilogue(add_position, (table, 0.5))
        expected = add_position(expected, rows, slice(None), table, 0.5)
    expected = np.clip(np.rint(expected), 0, 255) if out_dtype == np.uint8 else expected

    out = np.full(expected.shape, 99 if out_dtype == np.uint8 else math.nan, out_dtype)
    arrays = a, b, out, bias, residual, scale, row_scale, shortcut_x, shortcut_weight, *function_operands
    options = kernel, feature.get("activation"), feature.get("residual_scale", 1.0), final_steps, function_key
    if feature_name in kernel.refused_features:
        with pytest.raises(ValueError, match=r"needs|cannot|no shortcut|neither"):
            run_problem(arrays, *options)
        return
    run_problem(arrays, *options)
    if feature.get("activation") in (None, "relu", "relu6"):
        np.testing.assert_array_equal(out, expected.astype(out_dtype))
    else:
        np.testing.assert_allclose(out.astype(float), expected, rtol=max(np.finfo(out_dtype).eps, 1e-5), atol=1e-7)
