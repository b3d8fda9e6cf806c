"""The IR's operations. Each is declared once, in a file of this folder, and no other can be built."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gridwork.ir.ops import collectives, core, gradients, memory, nvidia, tiles  # noqa: F401 (they declare them)
from gridwork.ir.ops.declaration import TRAITS, Effect, Memory

if TYPE_CHECKING:
    from gridwork.ir.nodes import Op, Value

COMPARISONS = ("eq", "ne", "lt", "le", "inrange")
TERMINATORS = ("leave", "repeat", "exit", "unreachable")
WARP_EXCHANGES = ("shuffle", "ballot")


def effect_of(op: Op) -> Effect:
    return TRAITS[op.name].effect


def is_pure(op: Op) -> bool:
    return TRAITS[op.name].effect is Effect.PURE


def only_computes(op: Op) -> bool:
    """Whether it is pure, or a branch that touches no memory and always reaches its end."""
    ops = [op, *(inner for region in op.regions for inner in region.walk())]
    others = (inner for inner in ops if not is_pure(inner) and inner.name not in ("if", "block", "unreachable"))
    return all(inner.name == "leave" and inner.target in ops for inner in others)


def is_collective(op: Op) -> bool:
    return TRAITS[op.name].effect is Effect.COLLECTIVE


def is_predicated(op: Op) -> bool:
    return TRAITS[op.name].predicated


def moves_data(op: Op) -> bool:
    """Whether `op` reads or writes data, or prints."""
    return TRAITS[op.name].memory in (Memory.READS, Memory.WRITES)


def can_fail(op: Op) -> bool:
    """Whether `op` may note a fault. Site 0 means that an earlier operation has noted this predicate's."""
    return TRAITS[op.name].predicated and predicate_of(op).constant is not True and bool(op.attrs["site"])


def predicate_of(op: Op) -> Value:
    return op.operands[0]


def initial_values(loop: Op) -> list[Value]:
    return loop.operands[3:] if loop.name == "for" else loop.operands


def carried_values(loop: Op) -> list[Value]:
    return loop.body.params[1:] if loop.name == "for" else loop.body.params


def passed_on(op: Op) -> list[tuple[Value, Value]]:
    """Each value that a jump or a loop gives to a block's result or a loop's variable, as (receiver, source)."""
    if op.name in ("leave", "repeat"):
        receivers = op.target.results if op.name == "leave" else carried_values(op.target)
        return list(zip(receivers, op.operands, strict=True))
    if op.name in ("for", "loop"):
        carried = carried_values(op)
        return [*zip(carried, initial_values(op), strict=True), *zip(op.results, carried, strict=False)]
    return []
