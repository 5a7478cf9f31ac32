"""Generates the kernel of a fused elementwise expression. A thread computes one vector of the innermost axis."""

import functools
from typing import NamedTuple

import numpy as np
from numba import cuda, float32, int32

from tensorcore import ptx
from tensorcore.jit.numba_compat import Kernel
from tensorcore.kernels.indexing import FastDivmod, fast_divmod
from tensorcore.kernels.scalar_functions import FUNCTIONS
from tensorcore.kernels.types import DeviceAddress, Int64, Registers
from tensorcore.kernels.vector_codec import make_vector_codec

THREAD_COUNT = 256


class Instruction(NamedTuple):
    """A function of `FUNCTIONS`. Its operands index the expression's inputs, followed by the earlier results."""

    function: str
    operands: tuple[int, ...]


#: The last instruction gives the result.
type Expression = tuple[Instruction, ...]


class InputSpec(NamedTuple):
    """An input with no `dtype` is a number. One that `is_uniform` has the same value throughout a vector."""

    dtype: np.dtype | None
    is_uniform: bool


class StridedOperand(NamedTuple):
    """The strides are in bytes, innermost first. The first is from one vector to the next."""

    address: DeviceAddress
    strides: tuple[Int64, ...]


class ElementwiseParams(NamedTuple):
    thread_count: int
    sizes: tuple[FastDivmod, ...]  # innermost first, the first in vectors
    out: StridedOperand
    tensors: tuple[StridedOperand, ...]
    scalars: tuple[float, ...]


@functools.cache
def make_elementwise_kernel(
    *,
    expression: Expression,
    inputs: tuple[InputSpec, ...],
    output_dtype: np.dtype,
    rank: int,
    vector_length: int,
    supports_packed_cvt: bool,
    use_pdl: bool,
) -> Kernel:
    """Sizes, strides and numbers are run-time arguments, so layers with the same expression share a kernel."""
    slot_count = len(inputs) + len(expression)
    store_vector = make_vector_codec(output_dtype, vector_length, supports_packed_cvt).store
    stages = [_make_input_stage(inputs, slot, rank, vector_length) for slot in range(len(inputs))]
    stages += [_make_instruction_stage(item, slot, vector_length) for slot, item in enumerate(expression, len(inputs))]
    evaluate = _chain_stages(stages)
    get_address = _make_address_function(rank)

    @cuda.jit(launch_bounds=THREAD_COUNT)
    def elementwise(params: ElementwiseParams) -> None:
        index = int32(cuda.blockIdx.x * THREAD_COUNT + cuda.threadIdx.x)
        is_valid = index < params.thread_count
        coord = cuda.local.array(rank, int32)
        for axis in ptx.unroll(rank - 1):
            index, coord[axis] = fast_divmod(index, params.sizes[axis])
        coord[rank - 1] = index
        if use_pdl:
            ptx.wait_for_previous_kernel()
            ptx.start_next_kernel()
        if is_valid:
            slots = cuda.local.array((slot_count, vector_length), float32)
            evaluate(slots, params, coord)
            store_vector(get_address(params.out, coord), slots[slot_count - 1])

    return elementwise


@functools.cache
def _make_address_function(rank: int) -> ptx.Op:
    @ptx.device
    def get_address(operand: StridedOperand, coord: Registers) -> int:
        address = operand.address
        for axis in ptx.unroll(rank):
            address += coord[axis] * operand.strides[axis]
        return address

    return get_address


def _chain_stages(stages: list[ptx.Op]) -> ptx.Op:
    if len(stages) == 1:
        return stages[0]
    run_first_half = _chain_stages(stages[: len(stages) // 2])
    run_second_half = _chain_stages(stages[len(stages) // 2 :])

    @ptx.device
    def run_stages(slots: Registers, params: ElementwiseParams, coord: Registers) -> None:
        run_first_half(slots, params, coord)
        run_second_half(slots, params, coord)

    return run_stages


def _make_input_stage(inputs: tuple[InputSpec, ...], slot: int, rank: int, vector_length: int) -> ptx.Op:
    dtype, is_uniform = inputs[slot]
    index = sum((earlier.dtype is None) == (dtype is None) for earlier in inputs[:slot])

    @ptx.device
    def load_scalar(slots: Registers, params: ElementwiseParams, coord: Registers) -> None:
        for i in ptx.unroll(vector_length):
            slots[slot, i] = params.scalars[index]

    if dtype is None:
        return load_scalar
    word_count, load_vector, decode, _ = make_vector_codec(dtype, 1 if is_uniform else vector_length)
    get_address = _make_address_function(rank)

    @ptx.device
    def load_tensor(slots: Registers, params: ElementwiseParams, coord: Registers) -> None:
        words = cuda.local.array(word_count, int32)
        load_vector(words, get_address(params.tensors[index], coord))
        for i in ptx.unroll(vector_length):
            slots[slot, i] = decode(words, int32(0) if is_uniform else i)

    return load_tensor


def _make_instruction_stage(instruction: Instruction, slot: int, vector_length: int) -> ptx.Op:
    arity, function = FUNCTIONS[instruction.function]
    first, second, third = [*instruction.operands, 0, 0][:3]
    is_unary = arity == 1
    is_binary = arity == 2

    @ptx.device
    def apply_function(slots: Registers, params: ElementwiseParams, coord: Registers) -> None:
        for i in ptx.unroll(vector_length):
            if is_unary:
                slots[slot, i] = function(slots[first, i])
            elif is_binary:
                slots[slot, i] = function(slots[first, i], slots[second, i])
            else:
                slots[slot, i] = function(slots[first, i], slots[second, i], slots[third, i])

    return apply_function
