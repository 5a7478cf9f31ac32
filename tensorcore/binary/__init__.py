"""Layers on ±1 values, packed as bits and multiplied exactly."""

from tensorcore.binary.bits import Bits, pack, unpack
from tensorcore.binary.fold import Threshold, fold_batch_norm
from tensorcore.binary.functions import conv2d, linear, matmul
from tensorcore.binary.importing import from_torch
from tensorcore.binary.layers import Conv2d, FirstLayer, Linear, OutputLayer
from tensorcore.binary.network import Network
from tensorcore.ops.binary.algorithms import ALGORITHMS

__all__ = [
    "ALGORITHMS",
    "Bits",
    "Conv2d",
    "FirstLayer",
    "Linear",
    "Network",
    "OutputLayer",
    "Threshold",
    "conv2d",
    "fold_batch_norm",
    "from_torch",
    "linear",
    "matmul",
    "pack",
    "unpack",
]
