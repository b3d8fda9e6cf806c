"""The gradients of operations on tiles, which are operations on tiles too."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gridwork.core.dtypes import bf16, f16, f32, i64, u32, u64
from gridwork.core.errors import CompileError
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.values import scalar
from gridwork.ir.nodes import LOCAL, SHARED, Op, PointerType, TileType, Value, used_by
from gridwork.lang.numbers.conversion import bitcast, cast, select, value_of
from gridwork.lib.autodiff.analyses.memory import ADD, READ
from gridwork.lib.autodiff.emitting import exchange, gradient_type, pure, zero
from gridwork.lib.scopes import block
from gridwork.lib.tiles.bodies import Body, captured_by, number_from, parts_of, trace
from gridwork.lib.tiles.build import elements, reductions
from gridwork.lib.tiles.build.elements import apply, astype, compute, concatenate, permute, reshape, sliced
from gridwork.lib.tiles.views import Broadcast, Permute, Reshape
from gridwork.lib.tiles.windows import Window, moved_type, window_of

if TYPE_CHECKING:
    from gridwork.lib.autodiff.reverse import Reverse

Pairs = Iterator[tuple[Value, Value | None]]


def reverse(sweep: Reverse, op: Op, seeds: list[Any]) -> Pairs:
    yield from _RULES[op.name](sweep, op, seeds)


# Memory.


def _shadow_window(sweep: Reverse, op: Op) -> Window:
    window, type = window_of(op), moved_type(op)
    shadow = sweep.shadows[window.pointer]
    return window._replace(
        pointer=shadow.pointer,
        offset=shadow.place(window.offset, type.dtype),
        strides=[pure("mul", stride, shadow.factor(type.dtype)) for stride in window.strides],
    )


def _on_shadow(sweep: Reverse, op: Op, stored: Value | None = None, adds: bool = False) -> Any:
    """Load or store the gradients of the elements that `op` moves."""
    window, type = _shadow_window(sweep, op), moved_type(op)
    if stored is None:
        return elements.emit(
            "tile_load", type.scope, window.operands, [gradient_type(type)], is_checked=False, **window.attrs
        ).result
    return elements.emit("tile_store", type.scope, [stored, *window.operands], [], adds=adds, **window.attrs)


def _load(sweep: Reverse, op: Op, seeds: list[Any]) -> Pairs:
    if op.result.type.dtype.is_complex:
        raise CompileError("The gradient of a loaded tile must be real. Load the two parts by themselves.", op.location)
    _on_shadow(sweep, op, seeds[0], adds=True)
    yield from ()


def _store(sweep: Reverse, op: Op, seeds: list[Any]) -> Pairs:
    window, type = _shadow_window(sweep, op), gradient_type(moved_type(op))
    is_own = window.pointer.type is LOCAL or (window.pointer.type is SHARED and type.scope is block)
    if not (op.attrs["adds"] or (is_own and window.rows is None)):
        yield op.operands[0], _taken(window, type)
        return
    yield op.operands[0], _on_shadow(sweep, op)
    if not op.attrs["adds"]:
        _on_shadow(sweep, op, zero(type))


def _taken(window: Window, type: TileType) -> Value:
    """Leave zeros, and give what was there. Of scopes that stored the same element, one gets its gradient."""

    def take(*numbers: Any) -> Any:
        place, is_inside = window.offset, window.valid
        for number, corner, extent, stride in zip(numbers, window.corner, window.extents, window.strides, strict=False):
            index = pure("add", value_of(number, i64), corner)
            place = pure("add", place, pure("mul", index, stride))
            is_inside = pure("and", is_inside, pure("inrange", index, extent))
        is_inside = pure("and", is_inside, numbers[-1].value) if window.mask else is_inside
        real, count = type.dtype.real, 1 + type.dtype.is_complex
        places = [pure("add", pure("mul", place, count), part) for part in range(count)]
        parts = [pure("select", is_inside, exchange(window.pointer, x, zero(real), is_inside), 0) for x in places]
        return number_from(iter(parts), type.dtype)

    indices = [elements.index_along(type.scope, type.shape, axis) for axis in range(len(type.shape))]
    return compute(
        take, *[window.rows] * bool(window.rows), *indices[bool(window.rows) :], *filter(None, [window.mask]), like=type
    )


# Functions of elements.


def _pulled(sweep: Reverse, body: Body, owner: Op, numbers: Sequence[Any], seeds: Sequence[Any], wanted: Any) -> Any:
    """The gradients of `wanted`, given those of what `body` gives for `numbers`. Each of these is a list of values."""
    given = [part for pair in zip(numbers, body.parameter_types, strict=True) for part in parts_of(*pair)]
    mapping = dict(zip(body.parameters + body.captured, given + captured_by(owner), strict=True))
    parts = [part for seed in seeds for part in seed.parts]
    found = sweep.pull_back(body.ops, body.results, mapping, parts, [mapping[value] for value in wanted], sweep.shadows)
    return [found.get(mapping[value]) for value in wanted]


def _mapped(function: Any, tiles: list[Value], like: TileType) -> Value:
    """As `compute`, but of only the tiles that turn out to be needed, so that the others need not be kept."""
    body = trace("A gradient", lambda *numbers: [function(*numbers)], [tile.type.dtype for tile in tiles])
    used, parameters = set(used_by(body.ops, body.results)), iter(body.parameters)
    columns = [(tile, [next(parameters) for _ in range(1 + tile.type.dtype.is_complex)]) for tile in tiles]
    columns = [(tile, parts) for tile, parts in columns if not used.isdisjoint(parts)]
    if not body.ops and len(columns) == 1 and columns[0][1] == body.results:
        return columns[0][0]
    body.parameter_types = [tile.type.dtype for tile, _ in columns]
    body.parameters = [part for _, parts in columns for part in parts]
    type, name = TileType(like.shape, body.result_types[0], like.scope), "tile_each" if body.has_effects else "tile_map"
    return elements.with_body(name, [tile for tile, _ in columns], body, [type])[0]


def _map(sweep: Reverse, op: Op, seeds: list[Any]) -> Pairs:
    body, accesses = op.attrs["body"], sweep.accesses.of.get(op, [])
    tiles, parameters = op.operands[: len(body.parameter_types)], iter(body.parameters)
    sweep.expect_unchanged(op, "For its gradient, a function of a tile's elements")
    if any(access.kind not in (READ, ADD) and sweep.is_active(access) for access in accesses):
        raise CompileError(
            "For its gradient, a function of a tile's elements may write only by `gw.atomic.add`. Use `scope.store`, "
            "to a view with plain strides.",
            op.location,
        )

    def gradient_of(wanted: list[Value], dtype: Any) -> Value:
        def of_elements(*numbers: Any) -> Any:
            found = _pulled(sweep, body, op, numbers[: len(tiles)], numbers[len(tiles) :], wanted)
            return dtype is None or number_from(iter([part or zero(dtype.real) for part in found]), dtype)

        return _mapped(of_elements, [*tiles, *filter(None, seeds)], op.result.type)

    for tile in tiles:
        parts = [next(parameters) for _ in range(1 + tile.type.dtype.is_complex)]
        if any(part in sweep.activity for part in parts):
            yield tile, gradient_of(parts, gradient_type(tile.type.dtype))
    outer = {value: own for own, value in zip(body.captured, captured_by(op), strict=True) if value in sweep.activity}
    for value, own in outer.items():
        if not isinstance(value.type, PointerType):
            total = reductions.reduce("sum", gradient_of([own], gradient_type(value.type)), None, False)
            yield value, call(_for_one_thread, op.result.type.scope, total).value
    if read := [outer[access.root] for access in accesses if access.kind == READ and access.root in outer]:
        gradient_of(read, None)


def _for_one_thread(scope: Any, gradient: Any) -> Any:
    """Every thread gave the same number, so it is enough for one to take its gradient."""
    return select(scope.rank == 0, gradient, 0)


def _item(sweep: Reverse, op: Op, seeds: list[Any]) -> Pairs:
    type = gradient_type(op.operands[0].type)
    total = call(type.scope.sum, number_from(iter([seed or zero(type.dtype.real) for seed in seeds]), type.dtype))
    yield op.operands[0], compute(lambda: total, like=type)


# Views.


def _along(tile: Value, axis: int, span: range) -> Value:
    return sliced(tile, *map(range, tile.type.shape[:axis]), span)


def _flipped(tile: Value, axis: int) -> Value:
    return _along(tile, axis, range(tile.type.shape[axis])[::-1])


def _filled(like: Value, shape: Sequence[int], number: Any = 0) -> Value:
    return compute(lambda: cast(like.type.dtype, number), like=TileType(tuple(shape), like.type.dtype, like.type.scope))


def _padded(tile: Value, axis: int, before: int, after: int, number: Any = 0) -> Value:
    shape = tile.type.shape
    ends = [[_filled(tile, (*shape[:axis], n, *shape[axis + 1 :]), number)] if n else [] for n in (before, after)]
    return concatenate([*ends[0], tile, *ends[1]], axis) if before or after else tile


def _spread(tile: Value, axis: int, span: range, extent: int) -> Value:
    """The tile of that extent whose elements in `span` are those of `tile`, and whose others are zero."""
    if span.step < 0:
        tile, span = _flipped(tile, axis), span[::-1]
    if span.step > 1 and len(span) > 1:
        front, back = tile.type.shape[:axis], tile.type.shape[axis + 1 :]
        gaps = _padded(reshape(tile, (*front, len(span), 1, *back)), axis + 1, 0, span.step - 1)
        tile = _along(reshape(gaps, (*front, -1, *back)), axis, range(span[-1] - span[0] + 1))
    return _padded(tile, axis, span[0], extent - span[-1] - 1)


def _view(sweep: Reverse, op: Op, seeds: list[Any]) -> Pairs:
    view, gradient, shape = op.attrs["view"], seeds[0], op.operands[0].type.shape
    if isinstance(view, Broadcast):
        own = (1,) * (len(gradient.type.shape) - len(shape)) + shape
        axes = tuple(axis for axis, extent in enumerate(gradient.type.shape) if extent != own[axis])
        gradient = reductions.reduce("sum", gradient, axes, True)
    elif isinstance(view, Permute):
        gradient = permute(gradient, [view.axes.index(axis) for axis in range(len(shape))])
    elif not isinstance(view, Reshape):
        for axis, span in enumerate(view.ranges):
            gradient = _spread(gradient, axis, span, shape[axis])
    yield op.operands[0], reshape(gradient, shape)


def _concatenate(sweep: Reverse, op: Op, seeds: list[Any]) -> Pairs:
    axis, start = op.attrs["axis"], 0
    for tile in op.operands:
        yield tile, _along(seeds[0], axis, range(start, start := start + tile.type.shape[axis]))


# Products, reductions, scans and sorts.


def _dot(sweep: Reverse, op: Op, seeds: list[Any]) -> Pairs:
    def product(a: Value, b: Value, other: Value) -> Value:
        """On tensor cores if the forward one was. `f16` has too little range for a gradient, so `tf32` serves."""
        dtypes = {tile.type.dtype for tile in op.operands}
        is_narrow = all(dtype.is_float and dtype.bits < 32 for dtype in dtypes)
        dtype = bf16 if is_narrow and f16 not in dtypes else seeds[0].type.dtype
        precision = "tf32" if is_narrow and dtype is f32 else op.attrs["precision"]
        type = TileType((a.type.shape[0], b.type.shape[1]), seeds[0].type.dtype, a.type.scope)
        result = elements.emit(
            "tile_dot", type.scope, [astype(a, dtype), astype(b, dtype)], [type], precision=precision
        ).result
        result = apply(np.real, result) if type.dtype.is_complex and not other.type.dtype.is_complex else result
        return astype(result, gradient_type(other.type.dtype))

    def adjoint(tile: Value) -> Value:
        return permute(apply(np.conjugate, tile) if tile.type.dtype.is_complex else tile, (1, 0))

    a, b = op.operands
    if a in sweep.activity:
        yield a, product(seeds[0], adjoint(b), a)
    if b in sweep.activity:
        yield b, product(adjoint(a), seeds[0], b)


def _reduce(sweep: Reverse, op: Op, seeds: list[Any]) -> Pairs:
    (x, *_), kind, axes, gradient = op.operands, op.attrs["kind"], op.attrs["axes"], seeds[0]
    if kind in ("sum", "mean"):
        yield x, elements.broadcast(gradient, x.type.shape)
    elif kind == "prod":
        rest = reductions.reduce("prod", apply(_one_for_zero, x), axes, True)
        zeros = reductions.reduce("sum", apply(operator.eq, x, 0), axes, True)
        yield x, apply(_share_of_product, gradient, x, rest, zeros)
    else:
        wins = apply(_wins, x, op.results[0], gradient.type.dtype)
        yield x, apply(_share_of_extreme, gradient, wins, reductions.reduce("sum", wins, axes, True))


def _one_for_zero(x: Any) -> Any:
    return select(x == 0, 1, x)


def _share_of_product(gradient: Any, x: Any, rest: Any, zeros: Any) -> Any:
    return select(zeros == int(x == 0), gradient * (rest / _one_for_zero(x)).conjugate(), 0)


def _wins(x: Any, extreme: Any, dtype: Any) -> Any:
    return dtype((x == extreme) | (x != x))


def _share_of_extreme(gradient: Any, wins: Any, winners: Any) -> Any:
    return select(wins != 0, gradient / winners, 0)


def _scan(sweep: Reverse, op: Op, seeds: list[Any]) -> Pairs:
    """With `y[i] = op(y[i - 1], x[i])`, the gradients of `y` obey a linear recurrence, which is a scan of matrices."""
    body, axis, count = op.attrs["body"], op.attrs["axis"], len(op.results)
    if any(tile.type.dtype.is_complex for tile in op.results):
        raise CompileError("The gradient of a scan must be real. Scan the two parts as a tuple.", op.location)
    xs, length = op.operands[:count], op.results[0].type.shape[axis]
    live = [at for at, tile in enumerate(op.results) if tile.type.dtype.is_float]
    given = [seeds[at] or zero(gradient_type(op.results[at].type)) for at in live]
    if length > 1 and [inner.name for inner in body.ops] == ["add"] and set(body.ops[0].operands) == {*body.parameters}:
        given = [_flipped(reductions.cumsum(_flipped(given[0], axis), axis), axis)]
    elif length > 1:
        steps = [
            *(_along(y, axis, range(length - 1)) for y in op.results),
            *(_along(x, axis, range(1, length)) for x in xs),
        ]

        def slope(result: int, parameter: int) -> Value:
            dtype = gradient_type(op.results[parameter % count].type.dtype)

            def of_elements(*numbers: Any) -> Any:
                ones = [cast(gradient_type(y.type.dtype), int(at == result)) for at, y in enumerate(op.results)]
                return scalar(_pulled(sweep, body, op, numbers, ones, [body.parameters[parameter]])[0] or zero(dtype))

            return _mapped(of_elements, steps, steps[0].type)

        matrix = [_padded(slope(j, i), axis, 0, 1) for i in live for j in live]
        scanned = reductions.scan([_flipped(tile, axis) for tile in (*matrix, *given)], _compose, axis)
        totals = [_flipped(tile, axis) for tile in scanned[len(matrix) :]]
        given = [
            apply(_inner, *totals, *(_padded(slope(j, count + i), axis, 1, 0, int(i == j)) for j in live)) for i in live
        ]
    yield from ((xs[at], astype(tile, gradient_type(xs[at].type.dtype))) for at, tile in zip(live, given, strict=True))


def _compose(first: Any, second: Any) -> list[Any]:
    """Of two maps `v -> matrix @ v + offset`, each given as the matrix's rows and then the offset."""
    size = math.isqrt(len(first))
    rows = [second[row * size : (row + 1) * size] for row in range(size)]
    matrix = [call(_inner, *row, *first[column : size * size : size]) for row in rows for column in range(size)]
    return matrix + [call(_inner, *row, *first[-size:]) + x for row, x in zip(rows, second[-size:], strict=True)]


def _inner(*numbers: Any) -> Any:
    half = len(numbers) // 2
    return sum([a * b for a, b in zip(numbers[:half], numbers[half:], strict=True)])


def _sort(sweep: Reverse, op: Op, seeds: list[Any]) -> Pairs:
    """Each 32 bits of the gradient are sorted back, behind the place that they came from."""
    dtype, words = seeds[0].type.dtype, []
    for shift in range(0, dtype.bits, 32):
        words.append(reductions.sort(apply(_packed, op.results[1], seeds[0], shift), op.attrs["axis"])[0])
    yield op.operands[0], apply(_unpacked, dtype, *words)


def _packed(place: Any, gradient: Any, shift: int) -> Any:
    return u64(place) << 32 | u64(u32(bitcast(gradient, gradient.dtype.unsigned) >> shift))


def _unpacked(dtype: Any, low: Any, high: Any = None) -> Any:
    return bitcast(u32(low) if high is None else high << 32 | u64(u32(low)), dtype)


_RULES = {
    "tile_load": _load,
    "tile_store": _store,
    "tile_map": _map,
    "tile_each": _map,
    "tile_item": _item,
    "tile_view": _view,
    "tile_concatenate": _concatenate,
    "tile_dot": _dot,
    "tile_reduce": _reduce,
    "tile_scan": _scan,
    "tile_sort": _sort,
}
