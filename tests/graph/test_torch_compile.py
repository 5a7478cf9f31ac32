"""The `torch.compile` backend, and the operations as custom ops."""

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import tensorcore as tc
from tensorcore.graph.model import CompiledModel
from tensorcore.graph.pytorch.backend import compile_graph_module
from tests.graph.checking import Lambda

pytestmark = pytest.mark.exhaustive


@pytest.fixture
def device(default_device, on_gpu, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield "cuda" if on_gpu else "cpu"


@pytest.fixture
def called_models(monkeypatch):
    models = []
    call_model = CompiledModel.__call__
    monkeypatch.setattr(
        CompiledModel, "__call__", lambda self, *inputs: models.append(self) or call_model(self, *inputs)
    )
    return models


def make_module(device):
    def forward(self, x):
        y = self.norm(self.conv(x)).relu_()
        values, indices = y.max(1)
        return y.cumsum(2).view(x.shape[0], -1) * 2 + values.sum() + indices.sum(), y.flatten(1)

    return Lambda(forward, conv=nn.Conv2d(8, 8, 1), norm=nn.BatchNorm2d(8)).to(device)


def test_unsupported_nodes_are_left_to_pytorch_and_logged(device, called_models, caplog):
    module = nn.Sequential(nn.Sequential(make_module(device)))
    compiled = torch.compile(module, backend=compile_graph_module)
    for batch_size in 2, 3:
        x = torch.randn(batch_size, 8, 4, 4, device=device)
        torch.testing.assert_close(compiled(x), module(x), rtol=1e-5, atol=1e-4)
    assert "aten.cumsum in module '0.0'" in caplog.text
    assert "aten.conv2d" not in caplog.text
    assert {model.precision for model in called_models} == {"fp32"}
    assert called_models[0].explain().layers[0].operation == "conv2d 1×1 + relu"


@pytest.mark.parametrize("get_view", [torch.Tensor.detach, lambda weight: weight.data], ids=["detach", "data"])
def test_changed_weights_are_folded_again(device, called_models, get_view):
    module = nn.Sequential(nn.Linear(16, 16), nn.ReLU()).eval().to(device, torch.float16)
    compiled = torch.compile(module, backend=compile_graph_module)
    x = torch.randn(4, 16, device=device, dtype=torch.float16)
    compiled(x)
    compiled(x)
    get_view(module[0].weight).neg_()
    torch.testing.assert_close(compiled(x), module(x))
    assert called_models[0] is called_models[1] is not called_models[2]
    assert called_models[2].precision == "fp16"


@pytest.mark.parametrize(("is_norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_a_transformer_layer_is_one_model(device, called_models, caplog, is_norm_first, activation):
    layer = nn.TransformerEncoderLayer(16, 2, 24, activation=activation, batch_first=True, norm_first=is_norm_first)
    for parameter in layer.parameters():
        parameter.normal_(std=0.3)
    x = torch.randn(2, 5, 16, device=device)
    result = torch.compile(layer.to(device).eval(), backend=compile_graph_module)(x)
    torch.testing.assert_close(result, layer.double()(x.double()).float())
    assert len(called_models) == 1
    assert "Left to PyTorch" not in caplog.text


def test_training_is_left_to_pytorch(device, called_models, caplog):
    module = nn.BatchNorm1d(4).to(device)
    compiled = torch.compile(module, backend=compile_graph_module)
    compiled(torch.randn(3, 4, device=device))
    with torch.enable_grad():
        assert compiled(torch.randn(3, 4, device=device)).requires_grad
    assert (module.num_batches_tracked.item(), called_models) == (2, [])
    assert "training mode" in caplog.text
    assert "gradients" in caplog.text


def call_operations(self, x, weight):
    y = tc.conv2d(x, weight, padding=1, activation="relu") + tc.conv2d(x, weight, padding="same")
    y = tc.max_pool2d(y, 2) - tc.avg_pool2d(y, (2, 2))
    y = tc.batch_norm(y, weight[:, 0, 0, 0], weight[:, 0, 0, 1].abs() + 1)
    rows = tc.layer_norm(y.flatten(1), 32)
    heads = rows.view(1, 1, 2, 32)
    return tc.linear(rows, rows, out_dtype=torch.float32), tc.matmul(rows, rows.T), tc.attention(heads, heads, heads)


def test_operations_are_traced_as_custom_ops(device):
    module = Lambda(call_operations)
    inputs = tuple(
        torch.randn(shape, device=device).half().permute(0, 3, 1, 2) for shape in ((2, 4, 4, 8), (8, 3, 3, 8))
    )
    expected = module(*inputs)
    torch.testing.assert_close(
        torch.compile(module, backend="aot_eager", fullgraph=True)(*inputs), expected, rtol=0, atol=0
    )
    program = torch.export.export(module, inputs)
    assert sum(str(node.target).startswith("tensorcore.") for node in program.graph.nodes) == 9
    torch.testing.assert_close(program.module()(*inputs), expected, rtol=0, atol=0)


def test_a_call_that_no_custom_op_can_hold_runs_outside_the_graph(device):
    x = torch.randn(1, 2, 4, 4, device=device)
    compiled = torch.compile(lambda x: tc.max_pool2d(x + 1, 2, return_indices=True), backend="eager")
    torch.testing.assert_close(compiled(x), nn.functional.max_pool2d(x + 1, 2, return_indices=True))
