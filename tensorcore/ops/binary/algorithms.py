"""Selects the implementation of a binary layer."""

from tensorcore.ops.binary.popcount import WORD_BITS, PopcountConv, PopcountFirstLayer, PopcountSmallGemm
from tensorcore.ops.binary.problem import BinaryConvProblem
from tensorcore.ops.binary.sm80 import MmaConv
from tensorcore.ops.binary.sm90 import WgmmaConv
from tensorcore.ops.binary.weight_stationary import WeightStationaryConv, WeightStationaryFirstLayer
from tensorcore.ops.implementation import Implementation
from tensorcore.runtime.plan import Plan
from tensorcore.target import Target

ALGORITHMS = ("auto", *WORD_BITS, "mma", "wgmma")


def check_algorithm_name(algorithm: str) -> None:
    if algorithm not in ALGORITHMS:
        raise ValueError(f"algorithm must be one of {', '.join(ALGORITHMS)}, not {algorithm!r}")


def list_supported_algorithms(target: Target) -> list[str]:
    """Return the algorithms that `target` can run. With native 1-bit tensor cores, the last is the fastest."""
    algorithms = list(WORD_BITS)
    if target.supports_mma_sync:
        algorithms.append("mma")
    if target.supports_wgmma:
        algorithms.append("wgmma")
    return algorithms


def resolve_algorithm(target: Target, algorithm: str) -> str:
    """Validate `algorithm` for `target`. "auto" becomes tensor cores if they are natively 1-bit, or else popcount."""
    check_algorithm_name(algorithm)
    supported = list_supported_algorithms(target)
    if algorithm == "auto":
        return supported[-1] if target.supports_native_binary_mma else "popcount"
    if algorithm not in supported:
        raise ValueError(f"algorithm {algorithm!r} does not run on {target}; choose from {', '.join(supported)}")
    return algorithm


def list_candidates(problem: BinaryConvProblem, algorithm: str) -> list[Implementation]:
    """Return the implementations that `algorithm` allows, in order of preference. The last accepts every problem."""
    resolved = resolve_algorithm(problem.target, algorithm)
    if problem.lookup_table:
        return [WeightStationaryFirstLayer(), PopcountFirstLayer()] if resolved == "wgmma" else [PopcountFirstLayer()]
    word_bits = WORD_BITS.get(resolved, WORD_BITS["popcount"])
    small_gemm = PopcountSmallGemm(word_bits)
    tensor_cores: list[Implementation] = []
    if resolved == "wgmma":
        tensor_cores = [WeightStationaryConv(), WgmmaConv(), MmaConv()]
    elif resolved == "mma":
        tensor_cores = [MmaConv()]
    if algorithm == "auto":  # A small GEMM is latency-bound, and tensor cores need a second launch.
        return [small_gemm, *tensor_cores, PopcountConv(word_bits)]
    return [*tensor_cores, small_gemm, PopcountConv(word_bits)]


def plan_layer(plan: Plan, problem: BinaryConvProblem, algorithm: str) -> None:
    candidates = list_candidates(problem, algorithm)
    if problem.out.size:
        implementation = next(candidate for candidate in candidates if candidate.can_implement(problem))
        implementation.plan(plan, problem)
