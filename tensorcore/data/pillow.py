"""Parallel decoding and resizing with Pillow."""

import io
import itertools
import os
import queue
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from tensorcore.data.image_files import ImageFile
from tensorcore.data.preprocessing import Preprocessing
from tensorcore.workers import Worker

MAX_PIXEL_COUNT = 150_000_000
MAX_IMAGE_SIDE = 65_535
THREAD_COUNT = min(32, len(os.sched_getaffinity(0)))

_MAX_CHUNK_FILE_COUNT = 8
_SMALL_FILE_BYTES = 256 << 10
_GIL_BOUND_CORE_COUNT = 4  # The number of cores that threads saturate on small files.
_ALLOWED_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")  # Not EPS, which runs Ghostscript.
_WHITE_IS_ZERO = 0  # a TIFF PhotometricInterpretation
_LARGE_IMAGE_PIXEL_COUNT = 16_000_000
_large_image_semaphore = threading.Semaphore(2)  # Decoding one large image uses up to 1 GB.
_TRANSPOSES_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class SkippedFile(NamedTuple):
    name: str
    reason: str


type DecodeResult = np.ndarray | SkippedFile


class PillowDecoder:
    """Runs `read_pixels` on many files in parallel. Close it after use.

    On small files, the GIL limits threads to a few cores. The first large batch of such files starts worker
    processes, to which the threads then forward their chunks.
    """

    def __init__(self, preprocessing: Preprocessing, apply_exif: bool = True) -> None:
        self._preprocessing = preprocessing
        self._apply_exif = apply_exif
        self._chunked_batch_counter = itertools.count()  # `next` is atomic, so only one thread starts the workers.
        self._thread_pool = ThreadPoolExecutor(THREAD_COUNT)
        self._startup_thread = threading.Thread(target=self._start_workers)
        self._workers: list[Worker] = []
        self._idle_workers: queue.SimpleQueue[Worker] = queue.SimpleQueue()

    def decode_files(self, files: list[ImageFile]) -> Iterator[DecodeResult]:
        """Submit all `files` immediately, and return an iterator over their results, in order."""
        are_small = sum(len(file.content) for file in files) < len(files) * _SMALL_FILE_BYTES
        chunk_size = min(max(len(files) // THREAD_COUNT, 1), _MAX_CHUNK_FILE_COUNT) if are_small else 1
        if chunk_size > 1 and THREAD_COUNT > _GIL_BOUND_CORE_COUNT and next(self._chunked_batch_counter) == 0:
            self._startup_thread.start()
        chunks = (files[start : start + chunk_size] for start in range(0, len(files), chunk_size))
        return itertools.chain.from_iterable(self._thread_pool.map(self._decode_chunk, chunks))

    def close(self) -> None:
        self._thread_pool.shutdown(cancel_futures=True)
        if self._startup_thread.is_alive():
            self._startup_thread.join()
        for worker in self._workers:
            worker.__exit__()

    def _decode_chunk(self, files: list[ImageFile]) -> list[DecodeResult]:
        task = partial(_decode_serially, files, self._preprocessing, self._apply_exif)
        if len(files) == 1:
            return task()
        try:
            worker = self._idle_workers.get_nowait()
        except queue.Empty:  # The workers have not started yet.
            return task()
        results = worker.run_task(task)
        self._idle_workers.put(worker)
        # Workers also reject large images, so retry each failure in this process.
        return [
            read_pixels(file, self._preprocessing, self._apply_exif) if isinstance(result, SkippedFile) else result
            for file, result in zip(files, results, strict=True)
        ]

    def _start_workers(self) -> None:
        self._workers.extend(Worker() for _ in range(THREAD_COUNT))
        for worker in self._workers:
            worker.run_task(_reject_large_images)
            self._idle_workers.put(worker)


def read_pixels(file: ImageFile, preprocessing: Preprocessing, apply_exif: bool = True) -> DecodeResult:
    """Return `file` as resized and cropped (H, W, 3) uint8, or a `SkippedFile` if it cannot be decoded.

    With `apply_exif`, the image is first transposed according to its EXIF orientation.
    """
    if file.read_error or not file.content:
        return SkippedFile(name=file.name, reason=file.read_error or "the file is empty")
    try:
        image = Image.open(io.BytesIO(file.content), formats=_ALLOWED_FORMATS)
        pixel_count = image.width * image.height
        if pixel_count > MAX_PIXEL_COUNT or max(image.size) > MAX_IMAGE_SIDE:
            raise Image.DecompressionBombError
        with _large_image_semaphore if pixel_count > _LARGE_IMAGE_PIXEL_COUNT else nullcontext(), closing(image):
            image.load()
            transpose = _TRANSPOSES_BY_ORIENTATION.get(_get_orientation(image)) if apply_exif else None
            rgb_image = _convert_to_rgb(image) if transpose is None else _convert_to_rgb(image).transpose(transpose)
            return preprocessing.pixels(rgb_image)
    except Image.DecompressionBombError:
        reason = f"the image is over the limit of {MAX_PIXEL_COUNT:,} pixels or {MAX_IMAGE_SIDE:,} per side"
    except UnidentifiedImageError:
        reason = f"not a readable image in any of {', '.join(_ALLOWED_FORMATS)}"
    except Exception as error:  # Pillow's decoders raise many exception types, and one file must not abort the run.
        reason = str(error) or type(error).__name__
    return SkippedFile(name=file.name, reason=reason)


def _decode_serially(files: list[ImageFile], preprocessing: Preprocessing, apply_exif: bool) -> list[DecodeResult]:
    return [read_pixels(file, preprocessing, apply_exif) for file in files]


def _reject_large_images() -> None:
    """Configure a worker. Large images are decoded in the parent process, under `_large_image_semaphore`."""
    Image.MAX_IMAGE_PIXELS = _LARGE_IMAGE_PIXEL_COUNT
    warnings.simplefilter("error", Image.DecompressionBombWarning)


def _get_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Corrupt metadata does not invalidate the pixels.
        return 1


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return `image` as 8-bit RGB, composited on a white background."""
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = _scale_to_8_bits(image)
    if image.has_transparency_data:
        foreground = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(foreground, mask=foreground)
    return image if image.mode == "RGB" else image.convert("RGB")


def _scale_to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips these modes to white, and ignores a TIFF's bit depth and WhiteIsZero."""
    values = np.asarray(image)
    tiff_tags = getattr(image, "tag_v2", {})
    is_12_bit = tiff_tags.get(ExifTags.Base.BitsPerSample) == (12,)
    max_value = 1.0 if image.mode == "F" else 4095.0 if is_12_bit else 65535.0
    if not 0 <= values.min() <= values.max() <= max_value:
        raise ValueError(f"its grey levels are outside 0 to {max_value:g}")
    levels = np.rint(values.astype(np.float32) * (255 / max_value)).astype(np.uint8)
    if tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        levels = 255 - levels
    if "transparency" in image.info:
        levels[values == image.info["transparency"]] = 255
    return Image.fromarray(levels)
