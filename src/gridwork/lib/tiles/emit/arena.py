"""A team's buffers: their memory, and the barriers between a write to one and its other uses."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

from gridwork.core.aliases import Int, Number
from gridwork.core.dtypes import i64, u8, u32
from gridwork.core.layout.symbolic import known
from gridwork.core.tensor.pointer import Pointer
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.evaluate.calls import call
from gridwork.ir.nodes import Value
from gridwork.lang.numbers.conversion import cast
from gridwork.lang.numbers.narrow_floats import side_by_side
from gridwork.lang.nvidia.hopper.tma import fence_async, tma_wait
from gridwork.lang.nvidia.tensor_cores import cp_async_commit, cp_async_wait, ldmatrix, stmatrix
from gridwork.lang.tensors.allocation import local, workspace
from gridwork.lang.threads.launch_bounds import scratch_memory
from gridwork.lib.scopes import geometry
from gridwork.lib.tiles.buffers import Buffer
from gridwork.lib.tiles.emit.runs import Run, widest_run
from gridwork.lib.tiles.indices import ZERO, Index, Place, points, replaced, total
from gridwork.lib.tiles.layouts import Offset, ThreadLayout
from gridwork.lib.tiles.plan.planner import Plan
from gridwork.lib.tiles.plan.tensor_maps import Boxes
from gridwork.lib.tiles.teams import LANES, Team, only_if


def for_whole_kernel(memory: Tensor) -> Tensor:
    """Keep shared memory from being given up when some helper returns."""
    memory._storage.address.value.op.attrs |= {"number": 0, "is_for_tiles": True}
    return memory.unchecked()


class Arena:
    def __init__(self, team: Team, plan: Plan, sharer: Arena | None) -> None:
        self.team, self._has_tma_stores = team, plan.has_tma_stores
        self._needs_fences = plan.has_wgmma or plan.has_tma_stores
        self._memory: dict[bool, Tensor] = {}  # By whether it is shared.
        self._copy: dict[bool, tuple[Int, int]] = {}  # Which of its equal parts is this team's, and their size.
        number = team.warp_in_block() if team.count > 1 else 0
        if sharer:
            self._memory, self._copy = sharer._memory, sharer._copy
        if not sharer and (size := plan.memory.pack(team, True)):
            self._memory[True], self._copy[True] = for_whole_kernel(scratch_memory(size * team.count)), (number, size)
        if not sharer and (size := plan.memory.pack(team, False)):
            self._memory[False] = workspace(u8, (call(geometry.block_count), size * team.count), False).unchecked()
            self._copy[False] = call(geometry.block_index) * team.count + number, size
        self._turns = {x: local(u32, 1).unchecked() for x in plan.memory.all_buffers if x.team is team and x.slots > 1}
        for turn in self._turns.values():
            turn[0] = 0
        self.unfenced: set[Buffer] = set()  # Those that threads have used since the last `fence`.
        self._read: set[Buffer] | None = set()  # Since the last barrier. None stands for any.
        self._written: set[Buffer] = set()
        self._arriving: set[Buffer] = set()
        self.later_groups = 0  # Of `cp.async` copies, since those that are arriving.

    # Addresses.

    def pointer(self, buffer: Buffer) -> Value:
        return self._memory[buffer.is_shared]._storage.address.value

    def start(self, buffer: Buffer, slot: Int, unit: int) -> Int:
        number, size = self._copy[buffer.is_shared]
        return known(number * (size // unit) + slot * (buffer.slot_bytes // unit))

    def next_slot(self, buffer: Buffer) -> Int:
        """The slots of a store's panels are used in turn."""
        if buffer.slots == 1:
            return 0
        slot = cast(i64, self._turns[buffer][0] % buffer.slots)
        self._turns[buffer][0] = slot + 1
        return slot

    def locate(self, buffer: Buffer, place: Place, slot: Int, unit: int) -> tuple[Int, int]:
        self.unfenced.add(buffer)
        varying, constant = buffer.offset(place, unit)
        return varying + self.start(buffer, slot, unit), constant + buffer.start // unit

    def bytes_at(self, buffer: Buffer, place: Place, slot: Int, is_swizzled: bool = True) -> Pointer:
        self.unfenced.update([buffer] * is_swizzled)
        flat = buffer.unswizzled(place, 1)
        varying, constant = buffer.offset(place, 1) if is_swizzled else (self.team.number(flat.varying), flat.constant)
        return self._memory[True].ptr + (varying + self.start(buffer, slot, 1) + (constant + buffer.start))

    def each_box(self, buffer: Buffer, boxes: Boxes, start: list[Int], slot: Int) -> list[tuple[Pointer, list[Int]]]:
        """Where each of TMA's boxes is in a buffer, and in the map."""
        (outer, *corner), sides, found = start, zip(boxes.sides, boxes.map.box[1:], strict=True), []
        for box in points(*(range(0, side.length, length) for side, length in sides)):
            offsets = {side.axis: offset for side, offset in zip(boxes.sides, box, strict=True)}
            place = tuple(ZERO + offsets.get(axis, 0) for axis in range(len(buffer.type.shape)))
            found.append((self.bytes_at(buffer, place, slot, False), [outer, *map(operator.add, corner, box)]))
        return found

    # Elements.

    def load(self, buffer: Buffer, place: Place, run: Run, slot: Int = 0) -> list[Number]:
        return run.numbers_in(run.load(self.pointer(buffer), *self.locate(buffer, place, slot, run.unit)))

    def store(self, buffer: Buffer, place: Place, numbers: list[Number], slot: Int = 0) -> None:
        run = Run(buffer.type.dtype, len(numbers))
        run.store(self.pointer(buffer), *self.locate(buffer, place, slot, run.unit), run.words_of(numbers))

    def get(self, buffer: Buffer, place: Place) -> Number:
        return self.load(buffer, place, Run(buffer.type.dtype))[0]

    def load_matrices(self, buffer: Buffer, places: list[Place], slot: Int, transpose: bool) -> tuple[Any, ...]:
        """A register of each matrix of 8 lines by 16 bytes. The steps between their corners must add up."""
        return ldmatrix(self.bytes_at(buffer, lines_of_lanes(buffer.axis, places), slot), len(places), transpose)

    def spill(self, buffer: Buffer, layout: ThreadLayout, numbers: dict[Offset, Number], slot: Int = 0) -> None:
        """Write a tile from registers."""
        axis, dtype = buffer.axis, buffer.type.dtype
        run = widest_run(dtype, layout.run(axis))

        def by_runs() -> None:
            for offset, place in layout.places.items():
                if offset[axis] % run.width == 0:
                    own = [numbers[replaced(offset, axis, offset[axis] + i)] for i in range(run.width)]
                    self.store(buffer, place, own, slot)

        def by_matrices() -> None:
            across = layout.steps[0][0]  # type: ignore[index]
            first = [Index(frozenset(term for term in index.terms if term[0] not in LANES)) for index in layout.first]
            corners = [offset for offset in layout.places if offset[across] % 2 == 0]
            rows = sorted(corners, key=lambda offset: (offset[1 - across] // 16, offset[across], offset[1 - across]))
            for group in (rows[at : at + 4] for at in range(0, len(rows), 4)):
                words = [side_by_side([numbers[x], numbers[replaced(x, across, x[across] + 1)]]) for x in group]
                places = [tuple(map(Index.__add__, first, offset)) for offset in group]
                stmatrix(self.bytes_at(buffer, lines_of_lanes(axis, places), slot), words, across != axis)

        is_quick = self.team.capability >= 90 and buffer.is_shared and dtype.itemsize == 2 and _is_of_matrices(layout)
        only_if(self.team.are_zero(layout.copies), by_matrices if is_quick else by_runs)

    # Barriers.

    def prepare(self, reads: Iterable[Buffer], writes: Iterable[Buffer]) -> None:
        """Wait, if other threads may not have finished with what an operation is about to use."""
        reads, writes = ([x for x in buffers if x.team is self.team] for buffers in (reads, writes))
        is_late = any(buffer in self._written for buffer in reads)
        is_early = any(self._read is None or any(map(x.overlaps, self._read | self._written)) for x in writes)
        if any(buffer in self._arriving for buffer in reads) or any(
            any(map(x.overlaps, self._arriving)) for x in writes
        ):
            self.flush()
        elif is_late or is_early:
            self.sync()
        self.note_reads(reads)

    def note_reads(self, buffers: Iterable[Buffer]) -> None:
        if self._read is not None:
            self._read.update(buffers)

    def note_write(self, buffer: Buffer, is_async: bool = False) -> None:
        if not is_async and buffer not in self._arriving:
            self._written.add(buffer)
        elif is_async:
            self._arriving.add(buffer)
            cp_async_commit()
            self.later_groups = 0

    def fence(self) -> None:
        """Put what threads have done to shared memory before whatever TMA and `wgmma` do next."""
        fence_async(shared_only=True)
        self.unfenced = set()

    def sync(self, whole_scope: bool = False, wait: Callable[[], None] | None = None) -> None:
        if self._has_tma_stores:  # After this, any buffer may be written.
            tma_wait(reads_only=True)
        if self._written and self._needs_fences:
            self.fence()
        (wait or (self.team.wait_for_scope if whole_scope else self.team.sync))()
        self._read, self._written = set(), set()

    def flush(self, whole_scope: bool = False) -> None:
        """Let all threads see all that has been written."""
        if self._arriving:
            cp_async_wait(self.later_groups)
            self._written, self._arriving = self._written | self._arriving, set()
        if self._written or whole_scope:
            self.sync(whole_scope)

    def state(self) -> Any:
        parts = self._read, self._written, self._arriving, self.unfenced
        return [None if part is None else set(part) for part in parts]

    def restore(self, state: Any) -> None:
        """Take back the barriers since `state()`, which were on a path that may not have been taken."""
        self._read, self._written, self._arriving = (None if part is None else set(part) for part in state[:3])  # type: ignore[assignment]
        self.unfenced |= state[3]

    def forget_reads(self) -> None:
        """For where paths meet."""
        self._read = None


def _is_of_matrices(layout: ThreadLayout) -> bool:
    """Whether it is made as a product's layout is, in shares of 16 by 16."""
    across = layout.steps[0][0] if layout.steps[0] else 0
    lanes = (across, 2), (across, 4), (1 - across, 1), (1 - across, 2), (1 - across, 4)
    if len(layout.shape) != 2 or layout.steps[: len(LANES)] != lanes:
        return False
    return all(step[1] % 16 == 0 for step in layout.steps[len(LANES) :] if step) and not any(
        n % 16 for n in layout.shape
    )


def lines_of_lanes(axis: int, places: list[Place]) -> Place:
    """The line that each lane names to `ldmatrix` or `stmatrix`."""
    place = replaced(places[0], 1 - axis, places[0][1 - axis] + total(Index.of(x) * x.unit for x in LANES[:3]))
    for digit, other in zip(LANES[3:], places[1:3], strict=False):
        place = tuple(
            x + Index.of(digit) * (b.constant - a.constant) for x, a, b in zip(place, places[0], other, strict=True)
        )
    return place
