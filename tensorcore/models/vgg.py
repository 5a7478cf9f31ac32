"""SBNN's binary VGG for CIFAR-10."""

from pathlib import Path

import numpy as np

from tensorcore.binary import Conv2d, FirstLayer, Linear, Network, OutputLayer
from tensorcore.binary.layers import Layer
from tensorcore.data.cifar import MEAN, STD
from tensorcore.dtypes import FLOAT_DTYPES
from tensorcore.models.binary_weights import POOLED_LAYERS, BinaryVggWeights, load_binary_vgg


class BinaryVgg(Network):
    """Takes (N, 3, 32, 32) images, as uint8 pixels or as normalised floats, and returns (N, 10) logits in fp32."""

    def __init__(self, parameters: BinaryVggWeights, algorithm: str, cooperative: bool) -> None:
        weights = parameters.weights
        thresholds = parameters.thresholds
        layers: dict[str, Layer] = {}
        layers["conv1"] = FirstLayer(weights["conv1"], padding=1, threshold=thresholds["conv1"], normalize=(MEAN, STD))
        for name in "conv2", "conv3", "conv4", "conv5", "conv6":
            pool = 2 if name in POOLED_LAYERS else None
            layers[name] = Conv2d(weights[name], padding=1, threshold=thresholds[name], pool=pool)
        channels_first = weights["fc1"].reshape(1024, 16, 512).swapaxes(1, 2).reshape(1024, -1)
        layers["fc1"] = Linear(channels_first, threshold=thresholds["fc1"])
        layers["fc2"] = Linear(weights["fc2"], threshold=thresholds["fc2"])
        layers["output"] = OutputLayer(weights["output"], parameters.scale, parameters.bias)
        super().__init__(layers, algorithm=algorithm, cooperative=cooperative)
        self.classes = len(parameters.bias)

    def _check_input(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        if shape[1:] != (3, 32, 32):
            raise ValueError(f"the binary VGG takes images of shape (N, 3, 32, 32), not {shape}")
        if dtype not in (*FLOAT_DTYPES, "uint8"):
            raise TypeError(f"the binary VGG takes uint8 pixels or normalised floats, not {dtype}")


def binary_vgg(
    weights: str | Path | BinaryVggWeights | None = None, algorithm: str = "auto", *, cooperative: bool = False
) -> BinaryVgg:
    """Return the binary VGG with the bundled weights, or with `weights` from a safetensors or SBNN text file.

    `algorithm` is one of `tc.binary.ALGORITHMS`. `cooperative` runs it as one XOR-popcount kernel, like SBNN.
    """
    return BinaryVgg(load_binary_vgg(weights), algorithm, cooperative)
