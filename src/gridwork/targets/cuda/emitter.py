"""One thread's code. Structured control flow becomes branches, and results pass through slots that LLVM removes."""

from __future__ import annotations

import collections
import math
from typing import Any

from gridwork.core.plan import HOLD, HOLD_WORD, MOST_HOLD_NANOSECONDS, TENSOR_MAP_BYTES
from gridwork.core.target import Options
from gridwork.ir.nodes import CONSTANT, LOCAL, SHARED, Function, Op, PointerType, Region, Value
from gridwork.ir.ops import TERMINATORS, carried_values, initial_values
from gridwork.passes.analyses.uniformity import BLOCK, Uniformity
from gridwork.targets.cuda import collectives, combined_adds, instructions, warp_sums
from gridwork.targets.cuda.line_table import LineTable
from gridwork.targets.llvm import records
from gridwork.targets.llvm.arithmetic import Arithmetic
from gridwork.targets.llvm.text import LIKELY, UNLIKELY, Code, Operand, literal, scalar_type

_NO_FAULT = Operand("i32", "0")
# Keeps the kernel open until `runtime/cuda/watcher.py` has seen the record, and says so if it gives up.
_HOLD = f"""{{
.reg .pred held, waits; .reg .u32 word, start, now;
fence.sc.sys;
mov.u32 start, %globaltimer_lo;
HOLD:
ld.volatile.global.u32 word, [$0+{8 * HOLD_WORD}];
mov.u32 now, %globaltimer_lo;
sub.u32 now, now, start;
setp.eq.u32 held, word, {HOLD};
setp.lt.and.u32 waits, now, {MOST_HOLD_NANOSECONDS}, held;
@waits bra HOLD;
@held st.volatile.global.u32 [$0+{8 * HOLD_WORD}], 0;
}}"""


def llvm_type(type: Any) -> str:
    if isinstance(type, PointerType):
        return "ptr" if type in (LOCAL, CONSTANT) else f"ptr addrspace({3 if type is SHARED else 1})"
    return scalar_type(type)


class Emitter:
    def __init__(self, function: Function, options: Options) -> None:
        self.function = function
        self.options = options
        self.code = Code()
        self.lines = LineTable(self.code)
        self.math = Arithmetic(self.code, trusts_ranges=True)
        self.values: dict[Value, Operand] = {}
        self.slots: dict[Value, Operand] = {}
        self.labels: dict[Op, str] = {}
        self.runs: dict[int, Operand] = {}  # The words of each wide load.
        self.used = {value for op in function.body.walk() for value in op.operands}
        self.combined_adds = combined_adds.find(function)
        self.bank_used = 0  # Bytes of the constant bank.
        self.fault = self.code.alloca("i32")  # The first site that failed.
        names = [op.name for op in function.body.walk()]
        self.shared_alignment = max(op.attrs.get("needs_alignment", 128) for op in function.body.walk())
        self.exits_early = names.count("exit") > (function.body.ops[-1].name == "exit")
        self.uniformity = Uniformity(function) if "barrier" in names else None
        may_lack_lanes = any(op.name == "shuffle" and "is_whole" not in op.attrs for op in function.body.walk())
        self.running_lanes = collectives.ballot(self.code, Operand("i1", "true")) if may_lack_lanes else None

    def module(self) -> str:
        code, parameters = self.code, []
        for index, value in enumerate(self.function.body.params):
            self.values[value] = Operand(llvm_type(value.type), f"%p{index}")
            bounds = " range(i64 0, 72057594037927937)" if value in self.function.extents else ""
            parameters.append(f"{llvm_type(value.type)} noundef{bounds} %p{index}")
        code.store(_NO_FAULT, self.fault)
        self.region(self.function.body)
        code.begin("finish")
        self.report_noted_fault()
        code.do("ret void")
        threads = math.prod(self.function.block) if self.function.block else self.options.max_threads
        # Given only the block's size, the assembler would rather spill than hold one block fewer.
        limits: dict[str, Any] = {"maxntid": threads, "maxnreg": self.options.max_registers}
        limits["minctasm"] = self.options.min_blocks or int(bool(self.function.block))
        limits["cluster_dim"] = (self.options.cluster or 1) > 1 and f"{self.options.cluster},1,1"
        attributes = " ".join(f'"nvvm.{name}"="{limit}"' for name, limit in limits.items() if limit)
        by_value = f'ptr byval([{TENSOR_MAP_BYTES} x i8]) align 64 "nvvm.grid_constant"'
        maps = [f"{by_value} %map{number}" for number in range(self.function.map_count)]
        signature = ", ".join(
            [*parameters, str(instructions.WORKSPACE), str(instructions.STATUS), str(instructions.LAUNCH_NUMBER), *maps]
        )
        name = self.function.name
        attributes += self.lines.attach(name)
        return code.function(f"ptx_kernel void @{name}({signature}) convergent nounwind {attributes}")

    def operand(self, value: Value) -> Operand:
        if value.constant is None:
            return self.values[value]
        is_pointer = isinstance(value.type, PointerType)
        return Operand(llvm_type(value.type), "null" if is_pointer else literal(value.constant, value.type))

    def region(self, region: Region, then: str | None = None) -> None:
        groups = collections.defaultdict[int, list[Op]](list)
        for op in region.ops:
            if "group" in op.attrs:
                groups[op.attrs["group"][0]].append(op)
        for op in region.ops:
            self.lines.mark(op.location)
            if "group" in op.attrs:
                if op is (group := groups[op.attrs["group"][0]])[-1]:
                    warp_sums.add_group(self, group)
                continue
            if op.regions or op.name in TERMINATORS:
                getattr(self, f"on_{op.name}")(op)
                continue
            operands = [self.operand(value) for value in op.operands]
            rule = instructions.RULES.get(op.name)
            results = rule(self, op, *operands) if rule else self.math.apply(op, operands)
            self.values.update(zip(op.results, results if isinstance(results, list) else [results], strict=False))
        if then and not region.terminated:
            self.code.jump(then)

    def is_aligned(self, barrier: Op) -> bool:
        """Whether every thread of the block reaches this barrier together."""
        return not self.exits_early and self.uniformity is not None and self.uniformity.of_control(barrier) <= BLOCK

    # Faults.

    def note_fault(self, predicate: Operand, site: int) -> None:
        code = self.code
        noted = code.load("i32", self.fault)
        keep = code.binary("or", predicate, code.compare("icmp ne", noted, _NO_FAULT))
        code.store(code.select(keep, noted, Operand("i32", str(site))), self.fault)

    def has_faulted(self) -> Operand:
        return self.code.compare("icmp ne", self.code.load("i32", self.fault), _NO_FAULT)

    def record(self, site: Operand, values: list[Operand]) -> list[Operand]:
        return [instructions.LAUNCH_NUMBER, site, *self._registers("ctaid", "tid"), *values]

    def _registers(self, *names: str) -> list[Operand]:
        # As assembly, so that they are read here, and hold no registers through the rest of the kernel.
        texts = [f"mov.u32 $0, %{name}.{axis};" for name in names for axis in "xyz"]
        return [instructions.assembly(self.code, "i32", text) for text in texts]

    def report(self, site: Operand, values: list[Operand]) -> None:
        records.report_fault(self.code, instructions.STATUS, lambda: self.record(site, values), self._hold)

    def print(self, site: Operand, values: list[Operand]) -> None:
        records.print_line(self.code, instructions.STATUS, self.record(site, values))

    def report_noted_fault(self) -> None:
        site = self.code.load("i32", self.fault)
        parameters = [self.values[value] for value in self.function.reported]
        with self.code.only_if(self.has_faulted(), UNLIKELY):
            records.report_fault(
                self.code,
                instructions.STATUS,
                lambda: self.record(site, [*self._registers("nctaid", "ntid"), *parameters]),
                self._hold,
            )

    def _hold(self, record: Operand) -> None:
        instructions.assembly(self.code, [], _HOLD, record)

    # Control flow.

    def _make_slots(self, values: list[Value]) -> None:
        self.slots.update((value, self.code.alloca(llvm_type(value.type))) for value in values)

    def _send(self, sources: list[Value], receivers: list[Value]) -> None:
        for source, receiver in zip(sources, receivers, strict=True):
            self.code.store(self.operand(source), self.slots[receiver])

    def _receive(self, receivers: list[Value]) -> None:
        self.values.update((value, self.code.load(llvm_type(value.type), self.slots[value])) for value in receivers)

    def on_if(self, op: Op) -> None:
        code = self.code
        *arms, end = (code.fresh(stem) for stem in ("then", "else", "end"))
        code.branch(self.operand(op.operands[0]), arms[0], arms[1], LIKELY if "is_likely" in op.attrs else "")
        for label, region in zip(arms, op.regions, strict=True):
            code.begin(label)
            self.region(region, then=end)
        code.begin(end)

    def on_block(self, op: Op) -> None:
        self.labels[op] = self.code.fresh("end")
        self._make_slots(op.results)
        self.region(op.body)
        self.code.begin(self.labels[op])
        self._receive(op.results)

    def on_leave(self, op: Op) -> None:
        self._send(op.operands, op.target.results)
        self.code.jump(self.labels[op.target])

    def _enter_loop(self, op: Op, initial: list[Value]) -> None:
        self.labels[op] = self.code.fresh("loop")
        self._make_slots(op.body.params)
        self._send(initial, op.body.params)
        self.code.jump(self.labels[op])
        self.code.begin(self.labels[op])
        self._receive(op.body.params)

    def on_loop(self, op: Op) -> None:
        self._enter_loop(op, op.operands)
        self.region(op.body)
        self.code.begin(self.code.fresh("never"))

    def on_for(self, op: Op) -> None:
        code, end = self.code, self.code.fresh("end")
        self._enter_loop(op, [op.operands[0], *initial_values(op)])
        code.jump_unless(code.compare("icmp slt", self.values[op.body.params[0]], self.operand(op.operands[1])), end)
        self.region(op.body)
        code.begin(end)
        self.values.update(zip(op.results, map(self.operand, carried_values(op)), strict=False))

    def on_repeat(self, op: Op) -> None:
        loop = op.target
        self.lines.mark(loop.location)
        self._send(op.operands, carried_values(loop))
        if loop.name == "for":
            counter = loop.body.params[0]
            following = self.code.binary("add nsw", self.values[counter], self.operand(loop.operands[2]))
            self.code.store(following, self.slots[counter])
        self.code.jump(self.labels[loop], self.code.unroll_hint(loop.attrs.get("unroll")))

    def on_exit(self, op: Op) -> None:
        if "has_failed" in op.attrs:  # Its own way out. To join the others, it would have to leave each loop in turn.
            self.report_noted_fault()
            instructions.assembly(self.code, [], f"exit; // {self.code.label}")
            self.code.do("unreachable")
        else:
            self.code.jump("finish")

    def on_unreachable(self, op: Op) -> None:
        self.code.do("unreachable")
