"""Removes work that is repeated, or whose result nobody sees."""

from __future__ import annotations

from typing import Any

from gridwork.graphs.nodes import ANYWHERE, Kind, Node, has_unknown_effects, may_alias, root_of, written_by
from gridwork.graphs.numbers import Number
from gridwork.graphs.recorder import identity_of
from gridwork.graphs.structure import Graph
from gridwork.jit.specs import StaticSpec

_PURE = (Kind.VIEW, Kind.ELEMENTWISE, Kind.REDUCTION, Kind.MATMUL, Kind.CALL, Kind.ITEM)


def remove_repeated_work(graph: Graph) -> Graph:
    written = [item for node in graph.nodes for item in written_by(node)]
    returned = {root_of(item) for item in graph.outputs if type(item) is Node}
    seen: dict[Any, Node] = {}
    for node in list(graph.nodes):
        for target in written_by(node):
            seen = {key: old for key, old in seen.items() if not any(may_alias(target, x) for x in old._arrays)}
        if node._kind not in _PURE or has_unknown_effects(node):
            continue
        # Results that are written to, or that are both returned, must stay apart.
        parts = [node, *(user for user in graph.users(node) if user._kind is Kind.ITEM)]
        if node._kind is not Kind.VIEW and any(may_alias(part, item) for part in parts for item in written):
            continue
        inputs = tuple(id(item) if type(item) in (Node, Number) else StaticSpec(item) for item in node.inputs)
        function = StaticSpec(node._details) if node._kind is Kind.ELEMENTWISE else None
        old = seen.setdefault((identity_of(node), function, inputs, node.shape, node.dtype), node)
        is_returned = node._kind is not Kind.VIEW and any(part in returned for part in parts)
        if old is not node and not (is_returned and (old in returned or len(parts) > 1)):
            graph.replace(node, old)
            returned |= {old} if is_returned else set()
    return graph


def remove_dead_work(graph: Graph) -> Graph:
    needed = {item for item in graph.outputs if type(item) is Node}
    roots, kept, may_be_seen = set(map(root_of, needed)), [], False
    for node in reversed(graph.nodes):
        targets = [root_of(item) for item in written_by(node)]
        if (
            node in needed
            or has_unknown_effects(node)
            or any(x in roots or x._region is not None or may_be_seen for x in targets)
        ):
            kept.append(node)
            needed.update(node._arrays)
            roots.update(map(root_of, node._arrays))
        # Any memory may be behind what another package's op gave.
        may_be_seen = may_be_seen or any(x._region == ANYWHERE for x in roots)
    graph.nodes = kept[::-1]
    return graph
