"""What `gw.graph` gives. A call takes a shortcut if there is one, and otherwise runs the function's Python."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from gridwork.core import settings
from gridwork.core.errors import also_builtin
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.guards import same
from gridwork.frontend.type_hints import signature_of
from gridwork.graphs import shortcuts, tracing
from gridwork.graphs.arguments import Conversion, with_tensors
from gridwork.graphs.compiled import Compilations, Transform, transformed
from gridwork.graphs.lazy import LazyRecorder
from gridwork.graphs.reach.effects import Level
from gridwork.graphs.reach.walk import MOST_ITEMS, Reach
from gridwork.graphs.repeating import CallPlanner
from gridwork.graphs.shortcuts import MISSED, Shortcut
from gridwork.graphs.structure import Graph
from gridwork.runtime import recording

_MOST_SHORTCUTS = 8
_PATIENCE, _CALLS_BETWEEN_TRIES = 4, 32  # In calls that take no shortcut.
_LONGEST_WAIT, _PLANS_TRIED = 8192, 4
_PLAIN = frozenset({Tensor, int, float, bool, str, types.NoneType})  # What is passed and returned as it is.
_MOST_ITEMS_OF_STATE = 64  # A function with state is walked at each call, and its lists may keep growing.


class GraphFunction:
    """Called as the function is. Arrays come back as `Tensor`s."""

    __module__ = "gridwork"

    def __init__(self, function: Callable[..., Any], own: Sequence[Transform]) -> None:
        if not callable(function) or not isinstance(own, list | tuple) or not all(map(callable, own)):
            raise also_builtin(TypeError, "`gw.graph` takes a function, and `transforms` is a list of functions.")
        functools.update_wrapper(self, function, updated=())
        self._function, self._name = function, getattr(function, "__name__", type(function).__name__)
        self._compilations = Compilations(self._name, own)
        self._shortcuts: list[Shortcut] = []  # The latest first.
        self._parameters = _parameters_of(function)
        self._misses, self._level = 0, Level.PURE  # Calls in a row that ran the Python, and what the last could do.
        self._is_split, self._plans_to_try = False, 0  # Whether some call was not one graph.
        self._attributes: frozenset[str] = frozenset()  # That its kernels read of their arguments.
        self._eager_calls, self._next_wait = 0, _CALLS_BETWEEN_TRIES  # Before its steps are recorded again.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._eager_calls > 0 and not (self._shortcuts or kwargs) and _PLAIN.issuperset(map(type, args)):
            self._eager_calls -= 1
            result = self._function(*args)
            return result if type(result) in _PLAIN else with_tensors(result, Reach((None, ())), {})
        root = (self._function, tuple(kwargs), *args, *kwargs.values()) if kwargs else (self._function, (), *args)
        if recording.count and recording.recorder():
            return self._call_through(root)
        missed: Any = None, []
        for shortcut in self._shortcuts:
            if (values := shortcut.guards.follow(root)) is not None:
                if (result := shortcut.run(values, self._compilations)) is MISSED:
                    missed = shortcut, values
                    break
                self._misses = 0
                if shortcut is not self._shortcuts[0]:
                    self._prefer(shortcut)
                return result
        if self._eager_calls <= 0:
            return self._call_lazily(root, shortcuts.setting_now(), *missed)
        self._eager_calls -= 1
        return self._call_through(root)

    def _prefer(self, shortcut: Shortcut) -> None:
        self._shortcuts = [shortcut, *(other for other in self._shortcuts if other is not shortcut)][:_MOST_SHORTCUTS]

    def _call_plainly(self, reach: Reach, conversion: Conversion, root: Any) -> Any:
        try:
            return with_tensors(self._function(*conversion.args, **conversion.kwargs), reach, {})
        finally:
            conversion.write_back()
            conversion.take_back_copies(root)

    def _call_lazily(self, root: Any, setting: Any, shortcut: Shortcut | None, values: list[Any]) -> Any:
        """`shortcut` is one whose guards found `values`, but that has no path for this call."""
        self._misses += 1
        is_hopeful = self._misses <= _PATIENCE or self._misses % _CALLS_BETWEEN_TRIES == 0
        if self._level is Level.EAGER and not is_hopeful:  # Finding that again may take long.
            return self._call_through(root)
        most_items = MOST_ITEMS if is_hopeful or self._level is Level.PURE else _MOST_ITEMS_OF_STATE
        reach = Reach(root, most_items, self._attributes)
        conversion, self._level = Conversion(reach), reach.level
        if reach.level is Level.EAGER:
            self._give_up(f"it can reach `{reach.cause}`, so each step runs at once")
            return self._call_plainly(reach, conversion, root)
        kinds = shortcuts.kinds_of(list(reach.arrays.values())) if reach.level is Level.PURE else None
        recorder = LazyRecorder(
            reach, conversion.named(self._parameters), self._compilations, kinds is not None, is_hopeful
        )
        is_planned = self._plans_to_try > 0 and kinds is not None and is_hopeful and not recording.count
        planner = CallPlanner(recorder, reach) if is_planned else None
        with recording.planned_by(planner) if planner else contextlib.nullcontext():
            try:
                with recorder.watching():
                    result = self._call_plainly(reach, conversion, root)
            except BaseException:
                recorder.flush()
                raise
            recorder.finish(result)
        is_slower = not recorder.was_worth_it() and not self._compilations.transforms
        if is_slower and self._misses > _PATIENCE:
            self._eager_calls, self._next_wait = self._next_wait, min(4 * self._next_wait, _LONGEST_WAIT)
        if reach.level > Level.PURE:
            self._give_up(f"it can reach `{reach.cause}`")
        elif not reach.unchanged.holds():
            self._level = Level.EFFECTS
            self._give_up("it changed a variable, an attribute or an item")
        elif path := shortcuts.path_of(recorder, reach, result):
            general = functools.partial(shortcuts.for_any_numbers, path, self._function, reach, self._parameters)
            shortcut = self._shortcut_for(reach, shortcut, values)
            shortcut.add((setting, kinds), path, general if reach.numbers and reach.is_quiet else None)
        elif repeat := planner and planner.repeat_of(result):
            self._shortcut_for(reach, shortcut, values).add_repeat(repeat, reach.values)
        elif planner and planner.unguarded:
            self._attributes |= planner.unguarded
        elif kinds is not None and not self._is_split:
            self._is_split, self._plans_to_try = True, _PLANS_TRIED
        else:
            self._plans_to_try -= is_planned
            self._give_up("it needed values, used a host array, or made an object that cannot be made again")
        return result

    def _shortcut_for(self, reach: Reach, shortcut: Shortcut | None, values: list[Any]) -> Shortcut:
        """The one whose guards found `values`, if they are still this call's; or else a new one."""
        if shortcut is None or len(values) != len(reach.values) or not all(map(same, values, reach.values)):
            self._prefer(shortcut := Shortcut(reach))
        return shortcut

    def _call_through(self, root: Any) -> Any:
        """Call the function with its work going wherever this thread's does."""
        reach = Reach((None, *root[1:]))
        if reach.has_foreign_arguments:  # One that the function knows by its identity must stay as it is.
            reach = Reach(root, _MOST_ITEMS_OF_STATE)
        return self._call_plainly(reach, Conversion(reach), root)

    def _give_up(self, reason: str) -> None:
        """This call leaves no shortcut, and the next is not likely to."""
        if self._misses <= _PATIENCE:
            settings.log("compile", f"the Python of `{self._name}` runs at each call: {reason}")
        self._misses = max(self._misses, _PATIENCE)

    def trace(self, /, *args: Any, **kwargs: Any) -> Graph:
        """The graph for these arguments, after all transforms. The function's Python runs, but writes no tensor."""
        reach = Reach((self._function, tuple(kwargs), *args, *kwargs.values()))
        graph = tracing.traced(self._function, reach, self._parameters)
        graph.name = self._name
        return transformed(graph, self._compilations.transforms)

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        return self if owner is None else types.MethodType(self, owner)

    def __reduce__(self) -> Any:
        found = getattr(sys.modules.get(self.__module__), self._name, None)
        return self._name if found is self else (GraphFunction, (self._function, self._compilations.transforms))

    def __repr__(self) -> str:
        return f"<graph of {self._name}>"


def _parameters_of(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = signature_of(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [item.name for item in parameters if item.kind <= item.POSITIONAL_OR_KEYWORD]
