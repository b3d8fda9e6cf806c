"""The threads that help run a CPU kernel."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterator


class _Job:
    def __init__(self, work: Callable[[], None], helpers: int) -> None:
        self.work: Callable[[], None] | None = work
        self.uninvited = helpers
        self.inside = 0
        self.lock = threading.Lock()
        self.all_out = threading.Lock()
        self.all_out.acquire()


class _Pool:
    def __init__(self) -> None:
        self.invitations: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self.size = self.reserved = 0
        self.growing = threading.RLock()

    def grow(self, size: int) -> None:
        with self.growing:
            while self.size < size:
                try:
                    threading.Thread(target=self.serve, name=f"gridwork-{self.size}", daemon=True).start()
                except RuntimeError:  # No more threads can be had, and the caller can do the work alone.
                    return
                self.size += 1

    def invite(self, job: _Job) -> None:
        """Each thread wakes two more, so that the caller pays for only two."""
        with job.lock:
            count = min(job.uninvited, 2)
            job.uninvited -= count
        for _ in range(count):
            self.invitations.put(job)

    def serve(self) -> None:
        while True:
            self.help_with(self.invitations.get())

    def help_with(self, job: _Job) -> None:
        with job.lock:
            work = job.work
            if work is None:
                return
            job.inside += 1
        try:
            self.invite(job)
            work()
        except MemoryError:  # No scratch memory: the other threads take this one's share.
            pass
        finally:
            with job.lock:
                job.inside -= 1
                if job.work is None and not job.inside:
                    job.all_out.release()


_pool = _Pool()


@contextlib.contextmanager
def reserved(wanted: int) -> Iterator[int]:
    """How many helpers are sure to come, for work that waits for them. Other such work has its own."""
    pool = _pool
    with pool.growing:
        pool.grow(pool.reserved + wanted)
        count = min(wanted, pool.size - pool.reserved)
        pool.reserved += count
    try:
        yield count
    finally:
        with pool.growing:
            pool.reserved -= count


def run_together(work: Callable[[], None], helpers: int) -> None:
    """Run `work` here and on up to `helpers` other threads. One that has not begun when this one ends never does."""
    if _pool.size < helpers:
        _pool.grow(helpers)
    job = _Job(work, helpers)
    try:
        _pool.invite(job)
        work()
    finally:
        with job.lock:
            job.work = None
            must_wait = job.inside > 0
        if must_wait:
            _wait_through_signals(job)


def _wait_through_signals(job: _Job) -> None:
    """A signal's handler may raise, but the caller's arrays must outlive the threads that are using them."""
    try:
        job.all_out.acquire()
    except BaseException:
        if job.inside:
            _wait_through_signals(job)
        raise


def _start_afresh() -> None:
    global _pool
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
