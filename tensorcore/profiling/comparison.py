"""The results of `compare`, and their text and table forms."""

from dataclasses import dataclass

from rich.table import Table
from rich.text import Text

from tensorcore.profiling.energy import Energy


@dataclass(frozen=True)
class Timing:
    """One contender's median measurements, per call."""

    seconds: float  # called back to back from Python: the longer of the host time and the GPU time
    graph_seconds: float | None  # replayed in a CUDA graph: the GPU time only
    peak_bytes: int  # allocated from the CuPy and PyTorch pools: the result and any workspace, not the inputs
    energy: Energy | None = None


@dataclass(frozen=True)
class Comparison:
    """Timings by contender name. `print` shows a line for each, and `rich.print` a table."""

    timings: dict[str, Timing]
    operations: float | None = None

    def __getitem__(self, name: str) -> Timing:
        return self.timings[name]

    @property
    def seconds(self) -> dict[str, float]:
        """Comparable times: from CUDA graphs if every contender has one, and otherwise from Python loops."""
        graph_seconds = {name: timing.graph_seconds for name, timing in self.timings.items() if timing.graph_seconds}
        if len(graph_seconds) == len(self.timings):
            return graph_seconds
        return {name: timing.seconds for name, timing in self.timings.items()}

    @property
    def speedup(self) -> float | None:
        """The time of the fastest other contender divided by the time of the first."""
        first, *others = self.seconds.values()
        return min(others) / first if others else None

    def _format_cells(self, name: str) -> dict[str, str]:
        """Return one contender's formatted values by unit."""
        timing = self[name]
        seconds = self.seconds
        cells = {"µs in a graph": f"{timing.graph_seconds * 1e6:,.1f}" if timing.graph_seconds else "–"}
        cells["µs from Python"] = f"{timing.seconds * 1e6:,.1f}"
        if self.operations:
            cells["TOP/s"] = f"{self.operations / seconds[name] / 1e12:,.1f}"
        cells["× the best time"] = f"{seconds[name] / min(seconds.values()):.2f}"
        cells["MB at peak"] = f"{timing.peak_bytes / 1e6:,.1f}"
        if timing.energy:
            cells["mJ"] = f"{timing.energy.joules * 1e3:.4g}"
        return cells

    def __str__(self) -> str:
        return "\n".join(
            f"{name}: " + ", ".join(f"{value} {unit}" for unit, value in self._format_cells(name).items())
            for name in self.timings
        )

    def __rich__(self) -> Table:
        table = Table("", *self._format_cells(next(iter(self.timings))))
        for name in self.timings:
            table.add_row(Text(name), *self._format_cells(name).values())
        return table
