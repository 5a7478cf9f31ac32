import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "experiments/numba_cuda_tests.py"


@pytest.mark.exhaustive
def test_modules_pass_and_a_second_run_repeats_nothing(tmp_path):
    pytest.importorskip("filecheck")
    pytest.importorskip("cffi")
    results = tmp_path / "results.jsonl"
    command = [sys.executable, SCRIPT, "test_(forall|userexc)$", "--results", results]
    assert subprocess.check_output(command, text=True) == "5 of 5 passed (100.0%); 0 skipped or xfailed\n"
    first_records = results.read_text()
    subprocess.check_output(command)
    assert results.read_text() == first_records
