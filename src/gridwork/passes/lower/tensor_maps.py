"""Numbers a kernel's tensor maps, which the launch makes and passes after the other parameters."""

from __future__ import annotations

from gridwork.core.plan import PlacedMap
from gridwork.ir.nodes import GLOBAL, Function
from gridwork.passes.analyses.launch_slice import LaunchSlicer


def plan_tensor_maps(function: Function) -> tuple[PlacedMap, ...]:
    """Number the tensor maps, and say how to make each. The workspace must have been planned."""
    numbers: dict[PlacedMap, int] = {}
    slicer = LaunchSlicer(function)
    for op in (op for op in function.body.walk() if "map" in op.attrs):
        pointer = next(value for value in op.operands if value.type is GLOBAL)
        base = slicer.expression(pointer.op.operands[0]) if pointer.op else function.body.params.index(pointer)
        assert base is not None, "a workspace's place depends only on the launch"
        op.attrs["number"] = numbers.setdefault(PlacedMap(op.attrs["map"], base), len(numbers))
    function.map_count = len(numbers)
    return tuple(numbers)
