"""A mypy plugin for annotations that are values, such as `gw.Tensor[gw.f32, N, 3]`, `gw.Static[int]` and `gw.i32`."""

from __future__ import annotations

from collections.abc import Callable

from mypy.plugin import AnalyzeTypeContext, Plugin
from mypy.types import AnyType, Type, TypeOfAny

from gridwork.core import dtypes
from gridwork.core.tensor import annotations as tensor_annotations
from gridwork.core.tensor import pointer, tensor

_CLASSES = (f"{tensor.__name__}.Tensor", f"{pointer.__name__}.Pointer")
_STATIC = f"{tensor_annotations.__name__}.Static"
_TILE = "gridwork.lib.tiles.build.tile.Tile"
_ELEMENT_TYPES = {
    f"{dtypes.__name__}.{name}" for name, value in vars(dtypes).items() if isinstance(value, dtypes.DType)
}


def _as_its_argument(context: AnalyzeTypeContext) -> Type:
    return context.api.analyze_type(context.type.args[0]) if context.type.args else AnyType(TypeOfAny.special_form)


class _Annotations(Plugin):
    def get_type_analyze_hook(self, fullname: str) -> Callable[[AnalyzeTypeContext], Type] | None:
        if fullname in _CLASSES:  # The element type and the extents are checked at launch.
            return lambda context: context.api.named_type(fullname, [])
        # A number of an element type takes any number, and mixes with any, so it is `Any`, as is a bare `Static`.
        # So is a tile, which goes through NumPy's functions, whose types know only of arrays.
        return _as_its_argument if fullname in (_STATIC, _TILE) or fullname in _ELEMENT_TYPES else None


def plugin(version: str) -> type[Plugin]:
    return _Annotations
