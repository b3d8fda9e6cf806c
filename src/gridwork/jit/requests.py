"""What the compiler is asked for, and what it gives."""

from __future__ import annotations

import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

from gridwork.core.expression import Assumption, Expression
from gridwork.core.plan import Binary, LaunchPlan, Limits
from gridwork.core.target import Options, Target
from gridwork.jit.arguments import Arguments
from gridwork.runtime.device import Triple


class Request(NamedTuple):
    function: Any
    name: str
    options: Options
    arguments: Arguments
    keywords: tuple[str, ...]  # By which the last of the arguments are passed.
    target: Target
    grid: Triple | None
    block: Triple

    def without_arrays(self) -> Request:
        """A copy that is enough to compile from, and keeps no array alive."""
        given = self.arguments
        kept = types.SimpleNamespace(names=given.names, specs=given.specs, values=given.values, own_attributes=None)
        return self._replace(arguments=cast(Arguments, kept))

    def meets(self, limits: Limits | None, guards: Iterable[tuple[Expression, Any]]) -> bool:
        return launch_meets(limits, guards, self.arguments.values, self.grid, self.block)


class Code(NamedTuple):
    """What a target makes of one, as the cache keeps it."""

    key: str
    ir: str
    binary: Binary
    is_quick: bool = False


def launch_meets(limits: Limits | None, guards: Iterable[tuple[Expression, Any]], *launch: Any) -> bool:
    """Whether a launch's parameters, grid and block are as a `LaunchPlan` with these limits and guards assumes."""
    if limits and not limits.admit(*launch):
        return False
    return all(_has_value(expression, expected, launch) for expression, expected in guards)


def _has_value(expression: Expression, expected: Any, launch: Any) -> bool:
    try:
        return repr(expression.evaluate(*launch)) == repr(expected)
    except TypeError:  # `kernel.compile` was given only a type.
        return isinstance(expression, Assumption) and expected


def known_shared_bytes(plan: LaunchPlan, values: Sequence[Any], grid: Triple | None, block: Triple) -> int | None:
    """None if it depends on something that `kernel.compile` was not given."""
    size = plan.shared_bytes
    if (grid is None and size.leaves("grid_dim")) or any(values[place] is None for place in size.leaves("parameter")):
        return None
    return size.evaluate(values, grid, block)
