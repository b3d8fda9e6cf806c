"""Replaces a kernel's tile operations with each thread's share of them."""

from __future__ import annotations

from gridwork.frontend.session import active
from gridwork.ir.nodes import Op
from gridwork.lib.tiles.emit.regions import Emitter
from gridwork.lib.tiles.plan.notes import notes_on
from gridwork.lib.tiles.plan.planner import Plan


def lower() -> None:
    session = active()
    function = session.function
    # Library code needs some place in the source to be called from.
    first = next((op for op in function.body.walk() if "cursor" in op.attrs), None)
    if first is None:
        return
    session.frame, session.node = first.attrs["cursor"]
    plan = Plan(function)
    if plan.fits:
        function.tile_notes = notes_on(plan)
        Emitter(plan).kernel(function.body)
    else:
        function.body.ops = [Op("exit")]
