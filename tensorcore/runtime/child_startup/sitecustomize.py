"""Python imports this at start-up in a child of `tensorcore run` or of `pytest --simulate-gpu`.

The simulation starts once the child has imported Numba or tensorcore, so other children load nothing.
"""

import copy
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class _ImportHook:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in ("numba", "tensorcore"):
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, specs), None)
        if spec is None or spec.origin is None:
            return spec
        loader = copy.copy(spec.loader)  # A loader may be shared between modules.
        execute_module = spec.loader.exec_module

        def execute_and_simulate(module: ModuleType) -> None:
            is_first = self in sys.meta_path
            if is_first:
                sys.meta_path.remove(self)
            execute_module(module)
            if is_first:
                _start_simulation()

        loader.exec_module = execute_and_simulate
        spec.loader = loader
        return spec


def _start_simulation() -> None:
    options = os.environ.get("TENSORCORE_SIMULATION")
    if options and importlib.util.find_spec("tensorcore"):  # The child may belong to another environment.
        from tensorcore.runtime.simulation import simulate_process

        simulate_process(**json.loads(options))


def _run_hidden_sitecustomize() -> None:
    """Run the `sitecustomize` that this one hides, if there is one."""
    spec = PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != os.path.dirname(__file__)])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _ImportHook())
_run_hidden_sitecustomize()
