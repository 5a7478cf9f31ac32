from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def count_images(notebook):
    return sum("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


@pytest.mark.parametrize("file", NOTEBOOKS, ids=lambda file: file.stem)
def test_a_notebook_runs_and_is_stored_with_its_images(file):
    stored = nbformat.read(file, as_version=4)
    executed = nbformat.read(file, as_version=4)
    nbclient.execute(executed, cwd=file.parent, timeout=600)
    assert count_images(executed) == count_images(stored) > 0
