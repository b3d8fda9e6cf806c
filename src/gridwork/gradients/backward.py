"""Finds or compiles a kernel's backward kernel, which takes the kernel's own arguments and then `Extras`."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from gridwork.core.dtypes import f32, i64
from gridwork.core.structs import number_types
from gridwork.core.target import Target
from gridwork.core.tensor.annotations import DYNAMIC, TensorType
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.arguments import Arguments
from gridwork.jit.compiler import Specialization
from gridwork.jit.kernel import Kernel
from gridwork.jit.lowering import default_float
from gridwork.jit.specs import StructSpec, TensorSpec
from gridwork.lib.autodiff import kernels
from gridwork.lib.autodiff.kernels import Extras, Recipe
from gridwork.lib.autodiff.shadows import scale_for
from gridwork.runtime.device import Triple
from gridwork.runtime.storage import address_of

MEASURED_LOOPS = 4  # More than this share their counts.
_backward_kernels: weakref.WeakKeyDictionary[Any, Kernel] = weakref.WeakKeyDictionary()


def backward_kernel(kernel: Kernel) -> Kernel:
    if kernel not in _backward_kernels:
        # It needs more registers, so it is held only to the block's own size.
        options = dataclasses.replace(kernel._options, min_blocks=None, max_registers=None)
        _backward_kernels[kernel] = Kernel(kernels.backward, options)
        _backward_kernels[kernel].__name__ = f"{kernel.__name__}_backward"
    return _backward_kernels[kernel]


class Call:
    """A launch's arguments as they were, but for its tensors, which it does not keep alive."""

    def __init__(self, kernel: Any, arguments: Any, keywords: tuple[str, ...], target: Target, block: Triple) -> None:
        self.kernel, self.keywords, self.target, self.block = kernel, (*keywords, kernels.KEYWORD), target, block
        self.names, self.specs, self.values = arguments.names, arguments.specs, list(arguments.values)
        self.float = kernel._options.float or default_float(self.specs)

    def joined(self, tensors: dict[int, Tensor], extras: Extras) -> Arguments:
        last = Arguments([(kernels.KEYWORD, extras, None)], allow_types=True)
        joined = at_addresses([*self.values, *last.values], tensors)
        joined.tensors |= {len(self.values) + place: entry for place, entry in last.tensors.items()}
        joined.specs = (*self.specs, *last.specs)
        joined._named = [(name, None, None) for name in (*self.names, kernels.KEYWORD)]
        return joined

    def find(self, joined: Arguments, grid: Triple | None) -> Specialization:
        return backward_kernel(self.kernel)._find_for_specs(joined, self.keywords, self.target, grid, self.block)


def at_addresses(values: list[Any], tensors: dict[int, Tensor]) -> Arguments:
    """Enough for a launch: the same numbers, and these tensors."""
    arguments = Arguments([], allow_types=True)
    arguments.values, arguments.tensors = list(values), {place: ("", tensor) for place, tensor in tensors.items()}
    for place, tensor in tensors.items():
        arguments.values[place] = address_of(tensor)
    return arguments


def for_all_floats(kernel: Kernel, forward: Specialization) -> Specialization:
    """The backward kernel of one that was compiled with no launch, if all of its tensors of floats carry a gradient."""
    request = forward._request
    call = Call(kernel, request.arguments, request.keywords, request.target, request.block)
    addresses = [place for place, dtype in enumerate(forward._plan.parameters) if dtype is None]
    types = [[x for x in number_types(spec.dtype) if x.kind in "fc"] for spec in _tensor_specs(call.specs)]
    shadows = tuple((place, scale_for(own)) for place, own in zip(addresses, types, strict=True) if own)
    recipe = Recipe(kernel._function, tuple(place for place, _ in shadows), shadows, (), (), (1, 2))
    floats, numbers, ints = (TensorType(dtype, (DYNAMIC,)) for dtype in (f32, call.float, i64))
    extras = Extras(recipe, ((floats, None),) * len(shadows), numbers, False, (int,) * MEASURED_LOOPS, ints, ints)
    return call.find(call.joined({}, extras), None)


def _tensor_specs(specs: Sequence[Any]) -> Iterator[TensorSpec]:
    for spec in specs:
        yield from _tensor_specs(spec.fields) if isinstance(spec, StructSpec) else [spec] * isinstance(spec, TensorSpec)
