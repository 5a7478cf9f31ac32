"""Makes host arrays accessible to kernels, and writes their new contents back."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver

from tensorcore.runtime import arrays
from tensorcore.runtime.device import check_status
from tensorcore.runtime.tensor import Tensor, get_byte_bounds


class HostBuffer:
    """An array as the simulator uses it: in place, unless its bytes are swapped or its elements are misaligned."""

    def __init__(self, array: np.ndarray, force_copy: bool = False) -> None:
        is_aligned = math.gcd(*array.strides) % array.itemsize == 0 and array.flags.aligned
        needs_copy = force_copy or not is_aligned or not array.dtype.isnative
        self.original = array
        self.host_array = array.astype(array.dtype.newbyteorder("="), order="C") if needs_copy else array
        self.layout = arrays.numpy_backend.get_layout(self.host_array)
        self.address = self.host_array.ctypes.data

    def write_back(self) -> None:
        if self.host_array is not self.original:
            self.original[...] = self.host_array


class DeviceBuffer(HostBuffer):
    """An array's copy on the GPU. It keeps the strides, unless the padding is larger than the elements."""

    def __init__(self, array: np.ndarray, allocate: Callable[[Tensor], tuple[Any, int]], stream: int) -> None:
        start, stop = get_byte_bounds(array.shape, array.strides, 1)
        super().__init__(array, force_copy=stop - start > 2 * array.nbytes)
        start, stop = get_byte_bounds(self.layout.shape, self.layout.strides, array.itemsize)
        self.stream = stream
        self.memory, base_address = allocate(Tensor.bytes(stop - start))
        if array.size:
            check_status(driver.cuMemcpyHtoDAsync(base_address, self.address + start, stop - start, stream))
        self.address = base_address - start

    def write_back(self) -> None:
        """Copies through a temporary array, because other arrays may own the memory between the elements."""
        if self.original.size:
            self.original[...] = arrays.copy_to_host(self.address, self.layout, self.stream)
