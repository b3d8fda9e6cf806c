"""The reference and the page of figures, which `python tools/manual` writes."""

import dataclasses
import importlib
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

import gridwork as gw

ROOT = Path(__file__).parents[2]


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.syspath_prepend(ROOT / "tools" / "manual")
    return importlib.import_module


@pytest.fixture
def reference(tool):
    for library in ("torch", "jax"):
        pytest.importorskip(library, reason=f"the reference has the adapter for {library}")
    return tool("api_reference")


def test_the_generated_pages_are_current(tool, reference):
    made = reference.files() | tool("performance").files()
    docs = ROOT / "docs"
    paths = [*docs.glob("reference/*"), *docs.glob("charts/*"), docs / "performance.md"]
    kept = {path.relative_to(docs).as_posix(): path.read_text(encoding="utf-8") for path in paths}
    assert not sorted(name for name in made | kept if made.get(name) != kept.get(name)), "run `python tools/manual`"


def test_every_public_name_has_an_entry(reference):
    headings = re.findall(r"^##? .*", "".join(reference.files().values()), re.MULTILINE)
    assert set(gw.__all__) <= set(re.findall(r"gw\.(\w+)", "\n".join(headings)))


def test_every_public_module_has_a_page(reference):
    """A module is public if the manual imports it."""
    pages = [path for folder in ("guide", "tutorials") for path in (ROOT / "docs" / folder).iterdir()]
    text = "".join(path.read_text(encoding="utf-8") for path in pages)
    imported = set(re.findall(r"^(?:from|import) (gridwork\.[\w.]+)", text, re.MULTILINE))
    assert imported and imported <= {name.replace("gw.", "gridwork.") for name in reference.MODULES}


def bare(x):
    return x


def wrapper(*args, **kwargs):
    """It hides what it takes."""


@dataclasses.dataclass
class Bare:
    x: int


@pytest.mark.parametrize("value, fault", [(bare, "no docstring"), (Bare, "no docstring"), (wrapper, "signature")])
def test_a_name_that_is_not_documented_is_refused(reference, monkeypatch, value, fault):
    monkeypatch.setattr(gw, "newcomer", value, raising=False)
    monkeypatch.setattr(gw, "__all__", [*gw.__all__, "newcomer"])
    with pytest.raises(ValueError, match=f"newcomer.*{fault}"):
        reference.files()


def test_a_saved_result_reaches_the_page_as_it_was_measured(tool, tmp_path):
    stored = tool("stored")
    table = [["Case", "Time against C"], ['<b> & "a, b"', "2.00"], ["a | b", "0.50"], ["not run", ""]]
    result = stored.Result("New", "Some GPU / 2", "By turns.", table, "run", chart=["Time against C"], better="lower")
    assert stored.load(stored.save("new", result, tmp_path)) == result

    made = tool("performance").files(tmp_path)
    assert "**Some GPU / 2.** `run`. By turns." in made["performance.md"]
    assert "| a \\| b | 0.50 |" in made["performance.md"]
    chart = ElementTree.fromstring(made["charts/new.some-gpu-2.0.svg"])
    assert '<b> & "a, b"' in [item.text for item in chart]
    _, loss, win = [item for item in chart if item.tag.endswith("rect")]
    assert float(loss.get("x")) + float(loss.get("width")) == float(win.get("x"))  # Twice the time points left.


@pytest.mark.parametrize(
    "old, new, cause",
    [("version = 1", "version = 2", "version is 2"), ("x,1", "x,1,2", "does not fit"), ("method", "way", "way")],
)
def test_a_bad_result_is_refused_by_name(tool, tmp_path, old, new, cause):
    stored = tool("stored")
    path = stored.save("new", stored.Result("New", "CPU", "Once.", [["a", "b"], ["x", "1"]]), tmp_path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"new.cpu.toml.*{cause}"):
        stored.load(path)
