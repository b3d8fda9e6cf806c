"""Lets one thread use all of a CPU core: the lanes of its vectors, and its caches."""

from __future__ import annotations

import math
from typing import Any

from gridwork.core.dtypes import DType, i64
from gridwork.core.layout.layout import Layout
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.flow import control
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import SessionVar, active
from gridwork.ir.nodes import SHARED
from gridwork.lang.numbers.conversion import value_of
from gridwork.lang.tensors.storage import new_tensor
from gridwork.lang.threads.budget import disable, is_disabled

_has_lanes = SessionVar(bool)


@in_cpython
def with_lanes(function: Any) -> None:
    """Run `function(lane)` for 32 lanes at once and in step, all on behalf of the calling thread."""
    session, bounds = active(), [value_of(bound, i64) for bound in (0, WARP_SIZE, 1)]
    with _has_lanes.holding(True):
        control.counted_loop(bounds, lambda lane: call(function, lane), control.LoopHints(), lanes=True, unroll=1)
    if session.builder.region.ops[-1].results:
        disable(_strategy())


@in_cpython
def can_take_lanes() -> bool:
    """Whether `with_lanes` can be used here. It cannot nest, nor run code that changes the kernel's variables."""
    return not _has_lanes.get() and not is_disabled(_strategy())


def _strategy() -> str:
    location = active().location()
    return f"lanes at {location and location.chain()}"


@in_cpython
def scratch(dtype: DType, shape: tuple[int, ...]) -> Tensor:
    """Uninitialised memory that the lanes of `with_lanes` share until it ends. It is likely to be in the cache."""
    pointer = active().emit("scratch", types=[SHARED], size=math.prod(shape) * dtype.itemsize).result
    return new_tensor(pointer, dtype, Layout.row_major(*shape), "scratch memory").unchecked()
