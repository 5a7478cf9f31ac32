"""Log a GPU's sensors from a background thread, by named phase."""

import csv
import shutil
import threading
import time
import uuid
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from types import TracebackType
from typing import Self, TextIO

import rich

from tensorcore.profiling.device import ProfiledDevice
from tensorcore.profiling.log import HEADER, Log, Phase, Sample
from tensorcore.profiling.sensors import Sensors
from tensorcore.runtime.device import NoGpuError

STARTUP_SECONDS = 10.0  # An error within this time, and before any phase has completed, is a failure to start.


class Monitor:
    """A context manager that appends a sample to `log` and to the CSV file `path` every `interval` seconds.

    `gpu` is a CUDA device index, and defaults to the current device. Unavailable sensors are named in a warning and
    in `notes`, and the others are still logged. A run that fails to start leaves an existing file at `path` unchanged.
    """

    def __init__(self, path: str | PathLike[str] | None = None, *, gpu: int | None = None, interval: float = 0.25):
        if not interval > 0:
            raise ValueError(f"interval must be a positive number of seconds, not {interval}")
        self.path = path
        self.gpu = gpu
        self.interval = interval
        self.log = Log([])
        self.notes: list[str] = []
        self._device: ProfiledDevice | None = None
        self._sensors: Sensors | None = None
        self._file: TextIO | None = None
        self._phase_stack: list[str] = []
        self._initial_joules: float | None = None
        self._has_completed_phase = False
        self._lock = threading.Lock()
        self._stop_event = threading.Event()

    def __enter__(self) -> Self:
        if self.log.samples:
            raise RuntimeError("a Monitor logs one run: create a new Monitor")
        with ExitStack() as stack:
            try:
                self._device = ProfiledDevice(self.gpu)
            except NoGpuError as error:
                self.notes = [f"{error}, so only times and phases are logged"]
            else:
                self._sensors = Sensors(self._device.uuid)
                self.notes = self._sensors.notes
                stack.callback(self._sensors.close)
            for note in self.notes:
                warnings.warn(note, stacklevel=2)
            if self.path is not None:
                stack.enter_context(self._back_up_existing_log(Path(self.path)))
                self._file = stack.enter_context(open(self.path, "w", newline="", encoding="utf-8"))
                csv.writer(self._file).writerow(HEADER)
            self._start_time = time.perf_counter()
            self._record_sample()
            self._thread = threading.Thread(target=self._run_sampling_loop, name="tensorcore monitor", daemon=True)
            self._thread.start()
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self._stop_event.set()
            self._thread.join()
            self._record_sample()
        finally:
            self._exit_stack.__exit__(error_type, error, traceback)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Label the samples of a `with` block, and synchronize the GPU at both ends. Nested names are `outer/inner`."""
        if not self.log.samples or self._stop_event.is_set():
            raise RuntimeError("a phase needs a running monitor: use `with Monitor(...) as monitor`")
        self._synchronize_device()
        self._record_sample("begin", name)
        try:
            yield
            self._synchronize_device()  # Skipped after an error, so that Ctrl-C exits even if a kernel hangs.
            self._has_completed_phase = True
        finally:
            self._record_sample("end")

    @property
    def phases(self) -> list[Phase]:
        """Each phase's seconds, joules and mean watts."""
        return self.log.phases

    @contextmanager
    def _back_up_existing_log(self, path: Path) -> Iterator[None]:
        """Keep a copy of `path` until the run succeeds. Samples are written to `path` itself, to survive a crash."""
        if not path.is_file() or not path.stat().st_size:
            yield
            return
        backup_path = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.bak")
        shutil.copy2(path, backup_path)
        deadline = time.perf_counter() + STARTUP_SECONDS
        try:
            yield
        except (Exception, SystemExit) as error:
            is_failure = not isinstance(error, SystemExit) or bool(error.code)
            if is_failure and not self._has_completed_phase and time.perf_counter() < deadline:
                backup_path.replace(path.resolve())
            raise
        backup_path.unlink()

    def _synchronize_device(self) -> None:
        if self._device:
            self._device.synchronize()

    def _run_sampling_loop(self) -> None:
        while not self._stop_event.wait(self.interval):
            self._record_sample()

    def _record_sample(self, event: str = "", phase_name: str = "") -> None:
        now = time.perf_counter()
        with self._lock:
            readings = self._sensors.read_all() if self._sensors else {}
            readings = {column: value for column, value in readings.items() if value is not None}
            if "energy_j" in readings:
                if self._initial_joules is None:
                    self._initial_joules = readings["energy_j"]
                readings["energy_j"] = round(readings["energy_j"] - self._initial_joules, 3)
            if event == "begin":
                self._phase_stack.append(phase_name)
                now = time.perf_counter()  # Excludes the milliseconds spent reading the sensors from the phase.
            previous_time_s = self.log.samples[-1].time_s if self.log.samples else 0.0
            time_s = max(round(now - self._start_time, 6), previous_time_s)
            sample = Sample(time_s=time_s, phase="/".join(self._phase_stack), event=event, **readings)
            if event == "end":
                self._phase_stack.pop()
            self.log.samples.append(sample)
            if self._file:
                csv.writer(self._file).writerow(sample.to_row())
                self._file.flush()


class _NullMonitor(Monitor):
    """A monitor whose phases neither sample nor synchronize."""

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        yield


def add_nvml_argument(parser: ArgumentParser) -> None:
    """Add to `parser` the `--nvml` option that `monitor_from` reads."""
    parser.add_argument("--nvml", metavar="FILE", help="log the GPU's power, energy and clocks to this CSV file")


@contextmanager
def monitor_from(args: Namespace) -> Iterator[Monitor]:
    """Yield a running monitor and print its phases on exit. Without `--nvml FILE`, yield a no-op monitor."""
    if args.nvml is None:
        yield _NullMonitor()
        return
    with Monitor(args.nvml) as monitor:
        yield monitor
    rich.get_console().print(monitor.log)
