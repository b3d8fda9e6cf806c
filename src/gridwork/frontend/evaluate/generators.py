"""Generators. One is inlined where its items are used, and the code that uses them is inlined at each `yield`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from gridwork.frontend import registry
from gridwork.frontend.evaluate import iteration
from gridwork.frontend.flow.control import LoopHints
from gridwork.frontend.session import active
from gridwork.frontend.state import Cell, Variables
from gridwork.frontend.values import UNBOUND

_USED_AGAIN = (
    "A generator can be used only once, and cannot go on from where it stopped. Make another, or keep its items with "
    "a list comprehension. For items that are taken in several places, write a class with `__next__`."
)


class Consumer(NamedTuple):
    """The loop that a generator yields to."""

    body: Callable[[Any], Any]
    hints: LoopHints
    wants_result: bool = False  # Whether a `yield from` uses what the generator returns.


class Generator(iteration.Lazy):
    """What calling a generator function gives, or a generator expression. `inline` evaluates its code."""

    described_as = "generator"

    def __init__(self, inline: Callable[[Consumer], Any], runs_statements: bool = True) -> None:
        self._inline = inline
        self.runs_statements = runs_statements
        self._used = Cell(Variables(), "used")  # In a cell, so that undoing a path also undoes its use of this.

    def each(self, body: Callable[[Any], Any], hints: LoopHints) -> None:
        self.run(Consumer(body, hints))

    def run(self, consumer: Consumer) -> Any:
        session, stop = active(), iteration.on_stop.get()
        cursor = session.frame, session.node
        if self._used.get() is not UNBOUND:
            raise session.error(_USED_AGAIN)
        session.state.write(self._used, True)

        def resume_consumer(item: Any) -> None:
            session.frame, session.node = cursor
            with iteration.on_stop.holding(stop):
                consumer.body(item)

        with iteration.on_stop.holding(None):  # As in Python, a `StopIteration` cannot come out of a generator.
            result = self._inline(consumer._replace(body=resume_consumer))
        session.frame, session.node = cursor
        return result


def generator_of(source: iteration.Lazy) -> Generator:
    """The items of `source`, which may then be used only once."""
    return Generator(lambda consumer: source.each(consumer.body, consumer.hints), source.runs_statements)


def _refuse_method(generator: Generator) -> NoReturn:
    raise TypeError("A generator is inlined into the loop that uses it, and has no methods. Use `for`, or `next`.")


for _name in ("send", "throw", "close", "__next__"):
    registry.members[Generator, _name] = _refuse_method
