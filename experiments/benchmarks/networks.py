"""Whole networks through `tc.compile` against Inductor, and depthwise and grouped layers against cuDNN."""

import copy
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import tensorcore as tc
from tensorcore.graph.model import CompiledModel

from . import case
from .case import Case, CaseFactories, count_bytes, make_random

NETWORKS = (
    "resnet18",
    "resnet50",
    "resnext50_32x4d",
    "vgg16_bn",
    "googlenet",
    "mobilenet_v2",
    "efficientnet_b0",
    "convnext_tiny",
    "vit_b_16",
)
#: Do not tune on these: they show whether a gain carries over. Two are not wholly untuned: the grouped kernel's
#: tiles of 24 filters suit RegNet, and the weight-stationary kernel's strided output suits the U-Net.
HELD_OUT_NETWORKS = ("unet", "densenet121", "regnet_y_1_6gf", "mobilenet_v3_large", "squeezenet1_1", "wide_resnet50_2")
BATCH_SIZES = (1, 128)
NETWORK_RTOL = 0.03  # the accumulated rounding error of up to 120 layers
INT8_BATCH_SIZES = (128, 256, 512, 1024, 2048)
INT8_RTOL = 0.1
SLICE_MEGABYTES = (16, 24, 32, 48)
_CALIBRATION_IMAGE_COUNT = 16
_REFERENCE_BATCH_SIZE = 128


class GroupedLayer(NamedTuple):
    channel_count: int
    image_size: int
    filter_size: int
    group_count: int
    stride: int = 1

    def __str__(self) -> str:
        groups = "depthwise" if self.group_count == self.channel_count else f"{self.group_count} groups"
        stride = f" /{self.stride}" if self.stride > 1 else ""
        return f"{groups}, {self.channel_count}×{self.image_size}², {self.filter_size}×{self.filter_size}{stride}"


GROUPED_LAYERS = (
    GroupedLayer(channel_count=144, image_size=56, filter_size=3, group_count=144),
    GroupedLayer(channel_count=96, image_size=56, filter_size=7, group_count=96),
    GroupedLayer(channel_count=672, image_size=14, filter_size=5, group_count=672),
    GroupedLayer(channel_count=128, image_size=56, filter_size=3, group_count=32),
    GroupedLayer(channel_count=512, image_size=14, filter_size=3, group_count=32),
)
_RANDOM_LAYER_COUNT = 12


class UNet(nn.Module):
    """Ronneberger, Fischer and Brox's network, with padding, batch norm and half of its channels."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512), class_count: int = 8) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(map(_make_unet_block, (3, *widths[:-1]), widths))
        self.upsamplers = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.decoders = nn.ModuleList(_make_unet_block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], class_count, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips: list[torch.Tensor] = []
        for encoder in self.encoders:
            skips.append(encoder(functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for upsampler, decoder in zip(self.upsamplers, self.decoders, strict=True):
            x = decoder(torch.cat([skips.pop(), upsampler(x)], 1))
        return self.head(x)


def list_network_cases(rng: np.random.Generator) -> CaseFactories:
    return _list_cases(NETWORKS)


def list_held_out_cases(rng: np.random.Generator) -> CaseFactories:
    return _list_cases(HELD_OUT_NETWORKS)


def list_int8_cases(rng: np.random.Generator) -> CaseFactories:
    """ResNet-50. Its images a second are the batch size over the time."""
    return {f"resnet50, batch {size}": partial(_make_int8_case, size) for size in INT8_BATCH_SIZES}


def list_slice_sweep_cases(rng: np.random.Generator) -> CaseFactories:
    """A speedup over 1 in both precisions makes that size a better `DEFAULT_SLICE_BYTES` in `graph/model.py`."""
    return {
        f"resnet50 in {precision}, batch {size}, {megabytes} MB": partial(_make_slice_case, precision, size, megabytes)
        for precision, size in (("int8", 512), ("fp16", 128))
        for megabytes in SLICE_MEGABYTES
    }


def list_grouped_cases(rng: np.random.Generator) -> CaseFactories:
    """Five fixed layers, then random ones, of which every third is grouped and the others depthwise."""
    layers = list(GROUPED_LAYERS)
    for index in range(_RANDOM_LAYER_COUNT):
        image_size = int(rng.integers(7, 65))
        is_depthwise = index % 3 > 0
        group_width = 1 if is_depthwise else int(rng.choice([4, 8, 16, 24, 32]))
        multiple = max(group_width, 8)
        channel_count = multiple * max(int(rng.uniform(4000, 10000)) // image_size // multiple, 2)
        layers.append(
            GroupedLayer(
                channel_count=channel_count,
                image_size=image_size,
                filter_size=int(rng.choice([3, 5, 7])) if is_depthwise else 3,
                group_count=channel_count // group_width,
                stride=int(rng.choice([1, 1, 2])),
            )
        )
    return {f"128 of {layer}": partial(_make_grouped_case, layer, 128) for layer in layers}


def make_network(name: str) -> nn.Module:
    """Return a network with random weights, whose batch norms keep the activations in the range of fp16."""
    from torchvision import models

    options = {"aux_logits": False, "init_weights": False} if name == "googlenet" else {}
    module = (UNet() if name == "unet" else models.get_model(name, **options)).to(case.DEVICE)
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None  # The statistics become those of the calibration batch.
            # A positive shift keeps most ReLUs linear. Otherwise a random network amplifies every rounding error.
            nn.init.constant_(layer.bias, 1)
        elif isinstance(layer, nn.Linear) and not layer.weight.any():
            layer.reset_parameters()  # ViT's head starts as zeros, which would hide any error.
    with torch.no_grad():
        module.train()(make_random(_CALIBRATION_IMAGE_COUNT, 3, 224, 224, precision="fp32"))
    return module.eval().requires_grad_(False)


def _list_cases(names: tuple[str, ...]) -> CaseFactories:
    return {f"{name}, batch {size}": partial(_make_network_case, name, size) for name in names for size in BATCH_SIZES}


def _make_unet_block(in_channels: int, out_channels: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channel_count in in_channels, out_channels:
        layers += nn.Conv2d(channel_count, out_channels, 3, padding=1), nn.BatchNorm2d(out_channels), nn.ReLU()
    return nn.Sequential(*layers)


def _make_network_case(name: str, batch_size: int) -> Case:
    """Both sides get the same fp16 module and channels-last images, and are checked against its fp32 copy."""
    torch.compiler.reset()
    module = make_network(name).half().to(memory_format=torch.channels_last)
    images = make_random(batch_size, 3, 224, 224)
    inductor = torch.compile(copy.deepcopy(module), dynamic=False, options={"freezing": True})
    return Case(
        ours=partial(tc.compile(module, images), images),
        peers={"Inductor": partial(torch.no_grad()(inductor.__call__), images)},  # Freezing needs `no_grad`.
        expected=copy.deepcopy(module).float()(images.float()),
        rtol=NETWORK_RTOL,
    )


@cache
def _compile_resnet50() -> tuple[nn.Module, dict[str, CompiledModel]]:
    module = make_network("resnet50")
    images = make_random(_CALIBRATION_IMAGE_COUNT, 3, 224, 224)
    fp16 = tc.compile(module, images.float())
    return module, {"fp16": fp16, "int8": tc.compile(fp16, precision="int8", calibration=images)}


def _make_resnet50_inputs(batch_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return images, and their logits in fp32."""
    module, _ = _compile_resnet50()
    images = make_random(batch_size, 3, 224, 224)
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        return images, torch.cat([module(batch.float()) for batch in images.split(_REFERENCE_BATCH_SIZE)])


def _make_int8_case(batch_size: int) -> Case:
    _, models = _compile_resnet50()
    images, expected = _make_resnet50_inputs(batch_size)
    return Case(
        ours=partial(models["int8"], images),
        peers={"ours in fp16": partial(models["fp16"], images)},
        expected=expected,
        rtol=INT8_RTOL,
        precision="int8",
    )


def _make_slice_case(precision: str, batch_size: int, megabytes: int) -> Case:
    graph = _compile_resnet50()[1][precision].graph
    images, expected = _make_resnet50_inputs(batch_size)
    return Case(
        ours=partial(CompiledModel(graph, precision, slice_bytes=megabytes * 10**6), images),
        peers={"unsliced": partial(CompiledModel(graph, precision, slice_bytes=None), images)},
        expected=expected,
        rtol=INT8_RTOL if precision == "int8" else NETWORK_RTOL,
        precision=precision,
    )


def _make_grouped_case(layer: GroupedLayer, batch_size: int) -> Case:
    x = make_random(batch_size, layer.channel_count, layer.image_size, layer.image_size)
    group_width = layer.channel_count // layer.group_count
    weight = make_random(layer.channel_count, group_width, layer.filter_size, layer.filter_size)
    geometry = {"stride": layer.stride, "padding": layer.filter_size // 2, "groups": layer.group_count}
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):  # no autotuning for one call
        expected = functional.conv2d(x.float(), weight.float(), **geometry)
    return Case(
        ours=partial(tc.conv2d, x, weight, **geometry),
        peers={"cuDNN": partial(functional.conv2d, x, weight, **geometry)},
        expected=expected,
        operation_count=2 * expected.numel() * weight[0].numel(),
        traffic_bytes=count_bytes(x, weight) + expected.numel() * x.element_size(),
    )
