"""`conv2d`: checks its arguments and selects an algorithm."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorcore.dtypes import FLOAT_DTYPES, INTEGER_DTYPES
from tensorcore.kernels.simt.warptiled import SimtConfig
from tensorcore.ops import images
from tensorcore.ops.conv import grouped
from tensorcore.ops.conv.algorithms import IMPLICIT_IMPLEMENTATIONS, plan_implicit_conv2d
from tensorcore.ops.conv.direct import DIRECT
from tensorcore.ops.conv.direct_mma import DIRECT_MMA
from tensorcore.ops.conv.few_channels import FEW_CHANNELS
from tensorcore.ops.conv.im2col import Im2colConv, is_plain_gemm
from tensorcore.ops.conv.problem import Conv2dProblem, get_implicit_gemm_error, is_faster_on_tensor_cores
from tensorcore.ops.conv.simt import SIMT_IMPLICIT
from tensorcore.ops.conv.winograd import WINOGRAD
from tensorcore.ops.elementwise.copy import plan_copy
from tensorcore.ops.epilogue import Epilogue
from tensorcore.ops.gemm import keywords
from tensorcore.ops.gemm.algorithms import GemmConfig, check_options
from tensorcore.ops.gemm.keywords import check_call
from tensorcore.ops.tracing import traceable
from tensorcore.ops.user_epilogue import bind_function
from tensorcore.ops.validation import IntOrPair, check_dtype, parse_int_pair, prepare_channel_vector
from tensorcore.ops.window import Pair, Window
from tensorcore.runtime.operation import Operation
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import Tensor

ALGORITHMS = ("auto", "direct", "im2col", "implicit", "winograd")

# On CUDA cores, `direct` is faster while the im2col matrix would have a short K or little reuse.
_MIN_DIRECT_PIXELS_PER_SM = 512  # One thread goes through all the channels.
_MAX_DIRECT_SPAN = 16


@traceable
def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: IntOrPair = 1,
    padding: IntOrPair | str = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    *,
    residual: Any = None,
    activation: str | None = None,
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Sequence[Any] = (),
    out_dtype: Any = None,
    out: Any = None,
    algorithm: str = "auto",
    precision: str = "full",
    rung: str = "auto",
    config: GemmConfig | None = None,
) -> Any:
    """`epilogue(activation(x ⋆ weight + bias + residual))` for (N, C, H, W) `x` and (K, C / groups, R, S) filters.

    The positional arguments are PyTorch's, and the keywords are as in `matmul`. The result has the memory format of
    `x`. An epilogue's `row` is the output pixel `(n * P + p) * Q + q`, and its `column` the filter. `rung` is the
    `matmul` algorithm behind `algorithm="im2col"`, and `config` configures that GEMM or the implicit one.
    """
    if isinstance(groups, bool) or not isinstance(groups, int | np.integer) or groups < 1:
        raise ValueError(f"groups must be a positive integer, not {groups!r}")
    function_key, function_operands = check_call(epilogue, epilogue_args, out, config)
    geometry = (
        parse_int_pair(stride, "stride"),
        padding if isinstance(padding, str) else parse_int_pair(padding, "padding"),
        parse_int_pair(dilation, "dilation"),
        groups,
    )
    options = geometry, activation, function_key, out_dtype, algorithm, precision, rung, config
    return _run_conv2d((x, weight, bias, residual, *function_operands, out), options)


def select_algorithm(problem: Conv2dProblem) -> str:
    """Return the algorithm that `auto` uses."""
    channel_count = problem.x.shape[3]
    if not get_implicit_gemm_error(problem) and is_faster_on_tensor_cores(problem):
        is_transposed_gemm = problem.dtype.itemsize == 2 and is_plain_gemm(problem) and not problem.x.is_contiguous
        return "im2col" if is_transposed_gemm else "implicit"
    if WINOGRAD.is_faster_than_gemm(problem):
        return "winograd"
    is_narrow = channel_count <= 16 or (channel_count <= 64 and problem.out.shape[3] <= 32)
    fills_gpu = problem.pixel_count >= _MIN_DIRECT_PIXELS_PER_SM * problem.target.multiprocessor_count
    has_small_window = 1 < max(problem.window.span) <= _MAX_DIRECT_SPAN
    if (channel_count <= 4 or (is_narrow and fills_gpu)) and has_small_window:
        return "direct"
    return "implicit" if SIMT_IMPLICIT.can_implement(problem) and not is_plain_gemm(problem) else "im2col"


def plan_conv2d(
    plan: Plan, problem: Conv2dProblem, algorithm: str = "auto", rung: str = "auto", config: GemmConfig | None = None
) -> None:
    """Plan a problem of any size, including 0."""
    if problem.group_count != 1:
        _plan_grouped_conv2d(plan, problem, algorithm, rung, config)
        return
    if algorithm == "auto" and (rung != "auto" or config):
        needs_gemm = rung != "auto" or isinstance(config, SimtConfig) or get_implicit_gemm_error(problem)
        algorithm = "im2col" if needs_gemm else "implicit"
    elif algorithm == "auto":
        algorithm = select_algorithm(problem)
    is_simt_implicit = algorithm == "implicit" and problem.dtype == np.float32 and problem.precision == "full"
    if algorithm == "implicit" and not is_simt_implicit and (error := get_implicit_gemm_error(problem)):
        raise error
    if not problem.out.size:
        return
    if algorithm == "direct":
        DIRECT.plan(plan, problem, config)  # type: ignore[arg-type]
    elif algorithm == "winograd":
        WINOGRAD.plan(plan, problem, config)  # type: ignore[arg-type]
    elif algorithm == "im2col":
        Im2colConv(rung, config).plan(plan, problem)
    elif is_simt_implicit:
        SIMT_IMPLICIT.plan(plan, problem, config)  # type: ignore[arg-type]
    else:
        plan_implicit_conv2d(plan, problem, config, (DIRECT_MMA, FEW_CHANNELS, *IMPLICIT_IMPLEMENTATIONS))


def _plan_grouped_conv2d(
    plan: Plan, problem: Conv2dProblem, algorithm: str, rung: str, config: GemmConfig | None
) -> None:
    """Wide groups, and those with a requested algorithm or configuration, run as one convolution each."""
    is_requested = (algorithm, rung, config) != ("auto", "auto", None)
    if is_requested and problem.epilogue.function:
        raise ValueError("with groups and an epilogue function, leave algorithm, rung and config at their defaults")
    if not problem.out.size:
        return
    if is_requested or grouped.should_split_groups(problem):
        for group in grouped.split_groups(problem):
            plan_conv2d(plan, group, algorithm, rung, config)
    else:
        next(item for item in grouped.IMPLEMENTATIONS if item.can_implement(problem)).plan(plan, problem)


def _plan_call(
    plan: Plan, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *arguments: Any
) -> Tensor:
    *function_operands, out, options = arguments
    geometry, activation, function_key, out_dtype, algorithm, precision, rung, config = options
    stride, padding, dilation, group_count = geometry
    nhwc = images.view_as_nhwc(x)
    _check_operands(nhwc, weight, group_count)
    _check_options(algorithm, precision, rung)
    keywords.check_activation(activation, x.dtype)
    channels_last = images.is_channels_last(nhwc)
    window = Window(size=(weight.shape[2], weight.shape[3]), stride=stride, dilation=dilation)
    window = _apply_padding(window, padding)
    output_size = images.check_output_size(window, *nhwc.shape[1:3])
    shape = *x.shape[:-3], weight.shape[0], *output_size
    function = bind_function(function_key, function_operands, x.dtype)
    output_dtype = keywords.resolve_output_dtype(x.dtype, out_dtype, out, function)
    if out:
        keywords.check_output(out, shape)
    if out and _is_dense(out) and not out.buffer.aliases_input:
        result = images.view_as_nhwc(out)
    else:
        result = images.allocate_images(
            plan, (nhwc.shape[0], *output_size, weight.shape[0]), output_dtype, channels_last
        )
    epilogue = Epilogue(
        bias=prepare_channel_vector(plan, "bias", bias, weight.shape[0], x.dtype),
        residual=residual and images.view_as_nhwc(keywords.broadcast_residual(residual, shape, x.dtype)),
        activation=activation,
        function=function,
    )
    problem = Conv2dProblem(
        target=plan.target,
        x=nhwc,
        weight=images.view_as_nhwc(weight),
        out=result,
        window=window,
        epilogue=epilogue,
        precision=precision,
        group_count=int(group_count),
    )
    plan_conv2d(plan, problem, algorithm, rung, config)
    if out and result.buffer != out.buffer:
        plan_copy(plan, result, images.view_as_nhwc(out))
    return out or images.view_as_nchw(x, result)


def _is_dense(nchw: Tensor) -> bool:
    return nchw.is_contiguous or images.view_as_nhwc(nchw).is_contiguous


def _check_operands(x: Tensor, weight: Tensor, group_count: int) -> None:
    check_dtype("conv2d", x, FLOAT_DTYPES + INTEGER_DTYPES)
    if weight.dtype != x.dtype:
        raise TypeError(f"the images and the filters must have one type, not {x.dtype} and {weight.dtype}")
    if weight.ndim != 4:
        raise ValueError(f"filters are (K, C, R, S), not of shape {weight.shape}")
    if weight.shape[1] * group_count != x.shape[3]:
        groups = f" in each of {group_count} groups" * (group_count > 1)
        raise ValueError(f"the images have {x.shape[3]} channels, and the filters {weight.shape[1]}{groups}")
    if weight.shape[0] % group_count:
        raise ValueError(f"{weight.shape[0]} filters do not divide into {group_count} groups")
    if not x.shape[3]:
        raise ValueError("the images have no channels")


def _check_options(algorithm: str, precision: str, rung: str) -> None:
    if algorithm not in ALGORITHMS:
        raise ValueError(f"unknown algorithm {algorithm!r}: choose from {', '.join(ALGORITHMS)}")
    if rung != "auto" and algorithm not in ("auto", "im2col"):
        raise ValueError(f"`rung` selects the GEMM of the im2col algorithm, and {algorithm} has none")
    check_options(rung, precision)


def _apply_padding(window: Window, padding: Pair | str) -> Window:
    if not isinstance(padding, str):
        return replace(window, padding=padding)
    if padding not in ("valid", "same"):
        raise ValueError(f"padding is a number, a pair, 'valid' or 'same', not {padding!r}")
    if padding == "valid":
        return window
    if window.stride != (1, 1):
        raise ValueError(f"padding 'same' needs a stride of 1, not {window.stride}")
    (top, extra_rows), (left, extra_columns) = (divmod(max(span - 1, 0), 2) for span in window.span)
    return replace(window, padding=(top, left), extra_padding=(extra_rows, extra_columns))


_run_conv2d = Operation(_plan_call, out=True)
