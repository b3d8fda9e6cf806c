"""Makes one wide access of a thread's neighbouring loads, stores or atomic adds, where they are aligned as one.

Those are the fields of a struct, the elements of a short row, and the steps of an unrolled loop along a long one.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

from gridwork.core.dtypes import bool_, f32, i64
from gridwork.ir.builder import Builder
from gridwork.ir.nodes import GLOBAL, Function, Op, Region, Value, constant, identity
from gridwork.ir.ops import can_fail, is_pure, predicate_of
from gridwork.ir.ops.declaration import TRAITS, Memory
from gridwork.passes.analyses.addresses import Indices, tests_of_multiple
from gridwork.passes.analyses.launch_facts import WIDEST, LaunchFacts, all_of, is_access
from gridwork.passes.analyses.ranges import Scoped

_FARTHEST = 200  # Operations that a load may be moved past. Its register is taken all that while.


class _Member(NamedTuple):
    op: Op
    offset: int  # The constant in its index.
    position: int


def widen_accesses(function: Function, facts: LaunchFacts) -> None:
    finder = _Finder(function, facts)
    finder.loads(function.body)
    finder.writes(function.body)
    replacements: dict[Op, list[Op]] = {}
    for number, members in enumerate(run for group in finder.groups for run in finder.runs_in(group)):
        is_load, builder = members[0].op.name == "load", Builder(Region())
        replacements |= {member.op: [] for member in members}
        replacements[members[0 if is_load else -1].op] = builder.region.ops
        _load_run(builder, members, number) if is_load else _write_run(builder, members)
    for region in [function.body, *(inner for op in function.body.walk() for inner in op.regions)]:
        region.ops = [new for op in region.ops for new in replacements.get(op, [op])]


def _size(op: Op) -> int:
    return (op.result if op.name == "load" else op.operands[3]).type.itemsize


def _changes_global_memory(op: Op) -> bool:
    if is_access(op) and op.attrs.get("order", "relaxed") == "relaxed":
        return op.name != "load" and op.operands[1].type is GLOBAL
    return TRAITS[op.name].memory in (Memory.WRITES, Memory.CLOBBERS)


class _Finder:
    def __init__(self, function: Function, facts: LaunchFacts) -> None:
        self.facts, self.indices, self.open = facts, Indices(), Scoped()
        self.groups: list[list[_Member]] = []
        self.positions = itertools.count()
        self.epoch = 0  # Counts what may have changed memory.
        self.used = {value for op in function.body.walk() for value in op.operands}

    def place(self, op: Op) -> tuple[Any, int] | None:
        """What accesses that may be merged have in common, and the constant in this one's index."""
        pointer = op.operands[1]
        is_known = self.facts.is_argument(pointer) or (pointer.op and pointer.op.name == "workspace_at")
        if not is_known or "beyond" in op.attrs or predicate_of(op).constant is False:
            return None
        total = self.indices.sum_of(op.operands[2])
        chunk = total.offset * _size(op) // WIDEST
        key = op.name, pointer, _size(op), identity(predicate_of(op)), frozenset(total.terms.items()), chunk
        return key, total.offset

    def loads(self, region: Region) -> None:
        """A load joins an earlier one that always runs before it, even from inside a branch."""
        mark = self.open.mark()
        for op in region.ops:
            position = next(self.positions)
            if op.name == "load" and (found := self.place(op)):
                key = found[0], None if "read_only" in op.attrs else self.epoch, self.open.get("loop")
                if key not in self.open or position - self.open[key][0].position > _FARTHEST:
                    self.groups.append([])
                    self.open.put(key, self.groups[-1])
                self.open[key].append(_Member(op, found[1], position))
            self.epoch += _changes_global_memory(op)
            for inner in op.regions:
                outside = self.open.mark()
                if op.name in ("for", "loop"):
                    self.open.put("loop", op)
                self.loads(inner)
                self.open.undo(outside)
        self.open.undo(mark)

    def is_plain_write(self, op: Op) -> bool:
        if op.name != "atomic" or "vector_red" not in self.facts.target.intrinsics or op.result in self.used:
            return op.name == "store"
        return (op.result.type, *map(op.attrs.get, ("kind", "order", "scope"))) == (f32, "add", "relaxed", "grid")

    def writes(self, region: Region) -> None:
        """A write joins the last, if nothing between them could tell that it is put off."""
        last = None
        for op in region.ops:
            for inner in op.regions:
                self.writes(inner)
            if self.is_plain_write(op) and (found := self.place(op)):
                self.groups += [[]] * (found[0] != last)
                self.groups[-1].append(_Member(op, found[1], 0))
                last = found[0]
            elif not is_pure(op) and ("read_only" not in op.attrs or can_fail(op)):
                last = None

    def runs_in(self, group: list[_Member]) -> list[list[_Member]]:
        first = group[0].op
        for width in [size // _size(first) for size in (WIDEST, 8, 4) if size > _size(first) and len(group) > 1]:
            chunks = dict.fromkeys(member.offset // width for member in group)
            pieces = [[member for member in group if member.offset // width == at] for at in chunks]
            if first.name == "load":
                runs = [piece for piece in pieces if _width(piece) * _size(first) >= 4 and _width(piece) > 1]
            else:  # Writes to one element must stay in order.
                is_distinct = len({member.offset for member in group}) == len(group)
                runs = [piece for piece in pieces if len(piece) == width and is_distinct]
            if runs and max(map(_width, runs)) == width and self.is_aligned(first, width):
                return runs
        return []

    def is_aligned(self, op: Op, width: int) -> bool:
        tests = tests_of_multiple(self.indices.sum_of(op.operands[2]), width, self.facts)
        if tests is not None and op.operands[1].op is None:
            tests.append(self.facts.is_aligned(op.operands[1], width * _size(op)))
        return tests is not None and (not tests or self.facts.holds(all_of(dict.fromkeys(tests))))


def _width(members: list[_Member]) -> int:
    """The elements in the least aligned run that holds them all."""
    return 1 << max((member.offset ^ members[0].offset).bit_length() for member in members)


def _start(builder: Builder, member: _Member, width: int) -> Value:
    return builder.pure("sub", member.op.operands[2], constant(member.offset % width, i64))


def _as_part(op: Op, start: Value, position: int, width: int) -> None:
    op.operands[2] = start
    op.attrs |= {"beyond": position, "align": _size(op) * math.gcd(position, width)}


def _load_run(builder: Builder, members: list[_Member], number: int) -> None:
    """What lies between the wanted elements is read too, which is safe, since an aligned run is all in one page."""
    width, site = _width(members), members[0].op.attrs["site"]
    start = _start(builder, members[0], width)
    for op, offset, _ in sorted(members, key=lambda member: member.offset):
        _as_part(op, start, offset % width, width)
        op.attrs |= {"site": site, "run": (number, width * _size(op))}
        builder.append(op)
        site = 0


def _write_run(builder: Builder, members: list[_Member]) -> None:
    first, width = members[0].op, len(members)
    start, (predicate, pointer) = _start(builder, members[-1], width), first.operands[:2]
    ops = [member.op for member in sorted(members, key=lambda member: member.offset)]
    if first.name == "atomic":
        words = [op.operands[3] for op in ops]
        red = Op("red", [predicate, pointer, start, *words], element=f32, site=first.attrs["site"])
        if all("is_private" in op.attrs for op in ops):
            red.attrs["is_private"] = True
        builder.append(red, first.location)
        return
    if predicate.constant is not True:
        if can_fail(first):
            builder.append(Op("require", [predicate], site=first.attrs["site"]), first.location)
        builder = Builder(builder.append(Op("if", [predicate], regions=2), first.location).body)
    for position, op in enumerate(ops):
        _as_part(op, start, position, width)
        op.operands[0] = constant(True, bool_)
        builder.append(op)
