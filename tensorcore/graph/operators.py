"""The operators of the IR. Each validates its attributes and its inputs' shapes, and infers its result's shape.

Images are (N, C, H, W) and filters (K, C, R, S), as in PyTorch. A tensor has no layout until it is lowered.
"""

import abc
from dataclasses import dataclass

import numpy as np

from tensorcore.graph.sizes import (
    Shape,
    Size,
    broadcast_shapes,
    have_equal_element_counts,
    replace_size,
    require_fixed,
    resolve_size,
)
from tensorcore.kernels.elementwise import Expression
from tensorcore.kernels.epilogue.activations import get_activation
from tensorcore.kernels.scalar_functions import FUNCTIONS
from tensorcore.ops.conv import stem
from tensorcore.ops.elementwise.resample import INTERPOLATION_MODES
from tensorcore.ops.epilogue import FinalStep
from tensorcore.ops.images import check_output_size
from tensorcore.ops.pooling.pool import check_pooled_size
from tensorcore.ops.reduction import REDUCTIONS
from tensorcore.ops.window import Pair, Window
from tensorcore.runtime.plan import Constant

FLOAT_DTYPE_NAMES = ("float16", "bfloat16", "float32")
INPUT_DTYPE_NAMES = (*FLOAT_DTYPE_NAMES, "uint8", "bool")
QUANTIZED_DTYPE_NAMES = ("uint8", "int8")
MAX_SHORTCUT_STRIDE = 8
FUSED_POOL_WINDOW = Window(size=(2, 2), stride=(2, 2))


class Operator(abc.ABC):
    """A subclass is a frozen dataclass, whose fields are its attributes."""

    @abc.abstractmethod
    def infer_shape(self, *shapes: Shape) -> Shape:
        """Return the result's shape for the inputs' shapes. Raise ValueError if anything is invalid."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _get_image_size(shape: Shape) -> Pair:
    require(len(shape) == 4, f"images must have shape (N, C, H, W), not {shape}")
    return require_fixed(shape[2]), require_fixed(shape[3])


def _check_axes(axes: tuple[int, ...], shape: Shape) -> None:
    is_valid = len(set(axes)) == len(axes) and all(0 <= axis < len(shape) for axis in axes)
    require(axes and is_valid, f"{axes} are not distinct axes of shape {shape}")


def _check_epilogue(activation: str | None, bias: Shape, filter_count: Size) -> None:
    require(bias == (filter_count,), f"the bias has shape {bias}, and there are {filter_count} output channels")
    if activation is not None:
        get_activation(activation, np.dtype(np.float32))


@dataclass(frozen=True, kw_only=True)
class Input(Operator):
    """An argument of the graph. With a floating-point `dtype`, a call may pass any floating-point type.

    int32 is for packed signs.
    """

    shape: Shape
    dtype: str

    def infer_shape(self, *shapes: Shape) -> Shape:
        require(not shapes, "an input has no operands")
        is_valid = self.dtype in (*INPUT_DTYPE_NAMES, "int32")
        require(is_valid, f"an input is {', '.join(INPUT_DTYPE_NAMES)}, not {self.dtype}")
        return self.shape


@dataclass(frozen=True, kw_only=True)
class Literal(Operator):
    """A constant, such as a layer's weights: fp32, or int32 for packed signs."""

    constant: Constant

    def infer_shape(self, *shapes: Shape) -> Shape:
        require(not shapes, "a constant has no operands")
        dtype = self.constant.array.dtype
        require(dtype in (np.float32, np.int32), f"a constant is float32 or int32, not {dtype}")
        return self.constant.array.shape


@dataclass(frozen=True, kw_only=True)
class Conv2d(Operator):
    """Inputs: images, filters and a bias. Then a residual, or the images and 1×1 filters of a projection shortcut."""

    window: Window
    group_count: int = 1
    activation: str | None = None
    final_steps: tuple[FinalStep, ...] = ()
    shortcut_stride: int | None = None

    def infer_shape(self, *shapes: Shape) -> Shape:
        x, weight, bias, *addends = shapes
        output_size = check_output_size(self.window, *_get_image_size(x))
        require(weight[2:] == self.window.size, f"filters of shape {weight} do not match {self.window}")
        require(
            self.group_count > 0
            and require_fixed(weight[1]) * self.group_count == x[1]
            and require_fixed(weight[0]) % self.group_count == 0,
            f"filters of shape {weight} do not fit images of shape {x} in {self.group_count} groups",
        )
        _check_epilogue(self.activation, bias, weight[0])
        shape = x[0], weight[0], *output_size
        if self.shortcut_stride is None:
            require(addends in ([], [shape]), f"the residual has shape {addends}, and the result has shape {shape}")
        else:
            shortcut = Conv2d(window=Window((1, 1), (self.shortcut_stride, self.shortcut_stride)))
            is_supported = self.group_count == 1 and self.shortcut_stride <= MAX_SHORTCUT_STRIDE and len(addends) == 2
            require(is_supported and shortcut.infer_shape(*addends, bias) == shape, "the shortcut does not fit")
        return shape


@dataclass(frozen=True, kw_only=True)
class Stem(Operator):
    """ResNet's stem as one layer. Inputs: images, and constant filters and bias."""

    has_relu: bool = True

    def infer_shape(self, *shapes: Shape) -> Shape:
        x, weight, bias = shapes
        require(weight[:2] == (stem.FILTER_COUNT, 3), f"the stem's filters have shape {weight}")
        return MaxPool(window=stem.POOL_WINDOW).infer_shape(
            Conv2d(window=stem.CONV_WINDOW).infer_shape(x, weight, bias)
        )


@dataclass(frozen=True, kw_only=True)
class PooledConv2d(Operator):
    """A convolution and a 2×2 max-pool as one layer, on CUDA cores. Inputs: images, filters and a bias."""

    layer: Conv2d

    def infer_shape(self, *shapes: Shape) -> Shape:
        x, weight, bias = shapes
        return MaxPool(window=FUSED_POOL_WINDOW).infer_shape(self.layer.infer_shape(x, weight, bias))


@dataclass(frozen=True, kw_only=True)
class Linear(Operator):
    """Inputs: x (..., in), a weight (out, in), a bias, and optionally a residual."""

    activation: str | None = None
    final_steps: tuple[FinalStep, ...] = ()

    def infer_shape(self, *shapes: Shape) -> Shape:
        x, weight, bias, *residual = shapes
        require(len(weight) == 2 and x[-1:] == weight[1:], f"a weight of shape {weight} does not fit shape {x}")
        _check_epilogue(self.activation, bias, weight[0])
        shape = *x[:-1], weight[0]
        require(residual in ([], [shape]), f"the residual has shape {residual}, and the result has shape {shape}")
        return shape


@dataclass(frozen=True, kw_only=True)
class Quantize(Operator):
    """Rounds to the nearest integer, saturates, and stores that as `dtype`. Any other operator reads it as a number."""

    dtype: str = "uint8"

    def infer_shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        require(self.dtype in QUANTIZED_DTYPE_NAMES, f"a quantized tensor is uint8 or int8, not {self.dtype}")
        return x


@dataclass(frozen=True, kw_only=True)
class Int8Layer(Operator):
    """`activation(sum * scale + bias + residual * residual_scale)`, where the sum is exact.

    Inputs: those of `layer`, and then `scale`. The activations are quantized, and the weights are integers within ±127.
    """

    layer: Conv2d | Linear
    residual_scale: float = 1.0

    def infer_shape(self, *shapes: Shape) -> Shape:
        *operands, scale = shapes
        require(scale == operands[2], f"the scale has shape {scale}, and the bias has shape {operands[2]}")
        require(isinstance(self.layer, Linear) or self.layer.group_count == 1, "an int8 convolution has one group")
        return self.layer.infer_shape(*operands)


@dataclass(frozen=True, kw_only=True)
class Matmul(Operator):
    """A product of matrices, whose leading axes broadcast."""

    def infer_shape(self, *shapes: Shape) -> Shape:
        a, b = shapes
        require(min(len(a), len(b)) >= 2 and a[-1] == b[-2], f"cannot multiply shapes {a} and {b}")
        return *broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1]


@dataclass(frozen=True, kw_only=True)
class Attention(Operator):
    """Inputs: a query, a key and a value of shape (batch, heads, length, head_dim), and optionally an additive mask.

    The mask broadcasts. If it has 4 axes, it may also repeat along the batch axis, as that of shifted windows does.
    """

    scale: float
    is_causal: bool = False

    def infer_shape(self, *shapes: Shape) -> Shape:
        query, key, value, *masks = shapes
        is_valid = len(query) == len(value) == 4 and key == (*query[:2], value[2], query[3]) and value[:2] == query[:2]
        require(is_valid, f"attention cannot combine shapes {query}, {key} and {value}")
        scores = *query[:3], key[2]
        require(len(masks) + self.is_causal <= 1, "attention takes one mask, or is causal")
        if masks and len(masks[0]) == 4 and isinstance(period := masks[0][0], int):
            masks = [masks[0][1:]] if resolve_size(query[0], 1) % period == 0 else masks
        require(broadcast_shapes(scores, *masks) == scores, f"the mask does not broadcast to shape {scores}")
        return *query[:3], value[3]


@dataclass(frozen=True, kw_only=True)
class MaxPool(Operator):
    window: Window
    ceil_mode: bool = False

    def infer_shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        return *x[:2], *check_pooled_size(self.window, *_get_image_size(x), self.ceil_mode)


@dataclass(frozen=True, kw_only=True)
class AveragePool(Operator):
    window: Window
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None

    def infer_shape(self, *shapes: Shape) -> Shape:
        require(self.window.dilation == (1, 1), "an average pool has no dilation")
        require(self.divisor_override != 0, "divisor_override must not be zero")
        return MaxPool(window=self.window, ceil_mode=self.ceil_mode).infer_shape(*shapes)


@dataclass(frozen=True, kw_only=True)
class AdaptivePool(Operator):
    size: Pair
    is_maximum: bool

    def infer_shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        _get_image_size(x)
        return *x[:2], *self.size


@dataclass(frozen=True, kw_only=True)
class Interpolate(Operator):
    """As PyTorch's `interpolate`. A scale factor replaces the ratio of the sizes in the coordinates of the taps."""

    size: Pair
    mode: str
    align_corners: bool = False
    scale_factors: tuple[float | None, float | None] = (None, None)

    def infer_shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        _get_image_size(x)
        require(self.mode in INTERPOLATION_MODES, f"mode is {', '.join(INTERPOLATION_MODES)}, not {self.mode!r}")
        require(not (self.align_corners and self.mode.startswith("nearest")), f"{self.mode} has no align_corners")
        require(all(factor is None or factor > 0 for factor in self.scale_factors), "a scale factor must be positive")
        return *x[:2], *self.size


@dataclass(frozen=True, kw_only=True)
class Gather(Operator):
    """Takes `indices[i]` along `axes[i]`: one axis, or H and W of images. The index -1 gives `fill_value`."""

    axes: tuple[int, ...]
    indices: tuple[tuple[int, ...], ...]
    fill_value: float = 0.0

    def infer_shape(self, *shapes: Shape) -> Shape:
        (shape,) = shapes
        _check_axes(self.axes, shape)
        require(
            len(self.axes) == 1 or (self.axes, len(shape)) == ((2, 3), 4), f"cannot gather axes {self.axes} at once"
        )
        for axis, indices in zip(self.axes, self.indices, strict=True):
            size = require_fixed(shape[axis])
            require(all(-1 <= index < size for index in indices), f"an index exceeds axis {axis} of size {size}")
            shape = replace_size(shape, axis, len(indices))
        return shape


@dataclass(frozen=True, kw_only=True)
class LayerNorm(Operator):
    """Along the last axis. Inputs: x, a weight and a bias."""

    eps: float

    def infer_shape(self, *shapes: Shape) -> Shape:
        x, weight, bias = shapes
        require(x and x[-1:] == weight == bias, f"a weight and a bias of shapes {weight} and {bias} do not fit {x}")
        return x


@dataclass(frozen=True, kw_only=True)
class Softmax(Operator):
    """Along the last axis."""

    is_log: bool = False

    def infer_shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        require(x, "softmax needs at least one axis")
        return x


@dataclass(frozen=True, kw_only=True)
class Reduce(Operator):
    """The reduced axes remain, with size 1."""

    reduction: str
    axes: tuple[int, ...]

    def infer_shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        _check_axes(self.axes, x)
        require(self.reduction in REDUCTIONS, f"a reduction is {', '.join(REDUCTIONS)}, not {self.reduction!r}")
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(x))


@dataclass(frozen=True, kw_only=True)
class Elementwise(Operator):
    expression: Expression

    def infer_shape(self, *shapes: Shape) -> Shape:
        require(self.expression, "an expression needs an instruction")
        for slot, (function, operands) in enumerate(self.expression, len(shapes)):
            require(function in FUNCTIONS, f"unknown function {function!r}: choose from {', '.join(FUNCTIONS)}")
            arity = FUNCTIONS[function].arity
            require(len(operands) == arity, f"{function} takes {arity} operands, not {len(operands)}")
            require(all(0 <= operand < slot for operand in operands), f"{function} has an undefined operand")
        return broadcast_shapes(*shapes)


@dataclass(frozen=True, kw_only=True)
class Concat(Operator):
    axis: int

    def infer_shape(self, *shapes: Shape) -> Shape:
        first, *_ = shapes
        _check_axes((self.axis,), first)
        is_valid = all(
            len(shape) == len(first) and replace_size(shape, self.axis, first[self.axis]) == first for shape in shapes
        )
        require(is_valid, f"cannot concatenate shapes {shapes} along axis {self.axis}")
        return replace_size(first, self.axis, sum(shape[self.axis] for shape in shapes))


@dataclass(frozen=True, kw_only=True)
class Reshape(Operator):
    shape: Shape

    def infer_shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        require(have_equal_element_counts(x, self.shape), f"cannot reshape {x} to {self.shape}")
        return self.shape


@dataclass(frozen=True, kw_only=True)
class Permute(Operator):
    axes: tuple[int, ...]

    def infer_shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        require(sorted(self.axes) == list(range(len(x))), f"{self.axes} is not a permutation of the axes of {x}")
        return tuple(x[axis] for axis in self.axes)


@dataclass(frozen=True, kw_only=True)
class Slice(Operator):
    axis: int
    start: int
    stop: int
    step: int = 1

    def infer_shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        _check_axes((self.axis,), x)
        is_valid = 0 <= self.start < self.stop <= require_fixed(x[self.axis]) and self.step > 0
        require(is_valid, f"{self.start}:{self.stop}:{self.step} is empty, or exceeds axis {self.axis} of shape {x}")
        return replace_size(x, self.axis, len(range(self.start, self.stop, self.step)))


@dataclass(frozen=True, kw_only=True)
class Broadcast(Operator):
    shape: Shape

    def infer_shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        require(broadcast_shapes(x, self.shape) == self.shape, f"cannot broadcast {x} to {self.shape}")
        return self.shape
