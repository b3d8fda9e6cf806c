"""A group of floats' atomic adds, summed first over each run of neighbouring lanes that have the same address.

Memory takes the adds to one address one at a time. The lanes compare addresses as they run, so
`passes/optimise/group_adds.py` decides only where that is worth the while.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

from gridwork.core.dtypes import i32
from gridwork.core.target import WARP_SIZE
from gridwork.ir.nodes import SHARED, Op
from gridwork.ir.ops import can_fail
from gridwork.targets.cuda import collectives, instructions
from gridwork.targets.llvm.text import FALSE, TRUE, Operand

if TYPE_CHECKING:
    from gridwork.targets.cuda.emitter import Emitter

_ZERO, _ONE, _ALL = (Operand("i32", str(number)) for number in (0, 1, -1))


class _Field(NamedTuple):
    value: Operand
    offset: Operand  # In elements, from the first add's address.
    is_mine: Operand  # Where lanes have the same sum, whether this is the one to add it.


def add_group(emitter: Emitter, ops: list[Op]) -> None:
    predicate = emitter.operand(ops[0].operands[0])
    for op in filter(can_fail, ops):
        emitter.note_fault(predicate, op.attrs["site"])
    emitter.code.either(predicate, _Group(emitter, ops).emit, lambda: None)


class _Group:
    def __init__(self, emitter: Emitter, ops: list[Op]) -> None:
        self.emitter, self.code, self.ops = emitter, emitter.code, ops
        self.values = [emitter.operand(value) for op in ops for value in op.operands[3:]]
        self.type = self.values[0].type

    def emit(self) -> None:
        """A whole warp has its own code, since the assembler tests a mask that is not constant at each use."""
        code = self.code
        running = instructions.assembly(code, "i32", "activemask.b32 $0;", convergent=True)
        code.either(code.compare("icmp eq", running, _ALL), lambda: self._among(_ALL), lambda: self._among(running))

    def _among(self, running: Operand) -> None:
        code, has_work = self.code, TRUE
        if all("is_private" in op.attrs for op in self.ops):  # Most of a gradient's adds may be of zero.
            tests = (code.compare("fcmp une", value, Operand(self.type, "0.0")) for value in self.values)
            has_work = functools.reduce(functools.partial(code.binary, "or"), tests)
        working = running if has_work == TRUE else collectives.ballot(code, has_work, running)
        with code.only_if(code.compare("icmp ne", working, _ZERO)):
            below = code.binary("and", running, self._lanes("lt"))
            previous = code.binary("sub", Operand("i32", "31"), code.call("i32", "llvm.ctlz", below, "i1 false"))
            key = self._key()
            differs = code.compare("icmp ne", key, collectives.shuffle(code, key, "idx", previous, running))
            heads = collectives.ballot(code, code.binary("or", differs, code.compare("icmp eq", below, _ZERO)), running)
            is_one_run = code.compare("icmp eq", heads, _ONE) if running == _ALL else FALSE
            code.either(is_one_run, self._by_the_warp, lambda: self._by_runs(running, heads, working, has_work))

    def _lanes(self, side: str) -> Operand:
        return self.code.call("i32", f"llvm.nvvm.read.ptx.sreg.lanemask.{side}")

    def _key(self) -> Operand:
        """What differs between lanes just where the address does."""
        pointer, index = self.ops[0].operands[1:3]
        if index.op and index.op.name == "add" and index.op.operands[1].constant is not None:
            index = index.op.operands[0]
        if pointer.op is None and index.op and index.op.name == "cast" and index.op.operands[0].type is i32:
            return self.emitter.operand(index.op.operands[0])
        return self.code.convert("ptrtoint", self._address(self.ops[0]), "i32" if pointer.type is SHARED else "i64")

    def _address(self, op: Op) -> Operand:
        pointer, index = map(self.emitter.operand, op.operands[1:3])
        return instructions.address_in(self.emitter, op, pointer, self.type, index)

    def _by_the_warp(self) -> None:
        """At each step a lane hands half of its fields to its partner, so it ends with the total of one."""
        code, first = self.code, self.ops[0].attrs["group"][1]
        offsets = [op.attrs["group"][1] - first + at for op in self.ops for at in range(len(op.operands[3:]))]
        fields = [_Field(x, Operand("i64", str(at)), TRUE) for x, at in zip(self.values, offsets, strict=True)]
        lane = code.call("i32", "llvm.nvvm.read.ptx.sreg.laneid")
        for distance in (Operand("i32", str(WARP_SIZE >> step)) for step in range(1, 6)):
            is_lower = code.compare("icmp eq", code.binary("and", lane, distance), _ZERO)
            pairs, fields = [fields[at : at + 2] for at in range(0, len(fields), 2)], []
            for pair in pairs:
                kept = _Field(*(code.select(is_lower, a, b) for a, b in zip(pair[0], pair[-1], strict=True)))
                sent = code.select(is_lower, pair[-1].value, pair[0].value)
                total = code.binary("fadd", kept.value, collectives.shuffle(code, sent, "bfly", distance, _ALL))
                is_mine = kept.is_mine if pair[1:] else code.binary("and", kept.is_mine, is_lower)
                fields.append(_Field(total, kept.offset, is_mine))
        ((total, offset, is_mine),) = fields
        with code.only_if(is_mine):
            self._add(self.ops[0], code.element(self._address(self.ops[0]), self.type, offset), [total])

    def _by_runs(self, running: Operand, heads: Operand, working: Operand, has_work: Operand) -> None:
        """The first lane with work in each run adds that run's totals."""
        code, slots = self.code, [self.code.alloca(self.type) for _ in self.values]
        for value, slot in zip(self.values, slots, strict=True):
            code.store(value, slot)
        with code.only_if(code.compare("icmp ne", heads, running)):
            self._sum_runs(slots, running, heads, working)
        before = code.binary("and", working, self._lanes("lt")), code.binary("and", heads, self._lanes("le"))
        to_worker, to_head = (code.call("i32", "llvm.ctlz", bits, "i1 false") for bits in before)
        with code.only_if(code.binary("and", has_work, code.compare("icmp ugt", to_worker, to_head))):
            totals = (code.load(self.type, slot) for slot in slots)
            for op in self.ops:
                self._add(op, self._address(op), [next(totals) for _ in op.operands[3:]])

    def _sum_runs(self, slots: list[Operand], running: Operand, heads: Operand, working: Operand) -> None:
        """Each lane adds the sums of the next one with work in its run, and then looks twice as far ahead."""
        code, none, link = self.code, Operand("i32", str(WARP_SIZE)), self.code.alloca("i32")
        after = (code.binary("and", bits, self._lanes("gt")) for bits in (working, heads))
        worker, head = (code.call("i32", "llvm.cttz", bits, "i1 false") for bits in after)
        code.store(code.select(code.compare("icmp ult", worker, head), worker, none), link)
        again, end = code.fresh("round"), code.fresh("end")
        code.jump(again)
        code.begin(again)
        has_next = code.compare("icmp ne", following := code.load("i32", link), none)
        code.jump_unless(code.call("i1", "llvm.nvvm.vote.any.sync", running, has_next), end)
        source = code.select(has_next, following, code.call("i32", "llvm.nvvm.read.ptx.sreg.laneid"))
        for slot in slots:
            own = code.load(self.type, slot)
            total = code.binary("fadd", own, collectives.shuffle(code, own, "idx", source, running))
            code.store(code.select(has_next, total, own), slot)
        code.store(collectives.shuffle(code, following, "idx", source, running), link)
        code.jump(again, code.unroll_hint(1))
        code.begin(end)

    def _add(self, op: Op, address: Operand, values: list[Operand]) -> None:
        instructions.reduce_into(self.code, op, address, values, op.operands[3].type)
