"""`kernel[grid, block](...)`, in Python: what kernels have in common, whether they are compiled here or loaded."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

from gridwork.core.errors import LaunchError
from gridwork.core.plan import Limits
from gridwork.core.target import Options, Target
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.arguments import Arguments
from gridwork.jit.compiler import Specialization
from gridwork.jit.launch import dimensions, placement
from gridwork.jit.launch.example import Example
from gridwork.jit.launch.launchers import Launchers
from gridwork.jit.requests import launch_meets
from gridwork.jit.signature import Signature
from gridwork.runtime import recording
from gridwork.runtime.device import Device, Program, Queue, Triple
from gridwork.targets import parse_target

Ready = tuple[Program, Triple, Triple, int]  # What `queue.launch` takes before the values.


class Launchable:
    _signature: Signature

    def __init__(self, name: str, options: Options) -> None:
        self.__name__ = name
        self._options = options
        self._variants: dict[Any, list[Specialization]] = {}  # Those in one list differ only in their guards.
        self._launchers = Launchers(self._launch, self._launch_by_head)

    @property
    def specializations(self) -> list[Specialization]:
        """What has been compiled or loaded, in this process."""
        return [variant for variants in list(self._variants.values()) for variant in variants]

    def __getitem__(self, sizes: Any) -> Callable[..., None]:
        if type(sizes) is not tuple:
            self._check_sizes(sizes)
        return self._launchers.bind(sizes)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise LaunchError(f"A kernel needs the sizes of its launch: write `{self.__name__}[grid, block](...)`.")

    def _take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Arguments, Any]:
        """The checked arguments, and what else `_find` needs to know of the call."""
        entries, keywords = self._signature.bind(args, kwargs)
        return Arguments(entries), keywords

    def _places(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int | None] | None:
        """Where in the call each of those arguments is, if a native launcher could find them."""
        return self._signature.places(args, kwargs)

    def _find(
        self, arguments: Arguments, keywords: Any, target: Target, grid: Triple | None, block: Triple
    ) -> Specialization:
        raise NotImplementedError

    def _check_sizes(self, sizes: Any) -> tuple[Triple | None, Triple, Queue | None]:
        if type(sizes) is not tuple or len(sizes) not in (2, 3):
            raise LaunchError(f"Launch this as `{self.__name__}[grid, block](...)`, or with a context as a third item.")
        queue = getattr(sizes[2], "_queue", None) if len(sizes) == 3 else None
        if queue is None and len(sizes) == 3 and sizes[2] is not None:
            raise LaunchError(
                f"The third item of a launch must be a `gw.DeviceContext`, not {sizes[2]!r}. "
                "Shared memory is sized by `gw.shared`, in the kernel."
            )
        return dimensions.grid_size(sizes[0]), dimensions.block_size(sizes[1], self._options), queue

    def _launch_by_head(self, sizes: Any, /, *args: Any, **kwargs: Any) -> None:
        self._launchers.head(sizes, *args, **kwargs)

    def _launch(self, sizes: Any, /, *args: Any, **kwargs: Any) -> None:
        if recorder := recording.recorder():
            return recorder.launch(self, sizes, args, kwargs)
        grid, block, named = self._check_sizes(sizes)
        arguments, keywords = self._take(args, kwargs)
        queue = placement.choose_queue(named, arguments)
        if grid is not None and 0 in grid:
            return
        arguments.is_one_off = not recording.count
        variant, launch = self._prepare(queue, arguments, keywords, grid, block)
        if not recording.planner() and queue.device.kind != "check" and self._launchers.is_due(launch[0]):
            places, missed = self._places(args, kwargs), self._missed_limits(variant, arguments, grid, block)
            if places is not None:
                self._launchers.learn(Example(sizes, args, kwargs, places, arguments, queue, variant, missed, launch))
        run_ready(queue, variant, arguments, launch)

    def _bind_while_compiling(self, sizes: Any) -> Callable[..., None]:
        return functools.partial(self._launch_while_compiling, sizes)

    def _launch_while_compiling(self, sizes: Any, /, *args: Any, **kwargs: Any) -> None:
        from gridwork.jit.launch import dynamo  # It imports PyTorch.

        dynamo.launch(self, sizes, *args, **kwargs)

    # `torch.compile` traces these in their place, so an ordinary launch need not ask whether it is being compiled.
    vars(__getitem__)["_torchdynamo_inline"] = _bind_while_compiling
    vars(_launch_by_head)["_torchdynamo_inline"] = _launch_while_compiling

    def _launch_on(self, queue: Queue, blocks: int | None, threads: int, *args: Any, work: int = 0) -> None:
        """For gridwork's own kernels. With no count of blocks, the grid is `AUTO`.

        Its work is counted as `work` elements, or else as those of its tensors.
        """
        arguments = self._take(args, {})[0]
        grid = None if blocks is None else (blocks, 1, 1)
        variant, launch = self._prepare(queue, arguments, (), grid, (threads, 1, 1))
        work = work or sum(tensor.size for _, tensor in arguments.tensors.values())
        run_ready(queue, variant, arguments, launch, work)

    def _written_by(self, sizes: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """The tensors that a launch could write to. It is compiled, but not made."""
        grid, block, named = self._check_sizes(sizes)
        arguments, keywords = self._take(args, kwargs)
        device = placement.choose_queue(named, arguments).device
        plan = self._find(arguments, keywords, target_of(device.kind, device.arch), grid, block)._plan
        return [arguments.tensors[place][1] for place in plan.written | plan.exposed]

    def _missed_limits(self, variant: Specialization, arguments: Arguments, *sizes: Any) -> list[Limits]:
        siblings = next((found for found in list(self._variants.values()) if variant in found), [])
        limits = dict.fromkeys(other._plan.limits for other in siblings)
        return [found for found in limits if found and not found.admit(arguments.values, *sizes)]

    def _prepare(
        self, queue: Queue, arguments: Arguments, keywords: Any, grid: Triple | None, block: Triple
    ) -> tuple[Specialization, Ready]:
        device = queue.device
        variant = self._find(arguments, keywords, target_of(device.kind, device.arch), grid, block)
        return variant, launch_of(variant, queue, arguments.values, grid, block)


def run_ready(
    queue: Queue, variant: Specialization, arguments: Arguments, launch: Ready, work: int | None = None
) -> None:
    """Make a launch, and note it if a plan is being made. `work` is known only for gridwork's own kernels."""
    if planner := recording.planner():
        planner.launch(queue, variant, arguments, launch, work)
    placement.run_with_arrays(queue, variant._plan, arguments, launch)


def launch_of(variant: Specialization, queue: Queue, values: list[Any], grid: Triple | None, block: Triple) -> Ready:
    """The launch, once it is seen to fit the device."""
    plan, program, device = variant._plan, variant._program(queue), queue.device
    if grid is None:
        first = plan.cluster, 1, 1
        dimensions.expect_required(program, device, values, first, block)
        blocks = program.resident_blocks(math.prod(block), plan.shared_size.evaluate(values, first, block))
        grid = blocks + -blocks % plan.cluster, 1, 1
    dimensions.expect_required(program, device, values, grid, block)
    shared_bytes = plan.shared_size.evaluate(values, grid, block)
    if plan.needs_residency:
        dimensions.expect_resident(program, device, grid, block, shared_bytes)
    return program, grid, block, shared_bytes


def failed_guard(variant: Specialization, arguments: Arguments, grid: Triple | None, block: Triple) -> str | None:
    """None if the variant is right; "" if it is for other `gw.static` values; else the name of what has changed."""
    if not launch_meets(variant._plan.limits, variant._plan.guards, arguments.values, grid, block):
        return ""
    for guard in variant._guards:
        if not guard.holds():
            return guard.name
    return None


def run_length(device: Device, tensors: Iterable[Tensor]) -> int:
    """How many neighbours one thread should take from each at once, in a kernel that is written for GPUs."""
    from gridwork.lang.tensors.access import WIDEST  # A warm start does not need the language.

    if target_of(device.kind, device.arch).loops_over_threads:
        return 1
    return WIDEST // max(tensor.dtype.itemsize for tensor in tensors)


@functools.cache
def target_of(kind: str, arch: str) -> Target:
    return parse_target(f"{kind}:{arch}")
