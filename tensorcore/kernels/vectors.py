"""Per-channel vectors, such as a bias, whose dtype is a run-time tag so that a new one compiles nothing."""

from typing import NamedTuple

import numpy as np
from numba import float32, uint16

from tensorcore import ptx
from tensorcore.dtypes import bfloat16
from tensorcore.kernels.types import DeviceAddress
from tensorcore.runtime.tensor import Tensor

TAG_COUNT = 4
ABSENT, NATIVE, F16, BF16 = range(TAG_COUNT)  # NATIVE is the type that the kernel computes in.


class TaggedVector(NamedTuple):
    """An optional contiguous vector."""

    address: DeviceAddress
    tag: int


def make_tagged_vector(tensor: Tensor | None) -> TaggedVector:
    """`tensor` holds fp16, bf16, or values of the type that the kernel computes in."""
    if tensor is None:
        return TaggedVector(address=np.int64(0), tag=ABSENT)
    return TaggedVector(
        address=tensor.address, tag={np.dtype(np.float16): F16, bfloat16: BF16}.get(tensor.dtype, NATIVE)
    )


@ptx.device
def load_float(vector: TaggedVector, index: int) -> float:
    """Return an element as fp32, or zero if the vector is absent."""
    if vector.tag == ABSENT:
        return float32(0)
    if vector.tag == NATIVE:
        return ptx.global_pointer(vector.address, float32)[index]
    bits = ptx.global_pointer(vector.address, uint16)[index]
    return ptx.from_f16(bits) if vector.tag == F16 else ptx.from_bf16(bits)
