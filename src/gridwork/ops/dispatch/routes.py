"""The order in which an op's implementations are asked, on one device."""

from __future__ import annotations

import bisect
from typing import Any, NamedTuple

from gridwork.ops.dispatch import config, places, plugins, registry, tuning
from gridwork.ops.dispatch.messages import describe_error, listed, suggestion, warn_once
from gridwork.ops.dispatch.registry import REFERENCE, Candidate, Op
from gridwork.ops.dispatch.signatures import Function
from gridwork.ops.dispatch.toml_files import as_toml
from gridwork.runtime.device import Device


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
        self.op, self.device = op, device
        self.candidates = {candidate.name: candidate for candidate in registry.candidates(op)}
        self.targets = places.targets_of(device)
        self.requests = self._requests(used)
        self.tuning_file, self.winners = tuning.stored(op, device)
        self.sizes = [winner.from_size for winner in self.winners]
        self.ladders = [self._ladder(winner) for winner in (None, *self.winners)]
        if len(self.sizes) == 1 and self.sizes[0] <= 0:
            self.sizes, self.ladders = [], self.ladders[1:]
        top = self.ladders[0][0]
        self.fixed = top[0].run if not self.sizes and len(top) == 1 and top[0].test is None else None
        # With no sizes and no ties, the first taker wins.
        is_simple = not self.sizes and all(len(rung) == 1 for rung in self.ladders[0])
        self.line = [(rung[0].test, rung[0].run) for rung in self.ladders[0]] if is_simple else []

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
        op, settings, known = self.op, config.current(), [REFERENCE, *self.candidates]
        requests = [] if used is None else [Request(used, "picked by gw.ops.use")]
        if settings.file and (pin := settings.pins.get(op.name)):
            if pin.name in known:
                requests.append(Request(pin.name, f"pinned in {settings.file.where(pin.keys)}"))
            elif used is None and plugins.is_loaded():
                raise settings.file.error(unknown_implementation(op.name, pin.name, known), *pin.keys)
        return [request for request in requests if request.name in known]

    def _ladder(self, winner: tuning.Winner | None) -> list[Rung]:
        rungs = [self._pick(request.name, request.source, winner, is_picked=True) for request in self.requests]
        if winner and self.config_number(winner) is not None:
            reason = f"the fastest from size {winner.from_size:,} on, as tuned in {self.tuning_file}"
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
            reason += f", with {as_toml(chosen)}"
        is_owners = candidate.implementation.origin.package == self.op.owner
        return Entry(candidate.test, candidate.calls[number], candidate.name, reason, is_owners)

    def config_number(self, winner: tuning.Winner) -> int | None:
        """None if the implementation or its config has gone since it was tuned."""
        candidate = self.candidates.get(winner.use)
        configs = candidate.implementation.configs if candidate else ({},) if winner.use == REFERENCE else ()
        texts = [as_toml(sorted(item.items())) for item in configs]
        wanted = as_toml(sorted(winner.config.items()))
        return texts.index(wanted) if wanted in texts else None

    def decide(self, args: tuple[Any, ...], kwargs: dict[str, Any], ties: list[Rung] | None = None) -> Entry:
        """The winner for a call. A tie is added to `ties` if that is given, and is a warning if not."""
        if self.sizes:
            ladder = self.ladders[bisect.bisect(self.sizes, places.size_of((*args, *kwargs.values())))]
        else:
            ladder = self.ladders[0]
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
    broken = f" Of the plug-ins, {listed(map(repr, plugins.failures))} failed to import." if plugins.failures else ""
    return (
        f"The op {op_name!r} has no implementation {name!r}.{suggestion(name, known)} "
        f"It has {listed(map(repr, known))}.{broken}"
    )
