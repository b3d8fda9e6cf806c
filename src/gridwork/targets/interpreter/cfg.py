"""Lays a kernel's structured IR out as numbered basic blocks.

The numbers follow the source, so lanes that have parted meet again if the lowest-numbered one always runs first.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gridwork.core import dtypes
from gridwork.core.dtypes import DType, bool_, i64, u8, u16, u32
from gridwork.ir.nodes import SHARED, Function, Op, PointerType, Region, Value, constant, identity
from gridwork.ir.ops import WARP_EXCHANGES, carried_values, initial_values, is_pure, moves_data
from gridwork.passes.analyses.launch_slice import LaunchSlicer

ACCESSES = ("load", "store", "atomic")


class Step(NamedTuple):
    op: Op
    operands: list[Value]
    last_uses: list[Value]


@dataclass(eq=False)
class BasicBlock:
    number: int = -1
    loops: tuple[Op, ...] = ()  # Those around it, outermost first.
    inputs: list[Value] = field(default_factory=list)  # Parameters, and what earlier basic blocks left in registers.
    steps: list[Step] = field(default_factory=list)
    outputs: list[tuple[Value, Value]] = field(default_factory=list)  # (register, value), written last.
    ending: str = "unreachable"  # Or jump, branch, repeat, wait, join or exit.
    cause: Any = None  # The operation that ends it.
    condition: Any = None
    successors: tuple[BasicBlock, ...] = ()
    has_work_ahead: bool = False  # Whether it, or one that it can lead to, touches memory or prints.
    run: Any = None  # Its translation, once it has been reached.


def scope_of(collective: Op) -> str:
    return collective.attrs.get("scope", "warp")


class ControlFlowGraph:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.slicer = LaunchSlicer(function)
        ops = list(function.body.walk())
        self.parts = {op: parts for op in ops if (parts := _plain_accesses(op))}
        self.accesses = [part for parts in self.parts.values() for part in parts]
        self.sites = {op: number for number, op in enumerate(self.accesses, 1)}
        self.allocations = [op for op in ops if op.name in ("shared", "workspace", "local", "table")]
        self.barrier_scopes = {scope_of(op) for op in ops if op.name == "barrier"}
        self.shuffles = any(op.name in WARP_EXCHANGES for op in ops)
        self.releases = any(op.name == "fence" or op.attrs.get("order") in ("release", "acq_rel") for op in ops)
        self.releases |= any(op.name in ("mbarrier_init", "barrier_arrive") for op in ops)
        self._sources = _data_flow(ops)
        self.used = self._needed_by(ops)
        loops = [op for op in ops if op.name in ("for", "loop")]
        self.polling = {loop for loop in loops if any(map(self.observes, loop.body.walk()))}
        self.may_spin = any(loop.name == "loop" or loop in self.polling for loop in loops)
        layout = _Layout(function, self.used)
        self.basic_blocks, self.registers, self.laps = layout.basic_blocks, layout.registers, layout.laps
        self._renamed = layout.renamed
        self.has_collectives = any(basic_block.ending == "wait" for basic_block in self.basic_blocks)
        self.steering = functools.cache(self._steering)
        self.beyond = functools.cache(self._beyond)

    def observes(self, op: Op) -> bool:
        """Whether `op` is an atomic whose result matters, or tests a barrier."""
        if op.name in ("mbarrier_test", "barrier_test"):
            return True
        return op.name == "atomic" and op.attrs["kind"] != "store" and op.result in self.used

    def behind(self, values: Iterable[Value], only: Callable[[Value], bool] = lambda _: True) -> set[Value]:
        """`values`, and what they are computed from by way of values that pass `only`."""
        found, pending = set(), list(values)
        while pending:
            if (value := pending.pop()) not in found and only(value):
                found.add(value)
                pending += self._sources.get(value, ())
        return found

    def _needed_by(self, ops: Iterable[Op]) -> set[Value]:
        roots: list[Value] = []
        for op in ops:
            if op.name == "for":
                roots += [*op.operands[:3], op.body.params[0]]
            elif not is_pure(op) and op.name not in ("loop", "leave", "repeat"):
                roots += op.operands
        return self.behind(roots)

    def _steering(self, loop: Op) -> list[Value]:
        """The values that a loop carries and that can change what it does. A mere count of its turns is not one."""
        inside = [op for op in loop.body.walk() if op.name != "print"]
        needed = self._needed_by([loop, *inside])
        return [value for value in loop.body.params if value in needed]

    def _beyond(self, wait: BasicBlock) -> set[int]:
        """The basic blocks that follow a collective, outside every loop around it."""
        found, pending = set(), [wait]
        while pending:
            if (basic_block := pending.pop()) not in found:
                found.add(basic_block)
                pending += basic_block.successors
        return {
            basic_block.number
            for basic_block in found - {wait}
            if not wait.loops or basic_block.loops[:1] != wait.loops[:1]
        }

    def share_a_loop(self, first: Op, second: Op) -> bool:
        ops = [op for op, parts in self.parts.items() if first in parts or second in parts]
        loops = [
            basic_block.loops[:1] for basic_block in self.basic_blocks for step in basic_block.steps if step.op in ops
        ]
        return bool(loops[0]) and loops[0] == loops[-1]

    def is_same(self, a: Value, b: Value) -> bool:
        """Whether two values are surely equal in any one thread."""
        return identity(self._renamed.get(a, a)) == identity(self._renamed.get(b, b))

    @functools.cached_property
    def access_sizes(self) -> dict[Value, set[int]]:
        """For each argument and allocation, the widths in bytes at which it may be accessed."""
        sizes = defaultdict(set)
        for pointer, size in {(op.operands[1], element_type(op).itemsize) for op in self.accesses}:
            for source in self.behind([pointer], lambda value: isinstance(value.type, PointerType)):
                sizes[source].add(size)
        return dict(sizes)


def _plain_accesses(op: Op) -> list[Op]:
    """The loads, stores and atomics that `op` counts as."""

    def part(name: str, address: list[Value], dtype: DType, **attrs: Any) -> Op:
        value = [Value(dtype)] * (name == "store")
        access = Op(name, [constant(True, bool_), *address, *value], [dtype] * (not value), site=0, **attrs)
        access.location = op.location
        return access

    if op.name in ("ldmatrix", "stmatrix"):
        return [part("load" if op.results else "store", op.operands[1:3], u32)]
    if op.name == "cp_async":
        unit = {1: u8, 2: u16}.get(op.attrs["source_unit"], u32)
        return [part("load", op.operands[3:5], unit), part("store", op.operands[1:3], u32, verb="starts a copy to it")]
    if op.name == "cp_async_wait":
        return [part("store", [Value(SHARED), Value(i64)], u32, verb="waits for its copy to it")]
    if op.name == "tma_store" and op.attrs["adds"]:
        adding = {"kind": "add", "order": "relaxed", "scope": "grid", "verb": "has TMA add to it"}
        source = part("load", op.operands[1:3], u32, verb="has TMA read it", is_async=True)
        return [source, part("atomic", [op.operands[3], Value(i64)], dtypes.f32, is_async=True, **adding)]
    if op.name in ("tma_load", "tma_store"):
        element = getattr(dtypes, f"u{8 * op.attrs['map'].dtype.itemsize}")
        ends = [([op.operands[3], Value(i64)], element), (op.operands[1:3], u32)][:: 1 if op.name == "tma_load" else -1]
        verbs = ("load", "has TMA read it"), ("store", "has TMA write it")
        return [part(name, *end, verb=verb, is_async=True) for (name, verb), end in zip(verbs, ends, strict=True)]
    if op.name == "wgmma":
        tiles = (op.operands[index : index + 2] for index in op.attrs["tiles"])
        return [part("load", tile, u32, verb="has `wgmma` read it", is_async=True) for tile in tiles]
    return [op] if op.name in ACCESSES else []


def element_type(access: Op) -> Any:
    return (access.results or access.operands)[-1].type


def _data_flow(ops: list[Op]) -> dict[Value, list[Value]]:
    sources = defaultdict(list)
    for op in ops:
        if op.name in ("leave", "repeat"):
            receivers = op.target.results if op.name == "leave" else carried_values(op.target)
            pairs = list(zip(receivers, op.operands, strict=True))
        elif op.name in ("for", "loop"):
            carried = carried_values(op)
            pairs = [*zip(carried, initial_values(op), strict=True), *zip(op.results, carried, strict=False)]
        else:
            pairs = [(result, operand) for result in op.results for operand in op.operands]
        for receiver, source in pairs:
            sources[receiver].append(source)
    return dict(sources)


class _Layout:
    def __init__(self, function: Function, used: set[Value]) -> None:
        self.used = used
        self.basic_blocks: list[BasicBlock] = []
        self.loops: tuple[Op, ...] = ()
        self.targets: dict[Op, BasicBlock] = {}
        self.laps: dict[Op, Value] = {}  # A count of the turns of each loop that holds a collective.
        self.renamed: dict[Value, Value] = {}
        self.begin(BasicBlock())
        self.region(function.body)
        self.registers = self.connect()
        self.find_work_ahead()

    def begin(self, basic_block: BasicBlock) -> None:
        basic_block.number, basic_block.loops = len(self.basic_blocks), self.loops
        self.basic_blocks.append(basic_block)
        self.current = basic_block
        self.computed: dict[Any, Value] = {}

    def end(self, ending: str, *successors: BasicBlock, cause: Op | None = None) -> None:
        self.current.ending, self.current.successors, self.current.cause = ending, successors, cause

    def operand(self, value: Value) -> Value:
        return self.renamed.get(value, value)

    def send(self, receivers: list[Value], values: list[Value]) -> None:
        pairs = zip(receivers, values, strict=True)
        self.current.outputs += [(receiver, self.operand(value)) for receiver, value in pairs if receiver in self.used]

    def region(self, region: Region, then: BasicBlock | None = None) -> None:
        for op in region.ops:
            getattr(self, f"on_{op.name}", self.step)(op)
        if then and not region.terminated:
            self.end("jump", then)

    def step(self, op: Op) -> None:
        if op.name in WARP_EXCHANGES:
            self.on_barrier(op)
        if is_pure(op) and op.result not in self.used:
            return
        self.append(op)

    def append(self, op: Op) -> Value:
        operands = [self.operand(value) for value in op.operands]
        if is_pure(op):
            key = (op.name, op.result.type, *map(identity, operands), *op.attrs.items())
            if (earlier := self.computed.setdefault(key, op.result)) is not op.result:
                return self.renamed.setdefault(op.result, earlier)
        result: Any = op.result if op.results else None
        self.current.steps.append(Step(op, operands, []))
        self.current.has_work_ahead |= moves_data(op)
        return result

    def branch(self, condition: Value, if_true: BasicBlock, if_false: BasicBlock) -> None:
        self.current.condition = self.operand(condition)
        self.end("branch", if_true, if_false)

    def on_if(self, op: Op) -> None:
        after = BasicBlock()
        arms = [BasicBlock() if region.ops else after for region in op.regions]
        self.branch(op.operands[0], *arms)
        for arm, region in zip(arms, op.regions, strict=True):
            if region.ops:
                self.begin(arm)
                self.region(region, then=after)
        self.begin(after)

    def on_block(self, op: Op) -> None:
        after = self.targets[op] = BasicBlock()
        self.region(op.body, then=after)
        self.begin(after)

    def on_leave(self, op: Op) -> None:
        self.send(op.target.results, op.operands)
        self.end("jump", self.targets[op.target])

    def on_loop(self, op: Op) -> None:
        head = self.targets[op] = BasicBlock()
        after = BasicBlock()
        self.send(op.body.params, [*op.operands[: op.name == "for"], *initial_values(op)])
        if any(inner.name in ("barrier", *WARP_EXCHANGES) for inner in op.body.walk()):
            self.current.outputs.append((self.laps.setdefault(op, Value(i64, op)), constant(0, i64)))
        self.end("jump", head)
        self.loops += (op,)
        self.begin(head)
        if op.name == "for":
            body = BasicBlock()
            self.branch(self.append(Op("lt", [op.body.params[0], op.operands[1]], [bool_])), body, after)
            self.begin(body)
        self.region(op.body)
        self.loops = self.loops[:-1]
        self.begin(after)
        if op.results:
            self.renamed.update(zip(op.results, carried_values(op), strict=True))

    on_for = on_loop

    def on_repeat(self, op: Op) -> None:
        loop, values = op.target, op.operands
        if loop.name == "for":
            counter = loop.body.params[0]
            values = [self.append(Op("add", [counter, loop.operands[2]], [counter.type])), *values]
        self.send(loop.body.params, values)
        if laps := self.laps.get(loop):
            self.current.outputs.append((laps, self.append(Op("add", [laps, constant(1, i64)], [i64]))))
        self.end("repeat", self.targets[loop], cause=loop)

    def on_barrier(self, op: Op) -> None:
        self.end("wait", after := BasicBlock(), cause=op)
        self.begin(after)

    def on_join(self, op: Op) -> None:
        self.end("join", after := BasicBlock(), cause=op)
        self.begin(after)

    def on_exit(self, op: Op) -> None:
        self.end("exit", cause=op)

    def on_unreachable(self, op: Op) -> None:
        pass

    on_resident = on_call_end = on_unreachable

    def find_work_ahead(self) -> None:
        predecessors = defaultdict(list)
        for basic_block in self.basic_blocks:
            for successor in basic_block.successors:
                predecessors[successor].append(basic_block)
        pending = [basic_block for basic_block in self.basic_blocks if basic_block.has_work_ahead]
        while pending:
            for basic_block in predecessors[pending.pop()]:
                if not basic_block.has_work_ahead:
                    basic_block.has_work_ahead = True
                    pending.append(basic_block)

    def connect(self) -> set[Value]:
        """Give a register to each value that outlives its basic block, and let the others go after their last use."""
        registers: set[Value] = set()
        for basic_block in self.basic_blocks:
            needed = {value for _, value in basic_block.outputs} | ({basic_block.condition} - {None})
            needed.update(value for step in basic_block.steps for value in step.operands)
            needed.difference_update(result for step in basic_block.steps for result in step.op.results)
            basic_block.inputs = [value for value in needed if value.constant is None]
            registers.update(basic_block.inputs, (register for register, _ in basic_block.outputs))
        for basic_block in self.basic_blocks:
            results = [result for step in basic_block.steps for result in step.op.results]
            basic_block.outputs += [(result, result) for result in results if result in registers]
            later = {value for _, value in basic_block.outputs} | {basic_block.condition}
            for step in reversed(basic_block.steps):
                dying = {value for value in step.operands if value not in later}
                step.last_uses.extend(value for value in dying if value.constant is None)
                later |= dying
        return registers


def as_lanes(value: Any, count: int) -> np.ndarray:
    """A value is one NumPy scalar if every lane has the same, and otherwise an array with an item for each lane."""
    return value if value.ndim else np.full(count, value)
