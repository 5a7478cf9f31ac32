"""Converts a constant of a plan, such as a layer's weights, once on the host instead of in every call."""

import weakref
from collections.abc import Callable, Hashable

import numpy as np

from tensorcore.runtime.plan import Constant, Plan
from tensorcore.runtime.tensor import Tensor

_converted_constants: weakref.WeakKeyDictionary[Constant, dict[Hashable, Constant]] = weakref.WeakKeyDictionary()


def convert_constant(plan: Plan, view: Tensor, convert: Callable[..., np.ndarray], *arguments: Hashable) -> Tensor:
    """Return the constant `convert(values of view, *arguments)`. All plans share it, and its copy on each device."""
    constant = plan.constants[view.buffer]
    converted = _converted_constants.setdefault(constant, {})
    key = view.dtype, view.shape, view.strides, view.offset, convert, arguments
    if key not in converted:
        elements = constant.array.reshape(-1).view(np.uint8)
        values = np.ndarray(view.shape, view.dtype, elements, view.offset, view.byte_strides)
        converted[key] = Constant(convert(values, *arguments))
    return plan.constant(converted[key])


def pad_array(array: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return `array` as `dtype`, with zeros after the end of each axis up to `shape`."""
    padded = np.zeros(shape, dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded
