"""Measure any GPU code: check and time it against other implementations, and log its power and energy."""

from tensorcore.profiling.checking import check
from tensorcore.profiling.comparison import Comparison, Timing
from tensorcore.profiling.energy import Energy, energy_per_call
from tensorcore.profiling.log import Log, Phase, Sample, read_log
from tensorcore.profiling.monitor import Monitor, add_nvml_argument, monitor_from
from tensorcore.profiling.timing import compare

__all__ = [
    "Comparison",
    "Energy",
    "Log",
    "Monitor",
    "Phase",
    "Sample",
    "Timing",
    "add_nvml_argument",
    "check",
    "compare",
    "energy_per_call",
    "monitor_from",
    "read_log",
]
