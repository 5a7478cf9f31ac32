"""The CUDA device under measurement, and a stream and memory pool that CuPy and PyTorch share."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING

from tensorcore.profiling.types import Array, Workload
from tensorcore.runtime.device import NoGpuError, get_unavailable_reason

if TYPE_CHECKING:
    from cupy.cuda import Stream


class ProfiledDevice:
    """A GPU by its CUDA index, which honours `CUDA_VISIBLE_DEVICES`. The default is the current device."""

    def __init__(self, index: int | None = None) -> None:
        if reason := get_unavailable_reason():
            raise NoGpuError(f"measuring needs a real GPU ({reason})")
        import cupy
        from cuda import core

        device_count = cupy.cuda.runtime.getDeviceCount()
        if index is not None and not 0 <= index < device_count:
            raise ValueError(f"there is no GPU {index}: the CUDA device count is {device_count}")
        self._device = cupy.cuda.Device(index)
        self.uuid: str = core.Device(self._device.id).uuid

    def synchronize(self) -> None:
        """Wait for every stream."""
        self._device.synchronize()


class StreamContext:
    """A capturable stream, and a private memory pool that measures the allocations of one contender."""

    def __init__(self) -> None:
        import cupy

        self._cupy = cupy
        self._pool = cupy.cuda.MemoryPool()  # It also keeps the CuPy allocations of a captured graph alive.
        self._stream = _get_capture_stream(cupy.cuda.Device().id)
        torch = sys.modules.get("torch")
        self._torch_cuda = torch.cuda if torch and torch.cuda.is_initialized() else None

    @contextmanager
    def make_current(self) -> Iterator[None]:
        """Make this the current stream and pool of both CuPy and PyTorch."""
        with ExitStack() as stack:
            stack.enter_context(self._stream)
            stack.enter_context(self._cupy.cuda.using_allocator(self._pool.malloc))
            if self._torch_cuda:
                stack.enter_context(self._torch_cuda.stream(self._torch_cuda.ExternalStream(self._stream.ptr)))
            yield

    def warm_up(self, call: Workload) -> tuple[Array, int]:
        """Run `call` twice. Return the second result, and the peak allocated bytes during the second call.

        The peak includes the memory that the first call retained, and excludes its temporaries for autotuning.
        """
        baseline_bytes = self._torch_cuda.memory_allocated() if self._torch_cuda else 0
        call()
        self._pool.free_all_blocks()
        if self._torch_cuda:
            # The garbage collector may have freed older tensors during the call.
            baseline_bytes = min(baseline_bytes, self._torch_cuda.memory_allocated())
            self._torch_cuda.reset_peak_memory_stats()
        result = call()
        torch_bytes = self._torch_cuda.max_memory_allocated() - baseline_bytes if self._torch_cuda else 0
        return result, self._pool.total_bytes() + torch_bytes

    def capture_graph(self, call: Workload) -> tuple[Workload, Array]:
        """Return a function that replays `call` as a CUDA graph, and the array that each replay writes."""
        if self._torch_cuda:  # PyTorch's allocator must be notified of the capture.
            graph = self._torch_cuda.CUDAGraph()
            with self._torch_cuda.graph(graph, stream=self._torch_cuda.current_stream(), capture_error_mode="relaxed"):
                result = call()
            return graph.replay, result
        self._stream.begin_capture(self._cupy.cuda.runtime.streamCaptureModeRelaxed)
        try:
            result = call()
        finally:
            graph = self._stream.end_capture()
        return graph.launch, result


@cache
def _get_capture_stream(device_index: int) -> "Stream":
    """Return a blocking stream, so that a launch on the default stream fails the capture instead of bypassing it."""
    import cupy

    with cupy.cuda.Device(device_index):
        return cupy.cuda.Stream(non_blocking=False)
