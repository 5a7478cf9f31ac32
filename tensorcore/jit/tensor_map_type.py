"""The Numba type of a TMA tensor map, which a kernel takes by value."""

from llvmlite import ir
from numba.cuda import models, types
from numba.cuda.extending import lower_cast, register_model
from numba.cuda.typeconv import Conversion

from tensorcore.jit.numba_compat import TargetContext, TypingContext

_POINTER_TYPE = ir.ArrayType(ir.IntType(8), 128).as_pointer()


class TensorMapType(types.Type):
    """A tensor map among a kernel's parameters. An instruction that takes it as a 64-bit operand gets its address."""

    def can_convert_to(self, context: TypingContext, other: types.Type) -> Conversion | None:
        return Conversion.safe if other == types.int64 else None


tensor_map_type = TensorMapType("tensor_map")


@register_model(TensorMapType)
class _TensorMapModel(models.PrimitiveModel):
    def __init__(self, manager: object, numba_type: TensorMapType) -> None:
        super().__init__(manager, numba_type, _POINTER_TYPE)


@lower_cast(TensorMapType, types.Integer)
def _cast_to_address(
    context: TargetContext, builder: ir.IRBuilder, from_type: types.Type, to_type: types.Type, value: ir.Value
) -> ir.Value:
    return builder.ptrtoint(value, ir.IntType(64))


def pass_tensor_maps_by_value(entry: ir.Function) -> None:
    """Mark the tensor maps among a kernel's parameters as CUDA C++ marks `const __grid_constant__` parameters."""
    positions = []
    for position, argument in enumerate(entry.args, start=1):
        if argument.type == _POINTER_TYPE:
            argument.attributes._to_list = lambda argument_type: ["byval", "align 64"]
            positions.append(ir.IntType(32)(position))
    if positions:
        entry.module.add_named_metadata(
            "nvvm.annotations", [entry, "grid_constant", entry.module.add_metadata(positions)]
        )
