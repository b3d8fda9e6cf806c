"""Compiles a module's kernels for their annotations, and keeps nothing of their source."""

from __future__ import annotations

import dataclasses
import dis
import inspect
import itertools
import math
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gridwork.core.dtypes import DType, bool_
from gridwork.core.errors import CompileError, LaunchError
from gridwork.core.locking import compiler_lock_and_stack
from gridwork.core.plan import Allocation, LaunchPlan, Site
from gridwork.core.target import MAX_GRID, MAX_THREADS_PER_BLOCK, Target
from gridwork.core.tensor.annotations import PointerAnnotation, Static, TensorType
from gridwork.frontend.own_attributes import NotPassed
from gridwork.ir.nodes import Function
from gridwork.jit import compiler
from gridwork.jit.arguments import Arguments
from gridwork.jit.kernel import Kernel
from gridwork.jit.launch import dimensions
from gridwork.jit.signature import OrNone, StructAnnotation, field_annotations, stand_in
from gridwork.packages import machines
from gridwork.packages.contents import Contents, Entry, Fixed, Parameter, Struct, Variant
from gridwork.packages.parameters import AnyStrides, outline_of, slots_of
from gridwork.runtime.device import Triple

_MOST_OPTIONAL = 4
_USUAL_BLOCKS = [  # By how many axes a kernel uses.
    [(threads, 1, 1) for threads in (256, 128, 64, 32, 512, 1024)],
    [(16, 16, 1), (32, 8, 1), (8, 8, 1), (32, 32, 1)],
    [(8, 8, 4)],
]
_BLOCKS_FOR_A_GPU = 2  # Of each list. Its code seldom depends on the block, and is then slow to compile.
_EXAMPLE_EXTENT = 4096
_PAST_THE_LIMITS = (MAX_GRID[0], 1, 1)  # A grid for which the passes assume nothing about sizes.
Built = tuple[Variant, Function]


def kernels_of(module: types.ModuleType, label: str) -> dict[str, Kernel]:
    """Those in `__all__`; or else all that it defines, but for names that start with an underscore."""
    listed = getattr(module, "__all__", None)
    found = {name: getattr(module, name, None) for name in listed or vars(module)}
    kernels = {name: value for name, value in found.items() if isinstance(value, Kernel) and not name.startswith("_")}
    if listed is None:
        home = module.__name__
        kernels = {name: item for name, item in kernels.items() if f"{item.__module__}.".startswith(f"{home}.")}
    if not kernels:
        raise LaunchError(f"{label} has no public kernel. To build imported ones, list them in `__all__`.")
    return kernels


def build(
    kernels: dict[str, Kernel], targets: Sequence[Target], blocks: Sequence[Any], advance: Callable[[], None]
) -> tuple[Contents, dict[int, Function]]:
    """Compile a package's contents. Also give each variant's IR, by its `id`, for the C header's object file."""
    parameters = {name: _parameters_of(name, kernel) for name, kernel in kernels.items()}
    entries, functions = [], {}
    for name, kernel in kernels.items():
        variants = []
        optional = [parameter.name for parameter in parameters[name] if parameter.is_optional]
        forms = [form for count in range(len(optional) + 1) for form in itertools.combinations(optional, count)]
        for machine, target in enumerate(targets):
            for absent in forms:
                for variant, function in _Builder(name, kernel, parameters[name], absent, machine, target).all(blocks):
                    variants.append(variant)
                    functions[id(variant)] = function
            advance()
        entries.append(Entry(name, parameters[name], kernel._options.max_threads, tuple(variants)))
    return Contents(tuple(map(machines.describe, targets)), tuple(entries)), functions


def _parameters_of(name: str, kernel: Kernel) -> tuple[Parameter, ...]:
    signature, found = kernel._signature, []
    for key, parameter in signature.python.parameters.items():
        annotation, has_default = signature.annotations[key], parameter.default is not parameter.empty
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise _refusal(name, key, "takes any number of arguments. Name each one")
        if has_default and not _is_plain(parameter.default):
            raise _refusal(name, key, "has a default that is not a number, a string, None or a tuple of those")
        is_optional = isinstance(annotation, OrNone)
        annotation = annotation.annotation if is_optional else annotation
        if has_default and annotation is None and not is_optional:
            given = type(parameter.default)
            annotation = bool_ if given is bool else given if given in (int, float) else Static()
        if isinstance(annotation, Static) and has_default:
            kind, is_optional = Fixed(parameter.default), False
        else:
            kind = _type_of(name, key, annotation, ())
        found.append(Parameter(key, parameter.kind.name, kind, is_optional, (parameter.default,) * has_default))
    if len(optional := [item.name for item in found if item.is_optional]) > _MOST_OPTIONAL:
        raise _refusal(
            name, optional[-1], f"is one of more than {_MOST_OPTIONAL} that may be None, each doubling the code"
        )
    return tuple(found)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else type(value) in (bool, int, float, str, type(None))


def _type_of(kernel: str, name: str, annotation: Any, within: tuple[Any, ...]) -> Any:
    if isinstance(annotation, TensorType) and annotation.extents is None:
        raise _refusal(kernel, name, f"needs a rank, as in `gw.Tensor[gw.{annotation.dtype}, gw.DYNAMIC]`")
    if isinstance(annotation, TensorType | DType) or any(annotation is kind for kind in (int, float, complex)):
        return annotation
    if isinstance(annotation, PointerAnnotation) and annotation.dtype is not None:
        return annotation
    if isinstance(annotation, Static):
        raise _refusal(kernel, name, "is compiled in, so it needs a default value")
    if not isinstance(annotation, StructAnnotation) or ... in annotation.items or annotation.kind in within:
        raise _refusal(kernel, name, "needs a full annotation, such as `gw.Tensor[gw.f32, gw.DYNAMIC]` or `gw.i32`")
    if (kind := annotation.kind) is tuple:
        return Struct(None, tuple(_type_of(kernel, f"{name}[{i}]", x, within) for i, x in enumerate(annotation.items)))
    keys = tuple(getattr(kind, "_fields", None) or (field.name for field in dataclasses.fields(kind)))
    fields = (_type_of(kernel, f"{name}.{key}", field_annotations(kind).get(key), (*within, kind)) for key in keys)
    return Struct(keys, tuple(fields))


def _refusal(kernel: str, parameter: str, problem: str) -> CompileError:
    return CompileError(f"`{kernel}` cannot be built: its parameter `{parameter}` {problem}.")


class _Builder:
    """The variants of one kernel for one target."""

    def __init__(
        self, name: str, kernel: Kernel, parameters: Any, absent: tuple[str, ...], machine: int, target: Target
    ) -> None:
        self.name, self.kernel, self.absent, self.machine = name, kernel, absent, machine
        self.target = dataclasses.replace(target, hides_source=True)
        signature, args, kwargs = kernel._signature, [], {}
        self.annotations = {}
        for parameter in parameters:
            annotation = signature.annotations[parameter.name]
            annotation = annotation.annotation if isinstance(annotation, OrNone) else annotation
            if parameter.name in absent or isinstance(parameter.type, Fixed):
                value, annotation = None if parameter.name in absent else parameter.type.value, Static()
            else:
                annotation = annotation or parameter.type
                value = stand_in(annotation)
            self.annotations[parameter.name] = annotation
            is_keyword = parameter.kind == inspect.Parameter.KEYWORD_ONLY.name
            kwargs.update({parameter.name: value}) if is_keyword else args.append(value)
        entries, self.keywords = signature.bind(tuple(args), kwargs)
        self.entries = [(key, value, self.annotations[key]) for key, value, _ in entries]

    def all(self, asked: Sequence[Any]) -> list[Built]:
        """The quickest first: for dense, aligned arrays of a usual size and for one block; then for dense; then any."""
        blocks = [dimensions.block_size(block, self.kernel._options) for block in asked] or self._usual_blocks()
        quick = list(self._for_each(blocks, Arguments, is_quick=True))
        is_enough = all(not self.target.fixed_block and not _has_guard_on_arguments(item.plan) for item, _ in quick)
        dense = [] if is_enough else self._for_each(blocks, Arguments, is_quick=False)
        general = list(self._for_each(blocks, AnyStrides, is_quick=False))
        return [*quick, *(built for built in dense if built[0].outline != general[0][0].outline), *general]

    def _usual_blocks(self) -> list[Triple]:
        """The blocks to build for by default, with as many axes as the kernel uses. One that it refuses is left out."""
        most = self.kernel._options.max_threads or MAX_THREADS_PER_BLOCK
        count = None if self.target.fixed_block else _BLOCKS_FOR_A_GPU
        fitting = ([block for block in blocks if math.prod(block) <= most][:count] for blocks in _USUAL_BLOCKS)
        tried = [block for blocks in fitting for block in blocks] or [(most, 1, 1)]
        usable, axes, problem = list[Triple](), 0, None
        for block in tried:
            if usable and block not in _USUAL_BLOCKS[axes]:
                continue
            try:
                function = self._lower(AnyStrides, block, is_quick=False)[1].function
            except CompileError as error:
                problem = problem or error
                continue
            used = (op.attrs["axis"] for op in function.body.walk() if op.name == "thread_idx")
            axes = max(axes, *used, 0)
            usable.append(block)
        if problem and not usable:
            raise problem
        return [block for block in usable if block in _USUAL_BLOCKS[axes]] or usable

    def _for_each(self, blocks: Sequence[Triple], kind: type[Arguments], is_quick: bool) -> Iterator[Built]:
        made: list[Variant] = []
        for block in blocks:
            if not any(_serves(variant, block) for variant in made):
                arguments, session, plan = self._lower(kind, block, is_quick)
                for op in session.function.body.walk():
                    op.location = None
                with compiler_lock_and_stack():
                    binary = compiler.generate(session, plan).binary
                plan, outline = self._without_source(plan, session.function), outline_of(arguments.specs)
                made.append(Variant(self.machine, self.absent, outline, session.function.block, plan, binary))
                yield made[-1], session.function

    def _lower(self, kind: type[Arguments], block: Triple, is_quick: bool) -> tuple[Arguments, Any, LaunchPlan]:
        arguments, kernel = kind(self.entries, allow_types=True), self.kernel
        if is_quick:
            _fill_in_an_example(arguments)
        if own := arguments.own_attributes:
            own.left_out.update((struct, name) for struct in own.kinds for name in _assigned_by_methods(struct))
        target = self.target if is_quick else dataclasses.replace(self.target, fixed_block=False)
        launch = None if is_quick else _PAST_THE_LIMITS, block
        try:
            with compiler_lock_and_stack():
                lowered = compiler.lower_kernel(
                    kernel._function, self.name, kernel._options, arguments, self.keywords, target, *launch
                )
        except NotPassed as read:
            struct, name = read.args
            raise CompileError(
                f"`{self.name}` cannot be built: a `{struct.__name__}` sets its own `{name}`, and a package takes only "
                f"fields. Declare it as one, with its type: `{name}: ... = dataclasses.field(init=False)`."
            ) from None
        except CompileError as error:
            message = error.message.replace(
                "needs an example argument here, and `compile` was given only a type.",
                "would need code for each value. Put the size in an annotation, or use `gw.Static` with a default.",
            )
            raise CompileError(f"`{self.name}` cannot be built for {self.target}. {message}", error.location) from None
        return arguments, *lowered

    def _without_source(self, plan: LaunchPlan, function: Function) -> LaunchPlan:
        used = {op.attrs.get("site") for op in function.body.walk()}

        def site(number: int, old: Site) -> Site:
            if number not in used:
                return Site(None, (), None)
            if old.error is None or old.location is None:
                return Site(old.error, old.message, None)
            return Site(old.error, (*old.message, f", on line {old.location.chain()[0].line} of `{self.name}`"), None)

        def unplaced(allocations: Sequence[Allocation]) -> tuple[Allocation, ...]:
            return tuple(allocation._replace(location=None) for allocation in allocations)

        workspace = plan.workspace and plan.workspace._replace(allocations=unplaced(plan.workspace.allocations))
        sites = tuple(itertools.starmap(site, enumerate(plan.sites, 1)))
        return dataclasses.replace(plan, sites=sites, shared=unplaced(plan.shared), workspace=workspace)


def _assigned_by_methods(kind: type) -> set[str]:
    """The attributes, other than fields, that `__post_init__` or another method may set."""
    members = (getattr(member, "fset", member) for base in kind.__mro__ for member in vars(base).values())
    codes = [member.__code__ for member in members if isinstance(member, types.FunctionType)]
    names = {step.argval for code in codes for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}
    for code in codes:
        if {"setattr", "__setattr__", "__dict__"} & set(code.co_names):  # As a frozen dataclass must.
            names.update(text for text in code.co_consts if isinstance(text, str))
    return names - {*getattr(kind, "_fields", ()), *(field.name for field in _dataclass_fields(kind))}


def _dataclass_fields(kind: type) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()


def _fill_in_an_example(arguments: Arguments) -> None:
    """The library asks whether arrays are dense and aligned. With these, the answers are the ones worth code."""
    shapes = iter(_example_shapes(arguments.specs))
    for index, slot in enumerate(slots_of(arguments.specs)):
        if slot.role == "address":
            shape, arguments.values[index] = next(shapes), (index + 1) << 40
        elif slot.role in ("extent", "stride"):
            arguments.values[index] = shape[slot.axis] if slot.role == "extent" else math.prod(shape[slot.axis + 1 :])


def _example_shapes(specs: Sequence[Any]) -> Iterator[list[int]]:
    for spec in specs:
        if hasattr(spec, "fields"):
            yield from _example_shapes(spec.fields)
        elif hasattr(spec, "shape"):
            yield [extent if isinstance(extent, int) else _EXAMPLE_EXTENT for extent in spec.shape]


def _has_guard_on_arguments(plan: LaunchPlan) -> bool:
    return any(expression.leaves("parameter") for expression, _ in plan.guards)


def _serves(variant: Variant, block: Triple) -> bool:
    plan = variant.plan
    if variant.block not in (None, block) or (plan.limits and any(map(int.__gt__, block, plan.limits.block))):
        return False
    asked = [guard for guard in plan.guards if guard[0].leaves("block_dim")]
    return not asked or all(
        not (test.leaves("parameter") or test.leaves("grid_dim")) and test.evaluate((), None, block) == expected
        for test, expected in asked
    )
