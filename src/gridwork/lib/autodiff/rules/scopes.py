"""The reverse of what threads do together. A barrier's is a barrier, and a sum's is a sum.

Each thread has its own copy of a result, so the gradient of the result is the sum of all of theirs.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gridwork.core.aliases import Int, Number
from gridwork.core.dtypes import DType
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.session import active
from gridwork.frontend.values import scalar
from gridwork.ir.builder import clone
from gridwork.ir.nodes import Op, Value
from gridwork.lang.differentiable import with_values
from gridwork.lang.numbers.conversion import select, value_of
from gridwork.lang.tensors.allocation import shared
from gridwork.lang.threads import atomics
from gridwork.lang.threads.indices import thread_rank
from gridwork.lang.threads.synchronisation import synchronise, vote
from gridwork.lib.scopes import geometry

if TYPE_CHECKING:
    from gridwork.lib.autodiff.reverse import Reverse


def reverse(sweep: Reverse, op: Op, seeds: list[Any]) -> list[tuple[Value, Value | None]]:
    if op.name == "shuffle":
        return [(op.operands[0], _shuffle(sweep, op, seeds[0]))]
    if op.name == "barrier":
        active().builder.append(clone(op, {}))
        return []
    if not any(seeds):
        op.attrs["callee"].wait()
        return []
    scope, name, numbers = op.attrs["callee"].rule
    places = [at for at, seed in enumerate(seeds) if seed]
    gradients = tuple(scalar(seeds[at]) for at in places)
    if name == "sum":
        found = call(scope.sum, gradients)
    else:
        own, extremes = (with_values(numbers, iter(values)) for values in (op.operands, op.results))
        found = call(_share_among_winners, scope, gradients, tuple((own[at], extremes[at]) for at in places))
    return [(op.operands[at], value_of(x, seeds[at].type)) for at, x in zip(places, found, strict=True)]


def who_waits(barrier: Op) -> Any:
    """Equal for barriers that are plainly of the same threads."""
    return barrier.attrs.get("scope") or id(getattr(barrier.attrs["callee"].rule, "scope", barrier))


def _share_among_winners(scope: Any, gradients: Any, pairs: Any) -> Any:
    wins = tuple([(own == extreme) | (own != own) for own, extreme in pairs])
    totals, counts = scope.sum((gradients, tuple([g.dtype(won) for g, won in zip(gradients, wins, strict=True)])))
    return tuple([select(won, total / count, 0) for won, total, count in zip(wins, totals, counts, strict=True)])


def _shuffle(sweep: Reverse, op: Op, gradient: Value) -> Value:
    lane = op.operands[1]
    if op.attrs.get("is_whole") and lane.op is not None and lane.op.name == "xor":  # The lanes swap in pairs.
        return active().emit("shuffle", [gradient, lane], [gradient.type], **op.attrs).result
    if gradient.type not in sweep.inboxes:
        with active().builder.inside(sweep.tapes.prologue):
            sweep.inboxes[gradient.type] = call(_inbox, gradient.type)
    return call(_send, sweep.inboxes[gradient.type], scalar(gradient), scalar(lane), op.attrs["scope"]).value


def _inbox(dtype: DType) -> Any:
    return shared(dtype, geometry.block_size()).unchecked()


def _send(inbox: Any, gradient: Number, lane: Int, scope: str) -> Number:
    """The sum of the gradients that are for this lane. One for a lane that is absent stays where it is."""
    me, is_there = thread_rank(), vote(True, scope) >> lane & 1 != 0
    inbox[me] = 0
    synchronise(scope)
    atomics.add(inbox, select(is_there, me - geometry.lane() + lane, me), gradient)
    synchronise(scope)
    return inbox[me]
