"""Builds a graph from NumPy weights, with no PyTorch. Arguments mean what they do in `torch.nn.functional`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import ArrayLike

from tensorcore.graph import operators
from tensorcore.graph.ir import Graph, Node, make_function_node, make_literal, make_node
from tensorcore.graph.operators import Operator, require
from tensorcore.graph.sizes import BatchSize, Shape, Size, multiply_sizes, require_fixed, resolve_shape
from tensorcore.graph.structure import flatten_results
from tensorcore.graph.transposed_conv import expand_transposed_conv2d
from tensorcore.ops.normalization.batch_norm import fold_batch_norm
from tensorcore.ops.pooling.pool import parse_window
from tensorcore.ops.validation import IntOrPair, parse_int_pair
from tensorcore.ops.vectorization import invert_order
from tensorcore.ops.window import Window

#: A node, or an array or a number that becomes a constant.
type Value = Node | ArrayLike

_NUMPY_PAD_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class GraphBuilder:
    """Each method adds an operation and returns its result, a node with a `shape`. `build` returns the graph."""

    def __init__(self) -> None:
        self._inputs: list[Node] = []
        self._name = ""

    def add_input(self, shape: Sequence[Size], dtype: str = "float32") -> Node:
        """Add the next argument. `shape` may contain `BATCH`."""
        self._inputs.append(self.add_node(operators.Input(shape=tuple(shape), dtype=dtype)))
        return self._inputs[-1]

    def add_node(self, operator: Operator, *inputs: Value) -> Node:
        """Add any operator of `tensorcore.graph.operators`."""
        return make_node(operator, *map(self.to_node, inputs), name=self._name)

    def to_node(self, value: Value) -> Node:
        """Return a node as it is, and an array or a number as a constant."""
        if isinstance(value, BatchSize):
            require_fixed(value)
        return value if isinstance(value, Node) else make_literal(value, self._name)

    @contextmanager
    def name_layer(self, name: str) -> Iterator[None]:
        """Name the operations added inside, for `explain`, `profile` and errors."""
        outer_name = self._name
        self._name = name
        try:
            yield
        finally:
            self._name = outer_name

    def build(self, outputs: Any, dtype: str | Sequence[str] = "float32") -> Graph:
        """Return the graph of `outputs`: a node, or tuples, lists and dictionaries of nodes, each stored as `dtype`."""
        nodes: list[Any] = []
        structure = flatten_results(outputs, nodes, Node)
        return Graph(
            inputs=tuple(self._inputs),
            outputs=tuple(map(self.to_node, nodes)),
            output_dtypes=(dtype,) * len(nodes) if isinstance(dtype, str) else tuple(dtype),
            output_structure=structure,
        )

    def conv2d(
        self,
        x: Node,
        weight: Value,
        bias: Value | None = None,
        stride: IntOrPair = 1,
        padding: IntOrPair | str = 0,
        dilation: IntOrPair = 1,
        groups: int = 1,
    ) -> Node:
        """`weight` is (K, C / groups, R, S). `padding` may be "same" or "valid"."""
        weight = self.to_node(weight)
        require(len(weight.shape) == 4, f"filters are (K, C, R, S), not of shape {weight.shape}")
        filter_count, _, height, width = map(require_fixed, weight.shape)
        stride = parse_int_pair(stride, "stride")
        dilation = parse_int_pair(dilation, "dilation")
        if padding == "same":
            require(stride == (1, 1), f"padding 'same' needs a stride of 1, not {stride}")
            spans = Window((height, width), dilation=dilation).span
            (top, extra_rows), (left, extra_columns) = (divmod(span - 1, 2) for span in spans)
            x = self.pad(x, (0, extra_columns, 0, extra_rows))
            padding = top, left
        window = Window(
            (height, width), stride, parse_int_pair(0 if padding == "valid" else padding, "padding"), dilation
        )
        bias = np.zeros(filter_count) if bias is None else bias
        return self.add_node(operators.Conv2d(window=window, group_count=groups), x, weight, bias)

    def conv_transpose2d(
        self,
        x: Node,
        weight: Value,
        bias: Value | None = None,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        output_padding: IntOrPair = 0,
        groups: int = 1,
        dilation: IntOrPair = 1,
    ) -> Node:
        """The weight and the bias are constants."""
        filters = self._get_array(weight, "the weight of a transposed convolution")
        require(filters.ndim == len(x.shape) == 4, f"filters of shape {filters.shape} do not fit shape {x.shape}")
        window = parse_window(filters.shape[2:], stride, padding, dilation)
        biases = self._get_array(np.zeros(filters.shape[1] * groups) if bias is None else bias, "its bias")
        extra_size = parse_int_pair(output_padding, "output_padding")
        return expand_transposed_conv2d(x, filters, biases, window, extra_size, groups, self._name)

    def linear(self, x: Node, weight: Value, bias: Value | None = None) -> Node:
        """`x @ weight.T + bias`."""
        weight = self.to_node(weight)
        require(len(weight.shape) == 2, f"a linear layer's weight is (out, in), not of shape {weight.shape}")
        bias = np.zeros(require_fixed(weight.shape[0])) if bias is None else bias
        return self.add_node(operators.Linear(), x, weight, bias)

    def matmul(self, a: Value, b: Value) -> Node:
        """`a @ b`, with NumPy's broadcasting."""
        a = self.to_node(a)
        b = self.to_node(b)
        if len(b.shape) == 1:
            product = self.matmul(a, self.reshape(b, (*b.shape, 1)))
            return self.reshape(product, product.shape[:-1])
        if len(b.shape) == 2 and b.array is not None:
            return self.linear(a, b.array.T)
        if len(a.shape) == 1:
            product = self.matmul(self.reshape(a, (1, *a.shape)), b)
            return self.reshape(product, (*product.shape[:-2], product.shape[-1]))
        return self.add_node(operators.Matmul(), a, b)

    def attention(
        self,
        query: Node,
        key: Node,
        value: Node,
        mask: Value | None = None,
        *,
        is_causal: bool = False,
        scale: float | None = None,
    ) -> Node:
        """The operands are (batch, heads, length, head_dim). `mask` is added to the scaled scores."""
        scale = require_fixed(query.shape[-1]) ** -0.5 if scale is None else float(scale)
        masks = () if mask is None else (mask,)
        return self.add_node(operators.Attention(scale=scale, is_causal=bool(is_causal)), query, key, value, *masks)

    def batch_norm(
        self,
        x: Node,
        running_mean: Value,
        running_var: Value,
        weight: Value | None = None,
        bias: Value | None = None,
        eps: float = 1e-5,
    ) -> Node:
        """The statistics, the weight and the bias are constants."""
        values = running_mean, running_var, 1 if weight is None else weight, 0 if bias is None else bias
        mean, variance, gain, offset = (self._get_array(value, "a parameter of a batch norm") for value in values)
        scale, shift = fold_batch_norm(mean, variance, gain, offset, eps)
        require(scale.shape == x.shape[1:2], f"statistics of shape {scale.shape} do not fit shape {x.shape}")
        shape = -1, *[1] * (len(x.shape) - 2)
        return self.apply("add", self.apply("multiply", x, scale.reshape(shape)), shift.reshape(shape))

    def layer_norm(
        self,
        x: Node,
        normalized_shape: Sequence[int],
        weight: Value | None = None,
        bias: Value | None = None,
        eps: float = 1e-5,
    ) -> Node:
        """Over the last axes, whose sizes are `normalized_shape`."""
        axis_count = len(normalized_shape)
        require(x.shape[-axis_count:] == tuple(normalized_shape), f"{x.shape} does not end with {normalized_shape}")
        length = math.prod(normalized_shape)
        rows = self.reshape(x, (*x.shape[:-axis_count], length))
        weight = np.ones(length) if weight is None else self.reshape(weight, (length,))
        bias = np.zeros(length) if bias is None else self.reshape(bias, (length,))
        return self.reshape(self.add_node(operators.LayerNorm(eps=float(eps)), rows, weight, bias), x.shape)

    def softmax(self, x: Node, axis: int = -1, *, is_log: bool = False) -> Node:
        """The softmax along `axis`, or its logarithm."""
        axis = normalize_axis_index(axis, len(x.shape))
        order = *(other for other in range(len(x.shape)) if other != axis), axis
        return self.permute(
            self.add_node(operators.Softmax(is_log=bool(is_log)), self.permute(x, order)), invert_order(order)
        )

    def max_pool2d(
        self,
        x: Node,
        kernel_size: IntOrPair,
        stride: IntOrPair | None = None,
        padding: IntOrPair = 0,
        dilation: IntOrPair = 1,
        ceil_mode: bool = False,
    ) -> Node:
        """The maximum of each window."""
        window = parse_window(kernel_size, stride, padding, dilation)
        return self.add_node(operators.MaxPool(window=window, ceil_mode=bool(ceil_mode)), x)

    def avg_pool2d(
        self,
        x: Node,
        kernel_size: IntOrPair,
        stride: IntOrPair | None = None,
        padding: IntOrPair = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Node:
        """The mean of each window."""
        operator = operators.AveragePool(
            window=parse_window(kernel_size, stride, padding, 1),
            ceil_mode=bool(ceil_mode),
            count_include_pad=bool(count_include_pad),
            divisor_override=divisor_override,
        )
        return self.add_node(operator, x)

    def adaptive_pool2d(self, x: Node, output_size: IntOrPair, *, is_maximum: bool = False) -> Node:
        """The mean of each window, or its maximum."""
        size = parse_int_pair(output_size, "output_size")
        if size == x.shape[2:]:
            return x
        if size == (1, 1) and len(x.shape) == 4:
            return self.reduce("max" if is_maximum else "mean", x, (2, 3), keepdim=True)
        return self.add_node(operators.AdaptivePool(size=size, is_maximum=bool(is_maximum)), x)

    def interpolate(self, x: Node, size: IntOrPair, mode: str = "nearest", align_corners: bool = False) -> Node:
        """`mode` is "nearest", "nearest-exact", "bilinear" or "bicubic"."""
        operator = operators.Interpolate(
            size=parse_int_pair(size, "size"), mode=mode, align_corners=bool(align_corners)
        )
        return self.add_node(operator, x)

    def pad(self, x: Node, pad: Sequence[int], mode: str = "constant", value: float = 0.0) -> Node:
        """`pad` holds the sizes before and after each axis, from the last axis on. A negative size crops."""
        require(mode == "constant" or mode in _NUMPY_PAD_MODES, f"unknown padding mode {mode!r}")
        require(len(pad) % 2 == 0 and len(pad) <= 2 * len(x.shape), f"the padding {pad} does not fit shape {x.shape}")
        require(mode != "circular" or min(pad, default=0) >= 0, "circular padding cannot be negative")
        tables: dict[int, tuple[int, ...]] = {}
        for axis, before, after in zip(reversed(range(len(x.shape))), pad[::2], pad[1::2], strict=False):
            if require_fixed(before) or require_fixed(after):
                indices = np.arange(require_fixed(x.shape[axis]))
                widths = max(before, 0), max(after, 0)
                if mode == "constant":
                    indices = np.pad(indices, widths, constant_values=-1)
                else:
                    indices = np.pad(indices, widths, _NUMPY_PAD_MODES[mode])
                tables[axis] = tuple(indices[max(-before, 0) : len(indices) + min(after, 0)].tolist())
        is_image = (len(x.shape), list(tables)) == (4, [3, 2])
        for axes in [(2, 3)] if is_image else [(axis,) for axis in tables]:
            operator = operators.Gather(
                axes=axes, indices=tuple(tables[axis] for axis in axes), fill_value=float(value)
            )
            x = self.add_node(operator, x)
        return x

    def take(self, x: Node, indices: Sequence[int], axis: int) -> Node:
        """The elements at constant `indices` along `axis`."""
        axis = normalize_axis_index(axis, len(x.shape))
        size = require_fixed(x.shape[axis])
        require(all(-size <= index < size for index in indices), f"an index exceeds axis {axis} of size {size}")
        return self.add_node(
            operators.Gather(axes=(axis,), indices=(tuple(int(index) % size for index in indices),)), x
        )

    def apply(self, function: str, *operands: Value) -> Node:
        """An elementwise function, such as "add", "multiply", "relu" or "where", whose operands broadcast."""
        return make_function_node(function, *map(self.to_node, operands), name=self._name)

    def reduce(self, reduction: str, x: Node, axes: int | Sequence[int], keepdim: bool = False) -> Node:
        """`reduction` is "sum", "mean", "max", "min", or "norm" for the Euclidean norm."""
        reduced_axes = tuple(sorted(normalize_axis_tuple(axes, len(x.shape))))
        result = self.add_node(operators.Reduce(reduction=reduction, axes=reduced_axes), x)
        shape = [size for axis, size in enumerate(x.shape) if axis not in reduced_axes]
        return result if keepdim else self.reshape(result, shape)

    def concat(self, values: Sequence[Value], axis: int) -> Node:
        """Join `values` along an existing axis."""
        require(values, "concat needs at least one value")
        nodes = list(map(self.to_node, values))
        return self.add_node(operators.Concat(axis=normalize_axis_index(axis, len(nodes[0].shape))), *nodes)

    def reshape(self, x: Value, shape: Sequence[Size]) -> Node:
        """One size may be -1."""
        x = self.to_node(x)
        sizes = tuple(shape)
        if -1 in sizes:
            sizes = tuple(_infer_size(x.shape, sizes) if size == -1 else size for size in sizes)
        return self.add_node(operators.Reshape(shape=sizes), x)

    def flatten(self, x: Node) -> Node:
        """Merge all axes but the first."""
        return self.reshape(x, (x.shape[0], multiply_sizes(x.shape[1:])))

    def permute(self, x: Node, axes: Sequence[int]) -> Node:
        """Axis `i` of the result is axis `axes[i]` of `x`."""
        return self.add_node(operators.Permute(axes=normalize_axis_tuple(axes, len(x.shape))), x)

    def slice(self, x: Node, axis: int, start: int | None, stop: int | None, step: int = 1) -> Node:
        """Python's `start:stop:step` along `axis`, for a positive step."""
        axis = normalize_axis_index(axis, len(x.shape))
        start, stop, step = slice(start, stop, step).indices(require_fixed(x.shape[axis]))
        return self.add_node(operators.Slice(axis=axis, start=start, stop=stop, step=step), x)

    def broadcast_to(self, x: Value, shape: Sequence[Size]) -> Node:
        """Repeat `x` along its missing axes and those of size 1."""
        return self.add_node(operators.Broadcast(shape=tuple(shape)), x)

    def _get_array(self, value: Value, description: str) -> np.ndarray:
        array = self.to_node(value).array
        if array is None:
            raise ValueError(f"{description} must be a constant")
        return array


def _infer_size(shape: Shape, new_shape: Shape) -> Size:
    """Return the size that replaces -1. `Reshape` checks that it divides exactly."""
    require(0 not in new_shape, f"cannot reshape {shape} to {new_shape}")
    at_one, at_two = (
        math.prod(resolve_shape(shape, size)) // -math.prod(resolve_shape(new_shape, size)) for size in (1, 2)
    )
    return at_one if at_one == at_two else BatchSize(at_one)
