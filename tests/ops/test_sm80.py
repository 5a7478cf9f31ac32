"""Every tile, instruction and loader of the sm80 GEMM: exact results against NumPy, and checks of the SASS."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorcore as tc
from tensorcore.dtypes import bfloat16
from tensorcore.ops.conv.problem import Conv2dProblem
from tensorcore.ops.conv.sm80 import SM80
from tensorcore.ops.epilogue import Epilogue
from tensorcore.ops.gemm.algorithms import IMPLEMENTATIONS
from tensorcore.ops.gemm.problem import GemmProblem
from tensorcore.ops.window import Window
from tensorcore.runtime.operation import Operation
from tensorcore.runtime.plan import Plan
from tensorcore.target import GPUS, make_target
from tensorcore.tuning.sm80 import CONFIGS, TURING_CONFIGS, ProblemShape, fit_shared_memory, list_configs
from tests.ops.images import LAYOUTS, integer_pairs, layouts
from tests.reference import convolve_nhwc, make_gemm_operand, make_small_integers

F16 = np.float16
SMALL_CONFIG = CONFIGS[-1]


def mark_exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def plan_gemm(plan, algorithm, config, a, b, out, **epilogue):
    problem = GemmProblem(target=plan.target, a=a, b=b, out=out, epilogue=Epilogue(**epilogue), precision="tf32")
    IMPLEMENTATIONS[algorithm].plan(plan, problem, config)


@Operation
def run_gemm(plan, a, b, bias, residual, dtype, activation, config, algorithm):
    out = plan.empty((*a.shape[:2], b.shape[1]), dtype)
    config = fit_shared_memory(config, plan.target, is_padded=algorithm != "mma")
    plan_gemm(plan, algorithm, config, a, b, out, bias=bias, residual=residual, activation=activation)
    return out


@Operation
def run_conv(plan, x, weight, bias, residual, out, window, config):
    config = fit_shared_memory(config, plan.target, is_padded=not plan.target.supports_mma_sync)
    epilogue = Epilogue(bias=bias, residual=residual, activation="relu")
    problem = Conv2dProblem(target=plan.target, x=x, weight=weight, out=out, window=window, epilogue=epilogue)
    SM80.plan(plan, problem, config)
    return out


@pytest.mark.parametrize(
    ("kernel_arch", "algorithm", "dtype", "transposed", "config"),
    [
        ("sm_80", "mma", F16, (False, True), CONFIGS[0]),
        ("sm_80", "mma", np.int8, (False, False), SMALL_CONFIG),
        ("sm_75", "wmma", F16, (True, False), TURING_CONFIGS[-1]),
        mark_exhaustive("sm_75", "wmma", np.uint8, (False, False), TURING_CONFIGS[0]),
        *[mark_exhaustive("sm_75", "wmma", F16, (False, True), config) for config in TURING_CONFIGS],
        *[
            mark_exhaustive("sm_80", algorithm, bfloat16, (True, True), config)
            for algorithm in ("wmma", "mma")
            for config in CONFIGS[1:]
        ],
        *[
            mark_exhaustive("sm_80", algorithm, dtype, (False, False), SMALL_CONFIG)
            for algorithm in ("wmma", "mma")
            for dtype in ("f4", "i1")
        ],
        mark_exhaustive("sm_80", "mma", F16, (False, False), replace(SMALL_CONFIG, promote_accumulator=True)),
    ],
    indirect=["kernel_arch"],
    ids=str,
)
@settings(max_examples=10)
@given(data=st.data())
def test_gemm(kernel_arch, algorithm, dtype, transposed, config, data):
    extents = st.integers(2, 300) | st.sampled_from([64, 136, 264])
    batch_count, m, n, k = data.draw(st.tuples(st.integers(1, 2), extents, extents, extents))
    rng = np.random.default_rng(0)
    a = make_gemm_operand(rng, (batch_count, m, k), dtype, is_transposed=transposed[0])
    b = make_gemm_operand(rng, (batch_count, n, k), dtype, is_transposed=transposed[1])
    out_dtype = np.int32 if a.dtype.kind in "iu" else data.draw(st.sampled_from([dtype, np.float32]))
    expected = a.astype(float) @ b.astype(float).mT
    bias, residual = (
        make_small_integers(rng, shape, out_dtype) if data.draw(st.booleans()) else None
        for shape in (n, expected.shape)
    )
    expected = sum((addend.astype(float) for addend in (bias, residual) if addend is not None), expected)
    activation = data.draw(st.sampled_from([None, "relu"]))
    config = replace(config, split_k=data.draw(st.integers(1, 3)))
    actual = run_gemm((a, b, bias, residual), out_dtype, activation, config, algorithm)
    expected = np.maximum(expected, 0) if activation else expected
    np.testing.assert_array_equal(actual.astype(float), expected.astype(out_dtype).astype(float))


@pytest.mark.parametrize(
    ("kernel_arch", "config"),
    [
        ("sm_80", SMALL_CONFIG),
        ("sm_75", TURING_CONFIGS[-1]),
        *[mark_exhaustive("sm_80", config) for config in CONFIGS[:-1]],
        *[mark_exhaustive("sm_75", config) for config in TURING_CONFIGS[:-1]],
    ],
    indirect=["kernel_arch"],
    ids=str,
)
@given(
    window=st.builds(
        Window,
        size=integer_pairs(1, 4),
        stride=integer_pairs(1, 3),
        padding=integer_pairs(0, 3),
        dilation=integer_pairs(1, 2),
    ),
    shape=st.tuples(st.integers(1, 3), st.integers(7, 20), st.integers(7, 20), st.sampled_from([8, 3, 40, 64])),
    filter_count=st.sampled_from([64, 5, 72]),
    split_k=st.integers(1, 3),
    layout=st.just(LAYOUTS["contiguous"]) | layouts,
)
def test_conv(kernel_arch, config, window, shape, filter_count, split_k, layout):
    rng = np.random.default_rng(0)
    x = make_small_integers(rng, shape, F16)
    weight = make_small_integers(rng, (filter_count, *window.size, shape[3]), F16)
    accumulator = convolve_nhwc(x, weight, window)
    bias = make_small_integers(rng, filter_count, np.float32)
    residual = make_small_integers(rng, accumulator.shape, F16)
    arrays = layout(x), layout(weight), bias, layout(residual), layout(np.full(accumulator.shape, np.nan, F16))
    actual = run_conv(arrays, window, replace(config, split_k=split_k))
    np.testing.assert_array_equal(actual, np.maximum(accumulator + bias + residual, 0).astype(F16))


@pytest.mark.parametrize(
    ("gpu", "architecture", "algorithm", "is_transposed"),
    [
        ("t4", "sm_75", "wmma", True),
        *[("a100", architecture, "mma", True) for architecture in ("sm_80", "sm_89", "sm_90a", "sm_120")],
        mark_exhaustive("a100", "sm_90a", "wmma", False),
    ],
)
def test_sass_has_mma_and_no_spills_calls_or_fp64(gpu, architecture, algorithm, is_transposed):
    plan = Plan(make_target(GPUS[gpu]))
    a = plan.empty((1, 512, 512), F16)
    plan_gemm(plan, algorithm, (TURING_CONFIGS if gpu == "t4" else CONFIGS)[0], a, a.T if is_transposed else a, a)
    inspection = tc.inspect(plan.launches[0], gpu=architecture)
    assert "HMMA" in inspection.sass
    assert ("LDGSTS" in inspection.sass) == (architecture != "sm_75")
    assert inspection.spills == 0
    assert "call" not in inspection.ptx
    assert ".f64" not in inspection.ptx


@pytest.mark.parametrize(
    ("gpu", "algorithm"), [("t4", "wmma"), ("ada", "wmma"), ("ada", "mma"), ("a100", "wmma"), ("a100", "mma")]
)
def test_every_config_fits_its_gpu(gpu, algorithm):
    plan = Plan(make_target(GPUS[gpu]))
    a = plan.empty((1, 512, 512), F16)
    for promote_accumulator in False, gpu != "t4":
        problem = GemmProblem(target=plan.target, a=a, b=a, out=a, promote_accumulator=promote_accumulator)
        for config in IMPLEMENTATIONS[algorithm].list_configs(problem):
            for operand in (a, a.T) if config.split_k == 1 else ():
                plan_gemm(plan, algorithm, config, operand, operand, a)
    assert max(launch.shared for launch in plan.launches) <= GPUS[gpu].max_shared_bytes


def test_only_small_outputs_use_split_k():
    def select_split_k(size):
        shape = ProblemShape(batch_count=1, m=size, n=size, k_bytes=32768)
        return list_configs(shape, make_target(GPUS["a100"]), is_padded=False)[0].split_k

    assert select_split_k(64) > 8
    assert select_split_k(4096) == 1


@pytest.mark.parametrize("fields", [{"tile_m": 100}, {"tile_m": 32, "warp_count_m": 4}, {"tile_k_bytes": 96}])
def test_invalid_tile_raises(fields):
    with pytest.raises(ValueError, match="must"):
        replace(SMALL_CONFIG, **fields)
