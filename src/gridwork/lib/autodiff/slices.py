"""Cuts out the part of a tree that some values need, and emits it as ordinary IR."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from gridwork.frontend.session import active
from gridwork.ir.builder import clone
from gridwork.ir.nodes import Op, Region, TileType, Value
from gridwork.ir.ops import carried_values, initial_values, is_predicated
from gridwork.lib.autodiff import emitting
from gridwork.lib.autodiff.emitting import ONE, TRUE, ZERO, pure
from gridwork.lib.autodiff.tree import LOOPS, Block, Tree, blocks_of

_MARKS = ("share_start", "share_index")


@dataclass
class Replay:
    """How to have some of a block's values again."""

    live: set[Value] = field(default_factory=set)  # These are computed.
    saved: list[Value] = field(default_factory=list)  # These cannot be, and must be kept from the forward sweep.
    parameters: set[Value] = field(default_factory=set)  # The block's own that are needed.


def controls(op: Op) -> list[Value]:
    """What decides whether and how often its regions run."""
    if op.name == "if":
        return op.operands
    return [*op.operands[: 3 * (op.name == "for")], *filter(None, [blocks_of(op)[0].goes_on])]


def needs(value: Value) -> list[Value]:
    op: Any = value.op
    if not op.regions:
        return op.operands[:1] if op.name in _MARKS else op.operands
    if op.name == "if":
        return [*controls(op), *(arm.results[op.results.index(value)] for arm in op.regions)]
    carried = carried_values(op)
    if value in op.results:
        return [carried[op.results.index(value)]]
    places = [carried.index(value)] if value in carried else []
    return [*controls(op), *(values[at] for at in places for values in (initial_values(op), op.body.results))]


class Slicer:
    def __init__(self, tree: Tree) -> None:
        self.home: dict[Value, Block] = {}
        self.around: dict[Any, tuple[Op, ...]] = {}  # The branches and loops around each operation and block.
        self._visit(tree.body, ())

    def _visit(self, block: Block, around: tuple[Op, ...]) -> None:
        self.around[block] = around
        self.home.update(dict.fromkeys(block.params, block))
        for op in block.ops:
            self.around[op] = around
            self.home.update(dict.fromkeys(op.results, block))
            for inner in blocks_of(op):
                self._visit(inner, (*around, op))

    def export(self, branch: Op, arm: Block, value: Value) -> Value:
        """A result of `branch` that is `value` whenever `arm` has run."""
        if value not in arm.results:
            for block in blocks_of(branch):
                nothing = Value(value.type, None, 0) if isinstance(value.type, TileType) else emitting.zero(value.type)
                block.results.append(value if block is arm else nothing)
            branch.results.append(Value(value.type, branch))
            parent = self.around[branch]
            self.home[branch.results[-1]] = next(x for x in self._blocks(parent) if branch in x.ops)
        return branch.results[arm.results.index(value)]

    def _blocks(self, around: tuple[Op, ...]) -> list[Block]:
        return blocks_of(around[-1]) if around else [next(iter(self.around))]

    def replay(self, block: Block, wanted: Iterable[Value], can_repeat: Callable[[Op, Block], bool]) -> Replay:
        found, seen, pending = Replay(), set[Value](), list(wanted)
        for value in pending:
            if self.home.get(value) is not block or value in seen:
                continue
            seen.add(value)
            if value in block.params:
                found.parameters.add(value)
                continue
            inner, outer = self._within(value, found.live)
            if all(part.op.regions or can_repeat(part.op, block) for part in inner):  # type: ignore[union-attr, arg-type]
                found.live |= inner
                pending += outer
            else:
                found.saved.append(value)
        return found

    def _within(self, result: Value, known: set[Value]) -> tuple[set[Value], list[Value]]:
        """What a result needs from inside its own operation, and from outside."""
        inner, outer, pending = {result}, [], list(needs(result))
        for value in pending:
            if value not in self.home or result.op not in self.around[self.home[value]]:
                outer.append(value)
            elif value not in inner and value not in known:
                inner.add(value)
                pending += needs(value)
        return inner, outer

    def close(self, live: set[Value], effects: set[Op], values: Iterable[Value], ops: Iterable[Op]) -> None:
        """Add `values` and `ops`, and all that they need, to `live` and `effects`."""
        pending = list(values)
        for op in ops:
            for node in (op, *self.around[op]):
                if node not in effects:
                    effects.add(node)
                    pending += controls(node) if node.regions else node.operands
        for value in pending:
            if value in self.home and value not in live:
                live.add(value)
                pending += needs(value)


@dataclass
class Emitter:
    live: Collection[Value]
    mapping: dict[Any, Any]
    effects: Collection[Op] = ()
    tapes: dict[Op, Any] = field(default_factory=dict)
    reports_faults: bool = False

    def get(self, value: Value) -> Value:
        return self.mapping.get(value, value)

    def block(self, block: Block) -> None:
        for op in block.ops:
            if op in self.effects or any(value in self.live for value in op.results):
                (self._loop if op.name in LOOPS else self._branch if op.regions else self._plain)(op)

    def _plain(self, op: Op) -> None:
        builder = active().builder
        if op.name in _MARKS:
            self.mapping[op.result] = self.get(op.operands[0])
        elif op.name == "exit":  # More may be emitted after it.
            emitting.when(TRUE, lambda: builder.append(clone(op, {})))
        elif "exchanges" in op.attrs:  # One step loads and stores, so that threads which store alike do not race.
            predicate, pointer, index, value = map(self.get, op.attrs["exchanges"].operands)
            self.mapping[op.result] = emitting.exchange(pointer, index, value, predicate)
        elif "is_exchanged" not in op.attrs:
            copy = builder.append(clone(op, self.mapping))
            if not self.reports_faults and (is_predicated(copy) or "body" in copy.attrs):
                copy.attrs |= {"site": 0} if is_predicated(copy) else {"is_silent": True}

    def _branch(self, op: Op) -> None:
        places, arms = [at for at, value in enumerate(op.results) if value in self.live], [Region(), Region()]
        for arm, block in zip(arms, blocks_of(op), strict=True):
            with active().builder.inside(arm):
                self.block(block)
        results = [[self.get(block.results[at]) for at in places] for block in blocks_of(op)]
        merged = emitting.branch(self.get(op.operands[0]), arms, results)
        self.mapping.update(zip((op.results[at] for at in places), merged, strict=True))

    def _loop(self, op: Op) -> None:
        (body,), carried, tape = blocks_of(op), carried_values(op), self.tapes.get(op)
        places = [at for at, value in enumerate(carried) if value in self.live]

        def turn(counter: Value | None, values: list[Value]) -> tuple[list[Value], Value | None]:
            self.mapping.update(zip((carried[at] for at in places), values, strict=False))
            self.mapping.update({body.params[0]: counter} if counter else {})
            self.block(body)
            following = [self.get(body.results[at]) for at in places]
            if tape:
                tape.write(values[-1], list(map(self.get, tape.values)))
                following.append(pure("add", values[-1], ONE))
            return following, body.goes_on and self.get(body.goes_on)

        initial = [self.get(initial_values(op)[at]) for at in places] + ([tape.top() or ZERO] if tape else [])
        bounds = list(map(self.get, op.operands[:3])) if op.name == "for" else []
        results = emitting.loop(bounds, initial, turn, **unrolling(op))
        self.mapping.update(
            (op.results[at], x) for at, x in zip(places, results, strict=False) if op.results[at] in self.live
        )
        if tape:
            tape.set_top(results[-1])


def unrolling(loop: Op) -> dict[str, Any]:
    return {name: value for name, value in loop.attrs.items() if name == "unroll"}
