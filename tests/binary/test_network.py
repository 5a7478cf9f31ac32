import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorcore as tc
from tensorcore.binary import Conv2d, FirstLayer, Linear, Network, OutputLayer, fold_batch_norm
from tests.binary.reference import (
    assert_bits,
    broadcast_channels,
    max_pool,
    parametrize_algorithms,
    reference_conv2d,
    to_signs,
)
from tests.ops.images import LAYOUTS, make_random_array


def make_batch_norm(count):
    """Return the mean, variance, gamma and beta, with every combination of a gamma and a beta of 1, −1 and 0."""
    mean = np.round(4 * make_random_array((count,), "f8"))
    index = np.arange(count)
    return mean, np.full(count, 4.0), index % 3 - 1.0, index // 3 % 3 - 1.0


def apply_batch_norm(sums, mean, variance, gamma, beta):
    return broadcast_channels(gamma) * (sums - broadcast_channels(mean)) / broadcast_channels(
        np.sqrt(variance)
    ) + broadcast_channels(beta)


@given(
    st.floats(-50, 50),
    st.floats(0, 400),
    st.floats(-2, 2).map(lambda g: round(g, 1)),
    st.floats(-3, 3),
)
def test_a_folded_threshold_matches_its_batch_norm(mean, variance, gamma, beta):
    sums = np.arange(-2000, 2000)
    value, sign = fold_batch_norm(mean, variance, gamma, beta)
    real_values = gamma * (sums - mean) / np.sqrt(variance + 1e-5) + beta
    is_unambiguous = (abs(real_values) > 1e-9) | (gamma == 0)
    assert np.array_equal((sign * sums >= value)[is_unambiguous], (real_values >= 0)[is_unambiguous])


@parametrize_algorithms
@pytest.mark.parametrize("pool, pool_first", [(None, False), (2, False), (2, True)])
@pytest.mark.parametrize("layer_class, stride", [(Conv2d, 1), (Conv2d, 2), (FirstLayer, 1)])
def test_any_gamma_with_the_pool_on_either_side(kernel_arch, algorithm, layer_class, stride, pool, pool_first):
    x = np.round(3 * make_random_array((2, 3, 9, 10), "f4"))
    weight = make_random_array((36, 3, 3, 3), "f4")
    norm = make_batch_norm(36)
    sums = reference_conv2d(x if layer_class is FirstLayer else to_signs(x), to_signs(weight), (stride, stride), (1, 1))
    real_values = apply_batch_norm(max_pool(sums) if pool_first else sums, *norm)
    layer = layer_class(weight, stride, 1, threshold=fold_batch_norm(*norm, eps=0), pool=pool, pool_first=pool_first)
    assert_bits(
        Network([layer], algorithm=algorithm)(x), max_pool(real_values) if pool and not pool_first else real_values
    )


@parametrize_algorithms
@pytest.mark.parametrize("magnitude", [1e-20, 1.0, 1e20])
def test_a_first_layer_keeps_every_bit_of_fp32(kernel_arch, algorithm, magnitude):
    """Each sum is one pixel, and the thresholds are those pixels and the floats just above them."""
    x = np.zeros((1, 3, 12, 12), "f4")
    values = np.float32(magnitude) * make_random_array((4, 4), "f4")
    x[0, 1, 1::3, 1::3] = values
    threshold = np.concatenate([values.ravel(), np.nextafter(values.ravel(), np.float32(np.inf)), [0]])
    layer = FirstLayer(np.ones((33, 3, 3, 3)), padding=1, threshold=threshold)
    expected = reference_conv2d(x, np.ones((33, 3, 3, 3)), padding=(1, 1)) - broadcast_channels(threshold)
    assert_bits(Network([layer], algorithm=algorithm)(x), expected)


@parametrize_algorithms
def test_a_nan_input_gives_minus_one_only_in_its_windows(kernel_arch, algorithm):
    x = np.ones((1, 3, 8, 8), "f4")
    expected = np.ones((1, 2, 8, 8))
    x[0, 2, 4, 4] = np.nan
    expected[:, :, 3:6, 3:6] = -1
    layer = FirstLayer(make_random_array((2, 3, 3, 3), "f4"), padding=1, threshold=-100)
    assert_bits(Network([layer], algorithm=algorithm)(x), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("stride", [1, 2])
def test_uint8_pixels_match_their_normalised_values(default_device, layout, stride):
    pixels = make_random_array((2, 3, 9, 9), "u1")
    mean = np.float32([0.4, 0.5, 0.6])
    std = np.float32([0.2, 0.3, 0.25])
    real_values = (pixels / np.float32(255) - broadcast_channels(mean)) / broadcast_channels(std)
    weight = make_random_array((130, 3, 3, 3), "f4")
    network = Network([FirstLayer(weight, stride, 1, threshold=0.25, normalize=(mean, std))])
    for x in pixels, real_values:
        assert_bits(
            network(LAYOUTS[layout](x)),
            reference_conv2d(real_values, to_signs(weight), (stride, stride), (1, 1)) - 0.25,
        )


def make_small_network(x, **options):
    """Return a four-layer network, and the logits of its NumPy reference."""
    shapes = (33, 3, 3, 3), (65, 33, 3, 3), (40, 65 * 4 * 5), (7, 40)
    first, second, hidden, last = (make_random_array(shape, "f4") for shape in shapes)
    layers = [FirstLayer(first, 1, 1, threshold=1), Conv2d(second, 1, 1, threshold=9, pool=2)]
    layers += [Linear(hidden, threshold=-2), OutputLayer(last, scale=np.arange(7) / 4, bias=0.5)]
    y = to_signs(reference_conv2d(x, to_signs(first), padding=(1, 1)) - 1)
    y = to_signs(max_pool(reference_conv2d(y, to_signs(second), padding=(1, 1))) - 9)
    y = to_signs(y.reshape(len(x), 65 * 4 * 5) @ to_signs(hidden).T + 2)
    return Network(layers, **options), y @ to_signs(last).T * (np.arange(7) / 4) + 0.5


def run_small_network(x, **options):
    network, expected = make_small_network(x, **options)
    return network(x), expected


@parametrize_algorithms
@pytest.mark.parametrize("batch", [0, 1, 18])
def test_layers_compose(kernel_arch, algorithm, batch):
    actual, expected = run_small_network(np.round(3 * make_random_array((batch, 3, 8, 10), "f4")), algorithm=algorithm)
    assert actual.dtype == np.float32 and np.array_equal(actual, expected)


def test_the_cooperative_kernel_matches_numpy(default_device):
    assert np.array_equal(*run_small_network(np.round(3 * make_random_array((3, 3, 8, 10), "f4")), cooperative=True))


@pytest.mark.parametrize("cooperative", [False, True])
@pytest.mark.parametrize("dtype", ["u1", "f8"])
def test_a_compiled_network_is_saved_and_takes_any_batch_size(default_device, tmp_path, dtype, cooperative):
    x = (make_random_array((3, 3, 8, 10), "u1") % 5).astype(dtype)
    if dtype == "f8":
        x[:, 0] *= 2**16  # overflows fp16
    network, expected = make_small_network(x.astype("f8"), cooperative=cooperative)
    tc.compile(network, x[:1]).save(tmp_path / "network.safetensors")
    model = tc.load(tmp_path / "network.safetensors")
    assert np.array_equal(model(x), expected)
    layers = ["conv2d 3×3 + threshold", "binary conv2d 3×3 + maxpool + threshold", "binary linear + threshold"]
    expected_operations = ["4 cooperative layers"] if cooperative else [*layers, "binary linear"]
    assert [layer.operation for layer in model.explain().layers] == expected_operations


def test_a_compiled_network_returns_int32_sums(default_device):
    x = make_random_array((2, 3, 6, 6), "f4")
    first = FirstLayer(make_random_array((5, 3, 1, 1), "f4"), threshold=0)
    network = Network([first, Conv2d(make_random_array((4, 5, 3, 3), "f4"))])
    actual = tc.compile(network, x)(x)
    assert actual.dtype == np.int32 and actual.shape == (2, 4, 4, 4) and np.array_equal(actual, network(x))


def test_only_a_packed_layer_reads_packed_signs():
    builder = tc.graph.GraphBuilder()
    with pytest.raises(ValueError, match="only a packed layer reads int32"):
        builder.apply("relu", builder.add_input((1, 4), "int32"))


def test_weight_stationary_stages_wrap_around(two_sm_device):
    assert np.array_equal(*run_small_network(np.round(3 * make_random_array((17, 3, 8, 10), "f4"))))


def test_one_first_layer_runs_under_each_algorithm():
    """Each implementation packs the shared weights in its own layout."""
    x = np.round(3 * make_random_array((1, 3, 8, 8), "f4"))
    weight = make_random_array((36, 3, 3, 3), "f4")
    layer = FirstLayer(weight, padding=1, threshold=1)
    with tc.simulate("h100"):
        for algorithm in "wgmma", "popcount", "wgmma":
            assert_bits(
                Network([layer], algorithm=algorithm)(x), reference_conv2d(x, to_signs(weight), padding=(1, 1)) - 1
            )


def test_networks_chain_through_bits(default_device):
    x = make_random_array((3, 2, 5), "u1")
    first = make_random_array((33, 10), "f4")
    second = make_random_array((4, 33), "f4")
    hidden = Network([FirstLayer(first, threshold=0)])(x)
    assert np.array_equal(
        Network([Linear(second)])(hidden), to_signs(x.reshape(3, 10) @ to_signs(first).T) @ to_signs(second).T
    )


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda w: Network([]), "at least one layer"),
        (lambda w: Network({"a": Linear(w), "b": Linear(w)}), "a has no threshold"),
        (lambda w: Network([Linear(w, threshold=0), FirstLayer(w, threshold=0)]), "only be the first"),
        (lambda w: Network([Linear(w)], cooperative=True), "cooperative kernel needs"),
        (lambda w: Network([Linear(w)], algorithm="xor"), "algorithm must be"),
        (lambda w: Network({"fc": Linear(w)})(w[:, :3]), "fc: the input has 3 values, and the weights take 4"),
        (lambda w: tc.compile(Network([Linear(w)]), w), "takes and returns no Bits"),
        (lambda w: Conv2d(w), "weights of 4 dimensions"),
        (lambda w: Linear(w, threshold=[0, 1]), "there are 4 outputs"),
        (lambda w: Linear(w, threshold=np.nan), "threshold contains NaN"),
        (lambda w: FirstLayer(w, threshold=0, normalize=([0, 0, 0], 1)), "normalize"),
        (lambda w: FirstLayer(w, padding=1, threshold=0), "no stride, padding or pool"),
        (lambda w: fold_batch_norm(0, -1), "positive variance"),
    ],
)
def test_errors_name_their_cause(default_device, call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((4, 4), "f4"))
