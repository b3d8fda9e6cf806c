"""Guards that follow paths from a call's function and arguments. They hold on to none of the objects on the way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from gridwork.frontend.guards import same

# What a step asks of the value that it reads: its type; to be that object, or one like it; to be the value of an
# earlier step; or to be a tuple of that length.
TYPE, IS, SAME, EQUAL, ALIAS, LENGTH = range(6)


# The number of the value that it reads from, how it reads, its test, and what that expects. The root is number 0, and
# each step's own value comes next.
Step = tuple[int, Callable[[Any], Any], int, Any]


class Guards:
    """If they hold for two calls, then nothing that the function can read tells the calls apart, but their arrays."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.distinct: list[int] = []  # The values that must be different objects.

    def follow(self, root: Any) -> list[Any] | None:
        """The value at each step, or None if a guard fails."""
        values = [root]
        try:
            for source, read, test, expected in self.steps:
                value = read(values[source])
                if test == TYPE:
                    if type(value) is not expected:
                        return None
                elif test == LENGTH:
                    if type(value) is not tuple or len(value) != expected:
                        return None
                elif test == ALIAS:
                    if value is not values[expected]:
                        return None
                elif value is not expected:
                    is_equal = test == EQUAL and type(value) is type(expected) and value == expected
                    if not is_equal and (test != SAME or not same(value, expected)):
                        return None
                values.append(value)
        except RuntimeError:  # Another thread is changing a container.
            return None
        seen = set()
        for place in self.distinct:
            seen.add(id(values[place]))
        return values if len(seen) == len(self.distinct) else None


class Unchanged(NamedTuple):
    """A guard that each step still reads the very object that it did."""

    guards: Guards
    values: list[Any]

    def holds(self) -> bool:
        found = self.guards.follow(self.values[0])
        return found is not None and all(map(same, found, self.values))
