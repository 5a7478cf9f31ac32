"""`precision="split"`: an fp32 product as the six largest of the nine products of bf16 terms."""

from dataclasses import replace
from typing import Any

import numpy as np

from tensorcore.dtypes import bfloat16
from tensorcore.kernels.decompose_bf16x3 import THREAD_COUNT, VECTOR_SIZE, DecomposeParams, decompose_bf16x3
from tensorcore.kernels.indexing import make_fast_divmod
from tensorcore.kernels.matrices import make_strided_matrices
from tensorcore.ops.elementwise.copy import ensure_aligned
from tensorcore.ops.epilogue import Epilogue
from tensorcore.ops.gemm.problem import GemmProblem, drop_broadcast_batch
from tensorcore.ops.implementation import Implementation
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import Tensor, ceil_div, round_up

_TERM_ALIGNMENT = 64  # elements, so that each term starts on a cache line


class Bf16x3Gemm(Implementation[GemmProblem, Any]):
    """Three launches of a tensor-core implementation. Along K, A's terms are (low, middle, high), and B's the reverse.

    Shifting one against the other pairs terms of equal magnitude: three pairs, then two, then high with high. Each
    product is the next one's residual. Only the last is large enough for the tensor cores' truncation to matter.
    """

    def __init__(self, implementation: Implementation[GemmProblem, Any]) -> None:
        self.name = implementation.name
        self.config_type = implementation.config_type
        self._implementation = implementation

    def get_unsupported_reason(self, problem: GemmProblem) -> Exception | None:
        if not problem.epilogue.accepts_partial_sum:
            return ValueError(
                'precision="split" adds partial products as residuals, so it cannot scale the sum '
                "or use a residual after the activation"
            )
        return self._implementation.get_unsupported_reason(replace(problem, precision="tf32"))

    def list_configs(self, problem: GemmProblem) -> list[Any]:
        return self._implementation.list_configs(_describe_last_product(problem))

    def select_config(self, problem: GemmProblem) -> Any:
        return self._implementation.select_config(_describe_last_product(problem))

    def plan(self, plan: Plan, problem: GemmProblem, config: Any = None) -> None:
        """With no `config`, each of the three products selects its own."""
        if reason := self.get_unsupported_reason(problem):
            raise reason
        self.plan_launches(plan, problem, config)

    def plan_launches(self, plan: Plan, problem: GemmProblem, config: Any) -> None:
        term_k = round_up(problem.k, _TERM_ALIGNMENT)
        a = _plan_decompose(plan, problem.a, term_k, is_high_first=False)
        b = _plan_decompose(plan, problem.b, term_k, is_high_first=True)
        residual = problem.epilogue.residual
        for pair_count in 3, 2, 1:
            product = replace(problem, a=a[..., -pair_count * term_k :], b=b[..., : pair_count * term_k])
            if pair_count > 1:
                product = replace(
                    product, out=plan.empty(problem.out.shape, np.float32), epilogue=Epilogue(residual=residual)
                )
            else:
                product = replace(
                    product, epilogue=replace(problem.epilogue, residual=residual), promote_accumulator=True
                )
            self._implementation.plan(plan, product, config)
            residual = product.out


def _describe_last_product(problem: GemmProblem) -> GemmProblem:
    return replace(problem, a=replace(problem.a, dtype=bfloat16), promote_accumulator=True)


def _plan_decompose(plan: Plan, operand: Tensor, term_k: int, is_high_first: bool) -> Tensor:
    """Return (batch, rows, 3 × term_k) in bf16, contiguous along the same axis as the operand."""
    matrices = drop_broadcast_batch(operand)
    batch_count, row_count, _ = matrices.shape
    if operand.strides[1] == 1 != operand.strides[2]:
        destination = plan.empty((batch_count, 3 * term_k, round_up(row_count, 2 * VECTOR_SIZE)), bfloat16)
        terms = destination.T
        source = matrices.T
        term_shape = term_k, destination.shape[2] // VECTOR_SIZE
    else:
        destination = plan.empty((batch_count, row_count, 3 * term_k), bfloat16)
        terms = destination
        source = matrices
        term_shape = row_count, term_k // VECTOR_SIZE
    source = ensure_aligned(plan, source, VECTOR_SIZE)
    term_bytes = term_k * terms.byte_strides[2]
    params = DecomposeParams(
        source=make_strided_matrices(source),
        destination=make_strided_matrices(destination),
        term_offsets=tuple(np.int64(index * term_bytes) for index in ((0, 1, 2) if is_high_first else (2, 1, 0))),
        vector_count=batch_count * term_shape[0] * term_shape[1],
        row_count=make_fast_divmod(term_shape[0]),
        vectors_per_row=make_fast_divmod(term_shape[1]),
        source_row_count=source.shape[1],
        source_vectors_per_row=source.shape[2] // VECTOR_SIZE,
    )
    plan.launch(decompose_bf16x3, ceil_div(params.vector_count, THREAD_COUNT), THREAD_COUNT, params)
    return terms[:, :row_count].broadcast_to((operand.shape[0], row_count, 3 * term_k))
