"""The race check of global memory: synchronization that it accepts, mutations that it reports, and its limits."""

import dataclasses
import itertools

import numpy as np
import pytest
from numba import cuda

import tensorcore as tc
from tensorcore.simulator import errors
from tensorcore.simulator.execution import shadow_memory
from tests.simulator.execution.harness import KernelCase, format_vector, make_store
from tests.simulator.execution.warp_cases import make_tma_case

THREAD_ADDRESS = "mad.wide.u32 d1, t, 4, output;"
CLUSTER_BARRIER = "barrier.cluster.arrive; barrier.cluster.wait;"
TILE = {"itemsize": 2, "shape": (64, 8), "strides": (128,), "box": (64, 8), "swizzle": 128}
WMMA_STORE = f"wmma.store.d.sync.aligned.row.m16n16k16.global.f32 [output], {format_vector(10, 8)}, 16;"


def make_exchange(barrier, lane_xor, **launch):
    body = f"{THREAD_ADDRESS} st.b32 [d1], t; {barrier} xor.b32 r2, t, {lane_xor}; mad.wide.u32 d2, r2, 4, output;"
    return KernelCase(body=body + "ld.b32 r3, [d2];", **launch)


def make_message_passing(release, acquire, **launch):
    """Thread 0 writes a word and sets a flag. The last of 64 threads polls the flag, reads the word and resets both."""
    body = f"""setp.eq.u32 p1, t, 0; @p1 bra SEND; setp.ne.u32 p1, t, 63; @p1 ret;
    SPIN: {acquire} setp.eq.u32 p2, r2, 0; @p2 bra SPIN;
    ld.b32 r3, [output]; st.b32 [output], 0; st.b32 [input], 0; ret;
    SEND: st.b32 [output], 7; {release}"""
    return KernelCase(body=body, **launch)


LANE_EXCHANGE = make_exchange("bar.warp.sync -1;", 1)
WARP_EXCHANGE = make_exchange("bar.sync 0;", 32, thread_count=64, block_count=4)
CLUSTER_EXCHANGE = make_exchange(CLUSTER_BARRIER, 32, block_count=4, cluster_size=2)
RELAXED_EXCHANGE = make_exchange(
    "fence.acq_rel.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;", 32, block_count=2, cluster_size=2
)
FENCED_FLAG = "membar.gl; st.volatile.b32 [input], 1;", "ld.volatile.b32 r2, [input];"
BLOCK_FLAG = make_message_passing(*FENCED_FLAG, block_count=2)
WARP_FLAG = make_message_passing(*FENCED_FLAG, thread_count=64)
RELEASED_FLAG = make_message_passing("st.release.gpu.b32 [input], 1;", "ld.acquire.gpu.b32 r2, [input];", block_count=2)
ATOMIC_FLAG = make_message_passing(
    "red.release.gpu.add.u32 [input], 1;", "atom.acquire.gpu.add.u32 r2, [input], 0;", block_count=2
)
# Every thread writes and fences. One thread of each block takes a ticket, and the last block reads the first's words.
LAST_BLOCK = KernelCase(
    body=f"""{THREAD_ADDRESS} st.b32 [d1], t; membar.gl; bar.sync 0; mov.u32 r5, %tid.x; setp.eq.u32 p1, r5, 63;
    @p1 atom.add.u32 r2, [input], 1; @p1 st.shared.b32 [base], r2; bar.sync 1;
    ld.shared.b32 r2, [base]; setp.ne.u32 p2, r2, 15; @p2 ret;
    mad.wide.u32 d2, r5, 64, output; ld.b32 r3, [d2]; @p1 st.b32 [input], 0;""",
    thread_count=64,
    block_count=16,
)
SPIN_LOCK = KernelCase(
    body="""LOCK: atom.cas.b32 r1, [input], 0, 1; setp.ne.u32 p1, r1, 0; @p1 bra LOCK;
    ld.b32 r2, [output]; add.u32 r2, r2, 1; st.b32 [output], r2; membar.gl; atom.exch.b32 r1, [input], 0;""",
    thread_count=1,
    block_count=20,
)
CAS_LOOP = KernelCase(
    body="""ld.b32 r2, [output]; RETRY: mov.b32 r3, r2; add.u32 r4, r3, 1; atom.cas.b32 r2, [output], r3, r4;
    setp.ne.u32 p1, r2, r3; @p1 bra RETRY;""",
    block_count=4,
)
ATOMIC_SUM = KernelCase(body="red.add.u32 [output], 1; ld.volatile.b32 r2, [output];", block_count=8)
SAME_VALUE = KernelCase(body="st.b32 [output], 7;", thread_count=64, block_count=8)
BROADCAST = KernelCase(
    f"""setp.eq.u32 p1, t, 0; @p1 st.b32 [output], 42; bar.warp.sync -1;
    ld.b32 r10, [output]; {make_store(10, 1)}"""
)
SAME_VECTOR = KernelCase(body="mov.b32 r2, 5; st.v4.b32 [output], {r2, r2, r2, 6};", thread_count=1, block_count=8)
SAME_FRAGMENT = KernelCase(body=f"mov.b32 r17, 5; {WMMA_STORE}", block_count=2)
SAME_BOX = dataclasses.replace(make_tma_case("tiled", TILE, (0, 0), is_store=True), block_count=2)
SAME_BOX.body = "mov.u32 t, %tid.x;" + SAME_BOX.body
ADJACENT_BYTES = KernelCase(
    body=f"{THREAD_ADDRESS} st.b32 [d1+2048], t; cvt.u64.u32 d2, t; add.u64 d2, d2, output; st.b8 [d2], t;",
    block_count=4,
)
COPY_THEN_OVERWRITE = KernelCase(
    body="""mad.lo.u32 r1, t, 16, base; mad.wide.u32 d1, t, 16, output; cp.async.cg.shared.global [r1], [d1], 16, 12;
    st.b32 [d1+12], t; cp.async.wait_all; st.b32 [d1], t;"""
)
# Every block reads a word. The last block then writes another, after a barrier that orders its own reads.
LATE_WRITE = KernelCase(
    body="ld.b32 r2, [output]; bar.sync 0; setp.eq.u32 p1, t, 511; @p1 st.b32 [output+4], t;",
    thread_count=64,
    block_count=8,
)

# A correct kernel, the text to replace, its replacement, and the expected message.
MUTATIONS = {
    "no syncwarp": (LANE_EXCHANGE, "bar.warp.sync -1;", "", r"byte 4 of a global .* thread \(1, 0, 0\).*syncwarp"),
    "no barrier": (WARP_EXCHANGE, "bar.sync 0;", "", "no barrier separates this write at byte 128 of a global"),
    "fence for barrier": (WARP_EXCHANGE, "bar.sync 0;", "membar.gl;", "no barrier"),
    "other block": (WARP_EXCHANGE, "t, 32", "t, 64", r"nothing orders .* block \(0, 0, 0\)"),
    "block barrier in cluster": (CLUSTER_EXCHANGE, CLUSTER_BARRIER, "bar.sync 0;", "no barrier"),
    "other cluster": (CLUSTER_EXCHANGE, "t, 32", "t, 96", r"(?s)of block \(1, 0, 0\).*, block \(2, 0, 0\)"),
    "relaxed barrier": (RELAXED_EXCHANGE, "fence.acq_rel.cluster;", "", "no barrier"),
    "no fence": (BLOCK_FLAG, "membar.gl;", "", "nothing orders this read at byte 0"),
    "block fence": (BLOCK_FLAG, "membar.gl;", "membar.cta;", "nothing orders"),
    "early fence": (BLOCK_FLAG, "st.b32 [output], 7; membar.gl;", "membar.gl; st.b32 [output], 7;", "nothing orders"),
    "weak flag": (BLOCK_FLAG, "ld.volatile.b32", "ld.b32", "nothing orders"),
    "no fence in block": (WARP_FLAG, "membar.gl;", "", "no barrier"),
    "relaxed store": (RELEASED_FLAG, "st.release", "st.relaxed", "nothing orders"),
    "relaxed atomic": (ATOMIC_FLAG, "red.release", "red.relaxed", "nothing orders"),
    "unfenced ticket": (LAST_BLOCK, "membar.gl;", "", r"(?s)nothing orders.*, block \(15, 0, 0\)"),
    "unfenced lock": (SPIN_LOCK, "membar.gl;", "", "nothing orders"),
    "after unlock": (SPIN_LOCK, "[input], 0;", "[input], 0; ld.b32 r2, [output];", "this write .* after a read"),
    "no cas": (CAS_LOOP, "atom.cas.b32 r2, [output], r3, r4;", "st.b32 [output], r4;", "from a read"),
    "weak read of sum": (ATOMIC_SUM, "ld.volatile.b32", "bar.sync 0; ld.b32", "this write .* after a read"),
    "lanes' values": (SAME_VALUE, "], 7", "], t", r"this write .* from a write by thread \(0, 0, 0\)"),
    "blocks' values": (SAME_VALUE, "], 7", "], r0", r"this write .* after a write by thread \(0, 0, 0\)"),
    "changed broadcast": (BROADCAST, "r10, [output];", "r10, [output]; not.b32 r10, r10;", "from a read"),
    "vectors": (SAME_VECTOR, "r2, 6}", "r2, t}", "this write .* after a write"),
    "fragments": (SAME_FRAGMENT, "r17, 5", "r17, t", r"after a write .*\(wmma\.store"),
    "boxes": (SAME_BOX, "ld.global.b32 r2, [at];", "mov.u32 r2, %ctaid.x;", r"after a write .*\(cp\.async\.bulk"),
    "byte in word": (ADJACENT_BYTES, "[d2], t", "[d2+2047], t", "this write at byte 2048"),
    "source of copy": (COPY_THEN_OVERWRITE, "cp.async.wait_all;", "", "asynchronous read .* cp.async.wait_group"),
    "earlier block's read": (LATE_WRITE, "[output+4]", "[output]", r"after a read .* block \(6, 0, 0\)"),
}


@pytest.mark.parametrize(("case", "original", "replacement", "message"), MUTATIONS.values(), ids=MUTATIONS)
def test_only_the_mutation_is_reported(case, original, replacement, message):
    case.simulate()
    assert original in case.body
    with pytest.raises(errors.RaceError, match=message):
        dataclasses.replace(case, body=case.body.replace(original, replacement)).simulate()


@pytest.mark.parametrize("seed", range(4))
def test_verdicts_match_a_pairwise_comparison(seed):
    """Random threads make accesses of random sizes, with a barrier after the second."""
    random = np.random.default_rng(seed)
    verdicts = []
    for _ in range(25):
        accesses = []
        body = ""
        for index in range(5):
            thread = int(random.choice([0, 1, 32, 64, 65, 128]))
            size_bytes = int(random.choice([1, 2, 4, 8]))
            offset = 248 + int(random.integers(24 // size_bytes)) * size_bytes  # spans two pages
            is_write = bool(random.integers(2))
            accesses.append((thread, set(range(offset, offset + size_bytes)), is_write, index >= 2))
            address = f"[output+{offset}]"
            operands = f"{address}, {0x0101010101010101 * (index + 1)}" if is_write else f"d1, {address}"
            body += f"setp.eq.u32 p1, t, {thread}; @p1 {'st' if is_write else 'ld'}.u{8 * size_bytes} {operands};"
            body += "bar.sync 0;" * (index == 1)
        has_race = any(
            a[0] != b[0] and a[1] & b[1] and (a[2] or b[2]) and (a[0] // 64 != b[0] // 64 or a[3] == b[3])
            for a, b in itertools.combinations(accesses, 2)
        )
        try:
            KernelCase(body=body, thread_count=64, block_count=3).simulate()
            verdicts.append(False)
        except errors.RaceError:
            verdicts.append(True)
        assert verdicts[-1] == has_race, body
    assert set(verdicts) == {False, True}


def test_same_value_shared_stores_before_a_spin_wait_are_accepted():
    body = f"""st.shared.b32 [base], 7; setp.eq.u32 p1, t, 1279; @p1 st.volatile.b32 [input], 1;
    SPIN: ld.volatile.b32 r10, [input]; setp.eq.u32 p2, r10, 0; @p2 bra SPIN; {make_store(10, 1)}"""
    assert KernelCase(body=body, block_count=40, output_word_count=1280).simulate().all()


def test_shared_vector_stores_race_only_if_an_element_differs():
    KernelCase(body="mov.b32 r1, 7; st.shared.v4.b32 [base], {r1, r1, r1, r1};", output_word_count=1).simulate()
    with pytest.raises(errors.RaceError):
        KernelCase(body="mov.b32 r1, 7; st.shared.v4.b32 [base], {r1, r1, r1, t};", output_word_count=1).simulate()


def test_report_does_not_depend_on_cpu_threads():
    body = "DELAY: add.u32 r1, r1, 1; setp.lt.u32 p1, r1, 300; @p1 bra DELAY; rem.u32 r2, t, 1600;"
    case = KernelCase(
        body=f"{body} mad.wide.u32 d1, r2, 4, output; st.b32 [d1], t;", output_word_count=1600, block_count=200
    )
    for _ in range(10):
        with pytest.raises(errors.RaceError, match=r"byte 0 .* thread \(0, 0, 0\) of block \(0, 0, 0\)") as caught:
            case.simulate()
        assert (caught.value.block, caught.value.thread) == ((50, 0, 0), (0, 0, 0))


def test_restart_repeats_no_write_and_no_count():
    """The last block narrows the granule of an array that all blocks have updated."""
    body = f"{THREAD_ADDRESS} red.add.u32 [d1], 3; setp.eq.u32 p1, t, 1023; @p1 st.b8 [d1+1], 1;"
    case = KernelCase(body=body, block_count=32)
    assert case.simulate().tolist() == [3] * 1023 + [259]
    assert case.simulate(count=True) == case.simulate(count=True, check_races=False)


@pytest.mark.parametrize("element", [0, 9000, 16300])
def test_recycled_slots_keep_the_earliest_and_the_latest_pages(monkeypatch, element):
    monkeypatch.setattr(shadow_memory, "MAX_SLOT_COUNT", 16)
    case = KernelCase(body=f"mov.b32 r10, t; {make_store(10, 1)}", output_word_count=16384, block_count=512)
    np.testing.assert_array_equal(case.simulate(), np.arange(16384))
    racing_thread = element + 40 if element else 16383
    case.body += f"setp.eq.u32 p1, t, {racing_thread}; @p1 ld.b32 r2, [output+{4 * element}];"
    with pytest.raises(errors.RaceError, match=f"at byte {4 * element} "):
        case.simulate()


def test_recycled_fence_rows_cause_no_report(monkeypatch):
    monkeypatch.setattr(shadow_memory, "MAX_FENCE_TABLE_BYTES", 400)
    np.testing.assert_array_equal(LAST_BLOCK.simulate(), np.arange(1024))


@cuda.jit(lineinfo=True)
def count_positive(values, counts):
    index = cuda.grid(1)
    values[index] -= 100
    if values[index] > 0 and cuda.threadIdx.x == 0:
        counts[0] += 1


def test_race_reports_both_source_lines_and_undoes_the_launch():
    values = np.arange(1000, dtype=np.int32)
    counts = np.zeros(1, np.int32)
    with tc.simulate(), pytest.raises(errors.RaceError) as caught:
        count_positive[10, 90](values[3:], counts)
    line = count_positive.py_func.__code__.co_firstlineno + 5
    assert (caught.value.block, caught.value.file, caught.value.line) == ((3, 0, 0), __file__, line)
    assert f"block (2, 0, 0) (st.global.u32 at {__file__}:{line})" in str(caught.value)
    np.testing.assert_array_equal(values, np.arange(1000))
    assert counts[0] == 0
