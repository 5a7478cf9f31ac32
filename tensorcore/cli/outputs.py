"""Protects existing files from `--json`, `--csv` and `--nvml`."""

import argparse
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tensorcore.data.files import open_atomic_output
from tensorcore.profiling import Monitor, monitor_from

_OUTPUT_OPTIONS = ("json", "csv", "nvml")
_REPORT_SUFFIXES = (".json", ".csv")


def check_outputs(options: argparse.Namespace, inputs: Iterable[Path | None], data_file_name: re.Pattern[str]) -> None:
    """Raise ValueError if an output option names an input or another output.

    `inputs` are files and directories. `data_file_name` matches the names of the files that the command reads from a
    directory. An existing file with such a name is protected in any location, because input directories may hold
    symbolic links to other directories.
    """
    input_paths = [path.expanduser() for path in inputs if path is not None]
    output_flags: dict[Path, str] = {}
    for name in _OUTPUT_OPTIONS:
        if (value := getattr(options, name, None)) is None:
            continue
        path = Path(value).expanduser()
        if other_flag := output_flags.get(path.resolve()):
            raise ValueError(f"--{name} would overwrite {value}, which is also the {other_flag} file")
        if path.is_file() and _is_input_file(path, input_paths, data_file_name):
            raise ValueError(f"--{name} would overwrite {value}, which is an input file")
        output_flags[path.resolve()] = f"--{name}"


def _is_input_file(output: Path, inputs: list[Path], data_file_name: re.Pattern[str]) -> bool:
    resolved_path = output.resolve()
    if data_file_name.fullmatch(output.name) or data_file_name.fullmatch(resolved_path.name):
        return True
    if (
        resolved_path.suffix.lower() not in _REPORT_SUFFIXES
    ):  # Replacing an earlier report must not cost a directory scan.
        entries = (entry for directory in inputs if directory.is_dir() for entry in directory.rglob("*"))
        inputs = inputs + [entry for entry in entries if data_file_name.fullmatch(entry.name)]
    return any(path.is_file() and path.samefile(resolved_path) for path in inputs)


@contextmanager
def open_monitor(options: argparse.Namespace) -> Iterator[tuple[Monitor, Callable[[], None]]]:
    """Yield the monitor of `--nvml`, and a function `commit_log` to call once the run has produced a result.

    The monitor writes to a temporary file. `commit_log` renames it to the `--nvml` path, where logging continues, so
    an exception before that call leaves an existing log unchanged. `Monitor` alone restores an existing log only until
    its first phase completes, which here is before any image has been read.
    """
    with ExitStack() as pending_log:
        path = None if options.nvml is None else pending_log.enter_context(open_atomic_output(options.nvml)).name
        with monitor_from(argparse.Namespace(nvml=path)) as monitor:
            yield monitor, pending_log.close
