"""File I/O: size-limited reads, atomic writes and verified downloads."""

import gzip
import hashlib
import http.client
import io
import lzma
import os
import shutil
import urllib.request
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import rich.console
import rich.progress

DECOMPRESSION_ERRORS = (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error)
_DECOMPRESSORS_BY_MAGIC: dict[bytes, Callable[[IO[bytes]], Any]] = {b"\x1f\x8b": gzip.open, b"\xfd7": lzma.open}


@contextmanager
def open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    """Open an uncompressed, gzip or xz file. The magic number selects the format, not the suffix."""
    with io.BufferedReader(io.FileIO(path), buffer_size=1 << 20) as file:
        open_decompressor = _DECOMPRESSORS_BY_MAGIC.get(file.peek(2)[:2])
        yield open_decompressor(file) if open_decompressor else file


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Return the decompressed content of `path`. Raises ValueError if it exceeds `max_bytes`."""
    with open_decompressed(path) as file:
        try:
            content = file.read(max_bytes + 1)
        except DECOMPRESSION_ERRORS as error:
            raise ValueError(f"{path} is truncated or corrupt: {error}") from error
    check_size(path, len(content), max_bytes)
    return content


def check_size(name: str | Path, size_bytes: int, max_bytes: int) -> None:
    """Raise ValueError for the file `name` if `size_bytes` exceeds `max_bytes`."""
    if size_bytes > max_bytes:
        raise ValueError(f"{name} is over the limit of {max_bytes >> 20:,} MiB")


@contextmanager
def open_atomic_output(path: str | Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` if the block succeeds. A pipe or a device is written directly."""
    path = Path(path)
    if path.exists() and not path.is_file():
        with open(path, "wb") as stream:
            yield stream
        return
    target_path = path.resolve()
    temporary_path = target_path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        temporary_path.touch()
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from error
    try:
        if target_path.exists():
            shutil.copymode(target_path, temporary_path)
        with open(temporary_path, "wb") as file:
            yield file
        temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def get_download_directory() -> Path:
    """Return the cache directory for downloaded data sets."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tensorcore" / "data"


def download_file(url: str, expected_md5: str, path: Path) -> Path:
    """Download `url` to `path` unless `path` exists. A download that does not match `expected_md5` is discarded."""
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with urllib.request.urlopen(url, timeout=30) as response, open_atomic_output(path) as file:
            digest = hashlib.md5(usedforsecurity=False)
            with rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True) as progress:
                task = progress.add_task(f"Downloading {path.name}", total=int(response.headers["Content-Length"] or 0))
                while chunk := response.read(1 << 18):
                    digest.update(chunk)
                    progress.advance(task, file.write(chunk))
            if digest.hexdigest() != expected_md5:
                raise OSError("the MD5 checksum does not match, so the file is truncated or modified")
    except (OSError, http.client.HTTPException) as error:
        raise OSError(f"cannot download {url}: {error}. Download it manually and pass the local path.") from error
    return path
