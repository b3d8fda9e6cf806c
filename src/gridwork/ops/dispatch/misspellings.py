"""Finds the pins, implementations and tuning results that were meant for an op, but do not quite name it.

Each may be for an op that this program never imports. So a name that is only close gets a warning, and one that can
mean nothing else is an error.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from gridwork.ops.dispatch import config, registry, tuning
from gridwork.ops.dispatch.messages import nearest, warn_once
from gridwork.ops.dispatch.registry import REFERENCE
from gridwork.ops.dispatch.routes import Route

_CLOSE = 0.85


def check(route: Route, declared: set[str]) -> None:
    """`declared` has the name of every op that exists here."""
    _check_pins(route, declared)
    _check_implementations(route, declared)
    for path in tuning.files_for(route.op):
        for key, winners in tuning.read_once(path).items():
            if problem := _problem_with_result(route, declared, key, winners):
                warn_once((path, key), f"{path}: A result is being ignored. {problem}")


def _letters(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def _meant_by(name: str, known: Iterable[str]) -> str | None:
    """The known name that an unknown one is a misspelling of."""
    names = sorted(known)
    if name in names:
        return None
    alike = (other for other in names if _letters(other) == _letters(name))
    return next(alike, None) or nearest(name, names, _CLOSE)


def _check_pins(route: Route, declared: set[str]) -> None:
    op, configured = route.op, config.current()
    if configured.file is None:
        return
    offered = [REFERENCE, *route.candidates]
    for name, pin in configured.pins.items():
        if _meant_by(name, declared) != op.name:
            continue
        message = f"There is no op {name!r} here. Did you mean {op.name!r}?"
        if _letters(name) == _letters(op.name) and op.name not in configured.pins:
            raise configured.file.error(message, *pin.keys)
        suits = op.name not in configured.pins and (pin.name in offered or _meant_by(pin.name, offered))
        if suits or _letters(name) == _letters(op.name) or name.casefold().startswith("gridwork."):
            warn_once(("pin", name), f"{configured.file.where(pin.keys)}: {message}")


def _check_implementations(route: Route, declared: set[str]) -> None:
    op = route.op
    for name, table in list(registry.implementations.items()):
        # A package may implement many ops with like names, of which a program imports only some.
        packages = {item.implementation.origin.package for item in route.candidates.values()}
        for item in list(table.values()) if _meant_by(name, declared) == op.name else ():
            if _letters(name) == _letters(op.name) or item.origin.package not in packages:
                message = (
                    f"{item.name!r}, from {item.origin.module}, implements {name!r}, but there is no such op here."
                )
                warn_once(item, f"{message} Did you mean {op.name!r}?")


def _problem_with_result(route: Route, declared: set[str], key: tuning.Key, winners: list[tuning.Winner]) -> str | None:
    own, offered = tuning.key_for(route.op, route.device), [REFERENCE, *route.candidates]
    if key == own:
        for winner in winners:
            if meant := _meant_by(winner.use, offered):
                return f"The op {key.op!r} has no implementation {winner.use!r}. Did you mean {meant!r}?"
            if winner.use in offered and route.config_number(winner) is None:
                return f"{winner.use!r} has no config {winner.config}. Run `gridwork ops tune {key.op}` again."
        return None
    if route.winners:  # Then it is another op's or another device's.
        return None
    if key[1:] == own[1:] and _meant_by(key.op, declared) == own.op:
        return f"There is no op {key.op!r} here. Did you mean {own.op!r}?"
    is_this_device = _letters(key.device) == _letters(own.device)
    if key.op == own.op and is_this_device and (key.device != own.device or _meant_by(key.target, [own.target])):
        return f"It is for {key.device!r} and {key.target!r}. Did you mean {own.device!r} and {own.target!r}?"
    return None
