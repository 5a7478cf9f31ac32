"""Ordering between CUDA streams, and the driver's rules for calls made during a graph capture."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver

from tensorcore.runtime.device import check_status

DEFAULT_STREAM = 0
LEGACY_STREAM = 1  # CU_STREAM_LEGACY, a second handle of the default stream
PER_THREAD_STREAM = 2  # CU_STREAM_PER_THREAD, which names a different stream in each thread


def normalize_stream(handle: int | None) -> int:
    """Return `handle`, or `DEFAULT_STREAM` for every way of naming the default stream."""
    return DEFAULT_STREAM if handle is None or handle == LEGACY_STREAM else int(handle)


def create_stream() -> int:
    """Create a stream that does not synchronize implicitly with the default stream."""
    return int(check_status(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)))


def create_event() -> Any:
    """Create an event with timing disabled."""
    return check_status(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))


def is_capturing(stream: int) -> bool:
    return stream > LEGACY_STREAM and bool(check_status(driver.cuStreamIsCapturing(stream)))


def order_streams(producer: int, consumer: int) -> None:
    """Make later work on `consumer` wait for the work now queued on `producer`, without blocking the host.

    If only one of them is capturing, do nothing: captured work runs when the graph is launched, so it has no order
    relative to work that is queued now, and the driver invalidates a capture that asks for one.
    """
    if is_capturing(producer) != is_capturing(consumer):
        return
    event = create_event()
    try:
        check_status(driver.cuEventRecord(event, producer))
        check_status(driver.cuStreamWaitEvent(consumer, event, 0))
    finally:
        driver.cuEventDestroy(event)


@contextmanager
def relax_capture_mode() -> Iterator[None]:
    """Allow this thread the driver calls that otherwise invalidate a capture in progress on any thread.

    These include allocating and freeing memory, destroying a graph, querying an event and synchronizing a stream.
    """
    relaxed_mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous_mode = check_status(driver.cuThreadExchangeStreamCaptureMode(relaxed_mode))
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(previous_mode)
