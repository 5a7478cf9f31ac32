"""Each activation in float64, with PyTorch's definitions."""

import math

import numpy as np


def sigmoid(x):
    with np.errstate(invalid="ignore"):
        return np.exp(-np.logaddexp(0, -x))


ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
}
