"""The layers of a `Network`. Each keeps the signs of its weights, and packs them once."""

import math
from typing import NamedTuple

import numpy as np

from tensorcore.binary.bits import Array
from tensorcore.binary.fold import Threshold, round_up_to_float32, to_numpy
from tensorcore.binary.functions import parse_pool_size
from tensorcore.graph import operators
from tensorcore.graph.ir import Node, make_literal, make_node
from tensorcore.graph.packed_operators import PackedLayer
from tensorcore.graph.sizes import require_fixed
from tensorcore.ops.binary.packing import pack_on_host
from tensorcore.ops.binary.problem import POINTWISE_WINDOW, check_channel_count
from tensorcore.ops.validation import IntOrPair, parse_int_pair
from tensorcore.ops.window import Pair, Window
from tensorcore.runtime.plan import Constant

type ThresholdLike = Threshold | Array | float

#: The mean and the standard deviation: numbers, or one value for each channel.
type Normalization = tuple[Array, Array]


class Activation(NamedTuple):
    """A node of real values or of packed signs, with `channel_count` of them at each pixel."""

    node: Node
    channel_count: int


class Layer:
    """The weights' signs in PyTorch's order, and the epilogue. A `Threshold`'s `sign` is folded into the weights.

    That is invalid if the pool precedes the batch norm, since `−max(s)` is not `max(−s)`. But `−max(s) >= t` is the
    negation of `max(s) > −t`, so such a channel keeps its weights, and its bit is inverted after the pool.
    """

    def __init__(
        self,
        weight: Array,
        *,
        ndim: int,
        threshold: ThresholdLike | None,
        pool: IntOrPair | None = None,
        pool_first: bool = False,
    ) -> None:
        weight = to_numpy(weight)
        if weight.ndim != ndim or not weight.size:
            raise ValueError(f"{type(self).__name__} takes weights of {ndim} dimensions, not of shape {weight.shape}")
        if weight.dtype.kind in "bu":
            raise TypeError(f"weights must be floats or signed integers, where w >= 0 is +1, not {weight.dtype}")
        self.signs = np.where(weight >= 0, np.int8(1), np.int8(-1))
        self.output_count = len(weight)
        self.window: Window | None = None  # None in a linear layer
        self.pool_size = parse_pool_size(pool)
        self._vectors: dict[str, Node] = {}  # as `PackedLayer` names them
        self._filters_by_pixel_count: dict[int, Node] = {}
        if threshold is None:
            return
        value, sign = threshold if isinstance(threshold, Threshold) else (threshold, 1)
        value = round_up_to_float32(self._broadcast_to_outputs("threshold", value))
        is_negative = self._broadcast_to_outputs("sign", sign) < 0
        if pool_first and self.pool_size > 1:
            value = np.where(is_negative, np.nextafter(-value, np.float32(np.inf)), value)
            self._vectors = {"threshold": make_literal(value), "invert_mask": _pack_literal(is_negative)}
        else:
            self.signs[is_negative] *= -1
            self._vectors = {"threshold": make_literal(value)}

    @property
    def has_threshold(self) -> bool:
        return "threshold" in self._vectors

    def convolution(self, x: Activation, *, name: str, algorithm: str) -> Node:
        """Return the layer's node in a network's graph. A linear layer is a convolution of one pixel."""
        pixel_count = 1 if self.window else math.prod(map(require_fixed, x.node.shape[2:]))
        channel_count = pixel_count * x.channel_count
        if self.window:
            check_channel_count(channel_count, self.signs.shape[1])
        elif channel_count != self.signs.shape[1]:
            raise ValueError(f"the input has {channel_count} values, and the weights take {self.signs.shape[1]}")
        operator = PackedLayer(
            window=self.window,
            channel_count=channel_count,
            pool_size=self.pool_size,
            vector_names=tuple(self._vectors),
            algorithm=algorithm,
        )
        if pixel_count not in self._filters_by_pixel_count:
            self._filters_by_pixel_count[pixel_count] = self._make_filters(pixel_count)
        return make_node(
            operator, x.node, self._filters_by_pixel_count[pixel_count], *self._vectors.values(), name=name
        )

    def _make_filters(self, pixel_count: int) -> Node:
        """A linear layer's weights are packed pixel by pixel, like its input, which then needs no transpose."""
        if self.window:
            return _pack_literal(self.signs.transpose(0, 2, 3, 1) > 0)
        channels_last = self.signs.reshape(self.output_count, -1, pixel_count).swapaxes(1, 2)
        return _pack_literal(channels_last > 0, (self.output_count, 1, 1, -1))

    def _broadcast_to_outputs(self, name: str, values: Array) -> np.ndarray:
        values = to_numpy(values).astype(np.float64)
        if values.shape not in ((), (1,), (self.output_count,)):
            raise ValueError(f"{name} has shape {values.shape}, and there are {self.output_count} outputs")
        if np.isnan(values).any():
            raise ValueError(f"{name} contains NaN")
        return np.broadcast_to(values, self.output_count)


class Conv2d(Layer):
    """`tc.binary.conv2d` with (K, C, R, S) weights.

    `threshold` may be the result of `fold_batch_norm`. With `pool_first`, the pool precedes that batch norm.
    """

    def __init__(
        self,
        weight: Array,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        *,
        threshold: ThresholdLike | None = None,
        pool: IntOrPair | None = None,
        pool_first: bool = False,
    ) -> None:
        super().__init__(weight, ndim=4, threshold=threshold, pool=pool, pool_first=pool_first)
        self.window = _make_window(self.signs.shape[2:], stride, padding)


class Linear(Layer):
    """`tc.binary.linear` with (out, in) weights. It reads images in (C, H, W) order, as after `torch.nn.Flatten`."""

    def __init__(self, weight: Array, *, threshold: ThresholdLike | None = None) -> None:
        super().__init__(weight, ndim=2, threshold=threshold)


class OutputLayer(Linear):
    """A `Linear` whose result is `sum * scale + bias`, in fp32."""

    def __init__(self, weight: Array, scale: Array | float = 1, bias: Array | float = 0) -> None:
        super().__init__(weight)
        for name, values in ("scale", scale), ("bias", bias):
            self._vectors[name] = make_literal(self._broadcast_to_outputs(name, values))


class FirstLayer(Layer):
    """A `Conv2d`, or with (out, in) weights a `Linear`, whose input is real. Its sums have fp32 precision.

    With `normalize=(mean, std)`, a uint8 input is read as `(pixel / 255 − mean) / std`. Other dtypes are read as is.
    """

    def __init__(
        self,
        weight: Array,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        *,
        threshold: ThresholdLike,
        pool: IntOrPair | None = None,
        pool_first: bool = False,
        normalize: Normalization | None = None,
    ) -> None:
        if threshold is None:
            raise ValueError("a first layer needs a threshold")
        weight = to_numpy(weight)
        ndim = 2 if weight.ndim == 2 else 4
        super().__init__(weight, ndim=ndim, threshold=threshold, pool=pool, pool_first=pool_first)
        window = _make_window(self.signs.shape[2:] or (1, 1), stride, padding)
        if ndim == 4:
            self.window = window
        elif window != POINTWISE_WINDOW or self.pool_size > 1:
            raise ValueError("a first layer with (out, in) weights has no stride, padding or pool")
        self._vectors["lookup_table"] = make_literal(_make_lookup_table(self.signs.shape[1], normalize))

    def _make_filters(self, pixel_count: int) -> Node:
        return make_literal(self.signs.transpose(0, 2, 3, 1) if self.window else self.signs[:, None, None])


def _pack_literal(is_positive: np.ndarray, shape: tuple[int, ...] | None = None) -> Node:
    words = pack_on_host(is_positive)
    return make_node(operators.Literal(constant=Constant(words.reshape(shape or words.shape))))


def _make_window(size: Pair, stride: IntOrPair, padding: IntOrPair) -> Window:
    return Window(size=size, stride=parse_int_pair(stride, "stride"), padding=parse_int_pair(padding, "padding"))


def _make_lookup_table(input_count: int, normalize: Normalization | None) -> np.ndarray:
    """Return the (input_count, 256) fp32 values of uint8 inputs. In a linear layer, a channel's inputs are adjacent."""
    table = np.tile(np.arange(256, dtype=np.float32), (input_count, 1))
    if normalize is None:
        return table
    mean, std = np.broadcast_arrays(*(to_numpy(vector).astype(np.float32).reshape(-1, 1, 1) for vector in normalize))
    if input_count % len(mean) or not std.all():
        raise ValueError(f"normalize needs a mean and a nonzero std for each of the layer's {input_count} channels")
    return ((table.reshape(len(mean), -1, 256) / np.float32(255) - mean) / std).reshape(input_count, 256)
