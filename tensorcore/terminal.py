"""Progress on standard error. Bars that are shown at the same time must share one console."""

from collections.abc import Iterable

from rich.console import Console
from rich.progress import track

console = Console(stderr=True)


def track_progress[Item](items: Iterable[Item], description: str, total: int) -> Iterable[Item]:
    """Iterate over `items` with a transient progress bar, if standard error is a terminal and `total` is at least 3."""
    if total < 3 or not console.is_terminal:
        return items
    return track(items, description, total, console=console, transient=True)
