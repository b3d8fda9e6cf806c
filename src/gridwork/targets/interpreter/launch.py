"""One launch: its memory, the batches of blocks that it runs in turn, and the first thing that went wrong."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from gridwork.core.errors import BarrierError, Error, RaceError, UninitializedError
from gridwork.core.plan import LaunchPlan
from gridwork.ir.nodes import PointerType, Value
from gridwork.targets.interpreter import buffers
from gridwork.targets.interpreter.arithmetic import numpy_type
from gridwork.targets.interpreter.cfg import ControlFlowGraph
from gridwork.targets.interpreter.lanes import Batch, Triple
from gridwork.targets.interpreter.operations import Executor
from gridwork.targets.interpreter.ordering import Order
from gridwork.targets.interpreter.scheduler import Scheduler

_LANES = 1 << 14  # Enough to hide Python's cost, and few enough to stay in the processor's cache.
_CONTENDING_LANES = 1 << 11  # Where all may wait for one lock, the work grows with the square of this.
_BYTES_FOR_A_BATCH = 1 << 27
_SHADOW_PER_SHARED_BYTE = 12


class Host(Protocol):
    """What the queue provides."""

    plan: LaunchPlan
    resident_blocks: int  # This many run together, at the least.

    def initialised(self, address: int, size: int) -> np.ndarray | None:
        """A byte for each of these: 255 once it has been written, and 0 before. None if all have been."""

    def print(self, records: np.ndarray) -> None:
        """Print messages. Each row is a record, less the kernel's number."""

    def fault(self, record: list[int], detail: str) -> Error: ...


class Launch:
    def __init__(self, cfg: ControlFlowGraph, grid: Triple, block: Triple, values: Sequence[Any], host: Host) -> None:
        self.cfg, self.grid, self.block, self.arguments, self.host = cfg, grid, block, values, host
        self.error: Error | None = None
        self.memory_version = 0  # Goes up when memory changes, to tell a loop that waits from one that never ends.
        self.order = Order(cfg, math.prod(grid))
        self.buffers = buffers.make(cfg, host, values, grid, block)
        self.numbers = {buffer.pointer: np.int64(number) for number, buffer in enumerate(self.buffers)}
        self.parameters: dict[Value, Any] = {}
        for parameter, value in zip(cfg.function.body.params, values, strict=True):
            is_pointer = isinstance(parameter.type, PointerType)
            self.parameters[parameter] = self.numbers[parameter] if is_pointer else numpy_type(parameter.type)(value)
        self._uninitialised: Any = None

    def note(self, error: Error, uninitialised: Any = None) -> None:
        """Keep the first error, and go on as other devices do. `uninitialised` is the memory that it is about."""
        if self.error is None:
            self.error, self._uninitialised = error, uninitialised

    def stop(self, error: Error, memory: Any = None) -> None:
        """End the launch, unless `error` may only follow from an earlier one."""
        # A read that found nothing because it came before another thread's write is better explained as a race.
        if isinstance(self.error, UninitializedError) and memory is self._uninitialised:
            self.error = None
        if self.error is None:
            raise error

    def blocks_in_a_batch(self) -> int:
        cfg, threads = self.cfg, math.prod(self.block)
        if "grid" in cfg.barrier_scopes or self.host.plan.needs_residency:
            return math.prod(self.grid)
        cost = 16 * len(cfg.registers) * threads + 1
        for buffer in self.buffers:
            cost += buffer.size * {"shared": _SHADOW_PER_SHARED_BYTE, "local": 2 * threads}.get(buffer.space, 0)
        lanes = _CONTENDING_LANES if any(loop.name == "loop" for loop in cfg.polling) else _LANES
        blocks = max(min(lanes // threads, _BYTES_FOR_A_BATCH // cost), self.host.resident_blocks)
        return blocks + -blocks % self.host.plan.cluster


def run(cfg: ControlFlowGraph, grid: Triple, block: Triple, values: Sequence[Any], host: Host) -> Error | None:
    """Run a kernel, and give what went wrong."""
    launch = Launch(cfg, grid, block, values, host)
    total, step = math.prod(grid), launch.blocks_in_a_batch()
    try:
        with np.errstate(all="ignore"):
            for first in range(0, total, step):
                Scheduler(Executor(launch, Batch(grid, block, first, min(step, total - first)))).run()
    except (RaceError, BarrierError) as error:
        launch.note(error.with_traceback(None))
    return launch.error
