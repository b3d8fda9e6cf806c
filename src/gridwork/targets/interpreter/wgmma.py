"""A model of `wgmma`. Each warp works out its own 16 rows, and its first lane stands for it in reading memory."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from gridwork.core.target import WARP_SIZE, SwizzledTile
from gridwork.ir.nodes import Op
from gridwork.targets.interpreter import tma
from gridwork.targets.interpreter.cfg import as_lanes
from gridwork.targets.interpreter.lanes import Group
from gridwork.targets.interpreter.tensor_cores import fragment, is_whole, unpacked

if TYPE_CHECKING:
    from gridwork.targets.interpreter.operations import Executor

_ROWS, _DEPTH_BYTES = 16, 32


def _matrix(executor: Executor, op: Op, side: int, lane: Group, address: Any, rows: range) -> np.ndarray:
    """Some rows of `b.T`, which is side 0, or of `a`."""
    form: SwizzledTile = op.attrs["ba"[side]]
    if form.transposed:
        panel, within = np.divmod(np.array(rows[::2]) * 2, form.swizzle)
        offsets = np.arange(_DEPTH_BYTES // 2)[:, None] * form.swizzle + panel * form.panel_bytes + within
    else:
        offsets = np.array(rows)[:, None] * form.swizzle + np.arange(0, _DEPTH_BYTES, 4)
    words = tma.swizzled(address[1] + offsets.ravel(), form.swizzle) // 4
    fetch = functools.partial(tma.read, executor, executor.cfg.parts[op][side], lane, address[0], words)
    numbers = unpacked(executor.bulk.begin("wgmma", lane, fetch), op.attrs["element"]).reshape(len(offsets), -1)
    return numbers.T if form.transposed else numbers


def wgmma(executor: Executor, op: Op, group: Group, accumulate: Any, *operands: Any) -> Any:
    """Multiply and add for a warpgroup. As `mma`, this rounds only once."""
    count, dtype = len(op.results), op.result.type
    if not is_whole(executor, op, group):
        return operands[-count:]
    totals = fragment(operands[-count:], group.size).reshape(count, -1)
    totals = np.where(as_lanes(accumulate, group.size), totals, 0)
    held = None if op.attrs["a"] else fragment(operands[2:6], group.size, op.attrs["element"])
    leaders = tma.each_lane(group, range(0, group.size, WARP_SIZE), *operands[:4])
    for warp, (lane, *addresses) in enumerate(leaders):
        if held is None:
            top = lane["rank"][0] // WARP_SIZE % 4 * _ROWS
            a = _matrix(executor, op, 1, lane, addresses[2:], range(top, top + _ROWS))
        else:
            a = held[:, warp].reshape(2, 2, 8, -1).transpose(1, 2, 0, 3).reshape(_ROWS, -1)
        product = a @ _matrix(executor, op, 0, lane, addresses[:2], range(2 * count)).T
        # From [half, g, eighth, t, place] to [eighth, half, place] and [g, t].
        by_lane = product.reshape(2, 8, count // 4, 4, 2).transpose(2, 0, 4, 1, 3).reshape(count, WARP_SIZE)
        totals[:, warp * WARP_SIZE : (warp + 1) * WARP_SIZE] += by_lane
    return tuple((totals.astype(np.int64) if dtype.is_integer else totals).astype(dtype.dtype))


def wgmma_fence(executor: Executor, op: Op, group: Group, *registers: Any) -> Any:
    is_whole(executor, op, group)
    return registers[0] if len(registers) == 1 else registers


def wgmma_commit(executor: Executor, op: Op, group: Group) -> None:
    executor.bulk.commit("wgmma", group.lanes[::WARP_SIZE])


def wgmma_wait(executor: Executor, op: Op, group: Group, *registers: Any) -> Any:
    executor.bulk.finish("wgmma", group.lanes[::WARP_SIZE], op.attrs["pending"])
    return wgmma_fence(executor, op, group, *registers)


RULES = {rule.__name__: rule for rule in (wgmma, wgmma_fence, wgmma_commit, wgmma_wait)}
