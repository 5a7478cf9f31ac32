"""The table of converters from ATen operations to nodes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tensorcore.graph.builder import GraphBuilder
from tensorcore.graph.sizes import Shape


@dataclass(frozen=True, kw_only=True)
class Call:
    """One ATen call. `shape` and `dtype` are those of its result, or of its first result."""

    builder: GraphBuilder
    shape: Shape
    dtype: torch.dtype
    operand_dtype: torch.dtype | None  # of its first tensor argument


class Converter(NamedTuple):
    """`convert(call, *arguments)` gets every argument of the schema, in order, and each tensor as a node.

    It raises ValueError for an argument that it does not support.
    """

    convert: Callable[..., Any]
    allows_integers: bool  # Only then may the result be boolean or uint8.


#: By overload, such as "add.Tensor". An in-place operation uses the converter of its functional form.
CONVERTERS: dict[str, Converter] = {}


def register[Function: Callable[..., Any]](names: str, allows_integers: bool = False) -> Callable[[Function], Function]:
    """Register a converter for the overloads in `names`, which are separated by spaces."""

    def add_converter(convert: Function) -> Function:
        for name in names.split():
            CONVERTERS[name if "." in name else f"{name}.default"] = Converter(convert, allows_integers)
        return convert

    return add_converter
