import functools
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorcore as tc
from tensorcore.dtypes import bfloat16
from tensorcore.kernels.attention import AttentionConfig
from tensorcore.ops.attention.attention import attention
from tensorcore.ops.attention.config import select_config
from tensorcore.ops.attention.plan import plan_attention
from tensorcore.runtime.inspection import resolve_target
from tensorcore.runtime.plan import Plan
from tensorcore.target import GPUS, make_target

exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)
hopper_only = pytest.mark.parametrize("kernel_arch", ["sm_90a"], indirect=True)
SMALL_CONFIG = AttentionConfig(tile_m=128, tile_n=32, warpgroup_count=2, stage_count=2, is_persistent=True)


def make_operands(shape, key_length, dtype=np.float16, value_dim=None, seed=0):
    rng = np.random.default_rng(seed)
    shapes = (shape, (*shape[:2], key_length, shape[3]), (*shape[:2], key_length, value_dim or shape[3]))
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def check_attention(query, key, value, *, is_causal=False, scale=None, config=None):
    """The weights and the result are each rounded once, so the error is within an ulp of `weights @ abs(value)`."""
    result = attention(query, key, value, is_causal=is_causal, scale=scale, config=config)
    q, k, v = (array.astype(np.float64) for array in (query, key, value))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    expected = weights @ v
    assert (result.shape, result.dtype) == (expected.shape, query.dtype)
    ulp = 2**-7 if query.dtype == bfloat16 else 2**-10
    assert (abs(result.astype(np.float64) - expected) <= ulp * (weights @ abs(v)) + 2**-24).all()


def check_default_tiles(query, key, value, *, is_causal=False):
    """Check the tiles for these operands, and those for a batch that fills the GPU."""
    shape = 1024, 1, query.shape[2], max(query.shape[3], value.shape[3])
    for config in None, select_config(resolve_target(None), shape, key.shape[2], is_causal):
        check_attention(query, key, value, is_causal=is_causal, config=config)


@pytest.mark.parametrize("is_causal", [True, exhaustive(False)])
@settings(max_examples=6)
@given(query_length=st.integers(1, 300), key_length=st.integers(33, 300), seed=st.integers(0, 99))
def test_any_lengths_match_the_reference(kernel_arch, is_causal, query_length, key_length, seed):
    operands = make_operands((2, 2, query_length, 32), key_length, seed=seed)
    check_attention(*operands, is_causal=is_causal, config=SMALL_CONFIG)


@hopper_only
@pytest.mark.parametrize(("head_dim", "length", "dtype"), [(128, 300, np.float16), (80, 37, bfloat16)])
def test_the_default_tiles_on_hopper(kernel_arch, head_dim, length, dtype):
    check_default_tiles(*make_operands((1, 2, length, head_dim), length, dtype))


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("head_dim", "dtype"), [(32, np.float16), (64, bfloat16), (80, np.float16), (128, np.float16)])
@pytest.mark.parametrize(("query_length", "key_length"), [(197, 197), (130, 390)])
def test_every_head_size(kernel_arch, query_length, key_length, head_dim, dtype, is_causal):
    dtype = np.float16 if kernel_arch == "sm_75" else dtype
    check_default_tiles(*make_operands((2, 1, query_length, head_dim), key_length, dtype), is_causal=is_causal)


@pytest.mark.exhaustive
@hopper_only
@pytest.mark.parametrize(("query_length", "key_length"), [(1, 1), (64, 49), (300, 256), (3, 257)])
def test_the_limits_of_a_single_key_tile(kernel_arch, query_length, key_length):
    check_default_tiles(*make_operands((1, 2, query_length, 80), key_length), is_causal=query_length > key_length)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("head_dim", "value_dim"), [(20, 7), (64, 160), (256, 256)])
def test_other_head_sizes(kernel_arch, head_dim, value_dim):
    check_attention(*make_operands((1, 2, 70, head_dim), 100, value_dim=value_dim))


@pytest.mark.exhaustive
@pytest.mark.parametrize("scale", [-0.25, 0.0, 3.0])
def test_any_scale(kernel_arch, scale):
    check_attention(*make_operands((1, 1, 70, 32), 100), is_causal=True, scale=scale, config=SMALL_CONFIG)


@pytest.mark.exhaustive
@hopper_only
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"warp_specialized": False},
        {"use_pingpong": False, "stage_count": 1},
        {"tile_m": 192, "warpgroup_count": 3, "query_stage_count": 2},
        {"tile_m": 128, "warpgroup_count": 1, "min_blocks_per_sm": 2},
    ],
    ids=str,
)
def test_a_persistent_block_takes_several_tiles(kernel_arch, changes):
    check_attention(*make_operands((30, 10, 20, 32), 100), config=replace(SMALL_CONFIG, **changes))


@hopper_only
def test_strided_and_broadcast_operands(kernel_arch):
    packed = np.random.default_rng(0).standard_normal((2, 50, 3, 4, 32)).astype(np.float16)
    query, key, value = packed.transpose(2, 0, 3, 1, 4)
    check_attention(query, key, value, is_causal=True, config=SMALL_CONFIG)
    check_attention(query[..., ::-1], key[:, :1], value[:1, :, ::-1], is_causal=True, config=SMALL_CONFIG)


@hopper_only
def test_a_nan_query_affects_only_its_row_and_infinitely_low_scores_give_zeros(kernel_arch):
    query, key, value = make_operands((1, 1, 50, 32), 50)
    key[..., 0] = 1
    query[0, 0, 3, 0] = np.nan
    query[0, 0, 4, 0] = -np.inf
    result = attention(query, key, value, is_causal=True, config=SMALL_CONFIG)[0, 0]
    assert np.isnan(result[3]).all()
    assert (result[4] == 0).all()
    assert np.isfinite(np.delete(result, 3, axis=0)).all()


@pytest.mark.parametrize(("shape", "key_length"), [((0, 2, 5, 32), 5), ((1, 2, 0, 32), 5), ((1, 2, 5, 32), 0)])
def test_empty_operands(default_device, shape, key_length):
    np.testing.assert_array_equal(attention(*make_operands(shape, key_length)), np.zeros(shape, np.float16))


@pytest.mark.exhaustive
@hopper_only
def test_a_causal_mask_starts_at_the_top_left_as_in_pytorch(kernel_arch):
    torch = pytest.importorskip("torch")
    operands = make_operands((1, 2, 40, 32), 70)
    tensors = (torch.tensor(array).float() for array in operands)
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True)
    np.testing.assert_allclose(attention(*operands, is_causal=True, config=SMALL_CONFIG), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("shapes", "dtypes", "error", "message"),
    [
        ([(2, 8, 32)] * 3, "eee", ValueError, r"shape \(batch, heads, length, head_dim\)"),
        ([(1, 1, 8, 32)] * 3, "fff", TypeError, "takes float16, bfloat16, not float32"),
        ([(1, 1, 8, 32)] * 3, "eef", TypeError, "one type, not float16, float16 and float32"),
        ([(1, 1, 8, 32), (1, 1, 8, 64), (1, 1, 8, 64)], "eee", ValueError, "one head_dim"),
        ([(1, 1, 8, 32), (1, 1, 8, 32), (1, 1, 9, 32)], "eee", ValueError, "one length"),
        ([(1, 4, 8, 32), (1, 2, 8, 32), (1, 2, 8, 32)], "eee", ValueError, "do not broadcast"),
        ([(1, 1, 8, 264)] * 3, "eee", ValueError, "head_dim must be from 1 to 256"),
    ],
)
def test_wrong_operands_are_refused(default_device, shapes, dtypes, error, message):
    with pytest.raises(error, match=message):
        attention(*map(np.zeros, shapes, dtypes))


def test_turing_refuses_bfloat16():
    with tc.simulate("t4"), pytest.raises(TypeError, match="bfloat16 needs Ampere or later"):
        attention(*make_operands((1, 1, 8, 32), 8, bfloat16))


def make_plan(gpu, shape, is_causal=False):
    plan = Plan(make_target(GPUS[gpu]))
    plan_attention(plan, *(plan.empty(shape, np.float16) for _ in range(4)), is_causal=is_causal, scale=None)
    return plan


def test_a_long_sequence_is_one_launch_with_no_workspace():
    plan = make_plan("h100", (1, 1, 2**20, 128))
    assert (len(plan.launches), len(plan.buffers)) == (1, 4)


def test_the_softmax_overlaps_the_second_product():
    inspection = tc.inspect(make_plan("h100", (4, 16, 4096, 128)).launches[0], gpu="h100")
    assert len(re.findall(r"HGMMA.*gsb0", inspection.sass)) == 4  # one commit for each product in the source
    overlapped = inspection.sass.partition("gsb0, 0x1")[2].partition("gsb0, 0x0")[0]
    assert overlapped.count("MUFU.EX2") >= 64


@pytest.mark.exhaustive
@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("head_dim", [32, 64, 80, 128])
@pytest.mark.parametrize(("length", "is_causal"), [(49, False), (197, False), (4096, False), (4096, True)])
def test_the_default_tiles_do_not_spill(gpu, head_dim, length, is_causal):
    assert tc.inspect(make_plan(gpu, (4, 16, length, head_dim), is_causal).launches[0], gpu=gpu).stack == 0
