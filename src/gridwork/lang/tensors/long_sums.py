"""Keeps one thread's long sums accurate, in their own type.

A float that has grown 2**24 times as large as its terms no longer grows. So a sum is made in short stretches, each of
which is added to the total. What that addition rounds away starts the next stretch, as in Kahan's summation.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gridwork.frontend.evaluate import iteration
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.flow import control
from gridwork.frontend.flow.control import LoopHints
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.values import Scalar
from gridwork.lang.numbers.conversion import select
from gridwork.lang.python.ranges import Stretches

SHORT = 256  # A sum of so few terms needs no help.


class _InStretches(control.LoopSource):
    def __init__(self, iterable: Any, pause: Any) -> None:
        self.iterable, self.pause = iterable, pause

    def each(self, body: Callable[[Any], Any], hints: LoopHints) -> None:
        stretches = Stretches(functools.partial(call, self.pause))
        iteration.for_each(self.iterable, body, hints._replace(stretches=stretches))


@in_cpython
def in_stretches(iterable: Any, pause: Any) -> Any:
    """`iterable`, for a loop that calls `pause()` every so often if it is long."""
    return _InStretches(iterable, pause)


@in_cpython
def is_inexact(number: Any) -> bool:
    return isinstance(number, Scalar) and number.dtype.kind in "fc"


def carried(total: Any, stretch: Any) -> tuple[Any, Any]:
    """`total + stretch`, and what that rounds away."""
    rounded = total + stretch
    lost = stretch - (rounded - total)
    return rounded, select(lost - lost == 0, lost, 0)  # An infinite total must not turn into NaN.


def sum_of(terms: Any, start: Any) -> Any:
    total, stretch = 0, start

    def pause() -> None:
        nonlocal total, stretch
        if is_inexact(stretch):
            total, stretch = carried(total, stretch)

    for term in in_stretches(terms, pause):
        stretch = stretch + term
    return total + stretch if is_inexact(total) else stretch
