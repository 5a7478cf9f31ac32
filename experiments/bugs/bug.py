"""The record of a planted bug, and its launch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

import tensorcore as tc

ELEMENT_COUNT = 4096
ROW_LENGTH = 32

type Kernel = Callable[..., None]
type KernelFactory = Callable[[bool], Kernel]
type Array = Any  # a device array in a kernel


@dataclass(frozen=True)
class PlantedBug:
    """`make_kernel(is_fixed)` returns a function of two int32 arrays: `values`, which ascends from 0, and `scratch`.

    With `uses_tensor_map`, the function also takes a map of `values`, whose box is 4 rows of `ROW_LENGTH`.
    """

    make_kernel: KernelFactory
    block_count: int
    thread_count: int
    is_scratch_zeroed: bool = True
    uses_tensor_map: bool = False
    needs_hopper: bool = False

    @property
    def name(self) -> str:
        return self.make_kernel.__name__.removeprefix("make_")

    @property
    def description(self) -> str:
        return self.make_kernel.__doc__ or self.name

    def launch(self, is_fixed: bool) -> None:
        """Run the kernel, or its corrected twin, on the GPU or the current simulation."""
        matrix = cuda.to_device(np.arange(ELEMENT_COUNT, dtype=np.int32).reshape(-1, ROW_LENGTH))
        if self.is_scratch_zeroed:
            scratch = cuda.to_device(np.zeros(ELEMENT_COUNT, np.int32))
        else:
            scratch = cuda.device_array(ELEMENT_COUNT, np.int32)
        tensor_maps = [tc.TensorMap(matrix, box=(4, ROW_LENGTH))] if self.uses_tensor_map else []
        kernel = cuda.jit(lineinfo=True)(self.make_kernel(is_fixed))
        tc.launch(kernel, self.block_count, self.thread_count, matrix.reshape(ELEMENT_COUNT), scratch, *tensor_maps)
        cuda.synchronize()


BUGS: dict[str, PlantedBug] = {}


def register_bug(block_count: int, thread_count: int, **options: bool) -> Callable[[KernelFactory], KernelFactory]:
    """Add a kernel factory to `BUGS`. Its docstring describes the bug."""

    def register(make_kernel: KernelFactory) -> KernelFactory:
        bug = PlantedBug(make_kernel=make_kernel, block_count=block_count, thread_count=thread_count, **options)
        BUGS[bug.name] = bug
        return make_kernel

    return register
