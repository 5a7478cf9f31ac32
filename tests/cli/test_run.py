"""`tensorcore run` and `pytest --simulate-gpu`, each in a new process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tensorcore as tc
from tensorcore.cli import main

KERNELS = """
from numba import cuda
import numpy as np

@cuda.jit("void(int64[::1])")
def increment(values):
    values[cuda.grid(1)] += 1

def run_kernel():
    values = cuda.to_device(np.arange(32))
    increment[1, 32](values)
    return [cuda.get_current_device().name, int(values.copy_to_host().sum())]
"""

SCRIPT = """
import json, sys, threading
from kernels import run_kernel

def report():
    threading.main_thread().join()
    print(json.dumps([sys.argv, sys.modules["__main__"].__file__, sys.path[0], run_kernel()]))

if __name__ == "__main__":
    run_kernel()
    threading.Thread(target=report).start()
    sys.exit(3)
"""

POOL_SCRIPT = """
import multiprocessing, sys
from kernels import run_kernel

if __name__ == "__main__":
    with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
        print(pool.apply(run_kernel))
"""

SUITE = """
import subprocess, sys
from concurrent.futures import ThreadPoolExecutor
from kernels import run_kernel

def test_thread():
    assert ThreadPoolExecutor().submit(run_kernel).result() == ["Simulated T4", 528]

def test_child():
    code = "from numba import cuda; print(cuda.get_current_device().name)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "Simulated T4\\n"
"""

RACE_SCRIPT = """
import subprocess, sys

def test_race():
    code = "import kernels; kernels.increment[(1, 2), 32](kernels.np.arange(32))"
    exec(code)
    subprocess.check_call([sys.executable, "-c", code], cwd="project")

if __name__ == "__main__":
    test_race()
"""


@pytest.fixture
def run_python(tmp_path):
    """Write files beside kernels.py in `tmp_path / "project"`, and run Python in `tmp_path`."""

    def run_process(files, *arguments):
        (tmp_path / "project").mkdir(exist_ok=True)
        for name, text in (files | {"kernels.py": KERNELS}).items():
            (tmp_path / "project" / name).write_text(text)
        python_path = os.pathsep.join(filter(None, [str(Path(tc.__file__).parents[1]), os.getenv("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": python_path, "PYTHONWARNINGS": "ignore"}
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)

    return run_process


def test_a_script_and_its_threads_run_as_under_python(run_python, tmp_path):
    arguments = "project/main.py", "-n", "--gpu", "t4", "--prof", "--profile", "--", "--gpu"
    result = run_python({"main.py": SCRIPT}, "-m", "tensorcore", "run", *arguments)
    assert result.returncode == 3, result.stderr
    assert json.loads(result.stdout) == [
        ["project/main.py", "-n", "--prof", "--gpu"],
        str(tmp_path / "project/main.py"),
        str(tmp_path / "project"),
        ["Simulated T4", 528],
    ]
    table, analysis = result.stderr.rsplit("\n\n", 1)
    assert table.splitlines()[-2].endswith("estimated µs")
    assert analysis.startswith("increment: an estimated") and "values[cuda.grid(1)] += 1" in analysis
    name, launch_count, _, _, load_sectors, store_sectors, *_ = table.splitlines()[-1].split()
    assert (name, launch_count, load_sectors, store_sectors) == ("increment", "2", "16", "16")


@pytest.mark.parametrize(
    "source",
    [
        "def fail():\n    raise ValueError('a message')\nfail()",
        pytest.param("def fail(:", marks=pytest.mark.exhaustive),
    ],
    ids=["exception", "syntax"],
)
def test_a_traceback_is_pythons(run_python, source):
    actual = run_python({"main.py": source}, "-m", "tensorcore", "run", "project/main.py")
    expected = run_python({}, "project/main.py")
    assert (actual.returncode, actual.stderr) == (1, expected.stderr)


@pytest.mark.exhaustive
@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_child_processes_are_simulated(run_python, start_method):
    arguments = "--gpu", "ada", "project/main.py", start_method
    result = run_python({"main.py": POOL_SCRIPT}, "-m", "tensorcore", "run", *arguments)
    assert result.stdout == "['Simulated ADA', 528]\n", result.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [[], ["--no-race-check"]], ids=["default", "off"])
@pytest.mark.parametrize(
    "command",
    [["tensorcore", "run"], ["pytest", "-p", "tensorcore.pytest_plugin", "--simulate-gpu"]],
    ids=["run", "pytest"],
)
def test_the_race_check_can_be_turned_off_in_a_process_and_its_children(run_python, command, options):
    result = run_python({"test_race.py": RACE_SCRIPT}, "-m", *command, "project/test_race.py", *options)
    assert (result.returncode == 0, "RaceError" not in result.stdout + result.stderr) == (bool(options),) * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "the script is missing"), (["absent.py"], "absent.py: No such file"), (["a.py", "--gpu", "0"], "after --")],
)
def test_an_invalid_command_prints_one_line(arguments, message, capsys):
    assert main(["run", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    "options", [["-k", "thread"], pytest.param(["-n", "1"], marks=pytest.mark.exhaustive)], ids=["serial", "xdist"]
)
def test_the_plugin_simulates_from_the_first_conftest_on(run_python, options):
    files = {"conftest.py": "import kernels", "test_suite.py": SUITE}
    flags = "-p", "tensorcore.pytest_plugin", "--simulate-gpu", "--simulated-gpu=t4"
    result = run_python(files, "-m", "pytest", *flags, *options, "project")
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_plugin_imports_nothing_heavy_without_its_flag(run_python):
    files = {"test_suite.py": "import sys\ndef test_modules(): assert not {'numba', 'cuda'} & sys.modules.keys()"}
    result = run_python(files, "-m", "pytest", "-p", "tensorcore.pytest_plugin", "project")
    assert result.returncode == 0, result.stdout
