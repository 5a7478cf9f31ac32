"""The sizes of a graph's tensors: integers, or multiples of a batch size that each call determines."""

import math
from dataclasses import dataclass
from typing import Any


class BatchSizeError(ValueError):
    """A size or a value depends on the batch size other than as a multiple of it."""


@dataclass(frozen=True, repr=False)
class BatchSize:
    """`factor` times the batch size."""

    factor: int = 1

    def __mul__(self, other: "Size") -> "BatchSize":
        if isinstance(other, BatchSize):
            raise BatchSizeError(f"{self} × {other} is not a multiple of the batch size")
        return BatchSize(self.factor * other)

    def __add__(self, other: "Size") -> "BatchSize":
        if isinstance(other, BatchSize):
            return BatchSize(self.factor + other.factor)
        if other:
            raise BatchSizeError(f"{self} + {other} is not a multiple of the batch size")
        return self

    __rmul__ = __mul__
    __radd__ = __add__

    def __repr__(self) -> str:
        return "BATCH" if self.factor == 1 else f"{self.factor} * BATCH"


type Size = int | BatchSize
type Shape = tuple[Size, ...]

#: In the shape of a graph's input, the size that may change between calls.
BATCH = BatchSize()


def require_fixed(size: Size) -> int:
    if isinstance(size, BatchSize):
        raise BatchSizeError(f"this operation needs a fixed size, not {size}")
    return size


def resolve_size(size: Size, batch_size: int) -> int:
    return size.factor * batch_size if isinstance(size, BatchSize) else size


def resolve_shape(shape: Shape, batch_size: int) -> tuple[int, ...]:
    return tuple(resolve_size(size, batch_size) for size in shape)


def is_fixed(shape: Shape) -> bool:
    return not any(isinstance(size, BatchSize) for size in shape)


def multiply_sizes(shape: Shape) -> Size:
    product: Any = math.prod(shape)  # type: ignore[type-var]
    return product


def have_equal_element_counts(first: Shape, second: Shape) -> bool:
    """Return whether that holds for every batch size. Two monomials are equal if they agree at 1 and at 2."""
    return all(math.prod(resolve_shape(first, size)) == math.prod(resolve_shape(second, size)) for size in (1, 2))


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    axes = [set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)]
    if any(len(sizes) > 1 for sizes in axes):
        raise ValueError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(sizes.pop() if sizes else 1 for sizes in axes)


def replace_size(shape: Shape, axis: int, size: Size) -> Shape:
    return *shape[:axis], size, *shape[axis + 1 :]
