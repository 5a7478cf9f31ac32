import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
#: A directive above an example says why it does not run normally: it needs a GPU, raises, or is an excerpt.
EXAMPLE_PATTERN = re.compile(r"(?:<!-- (gpu|raises \w+|excerpt) -->\n)?```python\n(.*?)```", re.DOTALL)


@pytest.mark.filterwarnings("ignore:.*(Grid size|Host array)")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_examples_run(default_device, on_gpu, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for index, (directive, source) in enumerate(EXAMPLE_PATTERN.findall(page.read_text())):
        file = tmp_path / f"example{index}.py"
        file.write_text(source)
        code = compile(source, file, "exec")
        if directive.startswith("raises"):
            with pytest.raises(Exception) as raised:
                exec(code, namespace)
            assert raised.typename == directive.split()[1]
        elif not directive or (directive == "gpu" and on_gpu):
            exec(code, namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    targets = re.findall(
        r"\]\((?!https?:|#)([^)#\s]+)[^)\s]*\)", re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.S)
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_page_matches_the_docstrings():
    assert (ROOT / "docs/api.md").read_text() == runpy.run_path(ROOT / "docs/api.py")["make_page"](), "run docs/api.py"
