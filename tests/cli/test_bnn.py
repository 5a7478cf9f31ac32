import numpy as np
import pytest
from PIL import Image

import tensorcore as tc
from tensorcore.cli import bnn
from tensorcore.data import cifar
from tensorcore.models.vgg import binary_vgg


@pytest.fixture
def batch_file(tmp_path, stub_model, monkeypatch):
    """1,000 images and a stub that predicts the first pixel, which equals the label in three images of four."""
    records = np.zeros((1000, 3073), np.uint8)
    records[:, :2] = np.arange(1000)[:, None] % 9
    records[::4, 1] = 9
    (tmp_path / "test_batch.bin").write_bytes(records.tobytes())
    stub_model(bnn, "binary_vgg", lambda images: np.eye(10, dtype=np.float32)[images[:, 0, 0, 0].astype(int)])
    monkeypatch.setattr(bnn, "load_binary_vgg", lambda _: None)
    return tmp_path / "test_batch.bin"


def test_every_image_is_evaluated(run_cli, batch_file):
    result = run_cli("bnn", batch_file, "--limit", 5000, "--batch-size", 128)
    assert (result.json["images"], result.json["top1_accuracy"]) == (1000, 0.75)
    assert "top-1 75.00%" in result.out


def test_simulator_reports_its_default_limit(run_cli, batch_file):
    result = run_cli("bnn", batch_file)
    assert result.json["images"] == bnn.SIMULATED_IMAGE_COUNT and "--limit" in result.err


def test_truncated_file_is_rejected(run_cli, batch_file):
    batch_file.write_bytes(batch_file.read_bytes()[:-1])
    result = run_cli("bnn", batch_file)
    assert result.status == 1 and "truncated" in result.err


def save_color_classifier(path, image_size=32):
    """Class c of 0 to 2 scores the signs of channel c, after normalisation, minus those of the other channels."""
    weight = -np.ones((10, 3, 1, 1))
    weight[range(3), range(3)] = 1
    builder = tc.graph.GraphBuilder()
    signs = builder.apply("sign", builder.add_input((tc.graph.BATCH, 3, image_size, image_size)))
    tc.compile(builder.build(builder.flatten(builder.conv2d(signs, weight, stride=image_size)))).save(path)
    return path


def test_a_saved_model_gets_pixels_with_cifar_normalisation(run_cli, tmp_path):
    """CIFAR-10's red mean is 125.3 of 255, and ImageNet's 123.7."""
    records = np.zeros((4, 3073), np.uint8)
    records[:, 0] = 0, 1, 2, 2
    records[:, 1::1024] = (126, 0, 0), (125, 255, 0), (125, 0, 255), (255, 0, 0)
    (tmp_path / "test_batch.bin").write_bytes(records.tobytes())
    Image.new("RGB", (8, 8)).save(tmp_path / "preview.png")
    result = run_cli("bnn", tmp_path, "--weights", save_color_classifier(tmp_path / "model.safetensors"))
    assert [prediction["top5"][0] for prediction in result.json["predictions"]] == [0, 1, 2, 0]
    assert result.json["top1_accuracy"] == 0.75


@pytest.mark.exhaustive
def test_a_saved_model_classifies_photos(run_cli, tmp_path):
    (tmp_path / "photos").mkdir()
    for name, color in ("a.jpg", "blue"), ("b.png", "red"):
        Image.new("RGB", (90, 50), color).save(tmp_path / "photos" / name)
    result = run_cli("bnn", tmp_path / "photos", "--weights", save_color_classifier(tmp_path / "model.safetensors"))
    assert [prediction["top5"][0] for prediction in result.json["predictions"]] == [2, 0]
    assert cifar.CLASSES[2] in result.out


def test_a_saved_model_that_takes_pixels_is_rejected(run_cli, batch_file):
    path = batch_file.with_name("model.safetensors")
    tc.compile(binary_vgg(), np.zeros((1, 3, 32, 32), np.uint8)).save(path)
    result = run_cli("bnn", batch_file, "--weights", path)
    assert result.status == 1 and "takes uint8" in result.err


def test_the_vgg_classifies_a_photo(run_cli, batch_file, tmp_path):
    """The stub predicts its first input, which for a red pixel is (1 − 0.4914) / 0.2470 = 2.06."""
    Image.new("RGB", (50, 90), "red").save(tmp_path / "photo.png")
    result = run_cli("bnn", tmp_path / "photo.png", "--device", "simulator")
    assert [prediction["top5"][0] for prediction in result.json["predictions"]] == [2]


@pytest.mark.parametrize(
    "image_size, arguments, message",
    [(64, [], "64×64 images"), (32, ["--cooperative"], "for the VGG"), (32, ["--labels", "a.csv"], "for images")],
)
def test_options_that_do_not_fit_a_saved_model_are_rejected(run_cli, batch_file, image_size, arguments, message):
    path = save_color_classifier(batch_file.with_name("model.safetensors"), image_size)
    result = run_cli("bnn", batch_file, "--weights", path, *arguments)
    assert result.status == 1 and message in result.err
