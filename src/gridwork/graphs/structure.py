"""A graph's nodes, and the checks that it is well formed."""

from __future__ import annotations

from typing import Any

from gridwork.core.errors import LaunchError
from gridwork.graphs import printing
from gridwork.graphs.nodes import Kind, Node, is_opaque
from gridwork.graphs.numbers import label_of


class Graph:
    """`nodes` lists the steps in the order in which they run. `inputs` and `outputs` are flat lists."""

    __module__ = "gridwork"

    def __init__(self, name: str) -> None:
        self.name = name
        self.inputs: list[Node] = []
        self.nodes: list[Node] = []
        self.outputs: list[Any] = []
        self._leaves: list[Any] = []  # The tensor of each input and constant. A node's `_details` is its place here.

    def users(self, node: Node) -> list[Node]:
        """The nodes that have it among their inputs."""
        return [other for other in self.nodes if node in other._arrays]

    def replace(self, old: Node, new: Node) -> Graph:
        """Use another node wherever `old` was used, and give this graph."""
        if (new.shape, new.dtype) != (old.shape, old.dtype) and not is_opaque(old):
            raise LaunchError(f"{old!r} cannot be replaced by {new!r}, which has another shape or type.")
        if new is not old:
            place = self.nodes.index(old)
            self._redirect({old: new}, self.nodes[place + 1 :] if old not in new._arrays else set(self.nodes) - {new})
            if not self.users(old):
                del self.nodes[place]
        return self

    def _redirect(self, replacements: dict[Node, Node], nodes: Any) -> None:
        def current(item: Any) -> Any:
            return replacements.get(item, item) if type(item) is Node else item

        for node in nodes:
            node.inputs = tuple(map(current, node.inputs))
        self.outputs = list(map(current, self.outputs))

    def to_dot(self) -> str:
        """The graph as Graphviz text."""
        return printing.as_dot(self)

    def __str__(self) -> str:
        return printing.as_text(self)

    __repr__ = __str__


def fault_in(graph: Graph, results: list[Any]) -> str | None:
    """What is ill-formed, if anything. `results` has the shape and type that each output must have."""
    defined, names = set(graph.inputs), printing.names_of(graph)
    for node in graph.nodes:
        if not isinstance(node, Node):
            return f"{node!r} is among the nodes, and is not one"
        label = f"the node {names[node]} ({node.op})"
        if node in defined:
            return f"{label} is listed twice"
        if missing := next((item for item in node._arrays if item not in defined), None):
            where = (
                f"{names[missing]} ({missing.op}), which comes later"
                if missing in names
                else f"{missing!r}, which is gone"
            )
            return f"{label} uses {where}"
        if problem := _mismatch(node):
            return f"{label} {problem}"
        defined.add(node)
    if len(graph.outputs) != len(results):
        return f"it has {len(graph.outputs)} outputs, and should have {len(results)}"
    for output, wanted in zip(graph.outputs, results, strict=True):
        if wanted and (type(output) is not Node or output not in defined):
            return f"the output {output!r} is not in it"
        if wanted and wanted != (output.shape, output.dtype):
            return f"the output {names[output]} is {output!r}, and should be {wanted[1]}{list(wanted[0])}"
    return None


def _mismatch(node: Node) -> str | None:
    """A step was worked out for the shapes and types that it was traced with."""
    if node._kind is not Kind.ITEM and any(item.dtype is None for item in node._arrays):
        return "uses a step that has no single result"
    traced = node._traced_as
    if traced is None or traced == (found := signature_of(node)):
        return None
    if traced[:2] != found[:2]:
        return f"was made as {traced[0]}. To change a step, use `graph.replace`"
    inputs = ", ".join(map(label_of, node.inputs))
    return f"has the inputs [{inputs}], which differ in number, shape or type from those that it was made for"


def signature_of(node: Node) -> tuple[Any, ...]:
    inputs = [(item.shape, item.dtype) if type(item) is Node else None for item in node.inputs]
    return node.op, (node.shape, node.dtype), inputs
