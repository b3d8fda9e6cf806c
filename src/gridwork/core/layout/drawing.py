"""Draws a grid of offsets, for a terminal or a notebook."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

IN_CPYTHON = True  # Kernels have CPython run this module's code, and do not compile it.

_MOST_SHOWN = 32  # Rows, and columns.
_BANKS = 32


class Table(NamedTuple):
    rows: int
    columns: int
    offset: Callable[[int, int], int]

    def cells(self) -> list[list[int]]:
        columns = range(min(self.columns, _MOST_SHOWN))
        return [[self.offset(row, column) for column in columns] for row in range(min(self.rows, _MOST_SHOWN))]

    def caption(self, title: str) -> str:
        if max(self.rows, self.columns) <= _MOST_SHOWN:
            return title
        return f"{title}, cut to {min(self.rows, _MOST_SHOWN)} x {min(self.columns, _MOST_SHOWN)}"


def as_text(title: str, table: Table) -> str:
    cells = table.cells()
    if not cells or not cells[0]:
        return title
    columns = range(len(cells[0]))
    width = max(len(str(number)) for row in (*cells, columns) for number in row)
    margin = len(str(len(cells) - 1))

    def rule(left: str, middle: str, right: str) -> str:
        return f"{'':{margin}} {left}{middle.join('─' * (width + 2) for _ in columns)}{right}"

    lines = [table.caption(title), " " * margin + "".join(f"   {column:{width}}" for column in columns)]
    for index, row in enumerate(cells):
        lines.append(rule(*("├┼┤" if index else "┌┬┐")))
        lines.append(f"{index:{margin}} │" + "".join(f" {offset:{width}} │" for offset in row))
    return "\n".join([*lines, rule(*"└┴┘")])


def as_html(title: str, table: Table) -> str:
    """The drawing as an HTML table. Offsets in one bank of shared memory have one colour, so a conflict shows."""
    cells = table.cells()
    heading = "".join(f"<th>{column}</th>" for column in range(len(cells[0]) if cells else 0))
    rows = "".join(f"<tr><th>{index}</th>{''.join(map(_cell, row))}</tr>" for index, row in enumerate(cells))
    import html  # Slow to import, and only notebooks need it.

    caption = f"<caption>{html.escape(table.caption(title))}</caption>"
    return f'<table style="font-family: monospace">{caption}<tr><th></th>{heading}</tr>{rows}</table>'


def _cell(offset: int) -> str:
    hue = offset % _BANKS * 360 // _BANKS
    return f'<td style="background: hsl({hue}, 70%, 80%); color: black; text-align: right">{offset}</td>'
