"""`iter` and `next`, and `zip` for generators and for objects that have `__next__`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from gridwork.core.dtypes import bool_
from gridwork.frontend import objects
from gridwork.frontend.evaluate import iteration, messages
from gridwork.frontend.evaluate.attributes import special_method
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.evaluate.generators import Generator
from gridwork.frontend.flow import control
from gridwork.frontend.flow.control import Label, LoopHints
from gridwork.frontend.registry import builtin, in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.state import Cell, Variables
from gridwork.frontend.values import describe
from gridwork.lang.numbers.conversion import value_of

DIFFERENT_LENGTHS = "`zip` was given different lengths"
_NOTHING: Any = object()


@builtin(iter)
def _iter(iterable: Any, /) -> Any:
    source = iteration.started(iterable)
    return source.iterator if isinstance(source, iteration.Stepped) else call(_once_through, source)


def _once_through(iterable: Any) -> Any:
    return (item for item in iterable)


@builtin(next)
def _next(iterator: Any, default: Any = _NOTHING, /) -> Any:
    if isinstance(iterator, Generator):
        return call(_first, iterator, default)
    if not special_method(iterator, "next"):
        raise TypeError(
            f"`next` takes a generator, or an object with `__next__`, not {describe(iterator)}. Use an index."
        )
    if default is _NOTHING:
        return iteration.advance(iterator, iteration.on_stop.get() or _fail)
    return control.labelled(lambda end: iteration.advance(iterator, lambda: end.leave(default)))


def _first(generator: Any, default: Any) -> Any:
    for item in generator:
        return item
    return _stop() if default is _NOTHING else default


@in_cpython
def _stop() -> NoReturn:
    (iteration.on_stop.get() or _fail)()


def _fail() -> NoReturn:
    messages.emit_message("fail", AssertionError, ["`next` found nothing, and was given no default"])
    control.end_thread()


class Cursor:
    """An iterator over something that has `len` and can be indexed. It is kernel code."""

    def __init__(self, items: Any) -> None:
        self.items, self.place = items, 0

    def __next__(self) -> Any:
        if self.place >= len(self.items):
            raise StopIteration
        self.place += 1
        return self.items[self.place - 1]


class Zipped(iteration.Lazy):
    """One loop, over `driver`, that steps the iterators on either side of it in the order that Python does."""

    def __init__(self, before: list[Any], driver: Any, after: list[Any], strict: bool) -> None:
        self.before, self.driver, self.after, self.strict = before, driver, after, strict

    def each(self, body: Callable[[Any], Any], hints: LoopHints) -> None:
        control.labelled(lambda end: self._run(body, hints, end), hints.live)

    def _run(self, body: Callable[[Any], Any], hints: LoopHints, end: Label) -> None:
        state, held = active().state, Variables()
        row, has_ended = Cell(held, "row"), Cell(held, "has ended")

        def cut_short() -> NoReturn:
            self._require(False)
            end.leave()

        def step_before(done: Label) -> None:
            def first_ends() -> NoReturn:
                """If lengths must be equal, the driver has to go on, to show that it ends too."""
                state.write(has_ended, True)
                (done if self.strict else end).leave()

            pairs = enumerate(self.before)
            state.write(row, tuple([iteration.advance(part, cut_short if k else first_ends) for k, part in pairs]))

        def visit(item: Any) -> None:
            control.branch(has_ended.get(), cut_short, lambda: None)
            body((*objects.lift(row.get()), item, *[iteration.advance(part, cut_short) for part in self.after]))
            control.labelled(step_before)

        def expect_end(part: Any) -> None:
            control.labelled(lambda ended: (iteration.advance(part, ended.leave), cut_short()))

        state.write(has_ended, False)
        control.labelled(step_before)
        iteration.for_each(self.driver, visit, hints)
        if self.strict:
            self._require(has_ended.get() if self.before else True)
            for part in [*self.before[1:], *self.after]:
                expect_end(part)

    def _require(self, is_equal: Any) -> None:
        if self.strict:
            active().require(value_of(is_equal, bool_), ValueError, DIFFERENT_LENGTHS)
