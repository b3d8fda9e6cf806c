"""Turns a host function into cached plans: it runs once for each kind of arguments, and is replayed after that."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from gridwork.core.caches import Cache
from gridwork.jit.launch import launchers
from gridwork.jit.launch.tables import PlanTable
from gridwork.runtime.device import Queue

Function = Callable[..., Any]
_MOST_PLANS = 1024
_tables: weakref.WeakSet[Plans] = weakref.WeakSet()


class Plans(PlanTable):
    """`call(*arguments)` does what `function` does.

    The function must depend only on its options, and on its arrays' types, layouts, alignments and overlaps. It gets
    each number among the operands as a `Variable`, which it may pass to a launch. If it does anything but take views,
    and allocate and launch on one queue, it is simply run each time.
    """

    _WAIT = launchers.FIRST_WAIT
    __slots__ = ("__weakref__", "_calls", "call", "function", "key")

    def __init__(
        self, function: Function, roles: Sequence[int], special: tuple[float, ...] = (), is_for_one_queue: bool = False
    ) -> None:
        self.function, self.roles, self.special = function, bytes(roles), special
        self.is_for_one_queue, self.plans, self._calls = is_for_one_queue, Cache(_MOST_PLANS), 0
        self.call: Function = self._call_in_python
        self.key: Function = self._no_key  # It gives equal `bytes` for calls that one plan would serve, or None.
        _tables.add(self)

    def _call_in_python(self, *arguments: Any) -> Any:
        self._count()
        return self.miss(None, None, *arguments)

    def _no_key(self, *arguments: Any) -> None:
        self._count()

    def _count(self) -> None:
        """A program that makes few calls never pays for loading the native code."""
        self._calls += 1
        if self._calls >= self._WAIT:
            self.go_native()

    def go_native(self) -> None:
        if launchers.can_be_native():
            from gridwork.jit.launch.native import library, replay

            self.call, self.key = library.method(replay.call, self), library.method(replay.key, self)

    def choose(self, arguments: tuple[Any, ...]) -> tuple[Function, bool]:
        """What to call, and whether it may become the plan for all arguments like these."""
        return self.function, True

    def miss(self, key: bytes | None, queue: Queue | None, *arguments: Any) -> Any:
        plans = self.plans  # If it is replaced meanwhile, the choice is out of date.
        function, is_fixed = self.choose(arguments)
        if key is None or not is_fixed:
            return function(*arguments)
        from gridwork.jit.launch import planner

        result, plan = planner.record(function, arguments, self.roles, queue)
        if plan is not planner.NOT_NOW:
            plans.put(key, plan or function)
        return result


class ViewPlans(Plans):
    """For a function that only takes a view, so that Python loses far less at each call."""

    _WAIT = 32 * launchers.FIRST_WAIT
    __slots__ = ()


def forget_all() -> None:
    for table in list(_tables):
        table.plans = Cache(_MOST_PLANS)
