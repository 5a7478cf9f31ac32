"""Plot one sensor's readings against time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_AXIS_LABELS = {
    "power_w": "power (W)",
    "energy_j": "energy (J)",
    "temperature_c": "temperature (°C)",
    "gpu_percent": "GPU utilisation (%)",
    "memory_percent": "memory utilisation (%)",
    "memory_used_mib": "memory in use (MiB)",
    "sm_clock_mhz": "multiprocessor clock (MHz)",
    "memory_clock_mhz": "memory clock (MHz)",
}


class Span(NamedTuple):
    """A time interval to shade, in seconds. Spans with the same label share a colour."""

    label: str
    start: float
    stop: float


def check_plot_column(column: str) -> None:
    if column not in _AXIS_LABELS:
        raise ValueError(f"column must be one of {', '.join(_AXIS_LABELS)}, not {column!r}")


def draw_trace(
    column: str, times: np.ndarray, values: np.ndarray, spans: Sequence[Span], axes: "Axes | None"
) -> "Axes":
    """Plot the readings of the log column `column` over shaded `spans`, on `axes` or in a new figure."""
    if axes is None:
        from matplotlib import pyplot  # Takes a second to import, and every command imports this package.

        _, axes = pyplot.subplots(figsize=(9, 3.5), layout="constrained")
    colours = {label: f"C{index}" for index, label in enumerate(dict.fromkeys(span.label for span in spans))}
    patches = {
        span.label: axes.axvspan(span.start, span.stop, color=colours[span.label], alpha=0.25, lw=0) for span in spans
    }
    axes.plot(times, values, color="black", linewidth=1.2)
    if not len(values):
        axes.text(0.5, 0.5, f"no {column} readings", ha="center", transform=axes.transAxes)
    axes.set(xlabel="time (s)", ylabel=_AXIS_LABELS[column], ylim=(0, None))
    if patches:
        labels = [label.replace("$", r"\$") for label in patches]  # An unescaped $ starts mathtext.
        axes.legend(patches.values(), labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return axes
