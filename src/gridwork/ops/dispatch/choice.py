"""Chooses the implementation for each call, and `gw.ops.use`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from gridwork.core import settings
from gridwork.core.errors import also_builtin
from gridwork.core.settings import STORED_LOG, stored
from gridwork.core.spelling import suggestion
from gridwork.ops import builtin
from gridwork.ops.dispatch import config, places, registry, routes
from gridwork.ops.dispatch.messages import describe_arguments, warn_once
from gridwork.ops.dispatch.places import place_of
from gridwork.ops.dispatch.registry import REFERENCE, Op
from gridwork.ops.dispatch.routes import Route
from gridwork.ops.dispatch.signatures import Function
from gridwork.runtime import recording

_in_use: ContextVar[dict[str, str] | None] = ContextVar("gridwork.ops.use", default=None)


def chooser(op: Op) -> Function:
    """A function from a call's arguments to what runs it. Every call comes through this, so it does little."""
    name, picks_in_use, tracing = op.name, _in_use.get, recording.count

    def choose(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Function:
        place = place_of((*args, *kwargs.values()) if kwargs else args)
        picks = picks_in_use()
        route = op.routes.get((place, picks.get(name)) if picks else place) or route_for(op, place)
        if tracing and (recorder := recording.recorder()):
            return recorder.implementation(op, _traced(route, args, kwargs))
        if STORED_LOG in stored and settings.logs("ops"):
            return _traced(route, args, kwargs)
        if route.fixed:
            return route.fixed
        try:
            for test, run in route.line:
                if test is None or (test(*args, **kwargs) if kwargs else test(*args)):
                    return run
        except Exception:
            pass  # `decide` meets it again, and warns.
        return route.decide(args, kwargs).run

    return choose


def state() -> Any:
    """Changes whenever a call might get another implementation."""
    picks = _in_use.get()
    return registry.changes, picks and tuple(picks.items())


def _traced(route: Route, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Function:
    entry = route.decide(args, kwargs)
    settings.log("ops", f"{describe_call(route.op, args, kwargs)} on {route.device.id}: {entry.name} ({entry.reason})")
    return entry.run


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
    token = _in_use.set({**(_in_use.get() or {}), **dict(_checked(op, name) for op, name in picks.items())})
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
