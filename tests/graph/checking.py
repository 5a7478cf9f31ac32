"""Compares a compiled module with PyTorch in float64."""

import copy

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

import tensorcore as tc

#: The largest error, relative to a result's largest magnitude: about 16 roundings of an activation, or fp32's sums.
TOLERANCES = {"fp16": 2**-7, "bf16": 2**-4, "fp32": 2e-5}


class Lambda(nn.Module):
    """`function(self, *inputs)`, with `members` as attributes. Batch norms get random statistics."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)
        randomize_batch_norms(self).eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def randomize_batch_norms(module):
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            for tensor, low in (
                (layer.weight, 0.5),
                (layer.bias, -0.5),
                (layer.running_mean, -0.5),
                (layer.running_var, 0.5),
            ):
                tensor.data.uniform_(low, low + 1)
    return module


def make_input(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def compute_reference(module, *inputs):
    tensors = [torch.tensor(array.copy()) for array in inputs]
    with torch.no_grad():
        return copy.deepcopy(module).double()(*(x.double() if x.is_floating_point() else x for x in tensors))


def assert_matches(model, module, *inputs):
    results, structure = pytree.tree_flatten(model(*inputs))
    references, expected_structure = pytree.tree_flatten(compute_reference(module, *inputs))
    assert structure == expected_structure
    for result, reference in zip(results, references, strict=True):
        expected = reference.numpy()
        assert result.shape == expected.shape
        tolerance = TOLERANCES[model.precision] * np.abs(expected[np.isfinite(expected)]).max()
        np.testing.assert_allclose(result.astype(np.float64), expected, rtol=0, atol=tolerance)


def check_module(module, *inputs, precision="fp16"):
    model = tc.compile(module, inputs, precision=precision)
    assert_matches(model, module, *inputs)
    return model
