"""Enumerates and reads the image files in a directory or a tar."""

import os
import stat
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tensorcore.data.archives import is_tar, iter_tar_members

MAX_FILE_BYTES = 256 << 20

# Pillow cannot decode the last three. They are listed so that such files are reported as skipped.
IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm",
    ".heic", ".heif", ".jxl",
)  # fmt: skip
_FILE_SIZE_ERROR = f"the file is over the limit of {MAX_FILE_BYTES >> 20} MiB"
_FILE_TYPE_ERROR = "not a regular file"


class ImageFile(NamedTuple):
    """A file's path relative to its directory or tar, and either its `content` or a `read_error`."""

    name: str
    content: bytes = b""
    read_error: str | None = None


def iter_image_files(path: str | Path) -> Iterator[ImageFile]:
    """Iterate over a single file, the images under a directory in name order, or those of a tar in archive order."""
    path = Path(path).expanduser()
    if is_tar(path):
        return _iter_tar_images(path)
    if path.is_dir():
        root = f"{path}/"
        return (_read_image_file(root + name, name) for name in _iter_image_names(root))
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    return iter([_read_image_file(str(path), path.name)])


def count_images(path: Path, max_count: int | None = None) -> int | None:
    """Return the number of image files at `path`, up to `max_count`, or None for a tar, which has no index."""
    if is_tar(path):
        return None
    if not path.is_dir():
        return 1
    return sum(1 for _ in islice(_iter_image_names(f"{path}/"), max_count))


def _is_hidden(name: str) -> bool:
    return (name.startswith(".") and name not in (".", "..")) or name == "__MACOSX"


def _iter_image_names(root: str, prefix: str = "", ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """Follows symbolic links to directories, which ImageNet subsets often use, unless they form a cycle."""
    directory = os.path.realpath(root + prefix)
    if directory in ancestors:
        return
    with os.scandir(directory) as entries:
        names = sorted(entry.name + "/" * entry.is_dir() for entry in entries if not _is_hidden(entry.name))
    for name in names:
        if name.lower().endswith(IMAGE_SUFFIXES):
            yield prefix + name
        elif name.endswith("/") and name != "lost+found/":
            yield from _iter_image_names(root, prefix + name, ancestors | {directory})


def _read_image_file(path: str, name: str) -> ImageFile:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Twice as fast as open(), and a FIFO cannot block it.
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                return ImageFile(name=name, read_error=_FILE_TYPE_ERROR)
            if status.st_size > MAX_FILE_BYTES:
                return ImageFile(name=name, read_error=_FILE_SIZE_ERROR)
            return ImageFile(name=name, content=os.read(descriptor, status.st_size))
        finally:
            os.close(descriptor)
    except OSError as error:
        return ImageFile(name=name, read_error=error.strerror)


def _iter_tar_images(path: Path) -> Iterator[ImageFile]:
    def is_image(name: str) -> bool:
        return name.lower().endswith(IMAGE_SUFFIXES) and not any(map(_is_hidden, name.split("/")))

    for member in iter_tar_members(path, is_image, MAX_FILE_BYTES):
        name = member.name.removeprefix("./")
        if member.content is not None:
            yield ImageFile(name=name, content=member.content)
        elif member.is_link:
            yield ImageFile(name=name, read_error="a link; create the tar with --dereference --hard-dereference")
        elif member.size_bytes > MAX_FILE_BYTES:
            yield ImageFile(name=name, read_error=_FILE_SIZE_ERROR)
        else:
            yield ImageFile(name=name, read_error=_FILE_TYPE_ERROR)
