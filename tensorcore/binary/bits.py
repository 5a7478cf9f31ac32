"""`Bits`, the public type of packed signs, and its conversions."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from tensorcore.ops.binary.packing import PackedTensor, get_word_count, plan_pack, plan_unpack
from tensorcore.ops.elementwise.copy import plan_copy
from tensorcore.runtime.operation import Operation
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import Tensor

#: An array of NumPy, CuPy, PyTorch, Numba or any other supported library.
type Array = Any


@dataclass(frozen=True, eq=False)
class Bits:
    """An array of ±1 whose `axis`, of `length` values, is packed.

    `words` is an int32 array of the other axes and then the packed one. Value `32 j + i` is bit `i` of word `j`, set
    for +1, and each packed row is zero-padded to a multiple of 128 bits.
    """

    words: Array
    axis: int
    length: int

    @property
    def shape(self) -> tuple[int, ...]:
        other_sizes = tuple(self.words.shape)[:-1]
        return (*other_sizes[: self.axis], self.length, *other_sizes[self.axis :])

    @property
    def ndim(self) -> int:
        return len(self.words.shape)

    @property
    def T(self) -> "Bits":
        """The transpose of a matrix, which shares its words."""
        if self.ndim != 2:
            raise ValueError(f"only a matrix of bits can be transposed, not an array of shape {self.shape}")
        return Bits(words=self.words, axis=1 - self.axis, length=self.length)


class Packing(NamedTuple):
    """The fields of `Bits` other than `words`: the part of a plan's cache key that the array does not supply."""

    axis: int
    length: int


def pack(x: Array, axis: int = -1) -> Bits:
    """Pack signs: +1 where `x >= 0`, including −0.0, and −1 elsewhere, including NaN. `axis` is the reduction axis."""
    words = _pack_operation((x,), axis)
    axis %= len(x.shape)
    return Bits(words=words, axis=axis, length=x.shape[axis])


def unpack(bits: Bits, dtype: DTypeLike = np.float32) -> Array:
    """Return an array of ±1, of the same library as `bits.words`. The packed axis is contiguous in it."""
    if not isinstance(bits, Bits):
        raise TypeError(f"bits must be the Bits that `pack` or a thresholded layer returns, not {type(bits).__name__}")
    return _unpack_operation((bits.words,), Packing(axis=bits.axis, length=bits.length), np.dtype(dtype))


def unwrap_bits(x: Array | Bits) -> tuple[Array, Packing | None]:
    """Split an operand into an array argument and an option of an `Operation`. A real operand has no packing."""
    return (x.words, Packing(x.axis, x.length)) if isinstance(x, Bits) else (x, None)


def ensure_packed(plan: Plan, name: str, x: Tensor, packing: Packing | None, axis: int) -> PackedTensor:
    """Return an operand from `unwrap_bits` as contiguous, aligned words packed along `axis`."""
    axis = normalize_axis_index(axis, x.ndim)
    if packing is None:
        return plan_pack(plan, x, axis)
    if packing.axis != axis:
        raise ValueError(f"{name} is packed along axis {packing.axis}, and is summed over axis {axis}: use axis={axis}")
    word_count = get_word_count(packing.length)
    if x.dtype != np.int32 or x.shape[-1] != word_count:
        raise ValueError(f"{packing.length} bits take {word_count} int32, not {x.shape[-1]} {x.dtype}")
    if x.is_contiguous and x.is_aligned:
        return PackedTensor(words=x, length=packing.length)
    words = plan.empty(x.shape, x.dtype)
    plan_copy(plan, x, words)
    return PackedTensor(words=words, length=packing.length)


def _plan_pack(plan: Plan, x: Tensor, axis: int) -> Tensor:
    return ensure_packed(plan, "x", x, None, axis).words


def _plan_unpack(plan: Plan, words: Tensor, packing: Packing, dtype: np.dtype) -> Tensor:
    values = plan_unpack(plan, ensure_packed(plan, "bits", words, packing, packing.axis), dtype)
    last_axis = words.ndim - 1
    return values.transpose(*range(packing.axis), last_axis, *range(packing.axis, last_axis))


_pack_operation = Operation(_plan_pack)
_unpack_operation = Operation(_plan_unpack)
