"""Converts between Numba's typed values and the Python objects that a traced function sees."""

import dataclasses
import functools
import hashlib
from typing import Any, ClassVar

import numpy as np
from llvmlite import ir
from numba.cuda import models, types
from numba.cuda.descriptor import cuda_target
from numba.cuda.extending import lower_cast, register_model
from numba.cuda.typeconv import Conversion

from tensorcore.jit.numba_compat import TargetContext, TypingContext, describe_type, get_numba_type, get_numpy_dtype
from tensorcore.ptx.tracing.values import Trace, Value, get_trace, use_trace
from tensorcore.runtime.parameters import ParameterBlock, TypedArgument


class Record:
    """The base of a dataclass that kernels hold in a variable.

    Its `Value`s, its other records and tuples of those exist at run time. Every other field is part of its type.
    Kernels can use its arithmetic operators and `[]`, and iterate over it if it has `advance() -> (is_valid, item)`.
    """

    #: The methods and attributes that kernels can use.
    EXPORTS: ClassVar[tuple[str, ...]] = ()
    #: A boolean field. A variable that is assigned records with both values has it set.
    JOINED_FLAG: ClassVar[str] = ""


class RecordType(types.IteratorType):
    """`members` has the Numba type of each run-time field, and `constants` the value of each other one."""

    def __init__(self, record_class: type[Record], constants: dict[str, Any], members: dict[str, types.Type]) -> None:
        self.record_class = record_class
        self.constants = constants
        self.members = members
        description = repr(
            (record_class, constants, [(name, describe_type(member)) for name, member in members.items()])
        )
        self.digest = hashlib.sha256(description.encode()).hexdigest()[:12]
        summary = record_class.__str__ is not object.__str__ and unpack(self, None)
        super().__init__(f"<{summary or record_class.__name__} #{self.digest}>")

    @property
    def mangling_args(self) -> object:
        return f"{self.record_class.__name__}_{self.digest}", ()

    @functools.cached_property
    def yield_type(self) -> types.Type:
        with use_trace(Trace(typing_context=cuda_target.typing_context, caller_types=(self,))):
            return get_type(unpack(self, None).advance()[1])

    def _set_flag(self) -> "RecordType":
        flag = self.record_class.JOINED_FLAG
        return RecordType(self.record_class, self.constants | {flag: True}, self.members) if flag else self

    def unify(self, context: TypingContext, other: types.Type) -> types.Type | None:
        return other if other == self._set_flag() else None

    def can_convert_to(self, context: TypingContext, other: types.Type) -> Conversion | None:
        return Conversion.safe if other == self._set_flag() else None


@register_model(RecordType)
class _RecordModel(models.StructModel):
    def __init__(self, manager: object, record_type: RecordType) -> None:
        super().__init__(manager, record_type, list(record_type.members.items()))


@lower_cast(RecordType, RecordType)
def _cast_record(
    context: TargetContext, builder: ir.IRBuilder, from_type: RecordType, to_type: RecordType, value: ir.Value
) -> ir.Value:
    return value


def _is_runtime(item: object) -> bool:
    return isinstance(item, Value | Record) or (isinstance(item, tuple) and any(map(_is_runtime, item)))


def _get_fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def get_type(item: Any) -> types.Type:
    """Return the Numba type of a value, a record, a tuple, a dtype, a constant or None."""
    if isinstance(item, Value):
        return item.numba_type
    if isinstance(item, Record):
        fields = _get_fields(item)
        members = {name: get_type(field) for name, field in fields.items() if _is_runtime(field)}
        return RecordType(type(item), {name: fields[name] for name in fields if name not in members}, members)
    if isinstance(item, tuple):
        return types.BaseTuple.from_types([get_type(element) for element in item], type(item))
    if isinstance(item, np.dtype):
        return types.NumberClass(get_numba_type(item))
    return types.none if item is None else types.literal(item)


def pack(item: Any) -> ir.Value:
    """Return the LLVM value of anything that `get_type` accepts."""
    trace = get_trace()
    if isinstance(item, Value):
        return item.llvm_value
    if isinstance(item, Record | tuple):
        elements = item if isinstance(item, tuple) else filter(_is_runtime, _get_fields(item).values())
        aggregate = ir.Constant(trace.context.get_value_type(get_type(item)), ir.Undefined)
        for index, element in enumerate(elements):
            aggregate = trace.builder.insert_value(aggregate, pack(element), index)
        return aggregate
    if isinstance(item, int):
        return trace.context.get_constant(get_type(item).literal_type, item)
    return trace.context.get_dummy_value()


def unpack(numba_type: types.Type, llvm_value: ir.Value) -> Any:
    """The inverse of `get_type` and `pack`. Without `llvm_value`, the result's values have only their types."""

    def unpack_member(member_type: types.Type, index: int) -> Any:
        return unpack(member_type, llvm_value and get_trace().builder.extract_value(llvm_value, index))

    if isinstance(numba_type, RecordType):
        members = {
            name: unpack_member(member, index) for index, (name, member) in enumerate(numba_type.members.items())
        }
        return numba_type.record_class(**numba_type.constants, **members)
    if isinstance(numba_type, types.BaseTuple):
        make_tuple = numba_type.instance_class._make if isinstance(numba_type, types.BaseNamedTuple) else tuple
        return make_tuple(unpack_member(member, index) for index, member in enumerate(numba_type))
    if isinstance(numba_type, types.SliceType):
        start, stop, step = (unpack_member(types.intp, index) for index in range(3))
        return slice(start, stop, step if numba_type.has_step else None)
    if isinstance(numba_type, types.Literal):
        return numba_type.literal_value
    if isinstance(numba_type, types.NumberClass | types.DType):
        return get_numpy_dtype(numba_type.dtype)
    if isinstance(numba_type, types.Omitted):
        return numba_type.value
    return None if numba_type == types.none else Value(numba_type, llvm_value)


def make_record_argument(record_class: type[Record], constants: dict[str, Any], **members: Any) -> TypedArgument:
    """Return a launch's argument that the kernel receives as a record. `members` are in the order of its fields."""
    values = tuple(members.values())
    member_types = dict(zip(members, ParameterBlock(values).signature, strict=True))
    field_names = [field.name for field in dataclasses.fields(record_class)]  # type: ignore[arg-type]
    assert list(members) == [name for name in field_names if name in members]
    ordered_constants = {name: constants[name] for name in field_names if name not in members}
    return TypedArgument(values, RecordType(record_class, ordered_constants, member_types))
