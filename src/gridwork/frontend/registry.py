"""The tables through which `lang/` says what things mean in a kernel."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class Composite(NamedTuple):
    """How to take an immutable value apart where paths meet, and put it together again."""

    split: Callable[[Any], tuple[Any, ...]]
    join: Callable[[tuple[Any, ...]], Any]
    kind: type | None = None  # Lets values of several classes meet, as this one.


replacements: dict[int, Callable[..., Any]] = {}  # By the id of the callable replaced.
cpython_callables: set[int] = set()
members: dict[tuple[type, str], Callable[[Any], Any]] = {}
composites: dict[type, Composite] = {}
iterators: dict[type, Callable[[Any], Any]] = {}  # Each gives an `control.LoopSource`.
captures: dict[type, Callable[[Any], Any]] = {}  # What a host value of this type becomes in a kernel.
unevaluated: set[int] = set()  # Callables that are given the frame and their argument's syntax.
indexers: set[int] = set()  # Callables whose second argument, `index`, is read as a subscript is.
unpacking: Callable[[list[Any]], AbstractContextManager[None]]  # Is entered while these items are stored.
naming: Callable[[str, Any], None]  # For the `check` device, is told what each of the user's variables is given.
meet_as_values: Callable[[Any, Any], Any]  # The form for a view and a value, or a number and a tensor; or None.
make_tile: Callable[[Any], Any]  # From an IR value.
convert_to_tile: Callable[[Any, Any], Any]  # The IR value of some type, for a tile or a number.
expect_together: Callable[[Any], Any]  # Have it checked that all of a scope's threads come this way.
_kept_alive: list[Any] = []  # So that no id above is used again.


def in_cpython(function: F) -> F:
    """Mark a function or class that CPython runs while compiling. Any other is compiled from its source."""
    cpython_callables.add(id(function))
    _kept_alive.append(function)
    return function


def replaces(*originals: Any) -> Callable[[F], F]:
    """Make a kernel's calls to `originals` go to the decorated function."""

    def register(function: F) -> F:
        for original in originals:
            replacements[id(original)] = function
            _kept_alive.append(original)
        return function

    return register


def builtin(*originals: Any) -> Callable[[F], F]:
    """`replaces` and `in_cpython` together."""
    return lambda function: replaces(*originals)(in_cpython(function))


def find(table: dict[type, Any], value: Any) -> Any:
    """The entry for the nearest class of `value`, or None."""
    for kind in type(value).__mro__:
        if kind in table:
            return table[kind]
    return None
