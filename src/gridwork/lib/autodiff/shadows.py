"""The gradients of memory. Each argument or allocation that carries one has a shadow, laid out as it is."""

from __future__ import annotations

from typing import NamedTuple

from gridwork.core.dtypes import DType, f32, f64, i64
from gridwork.ir.nodes import LOCAL, Op, Value, constant
from gridwork.lib.autodiff import emitting
from gridwork.lib.autodiff.emitting import ONE, ZERO, pure


class Shadow(NamedTuple):
    """The gradient of the number at byte `b` lies at byte `4 * origin + scale * b`."""

    pointer: Value
    scale: int  # More than 1 for narrow floats, whose gradients are wider.
    origin: Value = ZERO

    def factor(self, type: DType) -> int:
        return type.itemsize * self.scale // emitting.gradient_type(type).itemsize

    def place(self, index: Value, type: DType) -> Value:
        origin = pure("floordiv", self.origin, emitting.gradient_type(type).itemsize // f32.itemsize)
        return pure("add", pure("mul", index, self.factor(type)), origin)

    def read(self, access: Op, type: DType) -> Value:
        predicate, _, index = access.operands[:3]
        return emitting.load(self.pointer, self.place(index, type), emitting.gradient_type(type), predicate)

    def add(self, load: Op, gradient: Value, is_own: bool) -> None:
        predicate, index = load.operands[0], self.place(load.operands[2], load.result.type)
        if is_own:
            total = pure("add", self.read(load, load.result.type), gradient, contract=True)
            emitting.store(self.pointer, index, total, predicate)
        else:
            emitting.atomic("add", self.pointer, index, gradient, predicate)

    def take(self, store: Op, is_own: bool) -> Value:
        """What a store overwrote has no more effect. Of threads that stored the same value, one gets the gradient."""
        predicate, _, index, value = store.operands
        type, index = emitting.gradient_type(value.type), self.place(index, value.type)
        if not is_own:
            return emitting.exchange(self.pointer, index, emitting.zero(type), predicate)
        gradient = self.read(store, value.type)
        emitting.store(self.pointer, index, emitting.zero(type), predicate)
        return gradient


def scale_for(types: list[DType]) -> int:
    return max(f32.itemsize // min(type.real.itemsize for type in types), 1)


def count_in(allocation: Op, type: DType, scale: int = 1) -> Value:
    """How many numbers of this type fill an allocation, or `scale` times as many bytes."""
    size = constant(allocation.attrs["size" if allocation.result.type is LOCAL else "itemsize"] * scale, i64)
    for extent in allocation.operands:
        size = pure("mul", size, extent)
    return pure("floordiv", size, type.itemsize)


def new_shadow(allocation: Op, types: list[DType]) -> Shadow:
    """One of zeros, for an allocation that is accessed as those types."""
    scale, unit = scale_for(types), f64 if all(type.real is f64 for type in types) else f32
    count = count_in(allocation, unit, scale)
    pointer = emitting.allocate(allocation.result.type, unit, count, ONE)
    emitting.clear(pointer, unit, count)
    return Shadow(pointer, scale)
