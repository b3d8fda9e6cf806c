"""Collectives in a kernel whose threads may wait for each other in different places.

Each thread is a coroutine. In a round, those that can go on run until they must wait, and say what for. Then all meet
at the kernel's one barrier, and each sees whether its wait is over. This is slower than `lockstep.py`.
"""

from __future__ import annotations

import itertools

from gridwork.core.opencl_image import AT_A_BARRIER, FAULT_LOCK, SPINNING, STUCK
from gridwork.core.target import LANE_SCOPES, WARP_SIZE
from gridwork.ir.nodes import Function, Op, PointerType, Value
from gridwork.ir.ops import carried_values, is_collective
from gridwork.passes.analyses.uniformity import BLOCK, WARP
from gridwork.passes.optimise.waiting import spinning_loops
from gridwork.passes.optimise.whole_warps import WarpUniformity
from gridwork.targets.opencl import helpers, memory
from gridwork.targets.opencl.emitter import Emitter, holders
from gridwork.targets.opencl.text import Lines

_PATIENCE, _PATIENCE_AFTER_A_FAULT = 1 << 25, 1 << 16  # In idle rounds. The first is tens of seconds.
_MIXER = "0x9e3779b97f4a7c15ul"
_END_OF_ROUND = f"""\
local uchar *states = (local uchar *)flags + (round & 1) * SLOTS;
volatile local uint *ran = stamps + (round & 1), *busy = ran + 2;
states[rank] = state;
if (ready) *ran = round;
if (state != ENDED && state != AT_BARRIER) *busy = round;
barrier({memory.FENCES});
if (*ran != round) break;
if (state == ENDED) ready = false;
else if (state == SPINNING) ready = true;
else if (state == AT_BARRIER) ready = *busy != round;
else ready = gw_lanes_have_met(states, rank, state % VOTE, &self->votes);"""
_OFFER = "values[(round & 1) * SLOTS + rank] = self->moved;"
_TAKE = """uint source = self->source;
        if (ready && source < THREADS && states[source] != ENDED) self->moved = values[(round & 1) * SLOTS + source];"""
_COROUTINE = """
typedef struct {{
    uint place, fault, votes, moved, source, idle;
    ulong news, last_news;
{fields}}} gw_thread;

__attribute__((noinline)) uint gw_run(private gw_thread *self, uint rank{parameters}) {{
    uint place = self->place, fault = self->fault, state = ENDED;
resume:
    switch (place) {{
    default: break;
{cases}    }}
{body}
suspend:
    self->place = place;
    self->fault = fault;
    return state;
}}"""


def are_needed(function: Function) -> bool:
    """Whether a thread may spin on another, or wait at a barrier for one that has work to do further on."""
    # The spin in the grid's barrier, and a loop around that barrier, wait only for other blocks, which are running.
    if spinning_loops(function).keys() - holders(function.body, lambda op: op.name == "resident"):
        return True
    barriers = [op for op in function.body.walk() if op.name == "barrier"]
    if not barriers:
        return False
    uniformity = WarpUniformity(function)
    return any(uniformity.of_control(op) > (WARP if op.attrs["scope"] in LANE_SCOPES else BLOCK) for op in barriers)


class Coroutines(Emitter):
    def __init__(self, function: Function, on_cpu: bool) -> None:
        super().__init__(function)
        self.spinning = spinning_loops(function)
        self.waiting = holders(function.body, lambda op: is_collective(op) or op in self.spinning)
        self.shuffles = any(op.name == "shuffle" for op in self.waiting)
        self.watched = {op.result for loop in self.spinning for op in loop.body.walk() if op.name == "atomic"}
        # A CPU takes longer over a round the more threads there are.
        self.patience = _PATIENCE * (WARP_SIZE if on_cpu else self.slots) // self.slots
        self.resume_points = 0
        self.fields: list[str] = []
        self.indices: dict[str, str] = {}
        self.starts = "true"
        self.in_coroutine = False
        self.heads: dict[Op, int] = {}

    def body(self) -> None:
        self.need(helpers.LANES_HAVE_MET)
        call = self._coroutine()
        for part in ("flags", "stamps", "values")[: 2 + self.shuffles]:
            self.board(part)
        code = self.code
        code.add("gw_thread thread;")
        code.add("private gw_thread *self = &thread;")  # From OpenCL C 2.0, a plain pointer is generic.
        code.add("self->place = self->fault = self->votes = self->moved = self->source = 0;")
        code.add("self->news = self->last_news = self->idle = 0;")
        for name, expression in self.indices.items():
            code.add(f"self->{name} = {expression};")
        code.add(f"bool ready = {self.starts};")
        code.add("uint state = ENDED;")
        with code.braces("for (uint round = 1;; round++)"):
            code.add(f"if (ready) state = {call};")
            for line in [_OFFER] * self.shuffles + _END_OF_ROUND.splitlines() + [_TAKE] * self.shuffles:
                code.add(line)
        code.add("fault = self->fault;")

    def end_unless(self, condition: str) -> None:
        self.starts = condition

    def _coroutine(self) -> str:
        """Write the function that runs a thread to its next wait, and gives its state. Give the call.

        It is kept out of the kernel, where a driver would take long to work out what lives across the barrier.
        """
        outer, self.code = self.code, Lines()
        self.in_coroutine = True
        self.resumable(self.function.body.ops)
        self.in_coroutine = False
        lines, self.code = self.code.lines, outer
        passed = {self.names[value]: self.typed(value, self.names[value]) for value in self.function.body.params}
        used = self.hidden_names - {"numbers", "roll"} | {"shared" for op in self.ops if op.name == "shared_at"}
        passed |= {name: type + name for name, type in self.hidden_types().items() if name in used}
        fields = [*self.fields, *(f"uint {name}" for name in self.indices)]
        self.need(
            _COROUTINE.format(
                fields="".join(f"    {field};\n" for field in fields),
                parameters="".join(f", {parameter}" for parameter in passed.values()),
                cases="".join(f"    case {point}: goto place{point};\n" for point in range(1, self.resume_points + 1)),
                body="\n".join(lines),
            )
        )
        return f"gw_run({', '.join(['self', 'rank', *passed])})"

    def index(self, query: str, axis: int) -> str:
        """An index or a size of the launch, read outside the coroutine: some drivers inline any function that asks."""
        if not self.in_coroutine:
            return super().index(query, axis)
        self.indices[f"{query}{axis}"] = super().index(query, axis)
        return f"self->{query}{axis}"

    def lasting(self, name: str, declaration: str) -> str:
        self.fields.append(declaration)
        return f"self->{name}"

    def epilogue(self) -> None:
        memory.report_fault(self, "state != ENDED", str(STUCK), [str(AT_A_BARRIER)])

    def define(self, value: Value, expression: str) -> None:
        super().define(value, expression)
        if value in self.watched:
            self._note_news([value])

    def _note_news(self, values: list[Value]) -> None:
        for value in values:
            if not isinstance(value.type, PointerType):
                self.code.add(f"self->news = self->news * {_MIXER} + {self.word(value)};")

    def _give_up_if_idle(self, loop: Op) -> None:
        """Report a spin as stuck if its atomics and variables stay as they were, which a hash of them shows."""
        code = self.code
        self._note_news(carried_values(loop))
        code.add("self->idle = self->news == self->last_news ? self->idle + 1 : 0;")
        code.add("self->last_news = self->news;")
        code.add("self->news = 0;")
        has_failed = f"*(volatile global uint_any *)({self.hidden('status')} + {FAULT_LOCK})"
        with code.braces(
            f"if (self->idle > {_PATIENCE_AFTER_A_FAULT} && (self->idle > {self.patience} || {has_failed}))"
        ):
            memory.report_fault(self, "!fault", str(STUCK), [str(SPINNING)])
            code.add("state = ENDED; goto suspend;")

    def resumable(self, ops: list[Op]) -> None:
        for waits, group in itertools.groupby(ops, self.waiting.__contains__):
            run = list(group)
            if not waits:
                self._keep(self.outliving(run))
                with self.code.braces():
                    self.plain(run)
                continue
            for op in run:
                self.mark(op)
                self._keep(op.results)
                if op.name in ("for", "loop"):
                    self._loop(op)
                elif op.regions:
                    self.nested(op, self.resumable)
                else:
                    self._collective(op)

    def _keep(self, values: list[Value]) -> None:
        for value in values:
            self.declared.add(value)
            name = self.fresh("v")
            self.names[value] = self.lasting(name, self.typed(value, name))
            self.private_bytes += 8

    def _new_resume_point(self) -> int:
        self.resume_points += 1
        return self.resume_points

    def _loop(self, op: Op) -> None:
        """Emit a loop that repeats through the switch, since OpenCL need not allow one with two ways in."""
        self._keep(op.body.params)
        self.enter_loop(op)
        self.heads[op] = self._new_resume_point()
        self.code.add(f"place{self.heads[op]}:")
        with self.code.braces(f"if ({self.goes_on(op)})"):
            self.resumable(op.body.ops)
        self.end_loop(op)

    def on_repeat(self, op: Op) -> None:
        super().on_repeat(op)
        if op.target in self.spinning:
            self._give_up_if_idle(op.target)
        if op.target in self.heads:
            way = "state = SPINNING; goto suspend;" if op.target in self.spinning else "goto resume;"
            self.code.add(f"place = {self.heads[op.target]}; {way}")

    def on_exit(self, op: Op) -> None:
        self.code.add("state = ENDED; goto suspend;")

    def _wait(self, state: object) -> None:
        point = self._new_resume_point()
        self.code.add(f"place = {point}; state = {state}; goto suspend;")
        self.code.add(f"place{point}:;")

    def _collective(self, op: Op) -> None:
        lanes = LANE_SCOPES.get(op.attrs["scope"], "AT_BARRIER")
        if op.name == "barrier":
            self._wait(lanes)
        elif op.name == "ballot":
            self._wait(f"{lanes} + VOTE * {self.operand(op.operands[0])}")
            self.define(op.result, "self->votes")
        else:
            *lows, last = self.halves(op.operands[0])
            kept = [self.lasting(name := self.fresh("low"), f"uint {name}") for _ in lows]
            self.code.add(f"self->source = (rank & ~31u) | ({self.operand(op.operands[1])} & 31);")
            for name, half in zip(kept, lows, strict=True):
                self.code.add(f"self->moved = {half};")
                self._wait(lanes)
                self.code.add(f"{name} = self->moved;")
            self.code.add(f"self->moved = {last};")
            self._wait(lanes)
            self.define(op.result, self.from_halves(op.result.type, [*kept, "self->moved"]))
