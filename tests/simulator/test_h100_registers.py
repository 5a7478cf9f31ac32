"""Layouts and arithmetic together, against registers that we recorded on an H100.

`h100_registers.npz` holds `<instruction>_<shape>_<a>_<b>_<accumulator>_{a,b,c,d}`: the uint32 registers before and
after one instruction, by [trial, lane, register]. wgmma's B is its shared memory, by [trial, n, word].
The four trials are ordinary values, tiny ones, mostly zeros, and some infinities.
"""

import re
from pathlib import Path

import numpy as np
import pytest

from tensorcore.dtypes import ELEMENT_TYPES
from tensorcore.simulator import layout
from tensorcore.simulator.rules import get_rule
from tensorcore.simulator.tiles import allocate_scratch, multiply_tile

RECORDINGS = dict(np.load(Path(__file__).with_name("h100_registers.npz")))


def unpack_elements(registers, name):
    bits = 32 if name == "b1" else ELEMENT_TYPES[name].bits
    return (registers[..., None] >> np.arange(0, 32, bits, dtype=np.uint32)) & np.uint32(2**bits - 1)


@pytest.mark.parametrize("key", [name.removesuffix("_d") for name in RECORDINGS if name.endswith("_d")])
def test_output_registers_match_the_h100_recording(key):
    instruction, shape, *types = key.split("_")
    m, n, k = shape = tuple(map(int, re.findall(r"\d+", shape)))
    rule = get_rule("h100", instruction, *types).encode()

    def gather_tile(registers, operand):
        name = types["abc".index(operand)]
        values = unpack_elements(registers, name)
        if (instruction, operand) == ("wgmma", "b"):
            return values.reshape(n, -1).T.ravel()
        matrix = np.empty(values.size, np.uint32)
        matrix[layout(instruction, shape, operand, name).tile_index] = values
        return matrix

    for a, b, c, d in zip(*(RECORDINGS[f"{key}_{operand}"] for operand in "abcd"), strict=True):
        result = gather_tile(c, "c")
        multiply_tile(
            rule,
            gather_tile(a, "a"),
            gather_tile(b, "b"),
            result,
            m,
            n,
            k // 32 if "b1" in types else k,
            allocate_scratch(),
        )
        np.testing.assert_array_equal(result, gather_tile(d, "c"))
