"""How the language and the library mark their code while it is being differentiated. At other times these do nothing.

A function whose instructions hide its derivative, such as `exp` or a scope's sum, becomes one `call` with a rule.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

from gridwork.core.aliases import Number
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import F, in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import Scalar
from gridwork.ir.nodes import Op, Region, Value, used_by

PASSES = "passes"  # As a rule: each result's gradient goes unchanged to the input in its place, if there is one.


@dataclass(eq=False)
class Callee:
    """The code of a `call`, whose operands stand for `parameters`."""

    name: str  # For messages.
    rule: Any  # `PASSES`, or what a file of `lib/autodiff/rules/` needs. None if there is no gradient.
    inputs: int  # The rule gives gradients for this many of the first operands.
    parameters: list[Value]
    ops: list[Op]
    results: list[Value]
    wait: Callable[[], Any] | None = None  # If the call is also a barrier, this makes that barrier alone.
    adds: bool = False  # Whether it is an atomic add, whose operands start as those of `atomic` do.
    is_nudge: bool = False  # Then it gives its inputs as they are, unless the operation has `nudges`.


@in_cpython
def is_differentiating() -> bool:
    return active().is_differentiating


@contextmanager
def differentiating(is_on: bool) -> Iterator[None]:
    session = active()
    outer, session.is_differentiating = session.is_differentiating, is_on
    try:
        yield
    finally:
        session.is_differentiating = outer


def values_in(numbers: Any) -> list[Value]:
    """The IR values of a number, or of nested tuples of them."""
    if isinstance(numbers, tuple | list):
        return [value for item in numbers for value in values_in(item)]
    return numbers.parts if isinstance(numbers, Scalar) else []


def with_values(numbers: Any, values: Iterator[Value]) -> Any:
    """Numbers of the same types, made of other values."""
    if isinstance(numbers, tuple | list):
        return tuple([with_values(item, values) for item in numbers])
    if not isinstance(numbers, Scalar):
        return numbers
    return Scalar(next(values), numbers.type, None if numbers.imaginary is None else next(values))


def as_call(
    name: str,
    rule: Any,
    inputs: Sequence[Value],
    evaluate: Callable[[], Any],
    also: Sequence[Value] = (),
    **details: Any,
) -> Any:
    """The numbers that `evaluate()` gives, as the results of one operation. Its rule may `also` need some values."""
    session, region = active(), Region()
    with session.builder.inside(region), differentiating(False):
        answer = evaluate()
    results = values_in(answer)
    operands = [*inputs, *(value for value in used_by(region.ops, [*results, *also]) if value not in inputs)]
    callee = Callee(name, rule, len(inputs), operands, region.ops, results, **details)
    kind = "effect_call" if details else "call"
    op = session.emit(kind, operands, [value.type for value in results], callee=callee)
    return with_values(answer, iter(op.results))


def with_rule(name: str, rule: Any, numbers: Any, evaluate: Callable[[], Any]) -> Any:
    """`evaluate()`, which is a pure function of `numbers`."""
    if active().is_differentiating and any(value.constant is None for value in values_in(numbers)):
        return as_call(name, rule, values_in(numbers), evaluate)
    return evaluate()


@in_cpython
def with_gradient_of(source: Number, number: Number) -> Number:
    """`number`, whose gradient goes to `source` and not to what it was computed from."""
    if not (active().is_differentiating and isinstance(number, Scalar)):
        return number
    return as_call("", PASSES, values_in(source), lambda: number)


@in_cpython
def without_gradient(number: Number) -> Number:
    return with_gradient_of(0, number)


def is_a_barrier(method: F) -> F:
    """Mark a barrier that is made of atomics. Its reverse is the same barrier."""

    @in_cpython
    @functools.wraps(method)
    def wait(*args: Any, **kwargs: Any) -> None:
        if not active().is_differentiating:
            return call(method, *args, **kwargs)
        as_call("a barrier", PASSES, [], lambda: call(method, *args, **kwargs), wait=lambda: wait(*args, **kwargs))

    return cast(F, wait)


@in_cpython
def at_most_turns(count: int) -> None:
    """Say how often the `while` loop that this is in can go round, so that its tape needs no measuring."""
    if active().is_differentiating:
        active().emit("most_turns", count=count)
