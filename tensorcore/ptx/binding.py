"""Turns the text of one PTX instruction into a function that `@cuda.jit` code can call.

    @instruction("mbarrier.init.shared::cta.b64 [$barrier], $count;")
    def mbarrier_init(barrier: B32, count: B32) -> None: ...

Each annotation gives the register class of its operand, and `$result` is the returned value.
"""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, cast, get_args

from llvmlite import ir
from numba.cuda import types
from numba.cuda.extending import intrinsic

from tensorcore.jit.numba_compat import Signature, TargetContext, TypedIntrinsic, TypingContext, TypingError
from tensorcore.ptx import validation
from tensorcore.ptx.lowering import Argument, emit_instruction
from tensorcore.ptx.operands import PREDICATE, Operand, Register

Binding = Literal["inline", "lto", "ptx"]
Function = TypeVar("Function", bound=Callable[..., Any])
Op = Callable[..., Any]  # an instruction or a device function, as a factory returns it


class InstructionSpec(NamedTuple):
    """What `instruction` read from its arguments, for code that emits the instruction without a Numba call."""

    text: str
    operands: dict[str, Operand]
    result: Register | None
    pure: bool


def instruction(text: str, *, pure: bool = False, binding: Binding = "inline") -> Callable[[Function], Function]:
    """Bind `text` to the decorated signature. A `pure` instruction may be moved, merged or dropped.

    `binding="inline"` emits inline PTX. The other two go through `cuda.declare_device`: `"lto"` links a C wrapper
    that link-time optimization inlines, and `"ptx"` links a PTX function that stays a call.
    """
    validation.check_choice("instruction", "binding", binding, get_args(Binding))

    def bind_stub(stub: Function) -> Function:
        name = stub.__name__
        stub_signature = inspect.signature(stub)
        operands = {
            parameter.name: _get_operand(name, parameter.name, parameter.annotation)
            for parameter in stub_signature.parameters.values()
        }
        result = None
        if stub_signature.return_annotation is not None:
            result = _get_operand(name, "result", stub_signature.return_annotation).register
        if unknown_names := set(re.findall(r"\$(\w+)", text)) - {*operands, *(["result"] if result else [])}:
            raise ValueError(f"ptx.instruction: the signature of {name} has no operand for ${min(unknown_names)}")

        def type_call(context: TypingContext, *argument_types: types.Type) -> TypedIntrinsic:
            parameter_types = [
                _get_parameter_type(name, operand_name, operand, argument_type)
                for (operand_name, operand), argument_type in zip(operands.items(), argument_types, strict=True)
            ]
            return_type = types.boolean if result == PREDICATE else result.numba_type if result else types.void
            return return_type(*parameter_types), lower_call

        def lower_call(
            context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
        ) -> ir.Value:
            arguments = list(map(Argument, operands, operands.values(), signature.args, values))
            for operand_name, operand, array_type, value in arguments:
                if operand.count:
                    size = context.make_array(array_type)(context, builder, value).nitems
                    validation.check_register_array(builder, name, operand_name, operand, array_type, size)
            return emit_instruction(context, builder, text, arguments, result, pure, binding)

        context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        vars(type_call)["__signature__"] = inspect.Signature([context, *stub_signature.parameters.values()])
        vars(type_call)["spec"] = InstructionSpec(text=text, operands=operands, result=result, pure=pure)
        type_call.__name__ = name
        type_call.__doc__ = stub.__doc__ and _append_mnemonic(stub.__doc__, text)
        return cast(Function, intrinsic(type_call))

    return bind_stub


def _append_mnemonic(docstring: str, text: str) -> str:
    mnemonic = re.sub(r"<\w+>", "<N>", re.split(r"[\s;]", text.strip())[0])
    return f"{inspect.cleandoc(docstring)}\n\nPTX: `{mnemonic}`"


def _get_operand(instruction_name: str, name: str, annotation: object) -> Operand:
    if not isinstance(operand := getattr(annotation, "__metadata__", [None])[-1], Operand):
        raise TypeError(
            f"ptx.instruction: `{name}` of {instruction_name} needs an annotation such as ptx.B32 or "
            "Annotated[Any, ptx.reads(4)], or None if there is no result"
        )
    return operand


def _get_parameter_type(instruction_name: str, name: str, operand: Operand, argument_type: types.Type) -> types.Type:
    """Return the type to which Numba must convert an argument, or raise `TypingError`."""
    subject = f"operand `{name}` of {instruction_name}"
    if operand.count:
        if not isinstance(argument_type, types.Array) or argument_type.layout != "C":
            raise TypingError(f"{subject} must be a contiguous array of registers, not {argument_type}")
        return argument_type
    if isinstance(argument_type, types.Array):
        if operand.ptx_type == "tensormap":
            raise TypingError(
                f"{subject} must be a tensor map, not {argument_type}: pass tc.TensorMap(array, box) to tc.launch"
            )
        raise TypingError(
            f"{subject} must be a scalar, not {argument_type}: for its address, use ptx.address or ptx.shared_address"
        )
    if isinstance(argument_type, types.BaseTuple):
        return types.UniTuple(operand.register.numba_type, len(argument_type))
    return types.boolean if operand.register == PREDICATE else operand.register.numba_type
