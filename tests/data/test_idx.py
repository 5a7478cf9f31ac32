import gzip
import struct

import numpy as np
import pytest

from tensorcore.data import fashion_mnist, read_idx
from tests.data.samples import fuzz_reader, write_files

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 28, 28), np.uint8)
LABELS = np.uint8([9, 0, 4])


def encode_idx(array, code=0x08):
    return struct.pack(f">xxBB{array.ndim}I", code, array.ndim, *array.shape) + array.tobytes()


@pytest.mark.parametrize(("code", "dtype"), [(9, "i1"), (11, "i2"), (12, "i4"), (13, "f4"), (14, "f8")])
def test_reads_every_dtype_as_big_endian(tmp_path, code, dtype):
    array = np.arange(-3, 3, dtype=dtype).reshape(2, 3)
    (tmp_path / "f").write_bytes(encode_idx(array.astype(f">{dtype}"), code))
    np.testing.assert_array_equal(read_idx(tmp_path / "f"), array, strict=True)


@pytest.mark.parametrize(
    "name", ["t10k-{}-idx{}-ubyte", "t10k-{}.idx{}-ubyte", "FashionMNIST/raw/t10k-{}-idx{}-ubyte.gz"]
)
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_fashion_mnist_finds_every_file_layout(tmp_path, name, compress):
    files = {
        name.format("images", 3): compress(encode_idx(IMAGES)),
        name.format("labels", 1): compress(encode_idx(LABELS)),
    }
    images, labels = fashion_mnist(write_files(tmp_path, files))
    np.testing.assert_array_equal(images, IMAGES[:, None], strict=True)
    assert labels.tolist() == [9, 0, 4]


INVALID_FILES = {
    "not an IDX file": b"<html>",
    "truncated in its header": encode_idx(LABELS)[:6],
    "needs 3 bytes and it has 2": encode_idx(LABELS)[:-1],
    "too long": encode_idx(LABELS) + b"\0",
    "truncated or corrupt": gzip.compress(encode_idx(LABELS))[:-9],
    "not 3 uint8 labels": encode_idx(LABELS[:2]),
    "the label 18": encode_idx(LABELS * 2),
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_invalid_file_is_rejected(tmp_path, message):
    write_files(
        tmp_path, {"t10k-images-idx3-ubyte": encode_idx(IMAGES), "t10k-labels-idx1-ubyte": INVALID_FILES[message]}
    )
    with pytest.raises(ValueError, match=message):
        fashion_mnist(tmp_path)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_fuzzed_idx_files(tmp_path, compress):
    fuzz_reader(read_idx, tmp_path / "images", compress(encode_idx(IMAGES)), prefix_bytes=24)
