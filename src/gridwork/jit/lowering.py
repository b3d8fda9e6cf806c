"""Takes a function and its arguments' specs through the frontend and the passes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from gridwork.core.dtypes import DType, f32, f64, i64
from gridwork.core.errors import CompileError
from gridwork.core.expression import Expression, apply
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.plan import LaunchPlan
from gridwork.core.promotion import NumberType
from gridwork.core.target import Options, Target
from gridwork.core.tensor.annotations import Dim
from gridwork.frontend import objects
from gridwork.frontend.evaluate.kernel_body import evaluate_kernel
from gridwork.frontend.guards import Guards
from gridwork.frontend.session import Session, activate
from gridwork.frontend.values import Scalar, scalar, storage_of
from gridwork.ir.builder import copy_of
from gridwork.ir.nodes import GLOBAL, Function, Value
from gridwork.jit.arguments import Arguments
from gridwork.jit.bundles import Bundle
from gridwork.jit.requests import known_shared_bytes
from gridwork.jit.specs import NumberSpec, StaticSpec, StructSpec, TensorSpec
from gridwork.lang.tensors import watching
from gridwork.lang.tensors.storage import new_tensor
from gridwork.lang.threads import hooks
from gridwork.lang.threads.budget import Budget, budget
from gridwork.runtime.device import Triple
from gridwork.targets.names import entry_name

_SHARED_STEP = 2048  # Launches whose own shared memory differs by less can share a smaller plan.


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
    from gridwork.lib.scopes import checks  # Only now: gradients load this module even for a warm start.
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
