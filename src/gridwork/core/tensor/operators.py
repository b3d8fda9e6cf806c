"""A tensor's arithmetic. What it does is up to the tensor's memory: a launch on the host, or the thread's own work."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gridwork.core.layout.symbolic import Symbolic, equal
from gridwork.core.structs import as_dtype
from gridwork.core.tensor.methods import expect_row_major

IN_CPYTHON = True  # Kernels have CPython run this module's code, and do not compile it.

Function = Callable[..., Any]


def _elementwise(function: Function, reflected: bool = False, in_place: bool = False) -> Any:
    def method(self: Any, other: Any) -> Any:
        kind = type(other)
        if not (kind is type(self) or kind is float or kind is int or self._accepts(other)):
            return NotImplemented
        operands = (other, self) if reflected else (self, other)
        return self._storage.operations.apply(function, operands, self if in_place else None)

    return method


def _unary(function: Function) -> Any:
    return lambda self: self._storage.operations.apply(function, (self,), None)


def _three_ways(function: Function) -> tuple[Any, Any, Any]:
    return _elementwise(function), _elementwise(function, reflected=True), _elementwise(function, in_place=True)


def _reduction(name: str, meaning: str) -> Any:
    def typed(self: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        if dtype is None:
            return plain(self, axis, out, keepdims)
        return self._storage.operations.function(name, self, axis, dtype, out, keepdims)

    def plain(self: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        if out is None:
            return self._storage.operations.reduce(self, name, axis, keepdims)
        return self._storage.operations.function(name, self, axis, out=out, keepdims=keepdims)

    method = typed if name in ("sum", "prod", "mean") else plain
    method.__name__, method.__doc__ = name, f"{meaning}: of all elements, or along `axis`."
    method.__qualname__ = f"Tensor.{name}"
    return method


class TensorOperators:
    __slots__ = ()
    _storage: Any

    def _accepts(self, operand: Any) -> bool:
        return isinstance(operand, numbers.Number | Symbolic | np.generic | np.ndarray | tuple | list) or any(
            hasattr(type(operand), protocol) for protocol in ("__dlpack__", "__cuda_array_interface__")
        )

    __add__, __radd__, __iadd__ = _three_ways(operator.add)
    __sub__, __rsub__, __isub__ = _three_ways(operator.sub)
    __mul__, __rmul__, __imul__ = _three_ways(operator.mul)
    __truediv__, __rtruediv__, __itruediv__ = _three_ways(operator.truediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _three_ways(operator.floordiv)
    __mod__, __rmod__, __imod__ = _three_ways(operator.mod)
    __pow__, __rpow__, __ipow__ = _three_ways(operator.pow)
    __and__, __rand__, __iand__ = _three_ways(operator.and_)
    __or__, __ror__, __ior__ = _three_ways(operator.or_)
    __xor__, __rxor__, __ixor__ = _three_ways(operator.xor)
    __lshift__, __rlshift__, __ilshift__ = _three_ways(operator.lshift)
    __rshift__, __rrshift__, __irshift__ = _three_ways(operator.rshift)
    __eq__, __ne__ = _elementwise(operator.eq), _elementwise(operator.ne)
    __lt__, __le__ = _elementwise(operator.lt), _elementwise(operator.le)
    __gt__, __ge__ = _elementwise(operator.gt), _elementwise(operator.ge)
    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __invert__, __abs__ = _unary(operator.invert), _unary(operator.abs)
    __hash__ = object.__hash__

    sum = _reduction("sum", "The sum, accumulated in at least 32 bits")
    prod = _reduction("prod", "The product, accumulated in at least 32 bits")
    mean = _reduction("mean", "The mean")
    min = _reduction("min", "The least, or NaN if there is one")
    max = _reduction("max", "The greatest, or NaN if there is one")
    argmin = _reduction("argmin", "The row-major index of the first that is least")
    argmax = _reduction("argmax", "The row-major index of the first that is greatest")
    any = _reduction("any", "Whether any is true")
    all = _reduction("all", "Whether each is true")

    def astype(self: Any, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True) -> Any:
        """The elements converted to another type. Without `copy`, it is this tensor if that has the type."""
        expect_row_major(order)
        dtype = as_dtype(dtype)
        if casting != "unsafe" and not np.can_cast(self.dtype.dtype, dtype.dtype, casting):
            raise TypeError(f"{self.dtype} cannot be cast to {dtype} by the rule {casting!r}.")
        return self if dtype is self.dtype and not copy else self._storage.operations.apply(dtype, (self,), None)

    def __matmul__(self, other: Any) -> Any:
        return self._storage.operations.matmul(self, other) if self._accepts(other) else NotImplemented

    def __rmatmul__(self, other: Any) -> Any:
        return self._storage.operations.matmul(other, self) if self._accepts(other) else NotImplemented

    def __imatmul__(self: Any, other: Any) -> Any:
        if (product := self.__matmul__(other)) is NotImplemented:
            return product
        shape: Any = getattr(product, "shape", ())
        keeps_shape = len(shape) == self.ndim and equal(shape[-1], self.shape[-1])
        out = self._required(keeps_shape, "`@=` needs a square matrix on its right. Write `a = a @ b`.")
        self._storage.operations.apply(operator.pos, (product,), out)
        return self

    def __bool__(self) -> bool:
        return bool(self._storage.operations.item(self))

    def __int__(self) -> int:
        return int(self._storage.operations.item(self))

    def __float__(self) -> float:
        return float(self._storage.operations.item(self))

    def __complex__(self) -> complex:
        return complex(self._storage.operations.item(self))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = None, **options: Any) -> Any:
        out = out[0] if isinstance(out, tuple) else out
        if not all(map(self._accepts, operands)):
            return NotImplemented
        if ufunc is np.matmul and method == "__call__" and out is None and not options:
            return self._storage.operations.matmul(*operands)
        if method != "__call__" or ufunc.nout != 1 or ufunc.signature or options:
            raise TypeError(
                f"On tensors, a ufunc has one result, is called directly, and takes only `out=`, but this use of "
                f"`{ufunc.__name__}` is not like that. On the host, call `.numpy()` first."
            )
        return self._storage.operations.apply(ufunc, operands, out)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._storage.operations.numpy_function(function, args, kwargs)
