"""The kernels of `experiments/bugs`, and the table that `experiments/planted_bugs.py` prints."""

import argparse
import importlib
import sys
from pathlib import Path

import pytest

import tensorcore as tc
from experiments.bugs import BUGS

ROOT = Path(__file__).parents[3]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    return importlib.import_module("planted_bugs")


@pytest.mark.parametrize("name", BUGS)
def test_corrected_twin_is_accepted_and_verdict_matches_the_manual(script, name):
    bug = BUGS[name]
    with tc.simulate():
        bug.launch(is_fixed=True)
    row = f"| {bug.description} | {script.run_simulator(bug, is_fixed=False)} |"
    assert row in (ROOT / "docs/races.md").read_text()


@pytest.mark.parametrize(
    ("source", "timeout", "expected"),
    [
        ("print(MARKER, '========= ERROR SUMMARY: 3 errors')", 60, "found"),
        ("print(MARKER, '========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)')", 60, "found"),
        ("print(MARKER, '========= ERROR SUMMARY: 0 errors')", 60, "missed"),
        ("print(MARKER, '========= ERROR SUMMARY: 0 errors'); exit(1)", 60, "failed"),
        ("print('========= ERROR SUMMARY: 1 error')", 60, "failed"),
        ("import time; time.sleep(600)", 0.1, "timeout"),
    ],
)
def test_sanitizer_output_is_classified(script, tmp_path, source, timeout, expected):
    sanitizer = tmp_path / "sanitizer"
    sanitizer.write_text(f"#!{sys.executable}\nMARKER = {script.LAUNCH_MARKER!r}\n{source}\n")
    sanitizer.chmod(0o755)
    arguments = argparse.Namespace(sanitizer=str(sanitizer), timeout=timeout, fixed=False)
    assert script.run_sanitizer(BUGS["lane_increment"], "racecheck", arguments) == expected
