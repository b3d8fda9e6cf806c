"""A function's graphs once they have been transformed, each by its structure."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gridwork.core import settings
from gridwork.core.caches import Cache
from gridwork.core.errors import CompileError, Error
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.guards import same
from gridwork.graphs import editing, replaying, transforms
from gridwork.graphs.nodes import Kind, Node, regions_of, root_of, written_by
from gridwork.graphs.numbers import Number, Tape
from gridwork.graphs.running import Schedule
from gridwork.graphs.structure import Graph, fault_in, signature_of
from gridwork.jit.launch.plans import Plans
from gridwork.jit.launch.tables import ARRAY, OPERAND, OUT
from gridwork.jit.specs import StaticSpec
from gridwork.runtime import arrays, recording

_MOST_KEPT, _MOST_REPLAYERS = 64, 4
Transform = Callable[[Graph], Graph]


def structure_of(graph: Graph) -> tuple[Any, list[Any]]:
    """A key that is equal for graphs that differ only in their tensors and numbers; and those numbers, in order."""
    key, numbers, places = list[Any](), list[Any](), dict[Node, int]()
    for node in (*graph.inputs, *graph.nodes):
        places[node], kind, details = len(places), node._kind, node._details
        key += node.op, node.shape, node.dtype, node._queue, node._strides, len(node.inputs)
        for item in node.inputs:
            if type(item) is Node:
                key.append(places[item])
            else:
                key.append(item.__class__)
                numbers.append(item)
        if kind is Kind.ELEMENTWISE:
            key.append(StaticSpec(details) if node.op == "map" else details)
        elif kind is Kind.REDUCTION:
            key += *node.attrs.values(), type(details.start)
        elif kind is Kind.CALL or kind is Kind.LAUNCH:
            key += details, node.attrs.get("_results")
        else:
            key += node.attrs.values()
    return (*key, *(places[node] for node in graph.outputs), tuple(regions_of(graph._leaves))), numbers


def transformed(graph: Graph, own: Sequence[Transform]) -> Graph:
    """After the user's transforms and the built-in ones."""
    regions = regions_of(graph._leaves)
    for node in (*graph.inputs, *graph.nodes):
        node._traced_as = signature_of(node)
        if node._kind in (Kind.INPUT, Kind.CONSTANT):
            node._region = regions[node._details]
    results = [(item.shape, item.dtype) if type(item) is Node and item.dtype else None for item in graph.outputs]
    graph, leaves = editing.Graph(graph), graph._leaves
    for transform in (*own, *transforms.BUILT_IN):
        graph = _applied(transform, graph, results)
        graph._leaves = leaves
    settings.log("compile", f"traced {graph}")
    return graph


def _applied(transform: Transform, graph: Graph, results: list[Any]) -> Graph:
    name, inputs = getattr(transform, "__name__", repr(transform)), list(graph.inputs)
    try:
        changed = transform(graph)
    except Error as error:
        raise CompileError(f"The transform `{name}` failed. {error.message}", error.location) from error
    if not isinstance(changed, Graph):
        raise CompileError(f"The transform `{name}` must return a graph, but gave {type(changed).__name__}.")
    if problem := "its inputs have changed" if changed.inputs != inputs else fault_in(changed, results):
        raise CompileError(f"The transform `{name}` left a graph that is ill-formed: {problem}.")
    return changed


class Compiled:
    """A schedule for one structure. Each number is a literal until it is seen to change, and then a `Number`."""

    def __init__(self, graph: Graph, numbers: list[Any], guards: list[Any], own: Any, earlier: Compiled | None) -> None:
        self.guards, self._examples, self._tape = guards, numbers, Tape(numbers)
        # For each number that changes, the first that has always been equal to it. Steps on those may be merged.
        self._leaders: list[int | None] = [None] * len(numbers) if earlier is None else earlier._leaders_with(numbers)
        pairs = zip(numbers, self._leaders, strict=True)
        passed = iter([number if leader is None else self._tape.inputs[leader] for number, leader in pairs])
        for node in graph.nodes:
            node.inputs = tuple(item if type(item) is Node else next(passed) for item in node.inputs)
        roots = {root_of(item) for node in graph.nodes for item in written_by(node)}
        self.written = {root._details for root in roots if root._kind in (Kind.INPUT, Kind.CONSTANT)}
        count, layouts = len(graph._leaves), [node.dtype and node._layout for node in graph.outputs]
        graph._leaves = list(graph._leaves)
        self.schedule = Schedule(graph := transformed(graph, own), layouts)
        self.constants, graph._leaves = graph._leaves[count:], []  # Those that a transform brought in.
        self.queue_to_replay_on = replaying.queue_to_replay_on(self.schedule)
        used = (item for node in graph.nodes for item in node.inputs)
        self._passed = sorted({item.place for item in used if type(item) is Number})
        roles = [OUT if at in self.written else ARRAY for at in range(count + len(self.constants))]
        self.launches = Plans(self._carry_out, roles + [OPERAND] * len(self._passed), is_for_one_queue=True)
        self.is_own_work = not any(node._kind is Kind.CALL and node.attrs["_is_foreign"] for node in graph.nodes)

    def run(self, leaves: Sequence[Any], values: Sequence[Any]) -> Sequence[Any]:
        """The outputs. A leaf may be any library's array, and `values` are what `bind` gave."""
        run = self.launches.call if self.is_own_work else self._carry_out
        return run(*leaves, *self.other_arguments(values))

    def other_arguments(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Those that `launches` takes after the leaves."""
        return *self.constants, *[values[at] for at in self._passed]

    def _carry_out(self, *given: Any) -> tuple[Any, ...]:
        count = len(given) - len(self._passed)
        numbers = dict(zip(self._passed, given[count:], strict=True))
        return tuple(self.schedule.run([arrays.view_of(leaf) for leaf in given[:count]], numbers))

    def _leaders_with(self, numbers: list[Any]) -> list[int | None]:
        firsts: dict[Any, int] = {}
        return [
            None if leader is None and same(old, new) else firsts.setdefault((leader, StaticSpec((old, new))), place)
            for place, (leader, old, new) in enumerate(zip(self._leaders, self._examples, numbers, strict=True))
        ]

    def bind(self, numbers: list[Any]) -> list[Any] | None:
        """The value of each `Number`, or None if it is not for these numbers."""
        for number, example, leader in zip(numbers, self._examples, self._leaders, strict=True):
            if not same(number, example if leader is None else numbers[leader]):
                return None
        return self._tape.run(numbers)


class Compilations:
    """One function's compiled graphs."""

    def __init__(self, name: str, own: Sequence[Transform]) -> None:
        self.name, self.transforms = name, tuple(own)
        self._compiled = Cache(_MOST_KEPT)
        # By compiled graph. Each holds memory, so only the latest few are kept.
        self.replayers = Cache(_MOST_REPLAYERS)

    def find(self, graph: Graph, key: Any, numbers: list[Any], guards: list[Any]) -> tuple[Compiled, list[Any]]:
        """The compiled graph, and the values that it takes. If a new one is needed, `graph` becomes its own."""
        compiled = self._compiled.get(key)
        values = compiled.bind(numbers) if compiled and all(guard.holds() for guard in compiled.guards) else None
        if compiled is None or values is None:
            graph.name = self.name
            compiled = self._compiled.put(key, Compiled(graph, numbers, guards, self.transforms, compiled))
            values = compiled.bind(numbers)
        assert values is not None
        return compiled, values

    def run(self, compiled: Compiled, leaves: list[Tensor], values: list[Any]) -> tuple[Sequence[Any], Any]:
        """The outputs; and, if they came from a CUDA graph, the key by which to replay it."""
        is_watched = recording.journal() or recording.planner()  # A replay tells them of no step.
        if (queue := compiled.queue_to_replay_on) and not is_watched:
            for constant in compiled.constants:
                constant._storage.access(writes=False)
            replayer = self.replayers.get(compiled)
            replayer = replayer or self.replayers.put(compiled, replaying.Replayer(compiled.schedule, queue))
            outputs, key = replayer.run(leaves + compiled.constants, values)
            if outputs is not None:
                return outputs, None if compiled.constants else key
        return compiled.run(leaves, values), None
