"""A user's Python function as a device function that follows changes to the values that it reads.

Numba freezes globals and closure variables when it compiles. So each function is compiled from a private copy, and
guards on the originals say when that copy is out of date.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from tensorcore.jit import fingerprint, frontend, numba_compat

_MISSING = object()
_MAX_SNAPSHOT_COUNT = 8  # of one function


class UserFunction:
    """A snapshot of a function and of all that it reaches. Equal snapshots are the same object."""

    def __init__(self, function: Any) -> None:
        self._guards: list[Callable[[], bool]] = []
        self._copies: dict[int, Any] = {}
        self.parameter_count = len(inspect.signature(getattr(function, "py_func", function)).parameters)
        is_plain = isinstance(function, types.FunctionType)
        self.dispatcher = self._copy_value(cuda.jit(device=True, forceinline=True)(function) if is_plain else function)

    def is_current(self) -> bool:
        return all(guard() for guard in self._guards)

    def _copy_value(self, value: Any, names: frozenset[str] = frozenset()) -> Any:
        if isinstance(value, np.ndarray) and not hasattr(value, "copy_to_host"):
            content = value.shape, value.dtype, value.tobytes()
            self._guards.append(lambda: (value.shape, value.dtype, value.tobytes()) == content)
            return value.copy(order="K")
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)([self._copy_value(item, names) for item in value])
        if isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] not in _STABLE_PACKAGES:
            module = types.ModuleType(value.__name__)
            vars(module).update(vars(value) | self._copy_namespace(vars(value), names, exclude_visited=True))
            return module
        function = getattr(value, "py_func", value)
        if not isinstance(function, types.FunctionType) or _is_stable(function):
            return value
        if function is value or numba_compat.list_declared_signatures(value):
            self._guard_frozen_arrays(function)
            return value
        return self._copy_dispatcher(value)

    def _copy_dispatcher(self, dispatcher: Any) -> numba_compat.Kernel:
        if id(dispatcher) not in self._copies:
            function = dispatcher.py_func
            names = _list_names(function)
            cells = tuple(types.CellType() for _ in function.__closure__ or ())
            copy = types.FunctionType(function.__code__, dict(function.__globals__), function.__name__, None, cells)
            copy.__defaults__ = self._copy_attribute(function, "__defaults__", names)
            self._copy_attribute(function, "__code__", names)
            self._copies[id(dispatcher)] = numba_compat.make_dispatcher_like(dispatcher, copy)
            copy.__globals__.update(self._copy_namespace(function.__globals__, names))
            for cell, original_cell in zip(cells, function.__closure__ or (), strict=True):
                cell.cell_contents = self._copy_attribute(original_cell, "cell_contents", names)
        return self._copies[id(dispatcher)]

    def _copy_attribute(self, owner: Any, name: str, names: frozenset[str]) -> Any:
        value = getattr(owner, name)
        self._guards.append(lambda: _is_same(getattr(owner, name), value))
        return self._copy_value(value, names)

    def _copy_namespace(
        self, namespace: dict[str, Any], names: frozenset[str], exclude_visited: bool = False
    ) -> dict[str, Any]:
        """Copy the entries in `names`. With `exclude_visited`, modules that import one another end the recursion."""
        values = {name: namespace[name] for name in names if name in namespace}
        self._guards.append(lambda: all(_is_same(namespace.get(name, _MISSING), values[name]) for name in values))
        return {
            name: self._copy_value(value, names - {name} if exclude_visited else names)
            for name, value in values.items()
        }

    def _guard_frozen_arrays(self, function: types.FunctionType) -> None:
        """Numba never recompiles an overload, or a function with a declared signature: reject changes to its arrays."""
        if function not in _frozen_arrays:
            references = inspect.getclosurevars(function)
            _frozen_arrays[function] = [
                (name, value, value.tobytes())
                for name, value in {**references.globals, **references.nonlocals}.items()
                if type(value) is np.ndarray
            ]
        arrays = _frozen_arrays[function]
        function_name = function.__name__

        def check_arrays() -> bool:
            for name, array, content in arrays:
                if array.tobytes() != content:
                    raise ValueError(f"the array `{name}` changed after Numba compiled it into `{function_name}`")
            return True

        check_arrays()
        self._guards.append(check_arrays)


_STABLE_PACKAGES = ("numba", "numba_cuda", "numpy", "math", "cmath", "operator", "tensorcore")
_frozen_arrays: weakref.WeakKeyDictionary[Any, list[tuple[str, np.ndarray, bytes]]] = weakref.WeakKeyDictionary()


def snapshot_function(function: Any) -> UserFunction:
    """Return the snapshot of a plain or `@cuda.jit` function, taking a new one if anything that it reads changed."""
    snapshots = _get_snapshots(function)
    for snapshot in snapshots:
        if snapshot.is_current():
            return snapshot
    snapshots[:] = [UserFunction(function), *snapshots[: _MAX_SNAPSHOT_COUNT - 1]]
    return snapshots[0]


def compile_for_signature(
    dispatcher: numba_compat.Kernel, signature: numba_compat.ArgumentTypes
) -> numba_compat.Kernel:
    """Compile a device function that calls user code for one signature, so that its IR can be part of a source key."""
    digest = frontend.translate_device_function(dispatcher, signature).compute_digest()
    if digest:
        fingerprint.compiled_digests[dispatcher] = digest
    return dispatcher


@functools.lru_cache(maxsize=256)
def _get_snapshots(function: Any) -> list[UserFunction]:
    """Return the most recent snapshots, so that values which alternate are not compiled again."""
    return []


def _list_names(function: types.FunctionType) -> frozenset[str]:
    return frozenset(name for code in fingerprint.list_code_objects(function.__code__) for name in code.co_names)


def _is_stable(function: types.FunctionType) -> bool:
    return (function.__module__ or "").partition(".")[0] in _STABLE_PACKAGES


def _is_same(value: Any, expected: Any) -> bool:
    is_number = type(value) is type(expected) and isinstance(value, int | float | np.number)
    return value is expected or (is_number and repr(value) == repr(expected))
