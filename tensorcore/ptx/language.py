"""What CUDA C++ has and Numba lacks: forced unrolling, raw addresses, and reading bits as another type."""

from collections.abc import Sequence
from typing import Any, cast

from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils, models, types
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.extending import intrinsic, lower_builtin, register_model

from tensorcore.jit.numba_compat import Signature, TargetContext, TypedIntrinsic, TypingContext
from tensorcore.ptx.binding import Function, Op

# NVVM's address spaces.
_GENERIC_SPACE = 0
_GLOBAL_SPACE = 1
_SHARED_SPACE = 3


def device(function: Function) -> Function:
    """A device function that is always inlined, so that the arrays passed to it can stay in registers."""
    return cast(Function, cuda.jit(device=True, forceinline=True)(function))


class _LoopType(types.SimpleIteratorType):
    def __init__(self, pragma: str) -> None:
        self.pragma = pragma
        super().__init__(f"loop({pragma})", types.int32)


@register_model(_LoopType)
class _LoopModel(models.StructModel):
    def __init__(self, manager: object, loop_type: _LoopType) -> None:
        fields = [("index", types.EphemeralPointer(types.int32)), ("stop", types.int32), ("step", types.int32)]
        super().__init__(manager, loop_type, fields)


class _Pragma(ir.instructions.Comment):
    """A pragma belongs on the branches back to a loop's header, which do not exist yet when the header is lowered.

    So this comment in the entry block marks them when the IR is printed. It also adds the counter's increment to
    them, because LLVM folds an empty block away and can lose the pragma with it.
    """

    def __init__(self, header: ir.Block, pragma: str, counter: ir.Value, step: ir.Value) -> None:
        super().__init__(header, pragma)
        self.counter = counter
        self.step = step

    def descr(self, lines: list[str]) -> None:
        loop = make_loop_metadata(self.module, self.text)
        for block in find_latches(self.parent)[1]:
            block.terminator.set_metadata("llvm.loop", loop)
            builder = ir.IRBuilder(block)
            builder.position_before(block.terminator)
            builder.store(builder.add(builder.load(self.counter), self.step, flags=["nsw"]), self.counter)
        super().descr(lines)


def make_loop_metadata(module: ir.Module, pragma: str) -> ir.MDValue:
    loop = ir.MDValue(module, [module.add_metadata([pragma])], name=str(len(module.metadata)))
    loop.operands = (loop, *loop.operands)
    return loop


def _list_successors(terminator: ir.Instruction) -> list[ir.Block]:
    if isinstance(terminator, ir.SwitchInstr):
        return [terminator.default, *(block for _, block in terminator.cases)]
    return [operand for operand in terminator.operands if isinstance(operand, ir.Block)]


def find_latches(header: ir.Block) -> tuple[ir.Block, list[ir.Block]]:
    """Return the first block of a loop's header, and the blocks that branch to it and are reached only through it."""
    successors = {block: _list_successors(block.terminator) for block in header.function.blocks}
    while len(predecessors := [block for block in successors if header in successors[block]]) == 1:
        header = predecessors[0]  # before a long body, Python's EXTENDED_ARG gets a block of its own
    blocks_outside_loop = {header}
    pending = [header.function.entry_basic_block]
    while pending:
        if (block := pending.pop()) not in blocks_outside_loop:
            blocks_outside_loop.add(block)
            pending += successors[block]
    return header, [block for block in predecessors if block not in blocks_outside_loop]


def _lower_loop_start(
    context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
) -> ir.Value:
    state = context.make_helper(builder, signature.return_type)
    int32 = ir.IntType(32)
    start, state.stop, state.step = values if len(values) == 3 else (int32(0), values[0], int32(1))
    state.index = cgutils.alloca_once_value(builder, start)
    return state._getvalue()


@intrinsic
def unroll(context: TypingContext, stop: types.Type) -> TypedIntrinsic:
    """`range(stop)` for a constant `stop`, always unrolled: a local array indexed by it stays in registers."""
    return _LoopType("llvm.loop.unroll.full")(types.int32), _lower_loop_start


@intrinsic
def loop(context: TypingContext, start: types.Type, stop: types.Type, step: types.Type) -> TypedIntrinsic:
    """`range(start, stop, step)` for a positive step: 32 bits wide, never unrolled, and with no division."""
    return _LoopType("llvm.loop.unroll.disable")(types.int32, types.int32, types.int32), _lower_loop_start


@lower_builtin("iternext", _LoopType)
@iternext_impl(RefType.UNTRACKED)
def _lower_next_index(
    context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value], result: Any
) -> None:
    state = context.make_helper(builder, signature.args[0], values[0])
    index = builder.load(state.index)
    pragma = _Pragma(builder.block, signature.args[0].pragma, state.index, state.step)
    builder.function.entry_basic_block.instructions.insert(0, pragma)
    result.set_valid(builder.icmp_signed("<", index, state.stop))
    result.yield_(index)


def _make_address_intrinsic(space: int, address_type: types.Integer, doc: str) -> Op:
    def address(context: TypingContext, array: types.Type) -> TypedIntrinsic | None:
        def lower_call(
            context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
        ) -> ir.Value:
            data = context.make_array(array)(context, builder, values[0]).data
            pointer = builder.addrspacecast(data, data.type.pointee.as_pointer(space)) if space else data
            return builder.ptrtoint(pointer, context.get_value_type(address_type))

        return (address_type(array), lower_call) if isinstance(array, types.Array) else None

    address.__doc__ = doc
    return intrinsic(address)


def _make_pointer_intrinsic(space: int, doc: str) -> Op:
    def pointer(context: TypingContext, address: types.Type, dtype: types.NumberClass) -> TypedIntrinsic:
        def lower_call(
            context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
        ) -> ir.Value:
            element = context.get_data_type(dtype.instance_type)
            return builder.addrspacecast(builder.inttoptr(values[0], element.as_pointer(space)), element.as_pointer())

        return types.CPointer(dtype.instance_type)(types.int64, dtype), lower_call

    pointer.__doc__ = doc
    return intrinsic(pointer)


address = _make_address_intrinsic(
    _GENERIC_SPACE, types.int64, "The 64-bit generic address of an array. Slice it to reach another element."
)
shared_address = _make_address_intrinsic(
    _SHARED_SPACE, types.int32, "The 32-bit address that instructions on shared memory take."
)
global_pointer = _make_pointer_intrinsic(_GLOBAL_SPACE, "A pointer to index, from a global address.")
shared_pointer = _make_pointer_intrinsic(_SHARED_SPACE, "A pointer to index, from a shared address.")


@intrinsic
def is_shared(context: TypingContext, array: types.Array) -> TypedIntrinsic:
    """Whether an array is in shared memory. Where the compiler can tell, this costs nothing.

    PTX: `isspacep.shared`
    """

    def lower_call(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        pointer = builder.bitcast(context.make_array(array)(context, builder, values[0]).data, cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.IntType(1), [pointer.type])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, "llvm.nvvm.isspacep.shared"), [pointer]
        )

    return types.boolean(array), lower_call


@device
def dynamic_shared() -> int:
    """The shared address of the block's dynamic shared memory, aligned for every swizzle."""
    return shared_address(cuda.shared.array(0, types.uint8, alignment=1024))


@intrinsic
def bitcast(context: TypingContext, value: types.Type, dtype: types.NumberClass) -> TypedIntrinsic:
    """The bits of `value`, read as a `dtype` of the same width."""

    def lower_call(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.bitcast(values[0], context.get_value_type(signature.return_type))

    return dtype.instance_type(value, dtype), lower_call
