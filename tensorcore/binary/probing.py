"""Runs the modules that `from_torch` imports on probe inputs, and compares them with the imported arithmetic.

The input size is unknown, so the check is by induction. A layer's own `forward` must give the sums of signs for every
activation that the previous modules produced. The modules after it must then give the imported result for those sums.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorcore.binary.fold import Threshold, to_numpy

_RELATIVE_TOLERANCE = 1e-5
_PROBE_BATCH_SIZE = 16

#: PyTorch is imported only when `from_torch` is called.
type TorchModule = Any
type TorchTensor = Any
type NamedModules = Sequence[tuple[str, TorchModule]]


class Activations(NamedTuple):
    """Flat arrays of values that PyTorch passes to the next layer, and of what the imported layer reads instead."""

    actual: np.ndarray
    imported: np.ndarray


class Prober:
    """Probes modules that are on the device, and of the dtype, of the tensor `weight`."""

    def __init__(self, weight: TorchTensor) -> None:
        self._weight = weight
        self._rng = np.random.default_rng(0)

    def probe_input(self, modules: NamedModules, is_real: bool) -> Activations:
        """Run the modules before the first layer on zeros and on values of many magnitudes."""
        # Eight significant bits are exact in tf32 too.
        values = self._rng.integers(-255, 256, (16, 1, 8, 8)) * 2.0 ** self._rng.integers(-16, 1, (16, 1, 8, 8))
        values[0, 0, :2] = [[0.0], [-0.0]]
        actual = self._run_modules(modules, values, values.size)
        return Activations(actual=actual, imported=(values if is_real else _to_signs(values >= 0)).ravel())

    def check_sums(self, name: str, module: TorchModule, inputs: Activations, is_real: bool) -> None:
        """Check that a `Linear` or `Conv2d` gives its bias plus the product of `inputs` and its weights' signs."""
        from torch import from_numpy
        from torch.nn import functional

        weight = from_numpy(_to_signs(to_numpy(module.weight) >= 0))
        bias = None if module.bias is None else from_numpy(to_numpy(module.bias))
        if weight.ndim == 4:
            shape = [weight.shape[1], *np.add(module.kernel_size, module.stride)]
            apply_layer = functional.conv2d
            options = [module.stride, module.padding]
        else:
            shape = [weight.shape[1]]
            apply_layer = functional.linear
            options = []
        # Sorting gives each row one magnitude, so the tolerance of large inputs cannot hide errors in small ones.
        row_size = int(np.prod(shape))
        batch_size = max(_PROBE_BATCH_SIZE, -(-inputs.actual.size // row_size))
        order = np.argsort(np.abs(inputs.actual))
        indices = order[np.arange(batch_size * row_size) * order.size // (batch_size * row_size)]
        indices = self._rng.permuted(indices.reshape(batch_size, row_size), axis=1).reshape(batch_size, *shape)
        imported = inputs.imported[indices]
        expected = apply_layer(from_numpy(imported), weight, bias, *options).numpy()
        magnitude = np.abs(imported).reshape(batch_size, -1).max(axis=1) * weight[0].numel()
        tolerance = _RELATIVE_TOLERANCE * (np.abs(expected).T + magnitude).T

        def matches_expected(probe: np.ndarray) -> bool:
            actual = self._run_modules([(name, module)], probe, expected.size).reshape(expected.shape)
            return bool((np.abs(actual - expected) <= tolerance).all())

        if not matches_expected(imported):
            raise ValueError(
                f"its forward is not its bias plus the product of {'real' if is_real else '±1'} inputs and the signs "
                "of its weights; real-valued, scaled, ternary or zero weights cannot be imported"
            )
        if not matches_expected(inputs.actual[indices]):
            raise ValueError(f"it reads {describe_mismatch(inputs)}")

    def probe_threshold(
        self,
        module: TorchModule,
        following_modules: NamedModules,
        threshold: Threshold,
        is_real: bool,
        pool_size: int,
        pool_first: bool,
    ) -> tuple[Threshold, Activations]:
        """Run the modules after a layer on sums at and around `threshold`.

        Also returns the threshold, moved so that an integer sum within rounding error of it gets PyTorch's sign.
        """
        value, sign = (np.broadcast_to(vector, len(module.weight)).astype(np.float64) for vector in threshold)
        sums = _list_attainable_sums(module, value * sign, is_real)
        if not is_real:
            is_positive = (
                self._run_following_modules(module, following_modules, _expand_pixels(module, sums), pool_size) >= 0
            )
            is_positive = is_positive.reshape(*sums.shape, -1)[..., 0]
            is_tie = np.isclose(sums * sign, value, rtol=_RELATIVE_TOLERANCE, atol=1e-4)
            value = np.where(is_tie.any(axis=0), np.rint(value) + (is_tie & ~is_positive).any(axis=0), value)
        probe = _expand_pixels(module, sums)
        probe = np.concatenate([probe, self._rng.permuted(probe, axis=0)])  # Uniform windows, then mixed ones.
        pooled = _max_pool(probe, pool_size) if pool_first else probe
        is_positive = np.moveaxis(np.moveaxis(pooled, 1, -1) * sign >= value, -1, 1)
        expected = _to_signs(is_positive if pool_first else _max_pool(is_positive, pool_size))
        pairs = np.unique(
            self._run_following_modules(module, following_modules, probe, pool_size) + 1j * expected.ravel()
        )
        return Threshold(value=value, sign=sign), Activations(actual=pairs.real, imported=pairs.imag)

    def check_logits(
        self, module: TorchModule, following_modules: NamedModules, scale: np.ndarray, bias: np.ndarray
    ) -> None:
        """Check that the modules after the last layer give `sum * scale + bias`."""
        sums = _list_attainable_sums(module, np.zeros(len(module.weight)), is_real=False)
        actual = self._run_following_modules(module, following_modules, sums, pool_size=1).reshape(sums.shape)
        tolerance = _RELATIVE_TOLERANCE * (np.abs(sums * scale).max(axis=0) + np.abs(bias))
        if not (np.abs(actual - (sums * scale + bias)) <= tolerance).all():
            raise ValueError("the forward of the modules after it is not the scale and bias of their parameters")

    def _run_following_modules(
        self, module: TorchModule, following_modules: NamedModules, sums: np.ndarray, pool_size: int
    ) -> np.ndarray:
        bias = 0 if module.bias is None else to_numpy(module.bias).reshape(-1, *[1] * (sums.ndim - 2))
        return self._run_modules(following_modules, sums + bias, sums.size // pool_size**2)

    def _run_modules(self, modules: NamedModules, probe: np.ndarray, output_size: int) -> np.ndarray:
        """Return the flattened output of `modules` in sequence, which must have `output_size` elements."""
        import torch

        x = self._weight.new_tensor(probe)
        for name, module in modules:
            # cuDNN's Winograd convolution is inexact. `cudnn.flags` raises if the caller has set `fp32_precision`.
            was_enabled = torch.backends.cudnn.enabled
            torch.backends.cudnn.enabled = False
            try:
                with torch.no_grad():
                    x = module(x).to(self._weight)
            except Exception as error:  # A user's forward can raise any type.
                raise ValueError(f"module {name} fails on a probe of shape {tuple(x.shape)}: {error}") from error
            finally:
                torch.backends.cudnn.enabled = was_enabled
        if x.numel() != output_size:
            raise ValueError(f"a probe of shape {probe.shape} gives shape {tuple(x.shape)}, not {output_size} elements")
        return to_numpy(x).ravel()


def describe_mismatch(activations: Activations) -> str:
    """Name the activation that differs most from its imported value, and the correction."""
    index = np.abs(activations.actual - activations.imported).argmax()
    return (
        f"{activations.actual[index]:g} where the binary network has {activations.imported[index]:+g}; "
        "binarize with torch.where(x >= 0, 1.0, -1.0), since torch.sign gives 0 at a tie and Hardtanh is not ±1"
    )


def _list_attainable_sums(module: TorchModule, centers: np.ndarray, is_real: bool) -> np.ndarray:
    """Return (probe_count, channel_count) sums that the layer can produce: around `centers`, around 0, and extreme."""
    term_count = module.weight[0].numel()
    offsets = np.arange(-2, 3)[:, None]
    centers = np.stack([np.nan_to_num(centers, posinf=0, neginf=0), np.zeros_like(centers)])[:, None]
    if is_real:  # An input of zeros gives a sum of 0. Any other tie depends on the order of summation.
        sums = centers + np.where(centers == 0, offsets, offsets + 0.5) * 1e-3 * (1 + np.abs(centers))
    else:
        # A sum has the parity of its term count, which padding reduces by multiples of the input channel count.
        is_padded = getattr(module, "padding", "valid") not in ("valid", (0, 0))
        step = 1 if is_padded and module.weight.shape[1] % 2 else 2
        sums = np.clip((np.rint((centers - term_count) / step) + offsets) * step + term_count, -term_count, term_count)
    extremes = np.broadcast_to([[-term_count], [term_count]], (2, sums.shape[-1]))
    return np.concatenate([*sums, extremes])


def _expand_pixels(module: TorchModule, sums: np.ndarray) -> np.ndarray:
    """Repeat each sum of a convolution over 4×4 pixels."""
    return np.tile(sums[..., None, None], (4, 4)) if module.weight.ndim == 4 else sums


def _max_pool(values: np.ndarray, pool_size: int) -> np.ndarray:
    if pool_size == 1:
        return values
    *leading, height, width = values.shape
    return values.reshape(*leading, height // pool_size, pool_size, width // pool_size, pool_size).max(axis=(-3, -1))


def _to_signs(is_positive: np.ndarray) -> np.ndarray:
    return np.where(is_positive, 1.0, -1.0)
