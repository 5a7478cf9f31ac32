import tarfile

import pytest

from tensorcore.data import archives
from tests.data.samples import fuzz_reader, write_tar

FILES = {"a": b"1" * 700, "empty": b"", "é/" + "subdir/" * 20 + "b c": b"2" * 512, "z": b"3"}


def read_contents(path, name_filter=lambda name: True, max_bytes=1000):
    return {member.name: member.content for member in archives.iter_tar_members(path, name_filter, max_bytes)}


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("mode", ["w", "w:gz", "w:xz"])
def test_reads_every_format_and_compression(tmp_path, format, mode):
    path = write_tar(tmp_path / "x.tar", FILES, mode, format)
    assert read_contents(path) == FILES
    assert read_contents(path, lambda name: len(name) == 1, max_bytes=10) == {"a": None, "z": b"3"}


@pytest.mark.parametrize("length", [0, 100, 600, 1536, 1600])
def test_truncated_archive_is_rejected(tmp_path, length):
    path = write_tar(tmp_path / "x.tar", FILES)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match="truncated"):
        read_contents(path)


@pytest.mark.parametrize("corruption", [b"X", bytes(512)], ids=["changed", "zeroed"])
def test_corrupt_header_is_rejected(tmp_path, corruption):
    path = write_tar(tmp_path / "x.tar", FILES)
    with open(path, "r+b") as file:
        file.seek(1536)
        file.write(corruption)
    with pytest.raises(ValueError, match="corrupt"):
        read_contents(path)


@pytest.mark.parametrize("type_flag", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
def test_oversized_member_is_rejected_from_its_header(tmp_path, type_flag):
    member = tarfile.TarInfo("huge")
    member.size, member.type = 1 << 40, type_flag
    (tmp_path / "x.tar").write_bytes(member.tobuf(tarfile.GNU_FORMAT))
    with pytest.raises(ValueError, match="over the limit"):
        read_contents(tmp_path / "x.tar")


def test_member_count_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_MEMBER_COUNT", 3)
    with pytest.raises(ValueError, match="limit of 3 members"):
        read_contents(write_tar(tmp_path / "x.tar", FILES))


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_fuzzed_archives(tmp_path, mode):
    fuzz_reader(
        read_contents, tmp_path / "bad.tar", write_tar(tmp_path / "x.tar", FILES, mode).read_bytes(), prefix_bytes=5000
    )
