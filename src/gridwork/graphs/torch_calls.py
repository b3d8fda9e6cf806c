"""Tells a recorder of each call that the function makes to PyTorch, before it is made."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch

from gridwork.core.tensor.tensor import Tensor
from gridwork.runtime import recording

# They read nothing but a tensor's shape, strides, type and device, which are guarded.
_DESCRIBING = frozenset(
    """shape dtype ndim device is_cuda is_cpu size dim numel stride element_size is_contiguous is_floating_point __len__
    __hash__ T mT t view transpose permute squeeze unsqueeze expand""".split()
)
_LENDING = frozenset("numpy __array__ __dlpack__ __cuda_array_interface__ data_ptr untyped_storage storage".split())
_REACHING_FURTHER = ("backward", "grad")


class Watcher(torch.overrides.TorchFunctionMode):
    def __init__(self, recorder: Any) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":  # An attribute.
            name = getattr(function.__self__, "__name__", "")
        if name not in _DESCRIBING and recording.recorder() is self._recorder and not _is_our_call():
            given = list(_tensors_in([args, kwargs]))
            # An operator that has one of gridwork's tensors is left to that tensor.
            if not (name.startswith("__") and len(args) == 2 and isinstance(args[1], Tensor)):
                spans = None if name in _REACHING_FURTHER else _spans_of(given)
                self._recorder.hear_of_torch_call(spans, lends=name in _LENDING)
        return function(*args, **(kwargs or {}))


def _is_our_call() -> bool:
    frame: Any = sys._getframe(2)
    while frame and frame.f_globals.get("__name__", "").startswith("torch."):
        frame = frame.f_back
    return bool(frame) and frame.f_globals.get("__name__", "").startswith(("gridwork.runtime.", "gridwork.graphs."))


def _tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def _spans_of(tensors: list[Any]) -> list[tuple[int, int]] | None:
    try:
        storages = [tensor.untyped_storage() for tensor in tensors]
        return [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
    except (NotImplementedError, RuntimeError):  # It is sparse, say.
        return None
