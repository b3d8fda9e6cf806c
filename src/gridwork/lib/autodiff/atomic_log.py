"""What an atomic gives depends on the threads' order. So the forward launch logs it, and the backward one reads that.

The log is `i64`s: a count of entries, a link for each thread, and then the entries. Each has a value and a link to the
thread's next, since one thread may make any share of them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gridwork.core.dtypes import i64
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.session import active
from gridwork.frontend.values import scalar
from gridwork.ir.nodes import Op, Region, Value
from gridwork.lang.numbers.conversion import value_of
from gridwork.lang.tensors.allocation import local
from gridwork.lang.threads import atomics
from gridwork.lib.autodiff.analyses.memory import is_signal
from gridwork.lib.scopes import grid
from gridwork.passes.optimise.dead_code import live_values

_ANY_ORDER = ("add", "min", "max", "and", "or", "xor", "load")  # Memory ends the same, whichever thread comes first.


def size_of_log(threads: int, entries: int) -> int:
    return 1 + threads + 2 * entries


def write_log(region: Region, log: Tensor) -> None:
    _after_atomics(region, lambda op, cursor: call(_append, log, cursor, scalar(op.result)))


def read_log(region: Region, log: Tensor) -> None:
    def replace(op: Op, cursor: Tensor) -> None:
        logged, op.results = op.result, [Value(op.result.type, op)]
        op.attrs |= {} if op.attrs["kind"] in _ANY_ORDER else {"is_unrepeatable": True}
        logged.op = active().emit("cast", [value_of(call(_next, log, cursor), i64)])
        logged.op.results = [logged]

    _after_atomics(region, replace)


def _after_atomics(region: Region, emit: Callable[[Op, Tensor], Any]) -> None:
    """Of integers, if their results are used. A kernel whose threads signal to each other has to wait for real."""
    ops, live, builder = list(region.walk()), live_values(region), active().builder
    chosen = {op for op in ops if op.name == "atomic" and op.result in live and op.result.type.is_integer}
    if not chosen or any(op.name in ("fence", "atomic") and is_signal(op) for op in ops):
        return
    with builder.inside(start := Region()):
        cursor = call(_first_link)
    for inner in (region, *(inner for op in ops for inner in op.regions)):
        own, inner.ops = inner.ops, []
        with builder.inside(inner):
            for op in own:
                builder.append(op)
                if op in chosen:
                    emit(op, cursor)
    region.ops[:0] = start.ops


def _first_link() -> Any:
    cursor = local(i64, 1).unchecked()
    cursor[0] = 1 + grid.rank
    return cursor


def _append(log: Any, cursor: Any, number: Any) -> None:
    entry = 1 + grid.size + 2 * atomics.add(log, 0, 1)
    if entry + 1 < len(log):  # Otherwise the host sees the count, and launches again with more room.
        log[cursor[0]], log[entry], cursor[0] = entry, number, entry + 1


def _next(log: Any, cursor: Any) -> Any:
    entry = log[cursor[0]]
    cursor[0] = entry + 1
    return log[entry]
