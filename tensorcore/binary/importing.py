"""Imports PyTorch modules as a `Network`."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tensorcore.binary.bits import Array
from tensorcore.binary.fold import fold_batch_norm, to_numpy
from tensorcore.binary.layers import Conv2d, FirstLayer, Layer, Linear, Normalization, OutputLayer
from tensorcore.binary.network import Network
from tensorcore.binary.probing import Activations, Prober, TorchModule, describe_mismatch
from tensorcore.ops.validation import IntOrPair, parse_int_pair


@dataclass
class _Block:
    """A convolution or a linear layer, and the modules between it and the next one."""

    name: str
    module: TorchModule
    batch_norm: TorchModule = None
    pool_size: int | None = None
    pool_first: bool = False
    has_activation: bool = False
    following_modules: list[tuple[str, TorchModule]] = field(default_factory=list)


class _BatchNormParams(NamedTuple):
    """The arguments of `fold_batch_norm`."""

    mean: Array
    variance: Array = 1
    gamma: Array = 1
    beta: Array = 0
    eps: float = 0


def from_torch(
    modules: TorchModule | list[TorchModule],
    *,
    normalize: Normalization | None = None,
    algorithm: str = "auto",
    cooperative: bool = False,
) -> Network:
    """Import a `torch.nn.Sequential`, or a list of modules in the order that they run, as it is in `eval()` mode.

    Each `Conv2d` and `Linear` keeps the signs of its weights. After it may come a batch norm, a 2×2 `MaxPool2d` and
    an activation that keeps signs, such as `Hardtanh` or your own sign module; the next layer reads those signs.
    The input is real unless such an activation comes first. `normalize` is as in `FirstLayer`.
    Each layer is checked against its modules' own `forward`, and a mismatch is a `ValueError` that names it.
    """
    from torch import nn

    blocks: list[_Block] = []
    input_modules: list[tuple[str, TorchModule]] = []
    has_real_input = True
    for name, original in _iterate_leaf_modules(modules):
        block = blocks[-1] if blocks else None
        module = _copy_for_inference(original)
        if isinstance(module, nn.Conv2d | nn.Linear):
            blocks.append(_Block(name=name, module=module))
            continue
        (block.following_modules if block else input_modules).append((name, module))
        if isinstance(module, nn.Identity | nn.Dropout | nn.Dropout2d) or _is_batch_flatten(module):
            continue
        elif (
            isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)
            and block
            and not (block.batch_norm or block.has_activation)
        ):
            block.batch_norm = module
            block.pool_first = bool(block.pool_size)
        elif _is_max_pool_2x2(module) and block and not block.pool_size:
            block.pool_size = 2
        elif not _is_sign_preserving(module):
            raise ValueError(f"cannot import module {name}, {module}, at this position in a binary network")
        elif block:
            block.has_activation = True
        else:
            has_real_input = False
    layers: dict[str, Layer] = {}
    for block in blocks:
        try:
            is_first = block is blocks[0]
            prober = Prober(block.module.weight.detach())
            if is_first:
                activations = prober.probe_input(input_modules, has_real_input)
            layers[block.name], activations = _import_block(
                block,
                prober,
                activations,
                is_real=has_real_input and is_first,
                is_last=block is blocks[-1],
                normalize=normalize,
            )
        except ValueError as error:
            raise ValueError(f"cannot import module {block.name} ({type(block.module).__name__}): {error}") from error
    return Network(layers, algorithm=algorithm, cooperative=cooperative)


def _iterate_leaf_modules(
    modules: TorchModule | list[TorchModule], prefix: str = ""
) -> Iterator[tuple[str, TorchModule]]:
    from torch import nn

    if not isinstance(modules, nn.Sequential | nn.ModuleList | list | tuple):
        raise TypeError(f"cannot tell in which order a {type(modules).__name__} runs its modules: pass them in a list")
    if isinstance(modules, nn.Sequential) and (
        getattr(modules.forward, "__func__", None) is not nn.Sequential.forward
        or modules._forward_hooks
        or modules._forward_pre_hooks
    ):
        raise ValueError(
            f"cannot import module {prefix[:-1] or type(modules).__name__}: it is a Sequential with its own forward "
            "or with forward hooks. If it only runs its modules in order, pass them in a list"
        )
    for name, module in modules._modules.items() if isinstance(modules, nn.Module) else enumerate(modules):
        if isinstance(module, nn.Sequential):
            yield from _iterate_leaf_modules(module, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", module


def _copy_for_inference(module: TorchModule) -> TorchModule:
    """Return a copy in `eval()` mode and in at least fp32, so that probing cannot change the caller's module."""
    import torch

    # deepcopy refuses non-leaf tensors, such as a pruned weight.
    attributes = (value for child in module.modules() for value in vars(child).values())
    memo = {id(value): value.detach().clone() for value in attributes if isinstance(value, torch.Tensor)}
    duplicate = copy.deepcopy(module, memo).eval()
    is_float64 = any(value.dtype == torch.float64 for value in module.state_dict().values())
    return duplicate if is_float64 else duplicate.float()


def _is_batch_flatten(module: TorchModule) -> bool:
    from torch import nn

    return isinstance(module, nn.Flatten) and (module.start_dim, module.end_dim) == (1, -1)


def _is_max_pool_2x2(module: TorchModule) -> bool:
    from torch import nn

    if not isinstance(module, nn.MaxPool2d) or module.ceil_mode:
        return False
    sizes = module.kernel_size, module.stride, module.padding, module.dilation
    return [parse_int_pair(size, "a pool's size") for size in sizes] == [(2, 2), (2, 2), (0, 0), (1, 1)]


def _is_sign_preserving(module: TorchModule) -> bool:
    """Test the module on a probe, since there is no standard class for a sign activation."""
    import torch

    if module.state_dict():
        return False
    probe = torch.tensor([-1e4, 3, -1e-3, 0, -0.5, 1e-3, -3, 1e4]).reshape(1, 2, 2, 2)
    try:
        result = module(probe.clone())
    except (RuntimeError, ValueError, IndexError):  # An activation accepts any shape.
        return False
    return bool(result.shape == probe.shape and ((result >= 0) == (probe >= 0)).all())


def _get_batch_norm_params(block: _Block) -> _BatchNormParams:
    """The layer's own bias is subtracted from the mean."""
    norm = block.batch_norm
    bias = 0 if block.module.bias is None else to_numpy(block.module.bias)
    if norm is None:
        return _BatchNormParams(mean=-bias)
    if norm.running_mean is None:
        raise ValueError("the batch norm after it keeps no running statistics")
    return _BatchNormParams(
        mean=to_numpy(norm.running_mean) - bias,
        variance=to_numpy(norm.running_var),
        gamma=to_numpy(norm.weight) if norm.affine else 1,
        beta=to_numpy(norm.bias) if norm.affine else 0,
        eps=norm.eps,
    )


def _import_block(
    block: _Block, prober: Prober, inputs: Activations, *, is_real: bool, is_last: bool, normalize: Normalization | None
) -> tuple[Layer, Activations]:
    """Return the checked layer, and the activations that the next block must be checked on."""
    module = block.module
    norm = _get_batch_norm_params(block)
    threshold = fold_batch_norm(*norm)
    options: dict[str, Any] = {}
    if module.weight.ndim == 4:
        if (module.groups, module.dilation, module.padding_mode) != (1, (1, 1), "zeros"):
            raise ValueError("it has groups, dilation, or padding other than zeros")
        options = {
            "stride": module.stride,
            "padding": _get_padding(block),
            "pool": block.pool_size,
            "pool_first": block.pool_first,
        }
    prober.check_sums(block.name, module, inputs, is_real)
    if is_last and not block.has_activation:
        if is_real or module.weight.ndim != 2:
            raise ValueError("the last layer must be followed by a sign activation, or be a Linear with ±1 inputs")
        scale = norm.gamma / np.sqrt(norm.variance + norm.eps)
        bias = norm.beta - norm.mean * scale
        prober.check_logits(module, block.following_modules, scale, bias)
        return OutputLayer(module.weight, scale, bias), inputs
    options["threshold"], outputs = prober.probe_threshold(
        module, block.following_modules, threshold, is_real, block.pool_size or 1, block.pool_first
    )
    if ((outputs.actual >= 0) != (outputs.imported > 0)).any():
        names = ", ".join(name for name, _ in block.following_modules)
        raise ValueError(f"the forward of the modules after it ({names}) differs from the imported threshold and pool")
    if is_last and not np.allclose(outputs.actual, outputs.imported, rtol=0, atol=1e-3):
        raise ValueError(f"the network's output is {describe_mismatch(outputs)}")
    if is_real:
        return FirstLayer(module.weight, normalize=normalize, **options), outputs
    return (Conv2d if module.weight.ndim == 4 else Linear)(module.weight, **options), outputs


def _get_padding(block: _Block) -> IntOrPair:
    padding = block.module.padding
    size = block.module.kernel_size
    if padding == "same" and not all(extent % 2 for extent in size):
        raise ValueError("it pads its two sides unequally")
    if padding == "same":
        return size[0] // 2, size[1] // 2
    return 0 if padding == "valid" else padding
