"""`gw.benchmark`, and the timer that it shares with the tuner."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from gridwork.core.dtypes import u32
from gridwork.core.errors import LaunchError
from gridwork.core.target import Options
from gridwork.host.context import context_of
from gridwork.jit.kernel import Kernel
from gridwork.runtime import device, discovery
from gridwork.runtime.cuda.queues import CudaQueue, borrow_current_streams
from gridwork.runtime.device import Queue

_WARM_UP_MS, _MEASURING_MS = 25, 200
_FEWEST_SAMPLES, _MOST_SAMPLES = 5, 50
_HOST_BATCH_MS, _GPU_BATCH_MS, _LARGEST_GPU_BATCH = 1, 20, 32
_LONGEST_HIDDEN_MS = 1  # A call that keeps the host for longer than this is doing work there.
_SHORTEST_ON_A_GPU_MS = 0.0004  # Even an empty kernel takes longer.
_EVENT_NOISE_MS = 0.001

Timer = Callable[[], float]  # It takes one sample, and gives the milliseconds of a call.
Reset = Callable[[], None] | None


def benchmark(function: Callable[[], object], *, samples: int | None = None) -> float:
    """The median time of a call of `function`, in milliseconds, once it has compiled and warmed up.

    Work on a GPU is timed by events, without the time that Python takes to queue it. That covers every context, and
    PyTorch's and CuPy's current streams. Other work is timed by the host's clock. By default there are as many
    `samples` as fit in 0.2 s, from 5 to 50. Each is a batch of calls if one call is short.
    """
    if not callable(function) or isinstance(function, Kernel):
        raise LaunchError(
            f"`gw.benchmark` takes a function of no arguments, not {function!r}. "
            "Write `gw.benchmark(lambda: kernel[grid, block](...))`."
        )
    if samples is not None and (type(samples) is not int or samples < 1):
        raise LaunchError(f"`samples` must be a whole number of 1 or more, not {samples!r}.")
    result = _median(timer(function), samples)
    wait_for_all()  # Raises the fault of any call.
    return result


def timer(function: Callable[[], object], reset: Reset = None, steps: int = 1) -> Timer:
    """Warm a function up, and choose its clock.

    `reset` is called before each call, and is not timed. A call that queues many `steps` may take longer over it.
    """
    if reset:
        reset()
    if hasattr(first := function(), "block_until_ready"):  # JAX has streams of its own.
        function = functools.partial(_call_and_wait, function)
        first.block_until_ready()
    del first
    queues = live_queues()
    streams = [queue for queue in queues if isinstance(queue, CudaQueue)]
    reset = functools.partial(_reset_and_wait, reset, queues) if reset else None
    queuing_ms, whole_ms = _warm_up(function, reset, queues)
    only_queues = queuing_ms <= steps * _LONGEST_HIDDEN_MS
    if streams and only_queues and not discovery.checks_everything():
        if on_gpus := _gpu_timer(function, reset, streams, queuing_ms, whole_ms):
            return on_gpus
    # If a call is short, it has just been found to give the GPU nothing to wait for.
    awaited: list[Queue] = [queue for queue in queues if not queue.uses_host_memory and queue not in streams]
    call_ms = whole_ms if awaited else queuing_ms
    return _host_timer(function, reset, awaited if only_queues else [*awaited, *streams], call_ms)


def wait_for_all() -> None:
    _wait_for(live_queues())


def _reset_and_wait(reset: Callable[[], None], queues: list[Queue]) -> None:
    reset()
    _wait_for(queues)


def _call_and_wait(function: Callable[[], Any]) -> None:
    function().block_until_ready()


def live_queues() -> list[Queue]:
    borrow_current_streams()
    return [queue for queue in list(device.live_queues) if queue.is_usable()]


def _wait_for(queues: list[Any]) -> None:
    for queue in queues:
        queue.synchronize()


def _now_ms() -> float:
    return time.perf_counter() * 1000


def _warm_up(function: Callable[[], object], reset: Reset, queues: list[Queue]) -> tuple[float, float]:
    """How long a call takes to return, and how long until its work has finished."""
    _wait_for(queues)
    times: list[tuple[float, float]] = []
    deadline = _now_ms() + _WARM_UP_MS
    while len(times) < 2 or _now_ms() < deadline:
        if reset:
            reset()
        start = _now_ms()
        function()
        returned = _now_ms()
        _wait_for(queues)
        times.append((returned - start, _now_ms() - start))
    queuing_ms, whole_ms = np.sort(times, axis=0)[(len(times) - 1) // 2].clip(1e-4).tolist()
    return queuing_ms, whole_ms


def _median(sample: Callable[[], float], count: int | None) -> float:
    times: list[float] = []
    deadline = _now_ms() + _MEASURING_MS
    while len(times) < (count or _FEWEST_SAMPLES) or (
        not count and len(times) < _MOST_SAMPLES and _now_ms() < deadline
    ):
        times.append(sample())
    return float(np.median(times))


def _host_timer(function: Callable[[], object], reset: Reset, streams: list[Queue], call_ms: float) -> Timer:
    calls = 1 if reset else max(int(_HOST_BATCH_MS / call_ms), 1)

    def sample() -> float:
        if reset:
            reset()
        start = _now_ms()
        for _ in range(calls):
            function()
        _wait_for(streams)
        return (_now_ms() - start) / calls

    return sample


def _gpu_timer(
    function: Callable[[], object], reset: Reset, streams: list[CudaQueue], queuing_ms: float, whole_ms: float
) -> Timer | None:
    """None if `function` gives the GPUs nothing to do."""
    delays = {gpu: _delay_on(gpu.device.id) for gpu in {stream.gpu for stream in streams}}

    def span_ms(calls: int, delay_ms: float) -> float:
        """The streams are held back while the calls are queued, so that their work then runs with no gaps."""
        gates = {gpu: delay.start(delay_ms) for gpu, delay in delays.items()}
        for stream in streams:
            stream.wait(gates[stream.gpu])
        starts = [stream.record() for stream in streams]
        for _ in range(calls):
            function()
        ends = [stream.record() for stream in streams]
        return max(start.elapsed_ms(end) for start, end in zip(starts, ends, strict=True))

    began = _now_ms()
    span_ms(0, 0)
    own_ms = 2 * (_now_ms() - began) + 0.2  # Ample for queuing the events.
    idle_ms = _median(lambda: span_ms(0, own_ms), _FEWEST_SAMPLES)
    calls = 1 if reset else min(max(int(_GPU_BATCH_MS / whole_ms), 1), _LARGEST_GPU_BATCH)

    def sample() -> float:
        if reset:
            reset()
        return (span_ms(calls, own_ms + 2 * calls * queuing_ms) - idle_ms) / calls

    shortest_ms = max(_SHORTEST_ON_A_GPU_MS, _EVENT_NOISE_MS / calls)
    return sample if sample() > _LONGEST_HIDDEN_MS or _median(sample, _FEWEST_SAMPLES) >= shortest_ms else None


def _spin(out: Any, steps: int) -> None:
    state = u32(1)
    for _ in range(steps):
        state = (state ^ (state >> 7)) * 2654435761 | 1
    out[0] = state


class _Delay:
    """Keeps one thread of a GPU busy. It ends by itself, so a function that waits for the GPU cannot hang."""

    _TRIAL_STEPS = 200_000

    def __init__(self, name: str) -> None:
        self.ctx = context_of(discovery.default_queue(name))
        self.kernel, self.out = Kernel(_spin, Options()), self.ctx.zeros(1, u32)
        trials = [self.ctx.record().elapsed_ms(self._run(self._TRIAL_STEPS)) for _ in range(4)]
        self.steps_per_ms = self._TRIAL_STEPS / min(trials)

    def _run(self, steps: int) -> device.Event:
        self.kernel[1, 1, self.ctx](self.out, steps)
        return self.ctx.record()

    def start(self, milliseconds: float) -> device.Event:
        """An event that passes after about this long."""
        return self._run(int(milliseconds * self.steps_per_ms))


_delay_on = functools.cache(_Delay)
