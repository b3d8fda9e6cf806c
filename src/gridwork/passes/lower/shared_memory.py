"""Places a kernel's shared allocations in one buffer, and its workspaces in another. The launch works out the sizes."""

from __future__ import annotations

from gridwork.core.dtypes import i64
from gridwork.core.expression import Expression
from gridwork.core.plan import Allocation, Workspace
from gridwork.ir.builder import Builder
from gridwork.ir.nodes import Function, Op, Region, Value, constant
from gridwork.passes.analyses.launch_slice import LaunchSlicer, dependencies
from gridwork.passes.analyses.pointers import pointer_sources, reachable
from gridwork.passes.lower.shared_lifetimes import Lifetime, find_lifetimes

ALIGNMENT = 16
_WORKSPACE_ALIGNMENT = 256  # So that a counter on which blocks spin has a cache line to itself.


def plan_shared_memory(function: Function) -> tuple[tuple[Allocation, ...], Expression]:
    """Turn each `shared` into a `shared_at`. Give the allocations, and the bytes that they need together."""
    _align_for_instructions(function)
    planner = _Planner(function)
    end = planner.place(find_lifetimes(function), constant(0, i64))
    function.body.ops[:0] = planner.prologue.region.ops
    return tuple(planner.allocations), planner.sliced(end)


def _align_for_instructions(function: Function) -> None:
    """An operation with `needs_alignment` wants that of all the shared memory that it may be given."""
    users = [op for op in function.body.walk() if "needs_alignment" in op.attrs]
    sources = pointer_sources(function) if users else {}
    for user in users:
        pointers = [user.operands[index] for index in user.attrs.get("tiles", (1,))]
        for op in (value.op for value in reachable(pointers, sources) if value.op and value.op.name == "shared"):
            op.attrs["align"] = max(op.attrs.get("align", ALIGNMENT), user.attrs["needs_alignment"])


def plan_workspace(function: Function) -> Workspace | None:
    """Turn each `workspace` into a `workspace_at`."""
    ops = [op for op in function.body.walk() if op.name == "workspace"]
    if not ops:
        return None
    planner, end, sizes = _Planner(function), constant(0, i64), []
    for group in [[op for op in ops if op.attrs["zeroed"] is zeroed] for zeroed in (True, False)]:
        for op in group:
            op.attrs["align"] = _WORKSPACE_ALIGNMENT
        end = planner.place(Lifetime(allocations=group), end)
        sizes.append(planner.sliced(end))
    function.body.ops[:0] = planner.prologue.region.ops
    return Workspace(tuple(planner.allocations), *sizes)


class _Planner:
    def __init__(self, function: Function) -> None:
        self.prologue = Builder(Region())
        self.slicer = LaunchSlicer(function)
        self.allocations: list[Allocation] = []

    def place(self, lifetime: Lifetime, end: Value) -> Value:
        """Put a call's own allocations after `end`, and then those of its calls on top of one another."""
        # Static ones go first, so that their offsets are constants.
        for op in sorted(lifetime.allocations, key=_is_dynamic):
            end = self._allocate(op, end)
        furthest = end
        for inner in lifetime.calls:
            furthest = self.prologue.pure("max", furthest, self.place(inner, end))
        return furthest

    def _allocate(self, op: Op, end: Value) -> Value:
        pure = self.prologue.pure
        extents = [self._recompute(extent) for extent in op.operands]
        size = constant(op.attrs["itemsize"], i64)
        for extent in extents:
            size = pure("mul", size, extent)
        self.allocations.append(Allocation(tuple(map(self.sliced, extents)), op.attrs["itemsize"], op.location))
        alignment = op.attrs.get("align", ALIGNMENT)
        offset = pure("and", pure("add", end, constant(alignment - 1, i64)), constant(-alignment, i64))
        op.name, op.operands, op.attrs = f"{op.name}_at", [offset, size], {}
        return pure("add", offset, size)

    def sliced(self, value: Value) -> Expression:
        expression = self.slicer.expression(value)
        assert expression is not None, "the frontend accepts only extents that the launch can compute"
        return expression

    def _recompute(self, value: Value) -> Value:
        copies: dict[Value, Value] = {}
        for step in dependencies(value) or ():
            if step.op is None:
                copies[step] = step
            else:
                operands = (copies[operand] for operand in step.op.operands)
                copies[step] = self.prologue.pure(step.op.name, *operands, type=step.type, **step.op.attrs)
        return copies[value]


def _is_dynamic(op: Op) -> bool:
    return any(extent.constant is None for extent in op.operands)
