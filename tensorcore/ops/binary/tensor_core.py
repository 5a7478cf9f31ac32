"""What the 1-bit GEMM implementations share: the popcount correction before the GEMM, and the pool after it."""

import abc
from dataclasses import replace

from tensorcore.kernels.binary import pool
from tensorcore.kernels.binary.epilogue import BinaryEpilogueParams
from tensorcore.kernels.binary.layer import OutputMode
from tensorcore.kernels.indexing import make_fast_divmod
from tensorcore.ops.binary.popcount_correction import plan_popcount_correction
from tensorcore.ops.binary.problem import BinaryConvProblem, BinaryEpilogueSpec, allocate_output, get_input_error
from tensorcore.ops.implementation import Implementation
from tensorcore.ops.pooling.pool import plan_max_pool
from tensorcore.ops.window import Window
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import Tensor, ceil_div


class TensorCoreConv[Config](Implementation[BinaryConvProblem, Config]):
    """A subclass supplies the GEMM, which counts the bits of `a AND w`."""

    def get_unsupported_reason(self, problem: BinaryConvProblem) -> Exception | None:
        if problem.epilogue.output_mode == OutputMode.SCALED:
            return ValueError(f"{self.name} has no epilogue with a scale and bias")
        if not problem.channel_count:
            return ValueError(f"{self.name} needs at least one input channel")
        return get_input_error(self.name, problem)

    def plan_launches(self, plan: Plan, problem: BinaryConvProblem, config: Config) -> None:
        """A tile's rows do not contain whole pool windows, so the pool is a separate kernel."""
        unpooled = problem
        if problem.epilogue.pool_size > 1:
            epilogue = BinaryEpilogueSpec(threshold=problem.epilogue.threshold)
            out = allocate_output(plan, problem.x, problem.filter_count, problem.window, epilogue)
            unpooled = replace(problem, epilogue=epilogue, out=out)
        correction = plan_popcount_correction(plan, unpooled)
        params = BinaryEpilogueParams(correction=correction, output=unpooled.make_output_params())
        self.plan_gemm(plan, unpooled, config, params)
        if problem.epilogue.pool_size > 1:
            _plan_pool(plan, unpooled.out, problem)

    @abc.abstractmethod
    def plan_gemm(self, plan: Plan, problem: BinaryConvProblem, config: Config, params: BinaryEpilogueParams) -> None:
        """Add the GEMM's launches for a problem without a pool."""


def _plan_pool(plan: Plan, unpooled: Tensor, problem: BinaryConvProblem) -> None:
    if problem.epilogue.output_mode == OutputMode.SUMS:
        plan_max_pool(plan, unpooled, problem.out, Window(size=(2, 2), stride=(2, 2)))
        return
    plan.launch(
        pool.pool_bits,
        ceil_div(problem.out.size, pool.THREAD_COUNT),
        pool.THREAD_COUNT,
        unpooled.address,
        unpooled.shape[1:3],
        make_fast_divmod(unpooled.shape[3]),
        problem.make_conv_shape(),
        problem.make_output_params(),
    )
