"""Bindings for NVIDIA's nvJPEG library, which decodes a batch of JPEG files to RGB in GPU memory.

nvJPEG replicates chroma samples where libjpeg interpolates them. Its interpolating mode is five times slower.
"""

import ctypes
import functools
import threading
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p
from typing import TYPE_CHECKING

import numpy as np

from tensorcore.data.image_files import ImageFile
from tensorcore.data.jpeg import parse_baseline_header
from tensorcore.data.pillow import THREAD_COUNT

if TYPE_CHECKING:
    import cupy

# Constants of nvjpeg.h.
_BACKEND_GPU_HYBRID = 2
_BACKEND_HARDWARE = 3
_OUTPUT_RGBI = 5
_MAX_COMPONENT_COUNT = 4

# The hybrid backend does Huffman decoding on one CPU thread, unless a batch has more than 50 images.
_MAX_CPU_HUFFMAN_BATCH_SIZE = 50
_MAX_GPU_HUFFMAN_PIXELS = 1_300_000  # 51 larger images exceed the pixels that `GpuDecoder` decodes in one call.
_EQUIVALENT_PILLOW_THREAD_COUNT = 4  # The throughput of that one thread, since the GPU still transforms and resizes.
_ROW_ALIGNMENT_BYTES = 16


@functools.cache
def _load_library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("nvjpeg").abs_path)


def get_nvjpeg_unavailable_reason() -> str | None:
    """Return an error message if the library cannot be loaded, and None otherwise."""
    try:
        _load_library()
    except (ImportError, OSError, RuntimeError):
        return "nvJPEG was not found; install nvidia-nvjpeg (nvidia-nvjpeg-cu12 for CUDA 12)"
    return None


def has_jpeg_engine() -> bool:
    """Return whether the current GPU has a hardware JPEG decoder."""
    handle = c_void_p()
    if _load_library().nvjpegCreateEx(_BACKEND_HARDWARE, None, None, 0, byref(handle)):
        return False
    _load_library().nvjpegDestroy(handle)
    return True


def is_nvjpeg_faster(sample: Sequence[ImageFile], batch_size: int) -> bool:
    """Return whether nvJPEG on the current GPU is faster than Pillow, for files like those in `sample`."""
    pixel_counts = [header.width * header.height for file in sample if (header := parse_baseline_header(file.content))]
    is_small = sum(pixel_counts) <= len(pixel_counts) * _MAX_GPU_HUFFMAN_PIXELS
    uses_gpu_huffman = is_small and batch_size > _MAX_CPU_HUFFMAN_BATCH_SIZE
    return uses_gpu_huffman or THREAD_COUNT <= _EQUIVALENT_PILLOW_THREAD_COUNT or has_jpeg_engine()


def compute_row_pitches(widths: np.ndarray) -> np.ndarray:
    """Return the row stride in bytes of a decoded RGB image, for each of `widths`."""
    return -(-3 * widths // _ROW_ALIGNMENT_BYTES) * _ROW_ALIGNMENT_BYTES


class NvJpeg:
    """A decoder on the current GPU. A lock serialises its calls, because concurrent calls are slower."""

    def __init__(self) -> None:
        self._handle = c_void_p()
        self._state = c_void_p()
        self._lock = threading.Lock()
        library = _load_library()
        for backend in (_BACKEND_HARDWARE, _BACKEND_GPU_HYBRID):
            if not (status := library.nvjpegCreateEx(backend, None, None, 0, byref(self._handle))):
                break
        if status := status or library.nvjpegJpegStateCreate(self._handle, byref(self._state)):
            raise RuntimeError(f"nvJPEG failed to initialise (status {status}); pass --decoder pillow")

    def decode(
        self, contents: Sequence[bytes], addresses: np.ndarray, pitches: np.ndarray, stream: "cupy.cuda.Stream"
    ) -> bool:
        """Decode each file to its address, with a row stride of `pitches` bytes. Returns False if any file fails."""
        # The JPEG engines are not ordered with the stream, and reject a thread that has not yet made a CUDA call.
        stream.synchronize()
        library = _load_library()
        image_count = len(contents)
        outputs = np.zeros((image_count, 2, _MAX_COMPONENT_COUNT), np.uint64)  # an array of nvjpegImage_t
        outputs[:, 0, 0] = addresses
        outputs[:, 1, 0] = pitches
        pointers = (c_char_p * image_count)(*contents)
        lengths = (c_size_t * image_count)(*map(len, contents))
        with self._lock:
            status = library.nvjpegDecodeBatchedInitialize(self._handle, self._state, image_count, 1, _OUTPUT_RGBI)
            status = status or library.nvjpegDecodeBatched(
                self._handle, self._state, pointers, lengths, outputs.ctypes, c_void_p(stream.ptr)
            )
            stream.synchronize()  # The buffers of `_state` are in use until the stream is idle.
        return not status

    def close(self) -> None:
        _load_library().nvjpegJpegStateDestroy(self._state)
        _load_library().nvjpegDestroy(self._handle)
