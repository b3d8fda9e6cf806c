"""Makes `docs/performance.md` and its charts from `benchmarks/results/`."""

import collections
import re
import textwrap
from pathlib import Path

import charts
import stored

# Each benchmark's place on the page. One that is not named here goes last.
SECTIONS = {
    "Programs that were not tuned": [
        "untuned_programs_cuda",
        "untuned_programs_sass",
        "untuned_programs_cpu",
        "plain_loops",
        "untuned_tiles",
        "untuned_from_the_manual",
    ],
    "Whole programs": ["programs_cuda", "programs_sass", "programs_cpu"],
    "Small kernels": ["small_kernels_cuda", "small_kernels_cpu", "small_kernels_opencl", "transpose", "views"],
    "Language models": ["llm", "attention_cpu"],
    "Matmul": ["matmul_sweep", "matmul_in_a_kernel", "matmul_sm_89"],
    "Ops and graphs": ["ops_sweep", "broadcasting", "graphs", "broadcasting_cpu", "ops_opencl"],
    "Persistent kernels and renderers": ["grid_sync", "mlp", "poker", "splatting", "splatting_cpu"],
    "Gradients": ["gradients", "splatting_backward"],
    "Geometry": ["linalg", "spatial_build", "spatial_neighbours", "spatial_rays"],
    "The host's time": ["launching", "calls", "jax_calls", "packages"],
    "Compiling": ["compiling", "first_matmul", "llm-starting", "scaling"],
    "The checker": ["checker", "checker_memory", "racecheck"],
    "Accuracy": ["accuracy"],
}
OTHERS = "Other results"
OPENING = """\
<!-- Written by `python tools/manual` from benchmarks/results/. -->

# Performance

Every measured figure is on this page, with its machine and its method. A *speed* against a peer is better above 1,
and a *time* against a peer is better below 1. In each chart, wins point right and losses left, on a logarithmic scale.

Start with the programs that were not tuned, since yours will be like them. Figures from different machines do not
compare. [Platforms](platforms.md#what-has-not-been-run) says what has changed since a GPU was last timed.
"""


def files(folder: Path = stored.FOLDER) -> dict[str, str]:
    """The text of each file, by its path in `docs/`."""
    places = [(section, name) for section, names in SECTIONS.items() for name in names]
    sections: dict[str, list[str]] = {}
    made = {}

    def place(path: Path) -> int:
        benchmark = path.name.partition(".")[0]
        return next((index for index, (_, name) in enumerate(places) if name == benchmark), len(places))

    results = {path: stored.load(path) for path in sorted(sorted(folder.glob("*.toml")), key=place)}
    titles = collections.Counter(result.title for result in results.values())
    for path, result in results.items():
        title = result.title + f": {result.machine}" * (titles[result.title] > 1)
        pictures = {
            f"charts/{path.stem}.{number}.svg": _chart(result, column) for number, column in enumerate(result.chart)
        }
        made |= pictures
        section = [*places, (OTHERS, "")][place(path)][0]
        sections.setdefault(section, []).append(_describe(title, result, list(pictures)))
    contents = " · ".join(f"[{name}](#{re.sub(r'[^a-z -]', '', name.lower()).replace(' ', '-')})" for name in sections)
    parts = [OPENING, contents + "\n", *(f"## {name}\n\n" + "\n".join(texts) for name, texts in sections.items())]
    return made | {"performance.md": "\n".join(parts)}


def _chart(result: stored.Result, column: str) -> str:
    index = result.table[0].index(column)
    bars = [(row[0].replace("`", ""), row[index]) for row in result.table[1:] if row[index]]
    return charts.draw(f"{column}: {result.machine}".replace("`", ""), bars, result.better)


def _describe(title: str, result: stored.Result, pictures: list[str]) -> str:
    command = f"`{result.command}`." if result.command else "The programs are not in the repository."
    headings, *rows = [[cell.replace("|", "\\|") for cell in row] for row in result.table]
    table = [headings, ["---"] + ["---:"] * (len(headings) - 1), *rows]
    parts = [
        f"### {title}\n",
        _wrapped(f"**{result.machine}.** {command} {result.method}"),
        *(f"![{column}]({path})\n".replace("`", "") for column, path in zip(result.chart, pictures, strict=True)),
        "".join(f"| {' | '.join(row)} |\n" for row in table),
        result.notes and _wrapped(result.notes),
    ]
    return "\n".join(part for part in parts if part)


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False) + "\n"
