"""What a user's transform is given: a graph that can be searched for patterns, and have functions put into it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from gridwork.core.errors import LaunchError
from gridwork.graphs import patterns, structure, tracing
from gridwork.graphs.nodes import Node


class Graph(structure.Graph):
    """A recorded function, as a transform gets it. It has the lists `inputs`, `nodes` and `outputs`."""

    __module__ = "gridwork"

    def __init__(self, recorded: structure.Graph) -> None:
        vars(self).update(vars(recorded))

    def replace(self, old: Node, new: Node | Callable[..., Any], *args: Any) -> Graph:
        """Use another value wherever `old` was used, and give this graph.

        `new` is a node; or a function, which is traced in `old`'s place, with tensors for the nodes among `args`.
        """
        if old not in self.nodes:
            raise LaunchError(f"`replace` takes a node of this graph, not {old!r}.")
        super().replace(old, new if isinstance(new, Node) else tracing.insert(self, old, new, args))
        return self

    def match(self, pattern: Callable[..., Any]) -> Iterator[tuple[Node, tuple[Any, ...]]]:
        """Each node that is computed as `pattern` computes its result, and what stands for the pattern's parameters.

        The graph may be changed between matches.
        """
        return patterns.matches(self, pattern)
