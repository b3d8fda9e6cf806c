"""Run-time control flow, built from Python callbacks. Nothing here knows syntax."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from gridwork.core.dtypes import bool_
from gridwork.frontend import registry
from gridwork.frontend.flow import merge
from gridwork.frontend.flow.loop_types import LoopTypeCache
from gridwork.frontend.flow.merge import Form, Path
from gridwork.frontend.session import PathEnded, Session, active
from gridwork.frontend.state import Cell, Changes, Mark, Variables
from gridwork.frontend.values import UNBOUND, Conflict, Scalar, scalar
from gridwork.ir.nodes import Op, Region, TileType, Value, next_serial

_MOST_LOOP_PASSES = 200


class Live(NamedTuple):
    """Which of one frame's variables may be read later. Cells elsewhere may, unless `outer` says not."""

    variables: Variables | None = None
    names: frozenset[str] = frozenset()
    captured: frozenset[str] = frozenset()
    outer: Live | None = None  # In a generator, that of the loop which it yields to.

    def includes(self, cell: Cell) -> bool:
        if cell.owner is self.variables:
            return cell.key in self.names or cell.key in self.captured
        return self.outer is None or self.outer.includes(cell)


EVERYTHING = Live()


class LoopHints(NamedTuple):
    live: Live = EVERYTHING
    assigned: Iterable[str] = ()  # Variables of `live`'s frame that the body assigns to.
    fields: Iterable[Cell] = ()  # Other cells that it is known to change.
    strip_miner: Any = None  # Builds each counted loop in place of `counted_loop`, if the loop must pause now and then.
    unrolled: bool = False  # Whether the items are being collected, so that no loop may be left for run time.

    def cells(self) -> list[Cell]:
        return [*(Cell(self.live.variables, key) for key in sorted(self.assigned)), *self.fields]


class LoopSource:
    """Something that a run-time loop can go over."""

    holds_run_time_values = True
    described_as = "sequence"

    def __repr__(self) -> str:
        return f"<{self.described_as}>"

    def each(self, body: Callable[[Any], Any], hints: LoopHints) -> None:
        raise NotImplementedError

    def items(self, expected: int | None = None) -> list[Any]:
        """Every item, now. `expected` is how many an unpacking needs."""
        raise NotImplementedError


class _Exit(NamedTuple):
    region: Region
    changes: Changes
    value: Any


@dataclass(eq=False)
class Label:
    """The end of a block."""

    block: Op
    mark: Mark
    exits: list[_Exit] = field(default_factory=list)

    def leave(self, value: Any = None) -> NoReturn:
        session = active()
        self.exits.append(_Exit(session.builder.region, session.state.changes(self.mark), value))
        session.builder.jump("leave", self.block, [])
        raise PathEnded


def end_thread(**attrs: Any) -> NoReturn:
    active().emit("exit", **attrs)
    raise PathEnded


def end_thread_if_faulted() -> None:
    """For a loop that has no count. A bad read gives 0, which could keep it going for ever."""
    branch(scalar(active().emit("faulted", types=[bool_]).result), end_thread, lambda: None)


def labelled(body: Callable[[Label], Any], live: Live = EVERYTHING) -> Any:
    """Run `body`, which may leave early through its label. Give the value that it returns or leaves with."""
    session = active()
    label = Label(Op("block", regions=1), session.state.begin())
    region = label.block.body
    cursor = session.frame, session.node
    session.labels.append(label)
    with session.builder.inside(region):
        try:
            value = body(label)
            if label.exits:
                label.leave(value)
            falls_through = True
        except PathEnded:
            falls_through = False
    session.labels.pop()
    session.frame, session.node = cursor
    if len(label.exits) == 1 and region.ops[-1].target is label.block:
        region.ops.pop()
        value, falls_through = label.exits.pop().value, True
    if label.exits:
        session.state.undo(label.mark)
        return _join_exits(session, label, live)
    session.state.commit(label.mark)
    _splice(session, region)
    if not falls_through:
        raise PathEnded
    return value


def branch(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any], live: Live = EVERYTHING) -> Any:
    """`if_true() if condition else if_false()`, where the condition is a bool or a run-time bool."""
    if not isinstance(condition, Scalar):
        return if_true() if condition else if_false()
    session = active()
    op = Op("if", [condition.value], regions=2)
    op.location = session.location()
    cursor = session.frame, session.node
    mark, first = _run_arm(session, op.regions[0], if_true)
    session.frame, session.node = cursor
    if first is None:
        session.builder.append(op)
        return if_false()
    _, second = _run_arm(session, op.regions[1], if_false)
    session.frame, session.node = cursor
    if second is None:
        # What follows is reached only through the first arm, so that arm's values stay in scope if it moves out.
        op.regions[0] = Region()
        session.builder.append(op)
        _splice(session, first.region)
        for cell, value in first.changes.items():
            session.state.write(cell, value)
        return first.value
    label = Label(Op("block", regions=1), mark, [first, second])
    for region in op.regions:
        with session.builder.inside(region):
            session.builder.jump("leave", label.block, [])
    label.block.body.ops = [op, Op("unreachable")]
    return _join_exits(session, label, live, plain_if=op)


def _run_arm(session: Session, region: Region, arm: Callable[[], Any]) -> tuple[Mark, _Exit | None]:
    mark = session.state.begin()
    with session.builder.inside(region):
        try:
            value = arm()
            exit = _Exit(region, session.state.changes(mark), value)
        except PathEnded:
            exit = None
    session.state.undo(mark)
    return mark, exit


def _splice(session: Session, region: Region) -> None:
    session.builder.region.ops += region.ops
    if region.ops:
        session.moved[region] = session.builder.region


def _cells_to_merge(session: Session, all_changes: Iterable[Changes], first_serial: int, live: Live) -> list[Cell]:
    cells = dict.fromkeys(cell for changes in all_changes for cell in changes)
    return [cell for cell in cells if session.state.birth(cell.owner) < first_serial and live.includes(cell)]


def _expect_holders(values: list[Value]) -> None:
    """A path that decides what a tile is must be taken by all the threads that hold it."""
    for scope in dict.fromkeys(value.type.scope for value in values if isinstance(value.type, TileType)):
        registry.expect_together(scope)


def _join_exits(session: Session, label: Label, live: Live, plain_if: Op | None = None) -> Any:
    block = label.block
    paths = [Path(exit.changes, label.mark.serial) for exit in label.exits]
    cells = _cells_to_merge(session, (path.changes for path in paths), label.mark.serial, live)
    rows = [[exit.value, *map(path.read, cells)] for exit, path in zip(label.exits, paths, strict=True)]
    forms = [merge.form_of(value, paths[0]) for value in rows[0]]
    for row, path in zip(rows[1:], paths[1:], strict=True):
        forms = [merge.unify(form, merge.form_of(value, path)) for form, value in zip(forms, row, strict=True)]
    if isinstance(forms[0], Conflict):
        raise session.error(f"This has no single type: {forms[0].reason}. {forms[0].advice}")

    leaves = {}
    for exit, row, path in zip(label.exits, rows, paths, strict=True):
        region = exit.region
        while region in session.moved:
            region = session.moved[region]
        leave = leaves[region] = region.ops.pop()
        with session.builder.inside(region):
            leave.operands = [part for pair in zip(forms, row, strict=True) for part in merge.flatten(*pair, path)]
    tiles = [[value for value in leave.operands if isinstance(value.type, TileType)] for leave in leaves.values()]
    chosen = [column[0] for column in zip(*tiles, strict=True) if len(set(column)) > 1]
    # Threads may part over the last exits, if those give the same tiles.
    alike = len(list(itertools.takewhile(tiles[-1].__eq__, reversed(tiles))))
    for number, (region, leave) in enumerate(leaves.items()):
        with session.builder.inside(region):
            _expect_holders(chosen if alike == 1 or number < len(tiles) - alike else [])
        region.ops.append(leave)
    block.results = [Value(operand.type, block) for operand in leave.operands]

    if plain_if is not None and not block.results:
        for arm in plain_if.regions:
            arm.ops.pop()
        session.builder.append(plain_if)
        results = iter(block.results)
    else:
        if not block.body.terminated:
            block.body.ops.append(Op("unreachable"))
        results = iter(session.builder.close_block(block))
    value, *merged = (merge.rebuild(form, lambda _: next(results)) for form in forms)
    if plain_if is not None:
        for row, path, truth in zip(rows, paths, (True, False), strict=True):
            for parts in zip(forms, (value, *merged), row, strict=True):
                merge.note_choices(*parts, path, (scalar(plain_if.operands[0]), truth))
    for cell, item in zip(cells, merged, strict=True):
        _store(session, cell, item)
    return value


def _store(session: Session, cell: Cell, value: Any) -> None:
    if cell.key is None and isinstance(value, Conflict):
        raise session.error(
            "A list's length must be known while compiling, but here it depends on a run-time `if` or loop. "
            "Loop over `gw.unroll(range(n))`, or use `gw.local`."
        )
    session.state.write(cell, value)


def loop(body: Callable[[], Any], hints: LoopHints) -> NoReturn:
    """Run `body` for ever. It gets out by leaving through a label."""

    def once(_: None) -> None:
        if hints.strip_miner:
            hints.strip_miner.pause()
        body()

    _infer_loop_types("loop", [], once, hints, {})
    active().builder.append(Op("unreachable"))
    raise PathEnded


def counted_loop(bounds: list[Value], body: Callable[[Any], Any], hints: LoopHints, **attrs: Any) -> None:
    """Run `body` for each i64 in `range(*bounds)`, whose step is positive."""
    start, stop = (bound.constant for bound in bounds[:2])
    if start is not None and stop is not None and start >= stop:
        return
    op, forms = _infer_loop_types("for", bounds, body, hints, attrs)
    session = active()
    for cell, form in forms.items():
        _store(session, cell, merge.rebuild(form, merge.fresh_values(op, op.results)))


def _infer_loop_types(
    name: str, bounds: list[Value], body: Callable[[Any], Any], hints: LoopHints, attrs: dict[str, Any]
) -> tuple[Op, dict[Cell, Form]]:
    """Evaluate a loop's body again and again, until the types that it carries round stop changing."""
    session = active()
    builder, frame, outer = session.builder, session.frame, session.loop
    assert frame is not None
    cache = outer.inner((session.node, session.location())) if outer else LoopTypeCache()
    entry = Path({}, next_serial())
    bound = [cell for cell in hints.cells() if hints.live.includes(cell) and cell.get() is not UNBOUND]
    forms = {cell: merge.loosened(cell.get(), entry) for cell in bound}
    cache.recall(frame, hints, forms, entry)

    session.loop = cache
    try:
        for _ in range(_MOST_LOOP_PASSES):
            cache.begin_pass()
            forget_pass = session.checkpoint()
            op = Op(name, bounds, regions=1, **attrs)
            with session.growth.loop_pass(cache.passes):
                after, widened = _run_pass(session, op, body, forms, entry, hints.live)
            if widened == forms and merge.may_be(widened.values(), entry) == merge.may_be(forms.values(), entry):
                break
            forms = widened
            forget_pass()
            session.state.discard_since(entry.first_serial)
        else:
            raise session.error("This loop's variables keep changing type. Annotate them, as in `s: gw.f32 = 0`.")
    finally:
        session.loop = outer
    if outer:
        cache.record(frame, hints, forms, entry)
    elif session.deferred_errors:
        raise session.deferred_errors[0]

    op.operands += [part for cell, form in forms.items() for part in merge.flatten(form, cell.get(), entry)]
    with builder.inside(op.body):
        if after is not None:
            carried = [part for cell, form in forms.items() for part in merge.flatten(form, after.read(cell), after)]
            _expect_holders(carried)
            builder.jump("repeat", op, carried)
        elif not op.body.terminated:
            builder.append(Op("unreachable"))
    builder.append(op)
    return op, forms


def _run_pass(
    session: Session, op: Op, body: Callable[[Any], Any], forms: dict[Cell, Form], entry: Path, live: Live
) -> tuple[Path | None, dict[Cell, Form]]:
    """Fill in a loop that carries `forms`. Give the state at its end, if that is reached, and what it must carry."""
    state, cursor = session.state, (session.frame, session.node)
    mark = state.begin()
    op.location = session.location()
    take = merge.fresh_values(op, op.body.params)
    counter = scalar(take(op.operands[0].type)) if op.operands else None
    with session.builder.inside(op.body):
        for cell, value in [(cell, merge.rebuild(form, take)) for cell, form in forms.items()]:
            _store(session, cell, value)
        try:
            body(counter)
            after = Path(state.changes(mark), mark.serial)
        except PathEnded:
            after = None
    state.undo(mark)
    session.frame, session.node = cursor
    if after is None:
        return None, forms

    widened = dict(forms)
    for cell in dict.fromkeys([*forms, *_cells_to_merge(session, [after.changes], entry.first_serial, live)]):
        start = forms.get(cell) or merge.form_of(cell.get(), entry)
        form = merge.unify(start, merge.form_of(after.read(cell), after))
        if cell in forms or form != start:
            widened[cell] = form
    return after, widened
