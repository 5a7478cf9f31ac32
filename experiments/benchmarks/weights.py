"""Random weights that need no download and no PyTorch, for the benchmarks and the tests."""

import math
from functools import cache

import numpy as np

from tensorcore.models.weights import get_resnet18_shapes


@cache
def make_random_resnet18() -> dict[str, np.ndarray]:
    """Return a ResNet-18 state dict that keeps activations near 1 in magnitude, as trained weights do."""
    rng = np.random.default_rng(0)
    tensors = {}
    for name, shape in get_resnet18_shapes().items():
        if len(shape) > 1:
            tensors[name] = rng.normal(0, math.prod(shape[1:]) ** -0.5, shape)
        else:
            tensors[name] = rng.normal(1 if name.endswith(("weight", "var")) else 0, 0.1, shape)
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
