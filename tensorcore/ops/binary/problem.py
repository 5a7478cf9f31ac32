"""The description of a binary layer, independent of its implementation."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tensorcore.kernels.binary.layer import (
    UNREACHABLE_SUM,
    BinaryConvParams,
    ConvShape,
    FirstLayerParams,
    OutputMode,
    OutputParams,
)
from tensorcore.kernels.indexing import make_fast_divmod
from tensorcore.kernels.types import DeviceAddress
from tensorcore.ops.binary.packing import get_word_count
from tensorcore.ops.constants import convert_constant
from tensorcore.ops.images import check_output_size
from tensorcore.ops.window import Pair, Window
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import Tensor
from tensorcore.target import Target

MAX_K = UNREACHABLE_SUM // 2
MAX_OUTPUT_WORD_COUNT = 2**30
POINTWISE_WINDOW = Window((1, 1))


@dataclass(frozen=True, kw_only=True)
class BinaryEpilogueSpec:
    """A max-pool of size 1 or 2, and then a threshold, a scale and bias, or neither.

    The vectors are fp32, except `invert_mask`: packed bits, set for the channels to invert after a pool of size 2.
    """

    pool_size: int = 1
    threshold: Tensor | None = None
    invert_mask: Tensor | None = None
    scale: Tensor | None = None
    bias: Tensor | None = None

    @property
    def output_mode(self) -> OutputMode:
        if self.threshold:
            return OutputMode.BITS
        return OutputMode.SCALED if self.scale else OutputMode.SUMS


@dataclass(frozen=True, kw_only=True)
class BinaryConvProblem:
    """A convolution of `x` (N, H, W, words) with `filters` (K, R, S, words), both in the format of `Bits`.

    `out` is (N, P, Q, K) or, packed, (N, P, Q, words). In a first layer, `x` is (N, H, W, C) in fp32 or uint8 with any
    strides, `filters` is a (K, R, S, C) constant of ±1, and the sums are in fp32.
    """

    target: Target
    x: Tensor
    filters: Tensor
    channel_count: int
    filter_count: int
    window: Window
    epilogue: BinaryEpilogueSpec
    out: Tensor
    lookup_table: Tensor | None = None  # only in a first layer: the fp32 (C, 256) values of uint8 inputs

    @property
    def pixel_count(self) -> int:
        """The number of output pixels, after pooling."""
        return math.prod(self.out.shape[:3])

    @property
    def column_count(self) -> int:
        """The number of output columns that a kernel must write, including the zero padding of a packed row."""
        return 32 * self.out.shape[3] if self.epilogue.output_mode == OutputMode.BITS else self.filter_count

    @property
    def is_gemm(self) -> bool:
        return self.window == POINTWISE_WINDOW and self.epilogue.pool_size == 1

    def make_conv_shape(self) -> ConvShape:
        batch_size, height, width, _ = self.x.shape
        return ConvShape(
            batch_size=batch_size,
            input_size=(height, width),
            channel_count=self.channel_count,
            filter_count=self.filter_count,
            filter_size=self.window.size,
            stride=self.window.stride,
            padding=self.window.padding,
            pool_size=self.epilogue.pool_size,
            output_height=make_fast_divmod(self.out.shape[1]),
            output_width=make_fast_divmod(self.out.shape[2]),
            pixel_count=self.pixel_count,
        )

    def make_output_params(self) -> OutputParams:
        return OutputParams(
            address=self.out.address,
            mode=self.epilogue.output_mode.value,
            row_length=self.out.shape[3],
            threshold=_get_address(self.epilogue.threshold),
            invert_mask=_get_address(self.epilogue.invert_mask),
            scale=_get_address(self.epilogue.scale),
            bias=_get_address(self.epilogue.bias),
        )

    def make_params(self) -> BinaryConvParams:
        return BinaryConvParams(
            x=self.x.address,
            filters=self.filters.address,
            pixel_bytes=4 * self.x.shape[3],
            shape=self.make_conv_shape(),
            output=self.make_output_params(),
        )

    def make_first_layer_params(self) -> FirstLayerParams:
        return FirstLayerParams(
            x=self.x.address,
            strides=tuple(map(np.int64, self.x.strides)),
            lookup_table=_get_address(self.lookup_table),
            filters=self.filters.address,
            shape=self.make_conv_shape(),
            output=self.make_output_params(),
        )


def get_input_error(name: str, problem: BinaryConvProblem, *, takes_real_input: bool = False) -> Exception | None:
    """An implementation multiplies either packed or real inputs."""
    if takes_real_input == (problem.lookup_table is not None):
        return None
    return ValueError(f"{name} needs {'real' if takes_real_input else 'packed'} inputs, not {problem.x.dtype}")


def pack_first_layer_weights(
    plan: Plan,
    problem: BinaryConvProblem,
    pack_filters: Callable[[np.ndarray], np.ndarray],
    pack_threshold: Callable[[np.ndarray, int], np.ndarray],
) -> BinaryConvProblem:
    """Convert a first layer's constants to a kernel's layout. `pack_threshold` also takes the column count."""
    assert problem.epilogue.threshold
    threshold = convert_constant(plan, problem.epilogue.threshold, pack_threshold, problem.column_count)
    filters = convert_constant(plan, problem.filters, pack_filters)
    return replace(problem, filters=filters, epilogue=replace(problem.epilogue, threshold=threshold))


def pad_threshold(threshold: np.ndarray, column_count: int) -> np.ndarray:
    """No sum passes a NaN threshold, so the padding bits of a first layer are zero."""
    return np.pad(threshold, (0, column_count - len(threshold)), constant_values=np.nan)


def make_conv_problem(
    plan: Plan,
    x: Tensor,
    filters: Tensor,
    *,
    channel_count: int,
    window: Window,
    epilogue: BinaryEpilogueSpec,
    lookup_table: Tensor | None = None,
) -> BinaryConvProblem:
    """Check the limits and allocate the output."""
    k = channel_count * math.prod(window.size)
    if k > MAX_K:
        raise ValueError(f"a sum has at most {MAX_K:,} terms, not {k:,}")
    return BinaryConvProblem(
        target=plan.target,
        x=x,
        filters=filters,
        channel_count=channel_count,
        filter_count=filters.shape[0],
        window=window,
        epilogue=epilogue,
        out=allocate_output(plan, x, filters.shape[0], window, epilogue),
        lookup_table=lookup_table,
    )


def check_channel_count(input_count: int, weight_count: int) -> None:
    if input_count != weight_count:
        raise ValueError(f"the input has {input_count} channels or columns, and the weights take {weight_count}")


def get_pooled_size(window: Window, pool_size: int, height: int, width: int) -> Pair:
    """As in PyTorch, pooling drops an odd last row or column."""
    height, width = check_output_size(window, height, width)
    if min(height, width) < pool_size:
        raise ValueError(f"a 2×2 pool does not fit the convolution's {height}×{width} output")
    return height // pool_size, width // pool_size


def allocate_output(plan: Plan, x: Tensor, filter_count: int, window: Window, epilogue: BinaryEpilogueSpec) -> Tensor:
    batch_size, height, width, _ = x.shape
    pooled_size = get_pooled_size(window, epilogue.pool_size, height, width)
    word_count = batch_size * math.prod(window.get_output_size(height, width)) * get_word_count(filter_count)
    if word_count > MAX_OUTPUT_WORD_COUNT:
        raise ValueError(
            f"the output of one call, packed as bits, can have at most {MAX_OUTPUT_WORD_COUNT:,} words, "
            f"not {word_count:,}"
        )
    row_length = get_word_count(filter_count) if epilogue.output_mode == OutputMode.BITS else filter_count
    dtype = np.float32 if epilogue.output_mode == OutputMode.SCALED else np.int32
    return plan.empty((batch_size, *pooled_size, row_length), dtype)


def _get_address(tensor: Tensor | None) -> DeviceAddress:
    return tensor.address if tensor else np.int64(0)
