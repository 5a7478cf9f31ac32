"""Each mutation removes or misplaces a `fence.proxy.async`, a `wgmma.fence` or a `syncwarp` of a correct kernel."""

import dataclasses

import pytest

from tensorcore.simulator.errors import MissingFenceError, RaceError
from tests.simulator.execution.harness import KernelCase, format_vector

PROXY_FENCE = "fence.proxy.async.shared::cta;"
WGMMA_FENCE = "wgmma.fence.sync.aligned;"
WGMMA_WAIT = "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
SYNCWARP = "bar.warp.sync -1;"
STORE = "mad.lo.u32 r1, t, 4, base; st.shared.b32 [r1], t;"
BULK_STORE = "setp.eq.u32 p1, t, 0; @p1 cp.async.bulk.global.shared::cta.bulk_group [output], [base], 256;"
DESCRIPTOR = "shr.u32 r1, base, 4; cvt.u64.u32 d1, r1; setp.ge.s32 p1, t, 0;"


def make_wgmma(n=8, a="d1"):
    return f"wgmma.mma_async.sync.aligned.m64n{n}k32.s32.s8.s8 {format_vector(20, n // 2)}, {a}, d1, p1;"


def make_warpgroup_case(body):
    return KernelCase(body=DESCRIPTOR + body, thread_count=128, block_count=3)


WRITER_FENCE = KernelCase(body=f"{STORE} {PROXY_FENCE} bar.sync 0; {BULK_STORE}", thread_count=64)
ISSUER_FENCE = KernelCase(
    body=f"{STORE} bar.sync 0; setp.eq.u32 p1, t, 0; @p1 {PROXY_FENCE} {BULK_STORE}", thread_count=64
)
BULK_LOAD = KernelCase(
    f"""{STORE} setp.eq.u32 p1, t, 0; @p1 mbarrier.init.shared.b64 [base+512], 1; {PROXY_FENCE} bar.sync 0;
    @p1 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [base], [input], 128, [base+512];"""
)
STORED_OPERAND = make_warpgroup_case(f"{STORE} {PROXY_FENCE} bar.sync 0; {WGMMA_FENCE} {make_wgmma()} {WGMMA_WAIT}")
COPIED_OPERAND = make_warpgroup_case(
    f"""mad.lo.u32 r1, t, 8, base; cp.async.ca.shared.global [r1], [input], 8; cp.async.wait_all; {PROXY_FENCE}
    bar.sync 0; {WGMMA_FENCE} {make_wgmma()} {WGMMA_WAIT}"""
)


def make_second_wgmma_case(access, wgmma):
    return make_warpgroup_case(f"{WGMMA_FENCE} {make_wgmma()} {access} {WGMMA_FENCE}\n{wgmma} {WGMMA_WAIT}")


SCALE = "mul.lo.u32 r21, r21, 3;"
SCALED = make_second_wgmma_case(WGMMA_WAIT + SCALE, make_wgmma())
# The compiler has moved arithmetic below the second fence, and a constant into a batch of wgmmas.
SUNK = make_second_wgmma_case(
    WGMMA_WAIT, f"{SCALE} {make_wgmma()} mov.b32 r12, 0; add.u32 r13, t, 1; {make_wgmma(a=format_vector(10, 4))}"
)
COPIED = make_second_wgmma_case(WGMMA_WAIT + "add.u32 r9, t, 1;", "mov.b32 r21, r9;" + make_wgmma())
ZEROED = make_second_wgmma_case(WGMMA_WAIT, "mov.b32 r21, 0;" + make_wgmma())
READ = make_second_wgmma_case(WGMMA_WAIT + "st.local.b32 [own], r22;", make_wgmma())
READ.body = ".local .b32 own;" + READ.body
LOADED_A = make_second_wgmma_case("ld.global.b32 r12, [input];", make_wgmma(a=format_vector(10, 4)))
RESHAPED = make_second_wgmma_case("", make_wgmma(16) + make_wgmma(16))

ROW_ADDRESS = "and.b32 r2, t, 7; mad.lo.u32 r2, r2, 16, base;"
LDMATRIX = "ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {r3}, [r2];"
STMATRIX = "stmatrix.sync.aligned.m8n8.x1.shared.b16 [r2], {t};"
WMMA_LOAD = f"wmma.load.c.sync.aligned.row.m16n16k16.f32 {format_vector(10, 8)}, [d1], 16;"
WMMA_STORE = f"wmma.store.d.sync.aligned.row.m16n16k16.f32 [d1], {format_vector(10, 8)}, 16;"
SHARED_MATRIX = "cvt.u64.u32 d1, base; cvta.shared.u64 d1, d1; mad.wide.u32 d2, t, 4, d1;"
GLOBAL_MATRIX = "mov.b64 d1, output; mad.wide.u32 d2, t, 4, d1;"
SYNCWARP_BODIES = {
    "store, ldmatrix": f"{ROW_ADDRESS} {STORE} {SYNCWARP} {LDMATRIX}",
    "ldmatrix, store": f"{ROW_ADDRESS} {LDMATRIX} {SYNCWARP} {STORE}",
    "stmatrix, load": f"{ROW_ADDRESS} {STMATRIX} {SYNCWARP} ld.shared.b32 r3, [r2];",
    "stmatrix, transposed ldmatrix": f"{ROW_ADDRESS} {STMATRIX} {SYNCWARP} {LDMATRIX}",
    "shared store, wmma.load": f"{SHARED_MATRIX} st.b32 [d2], t; {SYNCWARP} {WMMA_LOAD}",
    "global store, wmma.load": f"{GLOBAL_MATRIX} st.b32 [d2], t; {SYNCWARP} {WMMA_LOAD}",
    "shared wmma.store, load": f"{SHARED_MATRIX} {WMMA_STORE} {SYNCWARP} ld.b32 r3, [d2];",
    "global wmma.store, load": f"{GLOBAL_MATRIX} {WMMA_STORE} {SYNCWARP} ld.b32 r3, [d2];",
}

PROXY_MESSAGE = r"no fence\.proxy\.async separates this asynchronous"
SECOND_FENCE = WGMMA_FENCE + "\n"
# A correct kernel, the text to replace, its replacement, and the expected message.
MUTATIONS = {
    "no writer's fence": (WRITER_FENCE, PROXY_FENCE, "", PROXY_MESSAGE + r" read at byte 0 .* \(st\.shared"),
    "fence before write": (WRITER_FENCE, f"{STORE} {PROXY_FENCE}", PROXY_FENCE + STORE, PROXY_MESSAGE),
    "global fence": (WRITER_FENCE, "async.shared::cta", "async.global", PROXY_MESSAGE),
    "thread fence": (WRITER_FENCE, PROXY_FENCE, "membar.gl;", PROXY_MESSAGE),
    "other warp's fence": (ISSUER_FENCE, f"@p1 {PROXY_FENCE}", f"setp.eq.u32 p1, t, 32; @p1 {PROXY_FENCE}", "proxy"),
    "overwritten by TMA": (BULK_LOAD, PROXY_FENCE, "", PROXY_MESSAGE + " write"),
    "stored operand": (STORED_OPERAND, PROXY_FENCE, "", "(?s)fence.proxy.async.*wgmma.mma_async"),
    "copied operand": (COPIED_OPERAND, PROXY_FENCE, "", PROXY_MESSAGE + r".*\(cp\.async\.ca"),
    "first wgmma": (STORED_OPERAND, WGMMA_FENCE, "", "first wgmma"),
    "later block": (
        STORED_OPERAND,
        WGMMA_FENCE,
        f"setp.lt.u32 p2, t, 256; @p2 {WGMMA_FENCE}",
        "first",
    ),
    "scaled": (SCALED, SECOND_FENCE, "", r"its accumulator \(mul\.lo"),
    "loaded after fence": (SCALED, SECOND_FENCE, SECOND_FENCE + "ld.b32 r21, [input];", r"its accumulator \(ld"),
    "sunk below fence": (SUNK, SECOND_FENCE, "", r"its accumulator \(mul\.lo"),
    "copied": (COPIED, SECOND_FENCE, "", r"its accumulator \(add\.u32"),
    "zeroed": (ZEROED, SECOND_FENCE, "", r"its accumulator \(mov\.b32"),
    "read": (READ, SECOND_FENCE, "", r"its accumulator \(st\.local"),
    "loaded A": (LOADED_A, SECOND_FENCE, "", r"its A fragment \(ld\.global"),
    "other shape": (RESHAPED, SECOND_FENCE, "", r"its accumulator \(wgmma\.mma_async\.sync\.aligned\.m64n8k32"),
}


@pytest.mark.parametrize(("case", "original", "replacement", "message"), MUTATIONS.values(), ids=MUTATIONS)
def test_missing_fence_is_reported(case, original, replacement, message):
    case.simulate()
    assert original in case.body
    mutated = dataclasses.replace(case, body=case.body.replace(original, replacement))
    mutated.simulate(check_races=False)
    with pytest.raises(MissingFenceError, match=message):
        mutated.simulate()


@pytest.mark.parametrize("body", SYNCWARP_BODIES.values(), ids=SYNCWARP_BODIES)
def test_missing_syncwarp_is_reported(body):
    KernelCase(body).simulate()
    with pytest.raises(RaceError, match="syncwarp"):
        KernelCase(body.replace(SYNCWARP, "")).simulate()


@pytest.mark.parametrize("matrix", [SHARED_MATRIX, GLOBAL_MATRIX], ids=["shared", "global"])
def test_fragment_is_updated_in_place_with_no_syncwarp(matrix):
    increment = f"{WMMA_LOAD} add.u32 r10, r10, 1; {WMMA_STORE}"
    body = f"{matrix} {WMMA_LOAD} mov.b32 r10, 0; {WMMA_STORE} {increment * 2}"
    body += "mad.wide.u32 at, t, 4, output; st.b32 [at+2048], r10;"
    assert KernelCase(body).simulate()[512:544].tolist() == [2] * 32
