"""What a tensor's methods do in a kernel, where the calling thread does the work."""

from __future__ import annotations

import inspect
from typing import Any, NoReturn

import numpy as np

from gridwork.core.tensor.operations import Operations
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.evaluate.calls import call
from gridwork.lang.tensors import expressions, reductions, references, storage
from gridwork.lang.tensors.storage import KernelStorage
from gridwork.lang.vectors import products


def _only_on_the_host(name: str) -> Any:
    def refuse(*_: Any) -> NoReturn:
        raise TypeError(f"`{name}` works on the host, but not inside a kernel.")

    return refuse


class KernelOperations(Operations):
    can_view_as = staticmethod(storage.can_view_as)
    flat_offset = staticmethod(storage.flat_offset)
    load = staticmethod(expressions.load)
    load_struct = staticmethod(expressions.load_struct)
    item = staticmethod(expressions.item)
    assign = staticmethod(references.store)  # type: ignore[assignment]
    copy = staticmethod(expressions.copy)
    apply = staticmethod(expressions.apply)
    reduce = staticmethod(reductions.reduce)
    matmul = staticmethod(products.matmul)
    numpy_function = staticmethod(expressions.numpy_function)

    context = _only_on_the_host("ctx")
    to = _only_on_the_host("to")
    numpy = _only_on_the_host("numpy")
    as_array = _only_on_the_host("__array__")
    map_to_host = _only_on_the_host("map_to_host")
    dlpack = _only_on_the_host("__dlpack__")
    dlpack_device = _only_on_the_host("__dlpack_device__")

    def function(self, name: str, *args: Any, **options: Any) -> Any:
        """A method is NumPy's function of that name, which in a kernel has no `out` and few other options."""
        if len(args) > 1 and name != "compress":
            options = inspect.signature(getattr(Tensor, name)).bind(*args, **options).arguments
        given = {key: value for key, value in options.items() if key != "self" and (value is not None or key == "axis")}
        return call(getattr(np, name), args[0], **given)

    def describe(self, tensor: Tensor) -> str:
        return f"Tensor({tensor.dtype}, shape={tensor.shape})"


KernelStorage.operations = KernelOperations()
