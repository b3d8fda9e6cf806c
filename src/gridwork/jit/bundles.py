"""Arguments that are more than an address, a shape and strides. Each is passed as its parts, and rebuilt."""

from __future__ import annotations

from typing import Any, NamedTuple

from gridwork.core.errors import LaunchError
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import as_index
from gridwork.core.structs import StructType
from gridwork.core.tensor.annotations import PointerAnnotation, TensorType
from gridwork.core.tensor.pointer import Pointer
from gridwork.core.tensor.tensor import Tensor
from gridwork.core.tensor.zipped import Mapped
from gridwork.frontend.own_attributes import with_attributes
from gridwork.runtime import arrays


class Bundle(NamedTuple):
    """The kernel gets `rebuild(*parts)`."""

    rebuild: Any
    parts: tuple[Any, ...]


class Bundled:
    """An object that says for itself how it is passed."""

    def _bundle(self) -> Bundle:
        raise NotImplementedError


_BUNDLED = (Pointer, Mapped, Bundled)


def is_bundled(value: Any, annotation: Any) -> bool:
    return (isinstance(value, _BUNDLED) and (annotation is None or not isinstance(value, Bundled))) or isinstance(
        annotation, PointerAnnotation
    )


def bundle(name: str, value: Any, annotation: Any) -> Bundle:
    if isinstance(value, Bundled) and annotation is None:
        return value._bundle()
    if isinstance(value, Mapped) and not isinstance(annotation, PointerAnnotation):
        return _bundle_mapped(name, value, annotation)
    if annotation is not None and not isinstance(annotation, PointerAnnotation):
        raise LaunchError(
            f"The argument `{name}` must be {getattr(annotation, '__name__', annotation)}, not a pointer."
        )
    if not isinstance(value, Pointer):
        tensor = arrays.view_of(value, f"The argument `{name}`")
        if not tensor._parts and not (tensor.layout._is_dense() or tensor.T.layout._is_dense()):
            raise LaunchError(f"The argument `{name}` is a pointer, so it needs a contiguous array. Pass a copy.")
        value = tensor.ptr
    window = as_annotated(value._window, annotation)
    if annotation is not None and annotation.dtype is not None and annotation.dtype is not window.dtype:
        raise LaunchError(f"The argument `{name}` must be {annotation}, but it has type {window.dtype}.")
    return Bundle(rebuild_pointer, (window, value._position))


def rebuild_pointer(window: Tensor, position: Any) -> Pointer:
    return Pointer._make(window, as_index(position))


def rebuild_tuple(items: tuple[Any, ...], names: tuple[str, ...], *attributes: Any) -> tuple[Any, ...]:
    return with_attributes(items, dict(zip(names, attributes, strict=True)))


def _bundle_mapped(name: str, tensor: Mapped, annotation: Any) -> Bundle:
    if isinstance(annotation, TensorType):
        extents = tensor.shape if annotation.extents is None else annotation.extents
        is_wrong = any(
            isinstance(rule, int) and rule != size for rule, size in zip(extents, tensor.shape, strict=False)
        )
        if is_wrong or len(extents) != tensor.ndim or annotation.dtype is not tensor.dtype:
            raise LaunchError(
                f"The argument `{name}` must be {annotation}, but it has type {tensor.dtype} and shape {tensor.shape}."
            )
    elif annotation is not None and annotation is not Tensor:
        raise LaunchError(f"The argument `{name}` must be {getattr(annotation, '__name__', annotation)}, not a tensor.")
    views = None if tensor._is_whole else tuple((part.shape, part.strides, part._offset) for part in tensor._parts)
    return Bundle(_rebuild_mapped, (tensor._span(), tensor._mapping, views))


def _rebuild_mapped(storage: Tensor, mapping: Layout, views: Any) -> Tensor:
    whole = Mapped.over(storage._view(storage.layout, offset=-mapping._lowest_offset()), mapping)
    if views is None:
        return whole
    parts = (storage._view(Layout(shape, strides), offset=as_index(offset)) for shape, strides, offset in views)
    return whole._with_parts(tuple(parts))


def as_annotated(tensor: Tensor, annotation: Any) -> Tensor:
    """A structured array as the class that its parameter names, if their fields are the same."""
    wanted = getattr(annotation, "dtype", None)
    if isinstance(wanted, StructType) and tensor.dtype.kind == "V" and tensor.dtype.dtype == wanted.dtype:
        return Tensor._make(tensor._storage, wanted, tensor.layout, tensor._offset)
    return tensor
