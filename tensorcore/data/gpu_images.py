"""Image files to batches on the GPU: nvJPEG decodes baseline JPEGs, Pillow all other files, and one kernel resizes.

The caller's thread reads the files and runs the network. Two decode threads, each with its own stream and buffer,
share the decoder.
"""

import heapq
import queue
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

import cupy
import numpy as np

from tensorcore.data.image_files import ImageFile
from tensorcore.data.images import Batch, map_with_prefetch
from tensorcore.data.jpeg import JpegHeader, parse_baseline_header
from tensorcore.data.nvjpeg import NvJpeg, compute_row_pitches
from tensorcore.data.pillow import DecodeResult, PillowDecoder, SkippedFile
from tensorcore.data.preprocessing import Preprocessing
from tensorcore.ops.elementwise.resize import get_oriented_views, resize_and_normalize

_STREAM_COUNT = 2
_MAX_GROUP_PIXELS = 64 << 20
_MAX_GROUP_BYTES = 48 << 20
_NVJPEG_SIDE_RANGE = range(32, 8193)


class _EncodedImage(NamedTuple):
    file: ImageFile
    header: JpegHeader | None
    """None if Pillow decodes the file."""


#: The files of one decoder call, which form one batch.
type _Group = list[_EncodedImage]


class _DecodeContext:
    """The device, stream and pixel buffer of one decode thread. The stream is idle between groups."""

    def __init__(self, size_bytes: int) -> None:
        self.device = cupy.cuda.Device()
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._buffer = cupy.empty(size_bytes, np.uint8)

    def reserve_buffer(self, size_bytes: int) -> cupy.ndarray:
        """Return a buffer of at least `size_bytes`."""
        if size_bytes >= 2**31:
            raise MemoryError("a batch of decoded images is over the limit of 2 GiB")
        if size_bytes > self._buffer.size:
            self._buffer = cupy.empty(min(size_bytes * 5 // 4, 2**31 - 1), np.uint8)
        return self._buffer


class GpuDecoder:
    """The equivalent of `iter_image_batches` for CuPy arrays on the current GPU. Close it after use.

    With `use_nvjpeg=False`, Pillow decodes and resizes every file, and the GPU only normalises.
    """

    def __init__(
        self, preprocessing: Preprocessing, batch_size: int, apply_exif: bool = True, use_nvjpeg: bool = True
    ) -> None:
        self.preprocessing = preprocessing
        self.batch_size = batch_size
        self.apply_exif = apply_exif
        self._nvjpeg = NvJpeg() if use_nvjpeg else None
        self._pillow = PillowDecoder(preprocessing, apply_exif)
        self._idle_contexts: queue.SimpleQueue[_DecodeContext] = queue.SimpleQueue()
        for _ in range(_STREAM_COUNT):
            self._idle_contexts.put(_DecodeContext(3 * (_MAX_GROUP_PIXELS * 9 // 8 if use_nvjpeg else 1)))
        self._load_group([])  # Compiles the resize kernel.

    def iter_batches(self, files: Iterable[ImageFile]) -> Generator[Batch, None, None]:
        """Yield batches in the order of `files`, padded to `batch_size`. Keep each alive until the GPU has read it."""
        groups = self._group_files(files)
        return map_with_prefetch(self._load_group, groups, thread_count=_STREAM_COUNT, prefetch_count=_STREAM_COUNT + 1)

    def close(self) -> None:
        self._pillow.close()
        if self._nvjpeg:
            self._nvjpeg.close()

    def _group_files(self, files: Iterable[ImageFile]) -> Iterator[_Group]:
        """Yield groups of `batch_size` files, or fewer at `_MAX_GROUP_PIXELS` or `_MAX_GROUP_BYTES`."""
        group: _Group = []
        group_pixels = 0
        group_bytes = 0
        for file in files:
            header = parse_baseline_header(file.content) if self._nvjpeg else None
            if header and not (header.width in _NVJPEG_SIDE_RANGE and header.height in _NVJPEG_SIDE_RANGE):
                header = None
            pixel_count = header.width * header.height if header else 0
            exceeds_limits = group_pixels + pixel_count > _MAX_GROUP_PIXELS or group_bytes > _MAX_GROUP_BYTES
            if group and (len(group) == self.batch_size or exceeds_limits):
                yield group
                group = []
                group_pixels = 0
                group_bytes = 0
            group.append(_EncodedImage(file=file, header=header))
            group_pixels += pixel_count
            group_bytes += len(file.content)
        if group:
            yield group

    def _load_group(self, group: _Group) -> Batch:
        context = self._idle_contexts.get()
        try:
            with context.device, context.stream:
                return self._decode_and_resize(context, group)
        finally:
            self._idle_contexts.put(context)

    def _decode_and_resize(self, context: _DecodeContext, group: _Group) -> Batch:
        crop = self.preprocessing.crop
        crop_header = JpegHeader(width=crop, height=crop, orientation=1)
        widths, heights, orientations = np.array([image.header or crop_header for image in group], int).reshape(-1, 3).T
        pitches = compute_row_pitches(widths)
        min_image_bytes = compute_row_pitches(np.array(crop)) * crop  # If nvJPEG fails, Pillow's crop must fit.
        image_bytes = np.maximum(pitches * heights, min_image_bytes)
        offsets = np.cumsum(image_bytes) - image_bytes
        pixels = context.reserve_buffer(int(image_bytes.sum()))

        def submit_to_pillow(indices: list[int]) -> Iterator[tuple[int, DecodeResult]]:
            return zip(indices, self._pillow.decode_files([group[index].file for index in indices]), strict=True)

        pillow_results = submit_to_pillow([index for index, image in enumerate(group) if not image.header])
        jpeg_indices = [index for index, image in enumerate(group) if image.header]
        fallback_results = submit_to_pillow(self._decode_jpegs(group, jpeg_indices, pixels.data.ptr + offsets, pitches))

        views = get_oriented_views(offsets, pitches, widths, heights, np.where(self.apply_exif, orientations, 1))
        descriptors = np.column_stack([*views, *self.preprocessing.geometry(*views[-2:])])
        skipped_files = {}
        for index, result in heapq.merge(pillow_results, fallback_results):
            if isinstance(result, SkippedFile):
                skipped_files[index] = result
            else:
                pixels[offsets[index] : offsets[index] + result.size].set(result.ravel(), context.stream)
                descriptors[index] = offsets[index], 3, 3 * crop, crop, crop, crop, crop, 0, 0  # an identity resize
        decoded_indices = [index for index in range(len(group)) if index not in skipped_files]
        images = self._resize_images(pixels, descriptors[decoded_indices])
        context.stream.synchronize()
        names = [group[index].file.name for index in decoded_indices]
        return Batch(names=names, images=images, skipped_files=list(skipped_files.values()))

    def _decode_jpegs(self, group: _Group, indices: list[int], addresses: np.ndarray, pitches: np.ndarray) -> list[int]:
        """Decode the files at `indices` with nvJPEG. Returns the indices that it rejects, found by bisection."""
        contents = [group[index].file.content for index in indices]
        stream = cupy.cuda.get_current_stream()
        if not indices:
            return []
        if self._nvjpeg and self._nvjpeg.decode(contents, addresses[indices], pitches[indices], stream):
            return []
        if len(indices) == 1:
            return indices
        midpoint = len(indices) // 2
        rejected_indices = self._decode_jpegs(group, indices[:midpoint], addresses, pitches)
        return rejected_indices + self._decode_jpegs(group, indices[midpoint:], addresses, pitches)

    def _resize_images(self, pixels: cupy.ndarray, descriptors: np.ndarray) -> cupy.ndarray:
        config = self.preprocessing
        padded = np.empty((self.batch_size, descriptors.shape[1]), np.int32)
        padded[: len(descriptors)] = descriptors
        padded[len(descriptors) :] = 0, 0, 0, 1, 1, config.crop, config.crop, 0, 0  # Broadcasts the first pixel.
        return resize_and_normalize(
            pixels, cupy.asarray(padded), config.crop, config.interpolation, config.mean, config.std
        )
