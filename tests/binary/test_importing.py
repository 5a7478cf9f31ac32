import numpy as np
import pytest

import tensorcore as tc
from tests.binary.reference import assert_bits

torch = pytest.importorskip("torch")
nn = torch.nn


class Sign(nn.Module):
    def forward(self, x):
        return (x >= 0).to(x.dtype) * 2 - 1


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class QuantizedLinear(nn.Linear):
    """Keeps real weights, and quantizes them and its input in `forward`."""

    def __init__(self, *sizes, quantize_weight=torch.sign, quantize_input=torch.clone, bias=True):
        super().__init__(*sizes, bias=bias)
        self.quantize_weight = quantize_weight
        self.quantize_input = quantize_input

    def forward(self, x):
        return nn.functional.linear(self.quantize_input(x), self.quantize_weight(self.weight), self.bias)


def override_forward(module, function):
    """Give `module` a subclass whose forward is `function(original_forward, x)`."""
    base = type(module)
    module.__class__ = type("Custom", (base,), {"forward": lambda self, x: function(base.forward.__get__(self), x)})
    return module


def make_sequential(*modules):
    """Return a float64 Sequential with weights of ±1, and gammas of either sign and of zero."""
    torch.manual_seed(0)
    model = nn.Sequential(*modules).double().eval().requires_grad_(False)
    for name, values in model.state_dict().items():
        if values.ndim > 1:
            values.copy_(Sign()(torch.randn(values.shape)))
        elif name.endswith("running_var"):
            values.uniform_(5, 50)
        elif values.ndim:
            values.normal_()[::5] *= not name.endswith("weight")
    return model


def test_an_imported_network_matches_pytorch(default_device):
    model = make_sequential(
        nn.Sequential(nn.Conv2d(3, 33, 3, padding="same"), nn.MaxPool2d(2), nn.BatchNorm2d(33), Sign()),
        *(nn.Conv2d(33, 20, 3, padding=1, bias=False), nn.BatchNorm2d(20), nn.Hardtanh(), nn.MaxPool2d(2), Sign()),
        *(nn.Flatten(), nn.Dropout(), nn.Linear(180, 65), Sign(), nn.Linear(65, 10), nn.BatchNorm1d(10, affine=False)),
    )
    x = torch.randn(3, 3, 12, 12)
    network = tc.binary.from_torch(model)
    assert list(network.layers) == ["0.0", "1", "8", "10"]
    np.testing.assert_allclose(network(x.numpy()), model(x.double()), atol=1e-5)


def test_a_sign_at_either_end_makes_that_end_binary(default_device):
    model = make_sequential(Sign(), nn.Linear(40, 9), nn.BatchNorm1d(9), Sign())
    x = torch.randn(4, 40)
    assert_bits(tc.binary.from_torch(list(model))(x.numpy()), model(x.double()).numpy())


@pytest.mark.parametrize(
    "inserted_modules, message",
    [
        ([nn.ReLU()], "module 1, ReLU"),
        ([nn.MaxPool2d(3)], "MaxPool2d"),
        ([nn.AvgPool2d(3)], "AvgPool2d"),
        ([nn.Softmax(1)], "Softmax"),
        ([Sign(), nn.BatchNorm2d(4)], "BatchNorm2d"),
        ([nn.BatchNorm2d(4, track_running_stats=False)], "no running statistics"),
        ([Sign(), nn.Conv2d(4, 4, 3, dilation=2)], "dilation"),
        ([Sign(), nn.Conv2d(4, 4, 2, padding="same")], "unequally"),
    ],
)
def test_unsupported_modules_raise(inserted_modules, message):
    with pytest.raises(ValueError, match=message):
        tc.binary.from_torch(make_sequential(nn.Conv2d(3, 4, 3), *inserted_modules, Sign(), nn.Linear(4, 4)))


def test_a_module_with_its_own_forward_raises():
    with pytest.raises(TypeError, match="in a list"):
        tc.binary.from_torch(Sign())


def make_binary_mlp():
    torch.manual_seed(0)
    hidden = QuantizedLinear(16, 12, bias=False)
    return nn.Sequential(QuantizedLinear(8, 16), Sign(), hidden, nn.Identity(), Sign(), QuantizedLinear(12, 4))


@pytest.mark.parametrize(
    "index, make_module, message",
    [
        (0, lambda: nn.Linear(8, 16), r"0 \(Linear\): its forward"),
        (5, lambda: nn.Linear(12, 4), r"5 \(Linear\): its forward"),
        (5, lambda: QuantizedLinear(12, 4, quantize_weight=lambda w: w.sign() * 1.01), "5 .*scaled"),
        (2, lambda: QuantizedLinear(16, 12, quantize_weight=lambda w: w.sign() * (w.abs() > 0.02)), "2 .*ternary"),
        (0, lambda: QuantizedLinear(8, 16, quantize_input=Sign()), "0 .*real inputs"),
        (0, lambda: QuantizedLinear(8, 16, quantize_input=lambda x: x.clamp(-3, 3)), "0 .*real inputs"),
        (0, lambda: QuantizedLinear(8, 16, quantize_input=lambda x: (x * 128).round() / 128), "0 .*real inputs"),
        (1, nn.Hardtanh, "2 .*it reads"),
        (1, nn.LeakyReLU, "2 .*it reads"),
        (1, nn.Identity, "2 .*it reads"),
        (4, lambda: Apply(torch.sign), r"5 .*it reads 0 where the binary network has \+1"),
        (3, lambda: override_forward(nn.BatchNorm1d(12), lambda forward, x: forward(x) - 3), r"2 .*\(3, 4\)"),
        (3, lambda: override_forward(nn.Dropout(), lambda forward, x: -x), r"2 .*\(3, 4\)"),
        (3, lambda: override_forward(nn.Sequential(), lambda forward, x: x + forward(x)), "3: .*own forward"),
        (5, lambda: override_forward(QuantizedLinear(12, 4), lambda forward, x: x[:, 99]), "5 fails on a probe"),
    ],
)
def test_a_forward_that_differs_from_the_import_raises_with_the_module_name(index, make_module, message):
    model = make_binary_mlp()
    tc.binary.from_torch(model)
    model[index] = make_module()
    with pytest.raises(ValueError, match=f"module {message}"):
        tc.binary.from_torch(model)


@pytest.mark.parametrize(
    "make_modules, message",
    [
        (lambda: [Apply(torch.sign), QuantizedLinear(8, 4)], "1 .*it reads -?0 "),
        (lambda: [QuantizedLinear(8, 4, bias=False), Apply(torch.sign)], "0 .*output is 0 "),
        (lambda: [QuantizedLinear(8, 4), nn.Hardtanh()], "0 .*output is"),
        (lambda: [override_forward(nn.Flatten(), lambda _, x: x / 255), QuantizedLinear(8, 4), Sign()], "1 .*it reads"),
        (lambda: [Sign(), QuantizedLinear(8, 4), override_forward(nn.Identity(), lambda _, x: x * 2)], "1 .*scale"),
        (
            lambda: make_sequential(
                nn.Conv2d(3, 4, 3), override_forward(nn.MaxPool2d(2), lambda forward, x: -forward(-x)), Sign()
            ),
            "0 .*pool",
        ),
    ],
)
def test_inputs_outputs_and_pools_are_probed(make_modules, message):
    with pytest.raises(ValueError, match=f"module {message}"):
        tc.binary.from_torch(make_modules())


def test_a_zero_weight_under_torch_sign_raises():
    model = make_binary_mlp()
    model[2].weight.data[7, 3] = 0
    with pytest.raises(ValueError, match=r"module 2 .*zero weights"):
        tc.binary.from_torch(model)


def test_ties_match_pytorch_and_the_model_is_unchanged(default_device):
    """An odd sum is never 0, so torch.sign is exact. The batch norm's integer means tie within rounding error."""
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(64)
    norm.running_mean.copy_(torch.randint(-3, 4, (64,)) * 2 + 1)
    norm.running_var.uniform_(1, 9)
    model = nn.Sequential(
        *(Sign(), QuantizedLinear(15, 33, bias=False), nn.Hardtanh()),
        *(QuantizedLinear(33, 64, quantize_input=torch.sign, bias=False), norm, Sign(), QuantizedLinear(64, 10)),
    )
    network = tc.binary.from_torch(model)
    x = torch.randn(32, 15)
    assert norm.training and norm.num_batches_tracked == 0
    np.testing.assert_allclose(network(x.numpy()), model.eval()(x).detach(), atol=1e-5)
