"""`tc.simulate`: runs launches on the CPU, by executing the PTX that Numba compiled."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tensorcore.jit.simulated_driver import routing
from tensorcore.jit.simulation_state import Simulation, current_simulation
from tensorcore.target import GPUS

#: The arguments of `simulate_process` in JSON, for `child_startup/sitecustomize.py`.
CHILD_OPTIONS_VARIABLE = "TENSORCORE_SIMULATION"


@contextmanager
def simulate(
    gpu: str = "h100", *, check_races: bool | None = None, count: bool = False, timing: bool = False
) -> Iterator[Simulation]:
    """Run every launch, operation and model of this thread on the CPU, as `gpu` would: h100, h200, ada, a100 or t4.

    By default, races are checked in everything but whole models. `count` collects counters, and `timing` estimates
    the time of each launch.
    """
    simulation = _make_simulation(gpu, check_races, count, timing)
    with current_simulation.use_in_thread(simulation):
        yield simulation


def simulate_process(
    gpu: str, *, check_races: bool | None = None, count: bool = False, timing: bool = False
) -> Simulation:
    """From now on, simulate `gpu` in every thread that is not in a `simulate` block of its own."""
    simulation = _make_simulation(gpu, check_races, count, timing)
    current_simulation.set_process_default(simulation)
    return simulation


def make_child_environment(gpu: str, check_races: bool | None) -> dict[str, str]:
    """Return the environment variables with which a new Python process simulates `gpu` from its start."""
    startup_directory = str(Path(__file__).with_name("child_startup"))
    inherited_paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    paths = dict.fromkeys([startup_directory, *inherited_paths])
    options = json.dumps({"gpu": gpu, "check_races": check_races})
    return {CHILD_OPTIONS_VARIABLE: options, "PYTHONPATH": os.pathsep.join(paths)}


def _make_simulation(gpu: str, check_races: bool | None, count: bool, timing: bool) -> Simulation:
    if gpu not in GPUS:
        raise ValueError(f"cannot simulate {gpu!r}: choose from {', '.join(GPUS)}")
    routing.install_routes()
    return Simulation(gpu=GPUS[gpu], check_races=check_races, count=count, timing=timing)
