"""Random image networks in which any earlier value may be read again."""

import random

import torch
from torch import nn
from torch.nn import functional

from tests.graph.checking import Lambda

ACTIVATIONS = (
    torch.relu,
    functional.relu6,
    functional.silu,
    functional.gelu,
    functional.hardsigmoid,
    torch.tanh,
    functional.leaky_relu,
    functional.mish,
    lambda x: x * torch.sigmoid(1.702 * x),
)


class RandomNetwork(nn.Module):
    """Each step is a module that reads some earlier values. The unread values, and sometimes another, are returned."""

    def __init__(self, seed, step_count=8):
        super().__init__()
        self.rng = random.Random(seed)
        torch.manual_seed(seed)
        self.input_shape = self.rng.choice((3, 8, 16)), self.rng.randint(5, 9), self.rng.randint(5, 9)
        self.steps = nn.ModuleList()
        self.operands = []
        self.examples = [torch.zeros(2, *self.input_shape)]
        while len(self.steps) < step_count:
            index = len(self.examples) - 1 if self.rng.random() < 0.7 else self.rng.randrange(len(self.examples))
            self.rng.choice(STEP_FACTORIES)(self, index)
        unread = set(range(len(self.examples))).difference(*self.operands)
        self.outputs = sorted(unread | {self.rng.randrange(1, len(self.examples))})
        self.eval()

    def add_step(self, function, *operands, **members):
        """`function(step, *values)` returns a batch of images. Return its index."""
        self.steps.append(Lambda(function, **members))
        self.operands.append(operands)
        with torch.no_grad():
            self.examples.append(self.steps[-1](*(self.examples[index] for index in operands)))
        return len(self.examples) - 1

    def add_layer(self, layer, index):
        return self.add_step(lambda step, x: step.layer(x), index, layer=layer)

    def select_value(self, index, first_axis):
        """Return a random value whose sizes from `first_axis` on are those of value `index`."""
        shape = self.examples[index].shape[first_axis:]
        return self.rng.choice([other for other, x in enumerate(self.examples) if x.shape[first_axis:] == shape])

    def forward(self, x):
        values = [x]
        for step, operands in zip(self.steps, self.operands, strict=True):
            values.append(step(*(values[index] for index in operands)))
        return [values[index] for index in self.outputs]


def add_convolution(network, index):
    rng = network.rng
    channel_count = network.examples[index].shape[1]
    groups = rng.choice([count for count in (1, 1, 1, 2, channel_count) if channel_count % count == 0])
    filter_count = channel_count if groups > 2 else rng.choice((8, 12, 16, 24))
    size = rng.choice((1, 3))
    layer = nn.Conv2d(channel_count, filter_count, size, rng.choice((1, 1, 2)), size // 2, groups=groups)
    index = network.add_layer(layer, index)
    if rng.random() < 0.5:
        network.add_layer(nn.BatchNorm2d(filter_count), index)


def add_residual_block(network, index):
    channel_count = network.examples[index].shape[1]
    stride = network.rng.choice((1, 2))
    branch = network.add_layer(nn.Conv2d(channel_count, channel_count, 3, stride, 1), index)
    if stride > 1:
        index = network.add_layer(nn.Conv2d(channel_count, channel_count, 1, stride), index)
    network.add_step(lambda step, a, b: (a + b).relu_(), branch, index)


def add_darknet_block(network, index):
    """The sum follows the activation."""
    channel_count = network.examples[index].shape[1]
    groups = network.rng.choice((1, channel_count))
    add_activation(network, network.add_layer(nn.Conv2d(channel_count, channel_count, 3, 1, 1, groups=groups), index))
    network.add_step(lambda step, a, b: a + b, index, len(network.examples) - 1)


def add_sibling_convolutions(network, index):
    channel_count = network.examples[index].shape[1]
    siblings = [network.add_layer(nn.Conv2d(channel_count, count, 1), index) for count in (8, 16, 8)]
    network.rng.shuffle(siblings)
    pooled = network.add_layer(nn.MaxPool2d(3, 1, 1), siblings[1])
    joined = network.add_step(lambda step, *values: torch.cat(values, 1), siblings[0], pooled)
    network.add_step(lambda step, x, gate: x * gate[:, :1], joined, siblings[2])


def add_activation(network, index):
    activation = network.rng.choice(ACTIVATIONS)
    network.add_step(lambda step, x: activation(x), index)


def add_arithmetic(network, index):
    function = network.rng.choice((torch.add, torch.add, torch.sub, torch.mul, torch.maximum))
    network.add_step(lambda step, a, b: function(a, b), index, network.select_value(index, 1))


def add_constant_arithmetic(network, index):
    shape = [network.rng.choice((1, size)) for size in network.examples[index].shape[1:]]
    function = network.rng.choice((torch.add, torch.mul, torch.div, torch.rsub))
    network.add_step(lambda step, x: function(x, step.operand), index, operand=nn.Parameter(torch.rand(shape) + 0.5))


def add_concatenation(network, index):
    operands = [index, *(network.select_value(index, 2) for _ in range(network.rng.randint(1, 2)))]
    network.rng.shuffle(operands)
    network.add_step(lambda step, *values: torch.cat(values, 1), *operands)


def add_pool(network, index):
    layers = nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(3, 2, 1, ceil_mode=True), nn.AdaptiveAvgPool2d((3, 4))
    network.add_layer(network.rng.choice(layers), index)


def add_gate(network, index):
    axes = network.rng.choice(((2, 3), (1,), (1, 3)))
    network.add_step(lambda step, x: x * x.mean(axes, keepdim=True).sigmoid(), index)


def add_channel_mlp(network, index):
    channel_count = network.examples[index].shape[1]
    layers = nn.Sequential(nn.LayerNorm(channel_count, eps=0.1), nn.Linear(channel_count, channel_count))
    network.add_step(lambda step, x: x + step.layers(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), index, layers=layers)


def add_view(network, index):
    views = (
        lambda step, x: x.transpose(2, 3),
        lambda step, x: x[:, x.shape[1] // 2 :, :, ::2],
        lambda step, x: x.transpose(1, 2).reshape(x.shape),
        lambda step, x: x.flatten(2).softmax(2).view(x.shape),
        lambda step, x: functional.pad(x, (1, 0, 0, 1)),
    )
    network.add_step(network.rng.choice(views), index)


def add_upsampling(network, index):
    _, channel_count, height, _ = network.examples[index].shape
    if height <= 5:
        layers = nn.Upsample(scale_factor=2, mode="bilinear"), nn.ConvTranspose2d(channel_count, 8, 2, 2)
        network.add_layer(network.rng.choice(layers), index)


STEP_FACTORIES = (
    *[add_convolution] * 3,
    *[add_activation, add_arithmetic, add_concatenation] * 2,
    add_residual_block,
    add_darknet_block,
    add_sibling_convolutions,
    add_constant_arithmetic,
    add_pool,
    add_gate,
    add_channel_mlp,
    add_view,
    add_upsampling,
)
