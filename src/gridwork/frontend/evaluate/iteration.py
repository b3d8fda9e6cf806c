"""What `for`, unpacking and comprehensions can iterate over."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any

from gridwork.frontend import objects, registry
from gridwork.frontend.blame import blame_user
from gridwork.frontend.evaluate import attributes, calls
from gridwork.frontend.flow.control import LoopHints, LoopSource
from gridwork.frontend.session import SessionVar, active
from gridwork.frontend.values import NUMBERS, describe

MAX_UNROLLED = 65_536

_consumed = SessionVar[dict[int, tuple[Any, list[Any]]]](dict)  # Each iterator, and the items that it gave.


def as_source(iterable: Any) -> LoopSource | None:
    if isinstance(iterable, LoopSource):
        return iterable
    convert = registry.find(registry.iterators, iterable)
    return convert(iterable) if convert else None


def for_each(iterable: Any, body: Callable[[Any], Any], hints: LoopHints) -> None:
    """Run `body` on each item: in a run-time loop if the iterable has one, else unrolled."""
    if (source := as_source(iterable)) is not None:
        source.each(body, hints)
    elif not isinstance(iterable, enum.EnumType) and (method := attributes.special_method(iterable, "iter")):
        for_each(calls.call(method, iterable), body, hints)
    elif isinstance(iterable, list):
        _each_of_list(iterable, body)
    else:
        unroll(items_of(iterable), body)


def _each_of_list(items: list[Any], body: Callable[[Any], Any]) -> None:
    """Unroll a loop over a list. As in Python, it sees what its body assigns to the items still to come."""
    session, length = active(), len(items)
    error = session.error("This list's length changes while a loop goes over it. Loop over a copy, `tuple(...)`.")

    def visit(index: int) -> None:
        body(objects.lift(items[index]))
        if len(items) != length:
            raise error

    unroll(list(range(length)), visit)


def unroll(items: list[Any], body: Callable[[Any], Any]) -> None:
    with unrolling(len(items)):
        for item in items:
            body(objects.lift(item))


@contextmanager
def unrolling(count: int) -> Iterator[None]:
    session = active()
    check_unrolled(count)
    outer, session.unrolled = session.unrolled, session.unrolled * max(count, 1)
    try:
        yield
    finally:
        session.unrolled = outer


def check_unrolled(count: int) -> None:
    session = active()
    if count * session.unrolled > MAX_UNROLLED:
        raise session.error(
            f"This would unroll {count * session.unrolled:,} iterations, and the limit is {MAX_UNROLLED:,}. "
            "Use a plain `for` over `range(n)`, or `gw.unroll(range(n), by=4)`."
        )


def items_of(iterable: Any, expected: int | None = None) -> list[Any]:
    """The items of something whose length is known while compiling."""
    if (source := as_source(iterable)) is not None:
        return source.items(expected)
    if not isinstance(iterable, enum.EnumType) and (method := attributes.special_method(iterable, "iter")):
        return items_of(calls.call(method, iterable), expected)
    is_plain = type(iterable).__module__ in ("builtins", "itertools", "collections") and isinstance(iterable, Iterable)
    if not (is_plain or isinstance(iterable, tuple | list | enum.EnumType)):
        advice = "Use `range(n)`." if isinstance(iterable, NUMBERS) else "Use a range, a tuple or a tensor."
        raise active().error(f"A kernel cannot iterate over or unpack {describe(iterable)}. {advice}")
    if not isinstance(iterable, Sized):
        # An iterator gives its items only once, but a loop's body may be evaluated again.
        items = blame_user(list, itertools.islice(iterable, MAX_UNROLLED + 1))
        iterable = _consumed.get().setdefault(id(iterable), (iterable, items))[1]
    if len(iterable) > MAX_UNROLLED:
        check_unrolled(len(iterable))
    return [objects.lift(item) for item in iterable]
