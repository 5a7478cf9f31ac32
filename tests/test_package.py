import ast
import configparser
import graphlib
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

import tensorcore as tc

PACKAGE = Path(tc.__file__).parent
#: A layer may import only those after it. Modules outside this list are checked only for cycles.
LAYERS = [
    "cli",
    "models",
    "binary",
    "graph",
    "data",
    "profiling",
    "ops",
    "tuning",
    "kernels",
    "tile",
    "wmma",
    "ptx",
    "runtime",
    "jit",
    "simulator",
    "dtypes",
    "target",
]


@pytest.fixture(scope="module")
def import_graph():
    """For each module, the package's modules that it imports, at any depth of its code."""
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
    }
    return {module: set(list_imports(path, paths)) & paths.keys() for module, path in paths.items()}


def list_imports(path, modules):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in modules else node.module for name in names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def get_layer(module):
    return f"{module}.".split(".")[1]


@pytest.mark.parametrize("layer", LAYERS)
def test_no_layer_imports_a_higher_one(import_graph, layer):
    higher_layers = LAYERS[: LAYERS.index(layer)]
    modules = [module for module in import_graph if get_layer(module) == layer]
    assert modules
    assert [
        (module, name) for module in modules for name in import_graph[module] if get_layer(name) in higher_layers
    ] == []


def test_no_modules_import_each_other(import_graph):
    try:
        graphlib.TopologicalSorter(import_graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(f"import cycle: {' -> '.join(reversed(error.args[1]))}")


def test_only_tests_import_mock():
    assert [path for path in PACKAGE.rglob("*.py") if "unittest.mock" in list_imports(path, {"unittest.mock"})] == []


def list_modules_after(code):
    script = f"import sys; {code}; print(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def test_importing_loads_nothing_heavy():
    loaded = list_modules_after("import tensorcore") - list_modules_after("pass")
    assert not loaded & {"numpy", "numba", "cuda", "cupy", "torch"}


def test_every_public_name_loads_without_pytorch():
    assert "torch" not in list_modules_after(
        "import tensorcore as tc; [getattr(m, name) for m in (tc, tc.models, tc.graph) for name in dir(m)]"
    )


def test_every_file_declares_the_same_python_versions():
    root = Path(__file__).parents[1]
    setup = configparser.ConfigParser()
    setup.read(root / "setup.cfg")
    requirement = setup["options"]["python_requires"]
    oldest, *_, newest = SpecifierSet(requirement).filter(f"3.{minor}" for minor in range(100))
    assert (root / ".python-version").read_text() == f"{newest}\n"
    assert f"python{requirement}" in (root / "environment.yml").read_text()
    assert f"Python {oldest} to {newest}" in (root / "README.md").read_text()
    ruff = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["ruff"]
    assert ruff["target-version"] == "py" + oldest.replace(".", "")
