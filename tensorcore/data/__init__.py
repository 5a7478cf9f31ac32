"""Readers for images, labels and data sets."""

from tensorcore.data.cifar import cifar10
from tensorcore.data.idx import fashion_mnist, read_idx
from tensorcore.data.preprocessing import Preprocessing

__all__ = ["Preprocessing", "cifar10", "fashion_mnist", "read_idx"]
