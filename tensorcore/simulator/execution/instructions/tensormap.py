"""Tiled tensor maps that a kernel builds field by field, as Triton's `make_tensor_descriptor` does."""

from __future__ import annotations

from tensorcore.simulator.execution import addresses, state, tensor_maps
from tensorcore.simulator.execution.addresses import emit_translation, resolve_address, take_space
from tensorcore.simulator.execution.assembler import Assembler, Instruction, UnsupportedFormError, register_decoder
from tensorcore.simulator.execution.instructions.barriers import converge_at_barrier
from tensorcore.simulator.execution.instructions.memory import SCOPES
from tensorcore.simulator.execution.instrumentation import emit_instrumentation
from tensorcore.simulator.execution.intrinsics import as_int64_pointer, copy_bytes
from tensorcore.simulator.execution.lanewise import insert_bits
from tensorcore.simulator.execution.native import Handler, Register
from tensorcore.simulator.execution.state import Warp
from tensorcore.simulator.execution.tensor_maps import DIMENSIONS, MAP_BYTES

_MAX_RANK = 5
#: For each field: its word (for the first axis), its lowest bit, its mask, and what is added to the operand.
_FIELDS = {
    "global_address": (tensor_maps.ADDRESS, 0, -1, 0),
    "rank": (tensor_maps.RANK, 0, 7, 1),
    "box_dim": (DIMENSIONS, tensor_maps.BOX_EXTENT_SHIFT, 0xFFFF, 0),
    "element_stride": (DIMENSIONS, tensor_maps.ELEMENT_STRIDE_SHIFT, 15, 0),
    "global_dim": (DIMENSIONS + 1, 0, state.LOW_32_MASK, -1),
    "global_stride": (DIMENSIONS + 2, 0, tensor_maps.STRIDE_MASK, 0),
    "elemtype": (DIMENSIONS, 0, tensor_maps.STRIDE_MASK | tensor_maps.TF32_FLAG, 0),
    "swizzle_mode": (tensor_maps.SWIZZLE, 0, 255, 0),
    "interleave_layout": (tensor_maps.MODE, 0, 0, 0),
    "fill_mode": (tensor_maps.MODE, 0, 0, 0),
}
#: The stored value for each supported code of a field that takes a constant.
_CODES = {
    "elemtype": [1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2, 4 | tensor_maps.TF32_FLAG],
    "swizzle_mode": [0, 32, 64, 128],
    "interleave_layout": [0],
    "fill_mode": [0],
}


@Handler
def replace_field(
    warp: Warp, mask: int, pointers: Register, values: Register, word: int, shift: int, field_mask: int, addend: int
) -> int:
    for lane in range(32):
        if (mask >> lane) & 1:
            tensor_map = as_int64_pointer(pointers[lane])
            tensor_map[word] = insert_bits(tensor_map[word], values[lane] + addend, shift, field_mask)
            row_count = 1
            for axis in range(1, min(tensor_map[tensor_maps.RANK], _MAX_RANK)):
                step = max(tensor_maps.get_element_stride(tensor_map, axis), 1)
                row_count *= (tensor_maps.get_box_extent(tensor_map, axis) + step - 1) // step
            itemsize = tensor_maps.get_stride_bytes(tensor_map, 0)
            tensor_map[tensor_maps.MODE] = tensor_maps.TILED
            tensor_map[tensor_maps.ROW_COUNT] = row_count
            tensor_map[tensor_maps.ROW_BYTES] = tensor_maps.get_box_extent(tensor_map, 0) * itemsize
    return 0


@Handler
def copy_maps(warp: Warp, mask: int, destinations: Register, sources: Register) -> int:
    for lane in range(32):
        if (mask >> lane) & 1:
            copy_bytes(destinations[lane], sources[lane], MAP_BYTES)
    return 0


@register_decoder("tensormap.replace", min_sm=90)
def _decode_replacement(asm: Assembler, instruction: Instruction) -> None:
    instruction.ignore("tile", "b1024", "b32", "b64")
    field = instruction.require(_FIELDS)
    address, *axes, value = instruction.operands
    word, *bit_field = _FIELDS[field]
    word += 2 * sum(axes)
    if not 0 <= word < MAP_BYTES // 8:
        raise ValueError(f"a tensor map has no {field} {axes}")
    if field in _CODES:
        if value not in range(len(_CODES[field])):
            raise UnsupportedFormError(f"{field} {value} is not implemented")
        value = _CODES[field][value]
    space = take_space(instruction)
    pointers = emit_translation(asm, resolve_address(asm, address), space, MAP_BYTES, state.WRITE)
    emit_instrumentation(asm, pointers, space, MAP_BYTES, state.WRITE)
    asm.emit(replace_field, pointers, asm.get_source(value), word, *bit_field)


@register_decoder("tensormap.cp_fenceproxy", min_sm=90)
def _decode_copy(asm: Assembler, instruction: Instruction) -> None:
    """The whole warp synchronizes and copies one map. The race check does not record that write."""
    instruction.ignore("global", "shared::cta", "tensormap::generic", "release", "sync", "aligned", *SCOPES)
    destination, source = (resolve_address(asm, operand) for operand in instruction.operands[:2])
    asm.emit(converge_at_barrier, state.ALL_LANES)
    sources = emit_translation(asm, source, addresses.CTA_SHARED, MAP_BYTES, state.READ)
    emit_instrumentation(asm, sources, addresses.CTA_SHARED, MAP_BYTES, state.READ)
    asm.emit(copy_maps, emit_translation(asm, destination, addresses.GLOBAL, MAP_BYTES, state.WRITE), sources)
