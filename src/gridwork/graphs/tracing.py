"""Records a function without carrying out its steps: to show its graph, for a pattern, or for a replacement."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from gridwork.core.dtypes import f32, u8
from gridwork.core.errors import CompileError, Error
from gridwork.core.layout.layout import Layout
from gridwork.core.tensor.tensor import Tensor
from gridwork.graphs import inference, results, running, trees
from gridwork.graphs.arguments import Conversion, with_tensors
from gridwork.graphs.inference import Result
from gridwork.graphs.nodes import Kind, Node, regions_of, span_of
from gridwork.graphs.numbers import Number, Tape
from gridwork.graphs.reach.objects import is_array, tensor_of
from gridwork.graphs.reach.walk import Reach
from gridwork.graphs.recorder import Call, CannotRecord, Recorder, flatten, is_seen_through
from gridwork.graphs.structure import Graph, signature_of
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise import arithmetic as host_arithmetic
from gridwork.runtime import recording
from gridwork.runtime.storage import address_of

_ALIGNMENT = 16


def traced(function: Callable[..., Any], reach: Reach, parameters: Sequence[str]) -> Graph:
    """The function's graph, before any transform."""
    if reach.numbers and reach.is_quiet and not reach.meets_torch:  # Then its numbers can be shown by name.
        with contextlib.suppress(CannotRecord, Exception):
            _, recorder, _, result = with_stand_ins(function, reach, parameters)
            recorder.graph.outputs = _outputs_of(recorder, result, reach)
            return recorder.graph
    conversion = Conversion(reach, copies_all=True)
    rehearsal, outputs = _Rehearsal(reach.arrays, conversion.named(parameters)), []
    try:
        with recording.sent_to(rehearsal):
            outputs = _outputs_of(rehearsal, function(*conversion.args, **conversion.kwargs), reach)
    except CannotRecord:
        raise CompileError(
            "This function has a step that no graph can show, such as one on a nested or swizzled tensor. "
            "A call runs that step eagerly."
        ) from None
    finally:
        rehearsal.finish(outputs)
    return rehearsal.graph


def with_stand_ins(
    function: Callable[..., Any], reach: Reach, parameters: Sequence[str]
) -> tuple[Tape, Recorder, Conversion, Any]:
    """Record a quiet function with a `Number` for each number in its arguments. The last item is its result."""
    tape = Tape([reach.values[place] for place in reach.numbers])
    conversion = Conversion(reach, copies_all=True, tape=tape)
    named = conversion.named(parameters)
    for name, number in named.items():
        if type(number) is Number:
            number.label = name
    with recording.sent_to(recorder := Recorder(reach.arrays, named)):
        return tape, recorder, conversion, function(*conversion.args, **conversion.kwargs)


def _outputs_of(recorder: Recorder, result: Any, reach: Reach) -> list[Any]:
    return [recorder.node(tensor) for tensor in results.tensors_in(with_tensors(result, reach, {}), set())]


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    """Copies that overlap one another as the tensors do."""
    regions, copies = regions_of(tensors), list(tensors)
    for region in set(regions):
        places = [place for place, found in enumerate(regions) if found == region]
        starts, ends = zip(*(span_of(tensors[place]) for place in places), strict=True)
        memory, start, size = tensors[region]._storage, min(starts), max(ends) - min(starts)
        whole = Tensor._make(memory, u8, Layout.row_major(size), start - memory.address)
        copy = transfers.allocate(host_arithmetic.queue_for([whole]), u8, (size + _ALIGNMENT,))
        transfers.copy(copy[start % _ALIGNMENT :][:size], whole)
        for place in places:
            tensor, distance = tensors[place], address_of(tensors[place]) - start + start % _ALIGNMENT
            moved = dataclasses.replace(copy._storage, address=copy._storage.address + distance)
            copies[place] = Tensor._make(moved, tensor.dtype, tensor.layout)
    return copies


class _Rehearsal(Recorder):
    """For `trace`. Values that are needed are worked out on copies, so no tensor from outside is written."""

    def __init__(self, reached: dict[int, Any], inputs: dict[str, Any]) -> None:
        super().__init__(reached, inputs)
        self._inner: set[Node] = set()  # The steps inside users' ops.
        self._calls: dict[Node, tuple[Any, Call]] = {}  # Those ops' own inputs and details.

    def flush(self) -> None:
        """Nothing waits to be run."""

    def realise(self, tensor: Tensor) -> Tensor:
        return self._worked_out([self.node(tensor)])[0]

    def _worked_out(self, outputs: list[Node]) -> list[Tensor]:
        graph = Graph("")
        graph.inputs, graph.nodes, graph.outputs = self.graph.inputs, list(self.graph.nodes), outputs
        with recording.sent_to(None):
            return running.Schedule(graph, [node._layout for node in outputs]).run(_copies(self.graph._leaves), [])

    def _call_foreign(self, op: Any, chosen: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Its shapes are found by rehearsing it too. Until the end, its node only passes on what that gave."""
        if op.owner == "gridwork":
            return self.call(op, chosen, *args, **kwargs)
        tree, leaves = flatten((args, kwargs))
        inputs, count, made = tuple(map(self.node, leaves)), len(self.graph.nodes), list[Tensor]()
        shape = trees.flatten(chosen(*args, **kwargs), lambda item: tensor_of(item) if is_array(item) else None, made)
        for tensor in made:
            self.node(tensor)
        self._inner.update(self.graph.nodes[count:])
        passed = Call(lambda *given: given, flatten((tuple(made), {}))[0], shape)
        nodes = self.add_call(op, passed, made, inference.results_in(made)[1])
        call = next(node for node in reversed(self.graph.nodes) if node._kind is Kind.CALL)
        self._calls[call] = inputs, call._details._replace(function=chosen, arguments=tree)
        return trees.rebuild(shape, map(self.tensor, nodes))

    def call(self, op: Any, chosen: Any, /, *args: Any, **kwargs: Any) -> Any:
        count, result = len(self.graph.nodes), super().call(op, chosen, *args, **kwargs)
        for node in self.graph.nodes[count:]:
            if node._kind is Kind.CALL and node._details.function is chosen and node.attrs["_is_foreign"]:
                self._calls[node] = node.inputs, node._details
                node._details = node._details._replace(function=op.reference)
        return result

    def finish(self, outputs: list[Any]) -> None:
        """`outputs` are the result's. A tensor that was kept elsewhere is an output too, and gets its elements."""
        graph, kept = self.graph, self.live_memories()
        graph.outputs = outputs + [memory.node for memory in kept if memory.node not in outputs]
        if kept:
            for memory, value in zip(kept, self._worked_out([memory.node for memory in kept]), strict=True):
                memory.become(value)
        for node, (inputs, details) in self._calls.items():
            node.inputs, node._details = inputs, details
        needed = {item for item in graph.outputs if type(item) is Node}
        for node in reversed(list(graph.nodes)):
            needed.update(node._arrays) if node in needed or node not in self._inner else graph.nodes.remove(node)


class _Guessing(Recorder):
    """For a transform, which has no values to run an op on. One whose shapes are unknown is taken to give `guess`."""

    def __init__(self, guess: Result | None, is_pattern: bool) -> None:
        super().__init__()
        self._guess, self._is_pattern = guess, is_pattern

    def implementation(self, op: Any, chosen: Any) -> Any:
        if self._is_pattern and op.owner == "gridwork":
            return op.reference if is_seen_through(op) else functools.partial(self.call, op, op.reference)
        return super().implementation(op, chosen)

    def _call_foreign(self, op: Any, chosen: Any, /, *args: Any, **kwargs: Any) -> Any:
        if op.owner == "gridwork":
            return self.call(op, chosen, *args, **kwargs)
        tree, leaves = flatten((args, kwargs))
        shape, found = _shapes_of(op.reference, tree, leaves) or (None, [self._guess] if self._guess else None)
        if found is None:
            raise CannotRecord
        return trees.rebuild(shape, map(self.tensor, self.add_call(op, Call(chosen, tree, shape), leaves, found)))


def _shapes_of(reference: Any, tree: trees.Tree, leaves: list[Any]) -> Any:
    """Found by recording the op's body, if nobody could tell that it had run."""
    if not Reach((reference, ())).is_quiet:
        return None
    scratch = Recorder()

    def stand_in(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf.example if type(leaf) is Number else leaf
        return scratch.tensor(
            Node("", (), leaf.shape, leaf.dtype, {}, Kind.EMPTY, leaf._storage.queue, None, leaf.strides)
        )

    with contextlib.suppress(CannotRecord, Error), recording.sent_to(scratch):
        args, kwargs = trees.rebuild(tree, map(stand_in, leaves))
        shape, found = inference.results_in(reference(*args, **kwargs))
        return (shape, found) if found else None
    return None


def _recorded(recorder: Recorder, what: str, function: Callable[..., Any], args: Sequence[Any]) -> Any:
    try:
        with recording.sent_to(recorder):
            return recorder.node(function(*args))
    except CannotRecord:
        raise CompileError(
            f"{what} has no values to look at, and takes only tensors with one stride for each axis."
        ) from None
    finally:
        for memory in recorder.live_memories():
            memory.recorder = memory.node = None


def pattern(function: Callable[..., Any], names: Sequence[str]) -> Graph:
    recorder = _Guessing(Result((2, 2), f32, None), is_pattern=True)
    graph = recorder.graph
    graph.inputs = [Node("input", (), (2, 2), f32, {"name": name}, Kind.INPUT) for name in names]
    graph.outputs = [_recorded(recorder, "A pattern", function, list(map(recorder.tensor, graph.inputs)))]
    return graph


def insert(graph: Graph, old: Node, function: Callable[..., Any], args: Sequence[Any]) -> Node:
    """Record `function` just before `old`, and give its result."""
    like = old if old.dtype else next((item for item in args if type(item) is Node), None)
    recorder = _Guessing(like and Result(like.shape, like.dtype, None), is_pattern=False)  # type: ignore[arg-type]
    recorder.graph._leaves = graph._leaves
    stand_ins = [_stand_in(recorder, item) for item in args]
    result = _recorded(recorder, "The function given to `replace`", function, stand_ins)
    if type(result) is not Node:
        raise CompileError(f"The function given to `replace` must return one tensor, not {type(result).__name__}.")
    if old.dtype is None and result._kind is Kind.CALL and result.attrs["_is_foreign"]:
        result.shape = result.dtype = result.attrs["_results"] = None  # Like the step that it replaces.
    for node in recorder.graph.nodes:
        node._traced_as = signature_of(node)
    place = graph.nodes.index(old)
    graph.nodes[place:place] = recorder.graph.nodes
    return result


def _stand_in(recorder: Recorder, item: Any) -> Any:
    if type(item) is not Node:
        return item
    if item._kind is not Kind.VIEW:
        return recorder.tensor(item)
    return Tensor._make(recorder.tensor(item.inputs[0])._storage, item.dtype, item._layout, item.attrs["offset"])  # type: ignore[arg-type]
