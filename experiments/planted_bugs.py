"""Print which planted bugs the simulator finds and, with a GPU, which each tool of compute-sanitizer finds.

python experiments/planted_bugs.py                  every bug
python experiments/planted_bugs.py lane_increment   some bugs
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from bugs import BUGS, PlantedBug

import tensorcore as tc
from tensorcore.runtime.device import get_unavailable_reason, query_device_properties
from tensorcore.simulator.errors import SimulationError

TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
MISSED = "missed"
LAUNCH_MARKER = "launching the planted bug"
# racecheck's summary starts with its hazards, which include those of warning level.
SUMMARY_PATTERN = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (\d+)")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="BUG", help=f"any of: {', '.join(BUGS)}")
    parser.add_argument("--sanitizer", default="compute-sanitizer", metavar="PATH", help="the sanitizer's executable")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="the number of parallel sanitizer processes")
    parser.add_argument("--timeout", type=float, default=120, metavar="SECONDS", help="for each sanitizer process")
    parser.add_argument("--fixed", action="store_true", help="run the corrected twins, in which nothing is to be found")
    parser.add_argument("--launch", action="store_true", help="only launch the kernels on the GPU")
    arguments = parser.parse_args()
    if unknown_names := [name for name in arguments.names if name not in BUGS]:
        parser.error(f"unknown bug {unknown_names[0]!r}: choose from {', '.join(BUGS)}")
    return arguments


def run_simulator(bug: PlantedBug, is_fixed: bool) -> str:
    try:
        with tc.simulate():
            bug.launch(is_fixed)
    except SimulationError as error:
        return f"`{type(error).__name__}`"
    return "clean" if is_fixed else MISSED


def run_sanitizer(bug: PlantedBug, tool: str, arguments: argparse.Namespace) -> str:
    """Launch `bug` under one tool in a new process, and return the table's cell."""
    command = [arguments.sanitizer, "--tool", tool, "--show-backtrace", "device"]
    command += ["--report-api-errors", "no"] * (tool == "memcheck")
    command += [sys.executable, __file__, "--launch", bug.name, *["--fixed"] * arguments.fixed]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as process:
        try:
            output, _ = process.communicate(timeout=arguments.timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # the sanitizer and its child
            return "timeout"
    summary = SUMMARY_PATTERN.search(output)
    if summary and LAUNCH_MARKER in output and "========= Error: " not in output.partition(LAUNCH_MARKER)[0]:
        if int(summary[1]):
            return "found"
        if process.returncode == 0:
            return "clean" if arguments.fixed else MISSED
    print(f"{tool} failed on {bug.name}:\n{output[-2000:]}", file=sys.stderr)
    return "failed"


def measure_sanitizer_columns(bugs: list[PlantedBug], arguments: argparse.Namespace) -> dict[str, list[str]]:
    """Return each tool's cells, or no columns on a machine that cannot run the sanitizer."""
    reason = get_unavailable_reason() if shutil.which(arguments.sanitizer) else f"{arguments.sanitizer} was not found"
    if reason:
        print(f"No sanitizer columns: {reason}", file=sys.stderr)
        return {}
    is_hopper = query_device_properties(0).capability == (9, 0)

    def measure_cell(bug: PlantedBug, tool: str) -> str:
        return run_sanitizer(bug, tool, arguments) if is_hopper or not bug.needs_hopper else "needs Hopper"

    with ThreadPoolExecutor(arguments.jobs) as pool:
        futures = {tool: [pool.submit(measure_cell, bug, tool) for bug in bugs] for tool in TOOLS}
    return {tool: [future.result() for future in column] for tool, column in futures.items()}


def format_table(columns: dict[str, list[str]]) -> str:
    header, *rows = (f"| {' | '.join(row)} |" for row in (columns, *zip(*columns.values(), strict=True)))
    return "\n".join([header, "|---" * len(columns) + "|", *rows])


def main() -> None:
    arguments = parse_arguments()
    bugs = [BUGS[name] for name in arguments.names or BUGS]
    if arguments.launch:
        print(LAUNCH_MARKER, flush=True)
        for bug in bugs:
            bug.launch(arguments.fixed)
        return
    columns = {
        "Bug": [bug.description for bug in bugs],
        "Simulator": [run_simulator(bug, arguments.fixed) for bug in bugs],
    }
    print(format_table(columns | measure_sanitizer_columns(bugs, arguments)))


if __name__ == "__main__":
    main()
