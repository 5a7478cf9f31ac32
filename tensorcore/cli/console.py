"""Terminal output: results go to standard output, diagnostics and progress to standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from tensorcore.terminal import console

_LOG_INTERVAL_SECONDS = 10


def escape_unprintable(text: str) -> str:
    """Return `text` with control characters and surrogates replaced by escape sequences."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_diagnostic(message: str) -> None:
    """Print a one-line diagnostic to standard error."""
    print(escape_unprintable(message), file=sys.stderr, flush=True)


@contextmanager
def show_progress(image_count: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that adds completed images. A terminal gets a progress bar, and a log file periodic lines."""
    completed_count = 0
    last_log_time = time.monotonic()
    columns = TextColumn("Classifying"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()

    def advance_progress(count: int) -> None:
        nonlocal completed_count, last_log_time
        completed_count += count
        progress.advance(task, count)
        if not console.is_terminal and time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
            print_diagnostic(
                f"{completed_count:,} of {image_count:,} images" if image_count else f"{completed_count:,} images"
            )
            last_log_time = time.monotonic()

    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=image_count)
        yield advance_progress
