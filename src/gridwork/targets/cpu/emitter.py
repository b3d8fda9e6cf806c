"""A warp's control flow: jumps where its lanes agree, and masks where they may not.

Lanes that leave a region early wait at its end. Whenever no lane is running, control goes to the innermost place
where some may be waiting.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from gridwork.core import plan
from gridwork.core.dtypes import bool_
from gridwork.core.target import WARP_SIZE
from gridwork.ir.nodes import Function, Op, Region, Value
from gridwork.ir.ops import carried_values, initial_values
from gridwork.targets.cpu import access_groups, masks, operations, prefetching, rows, serial, single_thread_simd
from gridwork.targets.cpu.frame import RESUME_AT, Variable
from gridwork.targets.cpu.interiors import with_interiors
from gridwork.targets.cpu.masks import ALL, NONE
from gridwork.targets.cpu.regrouping import regrouped
from gridwork.targets.cpu.warp import Warp, element_type
from gridwork.targets.llvm.text import LIKELY, Operand, word

DONE, AT_BARRIER, SPINNING = 0, 1, 2  # What a call of the warp's function returns.
_SHORT_LOOP = 4096  # Iterations that need not look for Ctrl-C.


@dataclass
class _Join:
    """Where lanes come together again. `lanes` says which, unless they are all those that went in."""

    label: str
    lanes: Variable | None


def emit_warp(function: Function, features: set[str], is_brief: bool = False) -> Warp:
    function = regrouped(function)
    warp = Warp(function if is_brief else with_interiors(function), features, is_brief)
    _Emitter(warp).run()
    return warp


class _Emitter:
    def __init__(self, warp: Warp) -> None:
        self.warp, self.code, self.frame, self.lanes = warp, warp.code, warp.frame, warp.lanes
        self.skip_labels = ["finish"]
        self.joins: dict[Op, _Join] = {}
        self.heads: dict[Op, _Join] = {}
        self.variables: dict[Value, list[Variable]] = {}

    def run(self) -> None:
        warp, code = self.warp, self.code
        warp.suspends = self._may_suspend(warp.function.body)
        for index, value in enumerate(warp.function.body.params):
            warp.define(value, operations.job_word(code, plan.JOB_PARAMETERS + index, element_type(value.type)))
        code.store(word(0), warp.fault)
        if warp.function.block is None:
            before = code.binary("mul", Operand("i64", "%warp"), word(WARP_SIZE))
            left = code.binary("sub", operations.block_threads(code), before)
            bits = code.binary("shl", word(1), code.call("i64", "llvm.umin", left, word(WARP_SIZE)))
            warp.active = code.convert("trunc", code.binary("sub", bits, word(1)), "i32")
        elif spare := -math.prod(warp.block) % WARP_SIZE:
            is_last = code.compare("icmp eq", Operand("i64", "%warp"), word(warp.count - 1))
            warp.active = code.select(is_last, Operand("i32", str((1 << WARP_SIZE - spare) - 1)), ALL)
        self.region(warp.function.body)
        code.begin("finish")
        operations.report_noted_fault(warp)
        code.jump("stop")
        code.begin("stop")
        if warp.suspends:
            code.store(Operand("i32", "-1"), self.frame.at(RESUME_AT))
        code.do(f"ret i32 {DONE}")
        self.frame.place_variables()

    def region(self, region: Region) -> bool:
        """Give whether control falls out of its end."""
        ops = rows.merge(region.ops, self.warp)
        for op in ops if self.warp.is_brief else access_groups.group(ops, self.lanes):
            if isinstance(op, access_groups.AccessGroup):
                self._access_group(op)
            elif method := getattr(self, f"on_{op.name}", None):
                method(op)
            else:
                operations.emit(self.warp, op)
        return not region.terminated

    def _access_group(self, accesses: access_groups.AccessGroup) -> None:
        """Emit it twice: with no masks, for a whole warp that is in bounds, and with them for the rest."""
        code, warp, entered = self.code, self.warp, self.warp.kept_active()
        for op in accesses.early:
            operations.emit(warp, op)
        is_whole = masks.is_full(code, warp.active)
        for predicate in dict.fromkeys(accesses.predicates):
            is_whole = masks.both(code, is_whole, warp.mask(predicate).surely(True))
        results = [value for value in accesses.results(warp.used) if not self.lanes.of(value).fixed]
        self._declare(results)

        def emit(ops: Any, is_rare: bool) -> None:
            warp.active, warp.is_rare = entered if is_rare else ALL, is_rare
            for op in ops:
                operations.emit(warp, op)
            for value in results:
                self._send(value, value)
            warp.active, warp.is_rare = entered, False

        code.either(is_whole, lambda: emit(accesses.unpredicated(), False), lambda: emit(accesses.ops, True), LIKELY)
        self._receive(results)
        for value in results:
            warp.lazy.pop(value, None)

    # Suspension.

    def _may_suspend(self, region: Region) -> bool:
        return any(map(self._suspends_at, region.walk()))

    def _suspends_at(self, op: Op) -> bool:
        waits = (op.name == "barrier" and op.attrs["scope"] == "block") or op in self.warp.spinning
        return (waits and self.warp.count > 1) or self.warp.spinning.get(op, False)

    def suspend(self, status: int) -> None:
        self.warp.resume_labels.append(label := self.code.fresh("resume"))
        self.code.store(Operand("i32", str(len(self.warp.resume_labels))), self.frame.at(RESUME_AT))
        self.code.do(f"ret i32 {status}")
        self.code.begin(label)
        self.frame.epoch += 1

    def on_barrier(self, op: Op) -> None:
        if self._suspends_at(op):
            self.suspend(AT_BARRIER)

    # Joins.

    def _new_join(self, op: Op) -> _Join:
        return _Join(self.code.fresh("join"), self.frame.variable(NONE) if op in self.lanes.shrinking else None)

    def _arrive(self, join: _Join, bits: Operand) -> None:
        if join.lanes:
            join.lanes.set(self.code.binary("or", join.lanes.get(), bits))

    @contextmanager
    def _joining(self, join: _Join) -> Iterator[None]:
        entered = self.warp.kept_active()
        yield
        self.code.begin(join.label)
        if join.lanes:
            self._go_on(join.lanes.get())
        else:
            self.warp.active = entered

    def _go_on(self, bits: Operand) -> None:
        self.code.jump_unless(masks.is_any(self.code, bits), self.skip_labels[-1])
        self.warp.active = bits

    @contextmanager
    def _lanes_wait_at(self, label: str, may_wait: bool = True) -> Iterator[None]:
        self.skip_labels.append(label if may_wait else self.skip_labels[-1])
        yield
        self.skip_labels.pop()

    def _declare(self, receivers: list[Value]) -> None:
        for value in receivers:
            self.variables[value] = [self.frame.variable(zero) for zero in self.warp.zero_parts(value)]

    def _send(self, source: Value, receiver: Value, only: Operand = ALL) -> None:
        parts = self.warp.parts(source, self.lanes.of(receiver))
        for variable, part in zip(self.variables[receiver], parts, strict=True):
            variable.set(part if only == ALL else self.warp.blend(only, part, variable.get()))

    def _receive(self, receivers: list[Value]) -> None:
        for value in receivers:
            self.warp.define(value, *(variable.get() for variable in self.variables[value]))

    # Branches.

    def on_if(self, op: Op) -> None:
        if op not in self.lanes.divergent:
            self._uniform_if(op)
            return
        code, warp = self.code, self.warp
        bits, active = warp.bits(op.operands[0]), warp.active
        arms = [masks.both(code, active, bits), masks.without(code, active, bits)]
        for index, region in enumerate(op.regions):
            # A bare `break` or `return` is cheaper to do in no lanes than to branch around.
            bare = ("leave",) if warp.single_thread else ("leave", "exit")
            if len(region.ops) == 1 and region.ops[0].name in bare and not op.regions[1 - index].ops:
                self._park(region.ops[0], arms[index])
                self._go_on(arms[1 - index])
                return
        kept, join = [self.frame.keep(arm) for arm in arms], self._new_join(op)
        with self._joining(join):
            for lanes, region, end in zip(kept, op.regions, (code.fresh("else"), join.label), strict=True):
                warp.active = lanes
                with self._lanes_wait_at(end):
                    if region.ops:
                        self._go_on(warp.active)
                    if self.region(region):
                        self._arrive(join, warp.active)
                        code.jump(end)
                if end != join.label:
                    code.begin(end)

    def _uniform_if(self, op: Op) -> None:
        code, warp, condition = self.code, self.warp, op.operands[0]
        if self.lanes.of(condition).is_uniform:
            flag = warp.scalar(condition)
        else:
            flag = code.compare("icmp eq", masks.without(code, warp.active, warp.bits(condition)), NONE)
        labels, entered, join = [code.fresh("then"), code.fresh("else")], warp.kept_active(), self._new_join(op)
        code.branch(flag, labels[0], labels[1], LIKELY if "shortcut" in op.attrs else "")
        with self._joining(join):
            for label, region in zip(labels, op.regions, strict=True):
                code.begin(label)
                warp.active = entered
                if self.region(region):
                    self._arrive(join, warp.active)
                    code.jump(join.label)

    def on_block(self, op: Op) -> None:
        self.joins[op] = join = self._new_join(op)
        self._declare(op.results)
        with self._joining(join), self._lanes_wait_at(join.label, op in self.lanes.divergent):
            self.region(op.body)
        self._receive(op.results)

    def _park(self, jump: Op, bits: Operand) -> None:
        if jump.name == "leave":
            block = jump.target
            for index, (source, result) in enumerate(zip(jump.operands, block.results, strict=True)):
                self._send(source, result, bits if self.lanes.is_blended(block, index) else ALL)
            self._arrive(self.joins[block], bits)

    def on_leave(self, op: Op) -> None:
        self._park(op, self.warp.active)
        self.code.jump(self.skip_labels[-1] if op.target in self.lanes.divergent else self.joins[op.target].label)

    def on_exit(self, op: Op) -> None:
        self.code.jump(self.warp.single_thread.ended if self.warp.single_thread else self.skip_labels[-1])

    def on_unreachable(self, op: Op) -> None:
        self.code.do("unreachable")

    # Loops.

    def _enter_loop(self, op: Op, initial: list[Value]) -> None:
        self._declare(op.body.params)
        for source, receiver in zip(initial, op.body.params, strict=True):
            self._send(source, receiver)
        changes = op in self.lanes.shrinking or op in self.lanes.divergent
        self.heads[op] = head = _Join(
            self.code.fresh("loop"), self.frame.variable(self.warp.active) if changes else None
        )
        self.code.jump(head.label)
        self.code.begin(head.label)
        if self.warp.suspends and (self._suspends_at(op) or self._may_suspend(op.body)):
            self.frame.epoch += 1
        if head.lanes:
            self.warp.active = head.lanes.get()
        self._receive(op.body.params)

    def on_loop(self, op: Op) -> None:
        code, warp = self.code, self.warp
        self._enter_loop(op, op.operands)
        is_plain = not (warp.is_brief or warp.single_thread or warp.lone_lane or self._may_suspend(op.body))
        if is_plain and op not in warp.spinning and (few := serial.most_lanes_for_serial(op, self.lanes)):
            running, many = code.call("i32", "llvm.ctpop", warp.active), code.fresh("many")
            code.jump_unless(code.compare("icmp ule", running, Operand("i32", str(few))), many)
            self.on_leave(serial.finish_serially(warp, op, lambda block: _Emitter(warp).on_block(block)))
            code.begin(many)
        self.region(op.body)
        self.code.begin(self.code.fresh("never"))

    def _single_thread_simd(self, op: Op) -> None:
        def emit_body() -> None:
            body, inner = Region(), _Emitter(self.warp)
            body.ops = [step for step in op.body.ops if step.name != "repeat"]
            inner.skip_labels = [end := self.code.fresh("end")]
            if inner.region(body):
                self.code.jump(end)
            self.code.begin(end)

        running = single_thread_simd.run_each_thread(self.warp, op, emit_body)
        if op in self.lanes.shrinking:
            self._go_on(running)

    def on_for(self, op: Op) -> None:
        if "lanes" in op.attrs:
            self._single_thread_simd(op)
            return
        if serial.is_better_serial(op, self.lanes):
            serial.run_serially(self.warp, op, lambda: _Emitter(self.warp).on_for(op))
            return
        code, warp, join = self.code, self.warp, self._new_join(op)
        is_divergent = op in self.lanes.divergent
        self._declare(op.results)
        with self._joining(join), self._lanes_wait_at(join.label, is_divergent):
            self._enter_loop(op, [op.operands[0], *initial_values(op)])
            test = Op("lt", [op.body.params[0], op.operands[1]], [bool_])
            if is_divergent:
                going, active = masks.quick_bits(code, operations.comparison(warp, test)), warp.active
                self._finish(op, join, masks.without(code, active, going), blend=True)
                self._go_on(masks.both(code, active, going))
            else:
                body, done = code.fresh("body"), code.fresh("done")
                code.branch(warp.scalars.apply(test, [warp.scalar(value) for value in test.operands]), body, done)
                code.begin(done)
                self._finish(op, join, warp.active, blend=False)
                code.jump(join.label)
                code.begin(body)
            prefetching.ahead_of_loop(warp, op)
            outer, warp.loop = warp.loop, None if warp.single_thread else op
            self.region(op.body)
            warp.loop = outer
        self._receive(op.results)

    def _finish(self, loop: Op, join: _Join, bits: Operand, blend: bool) -> None:
        for carried, result in zip(carried_values(loop), loop.results, strict=True):
            self._send(carried, result, bits if blend else ALL)
        self._arrive(join, bits)

    def on_repeat(self, op: Op) -> None:
        code, warp, loop = self.code, self.warp, op.target
        for source, receiver in zip(op.operands, carried_values(loop), strict=True):
            self._send(source, receiver)
        if loop.name == "for":
            counter, step = loop.body.params[0], loop.operands[2]
            read = warp.vector if self.lanes.of(counter).is_varying else warp.scalar
            flags = " nsw" if self.lanes.of(counter).is_uniform else ""
            self.variables[counter][0].set(code.binary(f"add{flags}", read(counter), read(step)))
        head = self.heads[loop]
        if head.lanes:
            head.lanes.set(warp.active)
        if self._suspends_at(loop):
            warp.yields = True
            self.suspend(SPINNING)
        if not _is_short(loop):
            stop = code.emit("i64", "load volatile i64, ptr %stop_flag")
            code.jump_unless(code.compare("icmp eq", stop, word(0)), "stop", LIKELY)
        code.jump(head.label, code.unroll_hint(loop.attrs.get("unroll")))


def _is_short(loop: Op) -> bool:
    return _most_iterations(loop) <= _SHORT_LOOP


def _most_iterations(loop: Op) -> float:
    """A bound on how often this loop's body, or one nested in it, runs."""
    if loop.name != "for" or not (counted := loop.body.params[0].bounds):
        return math.inf
    inner = (_most_iterations(op) for op in _outermost_loops(loop.body))
    return max((counted[1] - counted[0]) // (loop.operands[2].constant or 1) + 1, 1) * max(inner, default=1)


def _outermost_loops(region: Region) -> Iterator[Op]:
    for op in region.ops:
        if op.name in ("for", "loop"):
            yield op
        else:
            for inner in op.regions:
                yield from _outermost_loops(inner)
