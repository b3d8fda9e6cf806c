"""A target's table of what to do for each operation of the IR."""

from collections.abc import Callable
from typing import Any


class Rules(dict[str, Callable[..., Any]]):
    def rule(self, *names: str) -> Callable[[Any], Any]:
        """A decorator."""

        def register(function: Any) -> Any:
            self.update(dict.fromkeys(names, function))
            return function

        return register
