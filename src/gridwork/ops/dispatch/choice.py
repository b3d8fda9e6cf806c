"""The one dispatcher: it chooses the implementation for each call of an op. And `gw.ops.use`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from gridwork.core import settings
from gridwork.core.errors import also_builtin
from gridwork.core.spelling import suggestion
from gridwork.jit.launch.plans import Plans
from gridwork.jit.launch.tables import ARRAY, OPERAND, OPTION, OUT
from gridwork.jit.launch.tables import picks as _in_use
from gridwork.ops import builtin
from gridwork.ops.dispatch import config, places, registry, routes
from gridwork.ops.dispatch.messages import describe_arguments, warn_once
from gridwork.ops.dispatch.places import place_of
from gridwork.ops.dispatch.registry import REFERENCE, Op
from gridwork.ops.dispatch.routes import Route
from gridwork.ops.dispatch.signatures import Function
from gridwork.runtime import recording

_running: ContextVar[tuple[Function, ...]] = ContextVar("running", default=())  # Overrides of built-in ops.

Operand = Any  # As an annotation of a built-in op: an array, or a number that its plans take afresh at each call.
Option = Any  # Likewise: what has no default, but is no array, such as a shape.
_picks_by_items: dict[Any, dict[str, str]] = {}  # Equal picks are one object, since plans are keyed by that.


def choose(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Function, Route]:
    """The implementation that a call gets."""
    place, picks = place_of((*args, *kwargs.values()) if kwargs else args), _in_use.get()
    route = op.routes.get((place, picks.get(op.name)) if picks else place) or route_for(op, place)
    if route.is_logged:
        entry = route.decide(args, kwargs)
        settings.log("ops", f"{describe_call(op, args, kwargs)} on {route.device.id}: {entry.name} ({entry.reason})")
        return entry.run, route
    return route.fixed or route.decide(args, kwargs).run, route


def dispatch(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a user's op, whose implementations are host functions that may do anything."""
    chosen = choose(op, args, kwargs)[0]
    if not recording.count:
        return chosen(*args, **kwargs)
    recorder = recording.recorder()
    recording.refuse_plan()
    return (recorder.implementation(op, chosen) if recorder else chosen)(*args, **kwargs)


class Dispatcher(Plans):
    """Calls a built-in op, with all of its arguments by position. Where gridwork's own code wins, that is a plan.

    An operator has a `reference` of its own, since Python's meaning is not always NumPy's.
    """

    __slots__ = ("by_reference", "is_variadic", "keywords", "op")

    def __init__(self, op: Op, reference: Function | None = None, special: tuple[float, ...] = ()) -> None:
        parameters = op.signature.parameters.values()
        self.op, self.keywords = op, [item.name for item in parameters if item.kind is item.KEYWORD_ONLY]
        self.is_variadic = any(item.kind is item.VAR_POSITIONAL for item in parameters)  # Its only positional one.
        super().__init__(reference or self._by_position(op.reference), list(map(_role_of, parameters)), special)
        self.by_reference = Plans(self.function, self.roles, special)  # For when another package may have to be asked.

    def _split(self, arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        count = len(arguments) - len(self.keywords)
        return arguments[0] if self.is_variadic else arguments[:count], dict(
            zip(self.keywords, arguments[count:], strict=True)
        )

    def _by_position(self, function: Function) -> Function:
        def call(*arguments: Any) -> Any:
            args, kwargs = self._split(arguments)
            return function(*args, **kwargs)

        return call if self.keywords or self.is_variadic else function

    def choose(self, arguments: tuple[Any, ...]) -> tuple[Function, bool]:
        op, (chosen, route) = self.op, choose(self.op, *self._split(arguments))
        if not registry.is_built_in(op, chosen):
            if chosen in _running.get():  # As when an override of `add` says `x + y`.
                recording.refuse_plan()
                return self.by_reference.call, False
            chosen = _noting_that_it_runs(chosen)
        rivals = (item for item in route.candidates.values() if not item.implementation.is_built_in)
        is_fixed = route.fixed or all(route.obstacle(item, is_picked=True) for item in rivals)
        is_fixed = bool(is_fixed) and config.plugins_loaded.is_set() and not settings.logs("ops")
        if not (is_fixed := is_fixed and registry.is_built_in(op, chosen)):
            recording.refuse_plan()
        if recorder := recording.recorder():
            recorded = recorder.implementation(op, chosen)
            is_operator = chosen is op.reference and self.function is not chosen and not self.keywords
            return self.function if is_operator else self._by_position(recorded), False
        if not is_fixed:
            return self.by_reference.call if chosen is op.reference else self._by_position(chosen), False
        return self.function if chosen is op.reference else self._by_position(chosen), True


@functools.lru_cache(maxsize=256)
def _noting_that_it_runs(override: Function) -> Function:
    @functools.wraps(override)
    def call(*args: Any, **kwargs: Any) -> Any:
        token = _running.set((*_running.get(), override))
        try:
            return override(*args, **kwargs)
        finally:
            _running.reset(token)

    return call


def _role_of(parameter: inspect.Parameter) -> int:
    if parameter.annotation == "Operand":
        return OPERAND
    is_array = parameter.default is parameter.empty and parameter.annotation not in ("Option", "int")
    return OUT if parameter.name == "out" else ARRAY if is_array else OPTION


def state() -> Any:
    """Changes whenever a call might get another implementation."""
    return registry.changes, id(_in_use.get())


def describe_call(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """The call, without the arguments that have their defaults."""
    required, options = [], {}
    for name, value in op.signature.bind(*args, **kwargs).arguments.items():
        parameter = op.signature.parameters[name]
        if parameter.default is parameter.empty:
            required.append(value)
        elif value is not parameter.default:
            options[name] = value
    return f"{op.name}({describe_arguments(required, options)})"


def route_for(op: Op, place: Any) -> Route:
    config.load_plugins()
    remembered, picks = op.routes, _in_use.get()  # An implementation that arrives meanwhile replaces this dict.
    route = Route(op, places.device_at(place), picks.get(op.name) if picks else None)
    _warn_of_idle_picks(route)
    if config.plugins_loaded.is_set():  # Else a plug-in is making this call, and the others are still to come.
        routes.check_spelling(route, _declared_op_names())
        remembered[(place, picks.get(op.name)) if picks else place] = route
    return route


def _warn_of_idle_picks(route: Route) -> None:
    op = route.op
    for request in route.requests:
        candidate = route.candidates.get(request.name)
        if candidate and op.overrides == "sealed" and candidate.implementation.origin.package != op.owner:
            message = f"{request.name!r} is {request.source}, but {route.obstacle(candidate, True)}."
            warn_once(("sealed", op.name, request.name), f"For the op {op.name!r}, {message}")


def find_op(name: str) -> Op | None:
    if name.startswith("gridwork.") and (short := name.removeprefix("gridwork.")) in builtin.NAMES:
        builtin.load(short)
    return registry.ops.get(name)


def _declared_op_names() -> set[str]:
    with registry.lock:
        return {*registry.ops, *(f"gridwork.{name}" for name in builtin.NAMES)}


def known_op_names() -> set[str]:
    with registry.lock:
        return {*_declared_op_names(), *registry.implementations}


@contextlib.contextmanager
def use(picks: Mapping[Any, str]) -> Iterator[None]:
    """Pick implementations for this thread, as in `with gw.ops.use({"acme.fft": "vendor.radix8"}):`."""
    if not isinstance(picks, Mapping):
        raise also_builtin(TypeError, f'`use` takes a dict such as {{"acme.fft": "vendor.radix8"}}, not {picks!r}.')
    config.load_plugins()
    merged = {**(_in_use.get() or {}), **dict(_checked(op, name) for op, name in picks.items())}
    token = _in_use.set(_picks_by_items.setdefault(frozenset(merged.items()), merged))
    try:
        yield
    finally:
        _in_use.reset(token)


def _checked(op: Any, name: Any) -> tuple[str, str]:
    op_name = getattr(op, "name", op)
    if not isinstance(op_name, str) or not isinstance(name, str):
        raise also_builtin(TypeError, f"`use` maps ops' names to implementations' names, not {op!r} to {name!r}.")
    found = find_op(op_name)
    if found is None and op_name not in registry.implementations:
        advice = suggestion(op_name, known_op_names()) or " Import the package that defines it first."
        raise also_builtin(ValueError, f"There is no op {op_name!r}.{advice}")
    op_name = found.name if found else op_name
    known = [REFERENCE, *sorted(registry.implementations.get(op_name, ()))]
    if name not in known:
        raise also_builtin(ValueError, routes.unknown_implementation(op_name, name, known))
    return op_name, name
