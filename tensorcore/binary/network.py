"""A sequence of layers, as a graph for each input shape. Activations between layers stay packed."""

from collections.abc import Iterable, Mapping

import numpy as np

from tensorcore.binary.bits import Array, Bits, Packing, ensure_packed, unwrap_bits
from tensorcore.binary.layers import Activation, FirstLayer, Layer
from tensorcore.dtypes import FLOAT_DTYPES, INTEGER_DTYPES
from tensorcore.graph import operators
from tensorcore.graph.ir import Graph, Node, make_node
from tensorcore.graph.lowering.planner import plan_graph
from tensorcore.graph.packed_operators import CooperativeLayers, PackedLayer, check_cooperative
from tensorcore.graph.sizes import BATCH
from tensorcore.ops.binary import algorithms
from tensorcore.ops.elementwise.copy import ensure_contiguous
from tensorcore.ops.validation import check_dtype
from tensorcore.runtime.operation import Operation
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import Tensor

_FLOAT32 = np.dtype(np.float32)


class Network:
    """`layers` is a list, or a dict whose keys name them in errors and profiles. All but the last need a threshold.

    With `cooperative`, the whole network is one kernel on CUDA cores, with a grid barrier between layers.
    """

    def __init__(
        self, layers: Iterable[Layer] | Mapping[str, Layer], *, algorithm: str = "auto", cooperative: bool = False
    ) -> None:
        if not isinstance(layers, Mapping):
            layers = {f"layer{index}": layer for index, layer in enumerate(layers)}
        algorithms.check_algorithm_name(algorithm)
        self.layers: dict[str, Layer] = dict(layers)
        self.algorithm = "popcount" if cooperative and algorithm == "auto" else algorithm
        self.cooperative = cooperative
        self._check_layers()
        self._has_real_input = isinstance(next(iter(self.layers.values())), FirstLayer)
        self._last_layer = next(reversed(self.layers.values()))
        self._operation = Operation(self._plan_forward, model=True)

    def __call__(self, x: Array | Bits) -> Array | Bits:
        """`x` is (N, C, H, W) or (N, in): real, or without a `FirstLayer` also `Bits` along axis 1."""
        array, packing = unwrap_bits(x)
        result = self._operation((array,), packing)
        if self._last_layer.has_threshold:
            return Bits(words=result, axis=1, length=self._last_layer.output_count)
        return result

    def profile(self, x: Array | Bits) -> list[tuple[str, float]]:
        """Return each layer's name and its time on the GPU, in seconds."""
        array, packing = unwrap_bits(x)
        return self._operation.profile((array,), packing)

    def build_graph(self, shape: tuple[int, ...], dtype: np.dtype) -> Graph:
        """Return the graph that `tc.compile` uses for inputs of `shape` and `dtype`, with any batch size."""
        if not self._has_real_input or self._last_layer.has_threshold:
            raise ValueError("a compiled model takes and returns no Bits: it needs a FirstLayer, and no last threshold")
        self._check_input(shape, dtype)
        return self._build_graph(shape, "float32" if dtype in FLOAT_DTYPES else dtype.name, shape[1])

    def _check_layers(self) -> None:
        if not self.layers:
            raise ValueError("a network needs at least one layer")
        for index, (name, layer) in enumerate(self.layers.items()):
            if not isinstance(layer, Layer):
                raise TypeError(f"{name} is a {type(layer).__name__}, not a binary layer")
            if index < len(self.layers) - 1 and not layer.has_threshold:
                raise ValueError(f"{name} has no threshold, so it can only be the last layer")
            if index > 0 and isinstance(layer, FirstLayer):
                raise ValueError(f"{name} takes real inputs, so it can only be the first layer")
        if self.cooperative:
            check_cooperative([isinstance(layer, FirstLayer) for layer in self.layers.values()], self.algorithm)

    def _check_input(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        if len(shape) < 2:
            raise ValueError(f"a network takes a batch, (N, C, H, W) or (N, in), not an array of shape {shape}")

    def _plan_forward(self, plan: Plan, x: Tensor, packing: Packing | None) -> Tensor:
        if self._has_real_input and packing:
            raise TypeError("a FirstLayer takes real inputs, not Bits")
        self._check_input(x.shape, x.dtype)
        if self._has_real_input:
            check_dtype("a first layer", x, FLOAT_DTYPES + INTEGER_DTYPES)
            x = x if x.dtype in (*FLOAT_DTYPES, np.uint8) else ensure_contiguous(plan, x, _FLOAT32)
            channel_count = x.shape[1]
        else:
            words, channel_count = ensure_packed(plan, "the input", x, packing, 1)
            x = words.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))
        graph = self._build_graph(x.shape, "float32" if x.dtype in FLOAT_DTYPES else x.dtype.name, channel_count)
        (out,) = plan_graph(plan, graph, _FLOAT32, [x], is_channels_last=True).outputs
        return out.transpose(0, *range(2, out.ndim), 1) if self._last_layer.has_threshold else out

    def _build_graph(self, shape: tuple[int, ...], dtype: str, channel_count: int) -> Graph:
        x = make_node(operators.Input(shape=(BATCH, *shape[1:]), dtype=dtype))
        activation = Activation(node=x, channel_count=channel_count)
        layers: list[PackedLayer] = []
        constants: list[Node] = []
        for name, layer in self.layers.items():
            try:
                node = layer.convolution(activation, name=name, algorithm=self.algorithm)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
            assert isinstance(node.operator, PackedLayer)
            layers.append(node.operator)
            constants += node.inputs[1:]
            activation = Activation(node=node, channel_count=layer.output_count)
        if self.cooperative:
            node = make_node(CooperativeLayers(layers=tuple(layers)), x, *constants, name="network")
        return Graph(inputs=(x,), outputs=(node,), output_dtypes=(layers[-1].result_dtype,), output_structure=0)
