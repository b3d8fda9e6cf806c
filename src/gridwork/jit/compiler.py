"""Takes a function and its arguments' specs through the frontend, the passes and a target."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from gridwork.core import settings
from gridwork.core.dtypes import DType, f32, f64, i64
from gridwork.core.errors import CompileError, Error, Location
from gridwork.core.expression import Expression, apply
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.plan import LaunchPlan
from gridwork.core.promotion import NumberType
from gridwork.core.target import Options, Target
from gridwork.core.tensor.annotations import Dim
from gridwork.frontend import objects
from gridwork.frontend.evaluate import kernel_body
from gridwork.frontend.evaluate.kernel_body import compiler_lock_and_stack, evaluate_kernel
from gridwork.frontend.evaluations import Evaluations
from gridwork.frontend.guards import Guard, Guards
from gridwork.frontend.own_attributes import NotPassed
from gridwork.frontend.session import Session, activate
from gridwork.frontend.values import Scalar, scalar, storage_of
from gridwork.ir import printer
from gridwork.ir.builder import copy_of
from gridwork.ir.nodes import GLOBAL, Function, Value
from gridwork.jit import progress, tiers
from gridwork.jit.arguments import Arguments
from gridwork.jit.bundles import Bundle
from gridwork.jit.requests import Code, Request
from gridwork.jit.specs import NumberSpec, StaticSpec, StructSpec, TensorSpec
from gridwork.lang.tensors import watching
from gridwork.lang.tensors.storage import new_tensor
from gridwork.lang.threads import hooks
from gridwork.lang.threads.budget import Budget, budget
from gridwork.runtime.device import Program, Queue, Triple
from gridwork.targets import backend
from gridwork.targets.names import entry_name

if TYPE_CHECKING:
    from gridwork.jit.index import Index

_SHARED_STEP = 2048  # Launches whose own shared memory differs by less can share a smaller plan.
observers: list[Callable[..., None]] = []  # Each is called with the arguments of `compile_kernel`, once it succeeds.
lock = kernel_body.lock
_held_across_fork: list[Any] = []


def _before_fork() -> None:
    """A child must not inherit half of another thread's compile. Freeing code takes only llvmlite's own lock."""
    lock.acquire()
    llvm = getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None)
    if llvm is not None:
        llvm._lock._lock.acquire()
        _held_across_fork.append(llvm._lock._lock)


def _after_fork() -> None:
    while _held_across_fork:
        _held_across_fork.pop().release()
    lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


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
        from gridwork.targets import cpu

        settings.log("compile", "  it is long and the launch is small, so it starts unoptimised")
        return Code(key, ir, cpu.generate_quickly(function, target), is_quick=True)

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


def lower_kernel(
    python_function: Any,
    name: str,
    options: Options,
    arguments: Arguments,
    keywords: tuple[str, ...],
    target: Target,
    grid: Triple | None,
    block: Triple,
    reads: Guards | None = None,
) -> tuple[Session, LaunchPlan]:
    """The frontend and the passes. The session's function is then ready for its target.

    `reads` collects what every attempt reads from the host.
    """
    symbol, spare = entry_name(name), target.max_shared_bytes
    known = {place: value for place, value in enumerate(arguments.values) if value is not None}
    if (options.cluster or 1) > 1 and target.capability < 90:
        raise CompileError(f"`{name}` has `cluster={options.cluster}`, which needs sm_90 or later, not {target}.")
    disabled: frozenset[str] = frozenset()
    guards: list[tuple[Expression, int]] = []  # On how well each plan that was tried fits.
    while True:
        function = Function(symbol, block=block if target.fixed_block else None)
        session = Session(function, target, options, options.float or default_float(arguments.specs))
        session.argument_values, session.own_attributes = (known, grid, block), arguments.own_attributes
        session.guards = reads or session.guards
        session.variables[budget] = allowed = Budget(spare, disabled)
        try:
            plan = _evaluate_and_plan(session, python_function, arguments, keywords)
        except CompileError:
            if allowed.disabled_on_error <= disabled:
                raise
            disabled |= allowed.disabled_on_error
            continue
        if allowed.disabled_strategies != disabled:
            disabled = allowed.disabled_strategies
            continue
        excess = (known_shared_bytes(plan, arguments.values, grid, block) or 0) - target.max_shared_bytes
        if allowed.largest_scratch and (steps := _excess_in_steps(plan.shared_bytes, target, grid)):
            guards.append((steps, max(ceildiv(excess, _SHARED_STEP), 0)))
            excess = guards[-1][1] * _SHARED_STEP
        if excess <= 0 or not allowed.largest_scratch:
            return session, dataclasses.replace(plan, guards=(*plan.guards, *guards))
        spare = allowed.largest_scratch - excess  # The library gives way to the kernel's own shared memory.


def _excess_in_steps(size: Expression, target: Target, grid: Triple | None) -> Expression | None:
    """By how much that shared memory is too large, if the launch decides that and can tell before it compiles."""
    if not any(map(size.leaves, ("parameter", "block_dim", "grid_dim"))) or (grid is None and size.leaves("grid_dim")):
        return None
    excess = apply("add", size, _SHARED_STEP - 1 - target.max_shared_bytes)
    return apply("max", apply("floordiv", excess, _SHARED_STEP), 0)


def _evaluate_and_plan(session: Session, python_function: Any, arguments: Arguments, keywords: Any) -> LaunchPlan:
    from gridwork.lib.scopes import checks  # Only now, so that `import gridwork` stays quick.
    from gridwork.passes import pipeline
    from gridwork.passes.analyses import uniformity

    with activate(session):
        builder, target = _Parameters(session), session.target
        values = [builder.build(*pair) for pair in zip(arguments.names, arguments.specs, strict=True)]
        positional = len(values) - len(keywords)
        named = dict(zip(keywords, values[positional:], strict=True))
        finishers = [checks.add_checks, hooks.lower_libraries, hooks.attach]
        evaluate_kernel(python_function, tuple(values[:positional]), named, finishers)
        pipeline.fix_roundings(session.function, target)
        # The interpreter runs what the frontend made, so that it can catch the passes' mistakes too.
        uniformity.resolve_partial_blocks(session.function)
        function = copy_of(session.function) if target.interpreted else session.function
        launch = session.argument_values
        return pipeline.run_passes(function, session.sites, session.launch_guards, session.options, target, launch)


def known_shared_bytes(plan: LaunchPlan, values: Sequence[Any], grid: Triple | None, block: Triple) -> int | None:
    """None if it depends on something that `kernel.compile` was not given."""
    size = plan.shared_bytes
    if (grid is None and size.leaves("grid_dim")) or any(values[place] is None for place in size.leaves("parameter")):
        return None
    return size.evaluate(values, grid, block)


def describe_call(name: str, names: Sequence[str], specs: Sequence[Any]) -> str:
    return f"{name}({', '.join(f'{key}: {spec!r}' for key, spec in zip(names, specs, strict=True))})"


def default_float(specs: Sequence[Any]) -> DType:
    for spec in specs:
        if isinstance(spec, TensorSpec) and spec.dtype.real is f64:
            return f64
        if isinstance(spec, StructSpec) and default_float(spec.fields) is f64:
            return f64
    return f32


class _Parameters:
    """Makes the kernel's view of each argument, with IR parameters in the order in which `Arguments` lists numbers."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.dims: dict[Dim, Any] = {}

    def parameter(self, name: str, type: Any) -> Value:
        self.session.function.body.params.append(value := Value(type))
        self.session.parameter_names[value] = name
        return value

    def build(self, name: str, spec: Any) -> Any:
        if isinstance(spec, StaticSpec):
            self.session.guards.watch_contents(f"`{name}`", spec.value)
            return objects.lift(spec.value)
        if isinstance(spec, NumberSpec):
            first, *rest = (self.parameter(name, storage_of(spec.dtype)) for _ in range(1 + spec.dtype.is_complex))
            return Scalar(first, NumberType(spec.dtype, spec.weak), *rest)
        if isinstance(spec, TensorSpec):
            pointer = self.parameter(name, GLOBAL)
            shape = tuple(self.extent(name, extent) for extent in spec.shape)
            strides = tuple(scalar(self.parameter(name, i64)) if step is None else step for step in spec.strides)
            tensor = new_tensor(pointer, spec.dtype, Layout._trusted(shape, strides), f"`{name}`")
            watching.describe(pointer, f"`{name}`", spec.dtype, tensor.layout)  # The passes ask what it spans.
            return tensor if spec.checked else tensor.unchecked()
        if spec.kind is Bundle:
            rebuild, *parts = (self.build(name, field) for field in spec.fields)
            return rebuild(*parts)
        keys = spec.names or getattr(spec.kind, "_fields", None)
        labels = [f"{name}.{key}" for key in keys] if keys else [f"{name}[{i}]" for i in range(len(spec.fields))]
        fields = [self.build(*pair) for pair in zip(labels, spec.fields, strict=True)]
        if spec.names is None:
            return tuple.__new__(spec.kind, fields)
        return self.session.state.freeze(objects.make_object(spec.kind, dict(zip(spec.names, fields, strict=True))))

    def extent(self, name: str, rule: Any) -> Any:
        if isinstance(rule, int):
            return rule
        if rule not in self.dims:
            self.session.function.extents.add(value := self.parameter(name, i64))
            if rule is None:
                return scalar(value)
            self.dims[rule] = scalar(value)
        return self.dims[rule]
