"""The fastest peers of our models, built from cuDNN's fused calls, and unfused reference implementations."""

from collections.abc import Callable, Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tensorcore.models.binary_weights import HIDDEN_LAYERS, POOLED_LAYERS, BinaryVggWeights

from . import case

BATCH_NORM_EPSILON = 1e-5


def configure_pytorch() -> None:
    """Enable cuDNN's autotuning, disable tf32, and let `torch.compile` specialize on every shape."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
    torch._dynamo.config.cache_size_limit = 256


def _copy_to_device(array: np.ndarray, dtype: torch.dtype) -> Tensor:
    return case.to_channels_last(torch.tensor(array, device=case.DEVICE).to(dtype))


@cache
def _compile_max_pool() -> Callable[..., Tensor]:
    """The result is several times faster than PyTorch's eager kernel, which also writes indices."""
    return torch.compile(lambda x, *geometry: functional.max_pool2d(x, *geometry), dynamic=False)


class _PeerNetwork:
    """Runs in fp16 through cuDNN's fused calls if `fused`, and otherwise in fp32 through unfused PyTorch calls."""

    def __init__(self, fused: bool) -> None:
        self.fused = fused
        self.dtype = torch.float16 if fused else torch.float32
        self.max_pool = _compile_max_pool() if fused else functional.max_pool2d
        self.layers: dict[str, tuple[Tensor, Tensor]] = {}

    def add_layer(self, name: str, weight: np.ndarray, bias: np.ndarray) -> None:
        self.layers[name] = (_copy_to_device(weight, self.dtype), _copy_to_device(bias, self.dtype))

    def run_conv_relu(self, name: str, x: Tensor, stride: int = 1, residual: Tensor | None = None) -> Tensor:
        weight, bias = self.layers[name]
        padding = weight.shape[-1] // 2
        geometry = ((stride, stride), (padding, padding), (1, 1), 1)  # stride, padding, dilation, groups
        if not self.fused:
            y = functional.conv2d(x, weight, bias, *geometry)
            return torch.relu(y if residual is None else y + residual)
        if residual is None:
            return torch.cudnn_convolution_relu(x, weight, bias, *geometry)
        return torch.cudnn_convolution_add_relu(x, weight, residual, 1.0, bias, *geometry)


class ResNet18(_PeerNetwork):
    """ResNet-18 from a state dict of NumPy arrays, with batch norm folded, for batches of channels-last images."""

    def __init__(self, tensors: Mapping[str, np.ndarray], *, fused: bool = True) -> None:
        super().__init__(fused)
        folded = {}
        for conv in (name.removesuffix(".weight") for name, tensor in tensors.items() if tensor.ndim == 4):
            norm = conv.replace("conv", "bn").replace("downsample.0", "downsample.1")
            scale = tensors[f"{norm}.weight"] / np.sqrt(tensors[f"{norm}.running_var"] + BATCH_NORM_EPSILON)
            bias = tensors[f"{norm}.bias"] - tensors[f"{norm}.running_mean"] * scale
            folded[conv] = tensors[f"{conv}.weight"] * scale[:, None, None, None], bias
        for conv, (weight, bias) in folded.items():
            # The bias of a projection shortcut is folded into the bias of conv2, which saves a kernel.
            shortcut = folded.get(conv.replace("conv2", "downsample.0")) if conv.endswith("conv2") else None
            self.add_layer(conv, weight, bias + shortcut[1] if shortcut else bias)
        self.add_layer("fc", tensors["fc.weight"], tensors["fc.bias"])

    def __call__(self, images: Tensor) -> Tensor:
        x = self.max_pool(self.run_conv_relu("conv1", images.to(self.dtype), stride=2), 3, 2, 1)
        for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
            downsample = self.layers.get(f"{block}.downsample.0")
            residual = functional.conv2d(x, downsample[0], stride=2) if downsample else x
            x = self.run_conv_relu(f"{block}.conv1", x, stride=2 if downsample else 1)
            x = self.run_conv_relu(f"{block}.conv2", x, residual=residual)
        return functional.linear(x.mean((2, 3)), *self.layers["fc"])


class FloatVgg(_PeerNetwork):
    """A floating-point ReLU network with the layer shapes of the binary VGG."""

    def __init__(self, binary_weights: BinaryVggWeights, *, fused: bool = True) -> None:
        super().__init__(fused)
        for name, signs in binary_weights.weights.items():
            self.add_layer(name, signs * np.sqrt(2 / signs[0].size), np.zeros(len(signs)))

    def __call__(self, images: Tensor) -> Tensor:
        x = images.to(self.dtype)
        for name in HIDDEN_LAYERS:
            if name.startswith("conv"):
                x = (
                    self.max_pool(self.run_conv_relu(name, x), 2, 2, 0)
                    if name in POOLED_LAYERS
                    else self.run_conv_relu(name, x)
                )
            else:
                x = run_linear_relu(_flatten_nhwc(x), *self.layers[name])
        return functional.linear(x, *self.layers["output"])


def run_linear_relu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """cuBLASLt's GEMM with the bias and ReLU in its epilogue."""
    return torch._addmm_activation(bias, x, weight.T)


def compute_lenet_logits(tensors: Mapping[str, Tensor], images: Tensor) -> Tensor:
    """The max-pool precedes the monotonic tanh, which gives the same result with a quarter of the tanh calls."""
    x = functional.max_pool2d(functional.conv2d(images, tensors["conv.weight"]), 2).tanh().flatten(1)
    x = functional.linear(x, tensors["hidden.weight"], tensors["hidden.bias"]).tanh()
    return functional.linear(x, tensors["output.weight"], tensors["output.bias"])


def compute_binary_vgg_logits(binary_weights: BinaryVggWeights, images: Tensor) -> Tensor:
    """The reference implementation of the binary VGG, in float64, on normalized images."""
    x = images.double()
    for name in HIDDEN_LAYERS:
        weight = _copy_to_device(binary_weights.weights[name], torch.float64)
        threshold = _copy_to_device(binary_weights.thresholds[name], torch.float64)
        if weight.ndim == 4:
            x = (functional.conv2d(x, weight, padding=1) >= threshold[:, None, None]).double() * 2 - 1
        else:
            x = (_flatten_nhwc(x) @ weight.T >= threshold).double() * 2 - 1
        x = functional.max_pool2d(x, 2) if name in POOLED_LAYERS else x
    weight = _copy_to_device(binary_weights.weights["output"], torch.float64)
    scale = _copy_to_device(binary_weights.scale, torch.float64)
    bias = _copy_to_device(binary_weights.bias, torch.float64)
    return x @ weight.T * scale + bias


def _flatten_nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(1) if x.ndim == 4 else x
