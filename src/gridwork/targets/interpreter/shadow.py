"""Who last used each cell of memory. A cell keeps a fixed number of stamps, however often it is used."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gridwork.targets.interpreter.lanes import RANK_BITS, Group

if TYPE_CHECKING:
    from gridwork.targets.interpreter.ordering import Order

_MOST_DENSE_CELLS = 1 << 22
_PAGE_BITS = 9


class Kind(NamedTuple):
    writes: bool
    atomic_scope: str | None = None


READ, WRITE = Kind(False), Kind(True)


class Race(Exception):
    """The access of the lane at `place` in its group races with the one that left `stamp`."""

    def __init__(self, position: Any, stamp: Any) -> None:
        self.position, self.stamp = int(position), int(stamp)


class Shadow:
    """Keeps each cell's last plain write and, for each other kind of access, two witnesses for each scope.

    The witnesses are the lowest and the highest thread that made such an access since that scope's last barrier. If
    any of those accesses races with a later one, then one of the witnesses does.
    """

    def __init__(self, size: int, granule: int, is_shared: bool) -> None:
        self.granule, self.is_shared = granule, is_shared
        self.capacity = cells = size // granule + 1
        self.pages: np.ndarray | None = None  # For large memory: where each page's stamps end, once it has any.
        if cells > _MOST_DENSE_CELLS:
            self.pages, self.capacity, self.used = np.zeros((cells >> _PAGE_BITS) + 1, np.int64), 1 << 16, 0
        self.last_write = np.zeros(self.capacity, np.int64)
        self.witnesses: dict[Kind, list[np.ndarray]] = {}  # Highest and lowest, by turns.

    def slots(self, cells: np.ndarray) -> np.ndarray:
        """Where these cells' stamps are."""
        if self.pages is None:
            return cells
        pages, length = cells >> _PAGE_BITS, 1 << _PAGE_BITS
        ends = self.pages[pages]
        if not ends.all():
            new = np.unique(pages[ends == 0])
            self.pages[new] = self.used + length * np.arange(1, len(new) + 1)
            self.used += length * len(new)
            if self.used > self.capacity:
                self._grow(min(2 * self.used, len(self.pages) * length))
            ends = self.pages[pages]
        return ends - length + (cells & (length - 1))

    def _grow(self, capacity: int) -> None:
        def longer(stamps: np.ndarray) -> np.ndarray:
            grown = np.zeros(capacity, np.int64)
            grown[: len(stamps)] = stamps
            return grown

        self.capacity, self.last_write = capacity, longer(self.last_write)
        for columns in self.witnesses.values():
            columns[:] = map(longer, columns)

    def read(self, order: Order, group: Group, site: int, slots: np.ndarray) -> None:
        self._check(order, group, slots, READ)
        self._witness(order, group, site, slots, READ)

    def write(self, order: Order, group: Group, site: int, slots: np.ndarray, changed: Any, lost: Any) -> None:
        """Check and record a write.

        `changed` says where a cell's value is new, and `lost` where it is not this lane's.
        """
        previous = self.last_write[slots]
        rivals = self._check(order, group, slots, WRITE, changed, previous)
        stamps = order.stamps(group, site)
        self.last_write[slots] = stamps
        kept = self.last_write[slots]
        if lost.any():
            raise Race(position := lost.argmax(), kept[position])
        # Writes of the same value are allowed, but each can still race with what comes later.
        if len(rivals):
            self._keep_overwritten(order, slots[rivals], previous[rivals])
        if (overwritten := kept != stamps).any():
            self._keep_overwritten(order, slots[overwritten], stamps[overwritten])

    def atomic(self, order: Order, group: Group, site: int, slots: np.ndarray, kind: Kind, observes: bool) -> None:
        self._check(order, group, slots, kind)
        self._witness(order, group, site, slots, kind)
        if kind == Kind(True, "block"):
            self._check(order, group, slots, kind)  # The group's own blocks, against each other.
        if observes:
            # A thread that has seen a value comes after the atomics that made it, as the one with the last ticket does.
            for scope in ("block", "grid"):
                for column in self.witnesses.get(Kind(True, scope), ()):
                    column[slots] = 0
            if kind.writes:
                self.witnesses[kind][0][slots] = order.stamps(group, site)

    def _check(
        self, order: Order, group: Group, slots: np.ndarray, kind: Kind, changed: Any = None, previous: Any = None
    ) -> np.ndarray:
        """Raise the first conflict. Give the places of the lanes that repeat another thread's last write."""

        def against(stamps: np.ndarray, earlier: Kind) -> np.ndarray:
            positions = racing = order.unordered(stamps, group, self.is_shared)
            if len(positions) and kind == earlier == WRITE:
                racing = positions[changed[positions]]
            elif len(positions) and kind.atomic_scope and earlier.atomic_scope:
                racing = positions[(order.thread_of(stamps[positions]) ^ group["thread"][positions]) >> RANK_BITS != 0]
            if len(racing):
                raise Race(racing[0], stamps[racing[0]])
            return positions

        rivals = against(self.last_write[slots] if previous is None else previous, WRITE)
        for earlier, columns in self.witnesses.items():
            if (kind.writes or earlier.writes) and not kind.atomic_scope == earlier.atomic_scope == "grid":
                for number, column in enumerate(columns):
                    against(column[slots] ^ order.thread_mask if number % 2 else column[slots], earlier)
        return rivals

    def _columns(self, kind: Kind, count: int) -> list[np.ndarray]:
        if kind not in self.witnesses:
            self.witnesses[kind] = [np.zeros(self.capacity, np.int64) for _ in range(count)]
        return self.witnesses[kind]

    def _witness(self, order: Order, group: Group, site: int, slots: np.ndarray, kind: Kind) -> None:
        ranked = order.witness_stamps(group, self.is_shared)
        for column, stamps in zip(self._columns(kind, len(ranked)), ranked, strict=True):
            np.maximum.at(column, slots, stamps | site)

    def _keep_overwritten(self, order: Order, slots: np.ndarray, stamps: np.ndarray) -> None:
        highest, lowest = self._columns(WRITE, 2)
        np.maximum.at(highest, slots, stamps)
        np.maximum.at(lowest, slots, stamps ^ order.thread_mask)
