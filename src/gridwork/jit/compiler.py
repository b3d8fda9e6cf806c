"""Makes a kernel's specialisation: from the cache's index, or else by lowering it and handing it to a target."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

from gridwork.core import settings
from gridwork.core.errors import CompileError, Error, Location
from gridwork.core.locking import compiler_lock_and_stack, lock
from gridwork.core.plan import LaunchPlan
from gridwork.core.target import Options, Target
from gridwork.frontend.guards import Guard, Guards
from gridwork.frontend.own_attributes import NotPassed
from gridwork.ir import printer
from gridwork.ir.nodes import Function
from gridwork.jit import progress, tiers
from gridwork.jit.requests import Code, Request, known_shared_bytes
from gridwork.runtime.device import Program, Queue
from gridwork.targets import backend

if TYPE_CHECKING:
    from gridwork.frontend.evaluations import Evaluations
    from gridwork.frontend.session import Session
    from gridwork.jit.index import Index
    from gridwork.targets.backends import QuickBackend

observers: list[Callable[..., None]] = []  # Each is called with the arguments of `compile_kernel`, once it succeeds.


class Specialization:
    """A kernel compiled for one target and one kind of arguments."""

    __module__ = "gridwork"

    _code: str | None = None
    _function: Function | None = None  # After a warm start, there is none until something asks for it.
    _last_used = 0
    _quick_launches: int | None = None  # How many more it may serve, if its code is of the quick tier.

    def __init__(self, request: Request, plan: LaunchPlan, guards: Sequence[Guard | Evaluations], code: Code) -> None:
        arguments = request.arguments
        self.signature = describe_call(request.name, arguments.names, arguments.specs)
        self.target = str(request.target)
        self.ir = code.ir
        # For the arguments that it was compiled with.
        self.shared_bytes: int | None = known_shared_bytes(plan, arguments.values, request.grid, request.block)
        self._plan, self._guards, self._binary = plan, guards, code.binary
        self._programs: dict[str, Program] = {}
        self._request = request.without_arrays()
        self._quick_launches = tiers.MOST_LAUNCHES if code.is_quick else None

    @property
    def code(self) -> str:
        """PTX, or the CPU's assembly."""
        if self._code is None:  # Python 3.11's `cached_property` has a lock, which a fork could leave held.
            target, options = self._request.target, self._request.options
            function = Function(self._plan.name) if target.is_gpu else self._inputs[0]  # A GPU's code is text.
            with compiler_lock_and_stack():
                self._code = backend(target.kind).listing(function, target, options, self._binary)
        return self._code

    @property
    def _inputs(self) -> tuple[Function, Target, Options]:
        """What its target was given."""
        if self._function is None:
            with compiler_lock_and_stack():
                function = lower_kernel(*self._request)[0].function
            if printer.render(function) != self.ir:
                raise Error(f"{self.signature} cannot be shown, since what it reads has changed. Its `ir` still can.")
            self._function = function
        return self._function, self._request.target, self._request.options

    @property
    def registers(self) -> int | None:
        """Each thread's, once this is loaded on a GPU."""
        return next((program.registers for program in self._programs.values()), None)

    @property
    def local_bytes(self) -> int | None:
        """Each thread's stack and spills, once this is loaded on a GPU."""
        return next((program.local_bytes for program in self._programs.values()), None)

    def _program(self, queue: Queue) -> Program:
        program = self._programs.get(queue.device.id)
        if program is None:
            try:
                with lock, progress.showing(self._plan.name, self.target):
                    program = self._programs.get(queue.device.id) or queue.load(self._binary, self._plan)
                    self._programs[queue.device.id] = program
            except CompileError as error:
                raise CompileError(error.message, self._place_of_assembly()) from None
        return program

    def _place_of_assembly(self) -> Location | None:
        return next((op.location for op in self._inputs[0].body.walk() if op.name == "asm"), None)

    def __repr__(self) -> str:
        return f"<{self.signature} for {self.target}>"


def compile_kernel(*inputs: Any) -> Specialization:
    """Takes the fields of a `Request`."""
    from gridwork.jit.index import Index  # Hashing is slow to import.

    request = Request(*inputs)
    with compiler_lock_and_stack(), progress.showing(request.name, request.target):
        index = Index(request)
        compiled = _restored(request, index) or _compiled(request, index)
    for observer in observers:
        observer(*request)
    return compiled


def _restored(request: Request, index: Index) -> Specialization | None:
    from gridwork.jit import cache

    if not (found := index.find()):
        return None
    code = cache.load(found.code_key)
    if not code and tiers.may_be_quick(request, found.plan):
        code = cache.load(cache.key_of("quick", found.code_key))
    if not code:
        return None
    settings.log("compile", "  found its code in the cache, with no need to compile")
    restored = Specialization(request, found.plan, found.guards, code)
    if settings.warm_start() == "check":
        session, plan = lower_kernel(*request, guards := Guards())
        restored._function, names = session.function, [guard.name for guard in found.guards]
        is_same_plan = plan == found.plan or repr(plan) == repr(found.plan)  # It may hold a NaN.
        is_same_code = _key_of(session, plan, printer.render(session.function)) == found.code_key
        if not (is_same_plan and is_same_code and names == [guard.name for guard in guards.entries.values()]):
            raise Error(f"gridwork has a bug: the cache's {restored.signature} is not what compiling it gives.")
    return restored


def _compiled(request: Request, index: Index) -> Specialization:
    guards = Guards()
    try:
        session, plan = lower_kernel(*request, guards)
    except NotPassed:
        index.add(list(guards.entries.values()))
        raise
    reads, evaluations = list(guards.entries.values()), session.evaluations
    is_watched = bool(evaluations.guards) or not evaluations.is_complete
    ir = printer.render(session.function)
    key = _key_of(session, plan, ir)
    if is_watched or evaluations.has_run_users_code:
        settings.log("compile", "  each process must run its frontend: Python runs some of its code")
    else:
        index.add(reads, plan, key)
    code = _code_for(session, key, ir, tiers.may_be_quick(request, plan) and tiers.is_long(session.function))
    compiled = Specialization(request, plan, [*reads, *[evaluations] * is_watched], code)
    compiled._function = session.function
    return compiled


def generate(session: Session, plan: LaunchPlan) -> Code:
    """The code for a session's function: from the cache, or else from its target."""
    ir = printer.render(session.function)
    return _code_for(session, _key_of(session, plan, ir), ir, may_be_quick=False)


def _code_for(session: Session, key: str, ir: str, may_be_quick: bool) -> Code:
    from gridwork.jit import cache

    function, target, options = session.function, session.target, session.options

    def make() -> Code:
        from gridwork.jit import workers

        if (others := workers.current.workers) and others.offer(key, ir, function, target, options):
            raise workers.Deferred
        return Code(key, ir, backend(target.kind).generate(function, target, options))

    def make_quickly() -> Code:
        settings.log("compile", "  it is long and the launch is small, so it starts unoptimised")
        binary = cast("QuickBackend", backend(target.kind)).generate_quickly(function, target, options)
        return Code(key, ir, binary, is_quick=True)

    if may_be_quick:
        return cache.load(key) or cache.fetch(cache.key_of("quick", key), make_quickly)
    return cache.fetch(key, make) if key else make()


def _key_of(session: Session, plan: LaunchPlan, ir: str) -> str:
    from gridwork.jit import cache

    if session.target.interpreted:
        return ""
    assumed = f"{ir}{plan.limits}{plan.guards}"  # A target may rely on bounds that the IR's text does not show.
    assumed += printer.locations(session.function) if session.target.is_gpu else ""  # PTX has a table of them.
    return cache.key_for(assumed, session.target, session.options)


def lower_kernel(*inputs: Any) -> tuple[Session, LaunchPlan]:
    from gridwork.jit import lowering  # With the whole language, which a warm start does not need.

    return lowering.lower_kernel(*inputs)


def describe_call(name: str, names: Sequence[str], specs: Sequence[Any]) -> str:
    return f"{name}({', '.join(f'{key}: {spec!r}' for key, spec in zip(names, specs, strict=True))})"
