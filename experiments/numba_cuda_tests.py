"""Run the tests in numba-cuda's `cudapy` and `doc_examples` on the simulator, from the installed package.

They need pytest, filecheck and cffi. Each module runs in a process of its own. Results are appended to a file, and a
second run skips the tests that are already in it.
"""

import argparse
import importlib.util
import json
import os
import re
import signal
import sys
import tempfile
import time
import warnings
import zlib
from collections import Counter, defaultdict
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
from numba import cuda

import tensorcore as tc

SUITES = ("cudapy", "doc_examples")


def read_results(path: Path) -> dict[str, dict[str, Any]]:
    """Return the last record of each test."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {record["test"]: record for record in map(json.loads, lines)}


class InstalledModule(pytest.Module):
    """Imports a module by its name. From its path pytest derives another, with which its functions do not pickle."""

    module_name: str

    def _getobj(self) -> ModuleType:
        return importlib.import_module(self.module_name)


class Recorder:
    """A pytest plugin that selects the tests of one module and appends their outcomes to the results file."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.record: dict[str, Any] = {}
        self.start_time = time.process_time()

    @pytest.fixture(scope="class")
    def initialize_from_pytest_config(self, request: pytest.FixtureRequest) -> None:
        """numba-cuda's test classes use this fixture, and its wheel omits the conftest.py that defines it."""
        request.cls._dump_failed_filechecks = False

    def pytest_pycollect_makemodule(self, module_path: Path, parent: pytest.Collector) -> InstalledModule:
        module = InstalledModule.from_parent(parent, path=module_path)
        module.module_name = "numba.cuda.tests." + self.options.module.replace("/", ".")
        return module

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        results = read_results(self.options.results)
        items[:] = [item for item in items if self._is_selected(self._get_test_name(item.nodeid), results)]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._append_record({"test": self.options.module, "outcome": report.outcome, "cause": _get_cause(report)})

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.record = {"test": self._get_test_name(nodeid), "outcome": "passed", "cause": ""}
        self.start_time = time.process_time()
        self._append_record(self.record | {"outcome": "failed", "cause": "the process crashed or timed out"})

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        is_skipped_subtest = report.skipped and hasattr(report, "context")
        if not report.passed and not is_skipped_subtest and self.record["outcome"] != "failed":
            self.record |= {"outcome": report.outcome, "cause": _get_cause(report)}

    def pytest_runtest_logfinish(self) -> None:
        self._append_record(self.record | {"cpu_seconds": round(time.process_time() - self.start_time, 2)})

    def _get_test_name(self, nodeid: str) -> str:
        return f"{self.options.module}::{nodeid.partition('::')[2]}"

    def _is_selected(self, name: str, results: dict[str, dict[str, Any]]) -> bool:
        if name in results:
            return self.options.retry and results[name]["outcome"] == "failed"
        return zlib.crc32(name.encode()) % self.options.sample == 0

    def _append_record(self, record: dict[str, Any]) -> None:
        with self.options.results.open("a") as file:
            print(json.dumps(record), file=file)


def _get_cause(report: pytest.TestReport | pytest.CollectReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    return (crash.message if crash else report.longreprtext.strip().rpartition("\n")[2]).partition("\n")[0][:300]


def run_module(options: argparse.Namespace, directory: str) -> None:
    """Run `options.module` in this process."""
    os.chdir(directory)
    if not options.verbose:
        for stream in sys.stdout, sys.stderr:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    Path("test_module.py").touch()  # `Recorder` collects the installed module in its place.
    arguments = ["test_module.py"]
    arguments += ["-p", "tensorcore.pytest_plugin", "--simulate-gpu", f"--simulated-gpu={options.gpu}"]
    arguments += ["-p", "no:cacheprovider", "--assert=plain", "-q", "--tb=short", "--disable-warnings"]
    pytest.main(arguments, plugins=[Recorder(options)])


def load_compilers(gpu: str) -> None:
    """Run one kernel, so that the forked processes need not each import Numba and the simulator."""
    with tc.simulate(gpu), warnings.catch_warnings(action="ignore"):
        cuda.device_array(1).setitem(slice(None), 0)


def run_modules(options: argparse.Namespace) -> None:
    tests_directory = Path(cuda.__file__).with_name("tests")
    paths = sorted(path for suite in SUITES for path in (tests_directory / suite).glob("test_*.py"))
    modules = [f"{path.parent.name}/{path.stem}" for path in paths]
    results = read_results(options.results)
    failed_modules = {name.partition("::")[0] for name, record in results.items() if record["outcome"] == "failed"}
    load_compilers(options.gpu)
    for module in filter(re.compile(options.modules).search, modules):
        if options.retry and module not in failed_modules:
            continue
        print(module, file=sys.stderr, flush=True)
        options.module = module
        with tempfile.TemporaryDirectory() as directory:
            if not (process_id := os.fork()):
                try:
                    signal.alarm(options.timeout)
                    run_module(options, directory)
                finally:
                    sys.stdout.flush()
                    os._exit(0)
            if os.waitpid(process_id, 0)[1]:
                print(f"{module} crashed or timed out; run again for its remaining tests", file=sys.stderr)


def print_summary(results: dict[str, dict[str, Any]]) -> None:
    tests_by_cause = defaultdict(list)
    for name, record in results.items():
        if record["outcome"] == "failed":
            tests_by_cause[record["cause"]].append(name)
    for cause, names in sorted(tests_by_cause.items(), key=lambda item: -len(item[1])):
        print(f"{len(names)} × {cause}", *names, sep="\n    ")
    counts = Counter(record["outcome"] for record in results.values())
    run_count = counts["passed"] + counts["failed"]
    percentage = 100 * counts["passed"] / max(run_count, 1)
    print(f"{counts['passed']} of {run_count} passed ({percentage:.1f}%); {counts['skipped']} skipped or xfailed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("modules", nargs="?", default="", help="a regular expression, such as 'cudapy/test_(sm|sync)'")
    add("--results", type=lambda text: Path(text).resolve(), default="numba_cuda_tests.jsonl", metavar="FILE")
    add("--sample", type=int, default=1, metavar="N", help="run a fixed sample of one test in N")
    add("--retry", action="store_true", help="run the failed tests again")
    add("--summary", action="store_true", help="only summarize the results file")
    add("--gpu", default="h100", help="the simulated GPU")
    add("--timeout", type=int, default=1800, metavar="SECONDS", help="the limit for one module")
    add("--verbose", action="store_true", help="show pytest's output")
    options = parser.parse_args()
    if missing := [name for name in ("filecheck", "cffi") if not importlib.util.find_spec(name)]:
        sys.exit(f"error: numba-cuda's tests need more packages: pip install {' '.join(missing)}")
    if not options.summary:
        run_modules(options)
    print_summary(read_results(options.results))


if __name__ == "__main__":
    main()
