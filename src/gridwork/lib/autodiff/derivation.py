"""The steps by which some code becomes a forward sweep and a reverse sweep, in order."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from gridwork.core.errors import CompileError
from gridwork.frontend.session import active
from gridwork.ir.nodes import CONSTANT, LOCAL, SHARED, Function, Op, Region, Value
from gridwork.ir.ops import can_fail, effect_of
from gridwork.ir.ops.declaration import Effect
from gridwork.lang.differentiable import differentiating
from gridwork.lib.autodiff import emitting
from gridwork.lib.autodiff.analyses.activity import Activity, holds_floats
from gridwork.lib.autodiff.analyses.memory import READ, WRITE, Access, Accesses, is_barrier, is_signal, value_of
from gridwork.lib.autodiff.inlining import Inliner, copy_of
from gridwork.lib.autodiff.reverse import Gradients, Reverse
from gridwork.lib.autodiff.rules import scopes
from gridwork.lib.autodiff.shadows import Shadow, count_in, new_shadow
from gridwork.lib.autodiff.slices import Emitter
from gridwork.lib.autodiff.tape import Measure, Tapes
from gridwork.lib.autodiff.tree import ALLOCATIONS, Tree, blocks_of
from gridwork.passes import pipeline

_ONLY_REPORT = ("require", "print", "fail", "collective", "shuffle", "ballot")
_UNREPEATABLE = (
    "The gradient depends on the order in which threads did this, which may differ when the kernel is run again. "
    "Do it in a launch that carries no gradient, and store what it finds for the next."
)


@dataclass
class Setting:
    """What is known of the code's surroundings."""

    is_first_run: bool = False  # Otherwise the code has had its effects already, and has been seen not to fail.
    shadows: dict[Value, Shadow] = field(default_factory=dict)  # Of memory that is made outside it.
    # The rest is for a whole kernel.
    classes: dict[Value, Any] | None = None  # Equal for arguments that overlap.
    flat_axes: tuple[int, ...] | None = None
    measure: Measure | None = None
    distinct: Collection[Value] = ()  # The arguments in which no two indices give one element.
    unwritten: Collection[Value] = ()  # Those that the forward launch has been shown never to write.


@contextmanager
def recorded(region: Region) -> Iterator[None]:
    """Have the frontend put code that is to be differentiated in `region`."""
    builder = active().builder
    outer, builder.locate = builder.locate, active().location  # So that any operation can be refused at its line.
    try:
        with builder.inside(region), differentiating(True):
            yield
    finally:
        builder.locate = outer


class Derivation:
    """`inputs` are values and pointers whose gradients are wanted. The outputs are `outputs`, and all with a shadow."""

    def __init__(self, region: Region, outputs: list[Value], inputs: Iterable[Value], setting: Setting) -> None:
        self.setting, self._own = setting, {op.result for op in region.walk() if op.name in ALLOCATIONS}
        outputs = _with_roundings_fixed(region, outputs)
        self.tree = Tree(region, outputs, self._class_of, setting.flat_axes, {*self._own, *setting.distinct})
        self.accesses = Accesses(self.tree, setting.flat_axes or ())
        writes = [access for found in self.accesses.of.values() for access in found if access.kind != READ]
        ends = [*self.tree.body.results, *(access.root for access in writes if access.root in setting.shadows)]
        # A workspace is zeroed once for a launch, so a function's would still hold the gradients of its last call.
        fresh = [
            op.result for op in self.tree.allocations if setting.flat_axes is not None or not op.attrs.get("zeroed")
        ]
        self.activity = Activity(self.tree, inputs, ends, {*fresh, *setting.shadows}, setting.unwritten)
        for op in self.tree.body.walk():
            if "callee" in op.attrs and op.attrs["callee"].is_nudge:
                siblings = [value for value in op.operands[0].op.results if value not in op.operands]  # type: ignore[union-attr]
                op.attrs |= {"nudges": True} if any(value in self.activity for value in siblings) else {}

    def _class_of(self, pointer: Value) -> Any:
        if (
            pointer in self._own
            or pointer.type is CONSTANT
            or (pointer in self.setting.shadows and not self.setting.classes)
        ):
            return pointer
        return pointer.type if self.setting.classes is None else self.setting.classes.get(pointer, pointer)

    def emit(self, seeds: list[Value | None]) -> tuple[list[Value], Gradients]:
        """Emit both sweeps, from the outputs' gradients. Give a first run's outputs, and the inputs' gradients."""
        session, whole, undo = active(), Region(), dict[Op, Op]()
        with session.builder.inside(whole):
            shadows = self._allocate()
            while True:  # Which stores must be undone is seen only after their reverse has been built.
                tapes = Tapes(self.tree.indices, Region(), self.setting.measure)
                sweep = Reverse(
                    self.accesses, self.activity, shadows, tapes, undo, self.setting.is_first_run, pull_back
                )
                code = sweep.code(self.tree.body, seeds)
                if not (stores := [op for op in sweep.wants_undone if op not in undo]):
                    break
                undo |= {op: self._load_before(op) for op in stores}
            self._clear_restored(undo)
            if any(op.name == "store" and op.operands[1].type is SHARED for op in whole.walk()):
                session.emit("barrier", scope="block")
            whole.ops += tapes.prologue.ops
            wanted = self.tree.body.results if self.setting.is_first_run else []
            forward = self._forward_sweep(sweep, [*code.used, *wanted, *(load.result for load in undo.values())])
            forward.block(self.tree.body)
            tapes.end_forward_sweep()
            gradients = code.splice(forward.mapping)
            if self.setting.flat_axes is None:
                self._wait_again(sweep)
        inliner = Inliner()
        session.builder.region.ops += whole.ops if session.is_differentiating else inliner.inline(whole.ops)
        outputs = [inliner.get(forward.get(value)) for value in wanted]
        return outputs, {value: inliner.get(gradient) for value, gradient in gradients.items()}

    def _wait_again(self, sweep: Reverse) -> None:
        """Code after a function relies on its barriers, but the reverse sweep has used the same memory since."""
        reread = (access.root for op in sweep.reread for access in self.accesses.of[op])
        if sweep.mirrors_barriers or any(root.type is not LOCAL for root in reread):
            for op in {scopes.who_waits(op): op for op in self.tree.body.walk() if is_barrier(op)}.values():
                scopes.reverse(sweep, op, [])

    def _allocate(self) -> dict[Value, Shadow]:
        shadows = dict(self.setting.shadows)
        for op in self.tree.allocations:
            op.operands = list(map(emitting.recomputed, op.operands))
            active().builder.append(op)
            if op.result in self.activity:
                types = [_type_moved(access) for access in self.accesses.by_class[op.result] if holds_floats(access)]
                shadows[op.result] = new_shadow(op, list(filter(None, types)))
        return shadows

    def _load_before(self, store: Op) -> Op:
        load = Op("load", store.operands[:3], [store.operands[3].type], site=0)
        blocks = [self.tree.body, *(block for op in self.tree.body.walk() for block in blocks_of(op))]
        ops = next(block.ops for block in blocks if store in block.ops)
        ops.insert(ops.index(store), load)
        return load

    def _clear_restored(self, undo: dict[Op, Op]) -> None:
        """What a store overwrites is now read, so it must have been written."""
        for root, type in {op.operands[1]: load.result.type for op, load in undo.items()}.items():
            if root in self._own:
                emitting.clear(root, type, count_in(root.op, type))  # type: ignore[arg-type]

    def _forward_sweep(self, sweep: Reverse, wanted: list[Value]) -> Emitter:
        """What must run forwards: all effects the first time, and after that only what the reverse sweep needs."""
        accesses, is_first_run, tapes = self.accesses, self.setting.is_first_run, sweep.tapes.by_loop
        ops, live, effects = [op for op in self.tree.body.walk() if not op.regions], set[Value](), set[Op]()
        kept = [op for op in ops if (_has_effects(op) if is_first_run else self._is_always_kept(op))]
        values = [*wanted, *(value for tape in tapes.values() for value in tape.values)]
        new, seen = [*kept, *sweep.undo, *tapes], set[Op]()
        while values or new or not seen.issuperset(sweep.reread):
            sweep.slicer.close(live, effects, values, new)
            running = (*sweep.reread, *effects, *(value.op for value in live))
            fresh = [op for op in dict.fromkeys(running) if op in accesses.of and op not in seen]
            seen.update(fresh)
            reads = [access for op in fresh for access in accesses.of[op] if _reads(access, live)]
            writes = [
                x for read in reads for x in accesses.beside(read) if x.kind != READ and accesses.may_follow(x, read)
            ]
            values, new = [], [write.op for write in writes if write.op not in effects]
            if writes or sweep.undo:
                new += [op for op in ops if (is_barrier(op) or is_signal(op)) and op not in effects]
        for op in () if is_first_run else ops:
            is_atomic = op.name == "atomic" or (op.name == "effect_call" and op.attrs["callee"].wait is None)
            if is_atomic and (not live.isdisjoint(op.results) or (op in effects and "is_unrepeatable" in op.attrs)):
                raise CompileError(_UNREPEATABLE, op.location)
        return Emitter(live, {}, effects, tapes, reports_faults=is_first_run)

    def _is_always_kept(self, op: Op) -> bool:
        """A thread that ends must do so again, and what is not understood is left as it is."""
        if op.name == "collective":
            op.operands, op.attrs["own"] = [], 0
            return True
        kinds = {access.kind for access in self.accesses.of.get(op, ())}
        is_understood = (kinds and WRITE not in kinds) or op.name in (
            "atomic",
            "effect_call",
            "barrier",
            "fence",
            "tile_each",
            *_ONLY_REPORT,
        )
        return op.name == "exit" or (effect_of(op) in (Effect.WRITES, Effect.COLLECTIVE) and not is_understood)


def _reads(access: Access, live: set[Value]) -> bool:
    return access.kind == READ or (access.place is not None and not live.isdisjoint(access.op.results))


def _has_effects(op: Op) -> bool:
    callee = op.attrs.get("callee")
    inner = Region()
    inner.ops = callee.ops if callee else []
    may_fail = any(can_fail(step) or step.name in ("fail", "print") for step in inner.walk())
    return may_fail or can_fail(op) or effect_of(op) not in (Effect.PURE, Effect.READS)


def _type_moved(access: Access) -> Any:
    op = access.op
    if op.name in ("tile_load", "tile_store"):
        return (op.results or op.operands)[0].type.dtype
    return access.place and value_of(access).type


def _with_roundings_fixed(region: Region, outputs: list[Value]) -> list[Value]:
    """Decide how each float is rounded now, so that a value has the same bits however often it is computed."""
    session, use = active(), Op("print", outputs)
    region.params, region.ops = (
        session.function.body.params,
        [use, *region.ops] if region.terminated else [*region.ops, use],
    )
    with recorded(Region()):
        pipeline.fix_roundings(Function("", region), session.target)
    region.ops.remove(use)
    return use.operands


def pull_back(
    ops: list[Op],
    outputs: list[Value],
    mapping: dict[Any, Any],
    seeds: list[Any],
    inputs: list[Value],
    shadows: dict[Value, Shadow] | None = None,
) -> Gradients:
    """The gradients of `inputs`, for code that has already run. `mapping` renames what it takes from outside."""
    region, mapping = Region(), dict(mapping)
    region.ops = copy_of(ops, mapping)
    results = [mapping.get(value, value) for value in outputs]
    return Derivation(region, results, inputs, Setting(shadows=shadows or {})).emit(seeds)[1]
