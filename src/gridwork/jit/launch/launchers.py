"""A kernel's native launchers. Python makes its first launches, and then one like them becomes machine code."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from gridwork.core import settings
from gridwork.core.errors import CompileError
from gridwork.jit import compiler
from gridwork.jit.compiler import Specialization
from gridwork.jit.launch.example import Example, Unsupported

_MOST_LAUNCHERS = 16
# In launches that Python makes. The wait doubles, so that trying adds little to those that must stay there.
FIRST_WAIT, _LONGEST_WAIT = 8, 4096


class _Head:
    """Calls the first launcher of a kernel's chain, with no Python in between."""

    __slots__ = ("__call__", "__self__")
    __call__: Any

    def __init__(self, in_python: Any) -> None:
        self.__call__, self.__self__ = in_python, in_python.__self__


class Launchers:
    """A chain that ends in Python. `bind(sizes)` gives what `kernel[sizes]` does."""

    def __init__(self, in_python: Callable[..., None], by_head: Callable[..., None]) -> None:
        """`by_head` calls `head`. A program may keep `kernel[sizes]` from before there was any launcher."""
        self._in_python, self.head = in_python, _Head(in_python)
        self._bind_to_head: Callable[[Any], Callable[..., None]] = functools.partial(types.MethodType, by_head)
        self.bind: Callable[[Any], Callable[..., None]] = self._bind_to_head
        self._chain: list[tuple[Any, Specialization]] = []
        self._misses: dict[int, int] = {}  # By the program's number.

    def is_due(self, program: Any) -> bool:
        """Count a launch that Python had to make."""
        misses = self._misses[program.number] = self._misses.get(program.number, 0) + 1
        return misses >= FIRST_WAIT and (misses & misses - 1 == 0 or misses % _LONGEST_WAIT == 0)

    def learn(self, example: Example) -> None:
        if not can_be_native():
            return
        from gridwork.jit.launch.native.launcher import Launcher

        with compiler.lock:
            try:
                launcher = Launcher(example, self._in_python)
                if any(launcher.text == other.text for other, _ in self._chain):
                    return
                launcher.load()
            except (Unsupported, CompileError):
                return
            self._link([(launcher, example.variant), *self._chain][:_MOST_LAUNCHERS])

    def variants(self) -> list[Specialization]:
        return [variant for _, variant in self._chain]

    def forget(self, variants: list[Specialization]) -> None:
        for variant in variants:
            for program in list(variant._programs.values()):
                self._misses.pop(getattr(program, "number", 0), None)
        self._link([link for link in self._chain if link[1] not in variants])

    def _link(self, chain: list[tuple[Any, Specialization]]) -> None:
        following, bind = self._in_python, self._bind_to_head
        for launcher, _ in reversed(chain):
            launcher.fallback[0] = following
            following, bind = launcher.function, launcher.bind
        self._chain, self.bind, self.head.__call__ = chain, bind, following


def kernel_of(launch: Any) -> Any:
    """The kernel, if `launch` is what `kernel[sizes]` gave. Its `__self__` is then the sizes."""
    function = launch.__func__ if isinstance(launch, types.MethodType) else None
    owner = getattr(function, "__self__", None)
    kernel = getattr(owner[0], "__self__", None) if type(owner) is tuple and owner else owner
    return kernel if isinstance(getattr(kernel, "_launchers", None), Launchers) else None


def kept_current(launch: Any) -> Callable[..., Any]:
    """`kernel[sizes]` has only the launchers that were made before it. What this gives gains the later ones too."""
    kernel = kernel_of(launch)
    return types.MethodType(kernel._launchers.head, launch.__self__) if kernel else launch


def can_be_native() -> bool:
    """The code reads CPython's objects directly, under the GIL."""
    import sysconfig

    is_usual = sys.implementation.name == "cpython" and sys.maxsize > 2**32 and sys.byteorder == "little"
    return is_usual and not sysconfig.get_config_var("Py_GIL_DISABLED") and settings.launcher() == "native"
