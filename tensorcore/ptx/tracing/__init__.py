"""Python functions that run while Numba compiles a kernel, and emit code for each operation on a `Value`.

A traced function's loops, lists and layouts are ordinary Python and cost nothing at run time, and its result type can
depend on its arguments' constants. `tc.tile` is written this way. This package is internal.

    @traced
    def add_lane(values):
        return tuple(value + (read_special_register("tid.x") & 31) for value in values)

Each call runs twice: with no code emitted, to type the result, and then to emit it.
"""

from tensorcore.ptx.tracing.calls import call
from tensorcore.ptx.tracing.control import (
    Variable,
    at_function_exit,
    get_function_state,
    loop_while,
    on_edge,
    when,
)
from tensorcore.ptx.tracing.functions import find_argument_field, traced
from tensorcore.ptx.tracing.records import Record, make_record_argument
from tensorcore.ptx.tracing.values import (
    Integer,
    Scalar,
    Value,
    bitcast,
    convert,
    get_common_dtype,
    get_source_location,
    maximum,
    minimum,
    read_special_register,
    select,
    to_int32,
)

__all__ = [
    "Integer",
    "Record",
    "Scalar",
    "Value",
    "Variable",
    "at_function_exit",
    "bitcast",
    "call",
    "convert",
    "find_argument_field",
    "get_common_dtype",
    "get_function_state",
    "get_source_location",
    "loop_while",
    "make_record_argument",
    "maximum",
    "minimum",
    "on_edge",
    "read_special_register",
    "select",
    "to_int32",
    "traced",
    "when",
]
