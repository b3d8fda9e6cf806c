"""Checks the sizes of a launch against the device's limits."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gridwork.core.errors import LaunchError, OutOfResources
from gridwork.core.expression import Expression
from gridwork.core.plan import Allocation
from gridwork.core.target import AUTO, MAX_BLOCK, MAX_BLOCKS, MAX_GRID, MAX_THREADS_PER_BLOCK, Options
from gridwork.runtime.device import Device, Program, Triple

_AUTO_BLOCK = 256


def _triple(size: Any, what: str, least: int, limits: Triple) -> Triple:
    if type(size) is int and least <= size <= limits[0]:
        return size, 1, 1
    if type(size) is tuple and len(size) == 2:
        x, y = size
        if type(x) is type(y) is int and least <= x <= limits[0] and least <= y <= limits[1]:
            return x, y, 1
    size = size.tolist() if isinstance(size, np.ndarray) else size
    parts = size if isinstance(size, tuple | list) else (size,)
    try:
        numbers = [operator.index(part) for part in parts if not isinstance(part, bool)]
    except TypeError:
        numbers = []
    if not 1 <= len(parts) == len(numbers) <= 3:
        advice = " Divide with `gw.ceildiv(n, block)`." if any(isinstance(part, float) for part in parts) else ""
        raise LaunchError(f"The {what} must be an int, a tuple of one to three ints, or gw.AUTO, not {size!r}.{advice}")
    for axis, number, limit in zip("xyz", numbers, limits, strict=False):
        if not least <= number <= limit:
            kind = OutOfResources if number > limit else LaunchError
            raise kind(f"The {what}'s {axis} is {number}, but it must be from {least} to {limit}.")
    x, y, z = (*numbers, 1, 1)[:3]
    return x, y, z


def grid_size(size: Any) -> Triple | None:
    """None stands for `AUTO`, which depends on the compiled code."""
    if size is AUTO:
        return None
    grid = _triple(size, "grid", 0, MAX_GRID)
    if grid[0] * grid[1] * grid[2] > MAX_BLOCKS:
        raise LaunchError(f"The grid {grid} has more than the limit of 2**44 blocks.")
    return grid


def block_size(size: Any, options: Options) -> Triple:
    limit = options.max_threads or MAX_THREADS_PER_BLOCK
    block = (min(_AUTO_BLOCK, limit), 1, 1) if size is AUTO else _triple(size, "block", 1, MAX_BLOCK)
    if (threads := block[0] * block[1] * block[2]) > limit:
        whose = "this kernel's `max_threads`" if options.max_threads else "the limit"
        raise OutOfResources(f"The block {block} has {threads} threads, but {whose} is {limit}.")
    return block


def expect_resident(program: Program, device: Device, grid: Triple, block: Triple, shared_bytes: int) -> None:
    if "grid_sync" not in device.features:
        raise LaunchError(f"This kernel waits at grid scope, but {device.id} cannot run all of its blocks at once.")
    blocks, threads = math.prod(grid), math.prod(block)
    if blocks > (most := program.most_resident_blocks(threads, shared_bytes)):
        raise OutOfResources(
            f"This kernel waits at grid scope, so all {blocks:,} of its blocks must run at once, but {device.id} holds "
            f"at most {most:,} of {threads} threads. Use `gw.AUTO` as the grid, and loop with `gw.grid.range`."
        )


def expect_required(program: Program, device: Device, values: Sequence[Any], grid: Triple, block: Triple) -> None:
    """Evaluate `plan.requires`, and explain the first thing that is not so."""
    plan, launch = program.plan, (values, grid, block)
    for test, subject in requirements(program, device):
        if test.evaluate(*launch):
            continue
        if subject == "cluster":
            raise LaunchError(f"The grid's x is {grid[0]}, which is not a multiple of `cluster={plan.cluster}`.")
        if subject == "workspace" and plan.workspace:
            sizes = _sizes("gw.workspace", allocations := plan.workspace.allocations, *launch)
            raise _too_much(allocations, sizes, f"{sum(sizes):,} bytes of workspace", device.id, device.memory)
        sizes = _sizes("gw.shared", plan.shared, *launch)
        what = f"{max(plan.shared_bytes.evaluate(*launch), *sizes):,} bytes of shared memory a block"
        raise _too_much(plan.shared, sizes, what, device.id, device.max_shared_bytes)


def requirements(program: Program, device: Device) -> list[tuple[Expression, str]]:
    if program.requires is None:
        program.requires = program.plan.requires(device.max_shared_bytes, device.memory)
    return program.requires


def _sizes(function: str, allocations: Sequence[Allocation], *launch: Any) -> list[int]:
    sizes = []
    for allocation in allocations:
        shape = tuple(extent.evaluate(*launch) for extent in allocation.extents)
        if min(shape, default=0) < 0:
            raise LaunchError(
                f"With these arguments, `{function}` is asked for the shape {shape}.", allocation.location
            )
        sizes.append(math.prod(shape) * allocation.itemsize)
    return sizes


def _too_much(allocations: Sequence[Allocation], sizes: list[int], what: str, device: str, limit: int) -> LaunchError:
    places = [allocation.location for allocation in allocations]
    users = [f"{size:,} on line {at.line} of {at.function}" for size, at in zip(sizes, places, strict=True) if at]
    listed = f" ({'; '.join(users)})" if users else ""
    message = f"This launch needs {what}{listed}, but {device} has {limit:,}."
    return OutOfResources(message, places[sizes.index(max(sizes))])
