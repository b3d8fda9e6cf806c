"""The manual's code runs, and its links lead somewhere."""

import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
OPTIONAL_LIBRARIES = ("torch", "jax", "cupy", "dask", "numba", "pyopencl")


def read(page):
    return page.read_text(encoding="utf-8")


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


def python_blocks(page):
    """Each block, after enough blank lines that a traceback gives the page's own line numbers."""
    text = read(page)
    found = [match for match in FENCED.finditer(text) if match[2] == "python"]
    assert len(found) == text.count("```python"), f"{page.name} has a block that is not closed"
    return ["\n" * text.count("\n", 0, match.start(3)) + textwrap.dedent(match[3]) for match in found]


def anchors(page):
    headings = re.findall(r"^#+ +(.*)", FENCED.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).strip().lower().replace(" ", "-") for heading in headings}


def as_case(page):
    # Kernels with a matmul are large, and the matmul tests assemble one of each kind.
    return pytest.param(page, id=name_of(page), marks=[pytest.mark.no_ptxas] * ("grid.matmul(" in read(page)))


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if "```python" in read(page)])
def test_the_code_runs(page, tmp_path, monkeypatch):
    module = types.ModuleType(f"{page.stem}_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.delenv("GRIDWORK_DEVICE", raising=False)
    monkeypatch.chdir(tmp_path)
    for number, block in enumerate(python_blocks(page)):
        path = tmp_path / f"{page.stem}_{number}.py"  # Kernels need their source in a file.
        path.write_text(block, encoding="utf-8")
        try:
            exec(compile(block, path, "exec"), vars(module))
        except ModuleNotFoundError as error:
            if error.name not in OPTIONAL_LIBRARIES:
                raise
            pytest.skip(f"the rest of {page.name} needs {error.name}")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", read(page)))
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_every_environment_variable_is_listed():
    used = {name for path in (ROOT / "src").rglob("*.py") for name in re.findall(r"GRIDWORK_\w+", read(path))}
    assert used and used <= set(re.findall(r"GRIDWORK_\w+", read(ROOT / "docs" / "guide" / "environment.md")))


def test_the_readme_lists_every_page():
    table = read(ROOT / "README.md").partition("## Documentation")[2]
    pages = [name_of(page) for page in (ROOT / "docs").rglob("*.md") if page.parent.name != "reference"]
    assert pages and not [page for page in pages if f"](docs/{page})" not in table]
