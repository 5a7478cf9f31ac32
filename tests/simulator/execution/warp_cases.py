"""Kernels for the instructions that lanes and warps execute together, on random data."""

import ml_dtypes
import numpy as np

from tensorcore.simulator.layouts import SHAPES, layout
from tests.simulator.execution.harness import (
    KernelCase,
    format_vector,
    make_load,
    make_random_words,
    make_shared_copy,
    make_store,
)
from tests.simulator.execution.scalar_cases import expand_opcodes

BITS = {"f16": 16, "bf16": 16, "tf32": 32, "f32": 32, "e4m3": 8, "s8": 8, "u8": 8, "s4": 4, "b1": 1, "s32": 32}
_FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": "f4", "f32": "f4", "e4m3": ml_dtypes.float8_e4m3fn}
_MMA_TYPES = [("f16", "f32"), ("f16", "f16"), ("bf16", "f32"), ("tf32", "f32"), ("s8", "s32"), ("u8", "s32")]
_MMA_TYPES += [("b1", "s32")]
_RECORDED_KEYWORDS = {"kind": "operand_type", "total": "accumulator_type"}
OPERAND_BYTES = 32768


def make_operand_data(*ptx_types):
    """Return `OPERAND_BYTES` random bytes of each type. Floats are standard normal."""
    random = np.random.RandomState(1)
    parts = [
        random.standard_normal(8 * OPERAND_BYTES // BITS[ptx_type]).astype(_FLOATS[ptx_type]).tobytes()
        if ptx_type in _FLOATS
        else random.bytes(OPERAND_BYTES)
        for ptx_type in ptx_types
    ]
    return np.frombuffer(b"".join(parts), np.uint8)


def _list_warp_exchanges():
    texts = [
        f"shfl.sync.{mode}.b32 r10|p1, r4, r5, {bounds}, -1; selp.b32 r11, 1, 0, p1;"
        for mode in ("up", "down", "bfly", "idx")
        for bounds in (0, 31, 0x1800, 0x181F)
    ]
    predicate_setup = (
        "and.b32 r5, r4, 3; setp.ne.b32 p2, r5, 0; setp.lt.u32 p3, t, 64; or.pred p2, p2, p3; shr.u32 r6, t, 6;"
    )
    texts += [
        f"{predicate_setup} vote.sync.{mode}.pred p1, p2, -1; selp.b32 r10, 1, 0, p1;" for mode in ("all", "any", "uni")
    ]
    texts += [
        f"{predicate_setup} vote.sync.ballot.b32 r10, !p2, -1;",
        f"{predicate_setup} match.any.sync.b32 r10, r5, -1;",
    ]
    texts += ["div.u32 r5, t, 48; match.all.sync.b32 r10|p1, r5, -1; selp.b32 r11, 1, 0, p1;"]
    texts += [
        f"{opcode} r10, r4, -1;" for opcode in expand_opcodes("redux.sync", "add.s32 min.s32 max.u32 xor.b32 or.b32")
    ]
    texts += ["elect.sync r10|p1, -1; selp.b32 r11, 1, 0, p1;", f"{predicate_setup} bar.red.popc.u32 r10, 0, p2;"]
    texts += [
        f"{predicate_setup} bar.red.{mode}.pred p1, 1, 128, p2; selp.b32 r10, 1, 0, p1;" for mode in ("and", "or")
    ]
    texts += [f"mov.u32 r10, %lanemask_{relation};" for relation in ("eq", "lt", "le", "gt", "ge")]
    for text in texts:
        body = f"mov.b32 r11, 0; {make_load(4, 2)} {text} {make_store(10, 2)}"
        yield (
            text.removeprefix(predicate_setup),
            KernelCase(body=body, input=make_random_words(256), output_word_count=256, thread_count=128),
        )


def _list_matrix_moves():
    row = "mul.lo.u32 r3, t, 7; and.b32 r3, r3, 31; mad.lo.u32 r3, r3, 48, base;"
    for variant in expand_opcodes("x1 x2 x4", "- trans"):
        count = int(variant[1])
        start = make_shared_copy(4096, 32, is_load=True) + row
        loads = f"ldmatrix.sync.aligned.m8n8.{variant}.shared.b16 {format_vector(10, count)}, [r3];"
        stores = f"stmatrix.sync.aligned.m8n8.{variant}.shared.b16 [r3], {format_vector(10, count)};"
        yield (
            f"ldmatrix.{variant}",
            KernelCase(body=start + loads + make_store(10, count), input=make_random_words(1024)),
        )
        yield (
            f"stmatrix.{variant}",
            KernelCase(
                body=start + make_load(10, count) + stores + make_shared_copy(4096, 32, is_load=False),
                input=make_random_words(1024),
            ),
        )


def _get_register_counts(family, shape, operand_type, accumulator_type):
    """Return the register counts of A, B and C."""
    return [
        layout(family, shape, name, ptx_type).rows.shape[1]
        for name, ptx_type in zip("abc", (operand_type, operand_type, accumulator_type), strict=True)
    ]


def _list_mma_cases():
    for operand_type, accumulator_type in [*_MMA_TYPES, ("s4", "s32")]:
        bits = ".and.popc" * (operand_type == "b1")
        data = make_operand_data(operand_type, operand_type, accumulator_type)
        for shape in SHAPES["mma"][BITS[operand_type]]:
            a, b, c = _get_register_counts("mma", shape, operand_type, accumulator_type)
            opcode = (
                "mma.sync.aligned.m{}n{}k{}".format(*shape)
                + f".row.col.{accumulator_type}.{operand_type}.{operand_type}.{accumulator_type}{bits}"
            )
            body = make_load(10, a) + make_load(20, b, OPERAND_BYTES) + make_load(30, c, 2 * OPERAND_BYTES)
            body += f"{opcode} {', '.join(map(format_vector, (40, 10, 20, 30), (c, a, b, c)))};"
            yield opcode, KernelCase(body=body + make_store(40, c), input=data)
        for shape in SHAPES["wmma"][BITS[operand_type]]:
            for a_order, b_order in (("row", "col"), ("col", "row"))[: 1 + (BITS[operand_type] >= 8)]:
                a, b, c = _get_register_counts("wmma", shape, operand_type, accumulator_type)
                size = "m{}n{}k{}".format(*shape)
                types = (
                    f"{accumulator_type}.{accumulator_type}"
                    if operand_type == "f16"
                    else f"{accumulator_type}.{operand_type}.{operand_type}.{accumulator_type}"
                )
                opcode = f"wmma.mma{bits}.sync.aligned.{a_order}.{b_order}.{size}.{types}"
                stride = 1024 // BITS[operand_type]
                a_vector, b_vector, c_vector, d_vector = map(format_vector, (10, 20, 30, 40), (a, b, c, c))
                body = f"""{make_shared_copy(4096, 32, is_load=True)}
                wmma.load.a.sync.aligned.{a_order}.{size}.shared.{operand_type} {a_vector}, [base], {stride};
                wmma.load.b.sync.aligned.{b_order}.{size}.global.{operand_type} {b_vector},
                    [input+{OPERAND_BYTES}], {stride};
                wmma.load.c.sync.aligned.{a_order}.{size}.{accumulator_type} {c_vector}, [input+{2 * OPERAND_BYTES}];
                {opcode} {d_vector}, {a_vector}, {b_vector}, {c_vector};
                wmma.store.d.sync.aligned.{b_order}.{size}.{accumulator_type} [output], {d_vector}, 32;"""
                yield opcode, KernelCase(body=body, input=data)


def make_wgmma_case(
    operand_type="f16",
    accumulator_type="f32",
    n=64,
    swizzle=128,
    start=0,
    transposed=(0, 0),
    in_registers=False,
    scale=1,
):
    mode = {0: 0, 128: 1, 64: 2, 32: 3}[swizzle]
    bits = BITS[operand_type]
    fields = (mode << 62) | (((1024 if n > 64 else 2048) >> 4) << 32) | ((4096 >> 4) << 16)
    count = n * BITS[accumulator_type] // 64
    options = f", {scale}, 1" * (accumulator_type != "s32")
    options += "".join(f", {flag}" for flag in transposed[in_registers:]) * (bits == 16)
    opcode = (
        f"wgmma.mma_async.sync.aligned.m64n{n}k{256 // bits}.{accumulator_type}.{operand_type}.{operand_type}"
        + ".and.popc" * (bits == 1)
    )
    body = f"""{make_shared_copy(2 * OPERAND_BYTES, 128, is_load=True)}
    {make_load(10, 4)} {make_load(20, count, 2 * OPERAND_BYTES)}
    add.u32 r0, base, {start}; and.b32 r0, r0, 0x3FFFF; shr.u32 r0, r0, 4; cvt.u64.u32 d1, r0;
    or.b64 d1, d1, {fields:#x};
    add.u64 d2, d1, {16384 >> 4}; setp.ge.s32 p1, t, 0; wgmma.fence.sync.aligned;
    {opcode} {format_vector(20, count)}, {format_vector(10, 4) if in_registers else "d1"}, d2, p1{options};
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; {make_store(20, count)}"""
    return KernelCase(
        body=body,
        input=make_operand_data(operand_type, operand_type, accumulator_type, accumulator_type),
        output_word_count=128 * count,
        thread_count=128,
        shared_bytes=2 * OPERAND_BYTES,
    )


def _list_wgmma_cases():
    variants = [
        {"kind": operand_type, "total": accumulator_type}
        for operand_type, accumulator_type in [*_MMA_TYPES, ("e4m3", "f32")]
    ]
    variants += [
        {"kind": operand_type, "total": accumulator_type, "in_registers": True}
        for operand_type, accumulator_type in _MMA_TYPES
    ]
    variants += [{"n": 8}, {"n": 24, "scale": -1}, {"n": 256}, {"n": 136, "transposed": (0, 1)}]
    for swizzle in (0, 32, 64, 128):
        variants += [
            {"swizzle": swizzle, "start": start, "transposed": transposed}
            for start in (0, 3 * max(swizzle, 16), 160)
            for transposed in ((0, 0), (1, 1))
            if start != 160 or transposed == (0, 0)
        ]
    for variant in variants:
        # The name is a key of h100.json, so it keeps the recording's spelling of the two types.
        options = {_RECORDED_KEYWORDS.get(key, key): value for key, value in variant.items()}
        yield f"wgmma {variant}", make_wgmma_case(**options)


def make_tma_case(mode, geometry, coordinates, offsets=(), is_store=False):
    """Make a kernel that copies one box between the start of shared memory and a tensor."""
    box_shape = geometry.get("box") or (geometry["channels"], geometry["pixels"])
    opcode = f"cp.async.bulk.tensor.{len(coordinates)}d"
    box = f"[map, {format_vector(10, len(coordinates))}]"
    body = make_shared_copy(16384, 32, is_load=True) + "".join(
        f"mov.b32 r{10 + i}, {x};" for i, x in enumerate(coordinates)
    )
    body += "".join(f"mov.b16 h{i}, {x};" for i, x in enumerate(offsets)) + "setp.eq.u32 p1, t, 0;"
    if is_store:
        body += f"@p1 {opcode}.global.shared::cta.bulk_group {box}, [base];"
        body += "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
    else:
        taps = ", {" + ", ".join(f"h{i}" for i in range(len(offsets))) + "}" if offsets else ""
        body += f"""add.u32 r3, base, 16384; @p1 mbarrier.init.shared.b64 [r3], 1; fence.proxy.async; bar.sync 0;
        @p1 mbarrier.arrive.expect_tx.shared.b64 _, [r3], {geometry["itemsize"] * np.prod(box_shape)};
        @p1 {opcode}.shared::cluster.global{".im2col" * bool(offsets)}.mbarrier::complete_tx::bytes
            [base], {box}, [r3]{taps};
        WAIT: mbarrier.try_wait.parity.shared.b64 p2, [r3], 0; @!p2 bra WAIT;
        {make_shared_copy(16384, 32, is_load=False)}"""
    tensor_map = mode, "output" if is_store else "input", geometry
    return KernelCase(
        body=body,
        input=make_random_words(16384),
        output_word_count=16384,
        shared_bytes=16384 + 8,
        tensor_map=tensor_map,
    )


def _list_tensor_copies():
    for swizzle in (0, 32, 64, 128):
        geometry_2d = {
            "itemsize": 2,
            "shape": (100, 50),
            "strides": (208,),
            "box": (swizzle // 2 or 24, 20),
            "swizzle": swizzle,
        }
        for coordinates, is_store in (
            ((8, 3), False),
            ((-8, -2), False),
            ((88, 40), False),
            ((8, 3), True),
            ((88, 40), True),
        ):
            yield (
                f"tiled {swizzle=} at={coordinates} stores={is_store}",
                make_tma_case("tiled", geometry_2d, coordinates, is_store=is_store),
            )
    yield "tiled, rows shorter than the swizzle", make_tma_case("tiled", geometry_2d | {"box": (32, 20)}, (8, 3))
    for rank in (1, 3, 4, 5):
        sizes = {"shape": (7, 5, 4, 3, 3), "strides": (32, 160, 640, 1920), "box": (8, 3, 2, 2, 2)}
        geometry_nd = {name: values[: rank - (name == "strides")] for name, values in sizes.items()}
        for is_store in (False, True):
            case = make_tma_case(
                "tiled", geometry_nd | {"itemsize": 4, "swizzle": 0}, (4, 3, 1, 2, 0)[:rank], is_store=is_store
            )
            yield f"tiled {rank=} stores={is_store}", case
    image = {"itemsize": 2, "shape": (40, 9, 7, 3), "strides": (80, 720, 5040), "channels": 32, "pixels": 50}
    for lower, upper, steps, coordinates, offsets in (
        ((-1, -1), (-1, -1), (1, 1), (0, -1, -1, 0), (0, 0)),
        ((-1, -1), (-1, -1), (1, 1), (32, 4, 3, 2), (2, 1)),
        ((-1, -1), (-1, -1), (2, 2), (0, 1, 3, 0), (1, 2)),
        ((-3, 0), (-3, -2), (3, 2), (8, 0, 2, 1), (6, 2)),
        ((0, 0), (0, 0), (2, 1), (0, 8, 6, 0), (0, 0)),
    ):
        geometry = image | {"lower": lower, "upper": upper, "steps": (1, *steps, 1), "swizzle": 64}
        yield (
            f"im2col {lower=} {upper=} {steps=} at={coordinates} {offsets=}",
            make_tma_case("im2col", geometry, coordinates, offsets),
        )


def _list_async_copies():
    address_setup = "mad.lo.u32 r3, t, 16, base; mad.wide.u32 d1, t, 32, input;"
    for copy in (
        "cg.shared.global [r3], [d1], 16, r4",
        "ca.shared.global [r3], [d1], 8",
        "cg.shared.global [r3], [d1], 16, p1",
    ):
        body = f"{make_shared_copy(4096, 32, is_load=True)} {address_setup}"
        body += f"rem.u32 r4, t, 17; setp.gt.u32 p1, r4, 9; cp.async.{copy};"
        yield (
            f"cp.async.{copy}",
            KernelCase(
                body=f"{body} cp.async.wait_all; {make_shared_copy(4096, 32, is_load=False)}",
                input=make_random_words(1024),
            ),
        )
    sync = "barrier.cluster.arrive; barrier.cluster.wait;"
    body = f"""mov.u32 r5, %tid.x; mov.u32 r6, %cluster_ctarank; setp.eq.u32 p1, r5, 0;
    @p1 mbarrier.init.shared.b64 [base+1024], 1; @p1 mbarrier.arrive.expect_tx.shared.b64 _, [base+1024], 128;
    fence.proxy.async; {sync} mad.lo.u32 r7, r6, 64, base; mad.wide.u32 d1, t, 16, input; mov.b16 h0, 3;
    @p1 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster
        [r7], [d1], 64, [base+1024], h0;
    WAIT: mbarrier.try_wait.parity.shared.b64 p2, [base+1024], 0; @!p2 bra WAIT;
    mad.lo.u32 r7, r5, 4, base; ld.shared.b32 r10, [r7]; xor.b32 r8, r6, 1; mapa.shared::cluster.u32 r9, r7, r8;
    st.shared::cluster.b32 [r9+512], t; {sync} ld.shared.b32 r11, [r7+512]; shr.u32 r12, base, 24;
    {make_store(10, 3)}"""
    yield (
        "multicast and distributed shared memory",
        KernelCase(body=body, input=make_random_words(1024), block_count=4, cluster_size=2),
    )
    body = f"""mov.u32 r5, %tid.x; mov.u32 r6, %cluster_ctarank; setp.eq.u32 p1, r5, 0; {make_load(10, 4)}
    @p1 mbarrier.init.shared.b64 [base+1024], 1; @p1 mbarrier.arrive.expect_tx.shared.b64 _, [base+1024], 512;
    {sync} xor.b32 r8, r6, 1; mapa.shared::cluster.u32 r9, base, r8; mad.lo.u32 r7, r5, 16, r9;
    st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [r7], {format_vector(10, 4)}, [r9+1024];
    WAIT: mbarrier.try_wait.parity.shared.b64 p2, [base+1024], 0; @!p2 bra WAIT;
    mad.lo.u32 r7, r5, 16, base; ld.shared.v4.b32 {format_vector(10, 4)}, [r7]; {make_store(10, 4)} {sync}"""
    yield "st.async", KernelCase(body=body, input=make_random_words(1024), block_count=2, cluster_size=2)


_FAMILIES = (
    _list_warp_exchanges,
    _list_matrix_moves,
    _list_mma_cases,
    _list_wgmma_cases,
    _list_tensor_copies,
    _list_async_copies,
)
WARP_CASES = {name: case for family in _FAMILIES for name, case in family()}
