"""When a call cannot be tuned; and how the first combination that fits is found then."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.tensor.tensor import Tensor
from gridwork.graphs.lazy import LazyRecorder
from gridwork.graphs.nodes import Kind
from gridwork.graphs.reach import objects
from gridwork.graphs.recorder import CannotRecord, Recorder
from gridwork.host import timing
from gridwork.runtime import discovery, recording
from gridwork.runtime.cuda.queues import CudaQueue
from gridwork.runtime.device import Device
from gridwork.tuner.survey import Survey
from gridwork.tuner.variables import Variables


class Obstacle(NamedTuple):
    reason: str
    remains: Callable[[], Any]  # Whether it would stop a later call with the same key too.
    can_undo: bool  # Whether a trial can still be run, and undone.


def obstacle_to(survey: Survey, devices: list[Device]) -> Obstacle | None:
    """Why this call cannot be timed."""
    if _is_capturing():
        return Obstacle("a CUDA graph is being captured", _is_capturing, False)
    if (torch := sys.modules.get("torch")) and torch._guards.TracingContext.try_get():
        return Obstacle("PyTorch is compiling", torch._guards.TracingContext.try_get, False)
    arrays = {place: survey.values[place] for place in survey.arrays}
    unusable = [x for place, x in arrays.items() if survey.arrays[place] is None and not isinstance(x, np.ndarray)]
    if unusable and survey.may_write_unseen:  # As when PyTorch or JAX is tracing.
        return Obstacle(f"a {type(unusable[0]).__name__} that it may write to cannot be copied", lambda: False, False)
    if any(objects.is_torch_tensor(array) and array.grad_fn for array in arrays.values()) and survey.may_write_unseen:
        if (is_recording := sys.modules["torch"].is_grad_enabled)():
            return Obstacle("autograd is recording", is_recording, False)
    if recorder := recording.recorder():
        return Obstacle("a graph is being recorded", recording.recorder, isinstance(recorder, LazyRecorder))
    if discovery.checks_everything() or any(device.kind == "check" for device in devices):
        return Obstacle("the `check` device has no meaningful times", lambda: True, True)
    return None


def _is_capturing() -> bool:
    return any(isinstance(queue, CudaQueue) and queue.is_being_recorded() for queue in timing.live_queues())


class _Rehearsal(Recorder):
    """Compiles each launch and holds it to the device's limits, but runs nothing."""

    def node(self, value: Any, writes: bool = False) -> Any:
        if not isinstance(value, Tensor):
            return value
        return self.add(Kind.EMPTY, "empty", (), (value.shape, value.dtype), value._storage.queue)

    def launch(self, kernel: Any, sizes: Any, args: Any, kwargs: Any) -> None:
        super().launch(kernel, sizes, args, kwargs)
        if self.graph.nodes and (node := self.graph.nodes[-1])._kind is Kind.LAUNCH:
            threads = math.prod(kernel._check_sizes(sizes)[1])
            node._details.variant._program(node._queue).resident_blocks(threads, 0)  # It counts the registers.
            self._start()


def rehearse(survey: Survey, call: Callable[[], Any]) -> bool:
    """Raise what the call's launches would, without running them. False if that cannot be done."""
    if survey.may_write_unseen:
        return False
    variables = Variables(survey)
    try:
        with recording.sent_to(_Rehearsal()):
            call()
    except CannotRecord:
        return False
    finally:
        variables.put_back()
    return True
