"""The one bounded cache. There is no lock, so a fork at any moment leaves it usable."""

from __future__ import annotations

from typing import Any


class Cache(dict[Any, Any]):
    """Holds the latest entries. Threads may race to fill one, which only repeats work."""

    def __init__(self, most: int) -> None:
        self._most = most

    def put(self, key: Any, value: Any) -> Any:
        self.pop(key, None)
        self[key] = value
        for old in list(self)[: -self._most] if len(self) > self._most else ():
            self.pop(old, None)
        return value
