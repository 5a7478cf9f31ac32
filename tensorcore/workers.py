"""Runs tasks in new Python processes.

They are plain subprocesses because `multiprocessing` cannot start a child from a `Pool` worker, and its children import
from the working directory.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self

import cloudpickle

_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; from {} import serve_tasks; serve_tasks()"
_pickle_lock = threading.Lock()  # Numba assigns its objects an identifier on first pickling, with no lock.


class Worker:
    """A process with this one's import path. It runs one task at a time."""

    def __init__(self) -> None:
        # A relative entry, such as the "" of `python -c` or a notebook, would import from the working directory.
        import_paths = [*filter(os.path.isabs, map(str, sys.path)), str(Path(__file__).parents[2])]
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP.format(__name__), *import_paths],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            process_group=0,  # Keeps Ctrl-C from printing a traceback in each worker.
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.__exit__(None, None, None)

    def run_task(self, task: Callable[[], Any]) -> Any:
        """Return the result of `task()`, or raise its exception."""
        with _pickle_lock:
            request = cloudpickle.dumps(task)
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        try:
            result, error = pickle.load(self._process.stdout)
        except EOFError:
            raise RuntimeError(f"a worker process exited with status {self._process.wait()}") from None
        if error:
            raise error
        return result


def run_tasks(tasks: Sequence[Callable[[], Any]], worker_count: int) -> Iterator[Any]:
    """Yield the result of each task, in order."""
    workers = [Worker() for _ in range(worker_count)]
    idle_workers: SimpleQueue[Worker] = SimpleQueue()
    for worker in workers:
        idle_workers.put(worker)

    def run_task(task: Callable[[], Any]) -> Any:
        worker = idle_workers.get()
        try:
            return worker.run_task(task)
        finally:
            idle_workers.put(worker)

    pool = ThreadPoolExecutor(worker_count)
    try:
        yield from pool.map(run_task, tasks)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.__exit__()


def serve_tasks() -> None:
    """The worker's main loop. Anything that a task prints goes to standard error."""
    responses = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        request = pickle.load(sys.stdin.buffer)
        response: tuple[Any, Exception | None]
        try:
            response = pickle.loads(request)(), None
        except Exception as error:
            response = None, error
        responses.write(cloudpickle.dumps(response))
        responses.flush()
