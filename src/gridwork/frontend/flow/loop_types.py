"""What a loop's types settled on last time, so that compiling is not exponential in how deeply loops nest.

A loop's body is evaluated until its types stop changing, and each time so is every loop inside it. An inner loop that
is entered with the same types as before starts from its earlier answer, and so needs one pass.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from gridwork.frontend.flow import merge
from gridwork.frontend.flow.merge import Form, Path
from gridwork.frontend.objects import field_names
from gridwork.frontend.session import Frame, active
from gridwork.frontend.state import Cell

_Name = tuple[Any, ...]  # Where a variable or a field is. Unlike a cell, it is the same in each pass.


class LoopTypeCache:
    def __init__(self) -> None:
        self._inferred: dict[_Name, tuple[Any, Form]] = {}  # The types on entry, and the form that they led to.
        self._inner: dict[Any, LoopTypeCache] = {}
        self._visits: Counter[Any] = Counter()
        self.passes = 0

    def begin_pass(self) -> None:
        self._visits.clear()
        self.passes += 1

    def inner(self, site: Any) -> LoopTypeCache:
        """The cache of the next loop at `site`, which unrolling can reach many times in one pass."""
        self._visits[site] += 1
        return self._inner.setdefault((site, self._visits[site]), LoopTypeCache())

    def recall(self, frame: Frame, hints: Any, forms: dict[Cell, Form], entry: Path) -> None:
        for name, cell in _cells(frame, hints) if self._inferred else ():
            if name in self._inferred and self._inferred[name][0] == merge.types_in(cell.get(), entry):
                start = forms.get(cell) or merge.form_of(cell.get(), entry)
                forms[cell] = merge.unify(start, merge.as_loose_as(self._inferred[name][1], cell.get(), entry))

    def record(self, frame: Frame, hints: Any, forms: dict[Cell, Form], entry: Path) -> None:
        carried = ((name, cell) for name, cell in _cells(frame, hints) if cell in forms)
        self._inferred = {name: (merge.types_in(cell.get(), entry), forms[cell]) for name, cell in carried}


def _cells(frame: Frame, hints: Any) -> Iterator[tuple[_Name, Cell]]:
    """Those of the loop's frame and, in a generator, of the loops that it yields to."""
    yield from (((place,), cell) for place, cell in enumerate(hints.fields))
    scopes, live = [(frame.variables, frame.local_names)], hints.live
    while live is not None:
        if live.variables is not frame.variables:
            scopes.append((live.variables, live.names | live.captured))
        live = live.outer
    for level, (variables, names) in enumerate(scopes):
        for name in sorted(names):
            yield (level, name), (cell := Cell(variables, name))
            if active().state.owns(value := cell.get()):
                for key in [None] if isinstance(value, list) else field_names(value):
                    yield (level, name, key), Cell(value, key)
