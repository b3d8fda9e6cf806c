"""`gw.Tile`, and the functions that take tiles."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gridwork.core.aliases import DTypeLike, Operator
from gridwork.core.dtypes import DType
from gridwork.core.layout.layout import spread
from gridwork.core.structs import as_dtype
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend import registry
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.values import NUMBERS, TileValue, describe
from gridwork.ir.nodes import TileType, Value
from gridwork.lang.numbers.conversion import cast
from gridwork.lang.vectors.operands import for_tiles
from gridwork.lib.tiles.build import elements, products, reductions
from gridwork.lib.tiles.build.elements import expect_tile, unwrapped

IN_CPYTHON = True  # Kernels have CPython run this module's code, and do not compile it.


def wrapped(value: Any) -> Any:
    return Tile(value) if isinstance(value, Value) else value


def _operand(operand: Any) -> Any:
    if isinstance(found := unwrapped(operand), Tensor | tuple | list):
        raise TypeError(f"A tile goes with tiles and numbers, not {describe(operand)}. Load it with `scope.load`.")
    return found


def _binary(function: Callable[..., Any], is_reflected: bool = False) -> Any:
    def method(self: Tile, other: Any) -> Any:
        if not isinstance(other, (Tile, Tensor, *NUMBERS)):
            return NotImplemented
        return self._apply(function, (other, self) if is_reflected else (self, other))

    return method


def _both_ways(function: Callable[..., Any]) -> tuple[Any, Any]:
    return _binary(function), _binary(function, is_reflected=True)


def _unary(function: Callable[..., Any]) -> Any:
    return lambda self: self._apply(function, (self,))


def _reduction(name: str, meaning: str) -> Any:
    def method(self: Tile, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False) -> Any:
        return wrapped(reductions.reduce(name, self._value, axis, keepdims))

    method.__name__, method.__doc__ = name, f"{meaning}: along `axis`, or of all elements, as a number."
    return method


class Tile(TileValue):
    """An immutable array of static shape that a scope's threads hold together. `scope.load` makes one."""

    def __init__(self, value: Value) -> None:
        if not isinstance(value, Value):
            raise TypeError(
                "A tile is made in a kernel, by `scope.load`, `scope.zeros`, `scope.full` or `scope.arange`."
            )
        super().__init__(value)

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis, known while compiling."""
        return self._value.type.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._value.type.dtype

    @property
    def ndim(self) -> int:
        """How many axes there are."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """How many elements there are."""
        return int(np.prod(self.shape))

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<tile {self._value.type}>"

    def __bool__(self) -> bool:
        raise TypeError("A tile is neither true nor false. Use `np.where`, `.any()` or `.all()`.")

    def __iter__(self) -> Any:
        return tuple(self[index] for index in range(len(self)))

    # Element by element.

    def _apply(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Tile:
        return Tile(elements.apply(function, *map(_operand, operands)))

    def map(self, function: Callable[..., Any], *others: Any) -> Tile:
        """`function` of each element, and of those of `others`, which broadcast. It may read memory."""
        return Tile(elements.apply(function, self._value, *map(unwrapped, others)))

    def astype(self, dtype: DTypeLike) -> Tile:
        """Each element, cast."""
        return Tile(elements.astype(self._value, as_dtype(dtype)))

    @property
    def real(self) -> Tile:
        """The real part of each element."""
        return self._apply(getattr, (self, "real"))

    @property
    def imag(self) -> Tile:
        """The imaginary part of each element."""
        return self._apply(getattr, (self, "imag"))

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __eq__, __ne__, __lt__ = _binary(operator.eq), _binary(operator.ne), _binary(operator.lt)
    __le__, __gt__, __ge__ = _binary(operator.le), _binary(operator.gt), _binary(operator.ge)
    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __invert__, __abs__ = _unary(operator.invert), _unary(abs)
    __hash__ = object.__hash__

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Tile:
        dtype = options.pop("dtype", None)
        if options or len(operands) != ufunc.nin or ufunc.nout != 1:
            raise TypeError(
                f"On tiles, a ufunc has one result, and no option but `dtype`. `np.{ufunc.__name__}` here does not."
            )
        return Tile(elements.compute(lambda *numbers: call(ufunc, *numbers, dtype=dtype), *map(_operand, operands)))

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tile:
        operands = map(_operand, args)
        if function is np.where and len(args) == 3:
            return Tile(elements.where(*operands))
        return Tile(elements.compute(lambda *numbers: call(function, *numbers, **kwargs), *operands))

    # Along axes.

    sum, prod = _reduction("sum", "The sum, in at least 32 bits"), _reduction("prod", "The product")
    max, min = _reduction("max", "The greatest, or NaN"), _reduction("min", "The least, or NaN")
    argmax = _reduction("argmax", "The index of the first greatest")
    argmin = _reduction("argmin", "The index of the first least")
    any, all = _reduction("any", "Whether any is true"), _reduction("all", "Whether all are true")
    mean = _reduction("mean", "The mean")

    def cumsum(self, axis: int | None = None) -> Tile:
        """The running sums along `axis`, or of all elements in row-major order."""
        return Tile(reductions.cumsum(self._value, axis))

    def scan(self, op: Operator, axis: int = -1) -> Tile:
        """Each element combined with those before it along `axis`. `op` must be associative."""
        return Tile(reductions.scan([self._value], lambda a, b: [call(op, a[0], b[0])], axis)[0])

    def __matmul__(self, other: Any) -> Any:
        return wrapped(products.dot(self._value, expect_tile(other, "`@`"), None, None))

    # Views.

    @property
    def T(self) -> Tile:
        """The tile with its axes in reverse order."""
        return self.permute(*reversed(range(self.ndim)))

    def permute(self, *axes: Any) -> Tile:
        """The tile whose i-th axis is this one's `axes[i]`."""
        return Tile(elements.permute(self._value, spread(axes)))

    def reshape(self, *shape: Any) -> Tile:
        """The same elements in row-major order, in a new shape. One extent may be -1."""
        return Tile(elements.reshape(self._value, spread(shape)))

    def __getitem__(self, key: Any) -> Any:
        return wrapped(elements.subscript(self._value, key))

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("A tile cannot be changed. Make a new one, with `np.where` or `np.concatenate`.")


def scan(tiles: tuple[Tile, ...], op: Operator, axis: int = -1) -> tuple[Tile, ...]:
    """Scan tiles together. `op` takes two tuples with a number for each tile, gives a third, and is associative."""
    values = _tiles_in(tiles, "`gw.scan`")
    return tuple(map(Tile, reductions.scan(values, lambda a, b: call(op, a, b), axis)))


def _tiles_in(tiles: Any, what: str) -> list[Value]:
    if not isinstance(tiles, tuple | list) or not tiles:
        raise TypeError(f"{what} takes a tuple of tiles, not {describe(tiles)}.")
    return [expect_tile(tile, what) for tile in tiles]


@for_tiles(np.stack)
def _stack(arrays: Any, axis: int = 0) -> Tile:
    return Tile(elements.stack(_tiles_in(arrays, "`np.stack`"), axis))


@for_tiles(np.concatenate)
def _concatenate(arrays: Any, axis: int = 0) -> Tile:
    return Tile(elements.concatenate(_tiles_in(arrays, "`np.concatenate`"), axis))


@for_tiles(np.sort)
def _sort(a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tile:
    return Tile(reductions.sort(expect_tile(a, "`np.sort`"), axis)[0])


@for_tiles(np.argsort)
def _argsort(a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tile:
    return Tile(reductions.sort(expect_tile(a, "`np.argsort`"), axis)[1])


@for_tiles(np.cumsum)
def _cumsum(a: Any, axis: int | None = None) -> Tile:
    return Tile(reductions.cumsum(expect_tile(a, "`np.cumsum`"), axis))


@for_tiles(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any) -> Tile:
    return Tile(elements.broadcast(expect_tile(array, "`np.broadcast_to`"), elements.static_shape(shape)))


def _converted(type: TileType, item: Any) -> Value:
    if isinstance(item, Tile):
        return elements.astype(item._value, type.dtype)
    return elements.compute(lambda: cast(type.dtype, item), like=type)


registry.make_tile, registry.convert_to_tile = Tile, _converted
registry.expect_together = lambda scope: call(scope._note, waits=True, shares_among="thread")
