"""`gridwork ops verify` and `tune`: trials of an op's implementations on its samples."""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gridwork.core.errors import also_builtin
from gridwork.host.context import DeviceContext
from gridwork.ops.dispatch import choice, places, signatures
from gridwork.ops.dispatch.explaining import refusal
from gridwork.ops.dispatch.messages import describe_error
from gridwork.ops.dispatch.registry import REFERENCE, Candidate, Op
from gridwork.ops.dispatch.routes import Route
from gridwork.ops.dispatch.signatures import Function
from gridwork.ops.dispatch.tuning import Winner
from gridwork.tuner.comparing import Difference
from gridwork.tuner.survey import Survey
from gridwork.tuner.trials import NOISE, Bench

_MOST_SAMPLES = 1000


class Sample(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    label: str
    size: int
    shapes: places.Shapes


@dataclass(eq=False)
class Trial:
    """One implementation with one config, on one device."""

    name: str
    run: Function
    candidate: Candidate | None = None
    config: dict[str, Any] = field(default_factory=dict)
    not_run: str | None = None  # Why it was not tried.
    samples: list[int] = field(default_factory=list)  # Those that it takes.
    worst: Difference | None = None
    worst_input: str = ""
    seconds: dict[int, float] = field(default_factory=dict)  # By sample.

    @property
    def agrees(self) -> bool:
        return self.worst is None or self.worst.excess <= 1

    @property
    def has_failed(self) -> bool:
        """An approximate implementation may miss the tolerance, but must give an answer."""
        is_approximate = self.candidate is not None and self.candidate.implementation.approximate
        return not self.agrees and not (is_approximate and self.worst and math.isfinite(self.worst.excess))


def samples_of(op: Op) -> list[Sample]:
    """The op's samples, made on the current context."""
    if op.samples is None:
        raise also_builtin(ValueError, f"The op {op.name!r} has no samples. Its owner gives them as `samples=`.")
    bind = signatures.with_packed_arguments(op.signature, lambda args, kwargs: (args, kwargs))
    bind.__qualname__ = op.name
    try:
        given = itertools.islice(op.samples(), _MOST_SAMPLES + 1)
        calls = [bind(*item) if isinstance(item, tuple) else bind(item) for item in given]
    except Exception as error:
        raise also_builtin(ValueError, f"The samples of {op.name!r} failed: {describe_error(error)}.") from error
    if not 0 < len(calls) <= _MOST_SAMPLES:
        raise also_builtin(ValueError, f"The `samples` of {op.name!r} must give from 1 to {_MOST_SAMPLES} tuples.")
    return [_as_sample(op, args, kwargs) for args, kwargs in calls]


def _as_sample(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sample:
    values = (*args, *kwargs.values())
    return Sample(
        args, kwargs, choice.describe_call(op, args, kwargs), places.size_of(values), places.shapes_of(values)
    )


class Session:
    """One op's trials on one device. Use it with `ctx` current."""

    def __init__(self, op: Op, ctx: DeviceContext) -> None:
        self.op, self.ctx, self.route = op, ctx, Route(op, ctx.device, REFERENCE)
        self.samples = [sample for sample in samples_of(op) if self._is_here(sample)]
        self.reference = Trial(REFERENCE, op.reference, samples=list(range(len(self.samples))))
        self.trials = [trial for item in self.route.candidates.values() for trial in self._trials_of(item)]

    def _is_here(self, sample: Sample) -> bool:
        return places.device_at(places.place_of((*sample.args, *sample.kwargs.values()))) is self.ctx.device

    def _trials_of(self, candidate: Candidate) -> Iterator[Trial]:
        taken = [index for index, item in enumerate(self.samples) if not refusal(candidate, item.args, item.kwargs)]
        if why := self.route.obstacle(candidate, is_picked=True) or (None if taken else "it takes none of the samples"):
            yield Trial(candidate.name, candidate.calls[0], candidate, not_run=why)
            return
        for config, run in zip(candidate.implementation.configs, candidate.calls, strict=True):
            yield Trial(candidate.name, run, candidate, config, samples=taken)

    def _bench(self, sample: Sample) -> Bench:
        """An implementation may write to its arguments in any way. Whatever else it keeps is its own."""
        survey = Survey.of_arguments(self.op.signature.bind(*sample.args, **sample.kwargs).arguments)
        return Bench(survey, sample.args, sample.kwargs, self.op.rtol, self.op.atol)

    def verify(self, index: int) -> None:
        sample = self.samples[index]
        with self._bench(sample) as bench:
            try:
                expected = bench.outcome(self.reference.run)
            except Exception as error:
                problem = f"The reference failed on {sample.label}: {describe_error(error)}."
                raise also_builtin(ValueError, problem) from error
            for trial in (trial for trial in self.trials if index in trial.samples):
                try:
                    found = bench.difference(bench.outcome(trial.run), expected)
                except Exception as error:
                    found = Difference(math.inf, math.inf, f"it raised {describe_error(error)}")
                if trial.worst is None or found > trial.worst:
                    trial.worst, trial.worst_input = found, f"sample {index + 1}, {sample.label}"

    def contenders(self) -> list[Trial]:
        """Those that verified, and that may run without being picked."""
        usable = [trial for trial in self.trials if trial.candidate and not self.route.obstacle(trial.candidate, False)]
        return [self.reference, *(trial for trial in usable if trial.agrees and not trial.not_run)]

    def time(self, index: int) -> None:
        trials = [trial for trial in self.contenders() if index in trial.samples]
        with self._bench(self.samples[index]) as bench:
            for trial in trials:  # So that the bench knows what it must put back between calls.
                bench.outcome(trial.run)
            for trial, seconds in zip(trials, bench.seconds([trial.run for trial in trials]), strict=True):
                trial.seconds[index] = seconds

    def winners(self) -> list[Winner]:
        """Ranges of sizes; and a winner for each sample's shapes too, where the size alone does not decide."""
        ranges, groups = self._ranges(), defaultdict(list)
        for index, sample in enumerate(self.samples):
            groups[sample.shapes].append(index)
        shaped = []
        for shapes, group in groups.items():
            by_size = [winner for winner in ranges if winner.from_size <= self.samples[group[0]].size][-1]
            holder = next(item for item in self.contenders() if (item.name, item.config) == by_size[1:3])
            best = self._fastest(group, holder)
            shaped += [Winner(0, best.name, best.config, shapes)] * bool(shapes)
        is_unanimous = all(winner[1:3] == ranges[0][1:3] for winner in (*ranges, *shaped))
        return ranges if is_unanimous or _grow_together(list(groups)) else ranges + shaped

    def _fastest(self, group: list[int], holder: Trial) -> Trial:
        """The holder keeps its place unless another is clearly faster."""
        costs = {trial: self._cost(trial, group) for trial in self.contenders() if trial.seconds.keys() & group}
        best = min(costs, key=costs.__getitem__)
        return holder if costs.get(holder, math.inf) <= costs[best] * NOISE else best

    def _ranges(self) -> list[Winner]:
        """A range ends midway, by ratio, between the sizes of two samples that have different winners."""
        by_size = defaultdict(list)
        for index, sample in enumerate(self.samples):
            by_size[sample.size].append(index)
        found: list[Winner] = []
        holder, last_size = self.reference, 0
        for size, group in sorted(by_size.items()):
            best = self._fastest(group, holder)
            if not found or best is not holder:
                found.append(Winner(math.isqrt(last_size * size) + 1 if found else 0, best.name, best.config))
            holder, last_size = best, size
        return found

    def _cost(self, trial: Trial, group: list[int]) -> float:
        """A sample that it does not take goes to whatever would run with no tuning."""
        return sum(trial.seconds.get(index) or self._untuned(index).seconds[index] for index in group)

    def _untuned(self, index: int) -> Trial:
        takers = [trial for trial in self.contenders() if trial.candidate and index in trial.seconds]
        return min(takers, key=lambda trial: self.route.level(trial.candidate), default=self.reference)  # type: ignore[arg-type]


def _grow_together(samples: list[places.Shapes]) -> bool:
    """Whether no extent shrinks as the size grows, so that a size stands for one set of shapes."""
    sized = sorted((max(map(math.prod, shapes), default=0), shapes) for shapes in samples)
    return all(
        size < next_size
        and list(map(len, shapes)) == list(map(len, following))
        and all(map(operator.le, itertools.chain(*shapes), itertools.chain(*following)))
        for (size, shapes), (next_size, following) in itertools.pairwise(sized)
    )
