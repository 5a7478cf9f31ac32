"""Makes traced functions, and the methods, attributes and operators of records, callable from kernels."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.cuda import models, types
from numba.cuda.core import imputils
from numba.cuda.extending import lower_builtin, lower_getattr_generic, register_model, typeof_impl
from numba.cuda.typing import templates

from tensorcore.jit.numba_compat import ArgumentTypes, Signature, TargetContext, TypingContext, TypingError
from tensorcore.ptx.tracing.records import RecordType, get_type, pack, unpack
from tensorcore.ptx.tracing.values import Trace, get_trace, use_trace

type Function = Callable[..., Any]

_ARITHMETIC_OPERATORS = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
)
_REFLECTED_COMPARISONS = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


@dataclass(eq=False)
class TracedFunction:
    """A function that kernels call. Other traced functions call it as plain Python."""

    name: str  # All that a kernel's source key needs, since that key covers the files that define traced functions.

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            get_trace()
        except LookupError:
            raise TypeError(f"{self.name} can be called only inside a @cuda.jit kernel") from None
        return vars(self)["__wrapped__"](*arguments, **keywords)


def traced(function: Function) -> Function:
    """Make `function` callable from a kernel. It receives constants as Python objects, and numbers as `Value`s."""
    return functools.update_wrapper(TracedFunction(function.__name__), function)


def find_argument_field(name: str) -> Any:
    """Return the constant field `name` of the first record among the calling function's arguments, or None."""
    pending = list(get_trace().caller_types)
    for numba_type in pending:
        if isinstance(numba_type, RecordType):
            if name in numba_type.constants:
                return numba_type.constants[name]
            pending += numba_type.members.values()
        elif isinstance(numba_type, types.BaseTuple):
            pending += numba_type
    return None


def _invoke(function: Function, arguments: list[Any], keyword_names: tuple[str, ...]) -> Any:
    """The last of `arguments` are passed by keyword."""
    positional = arguments[: len(arguments) - len(keyword_names)]
    keywords = dict(zip(keyword_names, arguments[len(positional) :], strict=True))
    try:
        inspect.signature(function).bind(*positional, **keywords)
    except TypeError as error:
        raise TypingError(f"{function.__name__}: {error}") from None
    return function(*positional, **keywords)


def _type_call(
    context: TypingContext, function: Function, argument_types: Sequence[types.Type], names: tuple[str, ...] = ()
) -> types.Type:
    caller_types = tuple(context.callstack[0].args) if context.callstack else ()
    return _get_result_type(context, function, tuple(argument_types), names, caller_types)


@functools.lru_cache(maxsize=4096)
def _get_result_type(
    context: TypingContext,
    function: Function,
    argument_types: ArgumentTypes,
    keyword_names: tuple[str, ...],
    caller_types: ArgumentTypes,
) -> types.Type:
    with use_trace(Trace(typing_context=context, caller_types=caller_types)):
        return get_type(_invoke(function, [unpack(item, None) for item in argument_types], keyword_names))


def _make_trace(context: TargetContext, builder: ir.IRBuilder, location: Any = None) -> Trace:
    return Trace(
        typing_context=context.typing_context,
        caller_types=tuple(context.fndesc.argtypes),
        context=context,
        builder=builder,
        location=f"{location.filename}:{location.line}" if location else "",
    )


def _make_lowering(function: Function, keyword_names: tuple[str, ...] = ()) -> Function:
    def lower_call(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value], loc: Any = None
    ) -> ir.Value:
        with use_trace(_make_trace(context, builder, loc)):
            return pack(_invoke(function, list(map(unpack, signature.args, values)), keyword_names))

    return lower_call


@functools.cache
def _register_lowering(function: Function, keyword_names: tuple[str, ...]) -> Function:
    """Return the key under which Numba finds the lowering of a call with these keywords."""
    lower_call = _make_lowering(function, keyword_names)
    lower_builtin(lower_call, types.VarArg(types.Any))(lower_call)
    return lower_call


class _FunctionType(types.Callable):
    """A traced function, or a method that is bound to a record of type `receiver`."""

    def __init__(self, function: Function, receiver: RecordType | None = None) -> None:
        self.function = function
        self.receiver = receiver
        super().__init__(f"{receiver}.{function.__name__}" if receiver else function.__name__)

    @property
    def key(self) -> object:
        return self.function, self.receiver

    def get_call_type(self, context: TypingContext, args: ArgumentTypes, kws: dict[str, types.Type]) -> Signature:
        names = tuple(dict(kws))
        argument_types = (*args, *dict(kws).values())
        result_type = _type_call(
            context, self.function, [self.receiver] * bool(self.receiver) + [*argument_types], names
        )
        parameters = [f"_{index}" for index in range(len(args))] + list(names)
        python_signature = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in parameters]
        )
        return _CallSignature(result_type, argument_types, self.receiver, python_signature, names)

    def get_call_signatures(self) -> tuple[list[Signature], bool]:
        return [], True

    def get_impl_key(self, signature: "_CallSignature") -> Function:
        return _register_lowering(self.function, signature.keyword_names)


class _CallSignature(Signature):
    """Carries the names of a call's keywords from typing to lowering."""

    def __init__(
        self,
        return_type: types.Type,
        args: ArgumentTypes,
        recvr: types.Type | None,
        pysig: inspect.Signature | None = None,
        keyword_names: tuple[str, ...] = (),
    ) -> None:
        super().__init__(return_type, args, recvr, pysig)
        self.keyword_names = keyword_names

    def as_function(self) -> "_CallSignature":
        args = (self.recvr, *self.args) if self.recvr else self.args
        return _CallSignature(self.return_type, args, None, keyword_names=self.keyword_names)


@register_model(_FunctionType)
def _get_function_model(manager: Any, function_type: _FunctionType) -> object:
    receiver = function_type.receiver
    return manager.lookup(receiver) if receiver else models.OpaqueModel(manager, function_type)


typeof_impl.register(TracedFunction)(lambda function, context: _FunctionType(function.__wrapped__))


@imputils.lower_constant(_FunctionType)
def _lower_function(context: TargetContext, builder: ir.IRBuilder, numba_type: types.Type, value: object) -> ir.Value:
    return context.get_dummy_value()


@functools.cache
def _make_getter(name: str) -> Function:
    return lambda record: getattr(record, name)


@templates.infer_getattr
class _RecordAttributes(templates.AttributeTemplate):
    key = RecordType

    def generic_resolve(self, record_type: RecordType, name: str) -> types.Type | None:
        if name not in record_type.record_class.EXPORTS:
            return None
        if inspect.isfunction(method := getattr(record_type.record_class, name, None)):
            return _FunctionType(method, record_type)
        return _type_call(self.context, _make_getter(name), [record_type])


@lower_getattr_generic(RecordType)
def _lower_attribute(
    context: TargetContext, builder: ir.IRBuilder, record_type: RecordType, value: ir.Value, name: str
) -> ir.Value:
    if inspect.isfunction(getattr(record_type.record_class, name, None)):
        return value
    with use_trace(_make_trace(context, builder)):
        return pack(getattr(unpack(record_type, value), name))


@lower_builtin("iternext", RecordType)
@imputils.iternext_impl(imputils.RefType.UNTRACKED)
def _lower_next_item(
    context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value], result: Any
) -> None:
    with use_trace(_make_trace(context, builder)):
        is_valid, item = unpack(signature.args[0], values[0]).advance()
        result.set_valid(is_valid.llvm_value)
        result.yield_(pack(item))


class _FailedSignature(Signature):
    """Raises when it is used. An error from a template would be listed among all overloads, without the line."""

    def __init__(self, error: TypingError, args: ArgumentTypes) -> None:
        super().__init__(types.none, args, None)
        self.error = error

    @property
    def return_type(self) -> types.Type:
        raise self.error


def _register_operator(function: Function, method: str, reflected_method: str = "") -> None:
    """Make the operator `function` call a method of its first operand, or the reflected one of its second."""

    def apply_operator(*operands: Any) -> Any:
        if isinstance(get_type(operands[0]), RecordType):
            return getattr(operands[0], method)(*operands[1:])
        return getattr(operands[1], reflected_method)(operands[0])

    def has_method(numba_type: types.Type, name: str) -> bool:
        return isinstance(numba_type, RecordType) and inspect.isfunction(getattr(numba_type.record_class, name, None))

    @templates.infer_global(function)
    class OperatorTemplate(templates.AbstractTemplate):
        prefer_literal = True

        def generic(self, args: ArgumentTypes, kws: dict[str, types.Type]) -> Signature | None:
            is_reflected = not isinstance(args[0], RecordType)
            if not (has_method(args[-1], reflected_method) if is_reflected else has_method(args[0], method)):
                return None
            try:
                return _type_call(self.context, apply_operator, args)(*args)
            except TypingError as error:
                return _FailedSignature(error, args)

    patterns = [(RecordType,), (RecordType, types.Any), (types.Any, RecordType), (RecordType, RecordType)]
    for pattern in patterns if reflected_method else patterns[:2]:
        lower_builtin(function, *pattern)(_make_lowering(apply_operator))


for _name in _ARITHMETIC_OPERATORS:
    _register_operator(getattr(operator, f"__{_name}__"), f"__{_name}__", f"__r{_name}__")
    _register_operator(getattr(operator, f"__i{_name}__"), f"__{_name}__", f"__r{_name}__")
for _name, _reflected_name in _REFLECTED_COMPARISONS.items():
    _register_operator(getattr(operator, _name), f"__{_name}__", f"__{_reflected_name}__")
for _name in "neg", "invert", "getitem":
    _register_operator(getattr(operator, _name), f"__{_name}__")
_register_operator(abs, "__abs__")
