"""The built-ins that make one value out of an iterable's items."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from gridwork.core.dtypes import bool_, f32, i64
from gridwork.frontend import objects
from gridwork.frontend.evaluate import iteration
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.flow import control
from gridwork.frontend.registry import builtin, in_cpython, replaces
from gridwork.frontend.session import active
from gridwork.frontend.state import Cell, Variables
from gridwork.frontend.values import NUMBERS, UNBOUND, MaybeBound, Scalar, is_run_time
from gridwork.lang.numbers.comparison import extreme
from gridwork.lang.numbers.conversion import cast, select, value_of
from gridwork.lang.python.operators import truth
from gridwork.lang.tensors.long_sums import sum_of

_NOTHING: Any = object()
_LONGEST_SORTED = 128  # The code grows with the square of the length.


@replaces(sum)
def _sum(iterable: Any, /, start: Any = 0) -> Any:
    if not isinstance(iterable, (tuple, list)):
        return sum_of((_widened(item) for item in iterable), start)
    total = start
    for item in iterable:
        total = total + _widened(item)
    return total


@replaces(math.prod)
def _prod(iterable: Any, /, *, start: Any = 1) -> Any:
    product = start
    for item in iterable:
        product = product * _widened(item)
    return product


@in_cpython
def _widened(item: Any) -> Any:
    """A term in at least 32 bits, in which sums accumulate whether or not their loop is unrolled."""
    if not isinstance(item, Scalar) or item.dtype.bits >= 32:
        return item
    return cast(f32 if item.dtype.is_float else i64, item)


@replaces(any)
def _any(iterable: Any, /) -> bool:
    for item in iterable:
        if item:
            return True
    return False


@replaces(all)
def _all(iterable: Any, /) -> bool:
    for item in iterable:
        if not item:
            return False
    return True


def _fold(iterable: Any, start: Callable[[Any], Any], step: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """Whether there was any item, and what `start` on the first and `step` on each of the others made of them."""
    held = Cell(Variables(), "so far")

    def read() -> tuple[Any, Any]:
        value = held.get()
        started, value = (value.bound, value.value) if isinstance(value, MaybeBound) else (value is not UNBOUND, value)
        return started, objects.lift(value, "The result so far")

    def visit(item: Any) -> None:
        started, value = read()
        active().state.write(held, control.branch(started, lambda: step(value, item), lambda: start(item)))

    iteration.for_each(iterable, visit, control.LoopHints(fields=[held]))
    return read()


def _or_default(name: str, found: Any, value: Any, default: Any, advice: str) -> Any:
    if default is not _NOTHING:
        return control.branch(found, lambda: value, lambda: default)
    if found is False:
        raise ValueError(f"`{name}` of nothing has no value. {advice}")
    active().require(value_of(found, bool_), ValueError, f"`{name}` was given nothing")
    return value


@builtin(functools.reduce)
def _reduce(function: Any, iterable: Any, initial: Any = _NOTHING) -> Any:
    if initial is not _NOTHING:
        return call(_reduce_from, function, iterable, initial)
    found, value = _fold(iterable, lambda item: item, functools.partial(call, function))
    return _or_default("reduce", found, value, _NOTHING, "Give it a value to start from.")


def _reduce_from(function: Any, iterable: Any, value: Any) -> Any:
    for item in iterable:
        value = function(value, item)
    return value


def _scored(item: Any, key: Any) -> tuple[Any, Any]:
    return item, item if key is None else call(key, item)


def _extreme_of(function: Any) -> None:
    greatest = function is max

    def better(best: tuple[Any, Any], item: Any, key: Any) -> tuple[Any, Any]:
        if key is None and isinstance(item, NUMBERS) and isinstance(best[0], NUMBERS):
            return (extreme(best[0], item, greatest),) * 2
        rival = _scored(item, key)
        return select(truth(call(operator.gt if greatest else operator.lt, rival[1], best[1])), rival, best)

    @builtin(function)
    def rule(first: Any, /, *others: Any, key: Any = None, default: Any = _NOTHING) -> Any:
        if len(others) == 1 and key is None and isinstance(first, NUMBERS) and isinstance(others[0], NUMBERS):
            return extreme(first, others[0], greatest)
        items = (first, *others) if others else first
        found, best = _fold(items, functools.partial(_scored, key=key), functools.partial(better, key=key))
        value = None if found is False else objects.lift(best[0], "The result")
        return _or_default(function.__name__, found, value, default, "Give it a `default=`.")


_extreme_of(min)
_extreme_of(max)


@builtin(sorted)
def sort(iterable: Any, /, *, key: Any = None, reverse: Any = False) -> list[Any]:
    """A stable sort, as a network of exchanges between neighbours."""
    pairs = [_scored(item, key) for item in iteration.items_of(iterable)]
    comes_first = operator.gt if truth(reverse) else operator.lt
    if not is_run_time([score for _, score in pairs]) and not any(active().state.owns(score) for _, score in pairs):
        order = functools.cmp_to_key(lambda a, b: -1 if call(comes_first, a, b) else 1)
        return [item for item, _ in sorted(pairs, key=lambda pair: order(pair[1]))]
    if len(pairs) > _LONGEST_SORTED:
        raise ValueError(f"A kernel can sort {_LONGEST_SORTED} items at most, not {len(pairs)}. Write a loop.")
    for end in range(1, len(pairs)):
        for index in range(end, 0, -1):
            low, high = pairs[index - 1], pairs[index]
            swaps = truth(call(comes_first, high[1], low[1]))
            pairs[index - 1 : index + 1] = select(swaps, (high, low), (low, high))
    return [objects.lift(item) for item, _ in pairs]
