"""`gw.graph`: `recorder.py` makes a `Graph`, `transforms/` rewrite it, and `running.py` or `replaying.py` run it.

`calling.py` has the way in. It runs the function's Python (`lazy.py`), unless `reach/` has shown that a call is pure
and that nothing has changed (`shortcuts.py`).
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, overload

if TYPE_CHECKING:
    from gridwork.graphs.calling import GraphFunction
    from gridwork.graphs.editing import Graph

    Transforms = Sequence[Callable[[Graph], Graph]]


@overload
def graph(function: Callable[..., Any], /, *, transforms: Transforms = ()) -> GraphFunction: ...
@overload
def graph(*, transforms: Transforms) -> Callable[[Callable[..., Any]], GraphFunction]: ...


def graph(function: Any = None, /, *, transforms: Any = ()) -> Any:
    """Make a function that does what this one does, with its tensor arithmetic, ops and launches fused and replayed.

    Each of `transforms` is a function from `Graph` to `Graph`. They run before the built-in ones.
    """
    from gridwork.graphs.calling import GraphFunction  # Most programs never need it.

    return functools.partial(graph, transforms=transforms) if function is None else GraphFunction(function, transforms)
