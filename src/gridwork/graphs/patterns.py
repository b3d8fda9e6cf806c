"""Finds where a graph does what a small function does."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from gridwork.core.errors import CompileError
from gridwork.frontend.type_hints import signature_of
from gridwork.graphs import tracing
from gridwork.graphs.nodes import Kind, Node, must_stay_before
from gridwork.graphs.numbers import Number
from gridwork.graphs.recorder import identity_of
from gridwork.graphs.structure import Graph

_COMMUTATIVE = ("add", "multiply", "maximum", "minimum")
Bindings = dict[Node, Any]


def matches(graph: Graph, pattern: Callable[..., Any]) -> Iterator[tuple[Node, tuple[Any, ...]]]:
    names = list(signature_of(pattern).parameters)
    wanted = tracing.pattern(pattern, names)
    used = {item for node in wanted.nodes for item in node._arrays}
    if len(wanted.outputs) != 1 or wanted.outputs[0] not in wanted.nodes or not used.issuperset(wanted.inputs):
        raise CompileError("A pattern must use each of its parameters, and return one tensor that it works out.")
    for node in list(graph.nodes):
        for found in _bindings(wanted.outputs[0], node, {}) if node in graph.nodes else ():
            if _is_undisturbed(graph, [found[step] for step in wanted.nodes if step in found]):
                yield node, tuple(found[parameter] for parameter in wanted.inputs)
                break


def _bindings(wanted: Any, found: Any, known: Bindings) -> Iterator[Bindings]:
    if type(wanted) is not Node:
        if type(found) not in (Node, Number) and found == wanted:
            yield known
    elif wanted in known:
        if known[wanted] is found or (
            type(found) not in (Node, Number) and type(known[wanted]) is type(found) and known[wanted] == found
        ):
            yield known
    elif wanted._kind is Kind.INPUT:
        yield {**known, wanted: found}
    elif type(found) is Node and len(found.inputs) == len(wanted.inputs) and _does_the_same(wanted, found):
        for inputs in [found.inputs, *[found.inputs[::-1]] * (found.op in _COMMUTATIVE)]:
            yield from _each_in_turn(wanted.inputs, inputs, {**known, wanted: found})


def _each_in_turn(wanted: tuple[Any, ...], found: tuple[Any, ...], known: Bindings) -> Iterator[Bindings]:
    if not wanted:
        yield known
        return
    for more in _bindings(wanted[0], found[0], known):
        yield from _each_in_turn(wanted[1:], found[1:], more)


def _does_the_same(wanted: Node, found: Node) -> bool:
    if wanted._kind is not Kind.VIEW:
        return wanted._kind is not Kind.CONSTANT and identity_of(wanted) == identity_of(found)
    return found._kind is Kind.VIEW and _moves_of(wanted) is not None and _moves_of(wanted) == _moves_of(found)


def _moves_of(view: Node) -> Any:
    """For a view that only reorders and adds axes: where each of its axes came from. Sizes then do not matter."""
    base = view.inputs[0]
    modes = list(zip(base.shape, base._layout.strides, strict=True))
    own = zip(view.shape, view._layout.strides, strict=True)
    moves = [modes.index(mode) if mode in modes and mode[0] != 1 else None if mode[0] == 1 else -1 for mode in own]
    is_whole = not view.attrs["offset"] and view.dtype is base.dtype and view._layout.size == base._layout.size
    return moves if is_whole and -1 not in moves else None


def _is_undisturbed(graph: Graph, steps: list[Node]) -> bool:
    """A replacement reads its inputs where the last step stood, so nothing may have written to them since the first."""
    places = [graph.nodes.index(step) for step in steps]
    others = [node for node in graph.nodes[min(places) : max(places)] if node not in steps]
    return not any(must_stay_before(step, other) for step in steps for other in others)
