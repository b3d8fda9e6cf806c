"""Chooses among the combinations of a tuned function's keywords, for one call."""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gridwork.core import settings
from gridwork.core.errors import Error, OutOfResources, also_builtin
from gridwork.jit import workers
from gridwork.ops.dispatch.messages import describe_arguments
from gridwork.runtime import recording
from gridwork.tuner import untimed
from gridwork.tuner.survey import Survey
from gridwork.tuner.trials import Bench, Outcome

Config = dict[str, Any]
_MOST_ANSWERS = 4  # Each is a copy of all that a run wrote.
_MOST_NAMED = 8


class Call(NamedTuple):
    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    rtol: float | None
    atol: float

    def bench(self, survey: Survey) -> Bench:
        return Bench(survey, self.args, self.kwargs, self.rtol, self.atol)

    def with_config(self, config: Config) -> Callable[..., Any]:
        return functools.partial(self.function, **config)

    def __str__(self) -> str:
        return f"{self.name}({describe_arguments(self.args, self.kwargs)})"


def describe(config: Config) -> str:
    return ", ".join(f"{name}={getattr(value, '__name__', None) or repr(value)}" for name, value in config.items())


def fastest(call: Call, configs: list[Config], survey: Survey) -> int:
    """The index of the fastest of those that fit. They must all give the same answer."""
    answers: list[tuple[Outcome, list[int]]] = []  # Each with the combinations that gave it.
    refusals: dict[int, str] = {}
    with call.bench(survey) as bench, contextlib.closing(workers.Workers()) as others:
        for index, outcome in _outcomes(bench, call, configs, others):
            if isinstance(outcome, str):
                settings.log("tune", f"{call} with {describe(configs[index])} does not fit: {outcome}")
                refusals[index] = outcome
                continue
            same = next((found for other, found in answers if bench.difference(outcome, other).excess <= 1), None)
            answers.append((outcome, [index])) if same is None else bisect.insort(same, index)
            del outcome
            if len(answers) == _MOST_ANSWERS:
                break
        if not answers:
            raise _none_fits(call, configs, [refusals[index] for index in sorted(refusals)])
        if len(answers) > 1:
            raise _disagreement(bench, call, configs, answers)
        fitting = answers.pop()[1]
        if len(fitting) == 1:
            return fitting[0]
        times = dict(zip(fitting, bench.seconds([call.with_config(configs[at]) for at in fitting]), strict=True))
    best = min(times, key=times.__getitem__)
    for index, seconds in times.items():
        settings.log(
            "tune", f"{call} with {describe(configs[index])}: {seconds * 1e6:,.1f} µs{' (best)' * (index == best)}"
        )
    return best


def _outcomes(bench: Bench, call: Call, configs: list[Config], others: workers.Workers) -> Iterator[tuple[int, Any]]:
    """Each combination's outcome, or why it does not fit. One whose code is being made goes after the rest."""
    waiting = list(range(len(configs)))
    while waiting:
        untried, waiting = waiting, []
        for index in untried:
            try:
                yield index, _outcome(bench, call, configs[index], others)
            except OutOfResources as error:
                yield index, error.message
            except workers.Deferred:
                waiting.append(index)
        others.wait()


def first_that_fits(call: Call, configs: list[Config], survey: Survey, obstacle: untimed.Obstacle) -> Config:
    """If it can neither rehearse a combination nor undo it, that is taken to fit."""
    refusals = []
    for config in configs:
        try:
            function = call.with_config(config)
            is_known = untimed.rehearse(survey, functools.partial(function, *call.args, **call.kwargs))
            if not is_known and obstacle.can_undo:
                recording.flush()
                with recording.sent_to(None), call.bench(survey) as bench:
                    _outcome(bench, call, config)
        except OutOfResources as error:
            refusals.append(error.message)
        else:
            return config
    raise _none_fits(call, configs, refusals)


def _outcome(bench: Bench, call: Call, config: Config, others: workers.Workers | None = None) -> Outcome:
    try:
        with workers.deferring_to(others):
            return bench.outcome(call.with_config(config))
    except Exception as error:
        error.add_note(f"This was while `gw.autotune` tried `{call.name}` with {describe(config)}.")
        raise


def _none_fits(call: Call, configs: list[Config], refusals: list[str]) -> Error:
    lines = [f"\n  {describe(config)}: {why}" for config, why in zip(configs, refusals, strict=True)]
    more = f"\n  ... and {len(lines) - _MOST_NAMED} more." * (len(lines) > _MOST_NAMED)
    return OutOfResources(f"No combination fits the device for {call}.{''.join(lines[:_MOST_NAMED])}{more}")


def _disagreement(bench: Bench, call: Call, configs: list[Config], answers: list[tuple[Outcome, list[int]]]) -> Error:
    """The answer that most combinations gave is taken to be the right one."""
    (expected, majority), *others = sorted(answers, key=lambda answer: -len(answer[1]))
    usual = describe(configs[majority[0]])
    again = bench.difference(_outcome(bench, call, configs[majority[0]]), expected)
    if again.excess > 1:
        return also_builtin(
            ValueError,
            f"{call} cannot be tuned, since two runs with {usual} differ: {again.detail}. It may have a race, read "
            "memory that nothing has written, or keep a count in a list or a dict. If it is rounding, raise `rtol=`.",
        )
    lines = []
    for outcome, found in others:
        names = "; or ".join(describe(configs[index]) for index in found[:_MOST_NAMED])
        lines.append(f"\n  With {names}: {bench.difference(outcome, expected).detail}.")
    agreeing = f"the {len(majority)} combinations that agree" if len(majority) > 1 else f"the one with {usual}"
    advice = "If that is only rounding, raise `rtol=` or `atol=`. Allocate scratch memory inside the function."
    return also_builtin(ValueError, f"A result of {call} differs from {agreeing}.{''.join(lines)}\n{advice}")
