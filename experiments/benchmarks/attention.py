"""`tc.attention` against cuDNN's attention."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tensorcore.ops.attention.attention import attention
from tensorcore.ops.attention.config import select_config
from tensorcore.profiling import check
from tensorcore.runtime.inspection import resolve_target

from .case import Case, CaseFactories, count_bytes, make_random, to_reference_dtype
from .results import OURS

RANDOM_SHAPE_COUNT = 12


class Problem(NamedTuple):
    shape: tuple[int, int, int, int]  # batch, heads, length and head_dim
    is_causal: bool = False
    precision: str = "fp16"

    def __str__(self) -> str:
        return f"{self.precision} {'×'.join(map(str, self.shape))}{', causal' * self.is_causal}"


VISION = Problem(shape=(128, 12, 197, 64))
LONG = Problem(shape=(4, 16, 4096, 128))
LONG_CAUSAL = LONG._replace(is_causal=True)

#: By problem, the changes to the default configuration that the sweep tries on Hopper.
SWEEPS: dict[Problem, list[dict[str, Any]]] = {
    VISION: [
        {"stage_count": 2},
        {"tile_n": 112, "stage_count": 4},
        {"tile_m": 256, "warpgroup_count": 4, "tile_n": 48, "stage_count": 4, "query_stage_count": 1},
        {"tile_m": 64, "warpgroup_count": 1, "min_blocks_per_sm": 2, "tile_n": 112, "stage_count": 2},
    ],
    LONG: [
        {"use_pingpong": False},
        {"warp_specialized": False},
        {"is_persistent": False},
        {"tile_n": 160, "query_stage_count": 1},
        {"tile_n": 96, "stage_count": 3, "query_stage_count": 1},
    ],
    LONG._replace(shape=(4, 32, 4096, 64)): [
        {},
        {"tile_n": 192},
        {"tile_m": 192, "warpgroup_count": 3, "stage_count": 2},
    ],
    LONG._replace(shape=(4, 24, 4096, 80)): [{}, {"tile_n": 176, "stage_count": 2}],
    LONG_CAUSAL: [{"use_pingpong": False}, {"is_persistent": True}],
}


def list_cases(rng: np.random.Generator) -> CaseFactories:
    """Random lengths are log-uniform from 64 to 8192, in batches of about 16,384 tokens."""
    problems = [VISION, LONG, LONG_CAUSAL]
    for index in range(RANDOM_SHAPE_COUNT):
        length = int(2 ** rng.uniform(6, 13))
        shape = (16384 // length, int(rng.choice([8, 12, 16, 32])), length, (32, 64, 80, 128)[index % 4])
        problems.append(Problem(shape=shape, is_causal=index % 3 == 2, precision=str(rng.choice(["fp16", "bf16"]))))
    return {str(problem): partial(_make_case, problem, {}) for problem in problems}


def list_sweep_cases(rng: np.random.Generator) -> CaseFactories:
    return {
        ", ".join([str(problem), *(f"{name}={value}" for name, value in changes.items())]): partial(
            _make_case, problem, changes
        )
        for problem, sweep in SWEEPS.items()
        for changes in sweep
    }


def _run_cudnn(query: Tensor, key: Tensor, value: Tensor, *, is_causal: bool) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(query, key, value, is_causal=is_causal)


def _make_case(problem: Problem, changes: dict[str, Any]) -> Case:
    batch_size, head_count, length, head_dim = problem.shape
    operands = list(make_random(3, *problem.shape, precision=problem.precision))
    config = replace(select_config(resolve_target(None), problem.shape, length, problem.is_causal), **changes)
    score_count = length * (length + 1) // 2 if problem.is_causal else length**2
    expected = scaled_dot_product_attention(*map(to_reference_dtype, operands), is_causal=problem.is_causal)
    # The first causal rows average a few values of magnitude 1, so their rounding error exceeds the default `atol`.
    check_causal = partial(check, expected=expected, atol=2 * torch.finfo(operands[0].dtype).eps)
    return Case(
        ours=partial(attention, *operands, is_causal=problem.is_causal, config=config if changes else None),
        peers={"cuDNN": partial(_run_cudnn, *operands, is_causal=problem.is_causal)},
        expected=expected,
        checks=dict.fromkeys((OURS, "cuDNN"), check_causal) if problem.is_causal else {},
        operation_count=4 * batch_size * head_count * score_count * head_dim,
        precision=problem.precision,
        traffic_bytes=count_bytes(*operands, operands[0]),
    )
