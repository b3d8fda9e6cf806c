"""Keeps one thread's long sums accurate, in their own type.

A float that has grown 2**24 times as large as its terms no longer grows. So a sum is made in short strips, each of
which is added to the total. What that addition rounds away starts the next strip, as in Kahan's summation.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gridwork.core.aliases import Number
from gridwork.frontend.evaluate import iteration
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.flow import control
from gridwork.frontend.flow.control import LoopHints
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.values import Scalar
from gridwork.lang.differentiable import with_gradient_of
from gridwork.lang.numbers.conversion import select
from gridwork.lang.python.ranges import StripMiner

SHORT = 256  # A sum of so few terms needs no help.


class _InStrips(control.LoopSource):
    def __init__(self, iterable: Any, pause: Any) -> None:
        self.iterable, self.pause = iterable, pause

    def each(self, body: Callable[[Any], Any], hints: LoopHints) -> None:
        strip_miner = StripMiner(functools.partial(call, self.pause))
        iteration.for_each(self.iterable, body, hints._replace(strip_miner=strip_miner))


@in_cpython
def in_strips(iterable: Any, pause: Any) -> Any:
    """`iterable`, for a loop that calls `pause()` every so often if it is long."""
    return _InStrips(iterable, pause)


@in_cpython
def is_inexact(number: Number) -> bool:
    return isinstance(number, Scalar) and number.dtype.kind in "fc"


def carried(total: Number, strip: Any) -> tuple[Any, Any]:
    """`total + strip`, and what that rounds away."""
    rounded = total + strip
    lost = strip - (rounded - total)
    lost = select(lost - lost == 0, lost, 0)  # An infinite total must not turn into NaN.
    return with_gradient_of(total, rounded), with_gradient_of(strip, lost)  # The two are added in the end.


def sum_of(terms: Any, start: Any) -> Any:
    total, strip = 0, start

    def pause() -> None:
        nonlocal total, strip
        if is_inexact(strip):
            total, strip = carried(total, strip)

    for term in in_strips(terms, pause):
        strip = strip + term
    return total + strip if is_inexact(total) else strip
