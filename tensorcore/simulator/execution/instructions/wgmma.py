"""`wgmma`. The four warps of a warpgroup synchronize, and the first computes the result for all."""

from __future__ import annotations

from tensorcore.simulator.execution import races, state, wgmma_fences
from tensorcore.simulator.execution.addresses import CTA_SHARED, make_generic_address, translate_checked
from tensorcore.simulator.execution.assembler import Assembler, Instruction, register_decoder
from tensorcore.simulator.execution.instructions import matrix
from tensorcore.simulator.execution.instructions.barriers import emit_warpgroup_barrier
from tensorcore.simulator.execution.instructions.tma import CHUNK_BYTES, apply_swizzle
from tensorcore.simulator.execution.instructions.warps import converge_warp
from tensorcore.simulator.execution.intrinsics import as_uint32_pointer, fill_bytes, find_first_set, load_unsigned
from tensorcore.simulator.execution.native import Handler, Register
from tensorcore.simulator.execution.state import Warp, record_fault
from tensorcore.simulator.layouts import layout

K_BYTES = 32  # of every wgmma
GROUP_TAG_SHIFT = 56
GROUP_TAG = 0x5A << GROUP_TAG_SHIFT  # in an accumulator register, above the value and the commit group


@Handler
def load_shared_tile(
    warp: Warp,
    mask: int,
    tile: int,
    descriptors: Register,
    extent: int,
    element_bytes: int,
    is_transposed: int,
    xor_mask: int,
) -> int:
    """Load the tile that a descriptor addresses: `extent` rows of A or columns of B."""
    descriptor = descriptors[0]
    items = as_uint32_pointer(warp.cluster.tiles[tile])
    start = (descriptor << 4) & 0x3FFF0
    leading_bytes = (descriptor >> 12) & 0x3FFF0
    stride_bytes = (descriptor >> 28) & 0x3FFF0
    swizzle_bytes = (256 >> ((descriptor >> 62) & 3)) & 0xFF
    if (descriptor >> 49) & 7:
        return record_fault(warp, mask, state.NONZERO_BASE_OFFSET, (descriptor >> 49) & 7, 0, 0)
    row_bytes = max(swizzle_bytes, CHUNK_BYTES)
    elements_per_chunk = CHUNK_BYTES // element_bytes
    mn_stride, k_stride = (K_BYTES // element_bytes, 1) if tile == matrix.TILE_A else (1, extent)
    stamp = races.make_current_stamp(warp, state.WGMMA_AGENT)
    for chunk in range(2 * extent):
        if is_transposed:  # chunks run along M or N, and rows along K
            mn_index = (chunk >> 4) * 8
            k = chunk & 15
            element_stride = mn_stride
            mn_offset_bytes, k_offset_bytes = (
                (leading_bytes, stride_bytes) if swizzle_bytes else (stride_bytes, leading_bytes)
            )
            offset = (
                2 * mn_index // row_bytes * mn_offset_bytes
                + 2 * mn_index % row_bytes
                + (k >> 3) * k_offset_bytes
                + (k & 7) * row_bytes
            )
        else:
            mn_index = chunk >> 1
            k = (chunk & 1) * elements_per_chunk
            element_stride = k_stride
            offset = (
                (mn_index >> 3) * stride_bytes
                + (mn_index & 7) * row_bytes
                + (chunk & 1) * (CHUNK_BYTES if swizzle_bytes else leading_bytes)
            )
        address = make_generic_address(warp, apply_swizzle(start + offset, swizzle_bytes), CTA_SHARED)
        pointer = translate_checked(warp, 0, address, CHUNK_BYTES, CHUNK_BYTES, state.READ)
        if pointer == state.FAULT or (
            warp.cluster.clock_length and races.record_async_proxy_access(warp, pointer, CHUNK_BYTES, stamp, state.READ)
        ):
            return state.FAULT
        first_index = mn_index * mn_stride + k * k_stride
        for item in range(elements_per_chunk):
            items[first_index + item * element_stride] = (
                load_unsigned(pointer + item * element_bytes, element_bytes) ^ xor_mask
            )
    return 0


@Handler
def scale_accumulator(warp: Warp, mask: int, predicates: Register, element_count: int) -> int:
    """Apply scale-d: clear tile C if the predicate is false."""
    if not predicates[0] & 1:
        fill_bytes(warp.cluster.tiles[matrix.TILE_C], 0, 4 * element_count)
    return 0


@Handler
def check_accumulator_ready(warp: Warp, mask: int, accumulators: Register) -> int:
    """Record a fault if the register is tagged with a commit group that is still pending. `mov` copies the tag.

    The tag of a completed group is cleared, because an integer addition could carry into it.
    """
    group = (accumulators[find_first_set(mask)] ^ GROUP_TAG) >> 32
    if warp.completed_wgmma_group < group <= warp.times[state.WGMMA_AGENT]:
        return record_fault(warp, mask, state.PENDING_ACCUMULATOR, group == warp.times[state.WGMMA_AGENT], 0, 0)
    if 0 <= group <= warp.completed_wgmma_group:
        for lane in range(32):
            accumulators[lane] &= 0xFFFFFFFF
    return 0


@register_decoder("wgmma.fence", min_sm=90)
def _decode_fence(asm: Assembler, instruction: Instruction) -> None:
    instruction.ignore("sync", "aligned")
    asm.emit(wgmma_fences.count_fence, instrumentation="races")


@register_decoder("wgmma.mma_async", min_sm=90)
def _decode_wgmma(asm: Assembler, instruction: Instruction) -> None:
    shape = matrix.take_shape(instruction)
    m, n, _ = shape
    c_type = instruction.require(matrix.ACCUMULATOR_BITS)
    a_type = instruction.require(matrix.OPERAND_BITS)
    b_type = instruction.require(matrix.OPERAND_BITS)
    bits = matrix.OPERAND_BITS[a_type]
    d, a, b, scale_d, *immediates = instruction.operands
    a_layout = layout("wgmma", shape, "a", a_type)
    c_layout = layout("wgmma", shape, "c", c_type)
    is_a_in_registers = isinstance(a, list)
    immediate_count = 0 if c_type == "s32" else 2 if bits != 16 else 4 - is_a_in_registers
    if len(immediates) != immediate_count or not all(isinstance(immediate, int) for immediate in immediates):
        raise ValueError(f"expected {immediate_count} constants after the predicate")
    a_xor_mask, b_xor_mask = ((scale < 0) << (bits - 1) for scale in immediates[:2] or (1, 1))
    a_transposed, b_transposed = [0, 0, *immediates[2:]][-2:]
    element_bytes = 4 if bits == 1 else bits // 8

    asm.emit(converge_warp)
    a_keys = asm.dataflow.list_keys(a) if is_a_in_registers else []
    wgmma_fences.emit_register_check(asm, asm.dataflow.list_keys([d]), a_keys, shape)
    emit_warpgroup_barrier(asm)
    with asm.guard_with(asm.get_special_register("is first warp")):
        if is_a_in_registers:
            matrix.emit_gather(asm, a_layout, a, a_xor_mask)
        else:
            asm.emit(load_shared_tile, matrix.TILE_A, asm.get_source(a), m, element_bytes, a_transposed, a_xor_mask)
        asm.emit(load_shared_tile, matrix.TILE_B, asm.get_source(b), n, element_bytes, b_transposed, b_xor_mask)
        matrix.emit_gather(asm, c_layout, d)
        asm.emit(scale_accumulator, asm.get_source(scale_d), m * n)
        matrix.emit_multiply(asm, instruction, shape, (a_type, b_type, c_type))
        matrix.emit_scatter(asm, c_layout, d, GROUP_TAG)
    emit_warpgroup_barrier(asm)
