"""Annotations for the parameters of kernels and device functions. Numba infers types itself, and ignores these."""

from typing import Any

#: A `tile.TiledArray`, as a kernel receives it.
type TiledArray = Any

#: A result of `tile.zeros`, `tile.load`, `tile.mma` or arithmetic on those.
type RegisterTile = Any
