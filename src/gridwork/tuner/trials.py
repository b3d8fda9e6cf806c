"""Runs rival functions on one call's arguments, to compare and to time them, and undoes each run."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.errors import Error
from gridwork.core.tensor.tensor import Tensor
from gridwork.graphs.reach import objects
from gridwork.host import timing
from gridwork.jit import workers
from gridwork.runtime import recording
from gridwork.tuner import comparing
from gridwork.tuner.comparing import Difference
from gridwork.tuner.journal import Array, Journal, is_writable, span_of
from gridwork.tuner.survey import Survey
from gridwork.tuner.variables import Variables

Function = Callable[..., Any]
NOISE = 1.03  # One function is faster than another only by this much.
_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 50
_AMPLE_SECONDS, _MOST_SECONDS = 0.02, 1.0  # Of sampling, for each function.
_MOST_INTERRUPTS = 3


class Outcome(NamedTuple):
    """What a run gave and left behind, on the host."""

    result: Any
    arrays: dict[int, Any]  # Those that it may have written, by their places in the survey.
    variables: dict[int, Any]  # The new arrays that it put in them.


class Bench:
    """Each run starts from the memory and the variables as they were on entering, and so they are on leaving."""

    def __init__(self, survey: Survey, args: Sequence[Any], kwargs: Any, rtol: float | None, atol: float) -> None:
        self._survey, self._args, self._kwargs, self._tolerances = survey, args, kwargs, (rtol, atol)
        self._arrays = dict(_writable_arrays(survey))
        self._journal, self._variables = Journal(self._arrays.values()), Variables(survey)
        self._needs_reset, self._most_writes = False, 1

    def __enter__(self) -> Bench:
        timing.wait_for_all()  # An earlier launch's fault is no trial's.
        if self._survey.may_write_unseen:
            for place, array in self._arrays.items():
                if self._survey.may_use_threads or not isinstance(self._survey.values[abs(place)], Tensor):
                    self._journal.guard(array)
        return self

    def __exit__(self, *details: object) -> None:
        interrupt = None
        for _ in range(_MOST_INTERRUPTS):  # Ctrl-C must not leave memory half restored.
            try:
                self._undo()
                break
            except KeyboardInterrupt as error:
                interrupt = error
        if interrupt:
            raise interrupt

    @workers.deferring_to(None)  # On a GPU this launches kernels, and it must not stop halfway.
    def _undo(self) -> None:
        _drop_faults()
        with recording.journaled_by(None):
            self._journal.find_changes()
        self._reset()
        timing.wait_for_all()

    @workers.deferring_to(None)
    def _reset(self) -> None:
        self._needs_reset |= self._variables.put_back() or bool(self._journal.written)
        with recording.journaled_by(None):
            self._journal.undo()

    def _watched(self, function: Function) -> Any:
        with recording.journaled_by(self._journal if self._survey.has_function else None):
            return function(*self._args, **self._kwargs)

    def outcome(self, function: Function) -> Outcome:
        try:
            self._journal.writes = 0
            result = self._watched(function)
            timing.wait_for_all()
            self._most_writes = max(self._most_writes, self._journal.writes)
            with recording.journaled_by(None):
                self._journal.find_changes()
                written = self._journal.written
                arrays = {at: x for at, x in self._arrays.items() if any(map(span_of(x).overlaps, written))}
                return Outcome(*map(comparing.on_host, (result, arrays, self._variables.new_arrays())))
        finally:
            self._undo()

    def difference(self, found: Outcome, expected: Outcome) -> Difference:
        """The worst. What only one of the runs wrote is compared with what is there now."""
        pairs = [("the result", found.result, expected.result)]
        for place in sorted({*found.arrays, *expected.arrays}):
            sides = (_given_or(side.arrays, place, self._arrays[place]) for side in (found, expected))
            pairs.append((self._survey.label_of(abs(place)), *sides))  # type: ignore[arg-type]
        for index in sorted({*found.variables, *expected.variables}):
            variable = self._variables.all[index]
            sides = (_given_or(side.variables, index, variable.value) for side in (found, expected))
            pairs.append((f"`{variable.name}`", *sides))  # type: ignore[arg-type]
        return max(comparing.difference(a, b, *self._tolerances, label) for label, a, b in pairs)

    def seconds(self, functions: Sequence[Function]) -> list[float]:
        """The median of samples that are taken in turn, so that a busy moment does not pick the winner.

        Each function has given an `outcome`. If that shows all that it will write, it runs at its full speed.
        """
        watches = self._survey.has_function and (self._survey.has_hidden_state or self._variables.has_kept_changes)
        reset = self._reset if self._needs_reset or watches else None
        calls = [
            functools.partial(self._watched, item) if watches else functools.partial(item, *self._args, **self._kwargs)
            for item in functions
        ]
        with recording.journaled_by(None):
            timers = [timing.timer(call, reset, self._most_writes if watches else 1) for call in calls]
            samples, spent = [list[float]() for _ in timers], [0.0] * len(timers)
            for number in range(_MOST_ROUNDS):
                for index, timer in enumerate(timers):
                    if spent[index] < (_MOST_SECONDS if number < _FEWEST_ROUNDS else _AMPLE_SECONDS):
                        start = time.perf_counter()
                        samples[index].append(timer())
                        spent[index] += time.perf_counter() - start
        timing.wait_for_all()
        self._undo()
        return [max(statistics.median(times) / 1000, 1e-9) for times in samples]


def _given_or(values: dict[int, Any], key: int, unchanged: Any) -> Any:
    with recording.journaled_by(None):
        return values[key] if key in values else comparing.on_host(unchanged)


def _writable_arrays(survey: Survey) -> Iterator[tuple[int, Array]]:
    """By their places. What is had through an array, such as its gradient, has the negative of that."""
    for place, tensor in survey.arrays.items():
        value = survey.values[place]
        further: Any = None
        if isinstance(value, np.ndarray):
            further = value.base if "base" in survey._names and isinstance(value.base, np.ndarray) else None
        elif objects.is_torch_tensor(value) and value.requires_grad and value.is_leaf:
            further = objects.tensor_of(value.grad)
        for key, array in ((place, value if isinstance(value, np.ndarray) else tensor), (-place, further)):
            if array is not None and is_writable(array):
                yield key, array


def _drop_faults() -> None:
    """Wait for a run that failed. Its error is on its way, and a fault that it left would stop the undoing."""
    for queue in timing.live_queues():
        with contextlib.suppress(Error):
            queue.synchronize()
