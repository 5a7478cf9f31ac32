"""A fully connected layer with its bias and ReLU in one kernel: its maximum error against NumPy, and its time."""

import argparse
from collections.abc import Sequence

import numpy as np

import tensorcore as tc
from tensorcore.cli.devices import Device
from tensorcore.cli.options import parse_positive_int
from tensorcore.cli.script import run_script
from tensorcore.ops.gemm.algorithms import ALGORITHMS, PRECISIONS
from tensorcore.profiling import check, compare, monitor_from

DEFAULT_SIZES = {"batch_size": 128, "in_dim": 512, "out_dim": 1024}
TF32_RTOL = 2**-8


def run_experiment(options: argparse.Namespace, device: Device) -> None:
    rng = np.random.default_rng(options.seed)
    x = rng.standard_normal((options.batch_size, options.in_dim)).astype(options.dtype)
    weight = (rng.standard_normal((options.in_dim, options.out_dim)) / np.sqrt(options.in_dim)).astype(options.dtype)
    bias = rng.standard_normal(options.out_dim).astype(options.dtype)
    expected = np.maximum(x.astype(np.float64) @ weight.astype(np.float64) + bias, 0)

    device_x = device.to_device(x)
    device_weight = device.to_device(weight)
    device_bias = device.to_device(bias)
    linear_weight = device_weight.T  # `tc.linear` takes (out_dim, in_dim).
    gemm_options = {"algorithm": options.algorithm, "precision": options.precision}
    problem = f"{options.batch_size} × {options.in_dim} → {options.out_dim}"
    print(f"relu(x @ W + b), {problem}, in {options.dtype} on {device.name}")
    print(f"Algorithm: {tc.explain(device_x, device_weight, **gemm_options)}")

    def run_layer() -> object:
        return tc.linear(device_x, linear_weight, device_bias, activation="relu", **gemm_options)

    rtol = TF32_RTOL if (options.dtype, options.precision) == ("float32", "tf32") else None
    with monitor_from(options) as monitor, monitor.phase("fc + relu"):
        result = device.to_host(run_layer())
        print(f"Maximum error against NumPy: {abs(result - expected).max():.2e}")
        check(result, expected, rtol=rtol)
        if device.is_simulated:
            print("Time: none, since the simulator does not predict it")
            return
        timing = compare({"ours": run_layer}, expected=expected, rtol=rtol, energy=bool(options.nvml))["ours"]
        print(f"Time: {(timing.graph_seconds or 0) * 1e6:.1f} µs on the GPU, {timing.seconds * 1e6:.1f} µs from Python")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in DEFAULT_SIZES.items():
        flags = f"--{name}", f"--{name.replace('_', '-')}"
        parser.add_argument(*flags, type=parse_positive_int, default=default, metavar="N", help=f"default {default}")
    parser.add_argument("--dtype", choices=("float16", "float32", "float64"), default="float32", help="default float32")
    parser.add_argument("--precision", choices=PRECISIONS, default="full", help="for float32 (default full)")
    parser.add_argument("--algorithm", choices=ALGORITHMS, default="auto", help="the GEMM algorithm (default auto)")
    run_script(parser, arguments, run_experiment)


if __name__ == "__main__":
    main()
