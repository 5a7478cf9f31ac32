import hashlib
import os
import pickle
import struct

import numpy as np
import pytest

from tensorcore.data import cifar, cifar10
from tests.data.samples import fuzz_reader, write_files, write_tar

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 3072), np.uint8)
LABELS = [7, 0]
RECORDS = np.column_stack([np.uint8(LABELS), IMAGES]).tobytes()
# The official files are Python 2 pickles: strings are bytes, and NumPy's modules have their old names.
PYTHON2_PICKLE = (
    b"\x80\x02}q\x01(U\x04dataq\x02cnumpy.core.multiarray\n_reconstruct\nq\x03cnumpy\nndarray\nq\x04K\x00\x85U\x01b\x87R"
    b"q\x05(K\x01K\x02M\x00\x0c\x86cnumpy\ndtype\nq\x06U\x02u1K\x00K\x01\x87Rq\x07(K\x03U\x01|NNNJ\xff\xff\xff\xff"
    b"J\xff\xff\xff\xffK\x00tb\x89T"
    + struct.pack("<i", IMAGES.size)
    + IMAGES.tobytes()
    + b"tbU\x06labels](K\x07K\x00eu."
)


def assert_loads_samples(path, split="test", batch_count=1):
    images, labels = cifar10(path, split)
    np.testing.assert_array_equal(images, np.tile(IMAGES, (batch_count, 1)).reshape(-1, 3, 32, 32), strict=True)
    assert labels.tolist() == LABELS * batch_count


@pytest.mark.parametrize(
    ("subdirectory", "archive", "suffix", "content"),
    [("cifar-10-batches-bin", "binary", ".bin", RECORDS), ("cifar-10-batches-py", "python", "", PYTHON2_PICKLE)],
    ids=["binary", "python"],
)
def test_reads_both_formats_archived_and_extracted(tmp_path, subdirectory, archive, suffix, content):
    names = ["test_batch", *(f"data_batch_{n}" for n in range(1, 6))]
    files = {f"{subdirectory}/{name}{suffix}": content for name in names}
    root = write_files(tmp_path / "unpacked", files)
    tar = write_tar(tmp_path / f"cifar-10-{archive}.tar.gz", files, "w:gz")
    for path in (root, root / subdirectory, tar, tmp_path):
        assert_loads_samples(path)
        assert_loads_samples(path, "train", batch_count=5)
    assert_loads_samples(root / subdirectory / f"test_batch{suffix}")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("order", "CF")
def test_reads_python3_pickles(tmp_path, protocol, order):
    (tmp_path / "test_batch").write_bytes(pickle.dumps({b"data": IMAGES.copy(order), b"labels": LABELS}, protocol))
    assert_loads_samples(tmp_path)


def test_pickle_cannot_execute_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "test_batch").write_bytes(pickle.dumps({"data": DirectoryCreator()}))
    with pytest.raises(ValueError, match="only arrays are allowed"):
        cifar10(tmp_path)
    assert not (tmp_path / "ran").exists()


INVALID_FILES = {
    "is empty": b"",
    "not a multiple of the record size": RECORDS[:-1],
    "label 10": b"\x0a" + RECORDS[1:],
    "truncated": PYTHON2_PICKLE[:4000],
    "memo index": b"\x80\x02}r\xff\xff\xff\x7f.",
    "1 labels": pickle.dumps({"data": IMAGES, "labels": [1]}),
    "not uint8": pickle.dumps({"data": IMAGES / 255, "labels": LABELS}),
    "is missing": pickle.dumps({"data": IMAGES, "fine_labels": LABELS}),
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_invalid_file_is_rejected(tmp_path, message):
    with pytest.raises(ValueError, match=message):
        cifar10(write_files(tmp_path, {"test_batch": INVALID_FILES[message]}))


def test_downloads_without_a_path(tmp_path, monkeypatch):
    tar = write_tar(tmp_path / "source.tar.gz", {"cifar-10-batches-bin/test_batch.bin": RECORDS}, "w:gz")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cifar, "_URL", tar.as_uri())
    monkeypatch.setattr(cifar, "_MD5", hashlib.md5(tar.read_bytes()).hexdigest())
    assert_loads_samples(None)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("content", [RECORDS, PYTHON2_PICKLE], ids=["binary", "python"])
def test_fuzzed_batch_files(tmp_path, content):
    fuzz_reader(cifar10, tmp_path / "test_batch", content, 1000, prefix_bytes=170)
