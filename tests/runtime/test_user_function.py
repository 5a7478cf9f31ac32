"""An epilogue sees the current value of everything that it reads."""

import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numba import cuda
from numba.cuda.extending import register_jitable

import tensorcore as tc

ONES = np.ones((1, 1), np.float32)
SOURCE = """
inner = cuda.jit(device=True)(lambda: OFFSET + table[0])
def epilogue(value):
    return value * settings.scale + inner()
"""


def apply_epilogue(epilogue):
    return tc.matmul(ONES, ONES, algorithm="naive", epilogue=epilogue)[0, 0]


@settings(max_examples=4)
@given(st.lists(st.tuples(st.sampled_from(["global", "array", "module"]), st.integers(2, 3)), min_size=3, max_size=3))
def test_edits_between_calls_reach_the_kernel(default_device, edits):
    scope = {"cuda": cuda, "OFFSET": 1, "table": np.ones(2), "settings": types.ModuleType("settings")}
    scope["settings"].scale = 1
    exec(SOURCE, scope)
    for target, value in edits:
        if target == "global":
            scope["OFFSET"] = value
        elif target == "array":
            scope["table"][0] = 10 * value
        else:
            scope["settings"].scale = 100 * value
        assert apply_epilogue(scope["epilogue"]) == scope["settings"].scale + scope["OFFSET"] + scope["table"][0]


def test_a_rebound_closure_variable_reaches_the_kernel(default_device):
    @cuda.jit(device=True)
    def scale(value):
        return value * factor

    for factor in 2, 3, 2:
        assert apply_epilogue(scale) == factor


def test_generated_functions_of_one_name_are_distinct(default_device):
    assert [apply_epilogue(eval(f"lambda value: value + {offset}")) for offset in (10, 20)] == [11, 21]


def test_a_changed_array_that_numba_cannot_recompile_is_rejected(default_device):
    table = np.ones(1)
    look_up = register_jitable(lambda: table[0])

    def epilogue(value):
        return value + look_up()

    assert apply_epilogue(epilogue) == 2
    table[0] = 5
    with pytest.raises(ValueError, match="`table` changed"):
        apply_epilogue(epilogue)
