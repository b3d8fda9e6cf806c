"""Runs an op's implementations on its samples: to compare each with the reference, and to time it."""

from __future__ import annotations

import copy
import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.errors import also_builtin
from gridwork.core.tensor.tensor import Tensor
from gridwork.host import comparing
from gridwork.host.comparing import Difference
from gridwork.host.context import DeviceContext
from gridwork.ops.dispatch import choice, places, signatures
from gridwork.ops.dispatch.explaining import refusal
from gridwork.ops.dispatch.messages import describe_error
from gridwork.ops.dispatch.registry import REFERENCE, Candidate, Op
from gridwork.ops.dispatch.routes import Route
from gridwork.ops.dispatch.signatures import Function
from gridwork.ops.dispatch.tuning import Winner

_MOST_SAMPLES = 1000
_ROUNDS = 7
_BATCH_SECONDS, _MOST_SECONDS = 0.002, 1.0
_NOISE = 1.03  # A winner keeps its range unless another is faster by this much.


class Sample(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    label: str
    size: int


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
    return [
        Sample(args, kwargs, choice.describe_call(op, args, kwargs), places.size_of((*args, *kwargs.values())))
        for args, kwargs in calls
    ]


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

    def _outcome(self, trial: Trial, sample: Sample) -> dict[str, Any]:
        """What a call gives, and what it leaves in its arguments, on the host."""
        args, kwargs = _copied(sample.args), _copied(sample.kwargs)
        result = trial.run(*args, **kwargs)
        self.ctx.synchronize()
        after = self.op.signature.bind(*args, **kwargs).arguments
        arrays = {f"the argument `{name}`": value for name, value in after.items() if comparing.holds_arrays(value)}
        return comparing.on_host({"the result": result, **arrays})

    def verify(self, index: int) -> None:
        sample = self.samples[index]
        try:
            expected = self._outcome(self.reference, sample)
        except Exception as error:
            raise also_builtin(
                ValueError, f"The reference failed on {sample.label}: {describe_error(error)}."
            ) from error
        for trial in (trial for trial in self.trials if index in trial.samples):
            try:
                found = comparing.difference(self._outcome(trial, sample), expected, self.op.rtol, self.op.atol)
            except Exception as error:
                found = Difference(math.inf, math.inf, f"it raised {describe_error(error)}")
            if trial.worst is None or found > trial.worst:
                trial.worst, trial.worst_input = found, f"sample {index + 1}, {sample.label}"

    def contenders(self) -> list[Trial]:
        """Those that verified, and that may run without being picked."""
        usable = [trial for trial in self.trials if trial.candidate and not self.route.obstacle(trial.candidate, False)]
        return [self.reference, *(trial for trial in usable if trial.agrees and not trial.not_run)]

    def time(self, index: int) -> None:
        """The median of several batches, taken in turn, so that a busy moment does not pick the winner."""
        timers = {trial: self._timer(trial, index) for trial in self.contenders() if index in trial.samples}
        first = {trial: min(timer(1), timer(1)) for trial, timer in timers.items()}
        times = {trial: [] if seconds < _MOST_SECONDS else [seconds] for trial, seconds in first.items()}
        for number in range(_ROUNDS):
            for trial, timer in timers.items():
                if (number + 1) * first[trial] < _MOST_SECONDS:
                    times[trial].append(timer(min(math.ceil(_BATCH_SECONDS / first[trial]), 1000)))
        for trial in timers:
            trial.seconds[index] = statistics.median(times[trial])

    def _timer(self, trial: Trial, index: int) -> Callable[[int], float]:
        sample = self.samples[index]

        def seconds_for_each(count: int) -> float:
            args, kwargs = _copied(sample.args), _copied(sample.kwargs)
            arrays = (value for value in (*args, *kwargs.values()) if places.is_on_a_gpu(value))
            contexts = {self.ctx, *map(DeviceContext.of, arrays)}
            _wait_for(contexts)
            start = time.perf_counter()
            for _ in range(count):
                result = trial.run(*args, **kwargs)
            _wait_for(contexts | {DeviceContext.of(result)} if places.is_on_a_gpu(result) else contexts)
            return max(time.perf_counter() - start, 1e-9) / count

        return seconds_for_each

    def winners(self) -> list[Winner]:
        """A range ends midway, by ratio, between the sizes of two samples that have different winners."""
        by_size = defaultdict(list)
        for index, sample in enumerate(self.samples):
            by_size[sample.size].append(index)
        found: list[Winner] = []
        holder, last_size = self.reference, 0
        for size, group in sorted(by_size.items()):
            costs = {trial: self._cost(trial, group) for trial in self.contenders() if trial.seconds.keys() & group}
            best = min(costs, key=costs.__getitem__)
            best = holder if costs.get(holder, math.inf) <= costs[best] * _NOISE else best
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


def _wait_for(contexts: set[DeviceContext]) -> None:
    for context in contexts:
        context.synchronize()


def _copied(value: Any) -> Any:
    """An implementation may write to its arguments. An array's copy has its strides, which are part of the test."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_copied, value))
    if type(value) is np.ndarray and value.size and not value.dtype.hasobject:
        reaches = [(extent - 1) * stride for extent, stride in zip(value.shape, value.strides, strict=True)]
        memory = np.zeros(sum(map(abs, reaches)) + value.itemsize, np.uint8)
        twin = np.ndarray(value.shape, value.dtype, memory, -sum(min(reach, 0) for reach in reaches), value.strides)
        twin[...] = value
        twin.flags.writeable = value.flags.writeable
        return twin
    if type(value) is Tensor and value.size:
        lowest = value.layout._lowest_offset()
        memory = value.ctx.empty(value.layout.cosize - lowest, value.dtype)
        twin = memory._view(value.layout, offset=-lowest)
        twin[...] = value
        return twin
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError):  # Such as a handle of a library's.
        return value
