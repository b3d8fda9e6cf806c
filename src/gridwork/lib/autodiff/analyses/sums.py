"""Finds a loop's running sums. The gradient of one is the same in every turn, so the turns need not be reversed."""

from __future__ import annotations

from gridwork.ir.nodes import Op, Value, walk
from gridwork.ir.ops import carried_values, initial_values
from gridwork.lang.differentiable import PASSES
from gridwork.lib.autodiff.analyses.activity import Activity
from gridwork.lib.autodiff.tree import LOOPS, Block, Tree, blocks_of

_ADDENDS = {"add": ([0], [1]), "sub": ([0],), "cast": ([0],), "fused_multiply_add": ([2],), "select": ([1, 2],)}


def is_running_sum(loop: Op, place: int, tree: Tree, activity: Activity) -> bool:
    return _Chain(tree, activity).goes_round(loop, [place])


class _Chain:
    """The values that are a sum's earlier value plus something else."""

    def __init__(self, tree: Tree, activity: Activity) -> None:
        self.tree, self.activity, self.links = tree, activity, set[Value]()

    def goes_round(self, loop: Op, places: list[int]) -> bool:
        (body,), carried = blocks_of(loop), carried_values(loop)
        self.links.update(carried[at] for at in places)
        if not all(map(self.allows, body.ops)):
            return False
        pairs = enumerate(zip(carried, body.results, strict=True))
        return all((value in self.links) == (at in places) for at, (own, value) in pairs if own in self.activity)

    def allows(self, op: Op) -> bool:
        """Whether `op` does nothing with the sum but add to it, or look at it."""
        if op.name in LOOPS:
            places = [at for at, value in enumerate(initial_values(op)) if value in self.links]
            self.links.update(op.results[at] for at in places)
            return self.goes_round(op, places)
        if op.name == "if":
            arms = blocks_of(op)
            if not all(self.allows(inner) for arm in arms for inner in arm.ops):
                return False
            return all(self._joins(result, [arm.results[at] for arm in arms]) for at, result in enumerate(op.results))
        places = [at for at, value in enumerate(op.operands) if value in self.links]
        if not places or not any(value in self.activity for value in (*op.results, *_pointers_of(op))):
            return True
        if op.name == "call" and op.attrs["callee"].rule is PASSES:
            self.links.update(op.results[at] for at in places if at < op.attrs["callee"].inputs)
            return True
        self.links.update(op.results)
        return self._adds_in_body(op, places) if op.name == "tile_map" else places in _ADDENDS.get(op.name, ())

    def _joins(self, result: Value, values: list[Value]) -> bool:
        flags = [value in self.links for value in values if value not in self.tree.undefined]
        self.links.update([result] if any(flags) else [])
        return all(flags) or not any(flags) or result not in self.activity

    def _adds_in_body(self, op: Op, places: list[int]) -> bool:
        body, inner = op.attrs["body"], _Chain(self.tree, self.activity)
        is_plain = len(body.parameters) == len(body.parameter_types) > places[-1] and len(places) == 1
        if not is_plain or any(step.regions and not isinstance(step.body, Block) for step in walk(body.ops)):
            return False
        inner.links.add(body.parameters[places[0]])
        return all(map(inner.allows, body.ops)) and body.results[0] in inner.links


def _pointers_of(op: Op) -> list[Value]:
    return [value for value in op.operands if hasattr(value.type, "space")]
