"""A loaded package, and its kernels."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

from gridwork.core.errors import LaunchError
from gridwork.core.target import Machine, Options, Target
from gridwork.jit.arguments import Arguments
from gridwork.jit.compiler import Specialization
from gridwork.jit.launch.python import Launchable, failed_guard
from gridwork.jit.signature import Signature
from gridwork.packages import machines, parameters, storing
from gridwork.packages.contents import Entry, Struct, Variant
from gridwork.runtime import discovery
from gridwork.runtime.cpu import queues as cpu
from gridwork.runtime.device import Device, Triple


class _Loaded(Specialization):
    def __init__(self, name: str, variant: Variant, machine: Machine) -> None:
        self.signature, self.target, self.ir, self.shared_bytes = name, f"{machine.kind}:{machine.arch}", "", None
        self._plan, self._binary, self._guards, self._programs = variant.plan, variant.binary, [], {}
        self.variant, self.machine = variant, machine
        self._code = machines.source_of(machine, variant)

    def _place_of_assembly(self) -> None:
        return None


class PackagedKernel(Launchable):
    """A kernel from a package. It is launched as any is: `kernel[grid, block](*args)`."""

    __module__ = "gridwork"

    def __init__(self, package: Package, entry: Entry, targets: tuple[Machine, ...]) -> None:
        super().__init__(entry.name, Options(max_threads=entry.max_threads))
        self._package, self._entry = package, entry
        self.__signature__ = parameters.signature_of(entry.parameters)
        self._signature = Signature(self, entry.name, {})
        for variant in entry.variants:
            loaded = _Loaded(entry.name, variant, targets[variant.machine])
            self._variants.setdefault((variant.absent, variant.outline), []).append(loaded)
        self._usable = functools.cache(self._usable_on)

    def _take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Arguments, Any]:
        values = [value for _, value, _ in self._signature.bind(args, kwargs)[0]]
        named, absent = parameters.leaves(self._entry.parameters, values)
        return Arguments(named), absent

    def _places(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int | None] | None:
        has_structs = any(isinstance(parameter.type, Struct) for parameter in self._entry.parameters)
        return None if has_structs else super()._places(args, kwargs)

    def _usable_on(self, kind: str, arch: str) -> list[_Loaded]:
        """The best first."""
        everything: list[Any] = self.specializations
        ranks = {item: machines.suitability(item.machine, item.variant, kind, arch) for item in everything}
        return sorted((item for item in everything if ranks[item] is not None), key=lambda item: -(ranks[item] or 0))

    def _find(
        self, arguments: Arguments, absent: Any, target: Target, grid: Triple | None, block: Triple
    ) -> Specialization:
        usable = [item for item in self._usable(target.kind, target.arch) if item.variant.absent == absent]
        if not usable:
            raise LaunchError(f"{self._package._name} has no code for {target}. {self._package._has()}")
        for is_last_resort in (False, True):
            if is_last_resort:
                vars(arguments).update(vars(parameters.AnyStrides(arguments._named)))
            outline = parameters.outline_of(arguments.specs)
            fitting = [item for item in usable if item.variant.outline == outline]
            for item in fitting:
                if item.variant.block in (None, block) and failed_guard(item, arguments, grid, block) is None:
                    return item
        if not fitting:
            given = ", ".join(f"{name}: {spec!r}" for name, spec in zip(arguments.names, arguments.specs, strict=True))
            raise LaunchError(f"`{self.__name__}` was not built for these arguments: {given}.")
        built = dict.fromkeys(str(item.variant.block) for item in fitting if item.variant.block)
        raise LaunchError(
            f"`{self.__name__}` has code for only some sizes of launch, and the block {block} is not among them"
            + (f": it has {', '.join(built)}" if built else "")
            + ". `gridwork build --block` chooses them."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._package, self.__name__)

    def __repr__(self) -> str:
        return f"<packaged kernel {self.__name__}{self.__signature__}>"


class Package:
    """What `gw.load` gives. It has each kernel as an attribute."""

    __module__ = "gridwork"

    def __init__(self, data: bytes, name: str) -> None:
        self._data, self._name = data, name
        self._machines, entries = storing.decode(data, name)
        self._kernels = {entry.name: PackagedKernel(self, entry, self._machines) for entry in entries}
        # Looking for GPUs takes time, so the CPU is asked first.
        if not self._runs_on(cpu.device()) and not any(map(self._runs_on, discovery.devices())):
            here = ", ".join(f"{device.kind}:{device.arch}" for device in discovery.devices())
            raise LaunchError(f"{name} has no code for any device here ({here}). {self._has()}")
        vars(self).update(self._kernels)

    def _runs_on(self, device: Device) -> bool:
        return any(kernel._usable(device.kind, device.arch) for kernel in self._kernels.values())

    def _has(self) -> str:
        return f"It was built for {', '.join(map(str, self._machines))}."

    def __getattr__(self, name: str) -> PackagedKernel:
        known = vars(self)
        raise AttributeError(
            f"{known.get('_name')} has no kernel `{name}`. It has {', '.join(known.get('_kernels', ()))}."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._data, self._name)

    def __repr__(self) -> str:
        return f"<package of {', '.join(self._kernels)} for {', '.join(map(str, self._machines))}>"


@functools.lru_cache(maxsize=16)
def _unpickled(data: bytes, name: str) -> Package:
    return Package(data, name)


def load(path: str | os.PathLike[str]) -> Package:
    if not isinstance(path, str | os.PathLike):
        raise LaunchError(f"`gw.load` takes the path of a .gwk file, not {type(path).__name__}.")
    return Package(storing.read(Path(os.path.expanduser(path))), os.fspath(path))
