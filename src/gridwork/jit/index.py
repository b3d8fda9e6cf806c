"""Finds a kernel's `LaunchPlan` and code in the cache without compiling it.

The key is a fingerprint of the function and the arguments' specs. Under it are the outcomes of earlier compiles, each
with the reads that the frontend guarded, and a fingerprint of what they gave. An outcome serves if the same reads give
the same now, and they then become its guards. A read of an unknown kind, or of an object that the key's fingerprint
did not meet, means that nothing is stored.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gridwork.core import settings
from gridwork.core.plan import SMALL, LaunchPlan, Limits
from gridwork.core.target import MAX_BLOCK
from gridwork.frontend import source
from gridwork.frontend.guards import MISSING, Guard, contents_of, items_in
from gridwork.jit import cache
from gridwork.jit.fingerprints import Fingerprint, Unknown
from gridwork.jit.requests import Request

MOST_OUTCOMES = 64  # Under one key. They mostly differ in values that were given to `gw.static`.
_READERS: list[Callable[..., Any]] = [getattr, hasattr, items_in, contents_of, dict.get]


class _Read(NamedTuple):
    name: str  # For messages.
    reader: int
    owner: int  # Its number in the fingerprint.
    key: tuple[str, ...]


class _Outcome(NamedTuple):
    limits: Limits | None
    conditions: tuple[Any, ...]  # The plan's guards, so that only the plan that serves is unpickled.
    reads: tuple[_Read, ...]
    digest: bytes
    looked_for: tuple[tuple[int, str], ...]  # The attributes of structs, besides their fields.
    plan: bytes | None  # None if the compile stopped to have more of those passed.
    code_key: str


class Found(NamedTuple):
    plan: LaunchPlan
    guards: list[Guard]
    code_key: str


class Index:
    """The place in the index for one request. It must be made before the compile, which may change what it reads."""

    def __init__(self, request: Request) -> None:
        self._request, self._fingerprint, self._key = request, Fingerprint(), ""
        if not request.target.interpreted and settings.warm_start() != "off":
            with _giving_up():
                self._key = cache.key_of("index", self._fingerprint.of(_inputs_of(request)).hex())

    def find(self) -> Found | None:
        """Raises `NotPassed` as the compile would."""
        request = self._request
        for outcome in self._outcomes():
            if not request.meets(outcome.limits, outcome.conditions):
                continue
            with contextlib.suppress(Exception):  # What was there to be read is not any more.
                fingerprint, guards = self._fingerprint.copy(), []
                digests = b""
                for name, reader, owner, key in outcome.reads:
                    read = _bound(_READERS[reader], fingerprint.objects[owner], key)
                    guards.append(Guard(name, read, read()))
                    digests += fingerprint.of([guards[-1].expected])
                if fingerprint.of([digests]) == outcome.digest:
                    self._look_for([(fingerprint.objects[kind], name) for kind, name in outcome.looked_for])
                    if outcome.plan is not None:
                        return Found(pickle.loads(outcome.plan), guards, outcome.code_key)
        return None

    def add(self, guards: list[Guard], plan: LaunchPlan | None = None, code_key: str = "") -> None:
        if not self._key:
            return
        with _giving_up():
            fingerprint, reads, digests = self._fingerprint, [], b""
            for guard in guards:
                reads.append(_read_of(guard, fingerprint))
                digests += fingerprint.of([guard.expected])
            own = self._request.arguments.own_attributes
            looked_for = tuple(sorted((fingerprint.number_of(kind), name) for kind, name in (own.read if own else ())))
            limits, conditions, pickled = (plan.limits, plan.guards, pickle.dumps(plan)) if plan else (None, (), None)
            new = _Outcome(limits, conditions, tuple(reads), fingerprint.of([digests]), looked_for, pickled, code_key)
            # If another process adds one meanwhile, one of the two is lost, and costs a compile.
            outcomes = [new, *(old for old in self._outcomes() if old[:5] != new[:5])]
            cache.store(self._key, outcomes[:MOST_OUTCOMES])

    def _outcomes(self) -> list[_Outcome]:
        return (cache.load(self._key) if self._key else None) or []

    def _look_for(self, attributes: list[tuple[type, str]]) -> None:
        if own := self._request.arguments.own_attributes:
            own.read.update(attributes)
            for attribute in attributes:
                own.look_for(*attribute)


@contextlib.contextmanager
def _giving_up() -> Iterator[None]:
    """Looking at the user's objects may raise anything, and the kernel must compile all the same."""
    try:
        yield
    except Exception as problem:
        reason = f"it may read {problem}" if isinstance(problem, Unknown) else repr(problem)
        settings.log("compile", f"  each process must run its frontend: {reason}")


def _inputs_of(request: Request) -> tuple[Any, ...]:
    target, arguments = request.target, request.arguments
    machine = dataclasses.replace(target, intrinsics=frozenset()), tuple(sorted(target.intrinsics))
    process = sys.platform, sys.flags.optimize, settings.cpu_threads() if target.kind == "cpu" else 0
    # Code for a launch past the limits would serve a smaller one too, but more slowly.
    sizes = tuple(
        None if value is None else place not in arguments.tensors and type(value) is int and abs(value) > SMALL
        for place, value in enumerate(arguments.values)
    )
    launch = request.block, request.grid and Limits((), MAX_BLOCK).admit((), request.grid, request.block), sizes
    call = request.name, request.options, request.keywords, tuple(arguments.names), arguments.specs
    return request.function, call, machine, process, launch


def _bound(reader: Callable[..., Any], owner: Any, key: tuple[str, ...]) -> Callable[[], Any]:
    """In the forms that `Guards` makes, which native launchers know."""
    return functools.partial(owner.get, *key, MISSING) if reader is dict.get else functools.partial(reader, owner, *key)


def _read_of(guard: Guard, fingerprint: Fingerprint) -> _Read:
    read: Any = guard.read
    reader, arguments = (read.func, read.args) if type(read) is functools.partial and not read.keywords else (None, ())
    if type(owner := getattr(reader, "__self__", None)) is dict and reader == owner.get and arguments[-1] is MISSING:
        reader, arguments = dict.get, (owner, *arguments[:-1])
    if reader not in _READERS or any(type(part) is not str for part in arguments[1:]):
        raise Unknown(f"{guard.name} in an unusual way")
    owner, key = arguments[0], arguments[1:]
    if key == ("__code__",) and isinstance(owner, types.FunctionType):  # It was inlined.
        if tuple(fingerprint.texts.get(owner, ())) != source.find(owner)[0].lines:
            raise Unknown(f"a version of {guard.name} that its file does not hold")
    return _Read(guard.name, _READERS.index(reader), fingerprint.number_of(owner), key)
