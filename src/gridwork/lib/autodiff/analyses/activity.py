"""Finds the values and the memory that carry a gradient: those on a path from an input to an output.

An operation with no rule passes a gradient on too, so that it is refused if it turns out to be on such a path.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from gridwork.core.dtypes import f32, f64, u8, u16
from gridwork.core.errors import CompileError
from gridwork.core.structs import number_types
from gridwork.ir.nodes import Op, PointerType, TileType, Value, walk
from gridwork.ir.ops import COMPARISONS, carried_values, effect_of, initial_values, passed_on
from gridwork.ir.ops.declaration import Effect
from gridwork.lang.differentiable import PASSES
from gridwork.lang.tensors.storage import wholes
from gridwork.lib.autodiff.analyses.memory import ADD, Access, accesses_by, value_of
from gridwork.lib.autodiff.rules import arithmetic, functions
from gridwork.lib.autodiff.tree import LOOPS, Block, Tree, blocks_of

_OUTSIDE = "outside"  # Where a gradient is lost.
_FLAT = (*COMPARISONS, "in_bounds", "round_down", "round_up", "round_towards_zero", "round_to_even")
_NO_GRADIENT = (*_FLAT, "ballot", "print", "fail", "require", "collective", "uniform")
_ADVICE = "Use `gw.stop_gradient` on what goes in, or put this in a function with `gw.with_gradient`."


def is_inexact(value: Value) -> bool:
    """Whether it may be a float. A narrow one travels as its bits."""
    return value.type.dtype.kind in "fc" if isinstance(value.type, TileType) else value.type in (f32, f64, u16, u8)


def holds_floats(access: Access) -> bool:
    op = access.op
    if op.name in ("tile_load", "tile_store"):
        return is_inexact((op.results or op.operands)[0])
    return access.place is None or (op.attrs["holds"].is_float if "holds" in op.attrs else is_inexact(value_of(access)))


class Activity:
    def __init__(
        self,
        tree: Tree,
        inputs: Iterable[Value],
        outputs: Iterable[Value],
        shadowed: Collection[Value],
        unwritten: Collection[Value],
    ):
        """Inputs and outputs may be pointers. Memory that is `shadowed` has room for a gradient."""
        self._tree, self._shadowed, self._unwritten = tree, shadowed, unwritten
        self._forwards, self._backwards = defaultdict[Any, list[Any]](list), defaultdict[Any, list[Any]](list)
        self._refusals: list[tuple[Any, Any, Op, str]] = []
        self._inner_pointers: set[Value] = set()
        for op in tree.body.walk():
            self._connect(op)
        self._varied = _reached(map(self._node, inputs), self._forwards)
        self._useful = _reached([_OUTSIDE, *map(self._node, outputs)], self._backwards)
        for source, target, op, problem in self._refusals:
            if source in self._varied and target in self._useful:
                raise CompileError(problem, op.location)

    def __contains__(self, value: Value) -> bool:
        return (node := self._node(value)) in self._varied and node in self._useful

    def _node(self, value: Any) -> Any:
        is_root = isinstance(getattr(value, "type", None), PointerType) and value not in self._inner_pointers
        return self._tree.class_of(value) if is_root else value

    def _flow(self, sources: Iterable[Any], targets: Iterable[Any], refusal: tuple[Op, str] | None = None) -> None:
        ends = list(map(self._node, targets))
        for source in map(self._node, sources):
            self._forwards[source] += ends
            for target in ends:
                self._backwards[target].append(source)
                self._refusals += [(source, target, *refusal)] if refusal else []

    def _pass(self, pairs: Iterable[tuple[Value, Value]]) -> None:
        for receiver, source in pairs:
            if isinstance(source.type, PointerType):  # In a tile's function. They are one memory.
                self._inner_pointers.update([receiver] if receiver is not source else [])
                self._flow([receiver], [source])
            self._flow([source], [receiver])

    def _connect(self, op: Op) -> None:
        if op.regions and isinstance(op.body, Block):
            receivers = carried_values(op) if op.name in LOOPS else op.results
            for block in blocks_of(op):
                self._pass(zip(receivers, block.results, strict=True))
            if op.name in LOOPS:
                self._pass([*zip(receivers, initial_values(op), strict=True), *zip(op.results, receivers, strict=True)])
        elif op.regions or op.name in ("leave", "repeat"):
            self._pass(passed_on(op))
        elif op.name in _NO_GRADIENT or op.attrs.get("only_tested"):
            return
        elif "body" in op.attrs:
            self._connect_body(op)
        elif (accesses := list(accesses_by(op))) and (accesses[0].place or op.name in ("tile_load", "tile_store")):
            self._connect_access(accesses[0])
        elif "callee" in op.attrs:
            self._connect_call(op)
        elif op.name == "select":
            self._pass((op.result, operand) for operand in op.operands[1:])
        elif op.name == "shuffle":
            self._flow(op.operands[:1], op.results)
        elif op.name == "cast" and op.operands[0].type.is_float:
            self._flow(op.operands, op.results if op.result.type.is_float else [])
        elif op.name.startswith("tile_") or op.name == "deferred":
            self._flow(op.operands, filter(is_inexact, op.results))
        elif op.results and op.result.type in (f32, f64) and op.name != "cast" and arithmetic.has_rule(op.name):
            self._flow(op.operands, op.results)
        else:
            self._refuse(op, op.operands, _name_of(op))

    def _refuse(self, op: Op, sources: list[Value], what: str) -> None:
        escapes = effect_of(op) not in (Effect.PURE, Effect.READS) or op.name == "address"
        problem = f"No gradient can pass through {what}. {_ADVICE}"
        self._flow(sources, [*op.results, *[_OUTSIDE] * escapes], (op, problem))

    def _connect_access(self, access: Access) -> None:
        op, root = access.op, access.root
        moved = value_of(access) if access.place else (op.results or op.operands)[0]
        dtype = op.attrs.get("holds") or (moved.type.dtype if isinstance(moved.type, TileType) else None)
        own = [part.real for part in number_types(wholes.get()[root].dtype)] if root in wholes.get() else []
        if dtype is not None and dtype.real not in own and any(part.is_float for part in own):
            self._refuse(op, [root], "memory that is viewed as another type")
        elif op.name in ("load", "tile_load"):
            self._flow([root], [moved] if holds_floats(access) else [])
        if op.name in ("load", "tile_load") or root in self._unwritten:
            return
        if not holds_floats(access):
            self._refuse(op, [moved], "a float's bits")
        elif root in self._inner_pointers or root in self._shadowed:
            self._flow([moved], [root])
        else:
            self._refuse(op, [moved], "a write to this memory, which has no gradient")
        if access.kind == ADD:
            problem = "The result of a float's atomic add depends on the threads' order, so it has no gradient."
            self._flow(
                [root] if holds_floats(access) else [], op.results, (op, f"{problem} Read the sum after a barrier.")
            )

    def _connect_call(self, op: Op) -> None:
        callee = op.attrs["callee"]
        inputs, captured = op.operands[: callee.inputs], op.operands[callee.inputs :]
        if callee.rule is PASSES:
            self._pass(zip(op.results, inputs, strict=False))
        elif callee.rule is None or (isinstance(callee.rule, str) and not functions.has_rule(callee.rule)):
            self._refuse(op, op.operands, callee.name if callee.rule is None else f"`{callee.name}`")
        elif not (isinstance(callee.rule, str) and callee.rule in functions.STEPS):
            self._flow(inputs, filter(is_inexact, op.results))
            problem = (
                f"`{callee.name}` has a `with_gradient` rule for its arguments, but it also reads something else that "
                "carries a gradient. Pass that as a number or a small tensor."
            )
            self._flow(captured, filter(is_inexact, op.results), (op, problem))

    def _connect_body(self, op: Op) -> None:
        body = op.attrs["body"]
        tiles, parameters = op.operands[: len(op.operands) - len(body.captured)], iter(body.parameters)
        if op.name not in ("tile_map", "tile_each"):
            self._flow(tiles, filter(is_inexact, op.results))
            self._refuse(op, op.operands[len(tiles) :], "a variable that a scan's `op` captures")
            return
        for tile in tiles:
            self._flow([tile], [next(parameters) for _ in range(1 + tile.type.dtype.is_complex)])
        self._pass(zip(body.captured, op.operands[len(tiles) :], strict=True))
        for inner in walk(body.ops):
            self._connect(inner)
        refusal = None if is_inexact(op.result) else (op, f"No gradient can pass through a float's bits. {_ADVICE}")
        self._flow(body.results, [_OUTSIDE] if refusal else op.results, refusal)


def _name_of(op: Op) -> str:
    if op.name in ("asm", "address"):
        return "inline assembly"
    is_on_bits = effect_of(op) is Effect.PURE
    return "`gw.bitcast`, or any other use of a float's bits" if is_on_bits else f"the instruction `{op.name}`"


def _reached(starts: Iterable[Any], edges: dict[Any, list[Any]]) -> set[Any]:
    found, pending = set(), list(starts)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += edges.get(node, ())
    return found
