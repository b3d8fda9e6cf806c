"""Happens-before through barriers.

Time goes up at each barrier and release. An access leaves a stamp: its time, its thread and its site, packed from the
top of an i64 down. It comes before what a thread does now if the two have been through a barrier since.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gridwork.core.errors import LaunchError
from gridwork.core.target import LANE_SCOPES
from gridwork.targets.interpreter.cfg import ControlFlowGraph
from gridwork.targets.interpreter.handoffs import Handoffs
from gridwork.targets.interpreter.lanes import RANK_BITS, WARP_BITS, Batch, Group

_FEWEST_TIME_BITS = 16
_NOWHERE = np.empty(0, np.int64)


class Order:
    def __init__(self, cfg: ControlFlowGraph, blocks: int) -> None:
        self.site_bits = len(cfg.accesses).bit_length()
        self.time_shift = self.site_bits + RANK_BITS + (blocks - 1).bit_length()
        if self.time_shift > 63 - _FEWEST_TIME_BITS:
            raise LaunchError(f"A launch of {blocks:,} blocks is too large to check. Check a smaller problem.")
        self.thread_mask = (1 << self.time_shift) - (1 << self.site_bits)
        self.now = self.grid_synced = 1
        self.handoffs = Handoffs(self, blocks) if cfg.releases else None
        self.groups = [scope for scope in LANE_SCOPES if scope != "warp" and scope in cfg.barrier_scopes]
        finer: list[str] = [scope for scope in ("block", "warp", *self.groups) if scope in cfg.barrier_scopes]
        finer += ["thread"] * cfg.releases
        self._scopes = {False: ["grid", *finer], True: list(dict.fromkeys(["block", *finer]))}

    def begin(self, batch: Batch) -> None:
        self.batch = batch
        self.all_blocks_synced = self.grid_synced
        scopes = "block", "warp", *self.groups
        self.synced = {scope: np.full(batch.columns[scope][-1] + 1, self.grid_synced) for scope in scopes}
        if self.handoffs:
            self.handoffs.begin(batch)

    def tick(self) -> int:
        self.now += 1
        if self.now >> (63 - self.time_shift):
            raise LaunchError("This launch passes too many barriers to check. Check a smaller problem.")
        return self.now

    def barrier(self, group: Group, scope: str) -> None:
        now, is_everyone = self.tick(), group.size == self.batch.running
        for inner, times in self.synced.items():
            if LANE_SCOPES.get(inner, math.inf) <= LANE_SCOPES.get(scope, math.inf):
                times[slice(None) if is_everyone else group[inner]] = now
        if is_everyone and scope not in LANE_SCOPES:
            self.all_blocks_synced = now
        if scope == "grid":
            self.grid_synced = now
        elif self.handoffs:
            self.handoffs.barrier(group, "block" if scope == "block" else "warp")

    def thread_of(self, stamps: Any) -> Any:
        return (stamps & self.thread_mask) >> self.site_bits

    def site_of(self, stamp: Any) -> Any:
        return stamp & ((1 << self.site_bits) - 1)

    def _threads(self, group: Group) -> np.ndarray:
        if "stamp" not in group.memo:
            group.memo["stamp"] = group["thread"] << self.site_bits
        return group.memo["stamp"]

    def stamps(self, group: Group, site: int) -> np.ndarray:
        return self._threads(group) | (self.now << self.time_shift | site)

    def witness_stamps(self, group: Group, is_shared: bool) -> list[np.ndarray]:
        """For each scope, stamps dated at its last barrier: as they are, then with the threads' order reversed."""
        stamps: list[np.ndarray]
        time, stamps = group.memo.get(("witness", is_shared), (0, []))
        if time != self.now:
            stamps = []
            for scope in self._scopes[is_shared]:
                since = {"grid": self.grid_synced, "thread": self.now}.get(scope) or self.synced[scope][group[scope]]
                stamps.append(self._threads(group) | since << self.time_shift)
                stamps.append(stamps[-1] ^ self.thread_mask)
            group.memo["witness", is_shared] = self.now, stamps
        return stamps

    def unordered(self, stamps: np.ndarray, group: Group, is_shared: bool) -> np.ndarray:
        """The places of the lanes whose stamp is of an access that may not have happened yet, as they see it."""
        last_sync = (self.all_blocks_synced if is_shared else self.grid_synced) << self.time_shift
        if stamps[stamps.argmax()] < last_sync:
            return _NOWHERE
        apart = (stamps ^ self._threads(group)) & self.thread_mask
        positions = np.flatnonzero((apart != 0) & (stamps >= last_sync))
        if not len(positions):
            return positions
        apart, times = apart[positions] >> self.site_bits, stamps[positions] >> self.time_shift
        in_block = np.where(apart >> RANK_BITS, 0, self.synced["block"][group["block"][positions]])
        synced = np.where(apart >> WARP_BITS, in_block, self.synced["warp"][group["warp"][positions]])
        for scope in self.groups:
            in_group = np.where(apart < LANE_SCOPES[scope], self.synced[scope][group[scope][positions]], 0)
            synced = np.maximum(synced, in_group)
        positions = positions[times >= synced]
        if self.handoffs and len(positions):
            stamps = stamps[positions]
            positions = positions[
                ~self.handoffs.knows(group.lanes[positions], self.thread_of(stamps), stamps >> self.time_shift)
            ]
        return positions
