import os

import numpy as np
import pytest

from tensorcore.cli import main, resnet
from tensorcore.models.binary_weights import BUNDLED_WEIGHTS_PATH
from tests.data.samples import encode_image, make_image, write_files

pytestmark = pytest.mark.filterwarnings("ignore:.*only times and phases are logged")


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch, stub_model):
    image = encode_image(make_image(8, 8))
    files = dict.fromkeys(["photos/cats/a.JPG", "external/b.png", "blob", "calibration/c.png"], image)
    files |= dict.fromkeys(["model/model.safetensors", "model/config.json", "vgg.txt", "batch_blob"], b"{}")
    files |= {"labels.csv": b"a.JPG,1", "cifar/cifar-10-batches-bin/test_batch.bin": b"0", "log.csv": b"old"}
    monkeypatch.chdir(write_files(tmp_path, files))
    os.symlink(tmp_path / "external", "photos/linked")
    os.symlink(tmp_path / "blob", "photos/d.png")
    os.symlink(tmp_path / "batch_blob", "cifar/test_batch")
    os.symlink("photos/cats/a.JPG", "alias.json")
    stub_model(resnet, "resnet18", lambda images: np.zeros((len(images), 10), np.float32))
    monkeypatch.setattr(resnet, "load_resnet18", lambda _: {"fc.bias": np.zeros(10), "conv1.weight": np.zeros(1)})


RESNET_COMMAND = "resnet photos --weights model --labels labels.csv --precision int8 --calibration calibration"
RESNET_INPUTS = "photos/cats/a.JPG external/b.png blob alias.json calibration/c.png labels.csv model/config.json"
OVERWRITE_CASES = [(RESNET_COMMAND, name) for name in [*RESNET_INPUTS.split(), "model/model.safetensors"]]
OVERWRITE_CASES += [
    ("bnn cifar --weights vgg.txt", name) for name in ("vgg.txt", "cifar/cifar-10-batches-bin/test_batch.bin")
]
OVERWRITE_CASES += [("bnn cifar", "batch_blob"), ("bnn missing", str(BUNDLED_WEIGHTS_PATH))]


@pytest.mark.parametrize("flag", ["--json", "--csv", "--nvml"])
@pytest.mark.parametrize(("arguments", "output"), OVERWRITE_CASES)
def test_output_that_names_an_input_is_rejected(tmp_path, capsys, arguments, output, flag):
    expected = (tmp_path / output).read_bytes()
    assert main([*arguments.split(), flag, output]) == 1
    assert capsys.readouterr().err == f"error: {flag} would overwrite {output}, which is an input file\n"
    assert (tmp_path / output).read_bytes() == expected


def test_two_outputs_cannot_share_a_file(capsys):
    assert main([*RESNET_COMMAND.split(), "--csv", "new.csv", "--nvml", "./new.csv"]) == 1
    assert "also the --csv file" in capsys.readouterr().err


def test_second_run_replaces_its_outputs_in_an_input_directory():
    outputs = "--json", "photos/report.json", "--csv", "model/report.txt", "--nvml", "photos/power.log"
    assert [main([*RESNET_COMMAND.split(), *outputs]) for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("failure", ["calibration", "model", "images"])
def test_startup_failure_preserves_the_existing_log(tmp_path, stub_model, failure):
    def raise_error(_):
        raise ValueError("unsupported GPU")

    if failure == "model":
        stub_model(resnet, "resnet18", raise_error)
    write_files(tmp_path, {"bad.png": b"?"})
    arguments = {"calibration": "photos --precision int8 --calibration bad.png", "model": "photos", "images": "bad.png"}
    expected_names = sorted(os.listdir())
    assert main(["resnet", *arguments[failure].split(), "--weights", "model", "--nvml", "log.csv"]) == 1
    assert (tmp_path / "log.csv").read_text() == "old" and sorted(os.listdir()) == expected_names


def test_interrupted_run_keeps_its_partial_log(tmp_path, stub_model):
    def classify_until_interrupt(images):
        batch_sizes.append(len(images))
        if len(batch_sizes) == 2:
            raise KeyboardInterrupt
        return np.zeros((len(images), 10), np.float32)

    batch_sizes = []
    stub_model(resnet, "resnet18", classify_until_interrupt)
    assert main(["resnet", "photos", "--weights", "model", "--nvml", "log.csv"]) == 130
    log = (tmp_path / "log.csv").read_text()
    assert "load,begin" in log and "classify,end" in log
