"""Records a schedule as a CUDA graph, which serves while the arguments lie at the same addresses."""

from __future__ import annotations

import ctypes
import dataclasses
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gridwork.core.caches import Cache
from gridwork.core.errors import Error, LaunchError
from gridwork.core.tensor.tensor import Tensor
from gridwork.graphs.nodes import Kind
from gridwork.graphs.running import Schedule
from gridwork.runtime.cuda.queues import CudaQueue
from gridwork.runtime.device import Queue
from gridwork.runtime.pool import Allocation
from gridwork.runtime.storage import DeviceStorage, byte_span

_MOST_RESULT_SETS = 3  # A loop such as `y = f(x)` needs two.
_MOST_RECORDINGS, _MOST_CALLS_REMEMBERED = 16, 256
_MISSES_BEFORE_STARTING_AGAIN = 32
FEWEST_STEPS = 8  # A plan launches fewer as quickly.
_NO_WORK = (Kind.CONSTANT, Kind.EMPTY, Kind.VIEW, Kind.ITEM)
_RELAXED = 2
_MADE_UP = 1 << 56  # An address that no memory has.


class _CannotRecord(LaunchError):
    pass


def _refuse(*_: Any) -> NoReturn:
    raise _CannotRecord("A CUDA graph cannot wait for the host.")


class _Loan(Allocation):
    def __init__(self, address: int, size: int, number: int, free: list[tuple[int, int]] | None) -> None:
        self.address, self.size, self.number, self._free = address, size, number, free

    def __del__(self) -> None:
        if self._free is not None:
            self._free.append((self.size, self.address))


class _RecordingQueue(CudaQueue):
    """Stands in for a queue, whose own stream may be one that cannot be recorded."""

    synchronize = finish = record = wait = keep_alive = allocate_host = _refuse  # type: ignore[assignment]

    def __init__(self, replayer: Replayer, results: dict[int, Allocation] | None, spans: list[Any]) -> None:
        """With no `results` it is a rehearsal, which needs no memory."""
        real = replayer.queue
        super().__init__(real.gpu)
        self._replayer, self._results, self._spans = replayer, results, spans
        self.programs: list[Any] = []
        self._state.waiters = 1  # So that no launch passes it by natively.
        self._mailbox = real._mailbox or real._open_mailbox()
        self._state.record, self._state.status = real._state.record, real._state.status
        self._free, self._count = [(size, block.address) for size, block in replayer.scratch], 0

    def allocate(self, size: int) -> Allocation:
        self._count += 1
        if self._results is None:
            loan = _Loan(_MADE_UP + (self._count << 40), size, self._count, None)
        elif self._count in self._results:
            loan = _Loan(self._results[self._count].address, size, self._count, None)
        else:
            if not any(room >= size for room, _ in self._free):
                self._replayer.scratch.append((size, block := self._replayer.queue.allocate(size)))
                self._free.append((size, block.address))
            self._free.remove(found := min(item for item in self._free if item[0] >= size))
            loan = _Loan(found[1], found[0], self._count, self._free)
        self._spans.append((loan.address, loan.address + size))
        return loan

    def launch(self, program: Any, *launch: Any) -> None:
        self.programs.append(program)
        _refuse() if program.plan.prints else super().launch(program, *launch)

    def copy(self, destination: int, source: int, size: int) -> None:
        is_on_device = all(any(start <= at < end for start, end in self._spans) for at in (destination, source))
        super().copy(destination, source, self._unless_rehearsing(size)) if is_on_device or not size else _refuse()

    def fill(self, address: int, pattern: bytes, count: int) -> bool:
        return super().fill(address, pattern, self._unless_rehearsing(count))

    def _unless_rehearsing(self, count: int) -> int:
        """The driver may check the addresses of a copy or a fill as it records one."""
        return 0 if self._results is None else count

    def drain(self) -> None:
        """Its faults are the real queue's."""

    def close(self) -> None:
        self._mailbox = self.context = None


class _Output(NamedTuple):
    """A view of new memory, by its allocation's number; or else of a leaf."""

    number: int | None
    leaf: int
    view: tuple[Any, ...]


class _Executable:
    def __init__(self, queue: CudaQueue, graph: int, programs: list[Any]) -> None:
        self.gpu, self._programs = queue.gpu, programs  # Their modules must stay loaded.
        self.handle = self.gpu.get("cuGraphInstantiateWithFlags", graph, 0)

    def __del__(self) -> None:
        if hasattr(self, "handle") and self.gpu.can_clean_up():
            self.gpu.driver.functions["cuGraphExecDestroy"](self.handle)


class _ResultSet(NamedTuple):
    allocations: dict[int, Any]
    recordings: dict[Any, tuple[_Executable, list[_Output]]]

    def is_free(self) -> bool:
        """Whether nothing but this refers to its memory, so that no result that was returned can be overwritten."""
        allocations = self.allocations
        for number in allocations:
            if sys.getrefcount(allocations[number]) > 2:  # The dict's, and this call's.
                return False
        return True


def queue_to_replay_on(schedule: Schedule) -> CudaQueue | None:
    """None unless all the work is gridwork's own, on one GPU's queue, and has enough steps to gain by it."""
    if sum(node._kind not in _NO_WORK for node in schedule.graph.nodes) < FEWEST_STEPS:
        return None
    nodes = [*schedule.graph.inputs, *schedule.graph.nodes]
    queues = {node._queue for node in nodes} - {None}
    if len(queues) != 1 or any(node._kind is Kind.CALL and node.attrs["_is_foreign"] for node in nodes):
        return None
    (queue,) = queues
    return (
        queue if isinstance(queue, CudaQueue) and "cuGraphInstantiateWithFlags" in queue.gpu.driver.functions else None
    )


def exactly(values: Iterable[Any]) -> Any:
    """A key that is equal only for the very same elements and numbers; or None, where that is slow to find."""
    key: list[Any] = []
    torch, device = sys.modules.get("torch"), None
    for value in values:
        kind = type(value)
        if kind is Tensor:
            memory, layout = value._storage, value.layout
            key += memory.address, value._offset, value.dtype, layout.shape, layout.strides, memory.queue
            key += memory.writable, memory.freed_in_order, memory.checked
        elif kind is int or kind is float:
            key += kind, value or repr(value)  # Which tells 0.0 from -0.0.
        elif torch and (kind is torch.Tensor or kind is torch.nn.Parameter):
            dtype, device = value.dtype, value.get_device()
            if device < 0 or value.is_neg() or (dtype.is_complex and value.is_conj()):
                return None
            try:
                key += value.data_ptr(), dtype, value.shape, value.stride()
            except RuntimeError:  # It is sparse, say.
                return None
        elif isinstance(value, int | float | complex | np.generic):
            key += kind, repr(value)
        else:
            return None
    # On another stream, each tensor must be told that it is in use there.
    return None if torch and device is not None and torch._C._cuda_getCurrentRawStream(device) else tuple(key)


class Replayer:
    def __init__(self, schedule: Schedule, queue: CudaQueue) -> None:
        self.schedule, self.queue = schedule, queue
        self.scratch: list[tuple[int, Allocation]] = []  # Its recordings run in order, and so can share this.
        self.can_record = True
        self._sizes: dict[int, int] | None = None  # Of the allocations that become results, by their numbers.
        self._sets: list[_ResultSet] = []
        self._misses = 0
        self._calls = Cache(_MOST_CALLS_REMEMBERED)

    def run(self, leaves: Sequence[Tensor], numbers: Sequence[Any]) -> tuple[list[Any] | None, Any]:
        """The outputs, if these leaves and numbers repeat an earlier call's; and a key that `replay` can take."""
        if any(leaf._storage.on_host or not leaf._storage.freed_in_order for leaf in leaves):
            return None, None
        if (exact := exactly([*leaves, *numbers])) is None:
            return None, None
        if (key := self._calls.get(exact)) is None:
            self._calls.put(exact, object())  # It stands for `exact`, which is slow to hash.
            return None, None
        outputs = self.replay(key, leaves)
        return self._record_and_replay(key, leaves, numbers) if outputs is None else outputs, key

    def replay(self, key: Any, arguments: Sequence[Any]) -> list[Any] | None:
        """The outputs, if there is a recording for this key whose results are free."""
        queue = self.queue
        with queue._lock:
            for results in self._sets:
                if (found := results.recordings.get(key)) and results.is_free():
                    return self._start(results, *found, arguments) if not queue.is_being_recorded() else None
        return None

    def _start(self, results: _ResultSet, executable: _Executable, outputs: list[_Output], arguments: Any) -> list[Any]:
        queue = self.queue
        for allocation in results.allocations.values():
            allocation.take_back()
        queue.launch_graph(executable.handle)
        made = []
        for number, leaf, view in outputs:
            if number is None:
                memory = Tensor(arguments[leaf])._storage
            else:
                allocation = results.allocations[number]
                memory = DeviceStorage(allocation.address, allocation, queue, False)
            made.append(Tensor._make(memory, *view))
        return made

    def _record_and_replay(self, key: Any, leaves: Sequence[Tensor], numbers: Sequence[Any]) -> list[Any] | None:
        queue = self.queue
        with queue._lock:
            if not self.can_record or queue.is_being_recorded() or queue.has_failed():
                return None
            try:
                if self._sizes is None:
                    self._sizes = self._record(leaves, numbers, None)[2]
                results = self._free_set(self._sizes)
                if results is None:
                    return None
                executable, outputs, sizes = self._record(leaves, numbers, results.allocations)
            except Error:  # Running it in the usual way shows the error, if it is a real one.
                self.can_record = queue.has_failed()
                return None
            if executable is None or sizes != self._sizes:
                self.can_record = False
                return None
            if len(results.recordings) >= _MOST_RECORDINGS:
                del results.recordings[next(iter(results.recordings))]
            results.recordings[key] = executable, outputs
            return self._start(results, executable, outputs, leaves)

    def _free_set(self, sizes: dict[int, int]) -> _ResultSet | None:
        """If the caller keeps its results, recording each call would cost more than it saves."""
        found = next((results for results in self._sets if results.is_free()), None)
        self._misses = 0 if found else self._misses + 1
        if self._misses % _MISSES_BEFORE_STARTING_AGAIN == 0 and not found:  # It may have kept only those few.
            self._sets.clear()
        if found is None and len(self._sets) < _MOST_RESULT_SETS:
            self._sets.append(found := _ResultSet({at: self.queue.allocate(size) for at, size in sizes.items()}, {}))
        return found

    def _record(
        self, leaves: Sequence[Tensor], numbers: Sequence[Any], results: Any
    ) -> tuple[_Executable | None, list[_Output], dict[int, int]]:
        stand_in = _RecordingQueue(self, results, list(map(byte_span, leaves)))
        leaves = [
            leaf._view(leaf.layout, dataclasses.replace(leaf._storage.snapshot(), queue=stand_in)) for leaf in leaves
        ]

        def moved(queue: Queue | None) -> Queue:
            return stand_in if queue in (None, self.queue) else _refuse()

        gpu, graph = self.queue.gpu, ctypes.c_void_p()
        gpu.call("cuStreamBeginCapture_v2", stand_in.stream, _RELAXED)
        try:
            try:
                values = self.schedule.run(leaves, numbers, moved)
            finally:
                stand_in.close()
                gpu.call("cuStreamEndCapture", stand_in.stream, ctypes.byref(graph))
            executable = None if results is None else _Executable(self.queue, graph.value or 0, stand_in.programs)
        finally:
            if graph:
                gpu.call("cuGraphDestroy", graph)
        loans = [value._storage.owner for value in values]
        sizes = {loan.number: loan.size for loan in loans if isinstance(loan, _Loan)}
        return executable, [_describe(value, leaves) for value in values], sizes


def _describe(value: Tensor, leaves: Sequence[Tensor]) -> _Output:
    view = value.dtype, value.layout, value._offset
    if isinstance(value._storage.owner, _Loan):
        return _Output(value._storage.owner.number, 0, view)
    return _Output(None, next(at for at, leaf in enumerate(leaves) if leaf._storage is value._storage), view)
