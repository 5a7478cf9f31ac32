"""Argument validation that several operations share."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tensorcore.dtypes import FLOAT_DTYPES, INTEGER_DTYPES, get_accumulator_dtype
from tensorcore.ops.elementwise.copy import ensure_contiguous
from tensorcore.ops.window import Pair
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import Tensor

IntOrPair = int | Sequence[int]


def parse_int_pair(value: Any, name: str) -> Pair:
    """Return (height, width) from one integer for both axes, or one for each. `name` is for the error message."""
    if type(value) is int:
        return value, value
    try:
        # A tuple skips `broadcast_to`, which takes 10 µs.
        pair = value if type(value) is tuple and len(value) == 2 else np.broadcast_to(value, 2)
        height, width = map(operator.index, pair)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be an integer or a pair of integers, not {value!r}") from None
    return height, width


def check_dtype(operation_name: str, tensor: Tensor, supported_dtypes: Collection[np.dtype]) -> None:
    if tensor.dtype not in supported_dtypes:
        raise TypeError(f"{operation_name} takes {', '.join(map(str, supported_dtypes))}, not {tensor.dtype}")


def prepare_channel_vector(
    plan: Plan, name: str, vector: Tensor | None, channel_count: int, input_dtype: np.dtype
) -> Tensor | None:
    """Validate a per-channel vector, such as a bias. Return it in a dtype that kernels on `input_dtype` can load."""
    if vector is None:
        return None
    if vector.shape != (channel_count,):
        raise ValueError(f"{name} has shape {vector.shape}, and there are {channel_count} channels")
    compatible_dtypes = FLOAT_DTYPES if input_dtype in FLOAT_DTYPES else (*INTEGER_DTYPES, np.dtype(np.int64))
    if vector.dtype not in compatible_dtypes:
        raise TypeError(f"{name} is {vector.dtype}, which is incompatible with {input_dtype} inputs")
    accumulator_dtype = get_accumulator_dtype(input_dtype)
    can_convert_on_load = vector.dtype.itemsize == 2 and accumulator_dtype == np.float32
    return ensure_contiguous(plan, vector, vector.dtype if can_convert_on_load else accumulator_dtype)
