"""Puts code in a form that can be run backwards.

- There are no jumps. An `if` has results, and a loop has a flag that says whether it `goes_on`.
- Each access names its argument or allocation, and allocations are made at the start.
- A load of what the thread has just loaded or stored is that value.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

from gridwork.core.dtypes import bool_, i32, i64
from gridwork.frontend.session import active
from gridwork.ir.builder import clone
from gridwork.ir.folding import fold
from gridwork.ir.nodes import LOCAL, Function, Op, PointerType, Region, TileType, Value, constant, identity
from gridwork.ir.ops import can_fail, carried_values, initial_values, is_pure
from gridwork.ir.ops.declaration import TRAITS, Memory
from gridwork.lang.differentiable import PASSES
from gridwork.lib.autodiff.analyses.indices import Indices
from gridwork.lib.autodiff.emitting import ONE, TRUE, ZERO, pure
from gridwork.passes.analyses.pointers import pointer_sources, reachable

LOOPS = ("for", "loop")
ALLOCATIONS = ("local", "shared", "workspace", "table")
_HINTS = ("call_end", "keep_apart", "uniform", "tile_fetched")
_LEAVE_MEMORY_ALONE = ("print", "fail", "collective", "shuffle", "ballot")
_EXIT = ("exit",)  # The variable that says which block is being left, or 0.

Variables = dict[tuple[Any, ...], Value]
Outcomes = set[Op | None]  # The blocks that control may be leaving, and None if it may go straight on.


class Block(Region):
    """A region with no terminator. A loop's gives the next carried values, and then stops unless it `goes_on`."""

    __slots__ = ("goes_on", "results")

    def __init__(self) -> None:
        super().__init__()
        self.results: list[Value] = []
        self.goes_on: Value | None = None


def blocks_of(op: Op) -> list[Block]:
    return op.regions  # type: ignore[return-value]


class Tree:
    def __init__(
        self,
        region: Region,
        outputs: list[Value],
        class_of: Callable[[Value], Any],
        flat_axes: tuple[int, ...] | None,
        distinct: Collection[Value],
    ) -> None:
        """`class_of` is equal for pointers that may alias. A whole kernel has `flat_axes`, where its grid is 1.

        In memory that is not `distinct`, two indices may give one element, as in a broadcast.
        """
        self.body, self.indices, self.class_of = Block(), Indices(active().function.block), class_of
        self.allocations: dict[Op, tuple[Op, ...]] = {}  # With the loops in which each is made afresh.
        self.rows: dict[Op, dict[int, Value]] = {}  # The indices of each access, along those axes that are known.
        self.undefined: set[Value] = set()  # What a path gives for a variable that it never reads.
        self._flat_axes, self._loops = flat_axes or (), list[Op]()
        self._distinct = distinct
        self._renamed: dict[Value, Value] = {}
        self._facts: dict[Value, dict[int, Value]] = {}
        self._numbers: dict[Any, Value] = {}
        self._sources = pointer_sources(Function("", region))
        ops = region.ops if flat_axes is None else [_with_returns_as_leaves(region)]
        with active().builder.inside(self.body):
            self._sequence(ops, {_EXIT: constant(0, i32)})
        self.body.results = [self._value(output) for output in outputs]

    def _value(self, value: Value) -> Value:
        """What has taken its place. A pointer that varies is a number, which says which one it is."""
        if isinstance(value.type, PointerType) and value not in self._sources:
            return self._number(value)
        return self._renamed.get(value, value)

    def _number(self, thing: Any) -> Value:
        return self._numbers.setdefault(thing, constant(len(self._numbers) + 1, i32))

    def _anything(self, type: Any) -> Value:
        self.undefined.add(value := Value(type, None, 0) if isinstance(type, TileType) else constant(0, type))
        return value

    def _sequence(self, ops: list[Op], variables: Variables) -> Outcomes:
        for place, op in enumerate(ops):
            op = self._as_branches(op)
            if op.name == "if":
                arms, is_last = [arm.ops for arm in op.regions], False
                if any(arm and arm[-1].name == "leave" for arm in arms):  # The rest belongs to the other arm.
                    arms, is_last = [arm.ops + ops[place + 1 :] * (not arm.terminated) for arm in op.regions], True
                runs = [functools.partial(self._sequence, arm) for arm in arms]
                outcomes = self._branch(self._value(op.operands[0]), runs, variables, op)
                if is_last:
                    return outcomes
            elif op.regions:
                outcomes = (self._block if op.name == "block" else self._loop)(op, variables)
            elif op.name in ("leave", "repeat"):
                variables.update({(op.name, op.target, at): self._value(x) for at, x in enumerate(op.operands)})
                variables[_EXIT] = self._number(op.target) if op.name == "leave" else variables[_EXIT]
                return {op.target if op.name == "leave" else None}
            elif op.name in ("exit", "unreachable"):
                active().builder.region.ops += [op] * (op.name == "exit")
                return set()
            else:
                self._plain(op, variables)
                continue
            if outcomes != {None}:
                return self._unless_leaving(ops[place + 1 :], outcomes, variables, op) if None in outcomes else outcomes
        return {None}

    def _unless_leaving(self, rest: list[Op], outcomes: Outcomes, variables: Variables, after: Op) -> Outcomes:
        def go_on(inner: Variables) -> Outcomes:
            inner[_EXIT] = constant(0, i32)
            return self._sequence(rest, inner)

        if not rest:
            return outcomes
        return self._branch(pure("eq", variables[_EXIT], 0), [go_on, lambda _: outcomes - {None}], variables, after)

    def _branch(self, condition: Value, arms: list[Any], variables: Variables, source: Op) -> Outcomes:
        if condition.constant is not None:
            return arms[0 if condition.constant else 1](variables)
        builder, node, blocks = active().builder, Op("if", [condition]), [Block(), Block()]
        node.regions, node.location, ends = [*blocks], source.location, []
        for block, arm in zip(blocks, arms, strict=True):
            with builder.inside(block):
                ends.append((arm(inner := dict(variables)), inner))
        is_empty = not any(block.ops for block in blocks)
        made = {value for block in blocks for op in block.ops for value in op.results}
        variables.clear()
        for key in {**ends[0][1], **ends[1][1]}:
            matters = [key[1] in outcomes if key[0] == "leave" else bool(outcomes) for outcomes, _ in ends]
            values = [inner.get(key) if flag else None for flag, (_, inner) in zip(matters, ends, strict=True)]
            known = [value for value in values if value is not None]
            if not known or len(known) < sum(matters):
                continue
            if identity(known[0]) == identity(known[-1]) and known[0] not in made:
                variables[key] = known[0]
            elif is_empty and not isinstance(known[0].type, TileType):
                variables[key] = pure("select", condition, *known)
            else:
                variables[key] = Value(known[0].type, node)
                node.results.append(variables[key])
                for block, value in zip(blocks, values, strict=True):
                    block.results.append(value or self._anything(known[0].type))
        if node.results or not is_empty:
            builder.append(node)
        return ends[0][0] | ends[1][0]

    def _block(self, op: Op, variables: Variables) -> Outcomes:
        outcomes = self._sequence(op.body.ops, variables)
        if op not in outcomes:
            return outcomes
        self._renamed.update({result: variables.pop(("leave", op, at)) for at, result in enumerate(op.results)})
        code, others = variables[_EXIT], outcomes - {op}
        variables[_EXIT] = pure("select", pure("eq", code, self._number(op)), 0, code) if others else constant(0, i32)
        return others | {None}

    def _loop(self, op: Op, variables: Variables) -> Outcomes:
        for inner in op.body.walk():
            self._forget(inner, variables)
        builder, body = active().builder, Block()
        node = Op(op.name, map(self._value, op.operands), **op.attrs)
        node.regions, node.location = [body], op.location
        types = [i64] * (op.name == "for") + [value.type for value in initial_values(node)]
        body.params = [Value(type, node) for type in types]
        self._renamed.update(zip(op.body.params, body.params, strict=True))
        inside = {key: value for key, value in variables.items() if key[0] in ("exit", "memory")}
        inside |= {("repeat", op, at): value for at, value in enumerate(carried_values(node))}
        self._loops.append(node)
        with builder.inside(body):
            exits = self._sequence(op.body.ops, inside) - {None}
            body.results = [inside.get(("repeat", op, at), value) for at, value in enumerate(carried_values(node))]
            node.results = [Value(value.type, node) for value in body.results]
            self._renamed.update(zip(op.results, node.results, strict=False))
            if exits or op.name == "loop":
                self._break_out(node, inside, variables, exits)
        self._loops.pop()
        builder.append(node)
        return exits | {None} if op.name == "for" else exits

    def _break_out(self, node: Op, inside: Variables, after: Variables, exits: Outcomes) -> None:
        """Pass on what each `leave` gives as the loop's results, and count its turns."""
        (body,), code = blocks_of(node), inside.get(_EXIT, constant(0, i32))

        def carry(initial: Value, following: Callable[[Value], Value]) -> Value:
            node.operands.append(initial)
            body.params.append(Value(initial.type, node))
            body.results.append(following(body.params[-1]))
            node.results.append(Value(initial.type, node))
            return node.results[-1]

        places, taken = {value: at for at, value in enumerate(carried_values(node))}, set()
        for key, value in [(key, value) for key, value in inside.items() if key[0] == "leave" and key[1] in exits]:
            # A running sum leaves in its own place, so that it can still be seen to be one.
            sums = (places[term] for term in _summands(value) if term in places and term.type == value.type)
            if (at := next((at for at in sums if (key[1], at) not in taken), None)) is None:
                after[key] = carry(self._anything(value.type), lambda _, given=value: given)  # type: ignore[misc]
                continue
            taken.add((key[1], at))
            sides = [
                lambda inner, side=side: inner.update({("",): side}) or {None} for side in (value, body.results[at])
            ]
            self._branch(pure("eq", code, self._number(key[1])), sides, chosen := dict[Any, Value](), node)
            body.results[at], after[key] = chosen["",], node.results[at]
        has_one_way_out = node.name == "loop" and len(exits) == 1
        after[_EXIT] = self._number(*exits) if has_one_way_out else carry(constant(0, i32), lambda _: code)
        body.goes_on = pure("eq", code, 0)
        node.attrs["turns"] = carry(ZERO, lambda count: pure("add", count, ONE))

    def _as_branches(self, op: Op) -> Op:
        """`op`, or a block that does the same if it chooses between tiles, or uses a pointer that varies."""
        varying = next((value for value in op.operands if value in self._sources), None)
        if op.name == "select" and isinstance(op.result.type, TileType):
            choices: list[Any] = [(op.operands[0], [], op.operands[1:2]), (TRUE, [], op.operands[2:])]
        elif varying is not None and not (op.regions or op.name in ("leave", "repeat", "select")):
            roots = [x for x in reachable([varying], self._sources) if x not in self._sources and x.constant is None]
            choices = []
            for root in sorted(roots, key=lambda root: root.serial):
                copy = clone(op, {varying: root})
                self._facts.pop(op.operands[0], None)
                choices.append((pure("eq", self._value(varying), self._number(root)), [copy], copy.results))
        else:
            return op
        block = Op("block", regions=1)
        block.results = op.results
        for number, (condition, ops, results) in enumerate(choices, 1):
            test = Op("if", [TRUE if number == len(choices) else condition], regions=2)
            test.body.ops = [*ops, Op("leave", results)]
            test.body.ops[-1].target = block
            block.body.ops.append(test)
        block.body.ops.append(Op("unreachable"))
        return block

    def _plain(self, op: Op, variables: Variables) -> None:
        facts = [self._facts[value] for value in op.operands[: 2 if op.name == "and" else 1] if value in self._facts]
        is_choice = op.name == "select"
        op.operands = [x if isinstance(x.type, PointerType) and not is_choice else self._value(x) for x in op.operands]
        if op.name == "indexed":
            self._facts[op.result] = dict(zip(op.attrs["axes"], op.operands, strict=True))
        elif facts and op.name == "and":
            self._facts[op.result] = facts[0] if len(facts) == 1 or facts[0] is facts[1] else {}
        elif facts and any(value in self._distinct for value in op.operands):
            self.rows[op] = facts[0]
        if op.name in ALLOCATIONS:
            self.allocations[op] = tuple(self._loops)
        elif op.name == "most_turns":
            self._loops[-1].attrs["most"] = op.attrs["count"]
        elif (same := self._simplified(op) or self._forwarded(op, variables)) is not None:
            self._renamed[op.result] = same
        elif op.name not in _HINTS:
            active().builder.append(op)

    def _simplified(self, op: Op) -> Value | None:
        if op.name in ("indexed", "may_be_partial", "must_wait"):
            return TRUE
        block = self.indices.block
        if block and (op.name == "block_dim" or (op.name == "thread_idx" and block[op.attrs["axis"]] == 1)):
            return constant(block[op.attrs["axis"]] if op.name == "block_dim" else 0, i64)
        if op.name in ("grid_dim", "block_idx") and op.attrs["axis"] in self._flat_axes:
            return ONE if op.name == "grid_dim" else ZERO
        if op.name in ("lt", "eq") and sorted(map(_sign, op.operands)) == [0, 1]:
            return constant(op.name == "lt" and _sign(op.operands[1]) == 1, bool_)  # A range's step hides its counter.
        if op.name == "select" and isinstance(op.result.type, PointerType):
            return pure("select", *op.operands)
        return fold(op.name, op.operands, op.result.type) if is_pure(op) and len(op.results) == 1 else None

    def _forwarded(self, op: Op, variables: Variables) -> Value | None:
        """Note what an access shows of memory, and give a load's value if that is known already."""
        if op.name not in ("load", "store"):
            self._forget(op, variables)
            return None
        predicate, pointer, index = op.operands[:3]
        value, place = (op.results or op.operands[3:])[0], self.indices.sum(index)
        key = "memory", pointer, place, op.attrs.get("holds", value.type)
        if op.name == "store":
            self._forget(op, variables, lambda x: x[1] is pointer and x[3] is key[3] and x[2].terms == place.terms)
            variables.pop(key, None)
        if predicate.constant is not True and not can_fail(op):  # Then it may be meant to give zero.
            return None
        if key in variables and can_fail(op):
            active().builder.append(Op("require", [predicate], site=op.attrs["site"]), op.location)
        found = variables.get(key)
        variables.setdefault(key, value)
        return found

    def _forget(self, op: Op, variables: Variables, is_apart: Callable[[Any], bool] = lambda _: False) -> None:
        """Drop what is known of the memory that `op` may change, or may let other threads change."""
        if TRAITS[op.name].memory in (Memory.NONE, Memory.READS) or op.name in (*_HINTS, *_LEAVE_MEMORY_ALONE):
            return
        pointers = reachable([value for value in op.operands if isinstance(value.type, PointerType)], self._sources)
        classes = {self.class_of(pointer) for pointer in pointers if pointer not in self._sources}
        waits = op.name != "store" and op.attrs.get("order") != "relaxed"
        for key in [key for key in variables if key[0] == "memory" and not is_apart(key)]:
            if self.class_of(key[1]) in classes or (waits and key[1].type is not LOCAL):
                del variables[key]


def _sign(value: Value) -> int:
    """0 for the integer zero, 1 for what is plainly more, and otherwise -1."""
    is_maximum = value.op is not None and value.op.name == "max"
    is_positive = is_maximum and any((operand.constant or 0) > 0 for operand in value.op.operands)  # type: ignore[union-attr]
    return 0 if value.constant == 0 and value.type is i64 else 1 if is_positive else -1


def _summands(value: Value) -> list[Value]:
    """`value`, and the values from which it comes by adding."""
    found = [value]
    for term in found:
        if (op := term.op) is None or term not in op.results or (op.regions and not isinstance(op.body, Block)):
            continue
        at = op.results.index(term)
        if op.regions:
            sources = [arm.results[at] for arm in blocks_of(op)] if op.name == "if" else [initial_values(op)[at]]
        elif op.name == "call":
            sources = op.operands[at : op.attrs["callee"].inputs][:1] if op.attrs["callee"].rule is PASSES else []
        else:
            first = {"add": 0, "sub": 0, "cast": 0, "tile_map": 0, "select": 1, "fused_multiply_add": 2}
            sources = op.operands[first.get(op.name, len(op.operands)) :]
        found += [source for source in sources if source not in found]
    return found


def _with_returns_as_leaves(region: Region) -> Op:
    """The kernel as a block, which a thread leaves if it `stays` for the reverse sweep."""
    whole = Op("block", regions=1)
    for op in region.walk():
        if "stays" in op.attrs:
            op.name, op.target = "leave", whole
    whole.body.ops = region.ops
    return whole
