"""`op.explain(...)`: each candidate, and why it won or lost."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from gridwork.ops.dispatch import choice, config, places
from gridwork.ops.dispatch.messages import describe_error, listed
from gridwork.ops.dispatch.registry import REFERENCE, Candidate, Op
from gridwork.ops.dispatch.routes import Entry, Route, Rung, how_to_settle


class Verdict(NamedTuple):
    name: str
    package: str
    reason: str


@dataclass(frozen=True, repr=False)
class Explanation:
    """`chosen` is the winner's name. `candidates` has a `name`, `package` and `reason` for each, the winner first."""

    call: str
    chosen: str
    candidates: tuple[Verdict, ...]
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        width = max(len(verdict.name) for verdict in self.candidates)
        rows = [
            f"  {'won ' if name == self.chosen else 'lost'}  {name:{width}}  {reason}"
            for name, _, reason in self.candidates
        ]
        return "\n".join([f"{self.call} runs {self.chosen}", *rows, *self.notes])


def explain(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explanation:
    values = (*args, *kwargs.values())
    route = choice.route_for(op, places.place_of(values))
    ties: list[Rung] = []
    winner = route.decide(args, kwargs, ties)
    rivals = [entry.name for tie in ties for entry in tie]
    place = route.winner_number(values)
    tuned = route.winners[place - 1] if place else None

    verdicts = []
    for name, candidate in (*route.candidates.items(), (REFERENCE, None)):
        sources = [request.source for request in route.requests if request.name == name]
        hindrance = candidate and (route.obstacle(candidate, bool(sources)) or refusal(candidate, args, kwargs))
        if tuned and tuned.use == name and route.config_number(tuned) is not None:
            sources.append(f"tuned in {route.tuning_file}")
        if name == winner.name:
            reason = winner.reason
        elif hindrance:
            reason = f"{listed(sources)}, but {hindrance}" if sources else hindrance
        else:
            reason = _why_beaten(route, candidate, winner, rivals, tuned.use if tuned else None)
        verdicts.append(Verdict(name, candidate.implementation.origin.package if candidate else op.owner, reason))

    notes = [how_to_settle(op.name, rivals[0])] if rivals else []
    if tuned and route.config_number(tuned) is None:
        notes.append(f"{route.tuning_file} names {tuned.use}, but that, or its config, is no longer here.")
    notes += [f"The plug-in {name!r} failed to import: {why}." for name, why in config.failed_plugins.items()]
    verdicts.sort(key=lambda verdict: verdict.name != winner.name)
    call = f"{choice.describe_call(op, args, kwargs)} on {route.device.id}"
    return Explanation(call, winner.name, tuple(verdicts), tuple(notes))


def refusal(candidate: Candidate, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Why an implementation does not take these arguments."""
    if candidate.has_defaults and not candidate.has_defaults(*args, **kwargs):
        return f"this call sets an option that it lacks (it has no {', '.join(candidate.left_out)})"
    try:
        if candidate.when and not candidate.when(*args, **kwargs):
            return "its `when` does not hold for these arguments"
    except Exception as error:
        return f"its `when` raised {describe_error(error)}"
    return None


def _why_beaten(route: Route, candidate: Candidate | None, winner: Entry, rivals: list[str], tuned: str | None) -> str:
    if candidate and candidate.name in rivals:
        return f"it ties with {listed(name for name in rivals if name != candidate.name)}"
    if rivals:
        return "more specific ones tie, so the owner's most specific code runs"
    if any(request.name == winner.name for request in route.requests):
        return f"you picked {winner.name}"
    if winner.name == tuned:
        return f"{winner.name} was faster when the op was tuned"
    if candidate is None or candidate.implementation.is_built_in:
        return "it runs only when no other applies"
    return f"its target, {route.target_of(candidate) or 'any device'}, is less specific"
