"""The operators of `tc.binary.Network`, whose layers pass only signs, as int32 words in the format of `Bits`.

A node of packed signs has shape (N, words, H, W) or (N, words).
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorcore.graph.operators import Operator, require
from tensorcore.graph.sizes import Shape, multiply_sizes, require_fixed
from tensorcore.ops.binary.algorithms import check_algorithm_name
from tensorcore.ops.binary.packing import get_word_count
from tensorcore.ops.binary.popcount import WORD_BITS
from tensorcore.ops.binary.problem import POINTWISE_WINDOW, get_pooled_size
from tensorcore.ops.window import Window

_THRESHOLDS = [("threshold",), ("threshold", "invert_mask")]
_VECTOR_NAMES = [(), ("scale", "bias"), *_THRESHOLDS, *((*names, "lookup_table") for names in _THRESHOLDS)]


@dataclass(frozen=True, kw_only=True)
class PackedLayer(Operator):
    """Inputs: x, constant (K, R, S, words) filters, and the constants in `vector_names`, as in `BinaryConvProblem`.

    A first layer has a "lookup_table", real images, and (K, R, S, C) filters of ±1. With no `window` the layer is
    linear, over whole images: packed ones pixel by pixel, and real ones channel by channel.
    """

    window: Window | None
    channel_count: int  # that each tap sums over
    pool_size: int = 1
    vector_names: tuple[str, ...] = ()
    algorithm: str = "auto"

    @property
    def has_real_input(self) -> bool:
        return "lookup_table" in self.vector_names

    @property
    def has_threshold(self) -> bool:
        return "threshold" in self.vector_names

    @property
    def result_dtype(self) -> str:
        return "float32" if "scale" in self.vector_names else "int32"

    def infer_shape(self, *shapes: Shape) -> Shape:
        x, filters, *vectors = shapes
        check_algorithm_name(self.algorithm)
        window = self.window or POINTWISE_WINDOW
        require(self.vector_names in _VECTOR_NAMES, f"a packed layer cannot combine {self.vector_names}")
        require(self.pool_size in (1, 2) and window.dilation == (1, 1), "a packed layer has no dilation or other pool")
        require(not any(window.extra_padding), "a packed layer's padding is symmetric")
        require(len(x) == 4 or not self.window, f"a convolution takes (N, C, H, W), not {len(x)} dimensions")
        row_length = require_fixed(x[1] if self.window else multiply_sizes(x[1:]))
        if self.has_real_input:
            fits_channels = self.channel_count == row_length
        else:
            fits_channels = row_length % 4 == 0 and 0 < self.channel_count <= 32 * row_length
        require(fits_channels and filters[1:] == (*window.size, row_length), f"filters {filters} do not fit shape {x}")
        filter_count = require_fixed(filters[0])
        special_shapes = {"invert_mask": (get_word_count(filter_count),), "lookup_table": (row_length, 256)}
        expected_shapes = [special_shapes.get(name, (filter_count,)) for name in self.vector_names]
        require(vectors == expected_shapes, f"{self.vector_names} have shapes {vectors}, not {expected_shapes}")
        image_size = map(require_fixed, x[2:]) if self.window else (1, 1)
        output_size = get_pooled_size(window, self.pool_size, *image_size)
        shape = x[0], get_word_count(filter_count) if self.has_threshold else filter_count
        return (*shape, *output_size) if self.window else shape

    def describe(self) -> str:
        product = "conv2d {}×{}".format(*self.window.size) if self.window else "linear"
        steps = ["maxpool"] * (self.pool_size > 1) + ["threshold"] * self.has_threshold
        return " + ".join([product if self.has_real_input else f"binary {product}", *steps])


@dataclass(frozen=True, kw_only=True)
class CooperativeLayers(Operator):
    """A first layer and those after it, as one kernel with grid barriers. Inputs: x, and each layer's constants."""

    layers: tuple[PackedLayer, ...]

    @property
    def result_dtype(self) -> str:
        return self.layers[-1].result_dtype

    def infer_shape(self, *shapes: Shape) -> Shape:
        shape, *constants = shapes
        check_cooperative([layer.has_real_input for layer in self.layers], self.layers[0].algorithm)
        require(all(layer.has_threshold for layer in self.layers[:-1]), "only the last layer can have no threshold")
        for layer, layer_constants in self.split_constants(constants):
            shape = layer.infer_shape(shape, *layer_constants)
        return shape

    def split_constants[Item](self, constants: Sequence[Item]) -> Iterator[tuple[PackedLayer, Sequence[Item]]]:
        """Yield each layer with its filters and vectors."""
        bounds = itertools.accumulate((1 + len(layer.vector_names) for layer in self.layers), initial=0)
        for layer, (start, stop) in zip(self.layers, itertools.pairwise(bounds), strict=True):
            yield layer, constants[start:stop]


def check_cooperative(have_real_inputs: Sequence[bool], algorithm: str) -> None:
    """Raise ValueError unless one kernel can run layers with these kinds of input."""
    is_valid = len(have_real_inputs) > 1 and have_real_inputs[0] and not any(have_real_inputs[1:])
    require(
        is_valid and algorithm in WORD_BITS,
        "a cooperative kernel needs a popcount algorithm, a FirstLayer and a layer after it",
    )
