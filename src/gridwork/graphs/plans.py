"""Finds or makes the plan for a recorded graph, by its structure, and runs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gridwork.core import settings
from gridwork.core.errors import CompileError, Error
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.guards import same
from gridwork.graphs import replaying, transforms
from gridwork.graphs.caches import Cache
from gridwork.graphs.nodes import Kind, Node, root_of, span_of, written_by
from gridwork.graphs.numbers import Tape
from gridwork.graphs.running import Schedule
from gridwork.graphs.structure import Graph, fault_in, signature_of
from gridwork.jit.specs import StaticSpec

_MOST_PLANS, _MOST_REPLAYERS = 64, 4
Transform = Callable[[Graph], Graph]


def regions_of(tensors: Sequence[Tensor]) -> list[int]:
    """For each, the place of the first that it may overlap, directly or through others."""
    regions, spans = [0] * len(tensors), list(map(span_of, tensors))
    first = reach = -1
    for place in sorted(range(len(tensors)), key=spans.__getitem__):
        first = place if spans[place][0] >= reach else first
        regions[place], reach = first, max(reach, spans[place][1])
    firsts: dict[int, int] = {}
    return [firsts.setdefault(region, place) for place, region in enumerate(regions)]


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
    leaves = graph._leaves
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


class Plan:
    """A schedule for one structure. Each number is a literal until it is seen to change, and then a `Number`."""

    def __init__(self, graph: Graph, numbers: list[Any], guards: list[Any], own: Any, earlier: Plan | None) -> None:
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

    def _leaders_with(self, numbers: list[Any]) -> list[int | None]:
        firsts: dict[Any, int] = {}
        return [
            None if leader is None and same(old, new) else firsts.setdefault((leader, StaticSpec((old, new))), place)
            for place, (leader, old, new) in enumerate(zip(self._leaders, self._examples, numbers, strict=True))
        ]

    def bind(self, numbers: list[Any]) -> list[Any] | None:
        """The value of each `Number`, or None if this plan is not for these numbers."""
        for number, example, leader in zip(numbers, self._examples, self._leaders, strict=True):
            if not same(number, example if leader is None else numbers[leader]):
                return None
        return self._tape.run(numbers)


class Plans:
    """One function's."""

    def __init__(self, name: str, own: Sequence[Transform]) -> None:
        self.name, self.transforms = name, tuple(own)
        self._plans = Cache(_MOST_PLANS)
        self.replayers = Cache(_MOST_REPLAYERS)  # By plan. Each holds memory, so only the latest few are kept.

    def find(self, graph: Graph, key: Any, numbers: list[Any], guards: list[Any]) -> tuple[Plan, list[Any]]:
        """The plan, and the values that it takes. If a new one is needed, `graph` becomes its own."""
        plan = self._plans.get(key)
        values = plan.bind(numbers) if plan and all(guard.holds() for guard in plan.guards) else None
        if plan is None or values is None:
            graph.name = self.name
            plan = self._plans.put(key, Plan(graph, numbers, guards, self.transforms, plan))
            values = plan.bind(numbers)
        assert values is not None
        return plan, values

    def run(self, plan: Plan, leaves: list[Tensor], values: list[Any]) -> tuple[list[Any], Any]:
        """The outputs; and, if they came from a CUDA graph, the key by which to replay it."""
        for constant in plan.constants:
            constant._storage.access(writes=False)
        leaves = leaves + plan.constants
        if queue := plan.queue_to_replay_on:
            replayer = self.replayers.get(plan) or self.replayers.put(plan, replaying.Replayer(plan.schedule, queue))
            outputs, key = replayer.run(leaves, values)
            if outputs is not None:
                return outputs, None if plan.constants else key
        return plan.schedule.run(leaves, values), None
