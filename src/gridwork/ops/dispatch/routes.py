"""The order in which an op's implementations are asked, on one device; and the misspellings that upset it."""

from __future__ import annotations

import bisect
import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from gridwork.core import settings
from gridwork.core.caches import Cache
from gridwork.core.spelling import nearest, suggestion
from gridwork.ops.dispatch import config, places, registry, tuning
from gridwork.ops.dispatch.messages import describe_arguments, describe_error, listed, warn_once
from gridwork.ops.dispatch.registry import REFERENCE, Candidate, Op
from gridwork.ops.dispatch.signatures import Function
from gridwork.runtime.device import Device

_CLOSE = 0.85  # How alike two names must be for one to be taken for a misspelling.
_MOST_SHAPES = 256


class Entry(NamedTuple):
    """One way for an implementation to be chosen."""

    test: Function | None
    run: Function
    name: str
    reason: str
    is_owners: bool


class Request(NamedTuple):
    """A user's pick."""

    name: str
    source: str


Rung = tuple[Entry, ...]  # Equals: if two take a call, they tie.


class Route:
    """All of the choice that does not depend on the arguments. The first rung with a taker wins."""

    def __init__(self, op: Op, device: Device, used: str | None) -> None:
        self.op, self.device, self.is_logged = op, device, settings.logs("ops")
        self.candidates = {candidate.name: candidate for candidate in registry.candidates(op)}
        self.targets = places.targets_of(device)
        self.requests = self._requests(used)
        self.tuning_file, self.winners = tuning.stored(op, device)
        self.sizes = [winner.from_size for winner in self.winners if not winner.shapes]
        self._by_shapes = Cache(_MOST_SHAPES) if len(self.sizes) < len(self.winners) else None
        self.ladders = [self._ladder(winner) for winner in (None, *self.winners)]
        is_uniform = not self.winners or (self._by_shapes is None and len(self.sizes) == 1 and self.sizes[0] <= 0)
        self._only_ladder = self.ladders[-1] if is_uniform else None
        top = self.ladders[-1][0]
        self.fixed = top[0].run if is_uniform and len(top) == 1 and top[0].test is None else None

    def winner_number(self, values: tuple[Any, ...]) -> int:
        """Which of the tuning's winners holds for a call, counting from 1. It is 0 if none does."""
        if self._by_shapes is not None:
            shapes = places.shapes_of(values)
            if (index := self._by_shapes.get(shapes, -1)) == -1:
                index = self._by_shapes.put(shapes, tuning.nearest_by_shape(self.winners, shapes))
            if index is not None:
                return index + 1
        return bisect.bisect(self.sizes, places.size_of(values))

    def obstacle(self, candidate: Candidate, is_picked: bool) -> str | None:
        """Why an implementation cannot run here, whatever the arguments."""
        op, implementation = self.op, candidate.implementation
        is_foreign = implementation.origin.package != op.owner
        if is_foreign and op.overrides == "sealed":
            return f"the op is sealed, so only {op.owner}'s own implementations run"
        if not set(implementation.targets) & set(self.targets):
            wanted = " or ".join(map(str, implementation.targets))
            return f"its target is {wanted}, and this is {places.target_of(self.device)}"
        if is_foreign and op.overrides == "opt-in" and not is_picked:
            return "the op is opt-in, so another package's implementation runs only where you pick it"
        if implementation.approximate and not is_picked:
            return "it is approximate, so it runs only where you pick it"
        return None

    def target_of(self, candidate: Candidate) -> str | None:
        return next(target for target in self.targets if target in candidate.implementation.targets)

    def level(self, candidate: Candidate) -> int:
        """0 for the most specific target. gridwork's own come after all others, as its references do."""
        return self.targets.index(self.target_of(candidate)) + len(self.targets) * candidate.implementation.is_built_in

    def _requests(self, used: str | None) -> list[Request]:
        op, configured, known = self.op, config.current(), [REFERENCE, *self.candidates]
        requests = [] if used is None else [Request(used, "picked by gw.ops.use")]
        if configured.file and (pin := configured.pins.get(op.name)) is not None:
            if pin in known:
                requests.append(Request(pin, f"pinned in {configured.file.path}"))
            elif used is None and config.plugins_loaded.is_set():
                raise configured.file.error(unknown_implementation(op.name, pin, known))
        return [request for request in requests if request.name in known]

    def _ladder(self, winner: tuning.Winner | None) -> list[Rung]:
        rungs = [self._pick(request.name, request.source, winner, is_picked=True) for request in self.requests]
        if winner and self.config_number(winner) is not None:
            reason = f"the fastest {winner.extent}{'' if winner.shapes else ' on'}, as tuned in {self.tuning_file}"
            rungs.append(self._pick(winner.use, reason, winner, is_picked=False))
        free = [candidate for candidate in self.candidates.values() if not self.obstacle(candidate, False)]
        for level in sorted(set(map(self.level, free))):
            equals = [item for item in free if self.level(item) == level]
            reason = f"its target, {self.target_of(equals[0]) or 'any device'}, is the most specific that applies"
            rungs.append(tuple(self._entry(item, reason, winner) for item in equals))
        return [*filter(None, rungs), self._pick(REFERENCE, "no other implementation applies", None, False)]

    def _pick(self, name: str, reason: str, winner: tuning.Winner | None, is_picked: bool) -> Rung:
        if name == REFERENCE:
            return (Entry(None, self.op.reference, REFERENCE, reason, True),)
        candidate = self.candidates[name]
        return () if self.obstacle(candidate, is_picked) else (self._entry(candidate, reason, winner),)

    def _entry(self, candidate: Candidate, reason: str, winner: tuning.Winner | None) -> Entry:
        number = (self.config_number(winner) or 0) if winner and winner.use == candidate.name else 0
        if chosen := candidate.implementation.configs[number]:
            reason += f", with {describe_arguments((), chosen)}"
        is_owners = candidate.implementation.origin.package == self.op.owner
        return Entry(candidate.test, candidate.calls[number], candidate.name, reason, is_owners)

    def config_number(self, winner: tuning.Winner) -> int | None:
        """None if the implementation or its config has gone since it was tuned."""
        candidate = self.candidates.get(winner.use)
        configs = candidate.implementation.configs if candidate else ({},) if winner.use == REFERENCE else ()
        # As text, so that a tuple equals a list, and 1 is neither 1.0 nor True.
        *texts, wanted = (json.dumps(item, sort_keys=True, default=repr) for item in (*configs, winner.config))
        return texts.index(wanted) if wanted in texts else None

    def decide(self, args: tuple[Any, ...], kwargs: dict[str, Any], ties: list[Rung] | None = None) -> Entry:
        """The winner for a call. A tie is added to `ties` if that is given, and is a warning if not."""
        ladder = self._only_ladder or self.ladders[self.winner_number((*args, *kwargs.values()))]
        rivals: Rung = ()
        for rung in ladder:
            takers: Rung = ()
            for entry in rung:
                test = entry.test
                try:
                    if test is None or test(*args, **kwargs):
                        takers += (entry,)
                except Exception as error:
                    self._warn_of_failure(entry, error)
            if not takers:
                continue
            if not rivals and len(takers) == 1:
                return takers[0]
            rivals = rivals or takers
            owners = [entry for entry in takers if entry.is_owners]
            if len(owners) == 1:
                self._warn_of_tie(rivals, owners[0]) if ties is None else ties.append(rivals)
                return owners[0]._replace(reason="it is the owner's code, which runs when there is a tie")
        raise AssertionError("The reference takes every call.")

    def _warn_of_failure(self, entry: Entry, error: Exception) -> None:
        warn_once(
            ("when", self.op.name, entry.name),
            f"The `when` of {entry.name!r}, an implementation of {self.op.name!r}, raised {describe_error(error)}. "
            "It is passed over for such calls.",
        )

    def _warn_of_tie(self, rivals: Rung, winner: Entry) -> None:
        names = tuple(entry.name for entry in rivals)
        warn_once(
            ("tie", self.op.name, names),
            f"{listed(map(repr, names))} tie for the op {self.op.name!r} on {self.device.id}, so the owner's "
            f"{winner.name!r} runs. {how_to_settle(self.op.name, names[0])}",
        )


def how_to_settle(op_name: str, name: str) -> str:
    return (
        f"To settle it, run `gridwork ops tune {op_name}`, or put a line such as this under [ops] in "
        f'{config.FILE_NAME}:\n    "{op_name}" = "{name}"'
    )


def unknown_implementation(op_name: str, name: str, known: list[str]) -> str:
    broken = (
        f" Of the plug-ins, {listed(map(repr, config.failed_plugins))} failed to import."
        if config.failed_plugins
        else ""
    )
    return (
        f"The op {op_name!r} has no implementation {name!r}.{suggestion(name, known)} "
        f"It has {listed(map(repr, known))}.{broken}"
    )


def check_spelling(route: Route, declared: set[str]) -> None:
    """Find pins, implementations and tuning results that were meant for this op. `declared` has every op's name.

    Each may be for an op that this program never imports. So a name that is only close gets a warning, and one that can
    mean nothing else is an error.
    """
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
            raise configured.file.error(message)
        suits = op.name not in configured.pins and (pin in offered or _meant_by(pin, offered))
        if suits or _letters(name) == _letters(op.name) or name.casefold().startswith("gridwork."):
            warn_once(("pin", name), f"{configured.file.path}: {message}")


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
