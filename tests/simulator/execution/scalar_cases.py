"""One kernel per form of each scalar instruction, run on all pairs of edge values and on random operands."""

import itertools

import ml_dtypes
import numpy as np

from tests.simulator.execution.harness import KernelCase

THREAD_COUNT = 4096
FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
BITS = {f"{ptx_type}{bits}": bits for ptx_type in "bsuf" for bits in (8, 16, 32, 64)} | {
    "bf16": 16,
    "tf32": 32,
    "pred": 1,
}
BITS |= {"f16x2": 32, "bf16x2": 32, "e4m3x2": 16, "e5m2x2": 16, "count": 32}


def make_operands(ptx_type, index):
    """Return each thread's bits of operand `index`. The first 1,024 threads cover all pairs of edge values."""
    random = np.random.RandomState(index)
    if ptx_type in ("f16x2", "bf16x2"):
        return make_operands(ptx_type[:-2], index) | (make_operands(ptx_type[:-2], index)[::-1] << np.uint64(16))
    bits = BITS[ptx_type]
    patterns = random.randint(0, 2**64, THREAD_COUNT, np.uint64) >> np.uint64(64 - bits)
    if ptx_type == "count":
        return patterns % np.uint64(80)
    if ptx_type in FLOATS:
        info = ml_dtypes.finfo(FLOATS[ptx_type])
        edges = [0, 0.5, 1, 1.5, 2.5, 3, 1 + info.eps, 255.5, 65520, 2**31, 2**63, info.max, info.tiny, np.inf]
        edges += [info.smallest_subnormal]
        ordinary = random.standard_normal(2048) * 2.0 ** random.randint(-4, 9, 2048)
        with np.errstate(over="ignore"):
            values = np.array([*edges, *np.negative(edges), np.nan, 0.1, *ordinary], float).astype(FLOATS[ptx_type])
        edges, patterns[2048:] = np.split(values.view(f"u{bits // 8}"), [32])
    else:
        boundaries = [
            0,
            1,
            2,
            7,
            31,
            32,
            33,
            64,
            127,
            128,
            255,
            256,
            2**15,
            2**24 + 1,
            2 ** (bits - 1) - 1,
            2 ** (bits - 1),
        ]
        edges = np.array([x % 2**bits for x in boundaries + [~x for x in boundaries]], np.uint64)
    patterns[:1024] = (np.repeat(edges, 32), np.tile(edges, 32), random.choice(edges, 1024))[min(index, 2)]
    return patterns


def make_scalar_case(text, result_type, *operand_types):
    """`text` is an opcode, or instructions in which {0} is the result and the operands follow."""

    def get_register_name(ptx_type, index):
        return {1: "p", 8: "h", 16: "h", 32: "r", 64: "d"}[BITS[ptx_type]] + str(index)

    names = [get_register_name(ptx_type, index) for index, ptx_type in enumerate((result_type, *operand_types), 2)]
    body = "mad.wide.u32 at, t, 32, input;"
    for index, (ptx_type, name) in enumerate(zip(operand_types, names[1:], strict=True)):
        if ptx_type == "pred":
            body += f"ld.global.b32 r0, [at+{8 * index}]; setp.ne.b32 {name}, r0, 0;"
        else:
            body += f"ld.global.b{max(BITS[ptx_type], 16)} {name}, [at+{8 * index}];"
    body += text.format(*names) if ";" in text else f"{text} {', '.join(names)};"
    body += "mad.wide.u32 at, t, 8, output;"
    if result_type == "f64":  # the payload of a float64 NaN is not simulated
        body += "testp.notanumber.f64 p0, d2; selp.b64 d2, -1, d2, p0;"
    body += (
        "selp.b32 r2, 1, 0, p2; st.b32 [at], r2;"
        if result_type == "pred"
        else f"st.b{BITS[result_type]} [at], {names[0]};"
    )
    columns = [
        make_operands(ptx_type, index) for index, ptx_type in enumerate((*operand_types, "b8", "b8", "b8", "b8")[:4])
    ]
    return KernelCase(
        body=body,
        input=np.stack(columns, 1),
        output_word_count=2 * THREAD_COUNT,
        thread_count=256,
        block_count=THREAD_COUNT // 256,
    )


def expand_opcodes(*parts):
    """Return every opcode made of one word from each part. The word "-" is omitted."""
    combinations = itertools.product(*(part.split() for part in parts))
    return [".".join(word for word in combination if word != "-") for combination in combinations]


def _list_integer_forms():
    signed = "s16 s32 s64"
    integer_types = "s16 u16 s32 u32 s64 u64"
    bitwise = "b16 b32 b64"
    for arity, opcodes in (
        (
            1,
            expand_opcodes("neg abs", signed)
            + expand_opcodes("not cnot", bitwise)
            + expand_opcodes("brev.b32 brev.b64 not.pred"),
        ),
        (
            2,
            expand_opcodes("add sub min max mul.lo mul.hi div rem", integer_types)
            + expand_opcodes("and or xor", f"{bitwise} pred"),
        ),
        (2, expand_opcodes("add.sat sub.sat min.relu max.relu", "s32") + expand_opcodes("mul24", "lo hi", "s32 u32")),
        (
            3,
            expand_opcodes("mad.lo mad.hi sad", integer_types)
            + expand_opcodes("dp4a dp2a.lo dp2a.hi", "s32 u32", "s32 u32")
            + expand_opcodes("prmt.b32"),
        ),
    ):
        yield from ((opcode, *[opcode.rpartition(".")[2]] * (arity + 1)) for opcode in opcodes)
    for ptx_type in integer_types.split():
        yield f"shr.{ptx_type}", ptx_type, ptx_type, "count"
        yield from (
            (opcode, "pred", ptx_type, ptx_type) for opcode in expand_opcodes("setp", "eq ne lt le gt ge", ptx_type)
        )
    for ptx_type in ("s16", "u16", "s32", "u32"):
        wide = f"{ptx_type[0]}{2 * BITS[ptx_type]}"
        yield from (
            (f"mul.wide.{ptx_type}", wide, ptx_type, ptx_type),
            (f"mad.wide.{ptx_type}", wide, ptx_type, ptx_type, wide),
        )
    for ptx_type in ("s32", "u32", "s64", "u64"):
        yield f"bfe.{ptx_type}", ptx_type, ptx_type, "count", "count"
        yield from ((opcode, "u32", ptx_type) for opcode in expand_opcodes("bfind", "- shiftamt", ptx_type))
        for first, second in (("add", "addc"), ("sub", "subc")):
            yield (
                f"{first}.cc.{ptx_type} {{0}}, {{1}}, {{2}}; {second}.{ptx_type} {{0}}, {{0}}, {{2}};",
                ptx_type,
                ptx_type,
                ptx_type,
            )
        chain = "mad.lo.cc.K {0}, {1}, {2}, {3}; madc.hi.cc.K {0}, {1}, {2}, {0}; addc.K {0}, {0}, 0;"
        yield chain.replace("K", ptx_type), ptx_type, ptx_type, ptx_type, ptx_type
    for ptx_type in ("b32", "b64"):
        yield from (
            (f"popc.{ptx_type}", "u32", ptx_type),
            (f"clz.{ptx_type}", "u32", ptx_type),
            (f"shl.{ptx_type}", ptx_type, ptx_type, "count"),
        )
        yield from (
            (f"bfi.{ptx_type}", ptx_type, ptx_type, ptx_type, "count", "count"),
            (f"selp.{ptx_type}", ptx_type, ptx_type, ptx_type, "pred"),
        )
    yield from ((opcode, "b32", "b32", "b32", "count") for opcode in expand_opcodes("shf", "l r", "clamp wrap", "b32"))
    yield from ((f"lop3.b32 {{0}}, {{1}}, {{2}}, {{3}}, {table};", *["b32"] * 4) for table in (0x96, 0xE8, 0x1B))
    yield from ((opcode, "pred", "s32", "s32", "pred") for opcode in expand_opcodes("setp.lt", "and or xor", "s32"))
    yield from ((f"set.lt.{result_type}.s32", result_type, "s32", "s32") for result_type in ("u32", "f32"))
    yield "mov.b64 {0}, {{{1}, {2}, {3}, {4}}};", "b64", "b16", "b16", "b16", "b16"
    yield "mov.b64 {{_, {0}}}, {1};", "b32", "b64"
    yield "and.b32 {2}, {2}, 31; rem.s32 {3}, {3}, 6; fns.b32 {0}, {1}, {2}, {3};", *["b32"] * 4


def _list_float_forms():
    modes = "rn rz rm rp"
    halves = "f16 f16x2 bf16 bf16x2"
    for arity, opcodes in (
        (1, expand_opcodes("sqrt rcp", modes, "f32 f64") + expand_opcodes("neg abs", f"{halves} f32 ftz.f32 f64")),
        (
            2,
            expand_opcodes("add sub mul div", modes, "f32 f64") + expand_opcodes("add.rn mul.rn", "ftz sat", "f32 f16"),
        ),
        (2, expand_opcodes("add.rn sub.rn mul.rn", halves) + expand_opcodes("min max", "- NaN", f"{halves} f32")),
        (2, expand_opcodes("min max copysign", "f64") + expand_opcodes("copysign max.ftz div.rn.ftz", "f32")),
        (
            3,
            expand_opcodes("fma", modes, "f32 f64")
            + expand_opcodes("fma.rn", "- relu", halves)
            + expand_opcodes("fma.rn", "ftz sat", "f32"),
        ),
    ):
        yield from ((opcode, *[opcode.rpartition(".")[2]] * (arity + 1)) for opcode in opcodes)
    for ptx_type in FLOATS:
        yield from (
            (opcode, "pred", ptx_type, ptx_type)
            for opcode in expand_opcodes("setp", "eq ne le gt ltu neu num nan", ptx_type)
        )
    for ptx_type in ("f32", "f64"):
        classes = "finite infinite number notanumber normal subnormal"
        yield from ((opcode, "pred", ptx_type) for opcode in expand_opcodes("testp", classes, ptx_type))
    yield from (("set.lt.u32.f32", "u32", "f32", "f32"), ("set.gt.f16x2.f16x2", *["f16x2"] * 3))


def _list_conversion_forms():
    modes = "rn rz rm rp"
    integer_modes = "rni rzi rmi rpi"
    integers = "s8 u8 s16 u16 s32 u32 s64 u64"
    for opcode in (
        *expand_opcodes("cvt", integers, integers),
        *expand_opcodes("cvt.sat", "s8 u8 u16", "s32 u32 s64 u64"),
        *expand_opcodes("cvt.sat", "u32.s32 s32.u32 s64.u64 u64.s64 s32.s64"),
        *expand_opcodes("cvt", modes, "f16 f32 f64", "s32 u32 s64 u64"),
        *expand_opcodes("cvt", integer_modes, "s32 u64", "f16 f32 f64"),
        *expand_opcodes("cvt.rzi", "s8 u8 s16 u16 u32 s64", "f32 f64"),
        *expand_opcodes("cvt", integer_modes, "f16.f16 f32.f32 f64.f64"),
        *expand_opcodes("cvt", modes, "f16.f32 bf16.f32 f32.f64 f16.f64"),
        *expand_opcodes(
            "cvt", "f32.f16 f32.bf16 f64.f32 f64.f16 sat.f32.f32 ftz.f32.f32 rn.f16.s16 rn.bf16.s32 rn.bf16.f64"
        ),
        *expand_opcodes("cvt", "rn rz", "relu satfinite", "f16.f32 bf16.f32"),
        *expand_opcodes("cvt", "rna rn rz rna.satfinite", "tf32.f32"),
        *expand_opcodes("cvt.rn", "f16x2.e4m3x2 f16x2.e5m2x2 satfinite.e4m3x2.f16x2"),
    ):
        yield opcode, *opcode.split(".")[-2:]
    for opcode in expand_opcodes("cvt.rn", "- relu", "f16x2 bf16x2 satfinite.e4m3x2 satfinite.e5m2x2", "f32"):
        yield opcode, opcode.split(".")[-2], "f32", "f32"
    yield from ((opcode, "b32", "s32", "s32") for opcode in expand_opcodes("cvt.pack.sat", "s16 u16", "s32"))
    yield from (
        (opcode, "b32", "s32", "s32", "b32") for opcode in expand_opcodes("cvt.pack.sat", "s8 u8 s4 u2", "s32.b32")
    )


def _list_atomic_forms():
    for opcode in (
        *expand_opcodes("add min max", "u32 s32 u64"),
        *expand_opcodes("and or xor exch cas", "b32 b64"),
        *expand_opcodes("inc.u32 dec.u32 min.s64 cas.b16 add.f32 add.f64 add.noftz.f16 add.noftz.f16x2 add.noftz.bf16"),
    ):
        ptx_type = opcode.rpartition(".")[2]
        values, operand_count = ("{2}, {3}", 4) if "cas" in opcode else ("{2}", 3)
        for space, address_setup in (("global", "mad.wide.u32 at, t, 8, output;"), ("shared", _THREAD_SHARED_ADDRESS)):
            access = f"{space}.b{BITS[ptx_type]}"
            text = f"{address_setup} st.{access} [at], {{1}}; atom.{space}.{opcode} {{0}}, [at], {values};"
            yield f"{text} ld.{access} {{0}}, [at];", *[ptx_type] * operand_count


_THREAD_SHARED_ADDRESS = "mov.u32 r0, %tid.x; mad.lo.u32 r0, r0, 8, base; cvt.u64.u32 at, r0;"
SCALAR_FORMS = {
    text: operand_types
    for family in (_list_integer_forms, _list_float_forms, _list_conversion_forms, _list_atomic_forms)
    for text, *operand_types in family()
}
