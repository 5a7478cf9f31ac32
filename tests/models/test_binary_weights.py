import dataclasses
import os

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tensorcore.models import binary_weights
from tensorcore.models.binary_weights import HIDDEN_LAYERS, WEIGHT_SHAPES, BinaryVggWeights, load_binary_vgg
from tests.data.samples import fuzz_reader


@pytest.fixture(scope="module")
def network():
    rng = np.random.default_rng(0)
    weights = {layer: rng.integers(0, 2, shape, np.int8) * 2 - 1 for layer, shape in WEIGHT_SHAPES.items()}
    thresholds = {layer: rng.normal(0, 50, WEIGHT_SHAPES[layer][0]).astype(np.float32) for layer in HIDDEN_LAYERS}
    scale, bias = rng.normal(size=(2, 10)).astype(np.float32)
    return BinaryVggWeights(weights=weights, thresholds=thresholds, scale=scale, bias=bias)


def assert_weights_equal(actual, expected):
    for layer in WEIGHT_SHAPES:
        assert actual.weights[layer].dtype == np.int8 and np.array_equal(actual.weights[layer], expected.weights[layer])
    assert all(np.array_equal(actual.thresholds[layer], expected.thresholds[layer]) for layer in HIDDEN_LAYERS)
    assert np.array_equal([actual.scale, actual.bias], [expected.scale, expected.bias])


def test_safetensors_format_round_trips_and_is_validated(network, tmp_path):
    network.save(tmp_path / "w")
    assert_weights_equal(load_binary_vgg(tmp_path / "w"), network)
    tensors = load_file(tmp_path / "w")
    metadata = {"format": "tensorcore.binary_vgg", "version": "1"}
    invalid_files = {
        "version 2": (tensors, metadata | {"version": "2"}),
        "does not contain the binary VGG": (tensors, None),
        "fc2.bits is missing": ({name: tensor for name, tensor in tensors.items() if name != "fc2.bits"}, metadata),
        "output.bias has shape": (tensors | {"output.bias": np.zeros(3, np.float32)}, metadata),
    }
    for message, (content, header) in invalid_files.items():
        save_file(content, tmp_path / "bad", header)
        with pytest.raises(ValueError, match=message):
            load_binary_vgg(tmp_path / "bad")
    os.truncate(tmp_path / "w", 1 << 20)
    with pytest.raises(ValueError, match="truncated"):
        load_binary_vgg(tmp_path / "w")


def test_weights_must_be_signs(network):
    with pytest.raises(ValueError, match="conv1's weights are not all ±1"):
        dataclasses.replace(network, weights=network.weights | {"conv1": np.zeros(WEIGHT_SHAPES["conv1"])})


def test_sbnn_text_order_and_length(network, tmp_path):
    def format_numbers(values):
        return " ".join(map(repr, values.tolist())).encode()

    lines = []
    for layer, weight in network.weights.items():
        sbnn_weight = weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T
        lines += [np.where(sbnn_weight.ravel() > 0, b" 0 ", b"-2 ").tobytes()]  # a weight of zero is +1
        lines += [format_numbers(network.thresholds.get(layer, network.scale))]
    text = b"\xef\xbb\xbf" + b"\r\n".join([*lines, format_numbers(network.bias)])
    (tmp_path / "w.csv").write_bytes(text)
    assert_weights_equal(load_binary_vgg(tmp_path / "w.csv"), network)
    for content, message in (
        (text[:6003], "truncated: it has 2,000"),
        (text + b" 1", "more than"),
        (b"1 x", "token 2"),
    ):
        (tmp_path / "w.csv").write_bytes(content)
        with pytest.raises(ValueError, match=message):
            load_binary_vgg(tmp_path / "w.csv")


def test_fuzzed_text(tmp_path, monkeypatch):
    monkeypatch.setattr(binary_weights, "_TEXT_CHUNK_BYTES", 64)
    fuzz_reader(load_binary_vgg, tmp_path / "w.csv", b"1 -1 0.25 -3e-2\n" * 20)


def test_fuzzed_safetensors_header(network, tmp_path):
    network.save(tmp_path / "w")
    fuzz_reader(load_binary_vgg, tmp_path / "bad", (tmp_path / "w").read_bytes(), 40, prefix_bytes=1500)
