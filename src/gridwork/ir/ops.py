"""Every operation, declared once with its effects and its meaning. `lang/` adds the intrinsics."""

from __future__ import annotations

import enum
from typing import NamedTuple

from gridwork.ir.nodes import Op, Value


class Effect(enum.Enum):
    PURE = "a function of its operands, and of which thread runs it; it can be moved, shared or dropped"
    READS = "it stays in place, but is dropped if unused"
    WRITES = "it stays"
    COLLECTIVE = "it stays, and threads run it together, so it is never duplicated"
    CONTROL = "it holds regions, or ends one"


class Declaration(NamedTuple):
    effect: Effect
    meaning: str
    cost: int = 1  # Roughly, in instructions.


DECLARATIONS: dict[str, Declaration] = {}


def declare(name: str, effect: Effect, meaning: str, cost: int = 1) -> None:
    assert name not in DECLARATIONS, f"{name} is declared twice"
    DECLARATIONS[name] = Declaration(effect, meaning, cost)


def effect_of(op: Op) -> Effect:
    return DECLARATIONS[op.name].effect


def is_pure(op: Op) -> bool:
    return DECLARATIONS[op.name].effect is Effect.PURE


def can_fail(op: Op) -> bool:
    """Whether `op` may note a fault. Site 0 means that an earlier operation has noted this guard's."""
    return op.name in GUARDED and guard_of(op).constant is not True and bool(op.attrs["site"])


def guard_of(op: Op) -> Value:
    return op.operands[0]


GUARDED = ("load", "store", "atomic", "require", "ldmatrix", "cp_async")
COMPARISONS = ("eq", "ne", "lt", "le", "inrange")

for _name in ("add", "sub", "mul"):
    declare(_name, Effect.PURE, "Integers wrap; `no_wrap` says that none occurs. A pass may fuse floats if `contract`.")
declare("neg", Effect.PURE, "Flip a float's sign.")
declare("div", Effect.PURE, "Divide floats; `approximate` allows the hardware's quick way.", cost=10)
for _name in ("floordiv", "mod"):
    declare(_name, Effect.PURE, "As in Python, but 0 for a zero divisor. `natural`: a >= 0 and b > 0.", cost=20)
for _name in ("and", "or", "xor"):
    declare(_name, Effect.PURE, "Bitwise, on integers or bools.")
for _name in ("shl", "shr"):
    declare(_name, Effect.PURE, "Shift by a count of the same type. A count out of range shifts every bit out.")
for _name in ("min", "max"):
    declare(_name, Effect.PURE, "Of two integers.")
for _name in ("eq", "ne", "lt", "le"):
    declare(_name, Effect.PURE, "Compare two numbers of one type. Only `ne` holds for NaN.")
declare("inrange", Effect.PURE, "(index, extent): 0 <= index < extent, where the extent is never negative.")
declare("in_bounds", Effect.PURE, "`inrange` of an (index, extent) for each of `axes`. Only the interpreter has it.")
declare("select", Effect.PURE, "(condition, if_true, if_false)")
declare("cast", Effect.PURE, "Integers wrap, floats round, and a float saturates to an integer, with NaN as 0.")
declare("bitcast", Effect.PURE, "The same bits as another type.")
declare(
    "deferred", Effect.PURE, "A call on floats, which a pass has `expand` inline once it knows their type.", cost=20
)

for _name in ("thread_idx", "block_idx", "block_dim", "grid_dim"):
    declare(_name, Effect.PURE, "As in CUDA, along `axis`, as an i64.", cost=0)
declare("thread_rank", Effect.PURE, "The thread's place in its block, with x fastest.", cost=0)

declare("shared", Effect.READS, "(*extents) -> memory of `itemsize`-byte elements. Planning makes it `shared_at`.")
declare("shared_at", Effect.READS, "(offset, size) -> a pointer into the block's shared memory; both are in bytes.")
declare("workspace", Effect.READS, "(*extents) -> global memory for one launch, maybe `zeroed`. Planned like `shared`.")
declare("workspace_at", Effect.READS, "(offset, size) -> a pointer into the launch's workspace; both are in bytes.")
declare("call_end", Effect.WRITES, "A call has returned that made each `shared` whose `number` is past `since`.")
declare("local", Effect.READS, "A pointer to `size` bytes of the thread's own.")
declare("table", Effect.READS, "A pointer to the read-only bytes `data`.")
declare("address", Effect.PURE, "(pointer) -> its address as a u64, for inline assembly.")
declare("load", Effect.READS, "(guard, pointer, index). With a false guard, gives 0 and notes a fault at `site`.")
declare("store", Effect.WRITES, "(guard, pointer, index, value). With a false guard, only notes a fault at `site`.")
# On a GPU, either may be part of a wide access: it is `beyond` elements past the index, and aligned to `align`.
declare("atomic", Effect.WRITES, "(guard, pointer, index, *values) -> the old value; has `kind`, `order` and `scope`.")
declare("fence", Effect.WRITES, "Order this thread's accesses as the threads of `scope` see them.")
declare("barrier", Effect.COLLECTIVE, "Wait for the threads of `scope` that have not exited, and fence.")
declare("shuffle", Effect.COLLECTIVE, "(value, lane) -> that lane's value, or its own if that lane is not running.")
declare("ballot", Effect.COLLECTIVE, "(flag) -> a u32 with a bit for each running lane whose flag is set.")
# Each of those three waits for the threads of `scope`, which may be a group of a warp's lanes.

declare("require", Effect.WRITES, "(guard). If it is false, note a fault at `site`, and go on.")
declare("whole_scope", Effect.WRITES, "No thread of `scope` may have returned. Checked, then dropped, by a pass.")
declare("may_be_partial", Effect.READS, "Whether some of the block may not get here. A pass makes it a constant.")
declare("resident", Effect.WRITES, "Does nothing, but the launch must run all of its blocks at once.")
declare("must_wait", Effect.READS, "False if the `if` on this only repeats the wait `key`. A pass makes it a constant.")
declare("faulted", Effect.READS, "Whether this thread has noted a fault. A target may answer for the whole warp.")
declare("fail", Effect.WRITES, "(*values). Report a fault at `site` now, unless one was noted before. `exit` follows.")
declare("print", Effect.WRITES, "(*values). Add the message of `site` to the queue's output.")

declare(
    "if",
    Effect.CONTROL,
    "(condition). Run the first region or the second. With `shortcut`, the second is right in either case.",
)
declare("block", Effect.CONTROL, "Run the region. Its results come from the `leave` that exits it.")
declare("loop", Effect.CONTROL, "(*initial). Run the region again at each `repeat`. Only a `leave` or `exit` ends it.")
declare(
    "for",
    Effect.CONTROL,
    "(start, stop, step, *initial) -> the carried values. The region takes the counter, then those. "
    "The step is positive, and the counter does not overflow. `unroll` says how many iterations to do at a time. "
    "With `lanes`, which only the CPU has, there are 32 that run in step, and none is carried.",
)
declare("leave", Effect.CONTROL, "(*results). Go to the end of the enclosing block `target`.")
declare("repeat", Effect.CONTROL, "(*carried). Begin the next iteration. It stands only at the end of a loop's region.")
declare(
    "exit", Effect.CONTROL, "End this thread, and report its fault if it noted one. `returns` if the user wrote it."
)
declare("unreachable", Effect.CONTROL, "Control never gets here.")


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
