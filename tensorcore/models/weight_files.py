"""Resolves a `weights` argument to its files, on disk or on Hugging Face."""

import os
import re
from pathlib import Path

_WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")
_TIMM_WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")
_CONFIG_NAME = "config.json"
_CONFIG_PROBE_BYTES = 1 << 24


def find_weight_file(weights: str | Path) -> Path:
    """Return the file that `weights` names, or `model.safetensors` in the directory or Hugging Face repository."""
    file_name = _TIMM_WEIGHT_NAMES[0]
    path = _get_local_path(weights)
    if path is not None:
        return path / file_name if path.is_dir() else path
    path = _download_file(str(weights), file_name)
    if path is None:
        raise FileNotFoundError(f"{weights} has no {file_name} on Hugging Face; pass a local .safetensors or .pth file")
    return path


def find_config_file(weights: str | Path) -> Path | None:
    """Return the `config.json` that describes `weights`, or None if there is none. A failed download is an error."""
    path = _get_local_path(weights)
    if path is None:
        return _download_file(str(weights), _CONFIG_NAME)
    directory = path if path.is_dir() else path.parent
    config_path = directory / _CONFIG_NAME
    if path.is_dir() or path.name in _TIMM_WEIGHT_NAMES:
        return config_path if os.path.lexists(config_path) else None
    # Next to a file of any other name, config.json may belong to another model or to another program.
    if not config_path.is_file() or any((directory / name).exists() for name in _TIMM_WEIGHT_NAMES):
        return None
    with open(config_path, "rb") as file:
        return config_path if b'"pretrained_cfg"' in file.read(_CONFIG_PROBE_BYTES) else None


def _get_local_path(weights: str | Path) -> Path | None:
    """Return the existing path that `weights` names, or None if it is a Hugging Face repository name."""
    if not isinstance(weights, str | Path):
        raise TypeError(f"weights must be a name, a path or a state dict, not {type(weights).__name__}")
    path = Path(weights).expanduser()
    if path.exists():
        return path
    if isinstance(weights, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", weights) and path.suffix not in _WEIGHT_SUFFIXES:
        return None
    raise FileNotFoundError(f"{weights} is neither a file nor a Hugging Face name of the form owner/model")


def _download_file(repository: str, file_name: str) -> Path | None:
    """Return the cached copy of a file, or None if Hugging Face reports that `repository` has no such file."""
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    # The cache also records absent files. Reading it first makes a warm start fast, and independent of the network.
    if (cached := huggingface_hub.try_to_load_from_cache(repository, file_name)) is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file_name))
    except Exception as error:  # The exception types depend on the HTTP library under huggingface_hub.
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise FileNotFoundError(
            f"cannot download {file_name} of {repository} from Hugging Face ({cause}). "
            "Check the name and the network, or pass a local .safetensors or .pth file as the weights."
        ) from error
