"""The words of each finding: the element, the threads, their lines, and the likely fix."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from gridwork.core.errors import BarrierError, Error, RaceError, UninitializedError, also_builtin
from gridwork.ir.nodes import Op
from gridwork.targets.interpreter.cfg import scope_of
from gridwork.targets.interpreter.lanes import RANK_BITS, WARP_BITS, Batch, coordinates

if TYPE_CHECKING:
    from gridwork.targets.interpreter.buffers import Buffer, View
    from gridwork.targets.interpreter.launch import Launch

Act = tuple[Op, Any]  # An operation, and the number of the thread that ran it.


def _who(batch: Batch, thread: Any) -> str:
    block, rank = divmod(int(thread), 1 << RANK_BITS)
    return f"block {coordinates(block, batch.grid)}, thread {coordinates(rank, batch.block)}"


def _did(batch: Batch, act: Act, deed: str) -> str:
    op, thread = act
    heading = f"B{_who(batch, thread)[1:]} {deed}"
    return f"{heading}:\n{op.location.render()}" if op.location else f"{heading}."


def _line(op: Op, other: Op) -> str:
    """The line of `op` in the innermost function that both are in."""
    chains = [where.location.chain() if where.location else [] for where in (op, other)]
    parting = next((mine for mine, theirs in zip(*chains, strict=False) if mine != theirs), op.location)
    return f"line {parting.line}" if parting else "its line"


def _memory(buffer: Buffer) -> str:
    if buffer.name:
        return f"`{buffer.name}`{_space(buffer)}"
    kind = "workspace" if buffer.space == "global" else f"{buffer.space} memory"
    origin = buffer.pointer.op and buffer.pointer.op.location
    return f"the {kind} from line {origin.line}" if origin else kind


def _element(buffer: Buffer, byte: int, op: Op | None = None) -> str:
    """Name an element by the variable that `op` indexes, if that is a view, and by its buffer, if that has a name."""
    where = op and op.location
    written = where.text.encode()[where.start : where.end].decode(errors="ignore") if where else ""
    views = [view for view in buffer.views() if view.note.name != buffer.name and view.index_of(byte) is not None]
    used = [view for view in views if written.startswith(f"{view.note.name}[")]
    if buffer.whole.index_of(byte) is None:
        whole = f"the element at offset {byte // buffer.itemsize} of {_memory(buffer)}"
    elif buffer.name:
        whole = f"`{buffer.name}{_subscript(buffer.whole, byte)}`{_space(buffer)}"
    else:
        whole = f"element {_subscript(buffer.whole, byte)} of {_memory(buffer)}"
    for view in used or ([] if buffer.name else views):
        own = f"`{view.note.name}{_subscript(view, byte)}`"
        return f"{own}, which is {whole}" if buffer.name else own + _space(buffer)
    return whole


def _space(buffer: Buffer) -> str:
    return "" if buffer.space == "global" else f" ({buffer.space} memory)"


def _subscript(view: View, byte: int) -> str:
    index, dtype = view.index_of(byte) or (), view.note.dtype
    return f"[{', '.join(map(str, index)) or '()'}]" + _field(dtype, (byte - view.start) % dtype.itemsize)


def _field(dtype: Any, byte: int) -> str:
    for name, (inner, start, *_) in (dtype.fields or {}).items():
        if start <= byte < start + inner.itemsize:
            return f".{name}{_field(inner, byte - start)}"
    return ""


def _verb(op: Op) -> str:
    if op.name != "atomic":
        return op.attrs.get("verb", "reads it" if op.name == "load" else "writes it")
    return {"load": "reads", "store": "writes"}.get(op.attrs["kind"], "updates") + " it atomically"


# Memory.


def race(launch: Launch, batch: Batch, buffer: Buffer, byte: int, earlier: Act, later: Act) -> RaceError:
    element = _element(buffer, byte, later[0])
    fix = _race_fix(launch, earlier, later, spans_blocks=buffer.space == "global" and math.prod(batch.grid) > 1)
    for other in launch.buffers:
        if other.pointer is earlier[0].operands[1] and other is not buffer:
            element += f", which is also {_element(other, byte + buffer.offset - other.offset)}"
            fix = f"The arguments `{other.name}` and `{buffer.name}` overlap. Pass a copy of one."
    acts = sorted([earlier, later], key=lambda act: act[1]) if earlier[0] is later[0] else [earlier, later]
    lines = [f"Two threads race on {element}.", *(_did(batch, act, _verb(act[0])) for act in acts)]
    return RaceError("\n".join([*lines, fix]), later[0].location)


def _race_fix(launch: Launch, earlier: Act, later: Act, spans_blocks: bool) -> str:
    first, second, apart = earlier[0], later[0], int(earlier[1] ^ later[1])
    cfg, lines = launch.cfg, (_line(first, second), _line(second, first))
    if first.name == second.name == "atomic":
        return "An atomic with `scope=gw.block` is atomic only within its block. Leave the scope out."
    if first.name == second.name == "store" and lines[0] == lines[1]:
        return (
            "They write different values. Give each thread its own element, let one thread write, or use `gw.atomic`."
        )
    read, write = (first, second) if first.name == "load" else (second, first)
    if (read.name, write.name) == ("load", "store") and read.operands[1] is write.operands[1]:
        if lines[0] == lines[1] and cfg.is_same(read.operands[2], write.operands[2]):
            return "If they update one element, use an atomic such as `gw.atomic.add`. If not, give each its own."
    polls = bool(cfg.polling) or any(map(cfg.observes, cfg.accesses))
    handoff = (
        ' To hand data over with an atomic flag, write the flag with `order="release"` and read it with '
        '`order="acquire"`, at a scope that holds both threads.'
    ) * polls
    if apart >> RANK_BITS:
        return (
            "They are in different blocks, which `gw.barrier()` does not order. "
            f"Write to a separate array, or split the work into two launches.{handoff}"
        )
    call = "`gw.barrier()`" if apart >> WARP_BITS else "`gw.barrier()` (or `gw.warp.sync()`, for these two)"
    if lines[0] == lines[1]:
        fix = f"Read into a variable, call {call}, and then write."
        fix = fix if first.name == "load" else f"Call {call} between one turn of the loop and the next."
    elif cfg.sites[first] > cfg.sites[second] and cfg.share_a_loop(first, second):
        fix = f"Call {call} after {lines[0]}, before the loop comes round to {lines[1]}."
    else:
        lines = lines if cfg.sites[first] < cfg.sites[second] else lines[::-1]
        fix = f"Call {call} between {lines[0]} and {lines[1]}."
    if cfg.shuffles and not apart >> WARP_BITS:
        fix += " A shuffle or a ballot does not order memory."
    if spans_blocks:
        fix += " If other blocks use the same elements, write to a separate array instead."
    return fix + handoff


def still_copying(batch: Batch, buffer: Buffer, byte: int, copy: Act, later: Act) -> RaceError:
    fix = (
        "In between, the copying thread must call `gw.cuda.cp_async_commit()`, then `gw.cuda.cp_async_wait(n)`, where "
        "`n` is at most the number of commits since that one. Other threads then need a `gw.barrier()` too."
    )
    if "is_async" in copy[0].attrs:
        fix = "Wait at the copy's barrier first, for the phase that expects its bytes."
    lines = [
        f"A copy to {_element(buffer, byte)} may not have finished.",
        *(_did(batch, act, _verb(act[0])) for act in (copy, later)),
        fix,
    ]
    return RaceError("\n".join(lines), later[0].location)


def unfenced(batch: Batch, buffer: Buffer, byte: int, write: Act, read: Act) -> RaceError:
    lines = [
        f"TMA and `wgmma` may not see the write to {_element(buffer, byte)}.",
        *(_did(batch, act, _verb(act[0])) for act in (write, read)),
        "Call `gw.cuda.fence_async()` in between.",
    ]
    return RaceError("\n".join(lines), read[0].location)


def invalid_barrier(batch: Batch, use: Act) -> BarrierError:
    lines = [
        "A barrier is used before it has been set up, or after it has been invalidated.",
        _did(batch, use, "uses it"),
    ]
    return BarrierError("\n".join(lines), use[0].location)


def too_many_arrivals(batch: Batch, arrival: Act, count: int) -> BarrierError:
    lines = [
        f"A barrier for {count} arrivals gets more than that in one phase.",
        _did(batch, arrival, "is one too many"),
        "Wait for each phase to end before arriving at the next.",
    ]
    return BarrierError("\n".join(lines), arrival[0].location)


def source_changed(batch: Batch, buffer: Buffer, byte: int, copy: Act) -> RaceError:
    lines = [
        f"Something writes {_element(buffer, int(byte))} while a copy from it may not have finished.",
        _did(batch, copy, "starts the copy"),
        "Write it only after the `gw.cuda.cp_async_wait` for that copy.",
    ]
    return RaceError("\n".join(lines), copy[0].location)


def uninitialised(batch: Batch, op: Op, thread: Any, buffer: Buffer, byte: int) -> UninitializedError:
    fix = {
        "shared": "Shared memory starts with any contents. Write it first, then call `gw.barrier()`.",
        "local": "Local memory starts with any contents. Write it first, as with `.fill(0)`.",
        "global": "New memory has any contents. Make it with `ctx.zeros`, or fill it first.",
    }[buffer.space]
    lines = [f"Nothing has written {_element(buffer, byte, op)}.", _did(batch, (op, thread), _verb(op)), fix]
    return UninitializedError("\n".join(lines), op.location)


def outside_memory(batch: Batch, op: Op, thread: Any, buffer: Buffer, byte: int) -> Error:
    message = f"The offset {byte // buffer.itemsize} is out of bounds for {_memory(buffer)}, in {_who(batch, thread)}."
    return also_builtin(IndexError, message, op.location)


def bad_index(axes: tuple[int, ...], numbers: list[int]) -> str:
    triples = zip(axes, numbers[::2], numbers[1::2], strict=True)
    axis, index, extent = next(triple for triple in triples if not 0 <= triple[1] < triple[2])
    whole = f" of [{', '.join(map(str, numbers[::2]))}]" if len(axes) > 1 else ""
    hint = " A computed index does not count from the end." if index < 0 else ""
    return f"The index {index}{whole} is not in range({extent}), on axis {axis}.{hint}"


# Barriers and loops.


def _name(collective: Op) -> str:
    return f"{scope_of(collective)} {collective.name}"


def divergent_collectives(batch: Batch, scope: str, first: Act, second: Act) -> BarrierError:
    lines = [
        f"The threads of one {scope} wait at different places, so neither can go on.",
        *(_did(batch, act, f"waits at a {_name(act[0])}") for act in (first, second)),
        _together(scope),
    ]
    return BarrierError("\n".join(lines), first[0].location)


def skipped_collective(batch: Batch, collective: Op, waiter: Any, skipper: Any) -> BarrierError:
    scope = "block" if scope_of(collective) == "grid" else scope_of(collective)
    lines = [
        f"Only part of a {scope} reaches a {_name(collective)}.",
        _did(batch, (collective, waiter), "waits at it"),
        f"But {_who(batch, skipper)} goes round it.",
        f"{_together(scope)} A thread that has nothing more to do may `return` instead.",
    ]
    return BarrierError("\n".join(lines), collective.location)


def partial_warp(batch: Batch, op: Op, threads: Any) -> BarrierError:
    what = "This call" if op.name == "shuffle" else f"`gw.cuda.{op.name}`"
    lines = [
        f"{what} needs all 32 lanes of a warp, but only {len(threads)} reach it together.",
        _did(batch, (op, threads[0]), "is one of them"),
        "Make the block a multiple of 32 threads, and let no `if`, loop or `return` part a warp before this.",
    ]
    return BarrierError("\n".join(lines), op.location)


def different_turns(batch: Batch, collective: Op, threads: Any, laps: Any) -> BarrierError:
    unit = "block" if "in_one_turn" in collective.attrs else "warp"
    lines = [
        f"The threads of one {unit} reach a {_name(collective)} in different turns of a loop.",
        _did(batch, (collective, threads[0]), f"waits at it in turn {laps[0]}"),
        f"But {_who(batch, threads[1])} waits at it in turn {laps[1]}.",
        _together("warp" if scope_of(collective) == "warp" else "block"),
    ]
    return BarrierError("\n".join(lines), collective.location)


def _together(scope: str) -> str:
    return f"The whole {scope} must make the same calls. Move this one out of any `if` or loop on which they differ."


def endless_loop(batch: Batch, loop: Op, thread: Any, waiter: Act | None) -> BarrierError:
    lines = ["Deadlock: no running thread will ever change what this loop tests.", _did(batch, (loop, thread), "spins")]
    if waiter:
        lines.append(_did(batch, waiter, f"waits at a {_name(waiter[0])}"))
    lines.append(
        "Check that the value it waits for is written, and not only after a barrier that this thread holds up."
    )
    if (started := batch.first_block + batch.blocks) < math.prod(batch.grid):
        lines.append(
            f"The blocks from number {started} have not started. Wait only for a lower-numbered or running one."
        )
    return BarrierError("\n".join(lines), loop.location)


def spin_on_own_warp(batch: Batch, loop: Op, thread: Any) -> BarrierError:
    lines = [
        "Deadlock: a thread waits for another of its own warp, which may not run until this loop has ended.",
        _did(batch, (loop, thread), "spins"),
        "Use `gw.warp.sync()` within a warp. For a lock, let one lane take it, or release it inside the loop.",
    ]
    return BarrierError("\n".join(lines), loop.location)
