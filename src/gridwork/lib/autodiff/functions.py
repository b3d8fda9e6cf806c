"""`gw.grad` and its kin, inside a kernel."""

from __future__ import annotations

from typing import Any, NamedTuple

from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import PathEnded, active
from gridwork.frontend.values import NUMBERS, Method, Scalar, TileValue, describe
from gridwork.ir.nodes import CONSTANT, Op, PointerType, Region, Value, used_by, walk
from gridwork.lang.custom_gradients import expect_no_assignments, map_small, small_numbers, writes_outside
from gridwork.lang.differentiable import values_in, with_values, without_gradient
from gridwork.lang.numbers.conversion import cast, settled
from gridwork.lang.tensors.freshness import Freshness
from gridwork.lib.autodiff.derivation import Derivation, Setting, pull_back, recorded
from gridwork.lib.autodiff.emitting import gradient_type
from gridwork.lib.autodiff.inlining import Inliner, copy_of
from gridwork.lib.autodiff.rules.custom import as_number, as_parts, is_float
from gridwork.lib.autodiff.tape import cannot_be_measured


class _Recording(NamedTuple):
    """A function's code, which has not been emitted."""

    ops: list[Op]
    inputs: dict[int, Any]  # The arguments whose gradients are wanted, by place.
    out: Any

    @property
    def input_values(self) -> list[Value]:
        return values_in([x for x in small_numbers(tuple(self.inputs.values())) if is_float(x)])

    @property
    def outputs(self) -> list[Value]:
        return values_in(small_numbers(self.out))

    def out_as(self, values: list[Value]) -> Any:
        remaining = iter(values)
        return map_small(lambda number: with_values(number, remaining), self.out)

    def gradient(self, place: int, found: dict[Value, Value]) -> Any:
        def of_number(number: Any) -> Any:
            gradient = as_number(number, map(found.get, values_in(number)))
            return cast(number.dtype, gradient) if isinstance(number, Scalar) else gradient

        has_floats = any(map(is_float, small_numbers(self.inputs[place])))
        return map_small(of_number, self.inputs[place]) if has_floats else None


def _own(number: Any) -> Any:
    """A float that nothing else uses, and that is not folded away."""
    if not is_float(number):
        return number
    number = settled(number)
    return with_values(number, (active().emit("cast", [part], [part.type]).result for part in number.parts))


def _refuse_large(tensor: Tensor) -> Any:
    if tensor.dtype.kind in "biu":
        return tensor
    raise TypeError(
        "In a kernel, a gradient is of numbers, structs and small tensors of static shape, but this is a tensor of "
        f"{tensor.dtype} and shape {tensor.shape}. Pass one element or row, or let the function capture it."
    )


def _record(function: Any, places: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_strict: bool) -> _Recording:
    inputs = {at: map_small(_own, args[at], *[_refuse_large] * is_strict) for at in places}
    mark, region = active().state.begin(), Region()
    with recorded(region), cannot_be_measured.holding(True):
        given = [map_small(lambda x: x, inputs[at]) if at in inputs else value for at, value in enumerate(args)]
        try:
            out = map_small(settled, call(function, *given, **kwargs), _refuse_large)
        except PathEnded:
            raise ValueError("This function never returns, so it has no gradient.") from None
    expect_no_assignments(mark, "A function that is differentiated in a kernel")
    return _Recording(region.ops, inputs, out)


@in_cpython
def value_and_grad(function: Any, places: Any, has_aux: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    recording = _record(function, places, args, kwargs, is_strict=True)
    if has_aux and not (isinstance(recording.out, tuple | list) and len(recording.out) == 2):
        raise TypeError(f"With `has_aux`, the function must give a pair, but it gives {describe(recording.out)}.")
    value = recording.out[0] if has_aux else recording.out
    if not isinstance(value, Scalar) or not value.dtype.is_float:
        raise TypeError(
            f"`gw.grad` needs a function that gives one float, not {describe(value)}. Sum it, or use `gw.vjp`."
        )
    for at in places:
        if not any(map(is_float, small_numbers(recording.inputs[at]))):
            raise TypeError(f"Argument {at} is {describe(args[at])}, which has no gradient. Convert it to a float.")
    seeds: list[Any] = [cast(gradient_type(value.dtype), 1).value]
    if any("callee" in op.attrs and op.attrs["callee"].is_nudge for op in walk(recording.ops)):
        out, found = _run(recording), _pull(recording, seeds, Freshness())
    else:
        region = Region()
        region.ops = recording.ops
        outputs, found = Derivation(region, recording.outputs, recording.input_values, Setting(True)).emit(seeds)
        out = recording.out_as(outputs)
    return out, tuple(recording.gradient(at, found) for at in places)


def _run(recording: _Recording) -> Any:
    session, mapping, inliner = active(), dict[Any, Any](), Inliner()
    ops = copy_of(recording.ops, mapping)
    session.builder.region.ops += ops if session.is_differentiating else inliner.inline(ops)
    return recording.out_as([inliner.get(mapping.get(value, value)) for value in recording.outputs])


def _pull(recording: _Recording, seeds: list[Any], freshness: Freshness) -> dict[Value, Value]:
    loads = [op for op in walk(recording.ops) if op.name not in ("store", "atomic")]
    outer = {value for value in used_by(recording.ops) if isinstance(value.type, PointerType)}
    reads = any(value in outer and value.type is not CONSTANT for op in loads for value in op.operands)
    if reads and (not freshness.is_fresh or writes_outside(recording.ops)):
        raise ValueError(
            "This gradient runs its function again, but that reads memory, and there has been a store since. Read "
            "what it needs into variables first, or take the gradient before storing anything."
        )
    return pull_back(recording.ops, recording.outputs, {}, seeds, recording.input_values)


@in_cpython
def vjp(function: Any, args: tuple[Any, ...]) -> tuple[Any, Any]:
    recording = _record(function, range(len(args)), args, {}, is_strict=False)
    return _run(recording), Method(_Pullback.gradients, _Pullback(recording))


class _Pullback:
    def __init__(self, recording: _Recording) -> None:
        self.recording, self.freshness = recording, Freshness()

    @in_cpython
    def gradients(self, out_gradient: Any) -> tuple[Any, ...]:
        seeds = as_parts(self.recording.out, out_gradient, "The gradient of the result")
        found = _pull(self.recording, seeds, self.freshness)
        return tuple(self.recording.gradient(at, found) for at in self.recording.inputs)


@in_cpython
def slope_times(seed: Any, function: Any, place: int, numbers: tuple[Any, ...]) -> Any:
    """The gradient of one of a function's numbers, in at least 32 bits, given that of its result."""
    own = with_values(numbers[place], (active().emit("cast", [x], [x.type]).result for x in numbers[place].parts))
    with recorded(region := Region()), cannot_be_measured.holding(True):
        out = settled(call(function, *numbers[:place], own, *numbers[place + 1 :]))
    found = pull_back(region.ops, values_in(out), {}, as_parts(out, seed, ""), own.parts)
    return as_number(own, map(found.get, own.parts))


@in_cpython
def stop_gradient(value: Any) -> Any:
    if isinstance(value, TileValue):
        return value._apply(without_gradient, (value,))
    if type(value) in (tuple, list):
        return type(value)(map(stop_gradient, value))
    return without_gradient(value) if isinstance(value, NUMBERS) else map_small(without_gradient, value, _stop_large)


def _stop_large(tensor: Tensor) -> Any:
    if tensor.dtype.kind == "V":
        raise TypeError("`gw.stop_gradient` takes one struct, or one field of a tensor of them.")
    return tensor if tensor.dtype.kind in "biu" else tensor._storage.operations.apply(without_gradient, (tensor,), None)
