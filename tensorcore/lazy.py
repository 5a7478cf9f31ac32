"""Public names that load on first use, since Numba takes seconds to import."""

import importlib
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

#: When the package was imported. A source file that is newer may differ from the code in memory.
IMPORT_TIME_NS = time.time_ns()


def make_lazy_attributes(
    package: str, defining_modules: Mapping[str, str], submodules: Iterable[str] = ()
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return a package's `__getattr__` and `__dir__`. `defining_modules` maps each name to its submodule."""
    names = sorted([*defining_modules, *submodules])

    def load_attribute(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{defining_modules.get(name, name)}")
        value = getattr(module, name) if name in defining_modules else module
        setattr(sys.modules[package], name, value)
        return value

    return load_attribute, lambda: names
