"""The arguments of a kernel from `tc.load_kernel`, which follow C's conventions."""

from typing import Any

import numpy as np

from tensorcore.jit.ptx_text import Parameter
from tensorcore.jit.source_kernel import SourceKernel
from tensorcore.runtime import arrays
from tensorcore.runtime.arguments import TensorMap
from tensorcore.runtime.parameters import AlignedArgument, TypedArgument
from tensorcore.runtime.tensor import TENSOR_MAP_BYTES, TiledMap, is_runtime_scalar

_POINTER_BYTES = 8


def convert_values(kernel: SourceKernel, values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Check the caller's values, and give each number the type of its parameter."""
    if len(values) != len(kernel.parameters):
        raise TypeError(f"{kernel.__name__} takes {len(kernel.parameters)} arguments, not {len(values)}")
    converted_values = []
    for index, (value, parameter) in enumerate(zip(values, kernel.parameters, strict=True)):
        try:
            converted_values.append(_convert_value(value, parameter))
        except (TypeError, OverflowError) as error:
            raise type(error)(f"argument {index} of {kernel.__name__}: {error}") from None
    return tuple(converted_values)


def lower_arguments(kernel: SourceKernel, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Replace each bound array by its address, and align each tensor map as its parameter is."""

    def lower_argument(argument: Any, parameter: Parameter) -> Any:
        if isinstance(argument, TiledMap):
            return AlignedArgument(value=argument, alignment=parameter.alignment)
        return argument.value.address if isinstance(argument, TypedArgument) else argument

    return tuple(map(lower_argument, arguments, kernel.parameters))


def _convert_value(value: Any, parameter: Parameter) -> Any:
    if isinstance(value, np.void | np.complexfloating):
        _check_size(parameter, value.nbytes, f"a {value.dtype}")
        return AlignedArgument(value=value.tobytes(), alignment=parameter.alignment)
    if isinstance(value, int | float) or is_runtime_scalar(value):
        number = _convert_number(value, parameter)
        is_struct = parameter.alignment != parameter.size_bytes
        return AlignedArgument(value=number.tobytes(), alignment=parameter.alignment) if is_struct else number
    if isinstance(value, TensorMap):
        _check_size(parameter, TENSOR_MAP_BYTES, "a tensor map")
        return value
    if value is not None and not arrays.is_array(value):
        raise TypeError(f"expected an array, a number, a NumPy record, a TensorMap or None, not {type(value).__name__}")
    _check_size(parameter, _POINTER_BYTES, "a pointer")
    if parameter.type_class == "f":
        raise TypeError("the parameter is a double, not a pointer")
    if isinstance(value, np.ndarray) and not (value.flags.forc and value.flags.aligned and value.dtype.isnative):
        raise TypeError("a NumPy array must be contiguous, aligned and in native byte order")
    return value


def _convert_number(value: Any, parameter: Parameter) -> np.generic:
    size_bytes = parameter.size_bytes
    is_integer = isinstance(value, int | np.integer | np.bool_)
    if size_bytes not in ((1, 2, 4, 8) if is_integer else (2, 4, 8)):
        raise TypeError(f"the parameter has {size_bytes} bytes, so it cannot hold {value!r}")
    if is_integer and parameter.type_class != "f":
        bit_count = 8 * size_bytes
        if not -(1 << (bit_count - 1)) <= int(value) < (1 << bit_count):  # Compilers declare `int` as .u32.
            raise OverflowError(f"{value} does not fit in {bit_count} bits")
        return np.dtype(f"u{size_bytes}").type(int(value) % (1 << bit_count))
    if isinstance(value, np.generic) and value.nbytes == size_bytes == 2 and not is_integer:
        return value
    if parameter.type_class in "us":
        raise TypeError(f"the parameter is an integer or a pointer, and the value is {value!r}")
    if size_bytes == 2:
        raise TypeError("PTX does not give the format of a 16-bit float: pass a NumPy float16 or a bfloat16")
    return np.dtype(f"f{size_bytes}").type(value)


def _check_size(parameter: Parameter, size_bytes: int, description: str) -> None:
    if parameter.size_bytes != size_bytes:
        raise TypeError(f"the parameter has {parameter.size_bytes} bytes, and {description} has {size_bytes}")
