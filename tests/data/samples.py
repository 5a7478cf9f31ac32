"""Builds valid and corrupt files for the readers' tests."""

import io
import random
import tarfile

import numpy as np
from PIL import Image


def make_image(width=64, height=48, seed=0):
    """Return a smooth RGB image with no rotation or reflection symmetry."""
    control_points = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
    return Image.fromarray(control_points).resize((width, height), Image.Resampling.BICUBIC)


def encode_image(image, format="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


def make_exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def write_tar(path, files, mode="w", format=tarfile.PAX_FORMAT):
    with tarfile.open(path, mode, format=format) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def iter_mutations(content, count, prefix_bytes=None):
    """Yield seeded mutations of the first `prefix_bytes`: truncations, substitutions, insertions and deletions."""
    rng = random.Random(0)
    for _ in range(count):
        mutated = bytearray(content)
        for _ in range(rng.choice([1, 1, 2, 8])):
            start = rng.randint(0, min(len(mutated), prefix_bytes or len(mutated)))
            replacement = rng.choice(
                [rng.randbytes(1), rng.randbytes(4), b"\xff" * 4, b"\0", b" ", b"\n", b",", b'"', b"-9"]
            )
            stop = start + rng.choice([0, len(replacement), len(replacement), len(replacement), 7, len(mutated)])
            mutated[start:stop] = replacement if rng.random() < 0.8 else b""
        yield bytes(mutated)


def fuzz_reader(read, path, content, count=300, prefix_bytes=None):
    """Assert that `read` either accepts each mutation of `content` or raises a ValueError that names the file."""
    rejected_count = 0
    for mutated in iter_mutations(content, count, prefix_bytes):
        path.write_bytes(mutated)
        try:
            read(path)
        except ValueError as error:
            assert path.name in str(error)
            rejected_count += 1
    assert rejected_count
