import io
import multiprocessing
import os
import struct
import subprocess
import sys
import tarfile
import zlib
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image, ImageOps

from tensorcore.data import Preprocessing, pillow
from tensorcore.data.image_files import ImageFile, count_images, iter_image_files
from tensorcore.data.images import iter_image_batches
from tensorcore.data.pillow import THREAD_COUNT, PillowDecoder, SkippedFile, read_pixels
from tensorcore.workers import Worker
from tests.data.samples import encode_image, iter_mutations, make_exif, make_image, write_files, write_tar

PREPROCESSING = Preprocessing(36, 32)
RGB_IMAGE = make_image()
GREY_IMAGE = RGB_IMAGE.convert("L")
PALETTE_IMAGE = RGB_IMAGE.quantize(256)


def decode_pixels(content, apply_exif=True):
    return read_pixels(ImageFile("x.JPEG", content), PREPROCESSING, apply_exif)


ENCODINGS = {  # The file content, the reference image, and the tolerance in 8-bit levels.
    "greyscale": (encode_image(GREY_IMAGE, "JPEG", quality=98), GREY_IMAGE, 3),
    "cmyk": (encode_image(RGB_IMAGE.convert("CMYK"), "JPEG", quality=98), RGB_IMAGE, 3),
    "progressive": (encode_image(RGB_IMAGE, "JPEG", quality=98, subsampling=0, progressive=True), RGB_IMAGE, 3),
    "palette": (encode_image(PALETTE_IMAGE, transparency=bytes([255] * 256)), PALETTE_IMAGE, 0),
    "rgba": (encode_image(RGB_IMAGE.convert("RGBA")), RGB_IMAGE, 0),
    "grey with alpha": (encode_image(GREY_IMAGE.convert("LA")), GREY_IMAGE, 0),
    "16-bit": (encode_image(Image.fromarray(np.asarray(GREY_IMAGE).astype(np.uint16) * 257)), GREY_IMAGE, 0),
    "float": (encode_image(Image.fromarray(np.asarray(GREY_IMAGE) / np.float32(255)), "TIFF"), GREY_IMAGE, 0),
    "webp": (encode_image(RGB_IMAGE, "WEBP", lossless=True), RGB_IMAGE, 0),
    "corrupt exif": (encode_image(RGB_IMAGE, exif=b"Exif\0\0nonsense"), RGB_IMAGE, 0),
    "1x1": (encode_image(Image.new("RGB", (1, 1), "teal")), Image.new("RGB", (50, 50), "teal"), 0),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_decodes_to_the_reference_rgb(encoding):
    content, reference, tolerance = ENCODINGS[encoding]
    assert (
        np.abs(decode_pixels(content).astype(int) - PREPROCESSING.pixels(reference.convert("RGB"))).max() <= tolerance
    )


@pytest.mark.parametrize("dtype, white_level", [("u1", 255), ("<u2", 65535), (">u2", 65535), ("<f4", 1)])
@pytest.mark.parametrize("photometric", ["miniswhite", "minisblack"])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_tiff_photometric_interpretation_is_applied(dtype, white_level, photometric, compression):
    tifffile = pytest.importorskip("tifffile")
    levels = 255 - np.asarray(GREY_IMAGE) if photometric == "miniswhite" else np.asarray(GREY_IMAGE)
    values = (levels.astype(int) * white_level / 255).astype(dtype)
    tifffile.imwrite(stream := io.BytesIO(), values, photometric=photometric, compression=compression)
    np.testing.assert_array_equal(decode_pixels(stream.getvalue()), PREPROCESSING.pixels(GREY_IMAGE.convert("RGB")))


@pytest.mark.parametrize("mode, format", [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "TIFF"), ("RGBA", "WEBP")])
def test_alpha_is_composited_on_white(mode, format):
    foreground = Image.new(mode, GREY_IMAGE.size)
    foreground.putalpha(ImageOps.invert(GREY_IMAGE))
    np.testing.assert_array_equal(
        decode_pixels(encode_image(foreground, format, lossless=True)), PREPROCESSING.pixels(GREY_IMAGE.convert("RGB"))
    )


@pytest.mark.parametrize(
    "mode, format, key",
    [("P", "GIF", 0), ("P", "PNG", 0), ("L", "PNG", 0), ("I;16", "PNG", 0), ("RGB", "PNG", (0, 0, 0))],
)
def test_transparent_colour_key_decodes_to_white(mode, format, key):
    assert (decode_pixels(encode_image(Image.new(mode, (8, 8)), format, transparency=key)) == 255).all()


def test_decodes_48_megapixels():
    content = encode_image(make_image(800, 600).resize((8000, 6000), Image.Resampling.NEAREST), "JPEG", quality=90)
    assert np.abs(decode_pixels(content).astype(int) - PREPROCESSING.pixels(make_image(800, 600))).max() <= 3


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_by_default(orientation):
    tagged = RGB_IMAGE.copy()
    tagged.info["exif"] = make_exif(orientation).tobytes()
    content = encode_image(RGB_IMAGE, exif=make_exif(orientation))
    np.testing.assert_array_equal(decode_pixels(content), PREPROCESSING.pixels(ImageOps.exif_transpose(tagged)))
    np.testing.assert_array_equal(decode_pixels(content, apply_exif=False), PREPROCESSING.pixels(RGB_IMAGE))


def make_png_with_size_header(width, height):
    content = encode_image(RGB_IMAGE)
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


INVALID_FILES = {
    "empty": (b"", "empty"),
    "text": (b"<html>", "not a readable image"),
    "postscript": (encode_image(RGB_IMAGE, "EPS"), "not a readable image"),
    "truncated jpeg": (encode_image(RGB_IMAGE, "JPEG")[:-100], "truncated"),
    "truncated png": (encode_image(RGB_IMAGE)[:-100], "truncated"),
    "huge": (make_png_with_size_header(60_000, 60_000), "over the limit"),
    "long": (make_png_with_size_header(1, 70_000), "over the limit"),
}


@pytest.mark.parametrize("defect", INVALID_FILES)
def test_invalid_file_is_skipped_with_a_reason(defect):
    assert INVALID_FILES[defect][1] in decode_pixels(INVALID_FILES[defect][0]).reason


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF"])
def test_fuzzed_images(format):
    results = [decode_pixels(content) for content in iter_mutations(encode_image(make_image(16, 16), format), 40)]
    assert all(result.reason if isinstance(result, SkippedFile) else result.shape == (32, 32, 3) for result in results)


@pytest.mark.parametrize("container", ["directory", "x.tar", "x.tar.gz"])
def test_hidden_and_non_image_files_are_ignored(tmp_path, container):
    expected_names = ["B.JPG", "a b.jpg", "café/é.jpeg", "x.webp"]
    ignored_names = [".DS_Store", "._x.jpg", "Thumbs.db", "labels.txt", "__MACOSX/a.jpg", ".ipynb_checkpoints/a.jpg"]
    files = {f"./{name}": name.encode() for name in ignored_names + expected_names}
    mode = "w:gz" if container.endswith("gz") else "w"
    path = write_files(tmp_path, files) if container == "directory" else write_tar(tmp_path / container, files, mode)
    assert list(iter_image_files(path)) == [ImageFile(name, name.encode()) for name in expected_names]
    assert count_images(path) == (4 if container == "directory" else None)


def test_read_errors_for_links_fifos_and_oversized_files(tmp_path):
    root = write_files(tmp_path, {"elsewhere/a.jpg": b"a", "root/huge.jpg": b""}) / "root"
    os.truncate(root / "huge.jpg", 1 << 30)
    os.mkfifo(root / "pipe.jpg")
    for name, target in {"class": "../elsewhere", "loop": ".", "broken.jpg": "nothing"}.items():
        (root / name).symlink_to(target)
    assert {file.name: file.read_error for file in iter_image_files(root)} == {
        "broken.jpg": "No such file or directory",
        "class/a.jpg": None,
        "huge.jpg": "the file is over the limit of 256 MiB",
        "pipe.jpg": "not a regular file",
    }
    with tarfile.open(tmp_path / "x.tar", "w") as archive:
        archive.add(root / "broken.jpg", "link.jpg")
    assert "--dereference" in next(iter_image_files(tmp_path / "x.tar")).read_error


def test_batches_preserve_order_and_include_the_partial_batch():
    files = [ImageFile(str(n), b"" if n % 4 == 0 else encode_image(make_image(seed=n))) for n in range(11)]
    batches = list(iter_image_batches(files, PREPROCESSING, 3))
    assert [batch.names for batch in batches] == [["1", "2", "3"], ["5", "6", "7"], ["9", "10"]]
    assert [skipped.name for batch in batches for skipped in batch.skipped_files] == ["0", "4", "8"]
    np.testing.assert_array_equal(
        batches[-1].images[1], PREPROCESSING(make_image(seed=10)).astype(np.float16), strict=True
    )


def test_prefetch_is_bounded():
    indices = iter(range(10**9))
    content = encode_image(RGB_IMAGE)
    batches = iter_image_batches((ImageFile(str(n), content) for n in indices), PREPROCESSING, 4)
    next(batches)
    batches.close()
    assert next(indices) <= 2 * 4 + 2 * THREAD_COUNT + 1


def test_workers_match_threads_and_reject_large_images():
    large_content = encode_image(Image.new("L", (4100, 4000), 90))
    invalid_contents = [content for content, _ in INVALID_FILES.values()]
    files = [
        ImageFile("x", content)
        for content in (*(encoding[0] for encoding in ENCODINGS.values()), large_content, *invalid_contents)
    ]
    expected = [read_pixels(file, PREPROCESSING) for file in files]
    with (
        patch.multiple(pillow, _GIL_BOUND_CORE_COUNT=0, _MAX_CHUNK_FILE_COUNT=100, THREAD_COUNT=1),
        closing(PillowDecoder(PREPROCESSING)) as decoder,
    ):
        np.testing.assert_equal(list(decoder.decode_files(files[:2])), expected[:2])
        decoder._startup_thread.join()
        with patch.object(pillow, "read_pixels", wraps=read_pixels) as parent_read_pixels:
            np.testing.assert_equal(list(decoder.decode_files(files)), expected)
    assert [call.args[0].content for call in parent_read_pixels.call_args_list] == [large_content, *invalid_contents]


def count_images_decoded_by_workers():
    files = [ImageFile("x", encode_image(RGB_IMAGE))] * 2
    with (
        patch.multiple(pillow, _GIL_BOUND_CORE_COUNT=0, THREAD_COUNT=1),
        closing(PillowDecoder(PREPROCESSING)) as decoder,
    ):
        list(decoder.decode_files(files))
        decoder._startup_thread.join()
        with patch.object(pillow, "read_pixels", side_effect=AssertionError("decoded in the parent process")):
            return sum(
                np.array_equal(result, PREPROCESSING.pixels(RGB_IMAGE)) for result in decoder.decode_files(files)
            )


def test_workers_start_inside_a_daemonic_process():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply_async(count_images_decoded_by_workers).get(timeout=120) == 2


def test_workers_import_nothing_from_the_working_directory(tmp_path):
    """With `-c`, the parent has the working directory on its own `sys.path`."""
    for module in ("numpy", "PIL", "pickle", "multiprocessing", "tensorcore", "sitecustomize"):
        (tmp_path / f"{module}.py").write_text("open('imported', 'w').close()")
    script = (
        f"import os, {__name__} as tests; os.chdir({str(tmp_path)!r}); print(tests.count_images_decoded_by_workers())"
    )
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONSAFEPATH"}
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], env=environment, timeout=120
    )
    assert output == b"2\n" and not (tmp_path / "imported").exists()


def test_worker_exit_is_reported():
    with Worker() as worker, pytest.raises(RuntimeError, match="exited with status 7"):
        worker.run_task(lambda: os._exit(7))
