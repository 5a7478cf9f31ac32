"""Selects among the implicit-GEMM implementations of a convolution."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tensorcore.ops.conv.problem import Conv2dProblem
from tensorcore.ops.conv.sm75_mixed import SM75_MIXED
from tensorcore.ops.conv.sm80 import SM80
from tensorcore.ops.conv.sm90 import SM90
from tensorcore.ops.conv.weight_stationary import WEIGHT_STATIONARY
from tensorcore.ops.implementation import Implementation
from tensorcore.ops.window import Window
from tensorcore.runtime.plan import Plan

#: From the fastest.
IMPLICIT_IMPLEMENTATIONS: tuple[Implementation[Conv2dProblem, Any], ...] = (WEIGHT_STATIONARY, SM90, SM75_MIXED, SM80)


def plan_implicit_conv2d(
    plan: Plan,
    problem: Conv2dProblem,
    config: object = None,
    implementations: Sequence[Implementation[Conv2dProblem, Any]] = IMPLICIT_IMPLEMENTATIONS,
) -> None:
    """Plan `problem` on the first implementation that supports it, among those that `config` configures."""
    candidates = [item for item in implementations if config is None or type(config) is item.config_type]
    if not candidates:
        raise ValueError(f"{config} does not configure the implicit algorithm")
    window = problem.window
    if window.size == (1, 1) and not window.is_padded and not problem.x.is_aligned:  # Copy only the pixels read.
        problem = replace(problem, x=problem.x[:, :: window.stride[0], :: window.stride[1]], window=Window((1, 1)))
    next((item for item in candidates if item.can_implement(problem)), candidates[-1]).plan(plan, problem, config)
