"""Loads the kernels of docs/tile.md, so that the benchmarks time the source that the manual shows."""

import ast
import functools
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from numba import cuda

from tensorcore import tile
from tensorcore.jit.numba_compat import Kernel

PAGE = Path(__file__).resolve().parents[2] / "docs/tile.md"


def find_definition(name: str) -> ast.FunctionDef:
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    statements = (statement for example in examples for statement in ast.parse(example).body)
    return next(node for node in statements if isinstance(node, ast.FunctionDef) and node.name == name)


@functools.cache
def load_kernel(name: str, stage_count: int | None = None, **options: Any) -> Kernel:
    """Return a kernel of the page. `options` override those of its `tile.configure`."""
    namespace = {"__name__": __name__, "cuda": cuda, "tile": tile, "STAGE_COUNT": stage_count}
    exec(compile(ast.Module(body=[find_definition(name)], type_ignores=[]), PAGE, "exec"), namespace)
    kernel: Kernel = namespace[name]
    return tile.configure(**asdict(kernel.tile_options) | options)(kernel)
