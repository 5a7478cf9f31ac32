"""A single-pass tar reader that extracts nothing to disk.

`tarfile` is unsuitable: it treats a corrupt header as the end of the archive, it keeps every member in memory, and it
parses headers more slowly than a GPU decodes the images.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from tensorcore.data.files import DECOMPRESSION_ERRORS, open_decompressed

MAX_MEMBER_COUNT = 20_000_000
MAX_MEMBER_BYTES = 4 << 30  # Even skipping a member of a compressed archive decompresses it.

_BLOCK_BYTES = 512
_MAX_HEADER_BYTES = 1 << 20
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz")

# Values of a header's typeflag field.
_FILE_TYPES = b"07\0"
_LINK_TYPES = b"12"
_DIRECTORY_TYPE = ord("5")
_GNU_LONG_NAME_TYPE = ord("L")
_PAX_TYPE = ord("x")
_IGNORED_TYPES = b"gKXV"


class TarMember(NamedTuple):
    name: str
    size_bytes: int
    is_link: bool
    content: bytes | None
    """None for a link, and for a file of more than `max_bytes`."""


class _TarHeader(NamedTuple):
    name: bytes
    size_bytes: int
    type_flag: int


def is_tar(path: Path) -> bool:
    """Return whether `path` has the suffix of an archive that `iter_tar_members` reads."""
    return path.name.lower().endswith(_TAR_SUFFIXES) and not path.is_dir()


def iter_tar_members(path: Path, name_filter: Callable[[str], bool], max_bytes: int) -> Iterator[TarMember]:
    """Yield the files and links that `name_filter` accepts, with the content of each file of at most `max_bytes`."""
    with open_decompressed(path) as stream:
        try:
            yield from _read_members(stream, name_filter, max_bytes)
        except (ValueError, *DECOMPRESSION_ERRORS) as error:
            raise ValueError(f"{path} is truncated, corrupt or not a tar file: {error}") from error


def _read_members(stream: IO[bytes], name_filter: Callable[[str], bool], max_bytes: int) -> Iterator[TarMember]:
    long_name = None
    for _ in range(MAX_MEMBER_COUNT):
        block = _read_exactly(stream, _BLOCK_BYTES)
        if block == bytes(_BLOCK_BYTES):
            if any(stream.read(_MAX_HEADER_BYTES)):  # This read also reaches the checksum of a compressed stream.
                raise ValueError("data follows the end-of-archive marker")
            return
        short_name, size_bytes, type_flag = _parse_header(block)
        padding_bytes = -size_bytes % _BLOCK_BYTES
        if type_flag in (_GNU_LONG_NAME_TYPE, _PAX_TYPE):
            if size_bytes > _MAX_HEADER_BYTES:
                raise ValueError(f"a header of {size_bytes:,} bytes is over the limit of {_MAX_HEADER_BYTES:,}")
            extension = _read_exactly(stream, size_bytes + padding_bytes)[:size_bytes]
            long_name = extension.rstrip(b"\0") if type_flag == _GNU_LONG_NAME_TYPE else _parse_pax_path(extension)
            continue
        name = os.fsdecode(long_name or short_name)
        if size_bytes > MAX_MEMBER_BYTES:
            raise ValueError(f"{name} has {size_bytes:,} bytes, over the limit of {MAX_MEMBER_BYTES:,}")
        if type_flag in _IGNORED_TYPES:
            stream.seek(size_bytes + padding_bytes, os.SEEK_CUR)
            continue
        long_name = None
        is_selected = type_flag != _DIRECTORY_TYPE and name_filter(name)
        reads_content = is_selected and type_flag in _FILE_TYPES and size_bytes <= max_bytes
        content = _read_exactly(stream, size_bytes) if reads_content else None
        stream.seek(padding_bytes if reads_content else size_bytes + padding_bytes, os.SEEK_CUR)
        if is_selected:
            yield TarMember(name=name, size_bytes=size_bytes, is_link=type_flag in _LINK_TYPES, content=content)
    raise ValueError(f"it is over the limit of {MAX_MEMBER_COUNT:,} members")


def _read_exactly(stream: IO[bytes], size_bytes: int) -> bytes:
    content = stream.read(size_bytes)
    if len(content) < size_bytes:
        raise ValueError("unexpected end of file")
    return content


def _parse_header(block: bytes) -> _TarHeader:
    """Parse a ustar or GNU header."""
    checksum_field = block[148:156]
    expected_checksum = sum(block.rstrip(b"\0")) - sum(checksum_field) + 8 * ord(" ")
    if checksum_field.strip(b"\0 ").lstrip(b"0") != b"%o" % expected_checksum:
        raise ValueError("a header has an invalid checksum")
    name = block[:100].partition(b"\0")[0]
    if block[345] and block[257:263] == b"ustar\0":
        name = block[345:500].partition(b"\0")[0] + b"/" + name
    if block[124] & 0x80:  # GNU tar writes sizes of 8 GiB or more in base 256.
        size_bytes = int.from_bytes(block[125:136])
    else:
        size_bytes = abs(int(block[124:136].strip(b"\0 ") or b"0", 8))
    return _TarHeader(name=name, size_bytes=size_bytes, type_flag=block[156])


def _parse_pax_path(records: bytes) -> bytes | None:
    """Return the value of `path` among records of the form "<length> <key>=<value>\\n"."""
    record_start = 0
    while record_start < len(records):
        space_offset = records.index(b" ", record_start)
        record_stop = record_start + int(records[record_start:space_offset])
        if record_stop <= space_offset:
            raise ValueError("an extended header is malformed")
        if records.startswith(b"path=", space_offset + 1):
            return records[space_offset + len(b" path=") : record_stop - 1]
        record_start = record_stop
    return None
