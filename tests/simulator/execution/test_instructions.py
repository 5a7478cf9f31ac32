"""Each instruction against the H100 recording, and against NumPy where it has an equivalent."""

import json

import numpy as np
import pytest

from tests.simulator.execution.record import RECORDINGS, assemble_cubin, compute_digest, make_all_cases, run_on_gpu
from tests.simulator.execution.scalar_cases import FLOATS, make_scalar_case

CASES = make_all_cases()


def list_mismatches(run):
    recorded = json.loads(RECORDINGS.read_text())["digests"]
    assert recorded.keys() == CASES.keys()
    return [name for name, case in CASES.items() if compute_digest(run(case).data) != recorded[name]]


def test_every_form_matches_the_h100_recording():
    assert list_mismatches(lambda case: case.simulate()) == []


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_recording_matches_this_gpu():
    if pytest.importorskip("cupy").cuda.LaunchContext().compute_capability != "90":
        pytest.skip("needs a Hopper GPU")
    assert list_mismatches(lambda case: run_on_gpu(case, assemble_cubin(case))) == []


def decode_values(words, ptx_type):
    """Decode the low bits of each 64-bit word as `ptx_type`."""
    return words.view(np.uint64).astype(f"u{np.dtype(FLOATS[ptx_type]).itemsize}").view(FLOATS[ptx_type])


@pytest.mark.parametrize("ptx_type", FLOATS)
@pytest.mark.parametrize(("opcode", "reference"), [("add.rn", np.add), ("mul.rn", np.multiply), ("min", np.fmin)])
def test_arithmetic_matches_numpy(opcode, reference, ptx_type):
    case = make_scalar_case(f"{opcode}.{ptx_type}", ptx_type, ptx_type, ptx_type)
    with np.errstate(all="ignore"):
        a, b = (decode_values(case.input[:, index], ptx_type).astype(float) for index in (0, 1))
        expected = reference(a + 0, b + 0).astype(FLOATS[ptx_type]).astype(float)
    np.testing.assert_array_equal(decode_values(case.simulate(), ptx_type).astype(float), expected)


@pytest.mark.parametrize(
    ("mode", "limit"), [("clamp", lambda count: min(count, 32)), ("wrap", lambda count: count % 32)]
)
def test_bit_masks_and_extensions_follow_the_ptx_manual(mode, limit):
    def extend_sign(a, length):
        low_bits = a % 2 ** limit(length)
        return low_bits - 2 ** limit(length) * (2 * low_bits >= 2 ** limit(length))

    for opcode, first_type, reference in (
        (f"bmsk.{mode}.b32", "count", lambda start, length: (2 ** limit(length) - 1) << limit(start)),
        (f"szext.{mode}.u32", "u32", lambda a, length: a % 2 ** limit(length)),
        (f"szext.{mode}.s32", "s32", extend_sign),
    ):
        case = make_scalar_case(opcode, "b32", first_type, "count")
        operands = case.input.view(np.uint64)[:, :2].astype(np.uint32).tolist()
        results = case.simulate().view(np.uint64).astype(np.uint32).ravel().tolist()
        assert results == [reference(*pair) % 2**32 for pair in operands]


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("ex2", np.exp2),
        ("lg2", np.log2),
        ("sin", np.sin),
        ("cos", np.cos),
        ("tanh", np.tanh),
        ("rsqrt", lambda x: 1 / np.sqrt(x)),
        ("rcp", np.reciprocal),
        ("sqrt", np.sqrt),
    ],
)
def test_approximations_are_rounded_from_float64(name, reference):
    case = make_scalar_case(f"{name}.approx.f32", "f32", "f32")
    with np.errstate(all="ignore"):
        expected = reference(decode_values(case.input[:, 0], "f32").astype(float)).astype(np.float32)
    np.testing.assert_array_equal(decode_values(case.simulate(), "f32"), expected)
