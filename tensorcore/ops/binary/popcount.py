"""The implementations on CUDA cores, and the cooperative kernel that runs a whole network with them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorcore import ptx
from tensorcore.kernels.binary import popcount
from tensorcore.kernels.binary.popcount import MIN_BLOCKS_PER_SM, THREAD_COUNT, TILE_M, LayerArguments
from tensorcore.kernels.indexing import make_fast_divmod
from tensorcore.ops.binary.packing import pack_on_host
from tensorcore.ops.binary.problem import BinaryConvProblem, get_input_error, pack_first_layer_weights, pad_threshold
from tensorcore.ops.implementation import Implementation
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import ceil_div
from tensorcore.target import Target

#: The word size of each popcount algorithm.
WORD_BITS = {"popcount": 64, "popcount32": 32}
MAX_SMALL_GEMM_CTA_COUNT = 512


class LayerCall(NamedTuple):
    """A layer's device function, its arguments, and the number of threads that it can occupy."""

    function: ptx.Op
    arguments: LayerArguments
    thread_count: int


class PopcountSmallGemm(Implementation[BinaryConvProblem, None]):
    """XOR and popcount with one warp per dot product, for a latency-bound GEMM."""

    name = "small popcount GEMM"

    def __init__(self, word_bits: int) -> None:
        self.word_bits = word_bits

    def get_unsupported_reason(self, problem: BinaryConvProblem) -> Exception | None:
        if not problem.is_gemm or problem.pixel_count * _get_tile_count_n(problem) > MAX_SMALL_GEMM_CTA_COUNT:
            return ValueError(f"{self.name} needs a GEMM of at most {MAX_SMALL_GEMM_CTA_COUNT} tiles of 1 × 32 sums")
        return get_input_error(self.name, problem)

    def plan_launches(self, plan: Plan, problem: BinaryConvProblem, config: None) -> None:
        use_pdl = plan.target.supports_pdl
        kernel = popcount.make_small_gemm_kernel(self.word_bits, use_pdl)
        grid = _get_tile_count_n(problem), problem.pixel_count
        plan.launch(kernel, grid, popcount.SMALL_GEMM_THREAD_COUNT, problem.make_params(), use_pdl=use_pdl)


class PopcountConv(Implementation[BinaryConvProblem, None]):
    """XOR and popcount, for any binary layer."""

    name = "popcount"

    def __init__(self, word_bits: int) -> None:
        self.word_bits = word_bits

    def get_unsupported_reason(self, problem: BinaryConvProblem) -> Exception | None:
        return get_input_error(self.name, problem)

    def plan_launches(self, plan: Plan, problem: BinaryConvProblem, config: None) -> None:
        _plan_layer_call(plan, self.make_call(problem))

    def make_call(self, problem: BinaryConvProblem) -> LayerCall:
        tile_count_n = _get_tile_count_n(problem)
        task_count = ceil_div(problem.pixel_count * problem.epilogue.pool_size**2, TILE_M) * tile_count_n
        return LayerCall(
            function=popcount.make_binary_layer(self.word_bits),
            arguments=(problem.make_params(), make_fast_divmod(tile_count_n), task_count),
            thread_count=32 * task_count,
        )


class PopcountFirstLayer(Implementation[BinaryConvProblem, None]):
    """fp32 additions with signs from packed filters, for any first layer."""

    name = "popcount first layer"

    def get_unsupported_reason(self, problem: BinaryConvProblem) -> Exception | None:
        return get_input_error(self.name, problem, takes_real_input=True)

    def pack_weights(self, plan: Plan, problem: BinaryConvProblem) -> BinaryConvProblem:
        return pack_first_layer_weights(plan, problem, _pack_first_layer_filters, pad_threshold)

    def plan_launches(self, plan: Plan, problem: BinaryConvProblem, config: None) -> None:
        _plan_layer_call(plan, self.make_call(problem))

    def make_call(self, problem: BinaryConvProblem) -> LayerCall:
        return LayerCall(
            function=popcount.make_first_layer(problem.x.dtype),
            arguments=(problem.make_first_layer_params(), make_fast_divmod(problem.pixel_count), problem.out.size),
            thread_count=problem.out.size,
        )


def plan_cooperative_network(plan: Plan, problems: Sequence[BinaryConvProblem], word_bits: int) -> None:
    """Plan a first layer and one or more binary layers as one cooperative kernel."""
    first_problem, *binary_problems = problems
    if not first_problem.out.size:
        return
    first_layer = PopcountFirstLayer()
    first_call = first_layer.make_call(first_layer.pack_weights(plan, first_problem))
    binary_calls = list(map(PopcountConv(word_bits).make_call, binary_problems))
    kernel = popcount.make_network_kernel(first_call.function, binary_calls[0].function)
    grid = _get_cta_count(plan.target, max(call.thread_count for call in (first_call, *binary_calls)))
    binary_arguments = tuple(call.arguments for call in binary_calls)
    plan.launch(kernel, grid, THREAD_COUNT, first_call.arguments, binary_arguments, cooperative=True)


def _pack_first_layer_filters(signs: np.ndarray) -> np.ndarray:
    """Pack (K, R, S, C) signs along K, as (words, R, S, C)."""
    return np.moveaxis(pack_on_host(np.moveaxis(signs, 0, -1) > 0), -1, 0)


def _plan_layer_call(plan: Plan, call: LayerCall) -> None:
    use_pdl = plan.target.supports_pdl
    kernel = popcount.make_layer_kernel(call.function, use_pdl)
    plan.launch(kernel, _get_cta_count(plan.target, call.thread_count), THREAD_COUNT, *call.arguments, use_pdl=use_pdl)


def _get_tile_count_n(problem: BinaryConvProblem) -> int:
    return ceil_div(problem.column_count, 32)


def _get_cta_count(target: Target, thread_count: int) -> int:
    """Return at most one wave. A small problem gets one CTA per warp, which spreads it over the SMs."""
    return min(ceil_div(thread_count, 32), MIN_BLOCKS_PER_SM * target.multiprocessor_count)
