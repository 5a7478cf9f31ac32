"""The entry point of the scripts in `experiments/`."""

import argparse
import sys
from collections.abc import Callable, Sequence

from tensorcore.cli.devices import Device, use_device
from tensorcore.cli.options import parse_device_name
from tensorcore.profiling import add_nvml_argument


def run_script(
    parser: argparse.ArgumentParser, arguments: Sequence[str] | None, run: Callable[[argparse.Namespace, Device], None]
) -> None:
    """Add `--seed`, `--device` and `--nvml`, then call `run` on that device. An error prints one line."""
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", type=parse_device_name, default="auto", help="auto, cuda, cuda:N or simulator")
    add_nvml_argument(parser)
    options = parser.parse_args(arguments)
    try:
        with use_device(options.device) as device:
            run(options, device)
    except (OSError, ValueError, TypeError, ImportError, MemoryError, RuntimeError) as error:
        sys.exit(f"error: {error}")
