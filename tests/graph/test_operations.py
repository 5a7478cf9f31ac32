"""Each supported operation against PyTorch, in fp32 so that the tolerance is tight."""

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional as F

import tensorcore as tc
from tests.graph.checking import Lambda, assert_matches, check_module, make_input
from tests.ops.images import LAYOUTS

pytestmark = [pytest.mark.exhaustive, pytest.mark.usefixtures("default_device")]


def assign_slices(x):
    y = x * 2
    y[:, 1:3] = x[:, :2]
    y[:, :, 0] += 1
    return y


def modify_view(x):
    y = x + 1
    y.transpose(1, 2).relu_()
    return y


#: Functions of (2, 8, 6, 7) images.
FUNCTIONS = {
    "activations": lambda x: (
        F.mish(x) + F.leaky_relu(x, 0.1) + F.hardswish(x) + F.gelu(x, approximate="tanh") + F.elu(x)
    ),
    "more activations": lambda x: F.softplus(x, 2, 1) + F.selu(x) + F.hardtanh(x, -1, 2) + x * x.sigmoid(),
    "math": lambda x: (x.abs() + 1).log().sqrt() + x.exp() ** 0.3 - x.erf() / (x**2 + 1).rsqrt() + (2 - x).floor(),
    "trigonometry": lambda x: (x * 50).sin() + x.cos(),
    "local response norm": lambda x: F.local_response_norm(x, 4, alpha=0.5),
    "windows": lambda x: (x.unfold(2, 3, 2), x.unfold(-1, 2, 2).unfold(1, 4, 1)),
    "im2col": lambda x: (F.unfold(x, (2, 3), (2, 1), (1, 2), (1, 3)), F.unfold(x[:, :2], 2, stride=2)),
    "col2im": lambda x: (
        F.fold(x.flatten(2), (12, 14), 2, stride=2),
        F.fold(x.flatten(2), (6, 19), (2, 4), (2, 1), (1, 2), (1, 3)),
    ),
    "empty slices": lambda x: torch.cat([x[:, :, :0], x * 2, x[:, :, 6:]], 2),
    "comparisons": lambda x: (
        torch.where((x > 0) & ~(x >= 1) | (x == 2), x, -x.sign()).masked_fill(x < -1, 3) + (x != 0)
    ),
    "alpha": lambda x: torch.add(x, x[:1, :1, :1], alpha=2) - torch.sub(x, 1, alpha=3).clamp(max=0.5),
    "reductions": lambda x: (x.sum(1), x.amax((2, 3)), x.min(3)[0], x.mean((1, 3), True), x.norm(dim=2), x.mean()),
    "variance": lambda x: (x.var((2, 3), unbiased=False), x.std(1), F.normalize(x, dim=1)),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(-1), x.flatten(1).softmax(1)),
    "norms": lambda x: (F.group_norm(x, 2), F.instance_norm(x), F.layer_norm(x, (6, 7)), F.rms_norm(x, (7,), eps=1e-3)),
    "pools": lambda x: (F.max_pool2d(x, 3, 2, ceil_mode=True), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)),
    "adaptive pools": lambda x: (
        F.adaptive_avg_pool2d(x, (4, 9)),
        F.adaptive_max_pool2d(x, 3),
        F.adaptive_max_pool2d(x, 1),
    ),
    "1-D pools": lambda x: (
        F.max_pool1d(x.flatten(2), 3, 2, 1),
        F.adaptive_avg_pool1d(x.flatten(2), 5),
        F.avg_pool1d(x[:, 0], 2),
    ),
    "nearest": lambda x: (
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, (11, 3), mode="nearest-exact"),
        F.interpolate(x, scale_factor=1.6),
    ),
    "bilinear": lambda x: [F.interpolate(x, (13, 4), mode="bilinear", align_corners=flag) for flag in (False, True)],
    "bicubic": lambda x: F.interpolate(x, scale_factor=1.5, mode="bicubic"),
    "padding": lambda x: [F.pad(x, (2, 1, 0, 3), mode) for mode in ("constant", "reflect", "replicate", "circular")],
    "cropping": lambda x: (F.pad(x, (-1, 2, 0, 0, 1, -3), value=-2.5), F.pad(x, (-1, 2, 1, -2), "reflect")),
    "indexing": lambda x: (x.flip(1, 3), x.roll((2, -1), (1, 2)), x[:, [3, 0, -1]], x[..., 1::3], x[:, -1]),
    "splitting": lambda x: (*x.chunk(3, 1), *x.split([2, 5], 3), torch.stack(x.unbind(2)[:2], -1), x.narrow(1, -3, 2)),
    "shuffles": lambda x: (
        F.pixel_shuffle(x, 2),
        F.pixel_unshuffle(x[..., :6], 3),
        F.channel_shuffle(x, 2),
        x.repeat(1, 1, 2, 1),
    ),
    "views": lambda x: (x.permute(3, 0, 2, 1).reshape(-1, 12).t(), x.mT.reshape(-1, 8, 6, 7).transpose(1, 3), x, x),
    "products": lambda x: (x @ x.mT, x.flatten(2) @ x.flatten(2)[:, :1].mT, torch.einsum("nchw,ndhw->ncd", x, x)),
    "attention": lambda x: (
        F.scaled_dot_product_attention(x, x, x, is_causal=True),
        F.scaled_dot_product_attention(x[:, 0], x[:, 1], x[:, 2], scale=0.3),
    ),
    "masked attention": lambda x: F.scaled_dot_product_attention(
        x, x[:, :2], x[:, 2:4], x[:, :1, :, :6] > 0.8, enable_gqa=True
    ),
    "assignment": assign_slices,
    "in-place view": modify_view,
    "factories": lambda x: torch.cat([x, x.new_ones(x.shape[0], 1, 6, 7), torch.zeros_like(x)], 1) + torch.arange(7),
}
LAYERS = {
    "same padding": lambda: nn.Conv2d(8, 4, (2, 4), padding="same", dilation=(3, 1)),
    "reflected padding": lambda: nn.Conv2d(8, 4, 3, padding=1, padding_mode="reflect"),
    "transposed": lambda: nn.ConvTranspose2d(8, 4, 3, 2, 1, 1),
    "irregular transposed": lambda: nn.ConvTranspose2d(8, 6, (4, 1), (2, 3), (3, 0), (1, 2), groups=2, dilation=(2, 1)),
    "1-D convolutions": lambda: nn.Sequential(
        nn.Flatten(2), nn.Conv1d(8, 4, 3, 2, 1), nn.BatchNorm1d(4), nn.ConvTranspose1d(4, 2, 3, 2)
    ),
    "PReLU and group norm": lambda: nn.Sequential(nn.PReLU(8), nn.GroupNorm(4, 8), nn.Dropout()),
    "classifier": lambda: nn.Sequential(
        nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Linear(5, 3)
    ),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", [*FUNCTIONS, *LAYERS])
def test_operation_matches_pytorch(name):
    module = Lambda(lambda self, x: self.layer(x), layer=FUNCTIONS.get(name) or LAYERS[name]())
    x = make_input(2, 8, 6, 7)
    model = check_module(module, x, precision="fp32")
    assert_matches(model, module, LAYOUTS["channels last"](x))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_transformer_layer_with_a_padding_mask(kernel_arch, precision):
    layer = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True, norm_first=True)
    module = Lambda(lambda self, x, mask: self.layer(x, src_key_padding_mask=mask), layer=layer)
    mask = np.arange(11) >= np.array([[11], [4], [7]])
    model = tc.compile(module, (make_input(1, 11, 32), mask[:1]), precision=precision)
    assert_matches(model, module, make_input(3, 11, 32), mask)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize(
    ("channel_count", "group_count", "size", "stride"),
    [
        (3, 1, 3, 2),
        (8, 1, 5, 1),
        (64, 1, 3, 1),
        (32, 1, 1, 1),
        (32, 1, 3, 2),
        (16, 16, 5, 2),
        (32, 4, 3, 2),
        (6, 2, 2, 1),
    ],
)
def test_asymmetric_zero_padding_in_each_kernel(kernel_arch, precision, channel_count, group_count, size, stride):
    conv = nn.Conv2d(channel_count, channel_count if group_count > 1 else 64, size, stride, groups=group_count)
    module = Lambda(lambda self, x: self.conv(F.pad(x, (0, 1, 1, 3))), conv=conv)
    x = LAYOUTS["channels last"](make_input(2, channel_count, 12, 18))
    assert "gather" not in str(check_module(module, x, precision=precision).explain(x))


def test_a_long_reduction_is_split_between_blocks():
    module = Lambda(lambda self, x: (x.mean((2, 3)), x.amin((2, 3)), x.flatten(2).norm(dim=2)))
    model = check_module(module, LAYOUTS["channels last"](make_input(1, 16, 61, 47) + 1), precision="fp32")
    assert model.explain(LAYOUTS["channels last"](make_input(1, 16, 61, 47))).layers[0].kernels == ("reduction",) * 2


def test_uint8_images_are_normalized_in_the_model():
    module = Lambda(lambda self, x: self.conv(x.to(self.conv.weight.dtype) / 255 - 0.5), conv=nn.Conv2d(3, 8, 16, 16))
    check_module(module, np.random.default_rng(0).integers(0, 256, (2, 3, 32, 35), np.uint8))
