"""Adds pure operations to a finished function."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from gridwork.core.dtypes import DType, u32
from gridwork.core.errors import Location
from gridwork.ir.folding import fold
from gridwork.ir.nodes import Function, Op, Region, Value, constant, identity


class Editor:
    """Each operation goes straight after its last operand, so one copy serves every use, even in another branch."""

    def __init__(self, function: Function) -> None:
        self.location: Location | None = None
        self._anchors: list[Op | Region] = []  # What defines values, in order. A region does so as it starts.
        self._places: dict[Value, int] = {}
        self._added: dict[Op | Region, list[Op]] = defaultdict(list)
        self._made: dict[Any, Value] = {}
        self._number(function.body)

    def _number(self, region: Region) -> None:
        self._define(region, region.params)
        for op in region.ops:
            for inner in op.regions:
                self._number(inner)
            self._define(op, op.results)

    def _define(self, anchor: Op | Region, values: list[Value]) -> None:
        for value in values:
            self._places[value] = len(self._anchors)
        self._anchors.append(anchor)

    def pure(self, name: str, *operands: Value | int, type: DType = u32, **attrs: Any) -> Value:
        """The result of an operation. An `int` stands for a `u32`."""
        values = [constant(item, u32) if isinstance(item, int) else item for item in operands]
        key = name, type, *map(identity, values), *attrs.values()
        if found := self._made.get(key) or fold(name, values, type):
            return found
        op = Op(name, values, [type], **attrs)
        op.location, self._made[key] = self.location, op.result
        place = self._places[op.result] = max(self._places.get(value, 0) for value in values)
        self._added[self._anchors[place]].append(op)
        return op.result

    def comes_before(self, first: Value, second: Value) -> bool:
        """Of two values that one operation can use, whether the first can be used to compute the second."""
        return self._places.get(first, 0) < self._places[second]

    def finish(self) -> bool:
        """Put the operations in their places. Give whether there were any."""
        added = self._added
        for region in self._anchors if added else ():
            if isinstance(region, Region):
                ops, region.ops = region.ops, added.get(region, [])
                for op in ops:
                    region.ops += [op, *added.get(op, ())]
        return bool(added)
