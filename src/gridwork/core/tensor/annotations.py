"""What a kernel's parameters may be annotated with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gridwork.core.dtypes import Annotation, DType
from gridwork.core.layout.symbolic import DYNAMIC, Dynamic
from gridwork.core.structs import as_dtype

IN_CPYTHON = True  # Kernels have CPython run this module's code, and do not compile it.

__all__ = ["DYNAMIC", "Dim", "PointerAnnotation", "Static", "TensorType"]


@dataclass(frozen=True)
class Dim:
    """An extent that may be anything, but is the same wherever it stands in a kernel's annotations."""

    name: str

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class TensorType(Annotation):
    """What `Tensor[dtype, *extents]` gives. With no extents, any rank is accepted."""

    dtype: DType
    extents: tuple[int | Dim | Dynamic, ...] | None

    @classmethod
    def parse(cls, key: Any) -> TensorType:
        dtype, *extents = key if isinstance(key, tuple) else (key,)
        if len(extents) == 1 and isinstance(extents[0], tuple):
            return cls(as_dtype(dtype), tuple(map(_parse_extent, extents[0])))
        return cls(as_dtype(dtype), tuple(map(_parse_extent, extents)) or None)

    def __repr__(self) -> str:
        return f"Tensor[{', '.join(map(repr, (self.dtype, *(self.extents or ()))))}]"


@dataclass(frozen=True)
class PointerAnnotation(Annotation):
    """What `Pointer[dtype]` gives."""

    dtype: DType | None

    def __repr__(self) -> str:
        return f"Pointer[{self.dtype}]" if self.dtype else "Pointer"


def _parse_extent(extent: Any) -> int | Dim | Dynamic:
    if isinstance(extent, Dim | Dynamic):
        return extent
    if hasattr(extent, "__index__") and extent >= 0:
        return int(extent)
    raise TypeError(f"An extent in Tensor[...] is a whole number, a gw.Dim or gw.DYNAMIC, not {extent!r}.")


@dataclass(frozen=True)
class Static(Annotation):
    """`Static[int]` marks a parameter whose value is known while compiling. Each value compiles once."""

    kind: Any = object

    def __class_getitem__(cls, kind: Any) -> Static:
        return cls(kind)


CompiledIn: Any = Static  # For the library's kernels: a type checker lets any value through it.
