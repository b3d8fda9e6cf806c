"""Builds the reverse sweep.

A block's reverse is built first, and refers freely to the block's own values. Only then is it decided how it gets
them: by computing them again where that gives the same, and otherwise from the forward sweep.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from gridwork.core.errors import CompileError
from gridwork.frontend.session import active
from gridwork.ir.builder import clone
from gridwork.ir.nodes import LOCAL, Function, Op, Region, Value, used_by, walk
from gridwork.ir.ops import is_pure
from gridwork.lang.custom_gradients import Custom
from gridwork.lib.autodiff import emitting, loops
from gridwork.lib.autodiff.analyses.activity import Activity, holds_floats
from gridwork.lib.autodiff.analyses.memory import ADD, READ, STORE, WRITE, Access, Accesses, is_barrier, is_signal
from gridwork.lib.autodiff.rules import arithmetic, custom, functions, scopes
from gridwork.lib.autodiff.shadows import Shadow
from gridwork.lib.autodiff.slices import Emitter, Replay, Slicer
from gridwork.lib.autodiff.tape import Tapes
from gridwork.lib.autodiff.tree import LOOPS, Block, blocks_of
from gridwork.passes.optimise.dead_code import remove_dead_code

Gradients = dict[Value, Value]
_SIGNALS = (
    "Threads pass values that carry a gradient to each other, and this orders them, but it cannot be run backwards. "
    "Use a scope's `sync()`, or end the launch here and start another."
)


@dataclass
class Code:
    """A block's reverse, and the gradients that it gives to what the block takes from outside."""

    ops: list[Op]
    gradients: Gradients

    @property
    def used(self) -> list[Value]:
        return used_by(self.ops, list(self.gradients.values()))

    def splice(self, mapping: dict[Any, Any]) -> Gradients:
        """Emit it, with other values in the place of some."""
        for op in walk(self.ops):
            op.operands = [mapping.get(value, value) for value in op.operands]
        active().builder.region.ops += self.ops
        return {value: mapping.get(gradient, gradient) for value, gradient in self.gradients.items()}


class Reverse:
    def __init__(
        self,
        accesses: Accesses,
        activity: Activity,
        shadows: dict[Value, Shadow],
        tapes: Tapes,
        undo: dict[Op, Op],
        is_first_run: bool,
        pull_back: Callable[..., Any],
    ) -> None:
        """`undo` has the stores that are to be undone, each with a load of what it overwrites.

        `pull_back` differentiates other code, such as a tile's function.
        """
        self.tree, self.accesses, self.activity, self.shadows = accesses.tree, accesses, activity, shadows
        self.tapes, self.undo, self.is_first_run, self.pull_back = tapes, undo, is_first_run, pull_back
        self.slicer = Slicer(self.tree)
        self.reread: set[Op] = set()  # What reads memory again, which the forward sweep must then write.
        self.wants_undone: dict[Op, None] = {}
        self.inboxes: dict[Any, Any] = {}  # For shuffles, by type.
        self._overwriters: dict[Access, list[Access]] = {}
        self._ownership: dict[Any, bool] = {}
        writes = [access for found in accesses.of.values() for access in found if self.is_reversed(access)]
        self.mirrors_barriers = any(access.root.type is not LOCAL for access in writes)
        self._refuse_signals(writes)

    def _refuse_signals(self, writes: list[Access]) -> None:
        signal = next(filter(is_signal, self.tree.body.walk()), None)
        for write in writes if signal else ():
            others = [other for other in self.accesses.beside(write) if (write.kind, other.kind) != (ADD, ADD)]
            if any(other.op is not write.op and not self.accesses.are_own([write, other]) for other in others):
                raise CompileError(_SIGNALS, signal.location)  # type: ignore[union-attr]

    def is_active(self, access: Access) -> bool:
        return access.root in self.activity and holds_floats(access)

    def is_reversed(self, access: Access) -> bool:
        """Whether it is a write that the reverse sweep has to do something about."""
        return access.kind != READ and (self.is_active(access) or access.op in self.undo)

    def has_effects(self, node: Op) -> bool:
        """Whether its reverse does anything, even if its results have no gradient."""
        return any(
            any(map(self.is_reversed, self.accesses.of.get(op, ())))
            or (self.mirrors_barriers and is_barrier(op))
            or (op is not node and _exchanges(op) and any(value in self.activity for value in op.results))
            for op in walk([node])
        )

    # Having values again.

    def overwriters(self, read: Access) -> list[Access]:
        """The writes that may change what `read` got, and that the forward sweep may have to repeat."""
        if read not in self._overwriters:
            others, follows = self.accesses.beside(read), self.accesses.may_follow
            writes = [write for write in others if write.kind != READ and follows(read, write)]
            self._overwriters[read] = [write for write in writes if self.is_repeated(write)]
        return self._overwriters[read]

    def is_repeated(self, write: Access) -> bool:
        """Whether the forward sweep may do it. Run a second time, it skips those that nothing reads."""
        reads = (read for read in self.accesses.beside(write) if read.kind == READ)
        return self.is_first_run or write.kind == WRITE or any(self.accesses.may_follow(write, read) for read in reads)

    def can_repeat(self, op: Op, block: Block) -> bool:
        """Whether `op` gives the same again, when run as the reverse of `block` begins."""
        if op.name not in ("load", "call") and not op.name.startswith("tile_"):
            return is_pure(op)
        found = self.accesses.of.get(op, ())
        if op not in self.accesses.loops or any(access.kind != READ for access in found):
            return False
        return all(not self.overwriters(access) or self._can_restore(access, block) for access in found)

    def _can_restore(self, read: Access, block: Block) -> bool:
        """It is less to keep what a few stores overwrite than what a loop reads, as of a tile in shared memory."""
        around = self.accesses.loops[read.op]
        if not around or any(write.op.name != "store" for write in self.overwriters(read)):
            return False
        if self.is_first_run and read.root.op not in self.tree.allocations:  # These stores are meant to last.
            return False
        inside = {around[-1], *around[-1].body.walk(), *block.walk()}
        writes = (access.op for access in self.accesses.beside(read) if access.kind != READ)
        return inside.isdisjoint(writes) and inside.isdisjoint(self.accesses.ordering - {read.op})

    def plan(self, block: Block, wanted: Iterable[Value]) -> Replay:
        return self.slicer.replay(block, wanted, self.can_repeat)

    def replay(self, block: Block, plan: Replay, mapping: dict[Any, Any]) -> None:
        for op in {value.op for value in plan.live} & self.accesses.of.keys():
            self.read_again(op)  # type: ignore[arg-type]
        Emitter(plan.live, mapping).block(block)

    def read_again(self, op: Op) -> None:
        self.reread.add(op)
        for access in self.accesses.of[op]:
            self.wants_undone.update((write.op, None) for write in self.overwriters(access) if access.kind == READ)

    def expect_unchanged(self, op: Op, what: str) -> None:
        """For code that reads again, as it is reversed, whatever `op` read."""
        if any(access.kind == READ and self.overwriters(access) for access in self.accesses.of.get(op, ())):
            raise CompileError(f"{what} may read only memory that the kernel does not change afterwards.", op.location)
        self.reread.update([op] if op in self.accesses.of else [])

    # Reversing.

    def give(self, gradients: Gradients, value: Value, gradient: Value | None) -> None:
        if gradient is not None and value in self.activity:
            gradients[value] = emitting.plus(gradients[value], gradient) if value in gradients else gradient

    def code(self, block: Block, seeds: Iterable[Value | None], unwanted: Iterable[Value] = ()) -> Code:
        """The reverse of `block`, given the gradients of its results."""
        region, gradients = Region(), Gradients()
        with active().builder.inside(region):
            for result, seed in zip(list(block.results), seeds, strict=False):
                self.give(gradients, result, seed)
            for place, op in reversed(list(enumerate(block.ops))):
                start = len(region.ops)
                self._operation(op, gradients)
                if len(region.ops) > start and _exchanges(op):
                    region.ops[start:start] = _mark_before(block.ops[:place])
                for new in walk(region.ops[start:]) if not op.regions else ():
                    new.location = op.location
        for value in unwanted:
            gradients.pop(value, None)
        region.ops.append(Op("print", gradients.values()))
        remove_dead_code(Function("", region))
        return Code(region.ops[:-1], gradients)

    def _operation(self, op: Op, gradients: Gradients) -> None:
        seeds = [gradients.pop(value, None) for value in op.results]
        if not (any(seeds) or self.has_effects(op)):
            return
        if op.name in LOOPS:
            loops.reverse(self, op, seeds, gradients)
        elif op.regions:
            self._branch(op, seeds, gradients)
        else:
            for value, gradient in self._plain(op, seeds):
                self.give(gradients, value, gradient)

    def _branch(self, op: Op, seeds: list[Value | None], gradients: Gradients) -> None:
        builder, arms, found = active().builder, [Region(), Region()], []
        for arm, block in zip(arms, blocks_of(op), strict=True):
            code = self.code(block, seeds)
            plan = self.plan(block, code.used)
            mapping = {value: self.slicer.export(op, block, value) for value in plan.saved}
            with builder.inside(arm):
                self.replay(block, plan, mapping)
                found.append(code.splice(mapping))
        values, results = list(found[0] | found[1]), []
        for arm, own in zip(arms, found, strict=True):
            with builder.inside(arm):
                results.append([own.get(x) or emitting.zero(emitting.gradient_type(x.type)) for x in values])
        for value, gradient in zip(values, emitting.branch(op.operands[0], arms, results), strict=True):
            self.give(gradients, value, gradient)

    def _plain(self, op: Op, seeds: list[Any]) -> Iterable[tuple[Value, Value | None]]:
        if op.name.startswith("tile_"):
            from gridwork.lib.autodiff.rules import tiles  # Slow to import.

            return tiles.reverse(self, op, seeds)
        if (accesses := self.accesses.of.get(op)) and accesses[0].place is not None:
            return self._access(accesses[0], seeds)
        if any(seeds) and "callee" in op.attrs and isinstance(op.attrs["callee"].rule, Custom):
            self.expect_unchanged(op, f"The backward function of `{op.attrs['callee'].name}`")
            return zip(op.operands, custom.reverse(op, seeds), strict=False)
        if _exchanges(op):
            return scopes.reverse(self, op, seeds)
        rule = functions.reverse if op.name == "call" else arithmetic.reverse
        return zip(op.operands, rule(op, seeds), strict=False)

    def _access(self, access: Access, seeds: list[Any]) -> list[tuple[Value, Value | None]]:
        op = access.op
        if op in self.undo:
            predicate, pointer, index, value = op.operands
            old = self.undo[op].result
            if not self._is_own(access, among=STORE):  # Of threads that stored the same value, one saw the old.
                predicate = emitting.pure("and", predicate, emitting.pure("ne", *map(_comparable, (old, value))))
                if value.type.itemsize >= 4 and not active().is_differentiating:
                    old.op.attrs["exchanges"], op.attrs["is_exchanged"] = op, True  # type: ignore[union-attr]
            emitting.store(pointer, index, old, predicate)
        if not self.is_active(access):
            return []
        shadow = self.shadows[access.root]
        if access.kind == READ:
            shadow.add(op, seeds[0], self._is_own(access, among=READ))
            return []
        value = op.operands[3]
        if access.kind == STORE:
            return [(value, shadow.take(op, self._is_own(access, among=STORE)))]
        return [(value, shadow.read(op, value.type))]

    def _is_own(self, access: Access, among: str) -> bool:
        """Whether no other thread's access of that kind is to the same element."""
        key = self.tree.class_of(access.root), among
        if key not in self._ownership:
            rivals = [other for other in self.accesses.beside(access) if other.kind == among]
            if among == READ:
                rivals = [x for x in rivals if any(value in self.activity for value in x.op.results) or x.place is None]
            self._ownership[key] = self.accesses.are_own(rivals)
        return self._ownership[key]


def _comparable(value: Value) -> Value:
    """Its bits, since a NaN differs from itself."""
    return emitting.pure("bitcast", value, type=value.type.unsigned) if value.type.is_float else value


def _exchanges(op: Op) -> bool:
    return op.name in ("shuffle", "tile_item") or is_barrier(op)


def _mark_before(earlier: list[Op]) -> list[Op]:
    """The check that threads are together at a scope's call goes before that call's reverse too."""
    mark = next((op for op in reversed(earlier) if op.name == "collective"), None)
    if mark is None:
        return []
    copy = clone(mark, {})
    copy.operands, copy.attrs["own"] = [], 0
    return [copy]
