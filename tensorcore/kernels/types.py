"""Annotations for kernel parameters. Numba infers types itself, so these only tell the reader what a value is.

Several are one object in a planner and another in the kernel, such as `Tensor.address`, which arrives as an int64.
"""

from typing import Any, Protocol

#: A 64-bit global address: `Tensor.address`, or `np.int64(0)` for none.
type DeviceAddress = Any

#: A size or a stride that needs 64 bits. A planner passes `np.int64`, since a Python `int` takes 32.
type Int64 = Any

#: A TMA descriptor, passed by value: a `TiledMap`, an `Im2colMap` or `NoTensorMap`.
type TensorMap = Any

#: One number, of a type that the kernel's factory chose.
type Scalar = Any

#: A Numba scalar type, such as `float32`.
type NumbaType = Any

#: The parameter struct, or the state, that belongs to the device functions that a factory was given.
type Params = Any


class DeviceArray(Protocol):
    """A Numba array with run-time shape and strides: a `Tensor` in a planner."""

    shape: tuple[int, ...]

    def __getitem__(self, index: Any) -> Any: ...
    def __setitem__(self, index: Any, value: Any) -> None: ...


class Registers(Protocol):
    """A local array, which stays in registers while every index is constant after unrolling."""

    flat: Any

    def __getitem__(self, index: Any) -> Any: ...
    def __setitem__(self, index: Any, value: Any) -> None: ...
