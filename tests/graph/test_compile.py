"""What `tc.compile` accepts and refuses, and the batch sizes for which its result is valid."""

import collections
import dataclasses
import functools
import pickle

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import tensorcore as tc
from tensorcore.graph import BATCH, UnsupportedOperationError
from tests.graph.checking import Lambda, assert_matches, check_module, make_input

EXAMPLE = make_input(2, 8)


def compile_function(function, example=EXAMPLE):
    return tc.compile(Lambda(lambda self, x: function(x)), example)


def get_batch_sizes(model):
    return model.graph.min_batch_size, model.graph.max_batch_size


def test_the_batch_size_changes_between_calls(default_device):
    module = Lambda(lambda self, x: (x * self.scale).view(x.shape[0], 2, 4), scale=nn.Parameter(torch.rand(8)))
    model = check_module(module, make_input(1, 8))
    assert_matches(model, module, make_input(5, 8))
    assert model(make_input(0, 8)).shape == (0, 2, 4)
    with pytest.raises(ValueError, match=r"shape \(2, 9\), and the model was compiled for \(BATCH, 8\)"):
        model(make_input(2, 9))
    with pytest.raises(TypeError, match="int32"):
        model(np.zeros((2, 8), np.int32))
    with pytest.raises(TypeError, match="takes 1 arrays, not 2"):
        model(EXAMPLE, EXAMPLE)


@pytest.mark.parametrize(
    ("function", "batch_size", "expected"),
    [
        (lambda x: x + 1 if x.shape[0] > 3 else x, 2, (1, 3)),
        (lambda x: x + 1 if x.shape[0] == 1 else x, 2, (2, 2**31 - 1)),
        (lambda x: x + 1 if x.shape[0] % 2 else x, 4, (4, 4)),
        (lambda x: x.squeeze() + 1, 2, (2, 2**31 - 1)),
        (lambda x: x + torch.arange(8.0).expand(x.shape[0], 8).squeeze().softmax(0), 2, (2, 2**31 - 1)),
    ],
)
def test_a_branch_on_the_batch_size_limits_it(function, batch_size, expected):
    model = compile_function(function, make_input(batch_size, 8))
    assert get_batch_sizes(model) == expected
    with pytest.raises(ValueError, match="valid for batch sizes"):
        model.explain(make_input(1 if expected[0] > 1 else expected[1] + 1, 8))


@pytest.mark.parametrize(
    ("function", "batch_size"),
    [
        (lambda x: x / x.shape[0], 3),
        (lambda x: x[1:] + 1, 3),
        (lambda x: x.squeeze(), 1),
        (lambda x: x.view(8), 1),
        (lambda x: x + torch.ones(x.shape).cumsum(1), 3),
    ],
)
def test_any_other_dependence_fixes_the_batch_size(function, batch_size):
    assert compile_function(function, make_input(batch_size, 8)).graph.inputs[0].shape == (batch_size, 8)


def test_a_layer_on_a_repeated_constant_allows_a_batch_of_one():
    module = Lambda(lambda self, x: x + self.layer(torch.ones(1, 4).repeat(x.shape[0], 1)), layer=nn.Linear(4, 8))
    assert get_batch_sizes(tc.compile(module, make_input(1, 8))) == (1, 2**31 - 1)


def test_a_constant_that_is_cast_to_the_inputs_type_is_still_folded():
    model = compile_function(lambda x: x + torch.arange(8).type_as(x).cumsum(0))
    assert [node.array.tolist() for node in model.graph.list_nodes() if node.array is not None] == [
        np.arange(8).cumsum().tolist()
    ]


def test_an_empty_tensor_is_refused_except_in_a_concatenation():
    assert compile_function(lambda x: torch.cat([x[:, :0], x], 1)).graph.outputs[0].shape == (BATCH, 8)
    with pytest.raises(UnsupportedOperationError, match="empty"):
        compile_function(lambda x: x + x[:, :0].sum(1, keepdim=True))


def test_reading_data_is_a_detach_and_assigning_it_is_refused(default_device):
    def assign_data(x):
        y = x * 2
        y.data = y.data.sign()
        return y

    module = Lambda(lambda self, x: x * self.scale.data + x.data.relu(), scale=nn.Parameter(torch.rand(8)))
    check_module(module, EXAMPLE)
    assert not (module._forward_hooks or module._forward_pre_hooks)
    with pytest.raises(ValueError, match=r"assigns to a tensor's `\.data`"):
        compile_function(assign_data)


def test_an_exported_program_keeps_its_own_batch_sizes():
    module = nn.Linear(8, 4).eval()
    examples = (torch.tensor(EXAMPLE),)
    assert tc.compile(torch.export.export(module, examples)).graph.inputs[0].shape == (2, 8)
    program = torch.export.export(module, examples, dynamic_shapes=({0: torch.export.Dim("batch", max=64)},))
    model = tc.compile(program, make_input(7, 8))
    assert (model.graph.inputs[0].shape, get_batch_sizes(model)) == ((BATCH, 8), (1, 64))
    with pytest.raises(ValueError, match="not exported for"):
        tc.compile(program, make_input(65, 8))


def test_results_keep_their_nesting_and_dtype_and_share_no_memory(default_device):
    pair = collections.namedtuple("Pair", "first second")
    model = compile_function(lambda x: {"pair": pair(x, x), "rest": [None, (x.half(),)]})
    result = model(EXAMPLE)
    np.testing.assert_array_equal(result["pair"].second, EXAMPLE)
    assert not np.shares_memory(*result["pair"])
    assert result["rest"][0] is None
    np.testing.assert_array_equal(result["rest"][1][0], EXAMPLE.astype(np.float16), strict=True)


@dataclasses.dataclass
class ClassifierOutput:
    loss: torch.Tensor | None
    logits: torch.Tensor
    hidden_states: tuple[torch.Tensor, ...]


torch.export.register_dataclass(ClassifierOutput)


def test_a_dataclass_of_results_is_read_by_attribute_name_and_position(default_device):
    model = compile_function(lambda x: ClassifierOutput(loss=None, logits=x, hidden_states=(x.half(),)))
    result = pickle.loads(pickle.dumps(model))(EXAMPLE)
    assert result.loss is None
    assert list(result) == ["logits", "hidden_states"]
    assert result.logits is result["logits"] is result[0]
    np.testing.assert_array_equal(result.logits, EXAMPLE)
    np.testing.assert_array_equal(result.hidden_states[0], EXAMPLE.astype(np.float16), strict=True)


def add_cached_positions(self, x):
    if getattr(self, "shape", None) != x.shape:
        self.shape = x.shape
        self.positions = torch.arange(8.0)
    self.last_input = x
    return x + self.positions


def test_attributes_that_a_trace_assigns_do_not_stay_in_the_module(default_device):
    module = Lambda(add_cached_positions)
    model = tc.compile(module, EXAMPLE)
    assert vars(module).keys() == vars(Lambda(add_cached_positions)).keys()
    assert_matches(model, module, make_input(3, 8))


@functools.lru_cache
def get_positions(length):
    return torch.arange(float(length))


def test_a_cached_function_keeps_no_tensor_of_a_trace(default_device):
    check_module(Lambda(lambda self, x: x + get_positions(8)), make_input(1, 8))


class Difference(nn.Module):
    def forward(self, pixel_values, mean=0, scale=1):
        return (pixel_values - mean) * scale


def test_inputs_have_the_names_of_the_modules_parameters(default_device):
    inputs = {"mean": make_input(2, 8, seed=1), "pixel_values": EXAMPLE}
    model = pickle.loads(pickle.dumps(tc.compile(Difference().eval(), inputs)))
    np.testing.assert_array_equal(model(**inputs), EXAMPLE - inputs["mean"])
    with pytest.raises(TypeError, match=r"remaining inputs are \['mean'\], not \['scale'\]"):
        model(EXAMPLE, scale=EXAMPLE)
    with pytest.raises(TypeError, match="inputs scale are not among `forward`'s first"):
        tc.compile(Difference().eval(), {"pixel_values": EXAMPLE, "scale": EXAMPLE})
    with pytest.raises(TypeError, match="input 'mean' is int64"):
        tc.compile(Difference().eval(), (EXAMPLE, np.zeros((2, 8), np.int64)))
    with pytest.raises(TypeError, match="one array, not a float"):
        tc.compile(Difference().eval(), (EXAMPLE, 0.5))


def subtract_previous_input(self, x):
    previous = getattr(self, "state", x)
    self.state = x
    return x - previous


def multiply_by_call_count(self, x):
    self.state = getattr(self, "state", 0) + 1
    return x * self.state


@pytest.mark.parametrize("function", [subtract_previous_input, multiply_by_call_count])
def test_state_between_calls_is_refused(function):
    with pytest.raises(UnsupportedOperationError, match=r"previous call, which assigns 0\.state"):
        tc.compile(nn.Sequential(Lambda(function)).eval(), EXAMPLE)


def test_the_weights_are_copied():
    module = nn.Linear(8, 4).eval()
    model = tc.compile(module, EXAMPLE)
    module.weight.data.zero_()
    assert all(node.array.all() for node in model.graph.list_nodes() if node.array is not None)


def test_an_unsupported_operation_is_refused_by_name_and_module():
    module = nn.Sequential(nn.ReLU(), nn.Sequential(Lambda(lambda self, x: x.cumsum(1)))).eval()
    with pytest.raises(UnsupportedOperationError, match=r"aten\.cumsum in module '1\.0'"):
        tc.compile(module, EXAMPLE)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: nn.functional.dropout(x, training=True), "training mode"),
        (lambda x: x + torch.rand(8), "aten.rand"),
        (lambda x: x.relu_(), "modifies"),
        (lambda x: x > 0, "returns torch.bool"),
        (lambda x: x.max(1)[1].float(), "aten.max"),
        (lambda x: x.int().float(), "torch.int32"),
        (lambda x: ((x > 0) + (x > 1)).float(), "torch.bool"),
        (lambda x: x[:, torch.arange(8) > 2], "aten.index"),
    ],
)
def test_what_a_graph_cannot_express_is_refused(function, message):
    with pytest.raises(UnsupportedOperationError, match=message):
        compile_function(function)


def test_an_unused_operation_is_skipped_unless_it_may_modify_a_tensor(default_device):
    def modify_in_a_subgraph(x):
        y = x * 2
        with torch.enable_grad():
            y.add_(1)
        return y

    assert len(compile_function(lambda x: (x.cumsum(1), x + 1)[1]).graph.list_nodes()) == 3
    np.testing.assert_array_equal(compile_function(modify_in_a_subgraph)(EXAMPLE), EXAMPLE * 2 + 1)


def test_training_mode_is_refused_with_the_module():
    module = nn.Sequential(nn.ReLU(), nn.Dropout()).eval()
    module[1].train()
    with pytest.raises(ValueError, match="module '1' is in training mode"):
        tc.compile(module, EXAMPLE)


def test_a_branch_on_the_data_is_refused():
    with pytest.raises(ValueError, match=r"cannot trace the module at .*test_compile\.py:\d+"):
        compile_function(lambda x: x if x.sum() > 0 else -x)


def test_weights_that_overflow_the_precision_are_refused():
    module = Lambda(lambda self, x: self.layer(x) * 1e7, layer=nn.Linear(8, 4))
    with pytest.raises(ValueError, match=r"layer 'layer'.* overflows float16"):
        tc.compile(module, EXAMPLE)
    assert tc.compile(module, EXAMPLE, precision="bf16").precision == "bf16"
    with pytest.raises(ValueError, match="precision must be"):
        tc.compile(module, EXAMPLE, precision="int4")


def test_cpu_tensors_work_on_the_simulator():
    module = Lambda(lambda self, x: x * self.scale, scale=nn.Parameter(torch.rand(8)))
    x = torch.tensor(EXAMPLE)
    with tc.simulate():
        torch.testing.assert_close(tc.compile(module, x)(x), module(x), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_profile_names_each_layer():
    model = tc.compile(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)).eval(), EXAMPLE)
    assert [name for name, seconds in model.profile(torch.tensor(EXAMPLE).cuda()) if seconds > 0] == ["0", "2"]
