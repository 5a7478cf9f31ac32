import argparse
import json

import ml_dtypes
import numpy as np
import pytest
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from PIL import Image
from safetensors.numpy import save_file

from experiments.benchmarks.weights import make_random_resnet18
from tensorcore.data import Preprocessing
from tensorcore.models.timm_config import read_timm_config
from tensorcore.models.weights import DEFAULT_RESNET18, load_resnet18, resnet18_preprocessing

WEIGHTS = make_random_resnet18()
DATA_CONFIG = {"input_size": [3, 64, 64], "crop_pct": 0.9, "interpolation": "bilinear", "mean": [0.5] * 3}
PREPROCESSING = Preprocessing(71, 64, "bilinear", (0.5, 0.5, 0.5))


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    save_file(WEIGHTS, directory / "model.safetensors")
    return directory


def write_config(directory, **fields):
    (directory / "config.json").write_text(json.dumps({"architecture": "resnet18"} | fields))
    return directory / "config.json"


@pytest.mark.parametrize(
    "fields",
    [
        {"pretrained_cfg": DATA_CONFIG},
        {"pretrained_cfg": DATA_CONFIG | {"crop_mode": "squash"}},
        {"pretrained_cfg": DATA_CONFIG | {"crop_mode": "squash", "crop_pct": 1.0, "interpolation": "bicubic"}},
        {"pretrained_cfg": {"std": [0.25], "test_input_size": [3, 288, 288], "test_crop_pct": 1.0}},
        {"pretrained_cfg": {"num_classes": 1000}, "global_pool": "avg", "model_args": {"drop_rate": 0.1}},
        DATA_CONFIG | {"num_classes": 1000},
    ],
)
def test_preprocessing_equals_timm(model_directory, fields):
    timm = pytest.importorskip("timm")
    config = json.loads(write_config(model_directory, **fields).read_text())
    pretrained_cfg = timm.models.PretrainedCfg(**config.get("pretrained_cfg", config)).to_dict()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=pretrained_cfg))
    preprocessing = resnet18_preprocessing(model_directory)
    for size in (150, 97), (41, 300):
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
        np.testing.assert_array_equal(preprocessing(image), transform(image).numpy(), strict=True)


def test_loads_a_directory_exported_by_timm(tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.create_model("resnet18.a3_in1k", num_classes=2, drop_path_rate=0.1)
    timm.models._hub.save_for_hf(model, tmp_path, {"label_names": ["cat", "dog"]}, safe_serialization="both")
    for weights in tmp_path, tmp_path / "pytorch_model.bin":
        assert resnet18_preprocessing(weights) == Preprocessing(168, 160, "bicubic")
    assert read_timm_config(tmp_path / "config.json").get_label_names(2) == ["cat", "dog"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"crop_mode": "border"}, "crop_mode .* not 'border'"),
        ({"input_size": [3, 128, 256]}, "input_size must be square"),
        ({"crop_pct": 1.15}, "crop <= resize"),
        ({"interpolation": "lanczos"}, "not 'lanczos'"),
        ({"mean": [float("nan")] * 3}, "three finite values"),
    ],
)
def test_unsupported_preprocessing_is_rejected(tmp_path, fields, message):
    write_config(tmp_path, pretrained_cfg=DATA_CONFIG | fields)
    with pytest.raises(ValueError, match=rf"config\.json: .*{message}"):
        resnet18_preprocessing(tmp_path, WEIGHTS)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"architecture": "resnetblur18"}, "architecture 'resnetblur18'"),
        ({"global_pool": "max"}, "global_pool='max'"),
        ({"model_args": {"global_pool": "avgmax"}}, "global_pool='avgmax'"),
        ({"model_args": {"act_layer": "silu"}}, "act_layer='silu'"),
        ({"model_args": {"output_stride": 8}}, "output_stride=8"),
        ({"model_args": {"aa_layer": "blur"}}, "aa_layer='blur'"),
        ({"pretrained_cfg": {"label_offset": 1}}, "label_offset=1"),
        ({"pretrained_cfg": []}, "must be JSON objects"),
    ],
)
def test_other_architectures_are_rejected(model_directory, fields, message):
    write_config(model_directory, **fields)
    for weights in model_directory, model_directory / "model.safetensors":
        with pytest.raises(ValueError, match=message):
            load_resnet18(weights)


def test_timm_training_arguments_are_validated():
    assert load_resnet18({"state_dict": WEIGHTS, "args": argparse.Namespace(model="resnet18.a1_in1k", gp=None)})
    with pytest.raises(ValueError, match="resnetblur18"):
        load_resnet18({"state_dict": WEIGHTS, "args": argparse.Namespace(model="resnetblur18", gp=None)})


def test_config_applies_only_to_its_weight_file(tmp_path):
    (tmp_path / "best.pth").touch()
    write_config(tmp_path, architecture="another program's", learning_rate=0.1)
    assert resnet18_preprocessing(tmp_path / "best.pth", WEIGHTS) == Preprocessing()
    write_config(tmp_path, pretrained_cfg=DATA_CONFIG)
    assert resnet18_preprocessing(tmp_path / "best.pth", WEIGHTS) == PREPROCESSING
    (tmp_path / "model.safetensors").touch()
    assert resnet18_preprocessing(tmp_path / "best.pth", WEIGHTS) == Preprocessing()


def test_label_names_in_every_format(tmp_path):
    for fields in {"labels": ["a", "1"]}, {"label_names": {"0": "a"}}, {"pretrained_cfg": {"label_names": ["a", 1]}}:
        assert read_timm_config(write_config(tmp_path, **fields)).get_label_names(2) == ["a", "1"]
    for names in ["a"], {"2": "a"}, "ab":
        with pytest.raises(ValueError, match=r"label_names .* 2 classes"):
            read_timm_config(write_config(tmp_path, label_names=names)).get_label_names(2)


def test_config_download_failure_is_an_error_unless_the_file_is_absent(monkeypatch, model_directory):
    def download(repository, _):
        raise (EntryNotFoundError if repository == "owner/no-config" else LocalEntryNotFoundError)("offline")

    cache = {"model.safetensors": str(model_directory / "model.safetensors")}
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda _, file_name: cache.get(file_name))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert resnet18_preprocessing("owner/no-config") == Preprocessing()
    assert load_resnet18(DEFAULT_RESNET18)
    with pytest.raises(OSError, match=r"cannot download config\.json of owner/model"):
        resnet18_preprocessing("owner/model", WEIGHTS)


@pytest.mark.usefixtures("test_data")  # With the real data, the real weights are available too.
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_published_weights_keep_their_preprocessing_unless_a_config_differs(tmp_path, dtype):
    tensors = load_resnet18({name: tensor.astype(dtype) for name, tensor in load_resnet18().items()})
    assert resnet18_preprocessing(tensors) == Preprocessing(235, 224, "bicubic")
    write_config(tmp_path, pretrained_cfg=DATA_CONFIG)
    assert resnet18_preprocessing(tmp_path, tensors) == PREPROCESSING
