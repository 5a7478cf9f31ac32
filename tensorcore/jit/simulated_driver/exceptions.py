"""The exceptions that a kernel raises under `debug=True`."""

import ctypes
import functools
import linecache
import os
import traceback
from collections.abc import Callable
from typing import Any

from tensorcore.simulator.errors import TrapError


def is_raised_by(error: Exception, function: Callable[..., None]) -> bool:
    """Return whether `function` itself raised `error`, and not something that it called."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_code is function.__code__


def make_trap_error(error: Exception, overload: Any, function: Any, kernel_name: str) -> TrapError:
    """Return a `TrapError` that is also of the type that Numba raises on a GPU, and has its message."""

    def read_variable(name: str) -> int:
        variable, _ = function.get_global_symbol(f"{function.name}__{name}__")
        return ctypes.c_int.from_address(variable.address).value

    _, _, location = overload.call_helper.get_exception(read_variable("errcode"))
    file = location and os.path.abspath(location[1])
    line = location and location[2]
    trap = _allocate_error(type(error))
    vars(trap).update(vars(error))
    located = TrapError(
        str(error.args[0]) if error.args else type(error).__name__,
        kernel=kernel_name,
        block=(read_variable("ctaidx"), read_variable("ctaidy"), read_variable("ctaidz")),
        thread=(read_variable("tidx"), read_variable("tidy"), read_variable("tidz")),
        file=file,
        line=line,
        details=f"  at {file}:{line}\n    {linecache.getline(file, line).strip()}" if location else "",
    )
    vars(trap).update(vars(located))
    trap.args = located.args + error.args[1:]
    return trap


def _allocate_error(error_type: type) -> TrapError:
    combined_type = _make_combined_type(error_type)
    return combined_type.__new__(combined_type)


@functools.cache
def _make_combined_type(error_type: type[Exception]) -> type[TrapError]:
    def reduce_error(error: TrapError) -> tuple[object, ...]:
        return _allocate_error, (error_type,), vars(error) | {"args": error.args}

    bases = (TrapError,) if issubclass(TrapError, error_type) else (TrapError, error_type)
    return type(error_type.__name__, bases, {"__module__": error_type.__module__, "__reduce__": reduce_error})
