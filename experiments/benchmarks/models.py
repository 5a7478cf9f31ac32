"""Complete networks, from images in device memory to logits."""

import math
from functools import partial

import numpy as np
import torch

import tensorcore as tc
from tensorcore.models.binary_weights import POOLED_LAYERS, WEIGHT_SHAPES, load_binary_vgg
from tensorcore.models.lenet import SHAPES as LENET_SHAPES
from tensorcore.models.lenet import LeNet
from tensorcore.models.weights import get_resnet18_shapes
from tensorcore.profiling import check

from . import peers
from .case import Case, CaseFactories, make_random
from .weights import make_random_resnet18

NETWORK_RTOLS = {"fp16": 0.01, "int8": 0.15}  # the accumulated rounding error of 20 layers
SBNN_H100_SECONDS = {1: 365e-6, 128: 1384e-6, 4096: 41.85e-3}  # SBNN's own 64-bit program, by batch size
MAX_CHECKED_IMAGE_COUNT = 128


def list_resnet_cases(rng: np.random.Generator) -> CaseFactories:
    cases: CaseFactories = {
        f"fp16, batch {batch_size}": partial(_make_resnet_case, batch_size, measure_energy=batch_size == 256)
        for batch_size in (1, 16, 256)
    }
    cases["int8 against fp16, batch 256"] = partial(_make_resnet_case, 256, precision="int8", measure_energy=True)
    return cases


def list_resnet_shape_cases(rng: np.random.Generator) -> CaseFactories:
    batch_sizes = [int(rng.integers(minimum, 3 * minimum)) for minimum in (2, 7, 22, 70)]
    image_sizes = [rng.integers(128, 385, 2).tolist() for _ in batch_sizes]
    return {
        f"fp16, batch {batch_size}, {height}×{width}": partial(_make_resnet_case, batch_size, height, width)
        for batch_size, (height, width) in zip(batch_sizes, image_sizes, strict=True)
    }


def list_binary_vgg_cases(rng: np.random.Generator) -> CaseFactories:
    cases: CaseFactories = {
        f"batch {batch_size}": partial(_make_binary_vgg_case, batch_size) for batch_size in SBNN_H100_SECONDS
    }
    return cases | {"batch 128, popcount only": partial(_make_binary_vgg_case, 128, algorithm="popcount")}


def list_lenet_cases(rng: np.random.Generator) -> CaseFactories:
    weights = {name: rng.normal(0, 0.03, shape).astype(np.float32) for name, shape in LENET_SHAPES.items()}
    return {"fp32, batch 10000": partial(_make_lenet_case, weights, 10_000)}


def count_resnet18_operations(height: int, width: int) -> int:
    """Return the operation count for one image."""
    operation_count = 0
    for name, shape in get_resnet18_shapes().items():
        if len(shape) == 4:
            output_stride = 2 if name == "conv1.weight" else shape[0] // 16
            pixel_count = math.ceil(height / output_stride) * math.ceil(width / output_stride)
            operation_count += 2 * math.prod(shape) * pixel_count
    return operation_count + 2 * 512 * 1000


def _count_binary_vgg_operations() -> int:
    """Return the operation count for one image."""
    operation_count = 0
    pixel_count = 32 * 32
    for name, shape in WEIGHT_SHAPES.items():
        operation_count += 2 * math.prod(shape) * (pixel_count if len(shape) == 4 else 1)
        if name in POOLED_LAYERS:
            pixel_count //= 4
    return operation_count


def _make_resnet_case(
    batch_size: int, height: int = 224, width: int = 224, precision: str = "fp16", measure_energy: bool = False
) -> Case:
    weights = make_random_resnet18()
    images = make_random(batch_size, 3, height, width)
    calibration = images[:64] if precision == "int8" else None
    expected = peers.ResNet18(weights, fused=False)(images)
    return Case(
        ours=partial(tc.models.resnet18(weights=weights, precision=precision, calibration=calibration), images),
        peers={"cuDNN fused": partial(peers.ResNet18(weights), images)},
        expected=expected,
        rtol=NETWORK_RTOLS["fp16"],
        checks={"ours": partial(check, expected=expected, rtol=NETWORK_RTOLS[precision])},
        operation_count=batch_size * count_resnet18_operations(height, width),
        precision=precision,
        measure_energy=measure_energy,
    )


def _make_lenet_case(weights: dict[str, np.ndarray], batch_size: int) -> Case:
    images = make_random(batch_size, 1, 28, 28, precision="fp32").sigmoid()
    tensors = {name: torch.tensor(weight, device=images.device) for name, weight in weights.items()}
    peer = partial(peers.compute_lenet_logits, tensors, images)
    return Case(
        ours=partial(LeNet(weights), images),
        peers={"PyTorch": peer},
        expected=peer(),
        operation_count=2 * batch_size * (weights["conv.weight"].size * 24 * 24 + weights["hidden.weight"].size),
        precision="fp32",
    )


def _make_binary_vgg_case(batch_size: int, **options: str) -> Case:
    weights = load_binary_vgg()
    images = make_random(batch_size, 3, 32, 32, precision="fp32")
    checked_count = min(batch_size, MAX_CHECKED_IMAGE_COUNT)
    indices = torch.linspace(batch_size - 1, 0, checked_count, device=images.device).long()
    binary_logits = peers.compute_binary_vgg_logits(weights, images[indices])
    float_logits = peers.FloatVgg(weights, fused=False)(images[indices])

    def check_binary_logits(logits: torch.Tensor) -> None:
        # A first-layer accumulator within fp32 rounding error of its threshold may flip a bit, and so change a logit.
        is_match = ((logits[indices] - binary_logits).abs() <= 1e-3).all(dim=1)
        mismatch_count = int((~is_match).sum())
        if mismatch_count > checked_count // 32:
            raise AssertionError(f"the logits of {mismatch_count} of {checked_count} images are wrong")

    return Case(
        ours=partial(tc.models.binary_vgg(weights=weights, **options), images),
        peers={"cuDNN fp16": partial(peers.FloatVgg(weights), images.half())},
        checks={
            "ours": check_binary_logits,
            "cuDNN fp16": lambda logits: check(logits[indices], float_logits, rtol=NETWORK_RTOLS["fp16"]),
        },
        operation_count=batch_size * _count_binary_vgg_operations(),
        precision="bits",
        measure_energy=batch_size == 4096,
        stored_h100_seconds={"SBNN": SBNN_H100_SECONDS[batch_size]},
    )
