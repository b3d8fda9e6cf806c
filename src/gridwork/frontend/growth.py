"""Refuses a kernel that would take minutes to compile, while there is still time to say where it grows.

Work is counted in calls, and every operator is one. What unrolling or recursion repeats has limits of its own.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.values import Text, own_items
from gridwork.ir.nodes import next_serial

MOST_REPEATS = 64  # Of one call through different callers, or of one loop's body. Past it, their work is counted.
MOST_REPEATED_WORK = 80_000
MOST_ITEMS = 1 << 20
MOST_SECONDS = 120
# Roughly what a compile spends, from the frontend to machine code.
_SECONDS_PER_CALL, _SECONDS_PER_VALUE, _SECONDS_PER_ACCESS = 1e-5, 1e-4, 1e-2
_FAIR_SAMPLE = 8, 1 / 20  # The iterations, and the share of the limit, from which a loop's whole cost is foreseen.
_MOST_OBJECTS = 30_000  # Looked into for one operation.
_SMALL = 64
_CHARACTERS_PER_ITEM = 16
_ITEMS_PER_PART = 256  # Each part of an expression becomes code.
_DATA: tuple[type, ...] = (tuple, list, dict, str, bytes, int)
_SIZED = (*_DATA, Text, Tensor)

_TOO_MANY_CALLS = (
    f"This is inlined over {MOST_REPEATS} times, through helpers that each call the next more than once, and the code "
    "is growing too large to compile. Repeat the work with a loop."
)
_TOO_MANY_PASSES = (
    "The types in these nested loops take too long to settle. Annotate the variables that they assign to, as in "
    "`s: gw.f32 = 0`, and give each its first value before the outermost loop."
)
_TOO_LONG = (
    "This makes the kernel so long that it would take minutes to compile. Repeat the work with a plain `for` over "
    "`range(n)`, or with `gw.unroll(range(n), by=4)`."
)


class Growth:
    def __init__(self, error: Callable[[str], Exception]) -> None:
        self.work = 0
        self.deadline = float("inf")  # The work at which `refuse` must be called.
        self._error = error
        self._accesses, self._first_serial = 0, next_serial()
        self._reason = ""
        self._allowance = MOST_REPEATED_WORK
        self._chains: dict[tuple[int, Any], int] = {}  # Numbers each chain of calls, by its caller's and its last call.
        self._chains_to: Counter[Any] = Counter()
        self._open: dict[Any, int] = {}  # The chain of each function that is being inlined.
        self._chain = 0
        self._sizes: dict[int, tuple[Any, int]] = {}
        self._objects = self._objects_at = 0

    def refuse(self) -> Exception:
        return self._error(self._reason)

    def seconds(self) -> float:
        """An estimate of the whole compile's time, if the kernel ended here. It is the same on every machine."""
        values = next_serial() - self._first_serial
        return self.work * _SECONDS_PER_CALL + values * _SECONDS_PER_VALUE + self._accesses * _SECONDS_PER_ACCESS

    def count_access(self) -> None:
        self._accesses += 1
        if self.seconds() > MOST_SECONDS:
            raise self._error(_TOO_LONG)

    def would_take_too_long(self, before: float, done: int, count: int) -> bool:
        """For an unrolled loop that began when `seconds` gave `before`, and has done some of its iterations."""
        if done < _FAIR_SAMPLE[0]:
            return False
        spent = self.seconds() - before
        return spent > MOST_SECONDS * _FAIR_SAMPLE[1] and before + spent * count / done > MOST_SECONDS

    def too_long(self) -> Exception:
        return self._error(_TOO_LONG)

    @contextmanager
    def _repeating(self, is_counted: bool, reason: str) -> Iterator[None]:
        if not is_counted or self._reason:
            yield
            return
        self.deadline, self._reason = self.work + self._allowance, reason
        try:
            yield
        finally:
            self._allowance = int(self.deadline) - self.work
            self.deadline, self._reason = float("inf"), ""

    @contextmanager
    def call(self, function: Any, site: Any) -> Iterator[None]:
        """Inline a user's function. A recursive call is taken for the one that it is in."""
        outer, is_recursive = self._chain, function in self._open
        key = outer, (function, site)
        is_new = not is_recursive and key not in self._chains
        if is_new:
            self._chains[key] = len(self._chains) + 1
            self._chains_to[key[1]] += 1
        self._chain = self._open.setdefault(function, self._chains.get(key, 0))
        try:
            with self._repeating(is_new and self._chains_to[key[1]] > MOST_REPEATS, _TOO_MANY_CALLS):
                yield
        finally:
            self._chain = outer
            if not is_recursive:
                del self._open[function]

    def loop_pass(self, earlier_passes: int) -> Any:
        return self._repeating(earlier_passes > MOST_REPEATS, _TOO_MANY_PASSES)

    def check_size(self, value: Any) -> None:
        """Refuse a value that has grown too large. Nothing can double without being assigned or passed."""
        if isinstance(value, _SIZED) and self._size(value) > MOST_ITEMS:
            raise self._error(
                f"This expression has over {MOST_ITEMS // _ITEMS_PER_PART:,} parts, since it is computed again "
                "wherever it is used. Store its steps in a tensor, as in `t[...] = ...`."
                if isinstance(value, Tensor)
                else f"This value has grown past the limit of {MOST_ITEMS:,} items, counting those inside it. "
                "Keep large data in a tensor."
            )

    def _size(self, value: Any) -> int:
        if isinstance(value, int):
            return max(value.bit_length() - 63, 1)
        if isinstance(value, str | bytes):
            return 1 + len(value) // _CHARACTERS_PER_ITEM
        if id(value) in self._sizes:
            return self._sizes[id(value)][1]
        self._sizes[id(value)] = value, 1  # It may contain itself.
        if isinstance(value, Tensor | Text):
            items, weight, nested = value._parts if isinstance(value, Tensor) else value.pieces, _ITEMS_PER_PART, _SIZED
        else:
            items, weight = value.values() if isinstance(value, dict) else own_items(value), 1
            nested = _DATA
        size = 1 + weight * len(items) + sum([self._size(item) - 1 for item in items if isinstance(item, nested)])
        if size > weight * (len(items) + _SMALL):
            self._sizes[id(value)] = value, size
        else:
            del self._sizes[id(value)]
        return size

    def look_into_object(self) -> None:
        """Count a visit to an object, and refuse too many. A branch or a copy makes one for each way to it."""
        self._objects = self._objects + 1 if self._objects_at == self.work else 0
        self._objects_at = self.work
        if self._objects > _MOST_OBJECTS:
            raise self._error(f"This goes through over {_MOST_OBJECTS:,} nested objects. Keep large data in a tensor.")
