import numpy as np
import pytest

from tensorcore.simulator.errors import LaunchError, SimulationError, UnsupportedInstructionError
from tensorcore.simulator.execution import Counters, encode_im2col, encode_tiled
from tests.simulator.execution.harness import KernelCase, make_store
from tests.simulator.execution.warp_cases import WARP_CASES, make_wgmma_case


@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        (KernelCase(body="", thread_count=1025), {}, "block must be between"),
        (KernelCase(body="", block_count=0), {}, "grid must be between"),
        (KernelCase(body="", shared_bytes=227 * 1024 + 1), {}, "232448 bytes of shared memory"),
        (
            KernelCase(body=".shared .b8 extra[16];", shared_bytes=64 * 1024),
            {"gpu": "t4"},
            "65536 bytes of shared memory",
        ),
        (KernelCase(body="", block_count=2, cluster_size=2), {"gpu": "a100"}, "no clusters"),
        (KernelCase(body="", block_count=3, cluster_size=2), {}, "not divisible by the cluster shape"),
        (KernelCase(body="", block_count=265, thread_count=1024), {"cooperative": True}, "at most 264 blocks"),
        (KernelCase(""), {"gpu": "v100"}, "unknown GPU"),
    ],
)
def test_launch_beyond_device_limits_raises(case, options, message):
    with pytest.raises(LaunchError, match=message):
        case.simulate(**options)


@pytest.mark.parametrize(("case", "gpu"), [(make_wgmma_case(), "a100"), (KernelCase("cp.async.commit_group;"), "t4")])
def test_instruction_newer_than_the_gpu_raises(case, gpu):
    with pytest.raises(UnsupportedInstructionError, match=f"needs sm_.*{gpu}"):
        case.simulate(gpu=gpu)


def test_block_can_wait_for_a_block_that_is_not_yet_resident():
    body = f"""mov.u32 r1, %ctaid.x; mad.wide.u32 d1, r1, 4, input; setp.eq.u32 p1, r1, 39; mov.b32 r2, 0; @p1 bra GO;
    SPIN: ld.acquire.gpu.b32 r2, [d1+4]; setp.eq.u32 p2, r2, 0; @p2 bra SPIN;
    GO: add.u32 r10, r2, 1; st.release.gpu.b32 [d1], r10; {make_store(10, 1)}"""
    assert KernelCase(body=body, thread_count=1, block_count=40, output_word_count=40).simulate().tolist() == list(
        range(40, 0, -1)
    )


def test_lanes_of_one_warp_can_contend_for_a_spinlock():
    body = """LOCK: atom.cas.b32 r1, [input], 0, 1; setp.ne.u32 p1, r1, 0; @p1 bra LOCK;
    membar.gl; ld.b32 r2, [output]; add.u32 r2, r2, 1; st.b32 [output], r2; membar.gl; atom.exch.b32 r1, [input], 0;"""
    assert KernelCase(body=body, thread_count=96, block_count=4).simulate()[0] == 384


def test_long_loop_without_writes_is_not_a_deadlock():
    body = (
        f"mov.b32 r10, 0; AGAIN: add.u32 r10, r10, 1; setp.lt.u32 p1, r10, 300000; @p1 bra AGAIN; {make_store(10, 1)}"
    )
    assert (KernelCase(body=body, output_word_count=32).simulate() == 300000).all()


def test_divergent_lanes_reconverge():
    body = f"""mov.b32 r10, 0; AGAIN: add.u32 r10, r10, 1; setp.le.u32 p1, r10, t; @p1 bra AGAIN;
    and.b32 r2, t, 1; TABLE: .branchtargets EVEN, ODD; brx.idx r2, TABLE;
    EVEN: activemask.b32 r11; bar.warp.sync -1; bra JOIN;
    ODD: activemask.b32 r11; bar.warp.sync -1;
    JOIN: shfl.sync.bfly.b32 r10, r10, 1, 31, -1; activemask.b32 r12; {make_store(10, 3)}"""
    expected = [[(lane ^ 1) + 1, 0x55555555 << (lane % 2), 0xFFFFFFFF] for lane in range(32)]
    assert KernelCase(body=body, output_word_count=96).simulate().reshape(32, 3).tolist() == expected


FIBONACCI = """.func (.reg .b32 result) fibonacci(.reg .b32 n)
{ .reg .b32 a, b; .reg .pred small; mov.b32 result, n; setp.lt.u32 small, n, 2; @small ret;
sub.u32 a, n, 1; call (a), fibonacci, (a); sub.u32 b, n, 2; call (b), fibonacci, (b); add.u32 result, a, b; ret; }"""


def test_lanes_recurse_to_different_depths():
    case = KernelCase(
        body=f"call (r10), fibonacci, (t); {make_store(10, 1)}",
        thread_count=12,
        output_word_count=12,
        prelude=FIBONACCI,
    )
    assert case.simulate().tolist() == [0, 1, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89]
    with pytest.raises(SimulationError, match=r"call depth exceeds .* 64"):
        KernelCase(body="call (r10), fibonacci, (70);", prelude=FIBONACCI).simulate()


@pytest.mark.parametrize(
    ("access", "stride", "transactions", "conflicts"),
    [
        ("b32 r2", 4, 1, 0),
        ("b32 r2", 0, 1, 0),
        ("b32 r2", 8, 2, 1),
        ("b32 r2", 128, 32, 31),
        ("b32 r2", 132, 1, 0),
        ("b16 h2", 2, 1, 0),
        ("v4.b32 {r2, r3, r4, r5}", 16, 4, 0),
        ("v4.b32 {r2, r3, r4, r5}", 64, 16, 12),
    ],
)
def test_bank_conflicts(access, stride, transactions, conflicts):
    counters = KernelCase(
        body=f"mad.lo.u32 r1, t, {stride}, base; ld.shared.{access}, [r1];", shared_bytes=8192
    ).simulate(count=True)
    assert (counters.shared_transactions, counters.bank_conflicts) == (transactions, conflicts)


@pytest.mark.parametrize(("stride", "offset", "sectors"), [(4, 0, 4), (4, 4, 5), (0, 0, 1), (64, 0, 32)])
def test_global_sectors(stride, offset, sectors):
    body = f"mad.wide.u32 at, t, {stride}, input; ld.global.b32 r2, [at+{offset}]; st.global.b32 [output], r2;"
    counters = KernelCase(body).simulate(count=True)
    assert (counters.global_load_sectors, counters.global_store_sectors) == (sectors, 1)
    assert counters.global_sectors == sectors + 1


def test_instructions_count_once_for_each_warp():
    body = "mov.b32 r2, 0; AGAIN: add.u32 r2, r2, 1; bar.sync 0; setp.lt.u32 p1, r2, 10; @p1 bra AGAIN;"
    empty, looping = (KernelCase(body=text, thread_count=48, block_count=3).simulate(count=True) for text in ("", body))
    assert looping.instructions - empty.instructions == 6 * 41
    assert looping.opcodes["bar.sync"] == 60


def test_tensor_work_is_counted_and_counters_add():
    warp = WARP_CASES["mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"].simulate(count=True)
    combined = sum([warp, make_wgmma_case(n=24).simulate(count=True)], Counters())
    assert (combined.launches, combined.tensor_instructions) == (2, 2)
    assert combined.tensor_operations == 2 * (16 * 8 * 16 + 64 * 24 * 16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"address": 8}, "multiple of 16"),
        ({"strides": (200,)}, "strides"),
        ({"shape": (0, 8)}, "each dimension"),
        ({"box": (64, 257)}, "1 to 256"),
        ({"box": (4, 8), "swizzle": 0}, "multiple of 16 bytes"),
        ({"box": (128, 8)}, "128-byte swizzle"),
        ({"swizzle": 16}, "0, 32, 64 or 128"),
    ],
)
def test_invalid_tiled_map_raises(change, message):
    valid_arguments = {
        "address": 1024,
        "itemsize": 2,
        "shape": (64, 8),
        "strides": (128,),
        "box": (64, 8),
        "swizzle": 128,
    }
    assert len(encode_tiled(**valid_arguments)) == 128
    with pytest.raises(LaunchError, match=message):
        encode_tiled(**valid_arguments | change)


@pytest.mark.parametrize(("lower", "steps", "message"), [(-129, 1, "corners"), (8, 1, "no pixel"), (0, 9, "step")])
def test_invalid_im2col_map_raises(lower, steps, message):
    strides = np.cumprod([128, 8, 8])
    with pytest.raises(LaunchError, match=message):
        encode_im2col(1024, 2, (64, 8, 8, 1), strides, (lower, 0), (0, 0), 64, 64, (1, steps, 1, 1), 128)
