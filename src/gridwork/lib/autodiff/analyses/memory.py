"""Lists the accesses, and finds which may touch the same element, and which elements belong to one thread."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gridwork.ir.nodes import CONSTANT, GLOBAL, LOCAL, Op, PointerType, Value, walk
from gridwork.ir.ops.declaration import TRAITS, Memory
from gridwork.lib.autodiff.analyses.indices import BLOCKS
from gridwork.lib.autodiff.tree import LOOPS, Block, Tree, blocks_of

READ, STORE, ADD, WRITE = "read", "store", "add", "write"  # A `WRITE` is any other change.
_ORDERS_NOTHING = ("collective", "shuffle", "ballot", "fail")


class Access(NamedTuple):
    op: Op
    kind: str
    root: Value  # An argument or an allocation.
    place: Value | None = None  # The element's index, if it is of just one.


def is_barrier(op: Op) -> bool:
    """Whether it is a barrier that can be run backwards."""
    return op.name == "barrier" or (op.name == "effect_call" and op.attrs["callee"].wait is not None)


def is_signal(op: Op) -> bool:
    """Whether it orders threads in some other way."""
    if op.name in ("atomic", "effect_call"):
        return op.attrs.get("order", "relaxed") != "relaxed"
    return TRAITS[op.name].memory is Memory.CLOBBERS and op.name not in ("barrier", *_ORDERS_NOTHING)


def _orders_threads(op: Op) -> bool:
    return is_barrier(op) or is_signal(op) or op.name in ("tile_load", "tile_store", "tile_each")


def accesses_by(op: Op) -> Iterator[Access]:
    is_add = (
        op.attrs.get("kind") == "add" if op.name == "atomic" else op.name == "effect_call" and op.attrs["callee"].adds
    )
    if op.name in ("load", "store") or is_add:
        yield Access(op, {"load": READ, "store": STORE}.get(op.name, ADD), *op.operands[1:3])
        return
    if "body" in op.attrs:
        kinds = {access.kind for inner in walk(op.attrs["body"].ops) for access in accesses_by(inner)}
    elif op.name == "tile_store":
        kinds = {ADD if op.attrs["adds"] else STORE}
    elif (
        is_barrier(op) or op.attrs.get("only_tested") or op.name in ("collective", "select", "leave", "repeat", *LOOPS)
    ):
        kinds = set()
    else:
        only_reads = op.name == "call" or TRAITS[op.name].memory is Memory.READS or op.attrs.get("kind") == "load"
        kinds = {READ} if only_reads else {READ, WRITE}
    for root in dict.fromkeys(value for value in op.operands if isinstance(value.type, PointerType)):
        own = _kinds_in_body(op, root) if "body" in op.attrs else None
        yield from (Access(op, kind, root) for kind in sorted(own or kinds) if root.type is not CONSTANT)


def _kinds_in_body(op: Op, root: Value) -> set[str] | None:
    """How a tile's function uses one pointer, unless it chooses among several."""
    body = op.attrs["body"]
    outer = dict(zip(body.captured, op.operands[len(op.operands) - len(body.captured) :], strict=True))
    found = [access for inner in walk(body.ops) for access in accesses_by(inner) if access.root.type is root.type]
    is_plain = all(access.root in outer for access in found)
    return {access.kind for access in found if outer[access.root] is root} if is_plain else None


class Accesses:
    def __init__(self, tree: Tree, flat_axes: tuple[int, ...]) -> None:
        self.tree, self._blocks = tree, {(name, axis) for name, axis in BLOCKS if axis not in flat_axes}
        self.of: dict[Op, list[Access]] = {}
        self.by_class: dict[Any, list[Access]] = defaultdict(list)
        self.loops: dict[Any, tuple[Op, ...]] = {}  # Those around each operation, outermost first.
        self.ordering: set[Op] = set()  # What lets a thread see others' writes, and the branches and loops around that.
        self._branches: dict[Op, tuple[Op, ...]] = {}
        self._positions: dict[Op, int] = {}
        self._visit(tree.body, (), ())

    def _visit(self, block: Block, loops: tuple[Op, ...], branches: tuple[Op, ...]) -> None:
        for op in block.ops:
            self.loops[op], self._branches[op], self._positions[op] = loops, branches, len(self._positions)
            for inner in blocks_of(op):
                self._visit(inner, (*loops, op) if op.name in LOOPS else loops, (*branches, op))
            if _orders_threads(op):
                self.ordering.update((op, *branches))
            if found := list(accesses_by(op)):
                self.of[op] = found
                for access in found:
                    self.by_class[self.tree.class_of(access.root)].append(access)

    def beside(self, access: Access) -> list[Access]:
        """All accesses to memory that may be the same."""
        return self.by_class[self.tree.class_of(access.root)]

    def inside(self, op: Op, access: Access) -> bool:
        return op in self._branches[access.op]

    def _agreed(self, accesses: list[Access], signature: Callable[[Value], Any]) -> list[Value]:
        """The indices along each axis on which they all have the same form."""
        rows = [self.tree.rows.get(access.op, {}) for access in accesses]
        if any(access.root is not accesses[0].root or access.place is None for access in accesses):
            return []
        shared = [axis for axis in rows[0] if all(axis in row for row in rows)]
        return [rows[0][axis] for axis in shared if len({signature(row[axis]) for row in rows}) == 1]

    def are_own(self, accesses: list[Access]) -> bool:
        """Whether each element that these touch is touched by only one thread."""
        space, indices = accesses[0].root.type, self.tree.indices
        if space is LOCAL:
            return True
        if not (agreed := self._agreed(accesses, indices.owner_signature)):
            return False
        revealed = indices.revealed(agreed, self.loops)
        return indices.tells_threads_apart(revealed) and (space is not GLOBAL or revealed >= self._blocks)

    def _tells_turn(self, loop: Op, agreed: list[Value]) -> bool:
        """Whether one thread, in one run of `loop`, has these indices in only one turn."""
        indices = self.tree.indices
        for index in agreed:
            inner = [
                atom for atom, _ in indices.varying(index) if atom.op is loop or loop in self.loops.get(atom.op, ())
            ]
            if loop.name == "for" and inner == loop.body.params[:1]:
                return True
        return loop in indices.revealed(agreed, self.loops)

    def _are_in_other_rows(self, a: Access, b: Access) -> bool:
        """As `x[t]` and `x[t + 1]` are, if `t` is an argument."""
        indices, rows = self.tree.indices, [self.tree.rows.get(access.op, {}) for access in (a, b)]
        pairs = [(rows[0][axis], rows[1][axis]) for axis in rows[0] if axis in rows[1] and a.root is b.root]
        sums = [(indices.sum(x), indices.sum(y)) for x, y in pairs if indices.is_invariant(x)]
        return any(x.terms == y.terms and x.offset != y.offset for x, y in sums)

    def meet_across_turns(self, loop: Op, a: Access, b: Access) -> bool:
        """Whether one thread may touch an element through `a` in one turn of `loop`, and through `b` in another."""
        agreed = self._agreed([a, b], self.tree.indices.signature)
        return not self._are_in_other_rows(a, b) and not self._tells_turn(loop, agreed)

    def may_follow(self, first: Access, second: Access) -> bool:
        """Whether `second`, in any thread, may touch an element after `first` has. Both are in one class."""
        if "address" in (first.op.name, second.op.name):  # Inline assembly may use it at any time.
            return True
        if self._are_in_other_rows(first, second):
            return False
        loops = [loop for loop in self.loops[first.op] if loop in self.loops[second.op]]
        is_later = self._positions[first.op] < self._positions[second.op]
        if self.ordering and not self.are_own([first, second]):
            branches = (op for op in self._branches[first.op] if op in self.ordering and self.inside(op, second))
            return is_later or bool(loops) or any(self.ordering.issuperset(_marked(op, self)) for op in branches)
        if any(self.meet_across_turns(loop, first, second) for loop in loops):
            return True
        if first.root is not second.root or first.place is None or second.place is None:
            return is_later
        a, b = self.tree.indices.sum(first.place), self.tree.indices.sum(second.place)
        return is_later and not (a.terms == b.terms and a.offset != b.offset and _size(first) == _size(second))


def _marked(branch: Op, accesses: Accesses) -> list[Op | None]:
    """From each arm, something that orders threads. If both have one, the arms run side by side."""
    return [next((op for op in arm.ops if op in accesses.ordering), None) for arm in branch.regions]


def value_of(access: Access) -> Value:
    """What a plain access moves."""
    return access.op.result if access.kind == READ else access.op.operands[3]


def _size(access: Access) -> int:
    return value_of(access).type.itemsize
