"""Attention that a module writes out, and masks, against PyTorch."""

import math

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch.nn import functional as F

import tensorcore as tc
from tensorcore.graph.passes.pipeline import optimize_graph
from tests.graph.checking import Lambda, assert_matches, make_input
from tests.ops.images import LAYOUTS

HEAD_COUNT = 2
LENGTH = 70  # two tiles of keys
BIAS = torch.tensor(make_input(HEAD_COUNT, LENGTH, LENGTH, seed=1))
HEAD_SCALES = torch.tensor([3.0, -2.0]).view(HEAD_COUNT, 1, 1)
WINDOW_MASK = torch.where(torch.tensor(make_input(1, 3, 1, LENGTH, LENGTH, seed=2)) > 1, -100.0, 0.0)


def attend_to_shifted_windows(q, k, v):
    scores = (q * 0.25) @ k.mT + BIAS
    scores = scores.view(-1, 3, *scores.shape[1:]) + WINDOW_MASK
    return scores.flatten(0, 1).softmax(-1) @ v


def attend_with_merged_heads(q, k, v):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT) / 4
    scores = BIAS + scores.view(-1, HEAD_COUNT, LENGTH, LENGTH)
    return torch.bmm(scores.flatten(0, 1).softmax(-1), v.flatten(0, 1))


def attend_with_padding(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, k[:, :1, None, :, 0] > 0)


def attend_with_a_fully_masked_row(q, k, v):
    """A mask of the lowest float absorbs the scores, so the first query's weights are uniform."""
    mask = torch.zeros(LENGTH, 1, dtype=q.dtype).index_fill(0, torch.tensor([0]), torch.finfo(torch.float32).min)
    return F.scaled_dot_product_attention(q, k, v, mask)


FUSED = {
    "plain": lambda q, k, v: (q @ k.mT / math.sqrt(16)).softmax(-1) @ v,
    "one matrix": lambda q, k, v: (0.3 * (q[:, 0] @ k[:, 1].mT)).softmax(2) @ v[:, 0],
    "variable bias": lambda q, k, v: (q @ (k / 4).mT + v[..., :1].mT).softmax(-1) @ v,
    "einsum": lambda q, k, v: torch.einsum(
        "bhij,bhjd->bhid", (torch.einsum("bhid,bhjd->bhij", q, k) / 4 + BIAS).softmax(-1), v
    ),
    "cosine": lambda q, k, v: (F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT * HEAD_SCALES + BIAS).softmax(-1) @ v,
    "shifted windows": attend_to_shifted_windows,
    "merged heads": attend_with_merged_heads,
    "padding": attend_with_padding,
    "fully masked row": attend_with_a_fully_masked_row,
}
UNFUSED = {
    "returned weights": lambda q, k, v: (weights := (q @ k.mT / 4).softmax(-1), weights @ v),
    "another axis": lambda q, k, v: (q @ k.mT / 4).softmax(-2) @ v,
    "scaled bias": lambda q, k, v: ((q @ k.mT + BIAS) / 4).softmax(-1) @ v,
    "shared keys": lambda q, k, v: (q @ k[:, :1].mT / 4).softmax(-1) @ v,
}


def make_module(function):
    """Each item of the batch has 3 windows."""
    return Lambda(lambda self, x: function(*x.flatten(0, 1).unbind(1)))


def make_operands(batch_size):
    return make_input(batch_size, 3, 3, HEAD_COUNT, LENGTH, 16)


def list_attention_kernels(model):
    """The last kernel of each attention layer; those before it convert the input."""
    return [layer.kernels[-1] for layer in model.explain(gpu="h100").layers if layer.operation == "attention"]


@pytest.mark.parametrize("name", [*FUSED, *UNFUSED])
def test_only_whole_attention_becomes_one_kernel(name):
    model = tc.compile(make_module((FUSED | UNFUSED)[name]), make_operands(2))
    assert list_attention_kernels(model) == ["attention"] * (name in FUSED)


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("name", [*FUSED, *UNFUSED])
def test_attention_matches_pytorch(kernel_arch, name, precision):
    module = make_module((FUSED | UNFUSED)[name])
    assert_matches(tc.compile(module, make_operands(2), precision=precision), module, make_operands(3))


def test_a_mask_that_hides_nothing_is_dropped_with_its_unused_batch_indices():
    def attend(q, k, v):
        torch.arange(q.shape[0])
        return F.scaled_dot_product_attention(q, k, v, (torch.arange(LENGTH) >= 0).expand(q.shape[0], 1, LENGTH, -1))

    graph = tc.compile(make_module(attend), make_operands(2)).graph
    (attention,) = optimize_graph(graph, np.dtype(np.float16)).outputs
    assert (len(attention.inputs), graph.inputs[0].shape[0]) == (3, tc.graph.BATCH)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.uint8])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mask_input_of_any_type_and_layout(default_device, layout, dtype):
    module = Lambda(lambda self, x, mask: (x @ x.mT / 16 + mask).softmax(-1) @ x)
    mask = LAYOUTS[layout](np.random.default_rng(0).integers(0, 4, (2, HEAD_COUNT, 72, 72)).astype(dtype))
    x = make_input(2, HEAD_COUNT, 72, 16)
    assert_matches(tc.compile(module, (x, mask if dtype == np.uint8 else np.float32(mask))), module, x, mask)
