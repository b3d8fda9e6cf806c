"""The manual's code runs, and its links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import pytest

from gridwork.ops.dispatch import config, tuning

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


def blocks(name, language):
    return [match[3] for match in FENCED.finditer(read(ROOT / "docs" / name)) if match[2] == language]


def assert_shows(output, listing):
    """In a listing, spacing is free, and `...` stands for anything."""
    parts = [re.escape("".join(part.split())) for part in listing.split("...")]
    assert re.search(".*".join(parts), "".join(output.split())), f"{output}\ndoes not have\n{listing}"


def gridwork(command, folder):
    words = [sys.executable, "-m", *shlex.split(command)]
    done = subprocess.run(words, cwd=folder, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def anchors(page):
    headings = re.findall(r"^#+ +(.*)", FENCED.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).strip().lower().replace(" ", "-") for heading in headings}


def as_case(page):
    # Kernels with a matmul are large, and the matmul tests assemble one of each kind.
    return pytest.param(page, id=name_of(page), marks=[pytest.mark.no_ptxas] * ("grid.matmul(" in read(page)))


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if "```python" in read(page)])
def test_the_code_runs(page, tmp_path, monkeypatch, capsys):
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
    output = capsys.readouterr().out
    for listing in re.findall(r"```python\n(?:(?!```).)*```\n\n```text\n(.*?)```", read(page), re.DOTALL):
        assert_shows(output, re.sub(r'"example.py", line \d+|line \d+', "...", listing))


def test_the_stages_of_one_kernel_are_real(tmp_path):
    (tmp_path / "kernels.py").write_text(*blocks("internals/one-kernel.md", "python"), encoding="utf-8")
    output = gridwork("gridwork show kernels.py:double f32[:] --target cuda:sm_90", tmp_path)
    frontend, optimised, ptx = blocks("internals/one-kernel.md", "text")
    for listing in (frontend, optimised, re.sub(r"%\w+|\$\w+|\n", "...", ptx)):  # LLVM chooses the registers.
        assert_shows(output, listing)


def test_the_table_of_tiles_is_real(tmp_path):
    kernel = blocks("tutorials/tiles.md", "python")[0].partition("\nrandom = ")[0]
    (tmp_path / "kernels.py").write_text(kernel, encoding="utf-8")
    output = gridwork(*blocks("guide/fast-tiles.md", "sh"), tmp_path)
    assert_shows(output, *blocks("guide/fast-tiles.md", "text"))


def test_the_commands_that_show_and_check_run(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("*.png"))
    (tmp_path / "my_package").mkdir()
    for name in ("train.py", "my_package/kernels.py"):
        (tmp_path / name).write_text(*python_blocks(ROOT / "README.md"), encoding="utf-8")
    for command in blocks("guide/tools.md", "sh")[0].splitlines():
        assert gridwork(command, tmp_path).strip()
    for command in blocks("guide/debugging.md", "sh")[0].splitlines()[:2]:
        gridwork(command.partition("#")[0], tmp_path)


def test_the_settings_and_the_tuning_file_open(tmp_path):
    paths = tmp_path / "gridwork.toml", tmp_path / "gridwork-tuning.toml"
    for path, text in zip(paths, blocks("guide/overriding.md", "toml")[1:], strict=True):
        path.write_text(text, encoding="utf-8")
    assert config._read(config.TomlFile(paths[0]), False).pins == {"acme.fft": "vendor.radix8"}
    assert [len(winners) for winners in tuning.read(paths[1]).values()] == [4]


@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("cc"), reason="needs cc and POSIX threads")
def test_the_c_program_runs(tmp_path):
    (tmp_path / "blas.py").write_text(blocks("tutorials/package.md", "python")[0].split('"""')[1], encoding="utf-8")
    (tmp_path / "main.c").write_text(*blocks("guide/packages.md", "c"), encoding="utf-8")
    gridwork(*blocks("guide/packages.md", "sh"), tmp_path)
    subprocess.run(re.search(r"`(cc .*?)`", read(ROOT / "docs/guide/packages.md"))[1].split(), cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"], capture_output=True, check=True).stdout == b""  # It prints any error.


def test_the_quoted_instruction_is_in_the_source():
    assert_shows(read(ROOT / "src/gridwork/lang/math/integers.py"), *blocks("internals/extending.md", "py"))


def test_the_readmes_figures_are_those_of_untuned_programs():
    untuned = read(ROOT / "docs/performance.md").partition("\n## Programs that were not tuned")[2].partition("\n## ")[0]
    figures = re.findall(r"\d+\.\d+", read(ROOT / "README.md").partition("\n## Speed")[2].partition("\n## ")[0])
    assert figures and set(figures) <= set(re.findall(r"\d+\.\d+", untuned))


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
