from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest

import tensorcore as tc
from experiments.benchmarks.manual import find_definition, load_kernel
from tensorcore import tile
from tensorcore.ops.attention.config import select_config
from tensorcore.ops.attention.plan import plan_attention
from tensorcore.runtime.plan import Plan
from tensorcore.target import GPUS, make_target


@pytest.mark.parametrize(("name", "max_line_count"), [("gemm", 30), ("specialized_gemm", 30), ("gated_mlp", 40)])
def test_the_kernels_of_the_manual_are_short(name, max_line_count):
    definition = find_definition(name)
    assert definition.end_lineno - definition.decorator_list[0].lineno < max_line_count


@pytest.mark.exhaustive
def test_the_gated_mlp_is_one_wide_product_on_hopper():
    matrix = np.empty((256, 256), np.float16)
    arrays = [tile.TiledArray(matrix, shape) for shape in ((128, 64), (64, 128), (64, 128), (128, 128))]
    inspection = tc.inspect(load_kernel("gated_mlp", cluster_size=2), *arrays, gpu="h100")
    assert inspection.instructions["HGMMA.64x256x16.F32"] == 4
    assert inspection.stack == 0


@pytest.mark.exhaustive
def test_every_swept_attention_config_compiles_without_spills():
    pytest.importorskip("torch")
    target = make_target(GPUS["h100"])
    for problem, sweep in import_module("experiments.benchmarks.attention").SWEEPS.items():
        for changes in sweep:
            config = replace(select_config(target, problem.shape[3], problem.shape[2], problem.is_causal), **changes)
            plan = Plan(target)
            tensors = (plan.empty(problem.shape, np.float16) for _ in range(4))
            plan_attention(plan, *tensors, is_causal=problem.is_causal, scale=None, config=config)
            assert tc.inspect(plan.launches[0], gpu="h100").stack == 0, config
