"""Image files to network input batches, on the host."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from tensorcore.data.image_files import ImageFile
from tensorcore.data.pillow import THREAD_COUNT, DecodeResult, SkippedFile, read_pixels
from tensorcore.data.preprocessing import Preprocessing

_MAX_PREFETCH_BYTES = 256 << 20

#: A NumPy or CuPy array. CuPy is optional, so its type cannot be imported.
type HostOrDeviceArray = Any


class Batch(NamedTuple):
    names: list[str]
    images: HostOrDeviceArray
    """Normalised fp16 (N, 3, H, W), channels last in memory. Rows from `len(names)` on are padding."""
    skipped_files: list[SkippedFile]


def iter_image_batches(
    files: Iterable[ImageFile], preprocessing: Preprocessing, batch_size: int, apply_exif: bool = True
) -> Generator[Batch, None, None]:
    """Yield NumPy batches in the order of `files`. Threads prefetch the following images, in bounded memory."""
    normalise_pixels = _make_normaliser(preprocessing)

    def load_image(file: ImageFile) -> tuple[str, DecodeResult]:
        pixels = read_pixels(file, preprocessing, apply_exif)
        return file.name, pixels if isinstance(pixels, SkippedFile) else normalise_pixels(pixels)

    def make_batch() -> Batch:
        images_nhwc = np.array(images, np.float16).reshape(-1, preprocessing.crop, preprocessing.crop, 3)
        return Batch(names=names, images=images_nhwc.transpose(0, 3, 1, 2), skipped_files=skipped_files)

    names: list[str] = []
    images: list[np.ndarray] = []
    skipped_files: list[SkippedFile] = []
    results = map_with_prefetch(
        load_image,
        files,
        thread_count=THREAD_COUNT,
        prefetch_count=batch_size + 2 * THREAD_COUNT,
        get_item_bytes=lambda file: len(file.content),
    )
    with closing(results):
        for name, image in results:
            if isinstance(image, SkippedFile):
                skipped_files.append(image)
            else:
                names.append(name)
                images.append(image)
            if len(names) == batch_size:
                yield make_batch()
                names = []
                images = []
                skipped_files = []
    if names or skipped_files:
        yield make_batch()


def map_with_prefetch[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    thread_count: int,
    prefetch_count: int,
    get_item_bytes: Callable[[Item], int] = lambda _: 0,
) -> Generator[Result, None, None]:
    """`map` on a thread pool, with at most `prefetch_count` items and `_MAX_PREFETCH_BYTES` pending."""
    pool = ThreadPoolExecutor(thread_count)
    pending: deque[tuple[Future[Result], int]] = deque()
    pending_bytes = 0
    try:
        for item in items:
            item_bytes = get_item_bytes(item)
            pending.append((pool.submit(function, item), item_bytes))
            pending_bytes += item_bytes
            while len(pending) > prefetch_count or pending_bytes > _MAX_PREFETCH_BYTES:
                future, released_bytes = pending.popleft()
                pending_bytes -= released_bytes
                yield future.result()
        while pending:
            yield pending.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)


def _make_normaliser(preprocessing: Preprocessing) -> Callable[[np.ndarray], np.ndarray]:
    """Map cropped pixels to fp16 through a lookup table: NumPy's rounding is almost as slow as Pillow's decoding."""
    levels = np.arange(256, dtype=np.uint8).repeat(3).reshape(256, 3)
    lookup_table = preprocessing.normalise(levels).T.astype(np.float16).ravel()
    channel_offsets = np.tile(np.array([0, 256, 512], np.uint16), (preprocessing.crop, 1))
    return lambda pixels: lookup_table.take(pixels + channel_offsets)
