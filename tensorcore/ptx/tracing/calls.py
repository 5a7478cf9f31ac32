"""Calls of instructions and device functions from a traced function."""

from dataclasses import replace
from typing import Any

from numba.cuda import types

from tensorcore.jit.numba_compat import TypingError, get_intrinsic_definition
from tensorcore.ptx.binding import InstructionSpec
from tensorcore.ptx.lowering import Argument, emit_instruction
from tensorcore.ptx.operands import PREDICATE, Operand
from tensorcore.ptx.tracing.records import get_type, pack, unpack
from tensorcore.ptx.tracing.values import Value, cast_value, get_trace, to_int32


def call(function: Any, *arguments: Any, guard: Value | None = None) -> Any:
    """Emit a call of an instruction, or of any function that a kernel can call.

    An instruction takes a vector of registers as a list of values, and replaces the items that it writes. With a
    `guard` it is predicated: where the guard is false, those items keep their values.
    """
    if spec := getattr(get_intrinsic_definition(function), "spec", None):
        return _call_instruction(spec, arguments, guard)
    assert guard is None, "only an instruction can be predicated"
    return _call_function(function, [to_int32(item) if type(item) is int else item for item in arguments])


def _call_instruction(spec: InstructionSpec, values: tuple[Any, ...], guard: Value | None) -> Value | None:
    trace = get_trace()
    text = spec.text
    operands = spec.operands
    if guard is not None:
        text = f"@$guard {text}"
        operands = {name: replace(operand, read=True) for name, operand in operands.items()}
        operands["guard"] = Operand(PREDICATE)
        values = (*values, guard)
    result = None
    if trace.builder:
        arguments = [_make_argument(*item, value) for item, value in zip(operands.items(), values, strict=True)]
        result = emit_instruction(trace.context, trace.builder, text, arguments, spec.result, spec.pure, "inline")
    for index, operand in enumerate(operands.values()):
        if operand.written:
            outputs = arguments[index].value if trace.builder else [None] * operand.count
            values[index][:] = [Value(operand.register.numba_type, output) for output in outputs]
    return spec.result and Value(types.boolean if spec.result == PREDICATE else spec.result.numba_type, result)


def _make_argument(name: str, operand: Operand, value: Any) -> Argument:
    numba_type = types.boolean if operand.register == PREDICATE else operand.register.numba_type
    if operand.count:
        items = value if operand.read else [0] * operand.count
        assert len(items) == operand.count, f"`{name}` takes {operand.count} registers, not {len(items)}"
        return Argument(name, operand, numba_type, [cast_value(item, numba_type).llvm_value for item in items])
    if isinstance(value, tuple):
        coordinates = tuple(cast_value(item, numba_type) for item in value)
        return Argument(name, operand, get_type(coordinates), pack(coordinates))
    return Argument(name, operand, numba_type, cast_value(value, numba_type).llvm_value)


def _call_function(function: Any, arguments: list[Any]) -> Any:
    trace = get_trace()
    typing_context = trace.typing_context
    function_type = function.numba_type if isinstance(function, Value) else typing_context.resolve_value_type(function)
    argument_types = tuple(map(get_type, arguments))
    signature = typing_context.resolve_function_type(function_type, argument_types, {})
    if signature is None:
        raise TypingError(f"{function_type} cannot be called with ({', '.join(map(str, argument_types))})")
    if not trace.builder:
        return unpack(signature.return_type, None)
    values = [
        trace.context.cast(trace.builder, pack(argument), argument_type, parameter_type)
        for argument, argument_type, parameter_type in zip(arguments, argument_types, signature.args, strict=True)
    ]
    return unpack(signature.return_type, trace.context.get_function(function_type, signature)(trace.builder, values))
