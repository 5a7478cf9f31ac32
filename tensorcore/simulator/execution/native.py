"""Compilation of the interpreter's handlers to machine code.

Each handler is compiled separately on first use, and cached on disk. Handlers are called by address and share state
through raw pointers, so a kernel compiles only the instructions that it uses.
"""

import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, ClassVar

import numba
import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core.base import BaseContext
from numba.core.ccallback import CFunc
from numba.core.codegen import Codegen
from numba.core.compiler import CompileResult
from numba.core.datamodel import DataModelManager
from numba.core.serialize import dumps
from numba.core.typing import Signature
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, lower_setattr_generic, models, register_model

from tensorcore.cache import read_entry, write_entry
from tensorcore.compile_time import measure_compile_time

type Int64Pointer = Any  # a pointer to int64 values
type Register = Any  # a pointer to one register's 32 lanes, each an int64
type CompiledFunction = Any  # a Numba dispatcher or intrinsic, callable only from compiled code

INT64 = ir.IntType(64)
INT64_POINTER = types.CPointer(types.int64)
_OPTIONS = {"error_model": "numpy", "_nrt": False}
# The Numba type of each annotation.
_TYPES: dict[str, types.Type] = {"int": types.int64, "Int64Pointer": INT64_POINTER, "Register": INT64_POINTER}
_FIELDS: dict[str, dict[str, str]] = {}


class Struct:
    """A record of 64-bit fields, declared by annotations. Compiled code holds a pointer; Python uses `dtype`."""

    dtype: ClassVar[np.dtype]

    def __init_subclass__(cls) -> None:
        _FIELDS[cls.__name__] = dict(cls.__annotations__)
        _TYPES[cls.__name__] = Pointer(cls.__name__)
        cls.dtype = np.dtype([(name, np.int64) for name in cls.__annotations__])


class Pointer(types.Type):
    """The Numba type of a pointer to a `Struct`."""

    @property
    def fields(self) -> dict[str, str]:
        return _FIELDS[self.name]


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, numba_type: types.Type) -> None:
        super().__init__(manager, numba_type, INT64.as_pointer())


@infer_getattr
class _FieldTypes(AttributeTemplate):
    key = Pointer

    def generic_resolve(self, pointer: Pointer, name: str) -> types.Type | None:
        return _TYPES.get(pointer.fields.get(name, ""))


def _get_field_address(
    context: BaseContext, builder: ir.IRBuilder, pointer: Pointer, value: ir.Value, name: str
) -> ir.Value:
    address = builder.gep(value, [INT64(list(pointer.fields).index(name))])
    return builder.bitcast(address, context.get_value_type(_TYPES[pointer.fields[name]]).as_pointer())


@lower_getattr_generic(Pointer)
def _get_field(context: BaseContext, builder: ir.IRBuilder, pointer: Pointer, value: ir.Value, name: str) -> ir.Value:
    return builder.load(_get_field_address(context, builder, pointer, value, name))


@lower_setattr_generic(Pointer)
def _set_field(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value], name: str
) -> None:
    pointer, value_type = signature.args
    value = context.cast(builder, arguments[1], value_type, _TYPES[pointer.fields[name]])
    builder.store(value, _get_field_address(context, builder, pointer, arguments[0], name))


def inline_function(function: Callable[..., object]) -> CompiledFunction:
    """Decorate a function that is inlined into each handler that calls it."""
    dispatcher = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_OPTIONS)(function)
    resolve = dispatcher.get_call_template  # the default compiles one specialization per literal argument
    dispatcher.get_call_template = lambda arguments, keywords: resolve([*map(types.unliteral, arguments)], keywords)
    return dispatcher


class Handler:
    """A function with the C calling convention, typed by its annotations, that returns an integer.

    `variant` identifies the specialization, for a function that a factory creates.
    """

    def __init__(self, function: Callable[..., int], variant: object = None) -> None:
        self.function = function
        self.variant = variant
        self.parameter_types = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]

    @cached_property
    def address(self) -> int:
        source = self.function
        function = FunctionType(source.__code__, source.__globals__, closure=source.__closure__)
        modules = {source.__module__, getattr(self.variant, "__module__", source.__module__)}
        variant = getattr(self.variant, "__name__", self.variant)
        function.__qualname__ = f"{source.__name__}_{variant}_{_compute_source_digest(frozenset(modules))}"
        signature = (tuple(_TYPES[annotation] for annotation in self.parameter_types), types.int64)
        self._code = CFunc(function, signature, locals={}, options=dict(_OPTIONS))
        self._code._cache = _HandlerCache(
            f"{source.__module__} {source.__code__.co_firstlineno} {function.__qualname__}"
        )
        with measure_compile_time():
            self._code.compile()
        return self._code.address


class _HandlerCache:
    """Replaces Numba's cache, which misses edits to callees in other files and fails on a damaged entry."""

    def __init__(self, name: str) -> None:
        self._name = name  # includes the source digest

    def load_overload(self, signature: Signature, context: BaseContext) -> CompileResult | None:
        context.refresh()
        entry = read_entry(self._get_entry_name(context.codegen()))
        return CompileResult._rebuild(context, *pickle.loads(entry)) if entry else None

    def save_overload(self, signature: Signature, result: CompileResult) -> None:
        write_entry(self._get_entry_name(result.codegen), dumps(result._reduce()))

    def _get_entry_name(self, codegen: Codegen) -> str:
        key = repr((self._name, codegen.magic_tuple(), numba.__version__, sys.version_info[:2]))
        return f"handler-{hashlib.sha256(key.encode()).hexdigest()[:32]}.nbc"


@cache
def _compute_source_digest(roots: frozenset[str]) -> str:
    """Hash the source of `roots` and of each tensorcore module that their compiled code can reach."""
    visited = set()
    queue = [*roots, __name__]
    while queue:
        name = queue.pop()
        if name not in visited and name.startswith("tensorcore."):
            visited.add(name)
            queue += filter(None, map(_get_defining_module, vars(sys.modules[name]).values()))
    return hashlib.sha256(b"".join(map(_read_source, sorted(visited)))).hexdigest()[:12]


def _get_defining_module(value: object) -> str | None:
    if isinstance(value, ModuleType):
        return value.__name__
    is_struct = isinstance(value, type) and issubclass(value, Struct)
    return getattr(value, "__module__", None) if is_struct or type(value).__module__.startswith("numba") else None


@cache
def _read_source(module: str) -> bytes:
    return Path(inspect.getfile(sys.modules[module])).read_bytes()
