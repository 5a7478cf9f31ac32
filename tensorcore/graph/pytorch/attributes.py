"""Handles a `forward` that assigns attributes of its module: usually a cache, and sometimes state between calls."""

import functools
import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree

_CACHED_FUNCTION_TYPE = type(functools.cache(id))


@contextmanager
def discard_fake_tensors(module: torch.nn.Module) -> Iterator[None]:
    """`torch.export` restores the attributes that existed. It leaves its fake tensors in new ones and in LRU caches."""
    names = {submodule: set(vars(submodule)) for submodule in module.modules()}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
            yield
    finally:
        for submodule, initial_names in names.items():
            for name in vars(submodule).keys() - initial_names:
                del vars(submodule)[name]
        for function in [item for item in gc.get_objects() if type(item) is _CACHED_FUNCTION_TYPE]:
            is_tracer_code = str(getattr(function, "__module__", "")).partition(".")[0] in ("torch", "sympy")
            if not is_tracer_code and FakeTensor in map(type, pytree.tree_leaves(gc.get_referents(function))):
                function.cache_clear()


@contextmanager
def watch_attributes(module: torch.nn.Module) -> Iterator[set[str]]:
    """Yield a set that receives the path of each attribute that a call of `module` changes."""
    changed_paths: set[str] = set()
    initial_leaves: dict[str, list[Any]] = {}

    def record_attributes(*_: object) -> None:
        initial_leaves.clear()
        initial_leaves.update(_flatten_attributes(module))

    def compare_attributes(*_: object) -> None:
        for path, leaves in _flatten_attributes(module):
            if list(map(id, leaves)) != list(map(id, initial_leaves.get(path, []))):
                changed_paths.add(path)

    with module.register_forward_pre_hook(record_attributes), module.register_forward_hook(compare_attributes):
        yield changed_paths


def _flatten_attributes(module: torch.nn.Module) -> Iterator[tuple[str, list[Any]]]:
    standard_names = vars(torch.nn.Module()).keys()
    for prefix, submodule in module.named_modules():
        for name in vars(submodule).keys() - standard_names:
            yield f"{prefix}.{name}".lstrip("."), pytree.tree_leaves(vars(submodule)[name])


class RepeatedCall(torch.nn.Module):
    """Calls `module` on the second half of its inputs, and before that, if `has_earlier_call`, on the first half."""

    def __init__(self, module: torch.nn.Module, has_earlier_call: bool) -> None:
        super().__init__()
        self.module = module
        self.has_earlier_call = has_earlier_call

    def forward(self, *inputs: torch.Tensor) -> Any:
        input_count = len(inputs) // 2
        if self.has_earlier_call:
            self.module(*inputs[:input_count])
        return self.module(*inputs[input_count:])
