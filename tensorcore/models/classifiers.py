"""Pretrained image classifiers of timm and torchvision, compiled with their preprocessing and class names."""

import dataclasses
import importlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorcore.data.preprocessing import Preprocessing
from tensorcore.graph import compilation
from tensorcore.graph.model import CompiledModel, load
from tensorcore.graph.operators import FLOAT_DTYPE_NAMES, Input
from tensorcore.graph.sizes import BATCH
from tensorcore.models.timm_config import TimmConfig

_LABEL_KEYS = ("label_names", "label_descriptions")


class ClassifierDescription(NamedTuple):
    class_count: int
    labels: TimmConfig
    preprocessing: Preprocessing
    preprocessing_source: str


def load_classifier(
    name: str | Path, precision: str | None = None, image_size: int | None = None, calibration: Any = None
) -> CompiledModel:
    """Compile a pretrained classifier, or read a saved one. Its `metadata` has its preprocessing and class names.

    `name` is "timm/NAME" or another Hugging Face repository in timm's format, such a directory, "torchvision/NAME"
    with optional weights as in "torchvision/resnet50.IMAGENET1K_V1", or a file. A bare name is torchvision's if it has
    one, and otherwise timm's. `precision` defaults to "fp16" and `image_size` to the weights' own, or to the file's.
    "int8" needs `calibration` images, as in `tc.compile`.
    """
    path = Path(name).expanduser()
    if path.is_file() or (path.suffix == ".safetensors" and not path.is_dir()):
        model = load(path)
        if precision in (None, model.precision) and calibration is None:
            return model
        return compilation.compile(model, precision=precision or model.precision, calibration=calibration)
    module, preprocessing, labels = load_module(str(name))
    size = image_size or preprocessing.crop
    preprocessing = dataclasses.replace(
        preprocessing, crop=size, resize=size * preprocessing.resize // preprocessing.crop
    )
    example = np.empty((1, 3, size, size), np.float32)
    model = compilation.compile(module.eval(), example, precision=precision or "fp16", calibration=calibration)
    model.metadata.update(preprocessing=dataclasses.asdict(preprocessing), **labels)
    return model


def describe_classifier(model: CompiledModel, name: str) -> ClassifierDescription:
    """Raise ValueError unless `model` maps a batch of square RGB images to logits."""
    graph = model.graph
    shapes = [node.shape for node in (*graph.inputs, *graph.outputs)]
    match shapes, graph.output_structure:
        case [(batch_size, 3, int(height), int(width)), (row_count, int(class_count))], 0 if (
            height == width and batch_size == row_count == BATCH
        ):
            labels = TimmConfig(path=Path(name), fields=model.metadata)
        case _:
            raise ValueError(f"{name} has shapes {shapes}, and a classifier maps (BATCH, 3, N, N) to (BATCH, classes)")
    image_input = graph.inputs[0].operator
    assert isinstance(image_input, Input)
    if image_input.dtype not in FLOAT_DTYPE_NAMES:
        raise ValueError(f"{name} takes {image_input.dtype}: compile it with an example of normalised floats")
    if "preprocessing" not in model.metadata:
        preprocessing = Preprocessing(resize=width * Preprocessing.resize // Preprocessing.crop, crop=width)
        return ClassifierDescription(
            class_count, labels, preprocessing, f"torchvision's default, because {name} has none"
        )
    try:
        fields = dict(model.metadata["preprocessing"])
        fields.update({key: tuple(fields[key]) for key in ("mean", "std") if key in fields})
        preprocessing = Preprocessing(**fields)
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot use the preprocessing in {name}: {error}") from error
    return ClassifierDescription(class_count, labels, preprocessing, f"from {name}")


def load_module(name: str) -> tuple[Any, Preprocessing, dict[str, Any]]:
    """Return a pretrained PyTorch module, its preprocessing, and timm's fields for its class names."""
    if (path := Path(name).expanduser()).is_dir():
        return _load_timm_module(f"local-dir:{path}")
    owner, _, model_name = name.rpartition("/")
    if owner == "torchvision" or (not owner and _is_torchvision_name(name)):
        return _load_torchvision_module(model_name)
    return _load_timm_module(f"hf-hub:{name}" if owner else name)


def _is_torchvision_name(name: str) -> bool:
    models = _import_library("torchvision").models
    architecture, _, weights_name = name.partition(".")
    if architecture not in models.list_models(models):
        return False
    return not weights_name or weights_name in models.get_model_weights(architecture).__members__


def _load_torchvision_module(name: str) -> tuple[Any, Preprocessing, dict[str, Any]]:
    """Each of its classifiers has ImageNet's classes."""
    if not _is_torchvision_name(name):
        raise ValueError(f"torchvision has no classifier {name!r}")
    models = _import_library("torchvision").models
    architecture, _, weights_name = name.partition(".")
    weights = models.get_model_weights(architecture)[weights_name or "DEFAULT"]
    transform = weights.transforms()
    preprocessing = Preprocessing(
        resize=transform.resize_size[0],
        crop=transform.crop_size[0],
        interpolation=transform.interpolation.value,
        mean=tuple(transform.mean),
        std=tuple(transform.std),
    )
    return models.get_model(architecture, weights=weights), preprocessing, {}


def _load_timm_module(name: str) -> tuple[Any, Preprocessing, dict[str, Any]]:
    timm = _import_library("timm")
    try:
        module = timm.create_model(name, pretrained=True)
    except Exception as error:  # The exception types depend on timm's version and on its HTTP library.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"timm cannot load {name}: {cause}") from error
    fields = module.pretrained_cfg
    labels = {key: fields[key] for key in _LABEL_KEYS if fields.get(key)}
    return module, TimmConfig(path=Path(name), fields=fields).get_preprocessing(), labels


def _import_library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"this model needs {name}: `pip install {name}`, or pass a saved model") from error
