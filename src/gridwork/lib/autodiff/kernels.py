"""The backward kernel of a whole kernel. It takes the same arguments, as they were before the launch, and `Extras`."""

from __future__ import annotations

from typing import Any, NamedTuple

from gridwork.core.dtypes import bool_, i64
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.frontend.evaluate.kernel_body import evaluate_body
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import PathEnded, active
from gridwork.ir.nodes import Region, constant
from gridwork.lang.numbers.conversion import value_of
from gridwork.lang.threads.launch_bounds import fixed_block_size
from gridwork.lib.autodiff import atomic_log, emitting
from gridwork.lib.autodiff.derivation import Derivation, Setting, recorded
from gridwork.lib.autodiff.inlining import Inliner
from gridwork.lib.autodiff.returns import mark_returns
from gridwork.lib.autodiff.shadows import Shadow
from gridwork.lib.autodiff.tape import Measure

KEYWORD = "(gradients)"  # By which `Extras` is passed. No parameter can have this name.


class Recipe(NamedTuple):
    """What a backward kernel is compiled for. A place is that of a parameter."""

    function: Any
    inputs: tuple[int, ...]  # The places of the tensors that carry a gradient before the launch.
    shadows: tuple[tuple[int, int], ...]  # The place and the scale of each tensor that has a shadow.
    numbers: tuple[int, ...]  # The places of the numbers that carry one.
    overlapping: tuple[tuple[int, ...], ...]
    flat_axes: tuple[int, ...]  # Those along which the grid has one block.
    repeating: tuple[int, ...] = ()  # The places of the tensors in which two indices may give one element.
    unwritten: tuple[int, ...] = ()
    only_logs: bool = False  # Then it is the forward kernel, which also writes the log of its atomics.


class Extras(NamedTuple):
    recipe: CompiledIn
    shadows: Any  # For each, a tensor of `f32`, and None or the place in it of the first element's gradient.
    of_numbers: Any  # A tensor, to which their gradients are added.
    is_counting: Any  # These three are a `Measure`.
    capacities: Any
    counts: Any
    log: Any


def backward(*args: Any, **kwargs: Any) -> None:
    _derive(args, kwargs)


def _pointer(tensor: Any) -> Any:
    return tensor._storage.address.value


@in_cpython
def _derive(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    session, kwargs, region = active(), dict(kwargs), Region()
    extras, parameters, cursor = kwargs.pop(KEYWORD), session.function.body.params, (session.frame, session.node)
    recipe: Recipe = extras.recipe
    fixed_block_size()
    session.frame = None  # So that errors begin at the user's kernel.
    with recorded(region):
        evaluate_body(recipe.function, args, kwargs)
    session.frame, session.node = cursor
    if recipe.only_logs:
        atomic_log.write_log(region, extras.log)
        session.builder.region.ops += Inliner().inline(region.ops)
        raise PathEnded
    with recorded(Region()):
        atomic_log.read_log(region, extras.log)
    inputs = [parameters[place] for place in (*recipe.inputs, *recipe.numbers)]
    mark_returns(region, set(inputs))
    shadows = {
        parameters[place]: Shadow(_pointer(tensor), scale, value_of(0 if origin is None else origin, i64))
        for (place, scale), (tensor, origin) in zip(recipe.shadows, extras.shadows, strict=True)
    }
    classes = {parameters[place]: group for group in recipe.overlapping for place in group}
    capacities = [value_of(capacity, i64) for capacity in extras.capacities]
    measure = Measure(value_of(extras.is_counting, bool_), capacities, _pointer(extras.counts))
    distinct = {value for place, value in enumerate(parameters) if place not in recipe.repeating}
    setting = Setting(
        False, shadows, classes, recipe.flat_axes, measure, distinct, {parameters[x] for x in recipe.unwritten}
    )
    gradients = Derivation(region, [], inputs, setting).emit([])[1]
    for slot, place in enumerate(recipe.numbers):
        if gradient := gradients.get(parameters[place]):
            total = emitting.pure("cast", gradient, type=extras.of_numbers.dtype)
            emitting.atomic("add", _pointer(extras.of_numbers), constant(slot, i64), total)
