"""ResNet-18's weights, from Hugging Face, a file or a mapping, and their preprocessing."""

import argparse
import hashlib
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (registers bfloat16 with NumPy, for safetensors files)
import numpy as np
import safetensors

from tensorcore.data.files import check_size
from tensorcore.data.preprocessing import Preprocessing
from tensorcore.models.timm_config import TimmConfig, check_architecture, read_timm_config
from tensorcore.models.weight_files import find_config_file, find_weight_file

type Weights = str | Path | Mapping[str, Any] | None

DEFAULT_RESNET18 = "timm/resnet18.a1_in1k"
MAX_WEIGHT_BYTES = 1 << 30

_MAX_CLASS_COUNT = MAX_WEIGHT_BYTES // (512 * 4)  # A row of fc.weight has 512 float32 values.
_BATCH_NORM_FIELDS = ("weight", "bias", "running_mean", "running_var")
#: Tensors that training and profiling tools add to a state dict, and that do not affect inference.
_TRAINING_STATE_NAME = re.compile(
    r"(^|[._])(ema|criterion|loss|num_batches_tracked|n_averaged|total_ops|total_params)([._]|$)"
)


class _PublishedWeights(NamedTuple):
    stem_digest: str  # See `_hash_stem`.
    preprocessing: Preprocessing


_PUBLISHED_WEIGHTS = {
    DEFAULT_RESNET18: _PublishedWeights(
        stem_digest="63039a0582ae6822", preprocessing=Preprocessing(resize=235, crop=224, interpolation="bicubic")
    ),
    "timm/resnet18.tv_in1k": _PublishedWeights(
        stem_digest="814fdb649788907a", preprocessing=Preprocessing(resize=256, crop=224, interpolation="bilinear")
    ),
}


def load_resnet18(weights: Weights = None) -> dict[str, np.ndarray]:
    """Return a validated float32 copy of ResNet-18's tensors, under torchvision's names.

    `weights` is a Hugging Face name, a `.safetensors` or `.pth` file, a directory with `model.safetensors`, or a
    state dict. The tensors may be nested or prefixed, as in `{"state_dict": {"module.conv1.weight": ...}}`, and the
    head may have any number of classes. A timm `config.json` that describes another architecture is an error.
    """
    if isinstance(weights, Mapping):
        return _extract_tensors(weights, "the state dict")
    path = find_weight_file(DEFAULT_RESNET18 if weights is None else weights)
    read_resnet18_config(weights)  # Checks the architecture, which the shapes of the tensors do not determine.
    with open(path, "rb") as file:
        is_pytorch = re.match(rb"PK\x03\x04|\x80[\x02-\x05](\x8a|\x95)", file.read(4))
    checkpoint = _read_pytorch_checkpoint(path) if is_pytorch else read_safetensors(path)[0]
    return _extract_tensors(checkpoint, str(weights or DEFAULT_RESNET18))


def resnet18_preprocessing(weights: Weights, tensors: Mapping[str, np.ndarray] | None = None) -> Preprocessing:
    """Return the preprocessing for `weights`. Pass the result of `load_resnet18` as `tensors` to avoid reloading.

    A timm `config.json` takes precedence. Without one, the two published checkpoints are recognised by their content,
    and any other weights get torchvision's preprocessing.
    """
    return select_preprocessing(read_resnet18_config(weights), tensors or load_resnet18(weights))[0]


def read_resnet18_config(weights: Weights) -> TimmConfig | None:
    """Return the timm `config.json` of `weights`, or None if there is none."""
    if weights is None or isinstance(weights, Mapping):
        return None
    if isinstance(weights, str) and weights in _PUBLISHED_WEIGHTS and not Path(weights).exists():
        return None  # `_PUBLISHED_WEIGHTS` has the same values, so the cached weight file suffices offline.
    path = find_config_file(weights)
    return None if path is None else read_timm_config(path)


def select_preprocessing(config: TimmConfig | None, tensors: Mapping[str, np.ndarray]) -> tuple[Preprocessing, str]:
    """Return the preprocessing for a checkpoint, and a description of its source."""
    if config is not None:
        return config.get_preprocessing(), f"from {config.path}"
    digest = _hash_stem(tensors["conv1.weight"])
    for name, published in _PUBLISHED_WEIGHTS.items():
        if digest == published.stem_digest:
            return published.preprocessing, f"as {name}, whose conv1.weight these weights have"
    return Preprocessing(), "torchvision's default, because these weights have no timm config.json"


def _hash_stem(filters: np.ndarray) -> str:
    """Return a digest of the 9,408 sign bits, which conversion to any floating-point type preserves."""
    return hashlib.sha256(np.packbits(np.signbit(filters)).tobytes()).hexdigest()[:16]


def get_resnet18_shapes(classes: int = 1000) -> dict[str, tuple[int, ...]]:
    """Return the name and shape of each tensor, in layer order."""
    shapes: dict[str, tuple[int, ...]] = {}

    def add_conv_norm(conv_name: str, norm_name: str, out_channels: int, in_channels: int, kernel_size: int) -> None:
        shapes[f"{conv_name}.weight"] = (out_channels, in_channels, kernel_size, kernel_size)
        shapes.update({f"{norm_name}.{field}": (out_channels,) for field in _BATCH_NORM_FIELDS})

    add_conv_norm("conv1", "bn1", 64, 3, 7)
    in_channels = 64
    for stage, stage_channels in enumerate((64, 128, 256, 512), 1):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            add_conv_norm(f"{block}.conv1", f"{block}.bn1", stage_channels, in_channels, 3)
            add_conv_norm(f"{block}.conv2", f"{block}.bn2", stage_channels, stage_channels, 3)
            if in_channels != stage_channels:
                add_conv_norm(f"{block}.downsample.0", f"{block}.downsample.1", stage_channels, in_channels, 1)
            in_channels = stage_channels
    return shapes | {"fc.weight": (classes, 512), "fc.bias": (classes,)}


def read_safetensors(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return the tensors and the metadata of a safetensors file."""
    check_size(path, path.stat().st_size, MAX_WEIGHT_BYTES)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:  # The last two mean an unknown dtype.
        raise ValueError(f"{path} is truncated, corrupt or not a weight file: {error}") from error


def _read_pytorch_checkpoint(path: Path) -> Mapping[str, Any]:
    check_size(path, path.stat().st_size, MAX_WEIGHT_BYTES)
    # Check the uncompressed size too. `torch.load` reports an invalid archive.
    with suppress(zipfile.BadZipFile, NotImplementedError), zipfile.ZipFile(path) as archive:
        check_size(path, sum(member.file_size for member in archive.infolist()), MAX_WEIGHT_BYTES)
    try:
        import torch
    except ImportError as error:
        raise ImportError(f"reading {path} needs PyTorch: install it, or use a .safetensors file") from error
    if torch.__version__ < "2.6":  # a TorchVersion, which compares as a version
        raise ImportError(f"reading {path} needs PyTorch 2.6 or later: in older ones a file can execute code")
    try:
        with torch.serialization.safe_globals(_list_safe_globals()), open(path, "rb") as file:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A corrupt pickle can raise almost any exception type.
        if match := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise ValueError(
                f"{path} references {match[1]}, which could execute code; save only model.state_dict()"
            ) from error
        if "not in the zipfile format" in str(error):
            raise ValueError(
                f"{path} is in the format of PyTorch 1.5 and older, which PyTorch {torch.__version__} cannot load "
                "safely; if you trust the file, load it yourself and save it again with torch.save"
            ) from error
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"{path} is truncated, corrupt or not a state dict: {cause}") from error
    if not isinstance(checkpoint, Mapping):
        raise ValueError(f"{path} contains a {type(checkpoint).__name__}, not a state dict")
    return checkpoint


def _list_safe_globals() -> list[Any]:
    """Return the safe types that training scripts save with the weights: their arguments, and NumPy scalars."""
    scalar = np.float64().__reduce__()[0]
    scalar_aliases = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    return [
        argparse.Namespace,
        np.dtype,
        np.dtypes.Float32DType,
        np.dtypes.Float64DType,
        np.dtypes.Int64DType,
        *scalar_aliases,
    ]


def _flatten_mapping(
    mapping: Mapping[str, Any], parent: str = "", max_depth: int = 2
) -> Iterator[tuple[str, str, Any]]:
    """Yield the path of the enclosing mapping, the full dotted name and the value of each leaf."""
    for key, value in mapping.items():
        if isinstance(value, Mapping) and max_depth:
            yield from _flatten_mapping(value, f"{parent}{key}.", max_depth - 1)
        else:
            yield parent, f"{parent}{key}", value


def _extract_network(checkpoint: Mapping[str, Any], source: str) -> tuple[dict[str, Any], list[str]]:
    """Return the entries of the network in `checkpoint`, without their prefix, and the names of sibling tensors.

    A sibling is in the same state dict but outside the prefix, as `head.weight` is next to `backbone.conv1.weight`.
    """
    leaves = list(_flatten_mapping(checkpoint))
    prefixes = {match[1] for _, name, _ in leaves if (match := re.match(r"(|.*?\.)layer[1-4]\.\d", name))}
    prefixes = {prefix for prefix in prefixes if "ema" not in prefix} or prefixes  # Prefer the model to its EMA copy.
    if len(prefixes) > 1:
        raise ValueError(f"{source} contains several networks, under {' and '.join(sorted(prefixes)[:2])}; keep one")
    prefix = next(iter(prefixes), "")
    entries = {name.removeprefix(prefix): value for _, name, value in leaves if name.startswith(prefix)}
    parents = {parent for parent, name, _ in leaves if name.startswith(prefix)}
    siblings = [
        name.removeprefix(parent)
        for parent, name, value in leaves
        if parent in parents and not name.startswith(prefix) and _is_tensor(value)
    ]
    return entries, siblings


def _is_tensor(value: object) -> bool:
    return hasattr(value, "shape") and not isinstance(value, np.generic)


def _check_training_arguments(checkpoint: Mapping[str, Any], source: str) -> None:
    """Check the architecture that timm's training script records in `args`."""
    arguments = checkpoint.get("args")
    if isinstance(arguments, argparse.Namespace) and {"model", "gp"} <= vars(arguments).keys():
        is_repository = ":" in str(arguments.model)  # "hf-hub:owner/model" does not name an architecture.
        model_args = {"global_pool": arguments.gp} | (getattr(arguments, "model_kwargs", None) or {})
        check_architecture(source, "resnet18" if is_repository else arguments.model, model_args)


def _extract_tensors(checkpoint: Mapping[str, Any], source: str) -> dict[str, np.ndarray]:
    """Return ResNet-18's tensors as float32. Raises ValueError for a missing, invalid or unexpected tensor."""
    _check_training_arguments(checkpoint, source)
    entries, siblings = _extract_network(checkpoint, source)
    head_shape = np.shape(entries.get("fc.weight", ()))
    shapes = get_resnet18_shapes(head_shape[0] if head_shape and 0 < head_shape[0] <= _MAX_CLASS_COUNT else 1000)
    tensors = {}
    for name, shape in shapes.items():
        if name not in entries:
            raise ValueError(f"{source} has no tensor {name}; it must be a ResNet-18 with torchvision's names")
        value = entries[name]
        if tuple(np.shape(value)) != shape:
            raise ValueError(f"{name} in {source} has shape {tuple(np.shape(value))}, and ResNet-18 needs {shape}")
        tensor = _copy_as_float32(value)
        if not np.isfinite(tensor).all():
            raise ValueError(f"{name} in {source} contains NaN or infinity")
        if name.endswith("running_var") and tensor.min() < 0:
            raise ValueError(f"{name} in {source} contains a negative variance")
        tensors[name] = tensor
    unexpected_names = [name for name, value in entries.items() if name not in shapes and _is_tensor(value)]
    for name in unexpected_names + siblings:  # The tensors of ResNet-34 are a superset of ResNet-18's.
        if not _TRAINING_STATE_NAME.search(name):
            raise ValueError(f"{source} has the unexpected tensor {name}, so it is not a plain ResNet-18")
    return tensors


def _copy_as_float32(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # PyTorch
        value = value.detach().float().cpu().numpy()
    elif hasattr(value, "get"):  # CuPy
        value = value.get()
    return np.array(value, np.float32, order="C")
