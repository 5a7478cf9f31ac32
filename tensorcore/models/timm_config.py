"""Interprets timm's `config.json` as timm does: the architecture, the preprocessing and the class names."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorcore.data.files import read_bytes
from tensorcore.data.preprocessing import Preprocessing

MAX_CONFIG_BYTES = 16 << 20

#: The values that timm uses for keys that `pretrained_cfg` omits.
_DATA_DEFAULTS: dict[str, Any] = {
    "input_size": (3, 224, 224),
    "crop_pct": 0.875,
    "crop_mode": "center",
    "interpolation": "bicubic",
    "mean": Preprocessing.mean,
    "std": Preprocessing.std,
}
_TIMM_KEYS = ("architecture", "model_args", "label_names", *_DATA_DEFAULTS)
_RESNET18_NAME = re.compile(r"(ssl_|swsl_|gluon_)?resnet18(_v1b)?(\..+)?", re.IGNORECASE)
#: The values of timm's ResNet constructor arguments that give a plain ResNet-18. None is accepted for all of them.
_RESNET18_ARGUMENTS: dict[str, tuple[object, ...]] = {
    "act_layer": ("relu",),
    "avg_down": (False,),
    "base_width": (64,),
    "block_args": ({},),
    "block_reduce_first": (1,),
    "cardinality": (1,),
    "channels": ([64, 128, 256, 512],),
    "down_kernel_size": (1,),
    "global_pool": ("avg", "fast", "fastavg"),
    "in_chans": (3,),
    "label_offset": (0,),
    "layers": ([2, 2, 2, 2],),
    "norm_layer": ("batchnorm", "batchnorm2d"),
    "output_stride": (32,),
    "replace_stem_pool": (False,),
    "stem_type": ("",),
    "stem_width": (64,),
}
#: They affect only training, or the shape of the head, which the tensors determine.
_IGNORED_ARGUMENTS = ("drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last", "num_classes", "pretrained")


@dataclass(frozen=True)
class TimmConfig:
    """`fields` holds the keys of `pretrained_cfg`, overridden by the top-level keys where timm does so."""

    path: Path
    fields: Mapping[str, Any]

    def get_preprocessing(self) -> Preprocessing:
        """Return the equivalent of timm's evaluation transform. Raises ValueError if it is unsupported."""
        values = {key: self.fields.get(key) or default for key, default in _DATA_DEFAULTS.items()}
        try:
            channel_count, height, width = values["input_size"]
            if channel_count != 3 or height != width or not isinstance(width, int):
                raise ValueError(f"input_size must be square, [3, N, N], not {values['input_size']}")
            mean = tuple(map(float, values["mean"]))
            std = tuple(map(float, values["std"]))
            return Preprocessing(
                resize=math.floor(width / values["crop_pct"]),
                crop=width,
                interpolation=values["interpolation"],
                mean=mean * 3 if len(mean) == 1 else mean,
                std=std * 3 if len(std) == 1 else std,
                crop_mode=values["crop_mode"],
            )
        except (ValueError, TypeError, ArithmeticError) as error:
            raise ValueError(f"cannot use the preprocessing in {self.path}: {error}") from error

    def get_label_names(self, class_count: int) -> list[str] | None:
        """Return each class's name, or None without `label_names`. A class that a mapping omits is named by index."""
        names = self.fields.get("label_names")
        if not names:
            return None
        indices = [str(index) for index in range(class_count)]
        if isinstance(names, dict) and names.keys() <= set(indices):
            names = [names.get(index, index) for index in indices]
        if not isinstance(names, list) or len(names) != class_count:
            raise ValueError(f"label_names in {self.path} does not match the {class_count:,} classes of fc.weight")
        return [str(name) for name in names]

    def get_label_description(self, label_name: str) -> str:
        """Return the entry of `label_descriptions` for `label_name`, or else `label_name`."""
        descriptions = self.fields.get("label_descriptions")
        return str(descriptions.get(label_name, label_name)) if isinstance(descriptions, dict) else label_name


def read_timm_config(path: Path) -> TimmConfig | None:
    """Parse `path` and check that it describes ResNet-18. Returns None if the file has none of timm's keys."""
    content = read_bytes(path, MAX_CONFIG_BYTES)
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise ValueError(f"{path} must contain a JSON object, not a {type(document).__name__}")
    fields = document.get("pretrained_cfg", document)  # The legacy format is flat.
    model_args = document.get("model_args") or {}
    if not isinstance(fields, dict) or not isinstance(model_args, dict):
        raise ValueError(f"pretrained_cfg and model_args in {path} must be JSON objects")
    if fields is document and document.keys().isdisjoint(_TIMM_KEYS):
        return None
    fields = {"label_names": document.get("labels")} | fields
    fields |= {key: document[key] for key in ("label_names", "label_descriptions") if key in document}
    # Older versions of timm record the pooling type only at the top level.
    arguments = {"global_pool": document.get("global_pool"), "label_offset": fields.get("label_offset")} | model_args
    check_architecture(str(path), document.get("architecture", "resnet18"), arguments)
    return TimmConfig(path=path, fields=fields)


def check_architecture(source: str, architecture: object, arguments: Mapping[str, object]) -> None:
    """Raise ValueError unless `timm.create_model(architecture, **arguments)` is a plain ResNet-18."""
    if not _RESNET18_NAME.fullmatch(str(architecture)):
        raise ValueError(f"{source} has architecture {architecture!r}; only 'resnet18' is supported")
    for name, value in arguments.items():
        supported_values = _RESNET18_ARGUMENTS.get(name, ())
        normalised_value = value.lower() if isinstance(value, str) else value
        if value is not None and name not in _IGNORED_ARGUMENTS and normalised_value not in supported_values:
            expected = f"{name}={supported_values[0]!r}" if supported_values else f"no {name}"
            raise ValueError(f"{source} sets {name}={value!r}; only a ResNet-18 with {expected} is supported")
