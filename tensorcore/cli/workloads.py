"""The problems and models that `tune` and `warmup` take. Each is planned on tensors that have no memory."""

import argparse
import math
import random
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

import tensorcore as tc
from tensorcore.cli.options import MAX_BATCH_SIZE
from tensorcore.cli.workload_options import PRECISIONS, WORKLOAD_SYNTAX
from tensorcore.graph import operators
from tensorcore.graph.model import CompiledModel
from tensorcore.graph.sizes import resolve_shape
from tensorcore.jit.compiler import CompileRequest
from tensorcore.models.resnet import ResNet18
from tensorcore.models.weights import get_resnet18_shapes
from tensorcore.ops.conv.conv2d import plan_conv2d
from tensorcore.ops.conv.problem import Conv2dProblem
from tensorcore.ops.gemm import keywords
from tensorcore.ops.gemm.algorithms import plan_gemm
from tensorcore.ops.gemm.problem import GemmProblem
from tensorcore.ops.images import check_output_size
from tensorcore.ops.window import Window
from tensorcore.runtime.plan import Plan
from tensorcore.target import Target

type Workload = Callable[[Plan], object]

_USUAL_SAMPLE_COUNT = 1500


def parse_workloads(options: argparse.Namespace) -> list[Workload]:
    if max(options.batch_size or [1]) > MAX_BATCH_SIZE:
        raise ValueError(f"--batch-size {max(options.batch_size):,} is over the limit of {MAX_BATCH_SIZE:,}")
    return [workload for text in options.workloads for workload in _parse_workload(text, options)]


def list_usual_workloads(precision: str) -> list[Workload]:
    """Return a fixed sample of products and convolutions, large enough that their plans use every common variant."""
    generator = random.Random(0)

    def draw_size(low: int, high: int, multiple: int = 1) -> int:
        return round(low * (high / low) ** generator.random() / multiple) * multiple

    workloads: list[Workload] = []
    for _ in range(_USUAL_SAMPLE_COUNT):
        multiple = generator.choice((1, 8, 64))  # The alignment of rows selects among variants.
        sizes = [draw_size(1, 32768), draw_size(64, 16384, multiple), draw_size(64, 65536, multiple)]
        workloads += [partial(plan_product, precision, is_linear, sizes) for is_linear in (True, False)]
        image_size = draw_size(7, 112)
        channel_count = generator.choice((3, 16, draw_size(32, 1024, 32), draw_size(64, 1024, 64)))
        sizes = [draw_size(1, 256), channel_count, image_size, image_size, draw_size(32, 512, 32)]
        workloads.append(partial(plan_convolution, precision, [*sizes, generator.choice((1, 3))]))
    return workloads


def list_compile_requests(workloads: Iterable[Workload], target: Target) -> list[CompileRequest]:
    requests = []
    for workload in workloads:
        plan = Plan(target)
        workload(plan)
        requests += [launch.make_compile_request(target.architecture, "cubin") for launch in plan.launches]
    return list(dict.fromkeys(requests))


def plan_product(precision_name: str, is_linear: bool, sizes: Sequence[int], plan: Plan) -> None:
    """Plan `tc.linear` or `tc.matmul` on contiguous operands."""
    m, n, k = sizes
    dtype, precision = PRECISIONS[precision_name]
    problem = GemmProblem(
        target=plan.target,
        a=plan.empty((1, m, k), dtype),
        b=plan.empty((1, n, k), dtype) if is_linear else plan.empty((1, k, n), dtype).T,
        out=plan.empty((1, m, n), keywords.get_default_dtype(dtype)),
        precision=precision,
    )
    plan_gemm(plan, problem)


def plan_convolution(precision_name: str, sizes: Sequence[int], plan: Plan) -> None:
    """Plan `tc.conv2d` on channels-last operands, with k filters of r × r and a padding of r // 2."""
    n, c, h, w, k, r, stride = (*sizes, 1)[:7]
    dtype, precision = PRECISIONS[precision_name]
    window = Window(size=(r, r), stride=(stride, stride), padding=(r // 2, r // 2))
    problem = Conv2dProblem(
        target=plan.target,
        x=plan.empty((n, h, w, c), dtype),
        weight=plan.empty((k, r, r, c), dtype),
        out=plan.empty((n, *check_output_size(window, h, w), k), keywords.get_default_dtype(dtype)),
        window=window,
        precision=precision,
    )
    plan_conv2d(plan, problem)


def _parse_workload(text: str, options: argparse.Namespace) -> list[Workload]:
    if match := re.fullmatch(r"(matmul|linear|conv2d):([1-9][0-9]{0,8}(?:[x×][1-9][0-9]{0,8})*)", text):
        sizes = [int(size) for size in re.split("[x×]", match[2])]
        if match[1] == "conv2d" and len(sizes) in (6, 7):
            return [partial(plan_convolution, options.precision, sizes)]
        if match[1] != "conv2d" and len(sizes) == 3:
            return [partial(plan_product, options.precision, match[1] == "linear", sizes)]
    if text == "resnet18":
        resnet = tc.models.resnet18(_make_resnet18_weights())
        return [partial(_plan_resnet18, resnet, batch_size) for batch_size in options.batch_size or [1]]
    if not Path(text).expanduser().is_file():
        raise ValueError(f"{text!r} is not {WORKLOAD_SYNTAX}")
    model = tc.load(text)
    return [partial(_plan_model, model, size) for size in options.batch_size or [model.graph.example_batch_size]]


def _make_resnet18_weights() -> dict[str, np.ndarray]:
    """Tuning depends on the shapes only, so random weights save a download."""
    rng = np.random.default_rng(0)
    return {
        name: rng.standard_normal(shape, np.float32) * math.prod(shape[1:]) ** -0.5
        if len(shape) > 1
        else np.ones(shape, np.float32)
        for name, shape in get_resnet18_shapes().items()
    }


def _plan_resnet18(model: ResNet18, batch_size: int, plan: Plan) -> None:
    model.plan(plan, plan.empty((batch_size, 224, 224, 3), np.float16).transpose(0, 3, 1, 2))


def _plan_model(model: CompiledModel, batch_size: int, plan: Plan) -> None:
    inputs = []
    for node in model.graph.inputs:
        assert isinstance(node.operator, operators.Input)
        inputs.append(plan.empty(resolve_shape(node.shape, batch_size), node.operator.dtype))
    model.plan(plan, *inputs)
