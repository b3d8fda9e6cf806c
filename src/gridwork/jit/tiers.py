"""A very long kernel's first small launches run quick code, which is hardly optimised but gives the same bits.

LLVM takes seconds over such a kernel, and a small launch takes milliseconds even so. Any other launch gets full code.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

from gridwork.core.plan import WORTH_SHARING, LaunchPlan
from gridwork.core.target import WARP_SIZE
from gridwork.ir.nodes import Function
from gridwork.ir.ops import is_pure
from gridwork.jit.requests import Request
from gridwork.runtime.device import Triple

LONG_KERNEL = 1200  # Operations, where one that has effects counts as several.
# Quick code gives each value its own place on the stack, which is small on Windows.
_LONGEST = 0 if sys.platform == "win32" else 10_000
MOST_LAUNCHES = 6  # Fewer than it takes to get a native launcher, which would keep the code.
_MOST_TRIPS = WORTH_SHARING


def may_be_quick(request: Request, plan: LaunchPlan) -> bool:
    is_exact = request.target.kind in ("cpu", "cuda") and not request.options.fast_math
    arguments = request.arguments
    return is_exact and arguments.is_one_off and is_small(plan, arguments.values, request.grid, request.block)


def is_long(function: Function) -> bool:
    return LONG_KERNEL < sum(1 if is_pure(op) else 3 for op in function.body.walk()) <= _LONGEST


def is_small(plan: LaunchPlan, values: Sequence[Any], grid: Triple | None, block: Triple) -> bool:
    """Whether no operation is run many times, over all threads."""
    if grid is None or plan.loops is None or plan.needs_residency or plan.spins:
        return False
    trips = (math.prod(max(loop.evaluate(values, grid, block), 1) for loop in nest) for nest in plan.loops)
    return math.prod(grid) * max(math.prod(block), WARP_SIZE) * max(trips, default=1) <= _MOST_TRIPS
