"""The arguments of a user's kernel: their operands, their structure as a plan's key, and their Numba types."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba.cuda import types

from tensorcore.jit import numba_compat
from tensorcore.runtime import arrays, interchange
from tensorcore.runtime.parameters import AlignedArgument, TypedArgument, get_array_type
from tensorcore.runtime.specialization import SpecializedArgument
from tensorcore.runtime.tensor import Scalar, ScalarArgument, Tensor, TiledMap, is_runtime_scalar

_NUMBER_TYPES = (int, float, complex, np.generic)


@dataclass(frozen=True)
class TensorMap:
    """An argument of `tc.launch` that reaches the kernel as a TMA tensor map, by value.

    `box` is the shape that one `ptx.tma_load` or `ptx.tma_store` moves, and `swizzle` is 0, 32, 64 or 128 bytes.
    """

    array: Any
    box: tuple[int, ...]
    swizzle: int = 0


class KernelArguments:
    """Splits arguments into `operands` and a hashable `signature`, which `bind_arguments` joins again.

    A kernel gets a copy of each read-only NumPy array, so that a write by any instruction is harmless and is detected.
    """

    def __init__(self, args: tuple[Any, ...]) -> None:
        self.operands: list[Any] = []
        self.is_writable: list[bool] = []
        self.read_only_copies: list[tuple[np.ndarray, np.ndarray]] = []
        self.signature = self._describe(args)

    def _describe(self, value: Any) -> Hashable:
        if type(value) in arrays.backends_by_type:  # the common case first
            return Tensor, self._add_array(value)
        if isinstance(value, tuple):
            return type(value), tuple([self._describe(item) for item in value])
        if value is None:
            return None, None
        if isinstance(value, np.void):
            self._add_array(_view_record(value))
            return np.void, value.dtype
        if isinstance(value, _NUMBER_TYPES):
            return self._add_scalar(value if isinstance(value, np.generic) else np.asarray(value)[()])
        if isinstance(value, TensorMap):
            self._add_array(value.array)
            return TensorMap, (tuple(value.box), value.swizzle)
        if isinstance(value, AlignedArgument):
            return None, value
        if isinstance(value, SpecializedArgument):
            self._add_array(value.array)
            return SpecializedArgument, replace(value, array=None)
        return Tensor, self._add_array(value)

    def _add_scalar(self, value: Any) -> Hashable:
        if is_runtime_scalar(value):
            self.operands.append(ScalarArgument(value))
            self.is_writable.append(False)
            return Scalar, None
        if not isinstance(value, np.generic):
            raise OverflowError(f"the integer argument {value} does not fit in 64 bits")
        return value.dtype, value.tobytes()  # Complex numbers and dates are constants of the plan.

    def _add_array(self, array: Any) -> bool:
        """Return whether the kernel must see a read-only array."""
        backend = arrays.get_backend(array)
        if backend is arrays.foreign_backend and isinstance(view := interchange.import_array(array), np.ndarray):
            array = view
            backend = arrays.numpy_backend
        is_read_only = backend.is_read_only(array)
        if is_read_only and isinstance(array, np.ndarray):
            self.read_only_copies.append((_view_span(array), _view_span(array).copy()))
            array = _view_like(array, self.read_only_copies[-1][1])
            is_read_only = False
        self.operands.append(array)
        self.is_writable.append(not is_read_only)
        return is_read_only


def bind_arguments(signature: Any, tensors: Iterator[Any]) -> Any:
    """Rebuild the arguments from the planner's `Tensor` or `Scalar` for each operand."""
    category, content = signature
    if category is None:  # a constant of the plan
        return content
    if isinstance(category, np.dtype):
        return np.frombuffer(content, category)[0]
    if issubclass(category, tuple):
        return getattr(category, "_make", tuple)([bind_arguments(item, tensors) for item in content])
    tensor = next(tensors)
    if category is Scalar:
        return tensor
    if category is SpecializedArgument:
        return replace(content, array=tensor)
    if category is np.void:
        return TypedArgument(tensor.address, numba_compat.get_numba_type(content))
    if category is Tensor:
        return TypedArgument(tensor, get_array_type(tensor, "C" if tensor.is_contiguous else "A", readonly=content))
    if not tensor.is_aligned:
        raise ValueError("a tensor map needs a contiguous last axis, and rows that start on 16-byte boundaries")
    return TiledMap(tensor, *content)


def convert_argument(argument: Any, declared_type: types.Type) -> Any:
    """Convert a bound argument to a declared Numba type, or raise TypeError."""
    if isinstance(declared_type, types.Complex) and isinstance(argument, Scalar):
        part_dtype = numba_compat.get_numpy_dtype(declared_type.underlying_float)
        return TypedArgument((argument.astype(part_dtype), part_dtype.type(0)), declared_type)
    if isinstance(declared_type, types.Number | types.Boolean) and isinstance(argument, Scalar):
        return argument.astype(numba_compat.get_numpy_dtype(declared_type))
    if isinstance(declared_type, types.Number | types.Boolean) and isinstance(argument, np.generic):
        return numba_compat.get_numpy_dtype(declared_type).type(argument)
    if isinstance(declared_type, types.BaseTuple) and isinstance(argument, tuple):
        if len(argument) == len(declared_type):
            return TypedArgument(tuple(map(convert_argument, argument, declared_type)), declared_type)
    elif isinstance(declared_type, types.Array) and isinstance(getattr(argument, "value", None), Tensor):
        tensor = argument.value
        reversed_tensor = tensor.transpose(*reversed(range(tensor.ndim)))
        has_layout = {"A": True, "C": tensor.is_contiguous, "F": reversed_tensor.is_contiguous}[declared_type.layout]
        has_type = (argument.numba_type.dtype, tensor.ndim) == (declared_type.dtype, declared_type.ndim)
        if has_layout and has_type and (argument.numba_type.mutable or not declared_type.mutable):
            return TypedArgument(tensor, declared_type)
    elif getattr(argument, "numba_type", types.none if argument is None else None) == declared_type:
        return argument
    raise TypeError(f"the argument is not a {declared_type}")


def _view_memory(owner: Any, address: int, size_bytes: int, read_only: bool) -> np.ndarray:
    interface = {"data": (address, read_only), "typestr": "u1", "shape": (size_bytes,), "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def _view_record(record: np.void) -> np.ndarray:
    """View the bytes of one element of a structured array, which Numba passes by reference."""
    address = np.frombuffer(record.data, np.uint8).ctypes.data
    return _view_memory(record, address, record.nbytes, read_only=not record.flags.writeable)


def _view_span(array: np.ndarray) -> np.ndarray:
    start, stop = np.lib.array_utils.byte_bounds(array) if array.size else (array.ctypes.data,) * 2
    return _view_memory(array, start, stop - start, read_only=True)


def _view_like(array: np.ndarray, span: np.ndarray) -> np.ndarray:
    """View a copy of the span of `array` with the same shape and strides."""
    offset = array.ctypes.data - _view_span(array).ctypes.data
    return np.ndarray(array.shape, array.dtype, span, offset, array.strides)
