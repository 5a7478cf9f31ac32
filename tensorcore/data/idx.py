"""IDX files, the format of MNIST and Fashion-MNIST."""

import math
from pathlib import Path

import numpy as np

from tensorcore.data.files import download_file, get_download_directory, read_bytes

FASHION_CLASS_NAMES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip
MAX_IDX_BYTES = 1 << 30

_DTYPES_BY_CODE = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_RANK = 8
_BASE_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
_MD5_CHECKSUMS = {
    "train": {
        "train-images-idx3-ubyte": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "train-labels-idx1-ubyte": "25c81989df183df01b3e8a0aad5dffbe",
    },
    "test": {
        "t10k-images-idx3-ubyte": "bef4ecab320f06d8554ea6380940ec79",
        "t10k-labels-idx1-ubyte": "bb300cfdad3c16e7a12a480ee83cd310",
    },
}
_SUBDIRECTORIES = ("", "raw", "FashionMNIST/raw")  # torchvision uses the last two.


def read_idx(path: str | Path) -> np.ndarray:
    """Return the array in an IDX file, gzipped or not, in native byte order."""
    content = read_bytes(Path(path), MAX_IDX_BYTES)
    magic = content[:4]  # Two zero bytes, the type code and the rank.
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES_BY_CODE or not 0 < magic[3] <= _MAX_RANK:
        raise ValueError(f"{path} is not an IDX file: it starts with {magic!r}")
    dtype = np.dtype(_DTYPES_BY_CODE[magic[2]])
    header_bytes = 4 + 4 * magic[3]
    if len(content) < header_bytes:
        raise ValueError(f"{path} is truncated in its header")
    shape = tuple(np.frombuffer(content[4:header_bytes], ">u4").tolist())
    expected_bytes = math.prod(shape) * dtype.itemsize
    actual_bytes = len(content) - header_bytes
    if actual_bytes != expected_bytes:
        defect = "truncated" if actual_bytes < expected_bytes else "too long"
        raise ValueError(
            f"{path} is {defect}: shape {shape} needs {expected_bytes:,} bytes and it has {actual_bytes:,}"
        )
    if not expected_bytes:
        raise ValueError(f"{path} has no elements: its shape is {shape}")
    return np.frombuffer(content, dtype, offset=header_bytes).reshape(shape).astype(dtype.newbyteorder("="))


def fashion_mnist(path: str | Path | None = None, split: str = "test") -> tuple[np.ndarray, np.ndarray]:
    """Return the uint8 images (N, 1, 28, 28) and int64 labels of the "train" or "test" split.

    `path` is the directory of the IDX files, gzipped or not. With no `path`, they are downloaded once.
    """
    if split not in _MD5_CHECKSUMS:
        raise ValueError(f"split must be 'train' or 'test', not {split!r}")
    image_path, label_path = (
        _download_idx_file(name, md5) if path is None else _find_idx_file(Path(path).expanduser(), name)
        for name, md5 in _MD5_CHECKSUMS[split].items()
    )
    images = read_idx(image_path)
    labels = read_idx(label_path)
    if images.dtype != np.uint8 or images.shape[1:] != (28, 28):
        raise ValueError(f"{image_path} contains {images.dtype} of shape {images.shape}, not 28×28 images of uint8")
    if labels.dtype != np.uint8 or labels.shape != (len(images),):
        raise ValueError(
            f"{label_path} contains {labels.dtype} of shape {labels.shape}, not {len(images):,} uint8 labels"
        )
    if labels.max() >= len(FASHION_CLASS_NAMES):
        raise ValueError(f"{label_path} contains the label {labels.max()}, outside 0 to 9")
    return images[:, None], labels.astype(np.int64)


def _download_idx_file(name: str, expected_md5: str) -> Path:
    return download_file(
        f"{_BASE_URL}{name}.gz", expected_md5, get_download_directory() / "fashion-mnist" / f"{name}.gz"
    )


def _find_idx_file(directory: Path, name: str) -> Path:
    if not directory.is_dir():
        raise FileNotFoundError(f"{directory} is not a directory; pass the directory that contains {name}.gz")
    for subdirectory in _SUBDIRECTORIES:
        for file_name in (name, f"{name}.gz", name.replace("-idx", ".idx")):  # Some extractors restore a dotted name.
            if (path := directory / subdirectory / file_name).is_file():
                return path
    raise FileNotFoundError(f"{directory} contains neither {name} nor {name}.gz")
