"""Helpers of the notebooks: device selection, and the measurements that were stored from a real GPU."""

import json
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from matplotlib import pyplot

import tensorcore as tc
from tensorcore.runtime.device import get_unavailable_reason

if TYPE_CHECKING:
    from experiments.benchmarks.results import Record

type JsonValue = Any

ROOT = Path(__file__).resolve().parents[1]
STORED_DIRECTORY = ROOT / "notebooks/stored"
FORMAT_VERSION = 1

sys.path.append(str(ROOT))  # for `experiments.benchmarks`
pyplot.rcParams.update({"figure.constrained_layout.use": True, "axes.spines.top": False, "axes.spines.right": False})


def select_device() -> AbstractContextManager[object]:
    """Return a context for this machine's GPU, or for a simulated H100 if there is none, and print which."""
    print("Running on the simulator." if get_unavailable_reason() else "Running on the GPU.")
    return tc.simulate(gpu="h100") if get_unavailable_reason() else nullcontext()


def load_benchmark_records(*suites: str) -> list["Record"]:
    """Return the records of `suites` from the run that docs/performance.md shows."""
    from experiments.benchmarks import results

    run = results.load_run(ROOT / "docs/performance.json")
    print(f"Stored measurements, from an {run.machine['GPU']}.")
    return [record for suite in suites for record in run.get_successful_records(suite)]


def load_measurement(name: str) -> JsonValue:
    """Return the measurement `name` that `record.py` stored."""
    content = json.loads((STORED_DIRECTORY / "measurements.json").read_bytes())
    if content["version"] != FORMAT_VERSION:
        raise ValueError(f"the stored measurements have version {content['version']}: run record.py again")
    print(f"Stored measurements, from an {content['gpu']}.")
    return content[name]


def draw_layer_times(layers: list[tuple[str, float]], title: str) -> None:
    names, seconds = zip(*layers, strict=True)
    _, axes = pyplot.subplots(figsize=(7, 1 + 0.22 * len(layers)))
    axes.bar_label(axes.barh(names, [value * 1e6 for value in seconds]), fmt="%.0f", padding=3, size=8)
    axes.set(xlabel="µs", title=title, ylim=(len(layers) - 0.4, -0.6))
