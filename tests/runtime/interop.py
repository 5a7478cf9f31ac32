"""Array wrappers and GPU helpers for the tests of arrays, streams and graphs."""

import numpy as np
import pytest

from tensorcore.binary import Network, OutputLayer

SLEEP_CYCLES = 500_000_000


class DLPackArray:
    """Exposes an array through DLPack only."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class InterfaceArray:
    """Exposes an array through the CUDA array interface only, and owns the stream that the interface names."""

    def __init__(self, array, stream):
        self._owners = (array, stream)
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | {"stream": stream.ptr}


def import_cuda_torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return torch


def make_network(seed):
    """Return a one-layer model, an input, and the expected output."""
    rng = np.random.default_rng(seed)
    weight = rng.choice(np.float32([-1, 1]), (24, 128))
    inputs = rng.choice(np.float32([-1, 1]), (16, 128))
    return Network([OutputLayer(weight)]), inputs, inputs @ weight.T
