"""The options that the commands that classify images share."""

import argparse
import re
from pathlib import Path

from tensorcore.profiling import add_nvml_argument

MAX_BATCH_SIZE = 65_536


def add_shared_arguments(parser: argparse.ArgumentParser, gpu_batch_size: int) -> None:
    """Add the shared options. `gpu_batch_size` is the default of `--batch-size` on a GPU."""
    add = parser.add_argument
    batch_size_help = f"images per call (default {gpu_batch_size}; 1 on the simulator)"
    add("--batch-size", type=parse_positive_int, metavar="N", help=batch_size_help)
    add("--limit", type=parse_positive_int, metavar="N", help="stop after N images")
    add("--device", type=parse_device_name, default="auto", help="auto (a GPU if available), cuda, cuda:N or simulator")
    add("--profile", action="store_true", help="show the time of each layer")
    add("--json", type=Path, metavar="FILE", help="write every prediction and the summary as JSON")
    add("--csv", type=Path, metavar="FILE", help="write every prediction as CSV")
    add_nvml_argument(parser)
    parser.set_defaults(gpu_batch_size=gpu_batch_size)


def select_batch_size(options: argparse.Namespace, is_simulated: bool, image_count: int | None) -> int:
    """Return `--batch-size` or the device's default, capped at `image_count`."""
    batch_size = options.batch_size or (1 if is_simulated else options.gpu_batch_size)
    if batch_size > MAX_BATCH_SIZE:
        raise ValueError(f"--batch-size {batch_size:,} is over the limit of {MAX_BATCH_SIZE:,}")
    return min(batch_size, image_count or batch_size)


def parse_positive_int(text: str) -> int:
    """An argparse type for positive integers."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def parse_device_name(text: str) -> str:
    """An argparse type for `--device`."""
    if not re.fullmatch(r"auto|simulator|cuda(:\d{1,4})?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, cuda, cuda:N or simulator")
    return text
