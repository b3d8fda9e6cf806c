"""Gives a kernel the warps that `passes/analyses/lane_axis.py` chose, in place of those of its launch."""

from __future__ import annotations

from gridwork.core.dtypes import i64
from gridwork.core.target import MAX_GRID, WARP_SIZE
from gridwork.ir.builder import Builder, copy_of
from gridwork.ir.nodes import Function, Op, Region, constant
from gridwork.targets.llvm.text import Code, Operand, word


def axes_of(function: Function) -> list[int]:
    """For each axis of the launch, the one that stands for it here, and also the reverse."""
    return [{0: function.lane_axis, function.lane_axis: 0}.get(axis, axis) for axis in range(3)]


def regrouped(function: Function) -> Function:
    if not function.block or (function.lane_axis, function.joined_blocks) == (0, 1):
        return function
    copy, (x, y, z) = copy_of(function), (axes := axes_of(function))
    copy.block = function.block[x] * function.joined_blocks, function.block[y], function.block[z]
    for op, same in zip(function.body.walk(), copy.body.walk(), strict=True):
        for result, twin in zip(op.results, same.results, strict=True):
            twin.bounds = result.bounds
    launch_ops = [op for op in copy.body.walk() if op.name in ("thread_idx", "block_idx", "block_dim", "grid_dim")]
    for op in launch_ops:
        op.attrs["axis"] = axes[op.attrs["axis"]]
    if function.joined_blocks > 1:
        _join_blocks(copy, [op for op in launch_ops if op.attrs["axis"] == 0 and op.name != "grid_dim"])
    return copy


def _join_blocks(function: Function, along_x: list[Op]) -> None:
    """Work out the launch's own indices at the start, where the threads of blocks past its grid's end leave."""
    builder, width = Builder(Region()), WARP_SIZE // function.joined_blocks
    names = "thread_idx", "block_idx", "grid_dim"
    lane, joined, blocks = (builder.append(Op(name, types=[i64], axis=0)).result for name in names)
    within = builder.pure("shr", lane, constant(width.bit_length() - 1, i64))
    block = builder.pure("add", builder.pure("mul", joined, constant(function.joined_blocks, i64)), within)
    thread = builder.pure("and", lane, constant(width - 1, i64))
    builder.append(Op("if", [builder.pure("le", blocks, block)], regions=2)).regions[0].ops.append(Op("exit"))
    block.bounds, thread.bounds = (0, MAX_GRID[0] + function.joined_blocks), (0, width - 1)
    own = {"thread_idx": thread, "block_idx": block, "block_dim": constant(width, i64)}
    renamed = {op.result: own[op.name] for op in along_x}
    for op in function.body.walk():
        op.operands = [renamed.get(value, value) for value in op.operands]
    function.body.ops[:0] = builder.region.ops


def joined(code: Code, function: Function, blocks: Operand) -> Operand:
    """How many blocks stand for so many of the launch's along x."""
    return code.binary(
        "udiv", code.binary("add", blocks, word(function.joined_blocks - 1)), word(function.joined_blocks)
    )


def as_launched(code: Code, function: Function, block: list[Operand], thread: list[Operand]) -> list[Operand]:
    """A thread's `block_idx` and then its `thread_idx`, as its user knows them."""
    if (count := function.joined_blocks) > 1:
        width, first = word(WARP_SIZE // count), code.binary("mul", block[0], word(count))
        block = [code.binary("add", first, code.binary("udiv", thread[0], width)), *block[1:]]
        thread = [code.binary("urem", thread[0], width), *thread[1:]]
    return [index[axis] for index in (block, thread) for axis in axes_of(function)]
