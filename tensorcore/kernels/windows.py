"""Parameters of the kernels that slide a window over a batch of images."""

from typing import NamedTuple

from tensorcore.kernels.types import Int64


class WindowAxis(NamedTuple):
    """How a window moves along one axis of an image of `length` pixels."""

    length: int
    size: int
    stride: int
    padding: int
    dilation: int


class ImageStrides(NamedTuple):
    """The strides of a batch of images, in bytes."""

    image: Int64
    row: Int64
    column: Int64
    channel: Int64
