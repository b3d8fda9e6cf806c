"""What `for`, unpacking and comprehensions can iterate over."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any, NoReturn

from gridwork.frontend import objects, registry
from gridwork.frontend.blame import blame_user
from gridwork.frontend.evaluate import attributes, calls
from gridwork.frontend.flow import control
from gridwork.frontend.flow.control import LoopHints, LoopSource
from gridwork.frontend.session import SessionVar, active
from gridwork.frontend.state import Cell, Variables
from gridwork.frontend.values import NUMBERS, Scalar, describe, subject

MAX_UNROLLED = 65_536
_MOST_TURNS = 4096  # Of an unrolled `while`, which may never end.
_UNKNOWN_LENGTH = (
    "How many items this gives must be known while compiling, but it depends on a run-time value. Use a `for` loop, "
    "or give them to `sum`, `min`, `max`, `any` or `all`."
)

Stop = Callable[[], NoReturn]

on_stop: SessionVar[Stop | None] = SessionVar(lambda: None)  # Catches a `StopIteration`, and ends its path.
_consumed = SessionVar[dict[int, tuple[Any, list[Any]]]](dict)  # Each iterator, and the items that it gave.


class Lazy(LoopSource):
    """Items that are computed as they are asked for. So `each` takes turns with its body, even if it is unrolled."""

    described_as = "iterator"
    runs_statements = True  # Whether a generator function or a `__next__` runs between items.

    def items(self, expected: int | None = None) -> list[Any]:
        session, held = active(), Variables()  # In cells, since each arm of a branch may give its own items.
        count = Cell(held, "count")
        error = session.error(_UNKNOWN_LENGTH)

        def length() -> int:
            if isinstance(count.get(), Scalar):
                raise error
            return count.get()

        def keep(item: Any) -> None:
            session.state.write(Cell(held, str(length())), item)
            session.state.write(count, length() + 1)

        session.state.write(count, 0)
        self.each(keep, LoopHints(unrolled=True))
        return [objects.lift(held[str(index)], "An item") for index in range(length())]


class Stepped(Lazy):
    """The items of an object that has `__next__`."""

    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator

    def each(self, body: Callable[[Any], Any], hints: LoopHints) -> None:
        def once(end: control.Label) -> None:
            if not hints.unrolled:
                control.end_thread_if_faulted()
            body(advance(self.iterator, end.leave))

        control.labelled(lambda end: forever(lambda: once(end), hints), hints.live)


def advance(iterator: Any, stop: Stop) -> Any:
    """What `iterator.__next__()` gives. On a path where it raises `StopIteration`, `stop` is called."""
    with on_stop.holding(stop):
        return calls.call(attributes.special_method(iterator, "next"), iterator)


def as_source(iterable: Any) -> LoopSource | None:
    if isinstance(iterable, LoopSource):
        return iterable
    convert = registry.find(registry.iterators, iterable)
    return convert(iterable) if convert else None


def started(iterable: Any) -> Any:
    """What a loop over `iterable` goes over: itself, unless it has an `__iter__` to call."""
    if isinstance(iterable, LoopSource | enum.EnumType) or registry.find(registry.iterators, iterable):
        return iterable
    method = attributes.special_method(iterable, "iter")
    made = calls.call(method, iterable) if method else iterable
    if (method or isinstance(made, Iterator)) and attributes.special_method(made, "next"):
        return Stepped(made)
    if method and made is iterable:
        raise active().error(f"{subject(made)} gives itself from `__iter__`, so it needs a `__next__`. Or use `yield`.")
    return started(made) if method else made


def runs_statements(iterable: Any) -> bool:
    """Whether taking the items of something `started` sooner than Python would could change a result."""
    return isinstance(iterable, Lazy) and iterable.runs_statements


def for_each(iterable: Any, body: Callable[[Any], Any], hints: LoopHints) -> None:
    """Run `body` on each item: in a run-time loop if the iterable has one, else unrolled."""
    iterable = started(iterable)
    if (source := as_source(iterable)) is not None and (isinstance(source, Lazy) or not hints.unrolled):
        source.each(body, hints)
    elif isinstance(iterable, list):
        _each_of_list(iterable, body)
    else:
        unroll(items_of(iterable), body)


def forever(body: Callable[[], Any], hints: LoopHints) -> NoReturn:
    """Run `body` until it leaves through a label."""
    if not hints.unrolled:
        control.loop(body, hints)
    session = active()
    exits, location = [len(label.exits) for label in session.labels], (session.frame, session.node)
    for turn in range(_MOST_TURNS):
        with unrolling(turn + 1):
            body()
        session.frame, session.node = location
        if exits != [len(label.exits) for label in session.labels]:
            raise session.error(_UNKNOWN_LENGTH)
    raise session.error(f"All of these items are needed at once, but there are over {_MOST_TURNS:,}. Use a `for` loop.")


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
    session = active()
    cursor, before = (session.frame, session.node), session.growth.seconds()
    with unrolling(len(items)):
        for done, item in enumerate(items):
            if session.growth.would_take_too_long(before, done, len(items)):
                session.frame, session.node = cursor
                raise session.growth.too_long()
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
    if (source := as_source(iterable := started(iterable))) is not None:
        return source.items(expected)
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
