"""Lets arrays of `gw.local` share memory if their lives do not overlap, as those of two calls of one helper do not."""

from __future__ import annotations

from gridwork.ir.nodes import LOCAL, Function, Op, Region, Value
from gridwork.passes.analyses.launch_facts import is_access
from gridwork.passes.optimise.unrolling import indexed_by_data


def share_local_memory(function: Function) -> None:
    """An array that may yet become registers is left alone, and so is one whose address is passed around."""
    arrays = indexed_by_data(function)
    if len(arrays) < 2 or any("lanes" in op.attrs for op in function.body.walk()):
        return
    lives: dict[Value, list[int]] = {}
    sizes: dict[Value, set[int]] = {}
    _measure(function.body, 0, lives, sizes)
    slots: list[Value] = []
    renamed: dict[Value, Value] = {}
    for array, (start, end) in lives.items():
        if array in arrays and array.op and len(sizes[array]) == 1 and 0 not in sizes[array]:
            # On the CPU the lanes' elements are interleaved, so only arrays of one element size keep to their own.
            slot = next((slot for slot in slots if lives[slot][1] < start and sizes[slot] == sizes[array]), array)
            slots += [slot] * (slot is array)
            assert slot.op is not None
            renamed[array], lives[slot][1] = slot, end
            slot.op.attrs["size"] = max(slot.op.attrs["size"], array.op.attrs["size"])
    if len(slots) < len(renamed):
        for region in [function.body, *(inner for op in function.body.walk() for inner in op.regions)]:
            region.ops = [op for op in region.ops if op.name != "local" or op.result not in renamed]
            for op in region.ops:
                op.operands = [renamed.get(value, value) for value in op.operands]
        function.body.ops[:0] = [slot.op for slot in slots if slot.op]


def _measure(region: Region, time: int, lives: dict[Value, list[int]], sizes: dict[Value, set[int]]) -> int:
    """Note when each array is made and last used, and the sizes of its accesses, with 0 for any other use."""
    for op in region.ops:
        time = start = time + 1
        if op.name == "local":
            lives[op.result], sizes[op.result] = [time, time], set()
        for value in (value for value in op.operands if value.type is LOCAL and value in lives):
            lives[value][1] = time
            sizes[value].add(_size(op))
        for inner in op.regions:
            time = _measure(inner, time, lives, sizes)
        for life in lives.values() if op.name in ("for", "loop") else ():
            if life[0] < start < life[1]:  # The next iteration uses it again.
                life[1] = time
    return time


def _size(op: Op) -> int:
    return (op.results or op.operands)[-1].type.itemsize if is_access(op) else 0
