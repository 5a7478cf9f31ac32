"""A log of sensor samples: its CSV format, and the duration and energy of each phase."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from rich.table import Table
from rich.text import Text

from tensorcore.profiling.plotting import Span, check_plot_column, draw_trace

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FORMAT_VERSION = "1"
MIN_PHASE_SECONDS = 1.0  # The sensors update at 10 Hz, so each boundary of a phase is uncertain by 0.1 s.
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "'")  # A leading apostrophe escapes these in a spreadsheet.


class Sample(NamedTuple):
    """One row of the log. An unavailable reading is None."""

    time_s: float  # since the log began
    phase: str = ""
    event: str = ""  # "begin" or "end" on a phase's boundaries
    power_w: float | None = None
    energy_j: float | None = None  # since the log began
    temperature_c: float | None = None
    gpu_percent: float | None = None
    memory_percent: float | None = None
    memory_used_mib: float | None = None
    sm_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    throttle_reasons: str = ""

    def to_row(self) -> list[str | float | None]:
        phase = "'" + self.phase if self.phase.startswith(FORMULA_PREFIXES) else self.phase
        return [*self._replace(phase=phase), FORMAT_VERSION]

    @classmethod
    def from_row(cls, row: Sequence[str]) -> "Sample":
        time_s, phase, event, *fields, throttle_reasons, _ = row
        readings = [float(text) if text else None for text in fields]
        return cls._make([float(time_s), phase.removeprefix("'"), event, *readings, throttle_reasons])


HEADER = [*Sample._fields, "format_version"]


@dataclass(frozen=True)
class Phase:
    """One named interval of a run. If `joules` is None, `note` gives the reason."""

    name: str
    start: float
    seconds: float
    joules: float | None = None  # from the energy counter, or else `integrated_joules`
    integrated_joules: float | None = None  # the integral of the power samples
    note: str = ""

    @property
    def watts(self) -> float | None:
        return None if self.joules is None else self.joules / self.seconds


@dataclass(frozen=True)
class Log:
    """The samples of one run. `rich.print` shows its phases as a table."""

    samples: list[Sample]

    def series(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the times and values of one numeric column, without the samples in which it is None."""
        pairs = [(sample.time_s, value) for sample in self.samples if (value := getattr(sample, column)) is not None]
        times, values = np.array(pairs, float).reshape(-1, 2).T
        return times, values

    @property
    def phases(self) -> list[Phase]:
        """Every phase, in order of start time. A phase that a crash left open ends at the last sample."""
        stop_indices: dict[int, int] = {}
        open_phase_starts: list[int] = []
        for index, sample in enumerate(self.samples):
            if sample.event == "begin":
                open_phase_starts.append(index)
                stop_indices[index] = len(self.samples)
            elif sample.event == "end" and open_phase_starts:
                stop_indices[open_phase_starts.pop()] = index + 1
        return [_summarize_phase(Log(self.samples[start:stop])) for start, stop in stop_indices.items()]

    def plot(
        self, path: str | PathLike[str] | None = None, *, column: str = "power_w", axes: "Axes | None" = None
    ) -> "Axes":
        """Plot `column` against time with the phases shaded, and save the figure to `path` unless it is None."""
        check_plot_column(column)
        times, values = self.series(column)
        spans = [Span(label=phase.name, start=phase.start, stop=phase.start + phase.seconds) for phase in self.phases]
        axes = draw_trace(column, times, values, spans, axes)
        if path is not None:
            cast("Figure", axes.figure).savefig(path, dpi=150)
        return axes

    def __rich__(self) -> Table:
        table = Table("phase", "seconds", "joules", "mean watts", "")
        for phase in self.phases:
            cells = ("–" if value is None else f"{value:,.1f}" for value in (phase.joules, phase.watts))
            table.add_row(Text(phase.name), f"{phase.seconds:.3f}", *cells, phase.note)
        return table


def _summarize_phase(log: Log) -> Phase:
    """Return the phase whose samples, from its "begin" event to its "end" event, are `log`."""
    first = log.samples[0]
    last = log.samples[-1]
    phase = Phase(name=first.phase, start=first.time_s, seconds=last.time_s - first.time_s)
    has_power = first.power_w is not None and last.power_w is not None
    counter_joules = None if first.energy_j is None or last.energy_j is None else last.energy_j - first.energy_j
    if counter_joules is None and not has_power:
        return replace(phase, note="no power or energy readings")
    if phase.seconds < MIN_PHASE_SECONDS:
        return replace(phase, note="too short for the energy counter")
    times, watts = log.series("power_w")
    integrated_joules = float(np.sum(np.diff(times) * (watts[1:] + watts[:-1]) / 2)) if has_power else None
    if counter_joules is not None and counter_joules > 0:
        return replace(phase, joules=counter_joules, integrated_joules=integrated_joules)
    note = "no energy counter: integrated from power" if has_power else "no energy counter"
    return replace(phase, joules=integrated_joules, integrated_joules=integrated_joules, note=note)


def read_log(path: str | PathLike[str]) -> Log:
    """Read a file that a `Monitor` wrote, even if a crash truncated its last line."""
    reader = csv.reader(io.StringIO(Path(path).read_bytes().decode("utf-8-sig", "replace"), newline=""))
    try:
        header, *rows = [row for row in reader if any(row)] or [[]]
    except csv.Error as error:
        raise ValueError(f"{path} is not a CSV file: {error}") from None
    if rows and (len(rows[-1]) < len(header) or not rows[-1][-1]):
        rows.pop()
    if header[-1:] == HEADER[-1:] and rows and rows[0][-1] != FORMAT_VERSION:
        raise ValueError(f"{path} has format version {rows[0][-1]}, and this release reads {FORMAT_VERSION}")
    if header != HEADER:
        raise ValueError(f"{path} is not a monitor's log: its first line should be {','.join(HEADER)} in UTF-8")
    samples = []
    for row_number, row in enumerate(rows, 2):
        try:
            if len(row) != len(HEADER):
                raise ValueError(f"{len(row)} fields, expected {len(HEADER)}")
            samples.append(Sample.from_row(row))
        except ValueError as error:
            raise ValueError(f"{path}, row {row_number}: {error}") from None
    return Log(samples)
