"""Measured results, as they are kept in `results/`. `python tools/manual` writes `docs/performance.md` from them.

A file is `BENCHMARK.MACHINE.toml`. It has `version = 1` and the fields of `Result`, with `table` as CSV text whose
first line names the columns. Cells are text, so that a figure keeps the digits that it was measured to.
"""

import csv
import dataclasses
import io
import re
import tomllib
from pathlib import Path

import tomli_w

FOLDER = Path(__file__).parent / "results"
VERSION = 1


@dataclasses.dataclass
class Result:
    """One table of figures, from one machine. Its text is Markdown."""

    title: str
    machine: str
    method: str
    table: list[list[str]]
    command: str = ""  # Empty if the program that was measured is not in the repository.
    notes: str = ""
    chart: list[str] = dataclasses.field(default_factory=list)  # The columns to draw. Each holds ratios to a peer.
    better: str = "higher"  # "lower" if those are ratios of times.

    def __post_init__(self) -> None:
        if not (self.title and self.machine and self.method and self.table):
            raise ValueError("A result needs a title, a machine, a method and a table.")
        if ragged := [row for row in self.table if len(row) != len(self.table[0])]:
            raise ValueError(f"The row {ragged[0]} does not fit the columns {self.table[0]}.")
        if unknown := [name for name in self.chart if name not in self.table[0]]:
            raise ValueError(f"There is no column {unknown[0]!r} to chart.")
        if self.better not in ("higher", "lower"):
            raise ValueError(f'`better` is "higher" or "lower", not {self.better!r}.')


def save(benchmark: str, result: Result, folder: Path = FOLDER) -> Path:
    """Store a result, in place of that benchmark's last one from the same machine."""
    table = io.StringIO()
    csv.writer(table, lineterminator="\n").writerows(result.table)
    fields = {name: value for name, value in dataclasses.asdict(result).items() if value and name != "table"}
    path = folder / f"{benchmark}.{'-'.join(re.findall(r'[a-z0-9]+', result.machine.lower()))}.toml"
    text = tomli_w.dumps({"version": VERSION, **fields, "table": table.getvalue()}, multiline_strings=True)
    path.write_text(text, encoding="utf-8")
    return path


def load(path: Path) -> Result:
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if (version := fields.pop("version", None)) != VERSION:
            raise ValueError(f"Its version is {version}, and only {VERSION} can be read.")
        return Result(table=[row for row in csv.reader(fields.pop("table", "").splitlines()) if row], **fields)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a result: {error}") from None
