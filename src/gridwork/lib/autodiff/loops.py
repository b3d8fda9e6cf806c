"""The reverse of a loop. It takes the first of these ways that is right:

1. If the order of the turns does not matter, as in a sum, they run forwards again, and nothing is kept.
2. If the variables can be computed again, they are, from checkpoints in a fixed amount of local memory.
3. Otherwise the forward sweep writes them on a tape.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

from gridwork.core.aliases import Int
from gridwork.core.dtypes import i64
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.session import active
from gridwork.frontend.values import scalar
from gridwork.ir.nodes import LOCAL, Op, Region, TileType, Value, constant
from gridwork.ir.ops import carried_values, initial_values
from gridwork.lang.numbers.conversion import value_of
from gridwork.lib.autodiff import emitting
from gridwork.lib.autodiff.analyses.memory import ADD, READ, is_barrier
from gridwork.lib.autodiff.analyses.sums import is_running_sum
from gridwork.lib.autodiff.emitting import ONE, ZERO, gradient_type, pure, zero
from gridwork.lib.autodiff.slices import Replay, unrolling
from gridwork.lib.autodiff.tape import cannot_be_measured, most_turns
from gridwork.lib.autodiff.tree import blocks_of

if TYPE_CHECKING:
    from gridwork.lib.autodiff.reverse import Gradients, Reverse

_BYTES_FOR_A_LEVEL, _FEWEST_NEAR, _FEWEST_FAR, _MOST_SLOTS = 1024, 4, 12, 32
_MOST_IDLE_TURNS = 1024


def reverse(sweep: Reverse, op: Op, seeds: list[Value | None], gradients: Gradients) -> None:
    carried, (body,) = carried_values(op), blocks_of(op)
    live = [at for at, value in enumerate(carried) if value in sweep.activity]
    sums = [at for at in live if is_running_sum(op, at, sweep.tree, sweep.activity)]
    incoming = {at: Value(gradient_type(carried[at].type), op) for at in live if at not in sums}
    tapes = len(sweep.tapes.by_loop)
    code = sweep.code(body, [incoming.get(at) or seed for at, seed in enumerate(seeds)], [carried[at] for at in sums])
    for at in sums:
        sweep.give(gradients, initial_values(op)[at], seeds[at])
    if not (code.ops or code.gradients):
        return
    outer = [value for value in code.gradients if value not in carried]
    initial = [seeds[at] or zero(value.type) for at, value in incoming.items()]
    initial += [gradients.pop(value) if value in gradients else zero(gradient_type(value.type)) for value in outer]
    plan = sweep.plan(body, code.used)

    def turn(mapping: dict[Any, Any], values: list[Value]) -> list[Value]:
        mapping.update(zip(incoming.values(), values, strict=False))
        found = code.splice(mapping)
        following = [found.get(carried[at]) or zero(value.type) for at, value in incoming.items()]
        return following + [emitting.plus(x, found[y]) for x, y in zip(values[len(incoming) :], outer, strict=True)]

    commutes = not incoming and len(sweep.tapes.by_loop) == tapes and _turns_commute(sweep, op)
    results = _Turns(sweep, op, plan, turn).run(initial, commutes, code.used)
    gradients.update(zip(outer, results[len(incoming) :], strict=True))
    for at, gradient in zip(incoming, results, strict=False):
        sweep.give(gradients, initial_values(op)[at], gradient)


def _turns_commute(sweep: Reverse, loop: Op) -> bool:
    """Whether the turns' work on the gradients of memory can be done in any order."""
    accesses, ops = sweep.accesses, list(loop.body.walk())
    if any(op in sweep.undo or (sweep.mirrors_barriers and is_barrier(op)) for op in ops):
        return False
    for write in filter(sweep.is_reversed, (access for op in ops for access in accesses.of.get(op, ()))):
        if write.root.type is LOCAL and loop in sweep.tree.allocations.get(write.root.op, ()):  # type: ignore[arg-type]
            continue
        for other in (other for other in accesses.beside(write) if accesses.inside(loop, other)):
            if sweep.is_active(other) and (write.kind, other.kind) != (ADD, ADD):
                if accesses.meet_across_turns(loop, write, other):
                    return False
    return True


class _Turns:
    """Runs `turn(mapping, gradients)` for each turn of a loop, with the values of `plan` in `mapping`."""

    def __init__(self, sweep: Reverse, loop: Op, plan: Replay, turn: Any) -> None:
        self.sweep, self.loop, self.plan, self.turn = sweep, loop, plan, turn
        (self.body,), self.carried = blocks_of(loop), carried_values(loop)

    def run(self, gradients: list[Value], commutes: bool, wanted: list[Value]) -> list[Value]:
        needed = [value for value in self.carried if value in self.plan.parameters]
        if commutes:
            state, plan = self._stepping(needed, [*wanted, *filter(None, [self.body.goes_on])])
            if not plan.saved:
                return self._forwards(state, plan, gradients)
        state, plan = self._stepping(needed, [])
        has_tiles = any(isinstance(value.type, TileType) for value in state)
        if state and not (self.plan.saved or plan.saved or has_tiles):
            way = self._from_the_start if cannot_be_measured.get() else self._from_checkpoints
            return way(state, plan, gradients)
        return self._from_tape([*needed, *self.plan.saved], commutes, gradients)

    def _stepping(self, state: list[Value], wanted: list[Value]) -> tuple[list[Value], Replay]:
        """The variables that those of `state` depend on, and how to get their next values and `wanted`."""
        while True:
            plan = self.sweep.plan(self.body, [*wanted, *self._following(state, {})])
            if not (more := [value for value in self.carried if value in plan.parameters and value not in state]):
                return state, plan
            state = [*state, *more]

    def _following(self, state: list[Value], mapping: dict[Any, Any]) -> list[Value]:
        return [mapping.get(x, x) for x in (self.body.results[self.carried.index(value)] for value in state)]

    def _initial(self, state: list[Value]) -> list[Value]:
        return [initial_values(self.loop)[self.carried.index(value)] for value in state]

    def _count(self) -> Value:
        count = self.loop.attrs.get("turns") or self._count_without_break()
        bound = cannot_be_measured.get() and most_turns(self.loop, self.sweep.tree.indices)
        return pure("min", count, bound) if bound else count  # An outer gradient's tape needs to see it.

    def _count_without_break(self) -> Value:
        start, stop, step = self.loop.operands[:3]
        return emitting.ceildiv(pure("sub", stop, start), step)

    def _most(self) -> int | None:
        with active().builder.inside(Region()):
            return getattr(most_turns(self.loop, self.sweep.tree.indices), "constant", None)

    def _should_keep_in_step(self) -> bool:
        """Whether it reads by its counter, and may break. Then threads would each start back at another element."""
        sweep, most = self.sweep, self._most()
        if self.loop.name != "for" or not self.body.goes_on or most is None or most > _MOST_IDLE_TURNS:
            return False
        counter = {number for number, _ in sweep.tree.indices.sum(self.body.params[0]).terms}
        reads = (x for op in self.body.walk() for x in sweep.accesses.of.get(op, ()) if x.kind == READ and x.place)
        sums = (sweep.tree.indices.sum(read.place) for read in reads if read.place and sweep.is_active(read))
        return any(number in counter for found in sums for number, _ in found.terms)

    def _last_first(self, count: Value, gradients: list[Value], turn: Any, is_whole: bool = True) -> list[Value]:
        """Run `turn(number, gradients)` for `count` turns, which are all of the loop's if it `is_whole`.

        A warp that keeps in step loads an element once, and adds to its gradient once.
        """
        keeps_in_step = is_whole and self._should_keep_in_step()
        total = self._count_without_break() if keeps_in_step else count

        def step(index: Value, carried: list[Value]) -> list[Value]:
            number = pure("sub", pure("sub", total, ONE), index)
            if not keeps_in_step:
                return turn(number, carried)
            with active().builder.inside(arm := Region()):
                following = turn(number, carried)
            return emitting.branch(pure("lt", number, count), [arm, Region()], [following, carried])

        return emitting.counted(total, gradients, step)

    def _counter(self, number: Value) -> dict[Any, Any]:
        if self.loop.name != "for":
            return {}
        start, _, step = self.loop.operands[:3]
        return {self.body.params[0]: pure("add", start, pure("mul", number, step))}

    def _reverse_turn(self, mapping: dict[Any, Any], gradients: list[Value]) -> list[Value]:
        self.sweep.replay(self.body, self.plan, mapping)
        return self.turn(mapping, gradients)

    def _forwards(self, state: list[Value], plan: Replay, gradients: list[Value]) -> list[Value]:
        def turn(counter: Value | None, values: list[Value]) -> tuple[list[Value], Value | None]:
            mapping = dict(zip(state, values, strict=False)) | ({self.body.params[0]: counter} if counter else {})
            self.sweep.replay(self.body, plan, mapping)
            goes_on = self.body.goes_on and mapping.get(self.body.goes_on, self.body.goes_on)
            return [*self._following(state, mapping), *self.turn(mapping, values[len(state) :])], goes_on

        bounds = self.loop.operands[:3] if self.loop.name == "for" else []
        return emitting.loop(bounds, [*self._initial(state), *gradients], turn, **unrolling(self.loop))[len(state) :]

    def _from_tape(self, values: list[Value], commutes: bool, gradients: list[Value]) -> list[Value]:
        tape = self.sweep.tapes.add(self.loop, self.sweep.accesses.loops[self.loop], values) if values else None
        count, first = self._count(), ZERO
        if tape and (top := tape.top()):
            tape.set_top(first := pure("sub", top, count))

        def turn(number: Value, carried: list[Value]) -> list[Value]:
            kept = tape.read(pure("add", first, number)) if tape else {}
            return self._reverse_turn(kept | self._counter(number), carried)

        return (emitting.counted if commutes else self._last_first)(count, gradients, turn)

    def _advance(self, state: list[Value], plan: Replay, number: Value, values: list[Value]) -> list[Value]:
        mapping = dict(zip(state, values, strict=True)) | self._counter(number)
        self.sweep.replay(self.body, plan, mapping)
        return self._following(state, mapping)

    def _from_the_start(self, state: list[Value], plan: Replay, gradients: list[Value]) -> list[Value]:
        """Checkpoints would need a tape to be differentiated, so keep none. For `n` turns this takes `n ** 1.5`."""

        def back(first: Value, length: Value, start: list[Value], carried: list[Value], sizes: list[Value]) -> Any:
            """Reverse `length` turns in chunks of `sizes[0]`, each of which is reached afresh from `start`."""

            def chunk(index: Value, values: list[Value]) -> list[Value]:
                skipped = pure("mul", pure("sub", pure("sub", chunks, ONE), index), sizes[0])
                at = pure("add", first, skipped)
                now = emitting.loop([first, at, ONE], start, lambda n, old: (self._advance(state, plan, n, old), None))
                if sizes[1:]:
                    return back(at, pure("min", pure("sub", length, skipped), sizes[0]), now, values, sizes[1:])
                return self._reverse_turn(dict(zip(state, now, strict=True)) | self._counter(at), values)

            chunks = emitting.ceildiv(length, sizes[0]) if sizes[1:] else length
            return emitting.counted(chunks, carried, chunk)

        count, is_short = self._count(), (self._most() or math.inf) <= _FEWEST_NEAR + _FEWEST_FAR
        root = [] if is_short else [pure("add", value_of(call(math.isqrt, scalar(count)), i64), ONE)]
        return back(ZERO, count, self._initial(state), gradients, [*root, ONE])

    def _from_checkpoints(self, state: list[Value], plan: Replay, gradients: list[Value]) -> list[Value]:
        """Turns go in chunks. One chunk's states are all kept, and a few more are spread over those before it."""
        advance = functools.partial(self._advance, state, plan)

        def chunk(first: Value, length: Value, start: list[Value], carried: list[Value]) -> list[Value]:
            def keep(index: Value, values: list[Value]) -> list[Value]:
                near.write(index, values)
                return advance(pure("add", first, index), values)

            emitting.counted(length, start, keep)
            return back_through(first, length, carried)

        def back_through(first: Value, length: Value, carried: list[Value]) -> list[Value]:
            def turn(slot: Value, values: list[Value]) -> list[Value]:
                kept = dict(zip(state, near.read(slot), strict=True))
                return self._reverse_turn(kept | self._counter(pure("add", first, slot)), values)

            return self._last_first(length, carried, turn, is_whole=first is ZERO)

        slots, count = _BYTES_FOR_A_LEVEL // sum(value.type.itemsize for value in state), self._count()
        if (most := self._most()) is not None and most <= max(2 * slots, _FEWEST_NEAR + _FEWEST_FAR):
            near = _Slots(state, max(most, 1))
            if (counted := self._keep_and_count(state, near)) is not None:
                return back_through(ZERO, counted, gradients)
            return chunk(ZERO, count, self._initial(state), gradients)
        near = _Slots(state, min(max(slots, _FEWEST_NEAR), _MOST_SLOTS))
        far = _Slots([ZERO, *state], min(max(slots, _FEWEST_FAR), _MOST_SLOTS))
        return _through_chunks(count, near.count, far, self._initial(state), gradients, advance, chunk)

    def _keep_and_count(self, state: list[Value], slots: _Slots) -> Value | None:
        """If `state` shows when a loop breaks, one run both keeps it and counts the turns."""
        if self.loop.name != "for" or not (goes_on := self.body.goes_on):
            return None
        needed, plan = self._stepping(state, [goes_on])
        if plan.saved or len(needed) > len(state):
            return None

        def turn(index: Value, values: list[Value]) -> tuple[list[Value], Value]:
            slots.write(index, values[1:])
            mapping = dict(zip(state, values[1:], strict=True)) | self._counter(index)
            self.sweep.replay(self.body, plan, mapping)
            return [pure("add", index, ONE), *self._following(state, mapping)], mapping.get(goes_on, goes_on)

        return emitting.loop([ZERO, self._count_without_break(), ONE], [ZERO, *self._initial(state)], turn)[0]


def _through_chunks(
    count: Value, size: int, far: _Slots, start: list[Value], gradients: list[Value], advance: Any, chunk: Any
) -> list[Value]:
    """Run `chunk` on each `size` turns, last first. `far` is a stack of checkpoints, each with its chunk's number."""
    chunks = emitting.ceildiv(count, constant(size, i64))
    far.write(ZERO, [ZERO, *start])

    def turn(index: Value, carried: list[Value]) -> list[Value]:
        wanted = pure("sub", pure("sub", chunks, ONE), index)

        def push(_: Any, values: list[Value]) -> tuple[list[Value], Value]:
            top, at, *state = values
            lengths = pure("add", pure("sub", wanted, at), ONE), pure("sub", far.count - 1, top)
            later = pure("add", at, value_of(call(_stride, *map(scalar, lengths)), i64))
            bounds = [pure("mul", at, size), pure("mul", later, size), ONE]
            state = emitting.loop(bounds, state, lambda number, now: (advance(number, now), None))
            far.write(top := pure("add", top, ONE), [later, *state])
            return [top, later, *state], pure("lt", later, wanted)

        last = far.read(carried[0])
        top, _, *state = emitting.loop([last[0], wanted, ONE], [carried[0], *last], push)
        first = pure("mul", wanted, size)
        return [pure("sub", top, ONE), *chunk(first, pure("min", pure("sub", count, first), size), state, carried[1:])]

    return emitting.counted(chunks, [ZERO, *gradients], turn)[1:]


def _stride(length: Int, slots: Int) -> Int:
    """Where the next checkpoint goes, by Griewank's binomial rule: `r` passes reverse `comb(slots + r, r)` chunks."""
    reach = total = 1
    passes = 0
    while total < length:
        passes += 1
        reach = reach * (slots - 1 + passes) // passes
        total += reach
    return max(length - reach, 1)


class _Slots:
    """Local memory for `count` sets of values like `models`."""

    def __init__(self, models: list[Value], count: int) -> None:
        self.count, self._types = count, [value.type for value in models]
        self._columns = [emitting.allocate(LOCAL, type, constant(count, i64)) for type in self._types]

    def write(self, slot: Value, values: list[Value]) -> None:
        for column, value in zip(self._columns, values, strict=True):
            emitting.store(column, slot, value)

    def read(self, slot: Value) -> list[Value]:
        return [emitting.load(column, slot, type) for column, type in zip(self._columns, self._types, strict=True)]
