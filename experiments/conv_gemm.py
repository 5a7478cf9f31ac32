"""Convolve one image with many filters as a GEMM, in five phases that `--nvml` logs."""

import argparse
import importlib
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

import tensorcore as tc
from tensorcore.cli.console import print_diagnostic
from tensorcore.cli.devices import Device
from tensorcore.cli.options import parse_positive_int
from tensorcore.cli.script import run_script
from tensorcore.dtypes import get_accumulator_dtype
from tensorcore.ops.gemm.algorithms import ALGORITHMS
from tensorcore.ops.images import check_output_size
from tensorcore.ops.window import Window
from tensorcore.profiling import check, monitor_from
from tensorcore.profiling.types import Array


class DefaultSize(NamedTuple):
    gpu: int
    simulator: int


#: By option name. The GPU defaults fit in 8 GB.
DEFAULT_SIZES = {
    "channels": DefaultSize(gpu=256, simulator=16),
    "size": DefaultSize(gpu=224, simulator=16),
    "filters": DefaultSize(gpu=16384, simulator=64),
    "kernel": DefaultSize(gpu=3, simulator=3),
}
OPERAND_DTYPES = ("int32", "int8", "float16", "float32", "float64")
MIN_LOGGED_PHASE_SECONDS = 1.0
SAMPLE_COUNT = 1000


class Experiment:
    """Has one method for each phase. The arrays are CuPy arrays on a GPU, and NumPy arrays on the simulator."""

    image: Array
    weight: Array
    columns: Array
    filters: Array
    out: Array

    def __init__(self, options: argparse.Namespace, device: Device) -> None:
        self.options = options
        self.device = device
        self.array_module = importlib.import_module("numpy" if device.is_simulated else "cupy")
        window = Window((options.kernel,) * 2, padding=(options.padding,) * 2)
        self.output_size = check_output_size(window, options.size, options.size)[0]

    def allocate_arrays(self) -> None:
        options = self.options
        self.image = self.weight = self.columns = self.filters = self.out = None  # frees their memory for reuse
        out_dtype = get_accumulator_dtype(np.dtype(options.dtype))  # The outputs overflow fp16 and int8.
        self.out = self.array_module.empty((self.output_size**2, options.filters), out_dtype)
        rng = self.array_module.random.default_rng(options.seed)
        image_shape = (1, options.channels, options.size, options.size)
        weight_shape = (options.filters, options.channels, options.kernel, options.kernel)
        self.image = rng.integers(0, 100, image_shape, np.int32).astype(options.dtype)
        self.weight = rng.integers(0, 100, weight_shape, np.int32).astype(options.dtype)

    def transform_filters(self) -> None:
        self.filters = None
        self.filters = tc.filter_transform(self.weight)

    def run_im2col(self) -> None:
        self.columns = None
        self.columns = tc.im2col(self.image, self.options.kernel, padding=self.options.padding)

    def run_gemm(self) -> None:
        tc.matmul(self.columns, self.filters, algorithm=self.options.algorithm, out=self.out)

    def check_outputs(self) -> None:
        """Compare the first output, the last and a random sample with a direct convolution of the image."""
        options = self.options
        device = self.device
        shape = (self.output_size, self.output_size, options.filters)
        coordinates = np.random.default_rng(options.seed).integers(0, shape, (SAMPLE_COUNT, 3))
        coordinates[0] = 0
        coordinates[-1] = np.subtract(shape, 1)
        rows, columns, filter_indices = coordinates.T
        image = np.pad(device.to_host(self.image[0]), [(0, 0), *[(options.padding,) * 2] * 2])
        windows = np.lib.stride_tricks.sliding_window_view(image, (options.kernel,) * 2, (1, 2))[:, rows, columns]
        weights = device.to_host(self.weight[filter_indices])
        expected = np.einsum("cnrs,ncrs->n", windows.astype(np.int64), weights.astype(np.int64))
        result = device.to_host(self.out[rows * self.output_size + columns, filter_indices])
        self.is_exact = result.dtype != np.float32 or expected.max() < 2**24
        check(result, expected.astype(result.dtype), rtol=0 if self.is_exact else 1e-4, atol=0)

    def time_phase(self, phase: Callable[[], None], min_seconds: float) -> float:
        """Repeat `phase` at least once and for at least `min_seconds`. Return the mean seconds per call."""
        start = time.perf_counter()
        call_count = 0
        while not call_count or time.perf_counter() - start < min_seconds:
            phase()
            call_count += 1
            if not self.device.is_simulated:
                self.array_module.cuda.get_current_stream().synchronize()
        return (time.perf_counter() - start) / call_count


def run_experiment(options: argparse.Namespace, device: Device) -> None:
    if device.is_simulated and any(getattr(options, name) is None for name in ("channels", "size", "filters")):
        print_diagnostic("The simulator's default sizes are small.")
    for name, default in DEFAULT_SIZES.items():
        setattr(options, name, getattr(options, name) or (default.simulator if device.is_simulated else default.gpu))
    experiment = Experiment(options, device)
    print(
        f"One {options.channels}×{options.size}×{options.size} image and {options.filters:,} filters of "
        f"{options.kernel}×{options.kernel}, in {options.dtype}, with {options.algorithm} on {device.name}"
    )
    phases = {
        "allocate": experiment.allocate_arrays,
        "filter transform": experiment.transform_filters,
        "im2col": experiment.run_im2col,
        "GEMM": experiment.run_gemm,
        "done": experiment.check_outputs,
    }
    if not device.is_simulated:
        for phase in phases.values():  # A warm-up keeps compilation out of the timed phases.
            phase()
    with monitor_from(options) as monitor:
        for name, phase in phases.items():
            with monitor.phase(name):
                seconds = experiment.time_phase(phase, MIN_LOGGED_PHASE_SECONDS if options.nvml else 0)
            operation_count = 2 * experiment.out.size * experiment.weight[0].size
            rate = (
                f"{operation_count / seconds / 1e12:9.1f} TOP/s" if name == "GEMM" and not device.is_simulated else ""
            )
            print(f"{name:17}{seconds * 1e3:11.3f} ms{rate}", flush=True)
    accuracy = "exact" if experiment.is_exact else "within fp32 rounding error"
    print(
        f"{experiment.out.size:,} outputs ({experiment.out.nbytes / 1e9:.1f} GB); "
        f"{SAMPLE_COUNT:,} samples, the last included, are {accuracy}"
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in DEFAULT_SIZES.items():
        parser.add_argument(f"--{name}", type=parse_positive_int, metavar="N", help=f"default {default.gpu}")
    parser.add_argument("--padding", type=int, default=0, metavar="N", help="default 0")
    parser.add_argument("--dtype", choices=OPERAND_DTYPES, default="int32", help="of the operands (default int32)")
    parser.add_argument("--algorithm", choices=ALGORITHMS, default="auto", help="the GEMM algorithm (default auto)")
    run_script(parser, arguments, run_experiment)


if __name__ == "__main__":
    main()
