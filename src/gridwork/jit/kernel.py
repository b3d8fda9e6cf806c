"""`gw.kernel`: finds or compiles the right specialisation, and launches it."""

from __future__ import annotations

import contextlib
import copy
import functools
import heapq
import itertools
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any, TypedDict, Unpack, overload

from gridwork.core import settings
from gridwork.core.dtypes import DType, f32, f64, find_dtype
from gridwork.core.errors import CompileError, first_caller
from gridwork.core.target import MAX_THREADS_PER_BLOCK, Options, Target
from gridwork.core.tensor.annotations import Static
from gridwork.frontend import registry, source
from gridwork.frontend.own_attributes import Attribute, NotPassed
from gridwork.jit import compiler, tiers
from gridwork.jit.arguments import Arguments
from gridwork.jit.compiler import Specialization, compile_kernel, describe_call
from gridwork.jit.launch import dimensions, placement
from gridwork.jit.launch.python import Launchable, failed_guard, target_of
from gridwork.jit.requests import known_shared_bytes
from gridwork.jit.signature import Named, Signature, names_in_annotations, stand_in
from gridwork.runtime import discovery, recording
from gridwork.runtime.cuda import devices as cuda_device
from gridwork.runtime.device import Device, Triple
from gridwork.targets import parse_target

_RECOMPILES_BEFORE_WARNING = 8
_MOST_STALE_KEPT = 16
MOST_VARIANTS = 256
_clock = itertools.count()


class Kernel(Launchable):
    """A function that runs once for each thread of a launch: `kernel[grid, block](*args)`."""

    __module__ = "gridwork"
    # A kernel that calls this one does not depend on these, so its fingerprint leaves them out.
    _bookkeeping = ("_variants", "_launchers", "_last_signature", "_attributes_read", "_recompiles", "_namespace")

    def __init__(self, function: Any, options: Options) -> None:
        function = function._function if isinstance(function, Kernel) else function
        if not callable(function) or isinstance(function, type):
            raise CompileError(f"`gw.kernel` takes a function, not {function!r}. Its options are keywords.")
        functools.update_wrapper(self, function, updated=())
        super().__init__(getattr(function, "__name__", type(function).__name__), options)
        self._function: Any = function
        self._last_signature: Signature | None = None
        self._attributes_read: frozenset[Attribute] = frozenset()  # Of struct arguments, besides their fields.
        self._recompiles = 0
        self._namespace = _caller_locals(names_in_annotations(function))
        if isinstance(function, types.FunctionType):
            source.capture(function)

    @property
    def _signature(self) -> Signature:  # type: ignore[override]
        signature = self._last_signature
        if signature is None or signature.is_outdated():
            try:
                signature = self._last_signature = Signature(self._function, self.__name__, self._namespace)
            except ValueError:
                raise CompileError(f"`{self.__name__}` is not written in Python, so it cannot be a kernel.") from None
        return signature

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        return self if owner is None else _BoundKernel(self, owner)

    def compile(self, /, *args: Any, target: Any = None, block: Any = 256, **kwargs: Any) -> Specialization:
        """Compile for example arguments, or for their types, or for the annotations. No device is needed."""
        signature = self._signature
        if not args:
            for name, parameter in signature.python.parameters.items():
                example = stand_in(signature.annotations[name])
                if example is None or name in kwargs or parameter.default is not parameter.empty:
                    continue
                if parameter.kind is parameter.POSITIONAL_ONLY:
                    args += (example,)
                elif parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                    kwargs[name] = example
        entries, keywords = signature.bind(args, kwargs)
        block = dimensions.block_size(block, self._options)
        try:
            return self._compile_for(entries, keywords, target, block)
        except CompileError as error:
            # With no annotation, `gw.f32` may stand for a number, or be the argument itself.
            as_given = [
                (name, value, annotation or (Static() if isinstance(value, DType | type) else None))
                for name, value, annotation in entries
            ]
            if all(old[2] is new[2] for old, new in zip(entries, as_given, strict=True)):
                raise
            try:
                return self._compile_for(as_given, keywords, target, block)
            except CompileError:
                raise error from None

    def _compile_for(self, entries: Named, keywords: Any, target: Any, block: Triple) -> Specialization:
        arguments = Arguments(entries, allow_types=True)
        variant = self._find(arguments, keywords, _choose_target(target, arguments), None, block)
        shared_bytes = known_shared_bytes(variant._plan, arguments.values, None, block)
        if shared_bytes != variant.shared_bytes:  # The same code serves other sizes.
            variant = copy.copy(variant)
            variant.shared_bytes = shared_bytes
        return variant

    def _take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Arguments, Any]:
        entries, keywords = self._signature.bind(args, kwargs)
        if self._signature.has_changing_defaults:
            recording.refuse_plan()
        return Arguments(entries, False, self._attributes_read), keywords

    def _find(
        self, arguments: Arguments, keywords: Any, target: Target, grid: Triple | None, block: Triple
    ) -> Specialization:
        while own := arguments.own_attributes:
            if own.wanted != self._attributes_read:
                arguments.pass_attributes(self._attributes_read)
                continue
            with contextlib.suppress(NotPassed):
                variant = self._find_for_specs(arguments, keywords, target, grid, block)
                if own.wanted == self._attributes_read:  # Compiling, in this thread or another, may add to them.
                    return variant
        return self._find_for_specs(arguments, keywords, target, grid, block)

    def _find_for_specs(
        self, arguments: Arguments, keywords: Any, target: Target, grid: Triple | None, block: Triple
    ) -> Specialization:
        key = (target.kind, target.arch, block if target.fixed_block else None, keywords, arguments.specs)
        for variant in self._variants.get(key, ()):
            if failed_guard(variant, arguments, grid, block) is None:
                if variant._quick_launches is not None and not self._stays_quick(variant, arguments, grid, block):
                    continue
                variant._last_used = next(_clock)
                return variant
        with compiler.lock:
            variants = self._variants.get(key, [])
            failures = [failed_guard(variant, arguments, grid, block) for variant in variants]
            for variant, failure in zip(variants, failures, strict=True):
                if failure is None and (variant._quick_launches is None or arguments.is_one_off):
                    return variant
            changed = next((failure for failure in reversed(failures) if failure), None)
            self._explain(key, arguments, target, changed)
            try:
                variant = compile_kernel(
                    self._function, self.__name__, self._options, arguments, keywords, target, grid, block
                )
            finally:
                if arguments.own_attributes:
                    self._attributes_read |= arguments.own_attributes.read
            stale = [old for old, failure in zip(variants, failures, strict=True) if failure][:-_MOST_STALE_KEPT]
            variant._last_used = next(_clock)
            self._variants[key] = [*self._variants.get(key, ()), variant]
            self._release([*stale, *self._least_recently_used(len(self.specializations) - len(stale) - MOST_VARIANTS)])
        if changed:
            self._count_recompile(changed)
        return variant

    def _stays_quick(self, variant: Specialization, arguments: Arguments, grid: Triple | None, block: Triple) -> bool:
        """Count a launch of unoptimised code; or else drop that code, and have this launch compile the full one."""
        left = variant._quick_launches or 0
        if left > 1 and arguments.is_one_off and tiers.is_small(variant._plan, arguments.values, grid, block):
            variant._quick_launches = left - 1
            return True
        arguments.is_one_off = False
        with compiler.lock:
            self._release([variant])
        return False

    def _least_recently_used(self, count: int) -> list[Specialization]:
        """A native launcher does not note its launches, so those that have one are taken to be in use."""
        native = self._launchers.variants() if count > 0 else []
        return heapq.nsmallest(count, self.specializations, key=lambda item: (item in native, item._last_used))

    def _release(self, variants: list[Specialization]) -> None:
        """Their code is freed with the last reference to it, so a thread that is launching one comes to no harm."""
        if variants:
            kept = ((key, [item for item in found if item not in variants]) for key, found in self._variants.items())
            self._variants = {key: found for key, found in kept if found}
            self._launchers.forget(variants)

    def _explain(self, key: Any, arguments: Arguments, target: Target, changed: str | None) -> None:
        last = next(reversed(self._variants), None)
        if key in self._variants:
            other = "a value given to gw.static is new, or the arguments' sizes, alignment or overlap suit other code"
            reason = f"{changed} changed" if changed else other
        elif last is None:
            reason = "it is the first use"
        elif last[:2] != key[:2]:
            reason = "the target is new"
        else:
            pairs = zip(arguments.names, key[-1], last[-1], strict=False)
            differences = [f"`{name}` is {new!r}, not {old!r}" for name, new, old in pairs if new != old]
            reason = "; ".join(differences) or (
                f"the block is {key[2]}" if key[2] != last[2] else "the arguments differ"
            )
        settings.log(
            "compile", f"{describe_call(self.__name__, arguments.names, arguments.specs)} for {target}: {reason}"
        )

    def _count_recompile(self, changed: str) -> None:
        self._recompiles += 1
        if self._recompiles == _RECOMPILES_BEFORE_WARNING:
            message = (
                f"`{self.__name__}` has been compiled again {self._recompiles} times because something that it reads "
                f"changed, this time {changed}. Pass it as an argument."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=first_caller()[1])

    def __reduce__(self) -> Any:
        from gridwork.jit import pickling  # Slow to import, and few programs need it.

        return pickling.reduce_kernel(self, Kernel, asker=sys._getframe(1))

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}>"


class _BoundKernel:
    """A kernel that is a method. Its object is the first argument."""

    def __init__(self, kernel: Kernel, owner: Any) -> None:
        self._kernel, self._owner = kernel, owner

    def __getitem__(self, sizes: Any) -> Callable[..., None]:
        return functools.partial(self._kernel[sizes], self._owner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Another kernel may use it as a helper."""
        return self._kernel(self._owner, *args, **kwargs)

    def compile(self, /, *args: Any, **kwargs: Any) -> Specialization:
        return self._kernel.compile(self._owner, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_kernel"), name)


def _choose_target(target: Any, arguments: Arguments) -> Target:
    """From a target's name, a device, its name or a context on it; else where a launch would run."""
    if target is None:
        target = placement.choose_queue(None, arguments)
    elif isinstance(target, str) and (discovery.is_device_name(target) or (target == "cuda" and cuda_device.gpus())):
        target = discovery.default_queue(target)
    device = getattr(target, "device", target)
    return target_of(device.kind, device.arch) if isinstance(device, Device) else parse_target(target)


def _caller_locals(names: set[str]) -> dict[str, Any]:
    """Under `from __future__ import annotations`, an annotation may name a local of the function that defines it."""
    frame, _ = first_caller()
    if not names or frame is None or frame.f_locals is frame.f_globals:
        return {}
    return {name: value for name, value in frame.f_locals.items() if name in names}


@registry.builtin(Kernel.__call__)
def _call_from_kernel(kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    """One kernel can use another as a helper."""
    from gridwork.frontend.evaluate.calls import call  # A warm start does not need the frontend.

    return call(kernel._function, *args, **kwargs)


@registry.builtin(Kernel.__getitem__)
def _launch_from_kernel(kernel: Kernel, sizes: Any) -> Any:
    raise TypeError(f"A kernel cannot launch another. Call `{kernel.__name__}(...)`, or launch it from the host.")


class _Keywords(TypedDict, total=False):
    checked: bool
    fast_math: bool
    float: Any
    max_threads: int | None
    min_blocks: int | None
    max_registers: int | None
    cluster: int | None


@overload
def kernel(function: Callable[..., Any], /, **options: Unpack[_Keywords]) -> Kernel: ...
@overload
def kernel(**options: Unpack[_Keywords]) -> Callable[[Callable[..., Any]], Kernel]: ...


def kernel(function: Any = None, /, **options: Any) -> Any:
    """Make a function a kernel.

    The options are `checked=True`, `fast_math=False`, `float=` (the type of a float left alone), and CUDA's launch
    bounds `max_threads=`, `min_blocks=` and `max_registers=`. From sm_90, `cluster=` runs that many blocks together.
    """
    chosen = _check_options(options)
    return functools.partial(Kernel, options=chosen) if function is None else Kernel(function, chosen)


def _check_options(options: dict[str, Any]) -> Options:
    known = Options.__dataclass_fields__
    limits = {"max_threads": (1, MAX_THREADS_PER_BLOCK), "min_blocks": (1, 32), "max_registers": (16, 255)}
    limits["cluster"] = (1, 8)
    for name, value in options.items():
        if name not in known:
            raise CompileError(f"`gw.kernel` has no option `{name}`. It has {', '.join(known)}.")
        if name in ("checked", "fast_math") and not isinstance(value, bool):
            raise CompileError(f"The option `{name}` must be True or False, not {value!r}.")
        if name == "float" and value is not None and find_dtype(value) not in (f32, f64):
            raise CompileError(f"The option `float` must be gw.f32 or gw.f64, not {value!r}.")
        if (
            name in limits
            and value is not None
            and (type(value) is not int or not limits[name][0] <= value <= limits[name][1])
        ):
            raise CompileError(
                f"The option `{name}` must be an int from {limits[name][0]} to {limits[name][1]}, not {value!r}."
            )
    return Options(**{**options, "float": options.get("float") and find_dtype(options["float"])})
