"""Calls a function on tensors that have no elements, and keeps what it asks for as a graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gridwork.core.errors import CompileError
from gridwork.core.tensor import Tensor
from gridwork.graphs import trees
from gridwork.graphs.nodes import Kind, Node
from gridwork.graphs.numbers import Number
from gridwork.graphs.recorder import Recorder
from gridwork.graphs.structure import Graph
from gridwork.runtime import recording
from gridwork.runtime.memory import address_of, byte_span


class Trace(NamedTuple):
    graph: Graph
    results: trees.Tree
    settled: set[int]  # The number arguments whose values the graph depends on.


def trace(
    name: str, call: Callable[[list[Any]], Any], leaves: Sequence[Any], names: Sequence[str], recorder: Recorder
) -> Trace:
    """`call` takes what stands for each of the arguments' tensors and numbers."""
    graph, settled, stand_ins = Graph(name), set[int](), list[Any]()
    for place, (leaf, label) in enumerate(zip(leaves, names, strict=True)):
        if not isinstance(leaf, Tensor):
            stand_ins.append(Number(leaf, None, (place, label), settled))
            continue
        memory = dataclasses.replace(leaf._memory.snapshot(), address=address_of(leaf))
        node = Node("input", (), leaf.shape, leaf.dtype, {"name": label}, Kind.INPUT, memory.queue, place, leaf.strides)
        graph.inputs.append(node)
        stand_ins.append(recorder.tensor(node, memory))
    with recording.sent_to(recorder):
        results, graph.outputs = recorder.flatten(call(stand_ins))
    graph.nodes = recorder.nodes
    outside = outside_arrays(graph, leaves)
    for (node, _), region in zip(outside, regions_of([tensor for _, tensor in outside]), strict=True):
        node._region = region
    return Trace(graph, results, settled)


def outside_arrays(graph: Graph, leaves: Sequence[Any]) -> list[tuple[Node, Tensor]]:
    constants = [(node, node._details) for node in graph.nodes if node._kind is Kind.CONSTANT]
    return [*((node, leaves[node._details]) for node in graph.inputs), *constants]


def regions_of(tensors: Sequence[Tensor]) -> list[int]:
    """The same number for those that may overlap."""
    regions, spans = [0] * len(tensors), list(map(byte_span, tensors))
    first = reach = -1
    for place in sorted(range(len(tensors)), key=spans.__getitem__):
        first = place if spans[place][0] >= reach else first
        regions[place], reach = first, max(reach, spans[place][1])
    return [regions.index(region) for region in regions]


def insert(graph: Graph, place: int, function: Callable[..., Any], args: Sequence[Any]) -> Node:
    """Trace `function` into a graph, and give its result."""
    recorder = Recorder()
    with recording.sent_to(recorder):
        result = recorder.node(function(*(_stand_in(recorder, item) for item in args)))
    if type(result) is not Node:
        raise CompileError(f"The function given to `replace` must return one tensor, not {type(result).__name__}.")
    graph.nodes[place:place] = recorder.nodes
    return result


def _stand_in(recorder: Recorder, item: Any) -> Any:
    if type(item) is not Node:
        return item
    if item._kind is not Kind.VIEW:
        return recorder.tensor(item)
    return Tensor._make(recorder.tensor(item.inputs[0])._memory, item.dtype, item._layout, item.attrs["offset"])  # type: ignore[arg-type]
