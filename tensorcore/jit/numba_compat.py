"""Numba's classes under stable names, and queries of its dispatchers, types and registries."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numba import cuda
from numba.core.typing import templates as cpu_templates
from numba.cuda import cudadecl, cudaimpl, extending, types
from numba.cuda.core import imputils
from numba.cuda.core.errors import TypingError
from numba.cuda.dispatcher import CUDADispatcher as Kernel
from numba.cuda.np.numpy_support import as_dtype, from_dtype
from numba.cuda.target import CUDATargetContext as TargetContext
from numba.cuda.target import CUDATypingContext as TypingContext
from numba.cuda.typing import templates
from numba.cuda.typing.templates import Signature

from tensorcore.dtypes import bfloat16
from tensorcore.jit import numba_patches

__all__ = ["Kernel", "Signature", "TargetContext", "TypingContext", "TypingError"]

type ArgumentTypes = tuple[types.Type, ...]
#: What the typing function of an intrinsic returns: a signature, and the function that emits its LLVM IR.
type TypedIntrinsic = tuple[Signature, Callable[..., Any]]

numba_patches.fix_assert_statements()


def get_numba_type(dtype: np.dtype) -> types.Type:
    """Return Numba's type for the elements of an array of `dtype`."""
    return types.bfloat16 if dtype == bfloat16 else from_dtype(dtype)


def get_numpy_dtype(numba_type: types.Type) -> np.dtype:
    """Return the dtype of a Numba scalar type."""
    return bfloat16 if numba_type == types.bfloat16 else as_dtype(numba_type)


def describe_type(numba_type: types.Type) -> str:
    """Name a type for a cache key. Numba's own name of a named tuple omits its fields."""
    members = [describe_type(member) for member in numba_type] if isinstance(numba_type, types.BaseTuple) else ""
    return f"{numba_type} {getattr(numba_type, 'fields', '')} {members}"


def get_intrinsic_definition(value: object) -> Callable[..., Any] | None:
    """Return the Python function behind an intrinsic, or None for any other value."""
    return value._defn if isinstance(value, extending._Intrinsic) else None


def list_declared_signatures(function: object) -> list[Signature]:
    """Return the signatures that were passed to `@cuda.jit`."""
    return function.nopython_signatures if isinstance(function, Kernel) and not function._can_compile else []


def make_dispatcher_like(original: Any, function: Callable[..., Any]) -> Kernel:
    """Wrap `function` with the options of a `@cuda.jit` function, or as Numba wraps a CPU function for the GPU."""
    if isinstance(original, Kernel):
        return Kernel(function, targetoptions=dict(original.targetoptions))
    return cuda.jit(device=True, fastmath=bool(original.targetoptions.get("fastmath")))(function)


def get_launch_bounds(kernel: Kernel) -> tuple[int, ...]:
    """Return the `launch_bounds` of a kernel's `@cuda.jit`, or () if it has none."""
    bounds = kernel.targetoptions.get("launch_bounds") or ()
    return (bounds,) if isinstance(bounds, int) else tuple(bounds)


def replace_launch_bounds(kernel: Kernel, bounds: tuple[int, ...]) -> Kernel:
    return Kernel(kernel.py_func, targetoptions=kernel.targetoptions | {"launch_bounds": bounds})


def list_extensions() -> Iterator[tuple[str, object]]:
    """Yield the defining module and the target function of every overload and lowering that the CUDA target knows."""
    for registry in templates.builtin_registry, cudadecl.registry, cpu_templates.builtin_registry:
        for target, function_type in registry.globals:
            for template in getattr(function_type, "templates", ()):
                definition = getattr(template, "_overload_func", None)
                if definition and template.metadata.get("target") != "cpu":
                    yield definition.__module__ or "numba", target  # Numba generates some with no module.
    for registry in imputils.builtin_registry, cudaimpl.registry:
        for implementation, target, _ in registry.functions:
            yield getattr(implementation, "__module__", None) or "numba", target
