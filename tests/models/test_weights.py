import argparse
import json
import os
import pickle

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tensorcore.data import Preprocessing
from tensorcore.models.weights import get_resnet18_shapes, load_resnet18, resnet18_preprocessing

TENSORS = {name: np.full(shape, n, np.float32) for n, (name, shape) in enumerate(get_resnet18_shapes(10).items())}


def assert_loads(weights):
    loaded = load_resnet18(weights)
    assert list(loaded) == list(TENSORS)
    assert all(loaded[name].dtype == np.float32 and np.array_equal(loaded[name], TENSORS[name]) for name in TENSORS)


def add_prefix(prefix, tensors=TENSORS):
    return {prefix + name: value for name, value in tensors.items()}


def test_nested_and_prefixed_state_dicts():
    assert_loads(TENSORS | {"bn1.num_batches_tracked": np.array(5)})
    assert_loads({"epoch": 3, "state_dict": add_prefix("module."), "optimizer": {"state": {0: {"step": 1}}}})
    assert_loads({"model": add_prefix("_orig_mod."), "model_ema": dict.fromkeys(TENSORS)})
    assert_loads({"state_dict": add_prefix("model.") | {"criterion.weight": np.ones(10)}, "rng_state": np.ones(4)})
    assert_loads(TENSORS | {"epoch": 3, "best_accuracy": np.float64(0.7)})
    assert not np.shares_memory(load_resnet18(TENSORS)["fc.bias"], TENSORS["fc.bias"])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_safetensors(tmp_path, dtype):
    save_file({name: value.astype(dtype) for name, value in TENSORS.items()}, tmp_path / "model.safetensors")
    assert_loads(tmp_path / "model.safetensors")
    assert_loads(str(tmp_path))
    os.truncate(tmp_path / "model.safetensors", 1 << 20)
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        load_resnet18(tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_checkpoints(tmp_path, zipped):
    torch = pytest.importorskip("torch")
    tensors = {name: torch.tensor(value).bfloat16() for name, value in TENSORS.items()}
    checkpoint = {"state_dict": add_prefix("module.", tensors), "args": argparse.Namespace(), "best": np.float64(0.7)}
    torch.save(checkpoint, tmp_path / "best.pth.tar", _use_new_zipfile_serialization=zipped)
    torch.save({}, tmp_path / "empty.pth", _use_new_zipfile_serialization=zipped)
    try:
        torch.load(tmp_path / "empty.pth", weights_only=True)
    except pickle.UnpicklingError:  # Recent versions of PyTorch have no safe loader for the legacy format.
        assert not zipped
        with pytest.raises(ValueError, match=r"format of PyTorch 1\.5 .* save it again"):
            load_resnet18(tmp_path / "best.pth.tar")
        return
    assert_loads(tmp_path / "best.pth.tar")
    os.truncate(tmp_path / "best.pth.tar", 1 << 20)
    with pytest.raises(ValueError, match=r"best\.pth\.tar is truncated"):
        load_resnet18(tmp_path / "best.pth.tar")


def test_checkpoint_cannot_execute_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    pytest.importorskip("torch").save({"conv1.weight": DirectoryCreator()}, tmp_path / "w.pth")
    with pytest.raises(ValueError, match="could execute code"):
        load_resnet18(tmp_path / "w.pth")
    assert not (tmp_path / "ran").exists()


INVALID_STATE_DICTS = {
    "no tensor layer2.0.bn1.bias": {name: value for name, value in TENSORS.items() if name != "layer2.0.bn1.bias"},
    r"conv1.weight .* shape \(64, 1, 7, 7\)": TENSORS | {"conv1.weight": np.zeros((64, 1, 7, 7))},
    r"fc.bias .* needs \(10,\)": TENSORS | {"fc.bias": np.zeros(1000)},
    "fc.bias .* NaN": TENSORS | {"fc.bias": np.full(10, np.nan)},
    "negative variance": TENSORS | {"bn1.running_var": -np.ones(64)},
    "unexpected tensor layer1.2.conv1.weight": TENSORS | {"layer1.2.conv1.weight": np.zeros(1)},
    "unexpected tensor avgpool.p": TENSORS | {"avgpool.p": np.ones(1)},
    "unexpected tensor temperature": {"model": TENSORS | {"temperature": np.array(2.0)}},
    "unexpected tensor normalize.mean": add_prefix("backbone.") | {"normalize.mean": np.ones(3)},
    "several networks": add_prefix("teacher.") | add_prefix("student."),
}


@pytest.mark.parametrize("message", INVALID_STATE_DICTS)
def test_error_names_the_invalid_tensor(message):
    with pytest.raises(ValueError, match=message):
        load_resnet18(INVALID_STATE_DICTS[message])


def test_missing_empty_and_oversized_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="neither a file nor"):
        load_resnet18("checkpoints/missing.pth")
    (tmp_path / "w").touch()
    for size, message in ((0, "truncated"), (2 << 30, "over the limit")):
        os.truncate(tmp_path / "w", size)
        with pytest.raises(ValueError, match=message):
            load_resnet18(tmp_path / "w")


def test_download_error_suggests_a_local_file(monkeypatch):
    def raise_connection_error(*_):
        raise ConnectionError("no route\nand details")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_connection_error)
    with pytest.raises(OSError, match=r"\(no route\).*pass a local"):
        load_resnet18("someone/resnet18")


def test_unknown_weights_use_their_config_or_torchvision_defaults(tmp_path):
    assert resnet18_preprocessing(TENSORS) == resnet18_preprocessing(tmp_path, TENSORS) == Preprocessing()
    config = {
        "input_size": [3, 160, 160],
        "crop_pct": 0.95,
        "interpolation": "bicubic",
        "mean": [0] * 3,
        "std": [1] * 3,
    }
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": config}))
    assert resnet18_preprocessing(tmp_path, TENSORS) == Preprocessing(168, 160, "bicubic", (0, 0, 0), (1, 1, 1))
