"""A user's `epilogue` function and its `epilogue_args`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import int64

from tensorcore import ptx
from tensorcore.dtypes import FLOAT_DTYPES, get_accumulator_dtype
from tensorcore.jit.numba_compat import get_numba_type
from tensorcore.jit.user_function import UserFunction, compile_for_signature, snapshot_function
from tensorcore.kernels import types
from tensorcore.runtime.parameters import ParameterBlock, TypedArgument, get_array_type
from tensorcore.runtime.tensor import Scalar, ScalarArgument, Tensor


@dataclass(frozen=True)
class FunctionKey:
    """What a plan depends on. The values of the arguments are read at each call."""

    function: UserFunction
    python_float_indices: tuple[int, ...]


@dataclass(frozen=True)
class BoundFunction:
    """A user's function with the kernel arguments that follow its `value`, `row` and `column`."""

    function: UserFunction
    arguments: tuple[TypedArgument | Scalar, ...]

    def compile(self, value_dtype: np.dtype) -> ptx.Op:
        """Return a device function of (value, row, column, arguments)."""
        (argument_types,) = ParameterBlock([self.arguments]).signature
        return _compile_caller(self.function, (get_numba_type(value_dtype), int64, int64, argument_types))


def parse_epilogue(function: Callable[..., Any] | None, args: Sequence[Any]) -> tuple[FunctionKey | None, list[Any]]:
    """Return the key of a call's epilogue, and its arguments as operands of an `Operation`."""
    if not isinstance(args, tuple | list):
        raise TypeError(f"epilogue_args must be a tuple of arrays and numbers, not {type(args).__name__}")
    if function is None:
        if args:
            raise TypeError("epilogue_args were passed without an epilogue")
        return None, []
    snapshot = snapshot_function(function) if inspect.isfunction(getattr(function, "py_func", function)) else None
    if snapshot is None or snapshot.parameter_count - len(args) not in (1, 3):
        raise TypeError(
            "an epilogue is a device function of (value) or (value, row, column), followed by its "
            f"{len(args)} epilogue_args, not {function!r}"
        )
    if any(value is None for value in args):
        raise TypeError("epilogue_args must be arrays and numbers, not None")
    operands = [
        ScalarArgument(np.array([value])[0]) if isinstance(value, int | float | np.generic) else value for value in args
    ]
    python_float_indices = tuple(index for index, value in enumerate(args) if type(value) is float)
    return FunctionKey(snapshot, python_float_indices), operands


def bind_function(
    key: FunctionKey | None, operands: Sequence[Tensor | Scalar], dtype: np.dtype
) -> BoundFunction | None:
    """Type the arguments for `dtype` operands. As in NumPy, a Python float takes the type of floating-point sums."""
    if key is None:
        return None
    arguments: list[TypedArgument | Scalar] = []
    for index, operand in enumerate(operands):
        if isinstance(operand, Tensor):
            arguments.append(TypedArgument(operand, get_array_type(operand, readonly=True)))
        elif index in key.python_float_indices and dtype in FLOAT_DTYPES:
            arguments.append(operand.astype(get_accumulator_dtype(dtype)))
        else:
            arguments.append(operand)
    return BoundFunction(key.function, tuple(arguments))


@functools.lru_cache(maxsize=256)
def _compile_caller(function: UserFunction, signature: tuple[types.NumbaType, ...]) -> ptx.Op:
    dispatcher = function.dispatcher

    def call_with_coordinates(value: types.Scalar, row: int, column: int, args: tuple[Any, ...]) -> types.Scalar:
        return dispatcher(value, row, column, *args)

    def call_with_value(value: types.Scalar, row: int, column: int, args: tuple[Any, ...]) -> types.Scalar:
        return dispatcher(value, *args)

    takes_coordinates = function.parameter_count == 3 + len(signature[3])
    return compile_for_signature(ptx.device(call_with_coordinates if takes_coordinates else call_with_value), signature)
