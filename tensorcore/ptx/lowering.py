"""Emits the LLVM IR of one PTX instruction: inline assembly, or a call to a linked function that contains it."""

import functools
import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir
from numba import cuda
from numba.cuda import types

from tensorcore.jit import frontend
from tensorcore.jit.numba_compat import TargetContext
from tensorcore.ptx.operands import PREDICATE, Operand, Register


class Argument(NamedTuple):
    """An operand of one call of an instruction. A vector of registers is an array, or a list that is updated."""

    name: str
    operand: Operand
    numba_type: types.Type
    value: ir.Value | list[ir.Value]


@dataclass(frozen=True)
class Statement:
    """An instruction with numbered operands: `%0`... are its outputs and then its inputs."""

    text: str
    outputs: tuple[Register, ...]
    inputs: tuple[Register, ...]
    tied_outputs: tuple[int, ...]  # the indices of the outputs that are read too; their values follow the inputs

    @property
    def parameters(self) -> tuple[Register, ...]:
        return self.inputs + tuple(self.outputs[index] for index in self.tied_outputs)


def emit_instruction(
    context: TargetContext,
    builder: ir.IRBuilder,
    text: str,
    arguments: Sequence[Argument],
    result: Register | None,
    pure: bool,
    binding: str,
) -> ir.Value:
    """Emit the instruction and the stores to the arrays that it writes, and return its result."""
    statement, input_values, output_writers = _number_operands(context, builder, text, arguments, result)
    if binding == "inline" or frontend.force_line_info:
        output_values = _emit_inline_assembly(context, builder, statement, input_values, pure)
    else:
        output_values = _emit_call(context, builder, statement, input_values, binding)
    result_value = output_values.pop(0) if result else context.get_dummy_value()
    for value, write_output in zip(output_values, output_writers, strict=True):
        write_output(value)
    return builder.trunc(result_value, ir.IntType(1)) if result == PREDICATE else result_value


def _number_operands(
    context: TargetContext, builder: ir.IRBuilder, text: str, arguments: Sequence[Argument], result: Register | None
) -> tuple[Statement, list[ir.Value], list[Callable[[ir.Value], object]]]:
    """Return the statement, the values that it reads, and a setter for each of its outputs after the result."""
    outputs = [result] if result else []
    inputs: list[Register] = []
    output_indices = {"result": range(1)}
    input_indices: dict[str, range] = {}
    input_values = []
    tied_values: dict[int, ir.Value] = {}
    output_writers: list[Callable[[ir.Value], object]] = []
    vector_names = set()
    if result == PREDICATE:
        text = f"{{.reg .pred result; {text.replace('$result', 'result')} selp.b32 $result, 1, 0, result;}}"
    for name, operand, numba_type, value in arguments:
        values = [value]
        if operand.register == PREDICATE:
            values = [builder.zext(value, ir.IntType(32))]
            text = f"{{.reg .pred {name}; setp.ne.b32 {name}, ${name}, 0; {text.replace(f'${name}', name)}}}"
        if isinstance(value, list):
            values = value[:] if operand.read else []
            writers = [functools.partial(value.__setitem__, index) for index in range(operand.count)]
            vector_names.add(name)
        elif operand.count:
            data = context.make_array(numba_type)(context, builder, value).data
            base = builder.bitcast(data, context.get_value_type(operand.register.numba_type).as_pointer())
            pointers = [builder.gep(base, [ir.IntType(32)(index)]) for index in range(operand.count)]
            values = [builder.load(pointer) for pointer in pointers] if operand.read else []
            writers = [functools.partial(builder.store, ptr=pointer) for pointer in pointers]
            vector_names.add(name)
        elif isinstance(numba_type, types.BaseTuple):
            values = [builder.extract_value(value, index) for index in reversed(range(len(numba_type)))]
            text = text.replace(f"<{name}>", str(len(numba_type)))
            vector_names.add(name)
        if operand.written:
            output_indices[name] = range(len(outputs), len(outputs) + operand.count)
            tied_values |= dict(enumerate(values, len(outputs)))
            outputs += [operand.register] * operand.count
            output_writers += writers
        else:
            input_indices[name] = range(len(inputs), len(inputs) + len(values))
            inputs += [operand.register] * len(values)
            input_values += values

    def format_operand(match: re.Match[str]) -> str:
        name = match[1]
        numbers = (
            [len(outputs) + index for index in input_indices[name]] if name in input_indices else output_indices[name]
        )
        registers = ", ".join(f"%{number}" for number in numbers)
        return f"{{{registers}}}" if name in vector_names else registers

    statement = Statement(
        text=re.sub(r"\$(\w+)", format_operand, text),
        outputs=tuple(outputs),
        inputs=tuple(inputs),
        tied_outputs=tuple(tied_values),
    )
    return statement, input_values + list(tied_values.values()), output_writers


def _emit_inline_assembly(
    context: TargetContext, builder: ir.IRBuilder, statement: Statement, values: list[ir.Value], pure: bool
) -> list[ir.Value]:
    constraints = [f"={register.constraint}" for register in statement.outputs]
    constraints += [register.constraint for register in statement.inputs]
    constraints += map(str, statement.tied_outputs)
    if not pure:
        constraints.append("~{memory}")
    output_types = [context.get_value_type(register.numba_type) for register in statement.outputs]
    returns_struct = len(output_types) > 1
    return_type = ir.LiteralStructType(output_types) if returns_struct else next(iter(output_types), ir.VoidType())
    function_type = ir.FunctionType(return_type, [value.type for value in values])
    text = re.sub(r"%(\d+)", r"$\1", statement.text)
    assembly = ir.InlineAsm(function_type, text, ",".join(constraints), side_effect=not pure)
    result = builder.call(assembly, values, attrs=("nounwind", "readnone" if pure else "convergent"))
    return [builder.extract_value(result, index) if returns_struct else result for index in range(len(output_types))]


def _emit_call(
    context: TargetContext, builder: ir.IRBuilder, statement: Statement, values: list[ir.Value], binding: str
) -> list[ir.Value]:
    function = _declare_function(statement, binding)
    result = context.get_function(function, function.sig)(builder, values)
    return [builder.extract_value(result, index) for index in range(len(statement.outputs))]


@functools.cache
def _declare_function(statement: Statement, binding: str) -> Any:
    """Declare a linked function that executes the statement and returns its outputs, all of one type, as a tuple."""
    name = f"{binding}_{hashlib.sha256(repr(statement).encode()).hexdigest()[:12]}"
    outputs = statement.outputs
    return_type = types.UniTuple(outputs[0].numba_type, len(outputs)) if outputs else types.void
    signature = return_type(*(register.numba_type for register in statement.parameters))
    if binding == "lto":
        return cuda.declare_device(name, signature, link=cuda.CUSource(_make_c_source(name, statement), f"{name}.cu"))
    source = cuda.PTXSource(_make_ptx_source(name, statement).encode(), f"{name}.ptx")
    return cuda.declare_device(name, signature, link=source, abi="c")


def _make_c_source(name: str, statement: Statement) -> str:
    parameters = [f"{statement.outputs[0].c_type if statement.outputs else 'void'}* out"]
    parameters += [f"{register.c_type} in{index}" for index, register in enumerate(statement.parameters)]
    copies = "".join(
        f"out[{output_index}] = in{index};"
        for index, output_index in enumerate(statement.tied_outputs, len(statement.inputs))
    )
    outputs = [
        f'"{"+" if index in statement.tied_outputs else "="}{register.constraint}"(out[{index}])'
        for index, register in enumerate(statement.outputs)
    ]
    inputs = [f'"{register.constraint}"(in{index})' for index, register in enumerate(statement.inputs)]
    assembly = f'asm volatile("{statement.text}" : {", ".join(outputs)} : {", ".join(inputs)} : "memory");'
    return f'extern "C" __device__ int {name}({", ".join(parameters)}) {{ {copies} {assembly} return 0; }}'


def _make_ptx_source(name: str, statement: Statement) -> str:
    output_count = len(statement.outputs)
    registers = statement.outputs + statement.inputs
    parameter_registers = [*range(output_count, len(registers)), *statement.tied_outputs]
    body = [f".reg .{register.ptx_type} r{index};" for index, register in enumerate(registers)]
    parameters = []
    for index, register in enumerate(statement.parameters):
        parameters.append(f".param .b{register.numba_type.bitwidth} in{index}")
        body.append(f"ld.param.{register.ptx_type} r{parameter_registers[index]}, [in{index}];")
    body.append(re.sub(r"%(\d+)", r"r\1", statement.text))
    for index, register in enumerate(statement.outputs):
        body.append(f"st.param.{register.ptx_type} [out+{4 * index}], r{index};")
    result = f".param .align 4 .b8 out[{4 * output_count}]" if output_count else ".param .b64 out"
    header = [".version 7.0", ".target sm_75", ".address_size 64"]
    return "\n".join(
        [*header, f".visible .func ({result}) {name}({', '.join(parameters)})", "{", *body, "ret;", "}", ""]
    )
