"""Run an unchanged Numba CUDA script on the simulator."""

import argparse
import atexit
import builtins
import importlib.machinery
import os
import signal
import sys
from collections import defaultdict
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from tensorcore.jit.simulation_state import Simulation
from tensorcore.target import GPUS

if TYPE_CHECKING:
    from tensorcore.simulator import Counters

_ANALYZED_KERNEL_COUNT = 3  # Each is recompiled with line information.
_PROFILE_COLUMNS = {
    "launches": "launches",
    "instructions": "instructions",
    "tensor_instructions": "tensor instructions",
    "global_load_sectors": "load sectors",
    "global_store_sectors": "store sectors",
    "shared_transactions": "shared transactions",
    "bank_conflicts": "bank conflicts",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s script.py [arguments] [--gpu NAME] [--profile] [--no-race-check]"
    _add_options(parser)
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="script.py [arguments]",
        help="the script gets every argument but the three options below, and every argument after --",
    )


def run_command(options: argparse.Namespace) -> None:
    """Run the script in this process, which then exits as `python script.py` would."""
    from tensorcore.runtime.simulation import make_child_environment, simulate_process

    script, *arguments = _parse_command(options)
    source = Path(script).read_bytes()
    simulation = simulate_process(
        options.gpu, check_races=options.check_races, count=options.profile, timing=options.profile
    )
    os.environ.update(make_child_environment(options.gpu, options.check_races))
    if options.profile:  # Python calls this after it has joined the script's threads.
        atexit.register(_print_profile, simulation)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.argv = [script, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    sys.exit(_run_as_main(source, os.path.abspath(script)))


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", choices=GPUS, default="h100", help="the GPU to simulate (default h100)")
    parser.add_argument("--profile", action="store_true", help="print each kernel's counters and estimated time")
    parser.add_argument(
        "--no-race-check", action="store_const", const=False, dest="check_races", help="simulate without the race check"
    )


def _parse_command(options: argparse.Namespace) -> list[str]:
    """Move the options that follow the script's name into `options`, and return the script and its arguments."""
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise ValueError("the script is missing: tensorcore run script.py")
    script, *arguments = command
    separator_index = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    _add_options(parser)
    try:
        _, script_arguments = parser.parse_known_args(arguments[:separator_index], options)
    except argparse.ArgumentError as error:
        raise ValueError(f"{error}; put the script's own arguments after --") from None
    return [script, *script_arguments, *arguments[separator_index + 1 :]]


def _run_as_main(source: bytes, path: str) -> int:
    """Return the exit status. Unlike `runpy`, this leaves the script in `sys.modules` for its threads."""
    module = ModuleType("__main__")
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    sys.modules["__main__"] = module
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except SystemExit:
        raise
    except BaseException as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # Omit this frame.
        sys.excepthook(type(error), error, error.__traceback__)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _print_profile(simulation: Simulation) -> None:
    """Print each kernel's sums and the analysis of its longest launch to standard error, apart from the script's."""
    counters: dict[str, Counters] = {}
    for name, launch_counters in simulation.launches:
        counters[name] = counters[name] + launch_counters if name in counters else launch_counters
    estimates = defaultdict(list)
    for estimate in simulation.estimates:
        estimates[estimate.name].append(estimate)
    seconds = {name: sum(estimate.seconds for estimate in estimates[name]) for name in counters}
    names = sorted(counters, key=lambda name: -seconds[name])
    rows = [["kernel", *_PROFILE_COLUMNS.values(), "estimated µs"]]
    for name in names:
        counts = (f"{getattr(counters[name], field):,}" for field in _PROFILE_COLUMNS)
        rows.append([name, *counts, f"{seconds[name] * 1e6:,.1f}"])
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    sys.stdout.flush()
    for name, *cells in rows:
        print(name.ljust(name_width), *map(str.rjust, cells, widths), sep="  ", file=sys.stderr)
    for name in names[:_ANALYZED_KERNEL_COUNT]:
        print(f"\n{max(estimates[name], key=lambda estimate: estimate.seconds)}", file=sys.stderr)
