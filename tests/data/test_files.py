import gzip
import hashlib
import lzma

import pytest

from tensorcore.data.files import download_file, open_atomic_output, read_bytes


@pytest.mark.parametrize("compress", [bytes, gzip.compress, lzma.compress])
def test_read_bytes_limits_the_decompressed_size(tmp_path, compress):
    (tmp_path / "f").write_bytes(compress(bytes(1 << 20)))
    assert read_bytes(tmp_path / "f", 1 << 20) == bytes(1 << 20)
    (tmp_path / "f").write_bytes(compress(bytes(2 << 20)))
    with pytest.raises(ValueError, match="over the limit of 1 MiB"):
        read_bytes(tmp_path / "f", 1 << 20)


def test_interrupted_write_preserves_the_existing_file(tmp_path):
    (tmp_path / "out").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), open_atomic_output(tmp_path / "out") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_atomic_write_preserves_symlinks_and_permissions(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    with open_atomic_output(tmp_path / "link") as file:
        file.write(b"new")
    assert (tmp_path / "real").read_bytes() == b"new" and (tmp_path / "real").stat().st_mode & 0o777 == 0o600


def test_download_is_discarded_unless_its_checksum_matches(tmp_path):
    source = tmp_path / "source"
    target = tmp_path / "cache" / "file"
    md5 = hashlib.md5(b"content").hexdigest()
    with pytest.raises(OSError, match="pass the local path"):
        download_file(source.as_uri(), md5, target)
    source.write_bytes(b"cont")
    with pytest.raises(OSError, match="checksum does not match"):
        download_file(source.as_uri(), md5, target)
    assert not list(target.parent.iterdir())
    source.write_bytes(b"content")
    assert download_file(source.as_uri(), md5, target).read_bytes() == b"content"
    source.unlink()
    assert download_file(source.as_uri(), md5, target) == target
