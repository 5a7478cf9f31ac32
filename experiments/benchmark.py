"""Check and time every operation and model against its fastest peer, and save the results as JSON.

python experiments/benchmark.py                        every suite; needs a GPU and PyTorch
python experiments/benchmark.py resnet ladder          some suites
python experiments/benchmark.py --report results.json  regenerate docs/performance.md; needs neither
"""

import argparse
import re
import sys
from pathlib import Path

from benchmarks import SUITES, report, results

from tensorcore.profiling import add_nvml_argument, monitor_from
from tensorcore.profiling.device import ProfiledDevice
from tensorcore.runtime.device import NoGpuError

DEFAULT_PAGE = Path(__file__).resolve().parents[1] / "docs/performance.md"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of: {', '.join(SUITES)}")
    parser.add_argument("--match", type=re.compile, default="", metavar="REGEX", help="run only the matching cases")
    parser.add_argument("--seed", type=int, default=0, help="for the random data and shapes")
    parser.add_argument("--output", type=Path, default=Path("benchmark.json"), help="the JSON file to update")
    parser.add_argument("--no-energy", action="store_true", help="skip the energy measurements")
    parser.add_argument("--rest", type=float, default=0, metavar="SECONDS", help="idle time before each trial")
    parser.add_argument("--report", type=Path, metavar="JSON", help="only regenerate the page from this file")
    parser.add_argument("--page", type=Path, default=DEFAULT_PAGE, help="the Markdown file that --report updates")
    add_nvml_argument(parser)
    args = parser.parse_args()
    if unknown_suites := [name for name in args.suites if name not in SUITES]:
        parser.error(f"unknown suite {unknown_suites[0]}: choose from {', '.join(SUITES)}")
    return args


def run_benchmarks(args: argparse.Namespace) -> int:
    """Run the selected cases, and return the number that failed."""
    ProfiledDevice()  # Raises NoGpuError before the slow import of PyTorch.
    from benchmarks import peers, runner

    peers.configure_pytorch()
    idle_setting = {"rest before each turn": f"{args.rest:g} s"} if args.rest else {}
    run = results.resume_run(args.output, runner.describe_machine() | idle_setting, args.seed)
    suites = args.suites or list(SUITES)
    cases = [case for case in runner.iterate_cases(suites, args.seed) if args.match.search(case.name)]
    if not cases:
        raise ValueError(f"no case matches {args.match.pattern!r}")
    failure_count = 0
    with monitor_from(args) as monitor:
        for case in cases:
            with monitor.phase(f"{case.suite}: {case.name}"):
                record = runner.measure_case(case, run, measure_energy=not args.no_energy, idle_seconds=args.rest)
            print(report.format_record(record), flush=True)
            failure_count += bool(record.error)
            run.add_record(record)
            run.save(args.output)
    print(f"{len(cases) - failure_count} cases measured and {failure_count} failed; the results are in {args.output}")
    return failure_count


def main() -> None:
    args = parse_arguments()
    try:
        if args.report:
            report.update_page(results.load_run(args.report), args.page)
        elif run_benchmarks(args):
            sys.exit(1)
    except (NoGpuError, ModuleNotFoundError, OSError, ValueError) as error:
        sys.exit(f"benchmark: {error}")


if __name__ == "__main__":
    main()
