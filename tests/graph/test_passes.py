"""The layers and kernels that graphs are planned as. Nothing is compiled or run."""

import numpy as np
import pytest

import tensorcore as tc
from tensorcore.graph import BATCH, GraphBuilder
from tensorcore.runtime.plan import Plan
from tensorcore.target import GPUS, make_target


@pytest.fixture
def builder():
    return GraphBuilder()


@pytest.fixture
def images(builder):
    """The channels-last result of a first layer."""
    return add_conv(builder, builder.add_input((BATCH, 3, 8, 8), "float16"), size=3, activation="relu")


def add_conv(builder, x, filter_count=16, size=1, stride=1, groups=1, activation=None):
    weight = np.ones((filter_count, x.shape[1] // groups, size, size))
    y = builder.conv2d(x, weight, stride=stride, padding=size // 2, groups=groups)
    return builder.apply(activation, y) if activation else y


def add_batch_norm(builder, x):
    return builder.batch_norm(x, np.zeros(x.shape[1]), np.ones(x.shape[1]))


def list_layers(builder, outputs, gpu="h100"):
    """Return the layers after the first, for a batch of 3 channels-last images."""
    model = tc.compile(builder.build(outputs, "float16"))
    return model.explain(np.empty((3, 8, 8, 3), np.float16).transpose(0, 3, 1, 2), gpu=gpu).layers[1:]


def list_operations(builder, outputs):
    return [layer.operation for layer in list_layers(builder, outputs)]


def test_a_batch_norm_a_residual_and_an_activation_join_their_convolution(builder, images):
    y = builder.apply("silu", builder.apply("add", add_batch_norm(builder, add_conv(builder, images)), images))
    assert list_operations(builder, y) == ["conv2d 1×1 + residual + silu"]


def test_a_value_with_two_readers_is_not_fused(builder, images):
    y = add_conv(builder, images)
    assert list_operations(builder, [builder.apply("relu", y), y]) == ["conv2d 1×1", "relu"]


def test_a_scale_is_not_folded_through_an_activation(builder, images):
    y = builder.apply("tanh", add_batch_norm(builder, add_conv(builder, images, activation="relu")))
    assert list_operations(builder, y) == ["conv2d 1×1 + relu", "multiply + add + tanh"]


def test_short_functions_of_numbers_and_one_residual_follow_the_activation(builder, images):
    leaky = builder.apply("leaky_relu", builder.flatten(add_conv(builder, images, size=3)), 0.1)
    summed = builder.apply("add", images, add_conv(builder, images, activation="silu"))
    y = add_conv(builder, images, size=5)
    quick_gelu = builder.apply("multiply", y, builder.apply("sigmoid", builder.apply("multiply", y, 1.702)))
    operations = [item for item in list_operations(builder, [leaky, summed, quick_gelu]) if item != "result"]
    assert operations == ["conv2d 3×3 + leaky_relu", "conv2d 1×1 + silu + add", "conv2d 5×5 + silu + multiply"]


def test_a_broadcast_does_not_separate_two_functions(builder, images):
    norm = builder.apply("maximum", builder.reduce("norm", images, 1, keepdim=True), 1e-6)
    y = builder.apply("divide", images, builder.broadcast_to(norm, images.shape))
    assert list_operations(builder, y) == ["norm", "maximum + divide"]


def test_other_expressions_have_their_own_launch(builder, images):
    reversed_difference = builder.apply("subtract", 1, add_conv(builder, images, activation="relu"))
    second_residual = builder.apply("multiply", builder.apply("add", add_conv(builder, images), images), images)
    expected = ["conv2d 1×1 + relu", "subtract", "conv2d 1×1 + residual", "multiply"]
    assert list_operations(builder, [reversed_difference, second_residual]) == expected


@pytest.mark.parametrize(
    ("pad", "value", "is_fused"), [((0, 1, 1, 3), 0, True), ((1, 0, 0, 0), 0, False), ((1, 1, 1, 1), 2, False)]
)
def test_zero_padding_joins_a_convolution_unless_more_comes_before(builder, images, pad, value, is_fused):
    y = add_conv(builder, builder.pad(images, pad, value=value), size=3, stride=2)
    assert list_operations(builder, y) == ["gather"] * (not is_fused) + ["conv2d 3×3"]


def test_a_projection_shortcut_joins_the_other_convolution(builder, images):
    y = builder.apply("add", add_conv(builder, images, stride=2), add_conv(builder, images, size=3, stride=2))
    assert list_operations(builder, y) == ["conv2d 3×3 + shortcut"]


def test_a_convnext_block_is_one_launch_after_its_layer_norm(builder, images):
    y = builder.linear(builder.layer_norm(builder.permute(images, (0, 2, 3, 1)), [16]), np.ones((16, 16)))
    y = builder.apply("add", builder.apply("multiply", np.ones((16, 1, 1)), builder.permute(y, (0, 3, 1, 2))), images)
    assert [(layer.operation, len(layer.kernels)) for layer in list_layers(builder, y)] == [
        ("layernorm", 1),
        ("linear + residual", 1),
    ]


def test_a_permute_between_two_layers_stays(builder, images):
    transposed = builder.permute(add_conv(builder, images, size=3), (0, 1, 3, 2))
    y = builder.apply("multiply", transposed, add_conv(builder, images))
    assert list_operations(builder, y) == ["conv2d 3×3", "conv2d 1×1 + multiply"]


def test_a_linear_layer_reads_flattened_images_in_place(builder, images):
    y = builder.apply("relu", builder.linear(builder.flatten(images), np.ones((8, 16 * 8 * 8))))
    assert [(layer.operation, layer.kernels) for layer in list_layers(builder, y)] == [
        ("conv2d 8×8 + relu", ("sm90_gemm",))
    ]


def test_the_concatenations_of_a_dense_block_copy_nothing(builder, images):
    features = [images]
    for _ in range(3):
        features.append(add_conv(builder, builder.apply("abs", builder.concat(features, 1))))
    layers = list_layers(builder, builder.concat(features, 1))
    assert [kernel for layer in layers for kernel in layer.kernels] == ["elementwise", "sm90_gemm"] * 3


def test_the_pointwise_layers_of_an_inception_block_are_one_launch_and_copy_nothing(builder, images):
    first, second, third = (add_conv(builder, images, count, activation="relu") for count in (24, 32, 16))
    branches = first, add_conv(builder, second, size=3), add_conv(builder, third, size=5)
    layers = list_layers(builder, add_conv(builder, builder.concat(branches, 1)))
    assert [(layer.shape[1], len(layer.kernels)) for layer in layers] == [(72, 1), (16, 1), (16, 1), (16, 1)]


@pytest.mark.parametrize("gpu", ["h100", "a100", "t4"])
def test_weights_are_packed_on_the_host_and_shared_between_plans(builder, images, gpu):
    y = add_conv(builder, add_conv(builder, images, size=3, groups=16), size=3, groups=4)
    model = tc.compile(builder.build(y, "float16"))
    constants = []
    for batch_size in 2, 3:
        plan = Plan(make_target(GPUS[gpu]))
        model.plan(plan, plan.empty((batch_size, 8, 8, 3), np.float16).transpose(0, 3, 1, 2))
        assert len(plan.launches) == (4 if gpu == "t4" else 3), "one launch a convolution; Turing folds the images"
        constants.append(set(plan.constants.values()))
    assert constants[0] == constants[1]
    assert len(constants[0]) == 6


@pytest.mark.exhaustive
def test_a_compiled_resnet18_plans_the_launches_of_the_built_in_one():
    module = pytest.importorskip("torchvision").models.resnet18().eval()
    built_in = tc.models.resnet18({name: tensor.numpy() for name, tensor in module.state_dict().items()})
    compiled = tc.compile(module, np.empty((1, 3, 224, 224), np.float32))

    def list_launches(model, gpu, batch_size):
        plan = Plan(make_target(GPUS[gpu]))
        model.plan(plan, plan.empty((batch_size, 224, 224, 3), np.float16).transpose(0, 3, 1, 2))
        launches = [(item.kernel, item.grid, item.block, item.cluster, item.shared) for item in plan.launches]
        # The head's parameters differ in the strides of its axes of size 1.
        return launches, [item.parameters.data for item in plan.launches if item.section != "fc"]

    for gpu in "h100", "a100", "t4":
        for batch_size in 1, 16, 256:
            assert list_launches(compiled, gpu, batch_size) == list_launches(built_in, gpu, batch_size)


@pytest.mark.parametrize(
    ("add_layer", "message"),
    [
        (lambda builder, x: builder.conv2d(x, np.ones((4, 5, 1, 1))), "do not fit"),
        (lambda builder, x: builder.apply("add", x, np.ones(5)), "do not broadcast"),
        (lambda builder, x: builder.apply("cosh", x), "unknown function"),
        (lambda builder, x: builder.reshape(x, (2, -1, 7)), "cannot reshape"),
        (lambda builder, x: builder.slice(x, 0, 0, 1), "fixed size"),
        (lambda builder, x: builder.batch_norm(x, x, x), "must be a constant"),
    ],
)
def test_the_builder_rejects_an_invalid_layer(builder, images, add_layer, message):
    with pytest.raises(ValueError, match=message):
        add_layer(builder, images)


def test_a_convolution_reads_an_odd_channel_count_with_no_copy(builder, images):
    layers = list_layers(builder, add_conv(builder, add_conv(builder, images, filter_count=10, activation="silu")))
    assert [kernel for layer in layers for kernel in layer.kernels] == ["sm90_gemm"] * 2
