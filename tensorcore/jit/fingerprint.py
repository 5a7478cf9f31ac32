"""The source key: a digest of a kernel that lets a later process skip Numba's front end.

Only this package's own kernels have one. A user's code can reach Numba through overloads, intrinsics and attributes
that no walk of its bytecode finds, so it always goes through the front end, and is keyed by the LLVM IR that results.
"""

import dataclasses
import enum
import functools
import hashlib
import os
import sys
import time
import types
import weakref
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from numba.cuda.types import Type

from tensorcore import lazy
from tensorcore.jit import numba_compat, toolchain

_PACKAGE_DIRECTORY = Path(lazy.__file__).parent

#: Every file of this directory can affect the code of any kernel. They are read as they are imported.
_JIT_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()

#: Code in these packages changes only with their version.
_DEPENDENCIES = {"numba", "numba_cuda", "llvmlite", "numpy", "ml_dtypes", "cuda", *sys.stdlib_module_names}
_SCALARS = (type(None), type(...), bool, int, float, complex, str, bytes, slice, enum.Enum, np.generic, np.dtype, Type)

#: The digest of the LLVM IR of each user function that a library kernel may call. Its code can no longer change.
compiled_digests: weakref.WeakKeyDictionary[numba_compat.Kernel, str] = weakref.WeakKeyDictionary()

#: The constants of each function when it was first seen. Numba may hold code that was compiled with them.
_first_constants: weakref.WeakKeyDictionary[types.FunctionType, str] = weakref.WeakKeyDictionary()

type _Digests = dict[types.FunctionType, str]


class _UnknownCode(Exception):
    """The source does not determine what Numba would compile."""


def compute_source_key(kernel: numba_compat.Kernel) -> str | None:
    """Digest every function and constant that a library kernel reaches, or return None for any other kernel."""
    try:
        parts = [describe_environment(), *_describe_compiler_extensions(), *_describe_value(kernel, (), {})]
    except _UnknownCode:
        return None
    return _hash_lines(parts)


def is_library_function(function: types.FunctionType) -> bool:
    return function.__code__.co_filename.startswith(f"{_PACKAGE_DIRECTORY}{os.sep}")


def list_code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield `code` and that of the functions defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from list_code_objects(constant)


@functools.cache
def describe_environment() -> str:
    """Return the versions and settings of the compilers."""
    versions = [metadata.version(name) for name in ("numba", "numba-cuda", "llvmlite", "numpy", "cuda-core")]
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_") and "CACHE" not in item[0])
    return repr((sys.version_info[:2], versions, toolchain.describe_libraries(), settings, _JIT_DIGEST))


def _hash_lines(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def _describe_compiler_extensions() -> Iterator[str]:
    """Overloads and lowerings apply with no reference from the kernel. Ours are in `ptx/`, `tile/` and `wmma.py`,
    and read the table in `dtypes.py`.
    """
    for module_name, target in numba_compat.list_extensions():
        is_foreign = module_name.partition(".")[0] not in ("numba", "numba_cuda", "tensorcore")
        if is_foreign and _get_package_name(target) in (*_DEPENDENCIES, "tensorcore"):
            raise _UnknownCode(target)
    for pattern in "ptx/**/*.py", "tile/*.py", "wmma.py", "dtypes.py":
        for path in sorted(_PACKAGE_DIRECTORY.glob(pattern)):
            yield _digest_file(str(path))


@functools.cache
def _digest_file(path: str) -> str:
    try:
        content = Path(path).read_bytes()
        modified_ns = os.stat(path).st_mtime_ns
    except OSError:
        raise _UnknownCode(path) from None
    if lazy.IMPORT_TIME_NS < modified_ns <= time.time_ns():  # The process may have imported an earlier version.
        raise _UnknownCode(path)
    return hashlib.sha256(content).hexdigest()


def _describe_value(value: Any, names: tuple[str, ...], digests: _Digests) -> Iterator[str]:
    """`names` are those in the referring code: every attribute of a module or a class that it can read."""
    if isinstance(value, _SCALARS) or type(value).__module__ in ("typing", "re"):
        yield f"{type(value).__name__} {value!r}"
    elif isinstance(value, tuple | list | dict | frozenset):
        yield f"{type(value).__name__} {len(value)} {getattr(value, '_fields', '')}"
        items = sorted(value, key=repr) if isinstance(value, frozenset) else value
        for item in value.items() if isinstance(value, dict) else items:
            yield from _describe_value(item, names, digests)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _describe_value([getattr(value, field.name) for field in dataclasses.fields(value)], names, digests)
    elif isinstance(value, numba_compat.Kernel):
        if value in compiled_digests:
            yield compiled_digests[value]
        else:
            yield from _describe_value(value.targetoptions, (), digests)
            yield _digest_function(value.py_func, digests)
    elif (definition := numba_compat.get_intrinsic_definition(value)) is not None:
        yield from _describe_value(definition, (), digests)
    elif _get_package_name(value) in _DEPENDENCIES and hasattr(value, "__name__"):
        yield f"{_get_package_name(value)} {value.__name__}"
    elif isinstance(value, types.FunctionType):
        yield _digest_function(value, digests)
    elif hasattr(value, "cache_info"):  # a function under functools.cache
        yield from _describe_value(value.__wrapped__, names, digests)
    elif isinstance(value, types.ModuleType | type) and _get_package_name(value) == "tensorcore":
        fields = getattr(value, "_fields", ())
        yield f"{value.__name__} {fields} {getattr(value, '_field_defaults', '')}"
        for name in names:
            if name not in fields and not name.startswith("__") and hasattr(value, name):
                other_names = tuple(other for other in names if other != name)
                yield from _describe_value(getattr(value, name), other_names, digests)
    else:
        raise _UnknownCode(value)


def _get_package_name(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0]
    return (getattr(value, "__module__", None) or type(value).__module__).partition(".")[0]


def _digest_function(function: types.FunctionType, digests: _Digests) -> str:
    """The digest must not depend on which references are one object: pickling for a worker copies some functions."""
    if not is_library_function(function):
        raise _UnknownCode(function)
    if function not in digests:
        digests[function] = f"recursion into {function.__qualname__} {function.__code__.co_firstlineno}"
        digests[function] = _hash_lines(_describe_function(function, digests))
    return digests[function]


def _describe_function(function: types.FunctionType, digests: _Digests) -> Iterator[str]:
    yield f"{function.__qualname__} {_digest_file(function.__code__.co_filename)}"
    code_objects = list(list_code_objects(function.__code__))
    names = tuple(dict.fromkeys(name for code in code_objects for name in code.co_names))
    for code in code_objects:
        yield f"{code.co_code.hex()} {code.co_names} {code.co_firstlineno}"
        yield from _describe_value([item for item in code.co_consts if not isinstance(item, types.CodeType)], (), {})
    references = [function.__globals__[name] for name in names if name in function.__globals__]
    references += [cell.cell_contents for cell in function.__closure__ or ()]
    modules = [vars(module) for module in references if isinstance(module, types.ModuleType)]
    attributes = [
        module[name]
        for module in modules
        for name in names
        if isinstance(module.get(name), _SCALARS) and name in module
    ]
    constants = repr([item if isinstance(item, _SCALARS) else id(item) for item in references] + attributes)
    if _first_constants.setdefault(function, constants) != constants:
        raise _UnknownCode(function)
    yield from _describe_value([references, function.__defaults__], names, digests)
