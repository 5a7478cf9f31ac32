"""Runs a launch's clusters on CPU threads."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor


class ClusterPool(ThreadPoolExecutor):
    """Also works once the main thread has ended, when Python's pools refuse the work of a thread that outlives it."""

    def run_all[Item](self, function: Callable[[Item], int], items: Sequence[Item]) -> Iterator[int]:
        futures = []
        try:
            for item in items:
                futures.append(self.submit(function, item))
        except RuntimeError:
            pass
        yield from (future.result() for future in futures)
        yield from map(function, items[len(futures) :])
