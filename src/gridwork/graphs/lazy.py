"""Records a real call's steps, and runs those that are pending whenever anything could tell that they had not run."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.layout.layout import Layout
from gridwork.core.tensor.tensor import Tensor
from gridwork.graphs import results, trees
from gridwork.graphs.compiled import Compilations, Compiled, structure_of
from gridwork.graphs.nodes import Kind, Node, span_of
from gridwork.graphs.reach.effects import Level
from gridwork.graphs.reach.objects import is_atom, tensor_of
from gridwork.graphs.reach.walk import Reach
from gridwork.graphs.recorder import Call, CannotRecord, Origin, Recorder, flatten
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise import arithmetic as host_arithmetic
from gridwork.runtime import recording
from gridwork.runtime.pool import Allocation
from gridwork.runtime.storage import DeviceStorage, address_of, as_ndarray, byte_span
from gridwork.runtime.torch_storage import TorchStorage

_MOST_BYTES_COPIED = 1 << 20  # For more, it is as quick to run the step at once.
_MOST_PENDING = 2000  # In a call that will not be replayed. Planning takes time that grows with the square of this.
# How many elements a GPU, and a CPU, reads and writes in the time that it takes to record a step.
_ELEMENTS_IN_A_STEP = 1 << 24, 1 << 18
Span = tuple[int, int]


class Segment(NamedTuple):
    """The steps between two flushes."""

    compiled: Compiled
    key: Any
    numbers: list[Any]
    origins: list[Any]
    guards: list[Any]
    outputs: list[results.Made]


def _or_eagerly(record: Callable[..., Any], eager: Callable[..., Any] | None) -> Any:
    """With no `eager`, an op that is being recorded will be done again."""

    def step(self: LazyRecorder, *args: Any) -> Any:
        try:
            with self._lock:
                result = record(self, *args)
                if self._is_due or (len(self.graph.nodes) > _MOST_PENDING and not self.is_repeatable):
                    self.flush()
                return result
        except CannotRecord:
            if eager is None:
                raise
        return self._now(eager, *args)

    return step


class LazyRecorder(Recorder):
    def __init__(
        self,
        reach: Reach,
        inputs: dict[str, Any],
        compilations: Compilations,
        is_repeatable: bool,
        defers_launches: bool,
    ) -> None:
        self._gain = 0.0  # In the times that it takes to record a step.
        self._reach, self._compilations, self._defers_launches = reach, compilations, defers_launches
        self._lock = threading.RLock()  # Another thread may come across a pending tensor, and flush.
        self._exposed = [span for array in reach.exposed_arrays() if (span := _span_of_whole(array))]
        self._level, self._watches_torch = reach.level, False
        # Whether all of the call is in one segment, which depends only on what is guarded.
        self.is_repeatable = is_repeatable
        self.last: Segment | None = None
        super().__init__(reach.arrays, inputs)
        self._in_use += map(span_of, self.graph._leaves if reach.meets_torch else ())  # PyTorch may move them.
        _active.add(self)

    def _start(self) -> None:
        super()._start()
        self._is_due = False
        self._in_use: list[Span] = []  # What pending steps use of memory that another library has.
        self._written: list[Span] = []  # And what they write of it.
        self._queues: set[Any] = {None}
        self._copies: dict[Any, tuple[bytes, Node]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Take this thread's work, and hear of its calls to PyTorch."""
        with contextlib.ExitStack() as stack:
            if "torch" in sys.modules and (self._reach.meets_torch or self._level >= Level.OPEN):
                from gridwork.graphs.torch_calls import Watcher

                self._watches_torch = True
                stack.enter_context(Watcher(self))
            stack.enter_context(recording.sent_to(self))
            yield

    def was_worth_it(self) -> bool:
        """Whether fusing its steps could save more time than it took to record them."""
        return self._gain > 0

    def flush(self) -> None:
        self.is_repeatable = False
        self.finish(None)

    def finish(self, result: Any, opaque: Node | None = None) -> Any:
        """Run what is pending. Each traced tensor that is still in use gets its memory."""
        with self._lock, recording.sent_to(None):
            graph, origins, guards, memories = self.graph, self.origins, self.guards, self.live_memories()
            if not graph.nodes and not self.is_repeatable:
                self._start()  # Its leaves have their addresses as they are now, and what runs next may move them.
                return None
            memories = results.in_order(memories, result, self._reach)
            made = [(memory, memory.node.dtype, memory.node._layout) for memory in memories]
            graph.outputs = [memory.node for memory in memories] + [opaque] * (opaque is not None)
            self._start()
            try:
                (key, numbers), leaves = structure_of(graph), graph._leaves
                compiled, values = self._compilations.find(graph, key, numbers, guards)
                outputs = self._compilations.run(compiled, leaves, values)[0]
                for memory, output in zip(memories, outputs, strict=False):
                    memory.become(output)
            finally:
                for memory in memories:
                    memory.recorder = memory.node = None
            self.last = Segment(compiled, key, numbers, origins, guards, made) if self.is_repeatable else None
            return outputs[-1] if opaque else None

    def _now(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.flush()
        with recording.sent_to(None):
            return function(*args, **kwargs)

    def realise(self, tensor: Tensor) -> Tensor:
        self.flush()
        return tensor

    def lend(self, tensor: Tensor) -> Tensor:
        self.flush()
        self._exposed.append(byte_span(tensor._span() if tensor._parts else tensor))  # type: ignore[attr-defined]
        return tensor

    def hear_of_torch_call(self, spans: Sequence[Span] | None, lends: bool) -> None:
        """PyTorch is about to use these bytes; or any, with None."""
        self.is_repeatable = False
        recording.refuse_plan()
        if spans is None or lends or any(_overlaps(span, self._in_use) for span in spans):
            self.flush()
        self._level = max(self._level, Level.OPEN if lends else Level.PURE)

    def add(self, kind: Kind, op: str, inputs: Any, result: Any, queue: Any, details: Any = None, **attrs: Any) -> Node:
        inputs = tuple(inputs)
        if queue not in self._queues and kind not in (Kind.EMPTY, Kind.VIEW):
            if queue.has_failed():  # Eager code raises that here, before the function has assigned anything more.
                raise CannotRecord
            self._queues.add(queue)
        if kind not in (Kind.EMPTY, Kind.VIEW):
            shapes = [item.shape for item in inputs if type(item) is Node] + [result[0] if result else ()]
            is_host = queue is None or queue.uses_host_memory
            self._gain += max(math.prod(shape or ()) for shape in shapes) / _ELEMENTS_IN_A_STEP[is_host] - 1
        return super().add(kind, op, inputs, result, queue, details, **attrs)

    def _use(self, tensor: Tensor, origin: Origin | None, writes: bool) -> Node | None:
        memory = tensor._storage
        memory.access(writes)
        self.is_repeatable &= origin is not None
        if memory.is_constant or (isinstance(memory.owner, Allocation) and not memory.owner.is_lent):
            return None
        span = span_of(tensor)
        if _overlaps(span, self._exposed) or self._may_be_exposed(memory, origin is not None):
            is_readable = memory.on_host and (memory.queue is None or memory.queue.uses_host_memory)
            is_small = 0 < span[1] - span[0] <= _MOST_BYTES_COPIED
            if is_readable and is_small and not writes and not _overlaps(span, self._written):
                return self._copy_of(tensor, span)
            self._is_due = True
        self._in_use.append(span)
        self._written += [span] * writes
        return None

    def _may_be_exposed(self, memory: Any, was_reached: bool) -> bool:
        """Whether the function may have an array over this memory, other than those that were found."""
        if type(memory) is not TorchStorage or not self._watches_torch:
            return self._level >= Level.OPEN or not was_reached
        if self._level >= Level.OPEN:
            return memory.on_host or "cupy" in sys.modules
        return not was_reached and not memory._untyped.resizable()  # It is not, if NumPy has it too.

    def _copy_of(self, tensor: Tensor, span: Span) -> Node:
        """A node for the elements as they are now, since NumPy may change them before the step runs."""
        real, size = tensor._storage, tensor.dtype.itemsize
        whole = tensor._view(Layout.row_major((span[1] - span[0]) // size), offset=tensor.layout._lowest_offset())
        data, key = as_ndarray(whole, only_to_read=True).tobytes(), (span, tensor.dtype, tensor.layout)
        if key not in self._copies or self._copies[key][0] != data:
            copy = np.frombuffer(data, np.uint8).copy()
            memory = DeviceStorage(copy.ctypes.data, copy, real.queue, True)
            made = Tensor._make(memory, tensor.dtype, tensor.layout, (address_of(tensor) - span[0]) // size)
            self._copies[key] = data, self._leaf(Kind.CONSTANT, made)
        self.is_repeatable = False
        return self._copies[key][1]

    def _depend_on(self, function: Any, statics: Sequence[Any] = (), variant: Any = None) -> None:
        statics = [value for value in statics if not is_atom(value)]
        read = Reach((function, (), *statics))
        if self._reach.may_change(read) or (variant is None and read.level > Level.PURE):
            raise CannotRecord
        self.guards += [*(variant._guards if variant else ()), *[read.unchanged] * bool(variant is None or statics)]

    def _depend_on_choice(self, when: Any) -> None:
        read = Reach((when, ()))
        self.is_repeatable &= read.is_quiet and not self._reach.may_change(read)
        self.guards.append(read.unchanged)

    def _launch(self, kernel: Any, sizes: Any, args: Any, kwargs: Any) -> None:
        """Only a call that will be replayed gains by waiting. And a launch on host arrays raises its own faults."""
        if not (self._defers_launches and self.is_repeatable):
            raise CannotRecord
        tensors = [leaf._storage for leaf in flatten((args, kwargs))[1] if isinstance(leaf, Tensor)]
        if any((memory.queue is None and not memory.is_constant) or memory.is_loan for memory in tensors):
            raise CannotRecord
        super().launch(kernel, sizes, args, kwargs)

    def implementation(self, op: Any, chosen: Any) -> Any:
        return functools.partial(self._op, super().implementation(op, chosen), chosen)

    def _op(self, record: Any, chosen: Any, /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(CannotRecord):
            return record(*args, **kwargs)
        return self._now(chosen, *args, **kwargs)

    def call(self, op: Any, chosen: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._step(functools.partial(super().call, op, chosen, *args, **kwargs))

    def _call_foreign(self, op: Any, chosen: Any, /, *args: Any, **kwargs: Any) -> Any:
        """It may do anything, so it runs now. The user's transforms see it first, as the last step."""
        self.is_repeatable = False
        try:
            values = [*args, *kwargs.values()]
            if not self._compilations.transforms or not all(is_atom(x) or _is_own(x) for x in values):
                return self._now(chosen, *args, **kwargs)
            with self._lock:
                leaves: list[Tensor] = []
                tree = trees.flatten((args, kwargs), lambda x: x if type(x) is Tensor else None, leaves)
                return self.finish(None, self.add_call(op, Call(chosen, tree), leaves, None)[0])
        finally:
            self._level = max(self._level, Level.OPEN)

    _step = _or_eagerly(lambda self, record: record(), None)
    allocate = _or_eagerly(Recorder.allocate, None)
    reduce, matmul = _or_eagerly(Recorder.reduce, None), _or_eagerly(Recorder.matmul, None)
    store, fill = _or_eagerly(Recorder.store, transfers.copy), _or_eagerly(Recorder.fill, transfers.fill)
    apply = _or_eagerly(Recorder.apply, host_arithmetic.apply)
    launch = _or_eagerly(_launch, lambda kernel, sizes, args, kwargs: kernel[sizes](*args, **kwargs))


def _is_own(value: Any) -> bool:
    """Whether an op can be given it as a leaf. PyTorch would not hear of writes to one of its own."""
    return type(value) is Tensor and type(value._storage) is not TorchStorage


def _overlaps(span: Span, others: Sequence[Span]) -> bool:
    return any(start < span[1] and span[0] < end for start, end in others)


def _span_of_whole(array: Any) -> Span | None:
    """Of all that the array's library can reach from it."""
    while isinstance(array, np.ndarray) and isinstance(array.base, np.ndarray):
        array = array.base
    if isinstance(array, np.ndarray):
        return np.lib.array_utils.byte_bounds(array)
    tensor = tensor_of(array)
    return None if tensor is None else byte_span(tensor)


def _unlock_all() -> None:
    """A forked child has none of the threads that held these."""
    for recorder in _active:
        recorder._lock = threading.RLock()


_active: weakref.WeakSet[LazyRecorder] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_all)
