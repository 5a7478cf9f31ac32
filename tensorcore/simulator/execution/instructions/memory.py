"""Loads, stores, address conversions and fences."""

from __future__ import annotations

from functools import cache

from tensorcore.simulator.execution import addresses, lanewise, races, state
from tensorcore.simulator.execution.addresses import emit_translation, resolve_address, take_space
from tensorcore.simulator.execution.assembler import Assembler, Instruction, RegisterSlot, register_decoder
from tensorcore.simulator.execution.global_order import acquire_accesses, release_accesses
from tensorcore.simulator.execution.instructions.integer import EQUAL, compare_integers
from tensorcore.simulator.execution.instrumentation import emit_instrumentation
from tensorcore.simulator.execution.intrinsics import bit_length, load_unsigned, store_unsigned
from tensorcore.simulator.execution.native import Handler, Register
from tensorcore.simulator.execution.state import Warp
from tensorcore.simulator.execution.syntax import TYPE_BITS, Address, Name, Operand, Variable

SCOPES = ("cta", "cluster", "gpu", "sys")
ORDERS = ("volatile", "relaxed", "acquire", "release", "acq_rel", "sc")
_EVICTIONS = ("evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate")
CACHE_HINTS = ["ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "L2::64B", "L2::128B", "L2::256B"]
CACHE_HINTS += [f"{level}::{policy}" for level in ("L1", "L2") for policy in _EVICTIONS]
POLLING_COST = 128  # deducted from the time slice, so that a polling warp yields early


@cache
def make_load_handler(element_bytes: int) -> Handler:
    def load(warp: Warp, mask: int, out: Register, pointers: Register, offset: int, sign: int) -> int:
        for lane in range(bit_length(mask)):
            if (mask >> lane) & 1:
                out[lane] = (load_unsigned(pointers[lane] + offset, element_bytes) ^ sign) - sign
        return 0

    return Handler(load, element_bytes)


@cache
def make_store_handler(element_bytes: int) -> Handler:
    def store(warp: Warp, mask: int, values: Register, pointers: Register, offset: int) -> int:
        for lane in range(bit_length(mask)):
            if (mask >> lane) & 1:
                store_unsigned(pointers[lane] + offset, element_bytes, values[lane])
        warp.cluster.write_count += 1
        return 0

    return Handler(store, element_bytes)


@Handler
def charge_polling(warp: Warp, mask: int) -> int:
    warp.time_slice -= POLLING_COST
    return 0


@Handler
def apply_proxy_fence(warp: Warp, mask: int) -> int:
    """Make the generic accesses that happen before the fence, and the warp's own, visible to the async proxy."""
    for agent in range(state.GENERIC_AGENT_TYPE_COUNT * warp.cluster.warp_count):
        index = races.get_proxy_index(warp, agent)
        warp.clock[index] = max(warp.clock[index], warp.clock[agent])
    warp.clock[races.get_proxy_index(warp, warp.index)] = warp.times[state.THREAD_AGENT]
    warp.times[state.THREAD_AGENT] += 1
    return 0


def emit_release(asm: Assembler) -> None:
    """Emit the race check's part of a fence, or of a releasing access, with the current statement's scope."""
    asm.features.add("fences")
    is_gpu_scope = {"cta", "cluster"}.isdisjoint(asm.statement.opcode.split("."))
    asm.emit(release_accesses, int(is_gpu_scope), instrumentation="races")


def emit_acquire(asm: Assembler) -> None:
    asm.emit(acquire_accesses, instrumentation="races")


def strip_cache_hints(instruction: Instruction) -> list[Operand]:
    instruction.ignore(*CACHE_HINTS)
    return instruction.operands[:-1] if instruction.take_flag("L2::cache_hint") else instruction.operands


def take_order(instruction: Instruction) -> str:
    instruction.ignore("weak", "mmio", *SCOPES)
    return instruction.take(ORDERS)


def take_vector(instruction: Instruction, operand: Operand) -> list[Operand]:
    """Consume `.v2`, `.v4` or `.v8`, and return the elements of `operand`, whose count must match."""
    elements = operand if isinstance(operand, list) else [operand]
    if len(elements) != int(instruction.take(("v2", "v4", "v8"), "v1")[1]):
        raise ValueError("the vector operand's length does not match the modifier")
    return elements


def get_parameter_slot(asm: Assembler, variable: Variable, offset: int) -> RegisterSlot:
    """Return the register at `offset` of a device function's parameter or result. Each register holds 8 bytes."""
    if not 0 <= offset < variable.size_bytes:
        raise ValueError(f"offset {offset} is outside {variable.name}")
    return asm.get_slot((variable, offset // 8, asm.frame))


def _find_call_parameter(asm: Assembler, address: Operand) -> Variable | None:
    variable = address.base.resolve() if isinstance(address, Address) and isinstance(address.base, Name) else None
    return variable if getattr(variable, "space", "") == "param" and variable not in asm.layout.offsets else None


@register_decoder("ld", "ldu", "st")
def _decode_load_or_store(asm: Assembler, instruction: Instruction) -> None:
    is_store = instruction.name == "st"
    operands = strip_cache_hints(instruction)
    address, data = operands if is_store else reversed(operands)
    ptx_type = instruction.require(TYPE_BITS)
    space = take_space(instruction)
    order = take_order(instruction)
    values = [
        asm.get_source(x, ptx_type) if is_store else asm.get_destination(x) for x in take_vector(instruction, data)
    ]
    element_bytes = max(TYPE_BITS[ptx_type] // 8, 1)
    mask, sign = lanewise.get_mask_and_sign(ptx_type)

    if parameter := _find_call_parameter(asm, address):
        for index, value in enumerate(values):
            offset = address.offset + index * element_bytes
            word = get_parameter_slot(asm, parameter, offset)
            shift = offset % 8 * 8
            if is_store:
                asm.compute(lanewise.insert_bits, word, value, shift, mask, out=word)
            else:
                asm.compute(lanewise.extract_bits, word, shift, mask, sign, out=value)
        return

    access = state.WRITE if is_store else state.READ
    total_bytes = element_bytes * len(values)
    if not is_store and ".shared" in asm.statement.opcode:
        # The compiler widens adjacent loads to a whole vector, which may extend past the end of the array.
        while len(values) > 1 and asm.dataflow.is_never_read(data[len(values) - 1]):
            values.pop()
    checked_bytes = element_bytes * len(values)
    pointers = emit_translation(asm, resolve_address(asm, address), space, checked_bytes, access, total_bytes)
    if order == "release":
        emit_release(asm)
    if "param" not in asm.statement.opcode and "const" not in asm.statement.opcode:
        is_strong = order or (not is_store and asm.dataflow.is_speculative_load(address))
        flags = races.STRONG if is_strong else 0
        emit_instrumentation(asm, pointers, space, total_bytes, access, flags=flags, values=values if is_store else ())
    for index, value in enumerate(values):
        if is_store:
            asm.emit(make_store_handler(element_bytes), value, pointers, index * element_bytes)
        else:
            asm.emit(
                make_load_handler(element_bytes),
                value,
                pointers,
                index * element_bytes,
                sign if element_bytes < 8 else 0,
            )
    if order and not is_store:
        emit_acquire(asm)
        asm.emit(charge_polling)


def _get_window(space: int) -> int:
    return {addresses.GLOBAL: 0, addresses.LOCAL: state.LOCAL_WINDOW}.get(space, state.SHARED_WINDOW)


@register_decoder("cvta")
def _decode_address_conversion(asm: Assembler, instruction: Instruction) -> None:
    window = _get_window(addresses.SPACES[instruction.require(addresses.SPACES)])
    instruction.require(("u32", "u64"))
    out, source = instruction.operands
    to_space = instruction.take_flag("to")
    if window:
        upper = 0 if to_space else window >> 32
        asm.compute(
            lanewise.insert_bits, asm.get_source(source), upper, 32, state.LOW_32_MASK, out=asm.get_destination(out)
        )
    else:
        asm.compute(lanewise.move, asm.get_source(source), out=asm.get_destination(out))


@register_decoder("isspacep")
def _decode_space_test(asm: Assembler, instruction: Instruction) -> None:
    window = _get_window(addresses.SPACES[instruction.require(addresses.SPACES)])
    out, source = instruction.operands
    asm.compute(
        compare_integers,
        asm.get_source(source),
        window,
        -1 << state.WINDOW_SHIFT,
        0,
        EQUAL,
        out=asm.get_destination(out),
    )


@register_decoder("mapa", "getctarank", min_sm=90)
def _decode_cluster_address(asm: Assembler, instruction: Instruction) -> None:
    instruction.ignore("shared::cluster", "u32", "u64")
    out, *sources = instruction.operands
    if instruction.name == "mapa":
        asm.compute(
            lanewise.insert_bits, *asm.get_sources(sources), state.RANK_SHIFT, 0xFF, out=asm.get_destination(out)
        )
    else:
        asm.compute(
            lanewise.extract_bits, *asm.get_sources(sources), state.RANK_SHIFT, 0xFF, 0, out=asm.get_destination(out)
        )


@register_decoder("membar", "fence")
def _decode_fence(asm: Assembler, instruction: Instruction) -> None:
    take_order(instruction)
    instruction.ignore("gl")
    emit_release(asm)


@register_decoder("fence.proxy", "membar.proxy")
def _decode_proxy_fence(asm: Assembler, instruction: Instruction) -> None:
    """The race check needs only the fences of the async proxy that cover shared memory."""
    if instruction.take(("async", "async::generic")) and not instruction.take_flag("global"):
        asm.emit(apply_proxy_fence, instrumentation="races")
    instruction.modifiers.clear()


@register_decoder("nanosleep")
def _decode_sleep(asm: Assembler, instruction: Instruction) -> None:
    instruction.ignore("u32")
    asm.emit(charge_polling)


@register_decoder("prefetch", "prefetchu", "createpolicy", "applypriority", "pmevent")
@register_decoder("fence.mbarrier_init", "cp.async.bulk.prefetch", "setmaxnreg", "griddepcontrol", min_sm=90)
def _decode_no_op(asm: Assembler, instruction: Instruction) -> None:
    """These instructions affect only timing and caches, which are not simulated."""
    instruction.modifiers.clear()
