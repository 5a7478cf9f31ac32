"""Fault injection: each mutation of a correct kernel must raise the matching error."""

import dataclasses

import numpy as np
import pytest

from tensorcore.simulator import errors
from tensorcore.simulator.execution import reports
from tests.simulator.execution.harness import KernelCase, make_store
from tests.simulator.execution.warp_cases import WARP_CASES, make_tma_case, make_wgmma_case

THREAD_ADDRESS = "mad.lo.u32 r1, t, 4, base;"
TILE = {"itemsize": 2, "shape": (64, 8), "strides": (128,), "box": (64, 8), "swizzle": 128}
TMA_LOAD, TMA_STORE = (make_tma_case("tiled", TILE, (0, 0), is_store=is_store) for is_store in (False, True))
WGMMA = make_wgmma_case()
CP_ASYNC = KernelCase(
    body="""mad.lo.u32 r1, t, 16, base; cp.async.cg.shared.global [r1], [input], 16; cp.async.commit_group;
    cp.async.cg.shared.global [r1+2048], [input], 16; cp.async.commit_group;
    cp.async.wait_group 1; bar.sync 0; ld.shared.b32 r2, [base];""",
    thread_count=64,
)
WARP_EXCHANGE = KernelCase(
    body=f"""{THREAD_ADDRESS} st.shared.b32 [r1], t; barrier.sync 1; xor.b32 r2, r1, 128; ld.shared.b32 r3, [r2];
    barrier.sync 2; st.shared.b32 [r1], r3;""",
    thread_count=64,
)
LANE_EXCHANGE = KernelCase(
    f"{THREAD_ADDRESS} st.shared.b32 [r1], t; bar.warp.sync -1; xor.b32 r2, r1, 4; ld.shared.b32 r3, [r2];"
)
# A producer warp fills a buffer four times, and two consumer warps signal after each read.
PIPELINE = KernelCase(
    body="""setp.eq.u32 p1, t, 0; @p1 mbarrier.init.shared.b64 [base+8], 1; @p1 mbarrier.init.shared.b64 [base+16], 64;
    bar.sync 0; mov.b32 r4, 0; setp.ge.u32 p2, t, 32; @p2 bra CONSUME; @!p1 ret;
    PRODUCE: and.b32 r5, r4, 1; xor.b32 r5, r5, 1;
    EMPTY: mbarrier.try_wait.parity.shared.b64 p3, [base+16], r5; @!p3 bra EMPTY;
    st.shared.b32 [base], r4; mbarrier.arrive.shared.b64 _, [base+8];
    add.u32 r4, r4, 1; setp.lt.u32 p3, r4, 4; @p3 bra PRODUCE; ret;
    CONSUME: and.b32 r5, r4, 1;
    FULL: mbarrier.try_wait.parity.shared.b64 p3, [base+8], r5; @!p3 bra FULL;
    ld.shared.b32 r6, [base]; mbarrier.arrive.shared.b64 _, [base+16];
    add.u32 r4, r4, 1; setp.lt.u32 p3, r4, 4; @p3 bra CONSUME;""",
    thread_count=96,
)
SPIN_WAIT = KernelCase(
    body="""setp.eq.u32 p1, t, 63; @p1 st.volatile.b32 [output], 1;
    SPIN: ld.volatile.b32 r2, [output]; setp.eq.u32 p2, r2, 0; @p2 bra SPIN;""",
    block_count=2,
)
ACCESSES = KernelCase(
    f"""{THREAD_ADDRESS} .local .align 4 .b8 own[16]; .shared .align 4 .b8 first[128], second[128];
    mad.wide.u32 at, t, 128, output; st.global.b32 [at+124], t; ld.global.v4.b32 {{r4, r5, r6, r7}}, [input+16];
    st.shared.b32 [r1+3968], t; st.local.b32 [own+12], t; ld.shared.b32 r2, [first+124];"""
)
REMOTE = KernelCase(
    body="""barrier.cluster.arrive; barrier.cluster.wait; mapa.shared::cluster.u32 r1, base, 1;
    ld.shared::cluster.b32 r2, [r1]; barrier.cluster.arrive.relaxed; barrier.cluster.wait; // last""",
    block_count=2,
    cluster_size=2,
)
NAMED_BARRIERS = KernelCase(body="bar.sync 1, 64; bar.sync 2, 64;", thread_count=64)
MMA = next(case for name, case in WARP_CASES.items() if name.startswith("mma"))
CONSUME = "ld.shared.b32 r6, [base]; mbarrier.arrive.shared.b64 _, [base+16];"
WGMMA_WAIT = "wgmma.wait_group.sync.aligned 0;"
TMA_WAIT = "mbarrier.try_wait.parity.shared.b64 p2, [r3], 0;"

# A correct kernel, the text to replace, its replacement, and the expected error and message.
MUTATIONS = [
    (ACCESSES, "[at+124]", "[at+128]", errors.OutOfBoundsError, r"write of 4 bytes at byte 4096 of a global array"),
    (ACCESSES, "[input+16]", "[input+-16]", errors.OutOfBoundsError, "read of 16 bytes at byte -16"),
    (ACCESSES, "[input+16]", "[0]", errors.OutOfBoundsError, "far from any array"),
    (ACCESSES, "[r1+3968]", "[r1+3972]", errors.OutOfBoundsError, r"(?s)shared array of 4096.*thread \(31, 0, 0\)"),
    (ACCESSES, "[first+124]", "[first+128]", errors.OutOfBoundsError, "byte 128 of a shared array of 128"),
    (ACCESSES, "[own+12]", "[own+16]", errors.OutOfBoundsError, "local memory"),
    (REMOTE, "base, 1", "base, 2", errors.OutOfBoundsError, "block 2, in a cluster of 2"),
    (REMOTE, "barrier.cluster.arrive.relaxed; barrier.cluster.wait;", "", errors.OutOfBoundsError, "has exited"),
    (CP_ASYNC, "[r1], [input]", "[r1], [input+4096]", errors.OutOfBoundsError, "read of 16 bytes"),
    (WGMMA, "d1, 1024;", "d1, 4000;", errors.OutOfBoundsError, "wgmma"),
    (ACCESSES, "[input+16]", "[input+8]", errors.MisalignedError, "8 past a multiple of 16"),
    (ACCESSES, "[first+124]", "[first+2]", errors.MisalignedError, "2 past a multiple of 4"),
    (TMA_LOAD, "[base], [map", "[base+16], [map", errors.MisalignedError, "multiple of 128"),
    (TMA_LOAD, "mov.b32 r10, 0", "mov.b32 r10, 3", errors.MisalignedError, "coordinate 0"),
    (NAMED_BARRIERS, "1, 64", "1, 96", errors.DeadlockError, "64 threads"),
    (NAMED_BARRIERS, "bar.sync 1, 64;", "shr.u32 r1, t, 5; bar.sync r1;", errors.DeadlockError, "are at bar.sync"),
    (PIPELINE, "[base+16], 64", "[base+16], 65", errors.DeadlockError, "waiting for 1 arrivals"),
    (TMA_LOAD, "[r3], 1024", "[r3], 2048", errors.DeadlockError, "and 1024 bytes"),
    (SPIN_WAIT, "t, 63", "t, 64", errors.DeadlockError, "deadlock"),
    (WARP_EXCHANGE, "barrier.sync 1;", "", errors.RaceError, r"from a read by thread \(0, 0, 0\)"),
    (WARP_EXCHANGE, "barrier.sync 2;", "", errors.RaceError, "race"),
    (LANE_EXCHANGE, "bar.warp.sync -1;", "", errors.RaceError, r"from a write by thread \(1, 0, 0\)"),
    (
        LANE_EXCHANGE,
        "bar.warp.sync -1;",
        "ld.shared.b32 r3, [base];",
        errors.RaceError,
        r"(?s)by thread \(0.*thread \(1",
    ),
    (LANE_EXCHANGE, "[r2];", "[base]; st.shared.b32 [r1], r3;", errors.RaceError, "from a read by the warp of"),
    (LANE_EXCHANGE, "[r1], t", "[base], t", errors.RaceError, "this write .* from a write"),
    (PIPELINE, CONSUME, ";".join(CONSUME.split(";")[1::-1]) + ";", errors.RaceError, "this write .* from a read"),
    (CP_ASYNC, "wait_group 1", "wait_group 2", errors.MissingWaitError, "cp.async.wait_group"),
    (CP_ASYNC, "r2, [base]", "r2, [base+2048]", errors.MissingWaitError, "cp.async.wait_group"),
    (CP_ASYNC, "bar.sync 0;", "", errors.MissingWaitError, "a barrier if another thread"),
    (TMA_LOAD, TMA_WAIT, "setp.eq.u32 p2, t, t;", errors.MissingWaitError, "mbarrier"),
    (TMA_STORE, "cp.async.bulk.wait_group 0;", "st.shared.b32 [base], 0;", errors.MissingWaitError, "bulk.wait_group"),
    (WGMMA, WGMMA_WAIT, WGMMA_WAIT.replace("0", "1"), errors.MissingWaitError, "accumulator"),
    (WGMMA, WGMMA_WAIT, f"mov.b32 r9, r20; {make_store(9, 1)} {WGMMA_WAIT}", errors.MissingWaitError, "accumulator"),
    (WGMMA, "wgmma.commit_group.sync.aligned;", "", errors.MissingWaitError, "before its group is committed"),
    (WGMMA, WGMMA_WAIT, f"st.shared.b32 [base], t; {WGMMA_WAIT}", errors.MissingWaitError, "wgmma.wait_group"),
    (PIPELINE, "@p1 mbarrier.init.shared.b64 [base+8], 1;", "", errors.SimulationError, "not been initialized"),
    (MMA, "mma.sync", "setp.eq.u32 p1, t, 3; @p1 ret; mma.sync", errors.SimulationError, "all 32 lanes"),
    (NAMED_BARRIERS, "1, 64", "1, 48", errors.SimulationError, "positive multiple of 32"),
    (NAMED_BARRIERS, "bar.sync 2, 64;", "trap;", errors.TrapError, "trap"),
]


@pytest.mark.parametrize(
    ("case", "original", "replacement", "error", "message"), MUTATIONS, ids=[mutation[-1] for mutation in MUTATIONS]
)
def test_mutation_raises_the_expected_error(case, original, replacement, error, message):
    case.simulate()
    assert original in case.body
    with pytest.raises(errors.SimulationError, match=message) as caught:
        dataclasses.replace(case, body=case.body.replace(original, replacement)).simulate(name="mutated")
    assert type(caught.value) is error
    assert (caught.value.kernel, caught.value.line) == ("mutated", None)


@pytest.mark.parametrize(
    "body",
    [
        "st.shared.b32 [base], 7;",
        "add.u32 r1, base, t; st.shared.b8 [r1], t;",
        "red.shared.add.u32 [base], 1; ld.volatile.shared.b32 r1, [base];",
        f"{THREAD_ADDRESS} st.shared.b32 [r1], t; setp.ge.u32 p1, t, 20; @p1 ret; bar.sync 0;"
        "ld.shared.b32 r2, [r1+128];",
        f"{THREAD_ADDRESS} st.shared.b32 [r1], t; ld.shared.b32 r2, [r1];",
    ],
)
def test_race_free_accesses_are_accepted(body):
    assert not KernelCase(body=body, thread_count=64).simulate().any()


def test_race_check_can_be_disabled():
    assert not KernelCase("st.shared.b32 [base], t;").simulate(check_races=False).any()


def test_the_first_faulting_block_is_reported():
    with pytest.raises(errors.OutOfBoundsError) as caught:
        KernelCase(body=make_store(10, 1), output_word_count=1000, block_count=200).simulate()
    assert (caught.value.block, caught.value.thread) == ((31, 0, 0), (8, 0, 0))


def test_uninitialized_registers_and_shared_memory_are_nan():
    assert np.isnan(
        KernelCase(body=f"ld.shared.b32 r11, [base]; {make_store(10, 2)}", output_word_count=64).simulate().view("f4")
    ).all()


def test_null_pointer_is_not_attributed_to_an_array_at_a_low_address():
    heap = [[1 << 24, (1 << 24) + 144]]
    assert reports.describe_offset(16, "global", heap) == "at 0x10, far from any array"
    assert reports.describe_offset((1 << 24) - 16, "global", heap) == "at byte -16 of a global array of 144 bytes"
