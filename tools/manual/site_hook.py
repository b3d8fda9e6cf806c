"""Lets MkDocs build pages that were written to be read in the repository.

Their links are paths in the repository, and some lead out of `docs/`. Whatever those reach is added to the site.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[2]
DOCS, README = ROOT / "docs", ROOT / "README.md"
CODE_OR_LINK = re.compile(r"```.*?```|`[^`\n]*`|\]\((?!\w+:)([^)\s#]+)", re.DOTALL)
PICTURES = (".png", ".svg", ".gif")
sources: dict[str, Path] = {}  # By address in the site, for what is not in `docs/`.


def on_config(config):
    """The menu is the README's table of pages, so that there is one list to keep."""
    config.nav = [{"Home": "index.md"}]
    rows = README.read_text(encoding="utf-8").partition("\n## Documentation\n")[2]
    parts: dict[str, list[dict[str, str]]] = {}
    for part, cell in re.findall(r"^\| (\w[^|]*) \| (\[.*) \|$", rows, re.MULTILINE):
        pages = _menu(cell, README)
        tab, _, group = part.partition(": ")
        parts.setdefault(tab, []).extend([{group.capitalize(): pages}] if group else pages)
    index = DOCS / "reference" / "index.md"
    parts["Reference"] += _menu("".join(re.findall(r"^\| \[.*?\)", index.read_text("utf-8"), re.MULTILINE)), index)
    config.nav += [{tab: pages} for tab, pages in parts.items()]


def on_files(files, config):
    sources.clear()
    waiting = [README, *(link for page in DOCS.rglob("*.md") for link in _links(page.read_text("utf-8"), page))]
    for path in waiting:
        if DOCS in path.parents or not path.exists() or _address(path) in sources:
            continue
        sources[_address(path)] = path
        if path.suffix in PICTURES:
            files.append(File.generated(config, _address(path), abs_src_path=str(path)))
        else:
            files.append(File.generated(config, _address(path), content=(text := _as_page(path))))
            waiting += _links(text, path)
    return files


def on_page_markdown(markdown, page, **_):
    source = sources.get(page.file.src_uri, DOCS / page.file.src_uri)

    def relink(match):
        if not match[1]:
            return match[0]
        address = os.path.relpath(_address(_resolve(match[1], source)), os.path.dirname(page.file.src_uri) or ".")
        return f"]({Path(address).as_posix()}"

    return CODE_OR_LINK.sub(relink, markdown)


def _menu(links: str, source: Path) -> list[dict[str, str]]:
    found = re.findall(r"\[(.*?)\]\((.*?)\)", links)
    return [{title.replace("`", ""): _address(_resolve(link, source))} for title, link in found]


def _resolve(link: str, source: Path) -> Path:
    return ((source if source.is_dir() else source.parent) / link).resolve()


def _links(text: str, source: Path) -> list[Path]:
    return [_resolve(link, source) for link in CODE_OR_LINK.findall(text) if link]


def _address(path: Path) -> str:
    if path == README:
        return "index.md"
    if DOCS in path.parents:
        return path.relative_to(DOCS).as_posix()
    return f"repository/{path.relative_to(ROOT).as_posix()}" + ("" if path.suffix in (".md", *PICTURES) else ".md")


def _as_page(path: Path) -> str:
    title = f"# {path.relative_to(ROOT).as_posix()}\n\n"
    if path.is_dir():
        readme = path / "README.md"
        names = [file.relative_to(path).as_posix() for file in sorted(path.rglob("*.py"))]
        listing = "".join(f"- [`{name}`]({name})\n" for name in names if "build/" not in name)
        return (f"{readme.read_text(encoding='utf-8')}\n## Files\n\n" if readme.exists() else title) + listing
    text = path.read_text(encoding="utf-8")
    return text if path.suffix == ".md" else f"{title}```{path.suffix[1:]}\n{text}```\n"
