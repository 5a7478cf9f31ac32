"""Keeps resources alive while queued work or a captured graph uses them, and releases them outside captures.

The garbage collector runs finalizers on any thread and at any time, including during a capture. So a finalizer only
appends to `release_queue`, and a later call on a stream that is not capturing releases the entry.
"""

import ctypes
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from cuda.bindings import driver

from tensorcore.runtime import streams
from tensorcore.runtime.device import check_status

_SEMAPHORE_BYTES = 64  # at least sizeof(sem_t)


class PendingRelease(NamedTuple):
    """Once all `events` are complete, `destructor` is called and the reference to `resources` is dropped."""

    events: Collection[Any] = ()
    resources: Any = None
    destructor: Callable[[], None] | None = None


release_queue: deque[PendingRelease] = deque()
_release_lock = threading.Lock()

_graph_resources: list[tuple[ctypes.c_void_p, Any]] = []
_graph_resources_lock = threading.Lock()
_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


class UsageTracker:
    """Keeps `resources` alive, after the tracker is collected, until their last use on each stream is complete.

    Events are recorded at each use, because by the time of collection a stream may be destroyed or capturing.
    """

    def __init__(self, resources: Any) -> None:
        self._events: dict[int, Any] = {}
        release_after_collection(self, PendingRelease(self._events.values(), resources))

    def record_use(self, stream: int) -> None:
        key = -threading.get_ident() if stream == streams.PER_THREAD_STREAM else stream
        event = self._events.get(key)
        if event is None:
            event = streams.create_event()
            self._events[key] = event
        status = driver.cuEventRecord(event, stream)
        if status[0]:
            check_status(status)


def release_after_collection(owner: Any, entry: PendingRelease) -> None:
    """Queue `entry` when `owner` is garbage-collected."""
    weakref.finalize(owner, release_queue.append, entry).atexit = False


def retain_until_complete(stream: int, resources: Any) -> None:
    """Keep `resources` alive until the work now queued on `stream` is complete."""
    UsageTracker(resources).record_use(stream)


def release_completed(stream: int) -> None:
    """Release the oldest entries whose work is complete, unless the caller's `stream` is capturing."""
    if streams.is_capturing(stream) or not _release_lock.acquire(blocking=False):
        return
    try:
        with streams.relax_capture_mode():  # Another stream may be capturing, and the driver cannot list captures.
            while release_queue and all(map(_is_event_complete, release_queue[0].events)):
                _release_entry(release_queue.popleft())
    finally:
        _release_lock.release()


def retain_with_graph(stream: int, resources: Any) -> None:
    """Keep `resources` alive while the graph being captured on `stream`, or any copy of it, exists.

    The driver reports the graph's destruction on its own thread, where Python must not run. So its callback posts a
    semaphore, which the next capture polls. Call this in relaxed capture mode.
    """
    semaphore = ctypes.c_void_p(_libc.malloc(_SEMAPHORE_BYTES))
    _libc.sem_init(semaphore, 0, 0)
    callback = driver.CUhostFn(ctypes.cast(_libc.sem_post, ctypes.c_void_p).value)
    create_flags = driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC.value
    user_object = check_status(driver.cuUserObjectCreate(semaphore.value, callback, 1, create_flags))
    graph = check_status(driver.cuStreamGetCaptureInfo(stream))[2]
    retain_flags = driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE.value
    check_status(driver.cuGraphRetainUserObject(graph, user_object, 1, retain_flags))
    with _graph_resources_lock:
        _graph_resources[:] = [entry for entry in _graph_resources if not _free_if_posted(entry[0])]
        _graph_resources.append((semaphore, resources))


def _is_event_complete(event: Any) -> bool:
    return bool(driver.cuEventQuery(event)[0] != driver.CUresult.CUDA_ERROR_NOT_READY)


def _release_entry(entry: PendingRelease) -> None:
    for event in entry.events:
        driver.cuEventDestroy(event)
    if entry.destructor:
        entry.destructor()


def _free_if_posted(semaphore: ctypes.c_void_p) -> bool:
    is_posted = bool(_libc.sem_trywait(semaphore) == 0)
    if is_posted:
        _libc.free(semaphore)
    return is_posted
