"""Compiled code on disk. An entry that is missing, damaged or cannot be written only costs a compilation."""

import contextlib
import hashlib
import os
import re
import tempfile
from pathlib import Path

MAX_CACHE_BYTES = 2 << 30

_DIGEST_BYTES = hashlib.sha256().digest_size
# Eviction touches nothing else, since TENSORCORE_CACHE may name a directory that holds other files.
_ENTRY_NAME = re.compile(r".+-[0-9a-f]{32}\.(json|nbc|sm_\w+\.(cubin|ptx))")


def get_directory() -> Path:
    """Return `TENSORCORE_CACHE`, or `tensorcore` in the user's cache directory."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("TENSORCORE_CACHE") or Path(user_cache, "tensorcore"))


def read_entry(name: str) -> bytes | None:
    """Return the entry's content if its checksum matches, and mark it as recently used."""
    path = get_directory() / name
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    content = entry[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == entry[:_DIGEST_BYTES] else None


def write_entry(name: str, content: bytes) -> None:
    """Store an entry atomically, so that processes may race for it."""
    directory = get_directory()
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
            temporary_path = Path(temporary_directory, name)
            temporary_path.write_bytes(hashlib.sha256(content).digest() + content)
            temporary_path.replace(directory / name)
        _evict_entries(directory)


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used entries beyond MAX_CACHE_BYTES."""
    entries = [(entry.stat(), entry.path) for entry in os.scandir(directory) if _ENTRY_NAME.fullmatch(entry.name)]
    total_bytes = 0
    for file_stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        total_bytes += file_stat.st_size
        if total_bytes > MAX_CACHE_BYTES:
            os.unlink(path)
