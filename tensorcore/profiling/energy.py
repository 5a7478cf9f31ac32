"""The energy of a call that is much shorter than the update interval of the GPU's energy counter."""

import time
from dataclasses import dataclass

import numpy as np

from tensorcore.profiling.device import ProfiledDevice
from tensorcore.profiling.log import MIN_PHASE_SECONDS, Log
from tensorcore.profiling.monitor import Monitor
from tensorcore.profiling.types import Workload

SETTLING_SECONDS = 0.4  # for the clocks and the sensors to respond to a change of load
IDLE_SECONDS = 0.5
POLLING_SECONDS = 0.02
BURST_SECONDS = 0.05  # of work enqueued between two synchronizations


@dataclass(frozen=True)
class Energy:
    """The cost of one call that runs back to back. `joules` covers the whole GPU, and includes its idle power."""

    joules: float
    seconds: float
    watts: float
    idle_watts: float
    calls: int  # the number of measured calls
    operations_per_joule: float | None = None

    @property
    def joules_above_idle(self) -> float:
        return self.joules - self.idle_watts * self.seconds


def energy_per_call(
    call: Workload,
    *,
    operations: float | None = None,
    seconds: float = 1.5,
    calls_each: int = 1,
    gpu: int | None = None,
) -> Energy:
    """Measure the idle power, repeat `call` for at least `seconds`, and divide the energy by the call count.

    `operations` is the operation count of one call. If `call` replays a graph, `calls_each` is the graph's call count.
    """
    if seconds < MIN_PHASE_SECONDS:
        raise ValueError(f"seconds must be at least {MIN_PHASE_SECONDS} for the energy counter, not {seconds}")
    device = ProfiledDevice(gpu)
    with Monitor(gpu=gpu, interval=POLLING_SECONDS) as monitor:
        if monitor.log.samples[0].energy_j is None and monitor.log.samples[0].power_w is None:
            raise RuntimeError(f"cannot measure energy: {'; '.join(monitor.notes)}")
        call()  # The first call may compile.
        device.synchronize()
        time.sleep(SETTLING_SECONDS)
        with monitor.phase("idle"):
            time.sleep(IDLE_SECONDS)
        _, run_seconds = _repeat_call(call, device, SETTLING_SECONDS, burst_size=1)
        burst_size = 1 + int(BURST_SECONDS / run_seconds)
        with monitor.phase("busy"):
            run_count, run_seconds = _repeat_call(call, device, seconds, burst_size)
    idle_watts = _compute_mean_watts(monitor.log, "idle")
    watts = _compute_mean_watts(monitor.log, "busy")
    joules = watts * run_seconds / calls_each
    return Energy(
        joules=joules,
        seconds=run_seconds / calls_each,
        watts=watts,
        idle_watts=idle_watts,
        calls=run_count * calls_each,
        operations_per_joule=None if operations is None else operations / joules,
    )


def _repeat_call(call: Workload, device: ProfiledDevice, min_seconds: float, burst_size: int) -> tuple[int, float]:
    """Repeat `call` for at least `min_seconds`. Return the call count and the mean seconds per call."""
    start = time.perf_counter()
    call_count = 0
    while (elapsed := time.perf_counter() - start) < min_seconds:
        for _ in range(burst_size):
            call()
        device.synchronize()
        call_count += burst_size
    return call_count, elapsed / call_count


def _compute_mean_watts(log: Log, phase: str) -> float:
    """Return the mean power between the first and last counter updates in `phase`, which excludes stale readings."""
    log = Log([sample for sample in log.samples if sample.phase == phase])
    times, joules = log.series("energy_j")
    update_indices = np.flatnonzero(np.diff(joules) > 0) + 1
    if len(update_indices) > 1:
        first = update_indices[0]
        last = update_indices[-1]
        return float((joules[last] - joules[first]) / (times[last] - times[first]))
    _, watts = log.series("power_w")
    if not watts.any():
        raise RuntimeError("cannot measure energy: the energy counter did not increase, and the GPU reports no power")
    return float(watts.mean())
