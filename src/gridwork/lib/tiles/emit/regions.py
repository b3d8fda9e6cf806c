"""Goes through a kernel, and puts each thread's code in the place of its tile operations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from gridwork.core.dtypes import bool_, f32, u32
from gridwork.frontend.flow import control
from gridwork.frontend.session import active
from gridwork.frontend.values import scalar
from gridwork.ir.nodes import Op, Region, Value, walk
from gridwork.ir.ops import carried_values
from gridwork.lang.numbers.conversion import cast, value_of
from gridwork.lang.nvidia.hopper.groups import barrier_count
from gridwork.lang.nvidia.hopper.tma import fence_async, tma_wait
from gridwork.lang.threads.launch_bounds import fixed_block_size
from gridwork.lang.threads.synchronisation import synchronise, vote
from gridwork.lib.tiles.buffers import Buffer
from gridwork.lib.tiles.emit import accesses, panels, products, reductions, scans, sorting
from gridwork.lib.tiles.emit.elements import Elements, Registers
from gridwork.lib.tiles.emit.in_place import InPlace
from gridwork.lib.tiles.emit.rings import rings_for
from gridwork.lib.tiles.emit.runs import Run
from gridwork.lib.tiles.plan.graph import (
    LOOPS,
    definition,
    has_tiles,
    is_in_place,
    is_tile,
    is_tile_op,
    jumps_out_of,
    regions_in,
    take_over,
    tiles_in,
    under_views,
)
from gridwork.lib.tiles.plan.overlap import is_async
from gridwork.lib.tiles.plan.planner import Plan, strays_in
from gridwork.lib.tiles.teams import Team

_RULES: dict[str, Callable[[Op, Elements], list[Any]]] = {
    **dict.fromkeys(["tile_map", "tile_each", "tile_copy"], lambda op, elements: elements.elementwise(op)),
    "tile_load": accesses.load,
    "tile_store": lambda op, elements: (panels if "panels" in op.attrs else accesses).store(op, elements),
    "tile_reduce": reductions.reduce,
    "tile_item": reductions.item,
    "tile_scan": scans.scan,
    "tile_sort": sorting.sort,
    "tile_dot": products.dot,
    "tile_wait": products.wait,
    "tile_prime": products.prime,
}


def _is_part_of_a_product(copy: Op) -> bool:
    """Of one that `wgmma` could have made, whose sums have 32 bits."""
    is_plain = copy.result.type == copy.operands[0].type and copy.result.type.dtype.bits == 32
    return is_plain and definition(under_views(copy.operands[0])).name == "tile_wait"


class Emitter:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.session = plan, active()
        self.strays: set[str] = set()  # What may have been split by a thread's ending: "warp" or "block".
        self._receivers: dict[Op, list[Value]] = {}  # Each block's results and each loop's variables, as they were.
        self._unpinned: list[Value] = []
        self._with_buffers: set[Op] = set()  # The blocks and loops in which buffers are used.

    def kernel(self, body: Region) -> None:
        with self.session.builder.inside(start := Region()):
            self.elements = Elements(self.plan)
            self.rings = rings_for(self.elements)
        self._region(body)
        body.ops[:0] = start.ops
        if self.plan.has_tma_stores:
            self._outlast_stores(body)

    def _outlast_stores(self, body: Region) -> None:
        """A block's shared memory must last until TMA has read it."""
        for region in regions_in(body):
            has_exit = bool(region.ops) and region.ops[-1].name == "exit"
            if has_exit or (region is body and not region.terminated):
                region.ops.insert(len(region.ops) - has_exit, Op("tma_wait", pending=0, reads_only=True))

    def _region(self, region: Region, first: Callable[[], Any] = lambda: None) -> None:
        ops, region.ops = region.ops, []
        with self.session.builder.inside(region):
            first()
            for op in ops:
                self.elements.forget()
                self.session.frame, self.session.node = op.attrs.get("cursor") or (
                    self.session.frame,
                    self.session.node,
                )
                if is_tile_op(op):
                    self._tile_op(op)
                elif op.regions and (has_tiles(op) or jumps_out_of(op)):
                    self._nested(op)
                else:
                    self._pass_on(op)
                    self.session.builder.append(op)
                self.strays |= strays_in(op)

    # Operations on tiles.

    def _tile_op(self, op: Op) -> None:
        if op.name == "tile_load" and is_in_place(op.result):
            self.elements.in_place[op.result] = InPlace(op, self.elements)
        elif op.name == "tile_flush" and self.plan.has_tma_stores:
            tma_wait()
            fence_async()
        if op.name in ("tile_fetched", "tile_flush") or any(
            result in self.plan.placement.lazy for result in op.results
        ):
            return
        team, memory = self.plan.team(op), self.plan.memory
        arena = self.elements.arenas[team]
        self._end_if_short(team, op.name in ("ring_open", "ring_close") and op.attrs["pipeline"].has_spare_warps)
        if op.name.startswith("ring_"):
            arena.prepare(memory.reads[op], [])
            pipeline = op.attrs.get("pipeline") or op.attrs["ring"].pipeline
            if (number := getattr(self.rings[pipeline], op.name)(op)) is not None:
                self._define(op.result, number)
            return
        scratch, outputs = memory.scratch.get(op, []), tiles_in(op.results)
        if op.attrs.get("waits_before"):
            if "panels" in op.attrs and op.attrs["panels"].boxes:  # It may write where it wrote before.
                tma_wait()
            arena.flush(whole_scope=True)
        arena.prepare(memory.reads[op], [*scratch, *self._buffers(outputs)])
        held = [tile for tile in outputs if tile in self.elements.layouts]

        waiting = self._pin(op) if op.name == "tile_wait" or is_async(op) else []
        self._unpinned += op.results if op.name == "tile_map" and held else []

        def work() -> tuple[Any, ...]:
            found = _RULES[op.name](op, self.elements)
            return tuple(found) if op.name == "tile_item" else tuple(x for part in found for x in part.values())

        def nothing() -> tuple[Any, ...]:
            zeros = [cast(tile.type.dtype, 0) for tile in held for _ in self.elements.layouts[tile].places]
            return tuple(zeros if outputs else [cast(result.type, 0) for result in op.results])

        numbers = iter(team.as_member(work, nothing))
        for result in op.results:
            if not is_tile(result):
                self._define(result, next(numbers))
            elif result in held:
                self._hold(result, {offset: next(numbers) for offset in self.elements.layouts[result].places})
            else:
                arena.note_write(self.elements.buffers[result])
        if op.name == "tile_copy" and held and _is_part_of_a_product(op):
            self._pin_now(held)  # Or the assembler would make the copy while the product is still running.
        if op.name == "tile_wait":  # Nor may what is made of them rise above it, where it could spoil an operand.
            self._pin_now(waiting)
        arena.note_reads(scratch)
        if op.attrs.get("waits_after"):
            arena.flush(whole_scope=True)

    def _pin(self, op: Op) -> list[Value]:
        """Keep elementwise work above the `wgmma` or the wait that follows it. LLVM would sink it to its next use."""
        graph, positions = self.plan.placement.graph, self.plan.memory.positions
        near = [x for x in self._unpinned if graph.region[definition(x)] is graph.region[op] and x.type.dtype is f32]
        live = [tile for tile in near if any(positions[reader] > positions[op] for reader in graph.readers(tile))]
        self._pin_now(live)
        self._unpinned.clear()
        if live and not self.session.target.interpreted:  # The assembler would undo that, and hoist a wait.
            self.session.emit("schedule_barrier", [self.session.builder.pure("opaque_false", type=bool_)])
        return live

    def _pin_now(self, tiles: list[Value]) -> None:
        registers = self.elements.registers
        for tile in tiles:
            registers[tile] = {offset: products.pinned_bits(number) for offset, number in registers[tile].items()}

    def _buffers(self, tiles: list[Value]) -> list[Buffer]:
        return [self.elements.buffers[tile] for tile in tiles if tile in self.elements.buffers]

    def _define(self, result: Value, number: Any) -> None:
        self.session.builder.append(take_over(Op("cast", [value_of(number, result.type)]), [result]))

    def _hold(self, tile: Value, registers: Registers) -> None:
        """Note a tile's registers, and write its copy if some thread needs one. The buffer must be free."""
        self.elements.registers[tile] = registers
        if buffer := self.elements.buffers.get(tile):
            arena = self.elements.arena(tile)
            arena.team.as_member(lambda: arena.spill(buffer, self.elements.layouts[tile], registers))
            arena.note_write(buffer)

    def _end_if_short(self, team: Team, is_whole_block: bool) -> None:
        """A thread that has failed has reported why. The rest end too, since the hardware would wait for it."""
        if team.capability and (team.is_block or is_whole_block) and self.strays:
            control.branch(barrier_count() != fixed_block_size(), control.end_thread, lambda: None)
            self.strays = set()
        elif team.has_warps and not team.is_cpu and "warp" in self.strays:
            control.branch(
                team.as_member(lambda: vote(True) != u32.max, lambda: False), control.end_thread, lambda: None
            )
            self.strays = {"block"} if not team.scope._is_part else self.strays

    # Control flow. A tile in registers travels as its elements, and one in memory is copied to its receiver's buffer.

    def _uses_buffers(self, op: Op) -> bool:
        def uses(inner: Op) -> bool:
            made = [*inner.results, *(value for region in inner.regions for value in region.params)]
            return bool(self.plan.memory.reads.get(inner) or self.plan.memory.scratch.get(inner) or self._buffers(made))

        return any(map(uses, walk([op]))) or any(jump.target in self._with_buffers for jump in jumps_out_of(op))

    def _flush(self) -> None:
        for arena in self.elements.arenas.values():
            arena.flush()

    def _forget_reads(self) -> None:
        for arena in self.elements.arenas.values():
            arena.forget_reads()

    def _nested(self, op: Op) -> None:
        if "is_for_a_crew" in op.attrs and "has_spare_warps" not in op.attrs:  # With those, its rings do this.
            self._end_if_short(crew := self.plan.team_of(op.attrs["is_for_a_crew"]), True)
            self.elements.arenas[crew].sync(wait=functools.partial(synchronise, "block"))
        uses_buffers, strays = self._uses_buffers(op), set(self.strays)
        inner_strays, results = strays_in(op), op.results
        variables = list(carried_values(op)) if op.name in LOOPS else []
        self._receivers[op] = variables if op.name in LOOPS else results
        if op.name in LOOPS:
            kept = len(op.operands) - len(variables)
            op.operands[kept:] = self._pass(op, variables, op.operands[kept:])
            op.body.params[len(op.body.params) - len(variables) :] = params = self._receiving(op, variables)
        op.results = self._receiving(op, results)
        if uses_buffers:
            self._with_buffers.add(op)
            self._flush()
        self.session.builder.append(op)
        states = {arena: arena.state() for arena in self.elements.arenas.values()}
        for region in op.regions:
            self.strays = strays | inner_strays if op.name in LOOPS else set(strays)
            if uses_buffers and op.name != "block":
                self._forget_reads()
            self._region(region, lambda: self._receive(variables, iter(params)) if variables else None)
            if uses_buffers and not region.terminated:
                with self.session.builder.inside(region):
                    self._flush()
            for arena, state in states.items():
                arena.restore(state)
        self.strays = strays | inner_strays
        if uses_buffers:
            self._forget_reads()
        self._receive(results, iter(op.results))

    def _pass_on(self, op: Op) -> None:
        """Give a jump the elements of its tiles."""
        if op.target in self._receivers:
            op.operands = self._pass(op, self._receivers[op.target], op.operands)
            if op.target in self._with_buffers:
                self._flush()

    def _run_of(self, tile: Value) -> Run:
        """All of a thread's elements. Narrow ones travel in words, as `mma` wants them."""
        dtype, count = tile.type.dtype, self.elements.layouts[tile].count
        return Run(dtype, count if dtype is not bool_ and count * dtype.itemsize % 4 == 0 else 1)

    def _pass(self, op: Op, receivers: list[Value], sources: list[Value]) -> list[Value]:
        values: list[Value] = []
        pairs = list(zip(receivers, sources, strict=True))
        copied = [(x, y) for x, y in pairs if is_tile(x) and x not in self.elements.layouts and x is not y]
        for arena in self.elements.arenas.values():
            arena.prepare(self.plan.memory.reads[op], self._buffers([receiver for receiver, _ in copied]))
        for receiver, source in pairs:
            if not is_tile(receiver):
                values.append(source)
            elif receiver in self.elements.layouts:
                layout, run = self.elements.layouts[receiver], self._run_of(receiver)
                numbers = list(self.elements.all_in(source, layout).values())
                values += (
                    x.value for at in range(0, layout.count, run.width) for x in run.words_of(numbers[at:][: run.width])
                )
        for receiver, source in copied:
            arena = self.elements.arena(receiver)
            read = functools.partial(self.elements.at, source)
            arena.team.as_member(functools.partial(self.elements.fill, receiver, read))
            arena.note_write(self.elements.buffers[receiver])
        return values

    def _receiving(self, op: Op, receivers: list[Value]) -> list[Value]:
        values = []
        for receiver in receivers:
            if not is_tile(receiver):
                values.append(receiver)
            elif receiver in self.elements.layouts:
                run, count = self._run_of(receiver), self.elements.layouts[receiver].count
                values += [Value(run.stored, op) for _ in range(count // run.width * run.word_count)]
        return values

    def _receive(self, receivers: list[Value], values: Iterator[Value]) -> None:
        for receiver in receivers:
            if not is_tile(receiver):
                next(values)
            elif layout := self.elements.layouts.get(receiver):
                run = self._run_of(receiver)
                words = (
                    tuple(scalar(next(values)) for _ in range(run.word_count)) for _ in range(layout.count // run.width)
                )
                numbers = [number for found in words for number in run.numbers_in(found)]
                self.elements.arena(receiver).prepare([], self._buffers([receiver]))
                self._hold(receiver, dict(zip(layout.places, numbers, strict=True)))
