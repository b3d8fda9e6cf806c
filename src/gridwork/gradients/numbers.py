"""A Python number that carries a gradient."""

from __future__ import annotations

from typing import Any

import numpy as np

from gridwork.core.tensor.tensor import Tensor
from gridwork.host.context import context_of
from gridwork.jit.arguments import Variable
from gridwork.runtime import discovery, recording


class Number(Tensor, Variable):
    """A tensor of rank 0 on the CPU. To launches and to other tensors it is still the number, whose type is weak."""

    value: Any

    def __init__(self, *_: Any) -> None:
        raise TypeError("Only a gradient makes these.")

    @classmethod
    def over(cls, tensor: Tensor) -> Number:
        number = object.__new__(cls)
        number._storage, number.dtype, number.layout = tensor._storage, tensor.dtype, tensor.layout
        number._offset = tensor._offset
        with recording.sent_to(None):
            number.value = tensor.item()
        return number

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)


# `dt *= 2` makes a new number.
for _name in "add sub mul truediv floordiv mod pow".split():
    setattr(Number, f"__i{_name}__", getattr(Number, f"__{_name}__"))


def as_tensor(number: Any) -> Tensor:
    cpu = context_of(discovery.default_queue(discovery.stand_in_for("cpu")))
    return cpu.tensor(np.asarray(complex(number) if np.iscomplexobj(number) else float(number)))


def plain(value: Any) -> Any:
    return value.value if isinstance(value, Number) else value
