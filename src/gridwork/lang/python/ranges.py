"""`range`, and the built-ins that make one sequence out of others."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gridwork.core.dtypes import bool_, i64
from gridwork.core.layout.symbolic import as_index, is_static, known, maximum, minimum, select
from gridwork.frontend import registry
from gridwork.frontend.evaluate import iteration
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.evaluate.generators import Generator, generator_of
from gridwork.frontend.flow import control
from gridwork.frontend.flow.control import LoopHints
from gridwork.frontend.registry import builtin, in_cpython, replaces
from gridwork.frontend.session import active
from gridwork.frontend.state import Cell, Variables
from gridwork.frontend.values import NUMBERS, Method, NegativeLiteral, Scalar, scalar, subject
from gridwork.ir.nodes import Value
from gridwork.lang.numbers.conversion import cast, expect_integer, value_of
from gridwork.lang.python.iterators import DIFFERENT_LENGTHS, Cursor, Zipped

_LARGEST_UNROLL_FACTOR = 1024
_STRIP_LENGTH = 128  # Iterations.


class StripMiner:
    """Builds counted loops that call `pause` after every `_STRIP_LENGTH` iterations, and after each inner loop."""

    def __init__(self, pause: Callable[[], Any]) -> None:
        self.pause, self.depth = pause, 0

    def __call__(self, bounds: list[Value], body: Callable[[Any], Any], hints: LoopHints, **attrs: Any) -> None:
        start, stop, step = (known(scalar(bound)) for bound in bounds)
        is_short = is_static(start, stop, step) and stop - start <= step * _STRIP_LENGTH

        def strip(first: Any, end: Any) -> None:
            self.depth += 1
            control.counted_loop([value_of(bound, i64) for bound in (first, end, step)], body, hints, **attrs)
            self.depth -= 1
            if self.depth or not is_short:
                self.pause()

        if is_short:
            strip(start, stop)
            return
        span = select((stop < 2**62) & (step < 2**40), step * _STRIP_LENGTH, step)  # So that no counter overflows.
        outer = [value_of(bound, i64) for bound in (start, stop, span)]
        control.counted_loop(outer, lambda first: strip(first, minimum(first + span, stop)), hints)


class Sequence(control.LoopSource):
    """Items that can be had by position."""

    width = 1  # How many sequences have been zipped to make it.

    def __init__(self, length: Any, item_at: Callable[[Any], Any]) -> None:
        self.length = length
        self.item_at = item_at

    def each(self, body: Callable[[Any], Any], hints: LoopHints, **attrs: Any) -> None:
        bounds = [value_of(bound, i64) for bound in (0, self.length, 1)]
        (hints.strip_miner or control.counted_loop)(bounds, lambda index: body(self.item_at(index)), hints, **attrs)

    def items(self, expected: int | None = None) -> list[Any]:
        count = known(self.length)
        if isinstance(count, Scalar):
            if expected is None:
                raise active().error(
                    "This needs a length known while compiling. Use a `for` loop, declare the size as "
                    "`gw.Static[int]`, or specialise on it with `gw.static(n)`."
                )
            active().require(value_of(count == expected, bool_), ValueError, f"Expected {expected} values to unpack")
            count = expected
        iteration.check_unrolled(count)
        return [self.item_at(cast(i64, index)) for index in range(count)]

    @in_cpython
    def __len__(self) -> Any:
        return self.length

    @in_cpython
    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            raise TypeError(f"{subject(self)} of run-time length cannot be sliced. Write the `range` that you need.")
        index = as_index(key) + self.length if isinstance(key, NegativeLiteral) else as_index(key)
        inside = active().builder.pure("inrange", value_of(index, i64), value_of(self.length, i64))
        active().require(inside, IndexError, "An index is out of bounds for a range")
        return self.item_at(cast(i64, select(scalar(inside), index, 0)))


class Range(Sequence):
    described_as = "range"

    def __init__(self, start: Any, stop: Any, step: Any) -> None:
        for bound in (start, stop, step):
            if isinstance(bound, int) and not i64.min <= bound <= i64.max:
                raise active().error("A range's bounds must fit in an i64. Use smaller ones, or a `while` loop.")
        self.start, self.stop, self.step = start, stop, step

    @property
    def length(self) -> Any:
        distance = select(self.step > 0, self.stop - self.start, self.start - self.stop)
        stride = maximum(select(self.step > 0, self.step, -self.step), 1)
        return known(select((distance > 0) & (self.step != 0), (distance - 1) // stride + 1, 0))

    def item_at(self, index: Any) -> Any:
        return cast(i64, self.start + index * self.step)

    def each(self, body: Callable[[Any], Any], hints: LoopHints, **attrs: Any) -> None:
        # The IR's loops only count up. Flipping every bit reverses the order, and cannot overflow.
        rises = self.step > 0

        def flip(number: Any) -> Any:
            return select(rises, number, -1 - number)

        stride = maximum(select(rises, self.step, -self.step), 1)
        start = flip(self.start)
        stop = select(self.step == 0, start, flip(self.stop))
        furthest = i64.max - (stride - 1)
        message = "A range ends too near the largest i64 for its step"
        active().require(value_of(stop <= furthest, bool_), OverflowError, message)
        bounds = [value_of(bound, i64) for bound in (start, minimum(stop, furthest), stride)]
        (hints.strip_miner or control.counted_loop)(bounds, lambda counter: body(flip(counter)), hints, **attrs)

    @in_cpython
    def __contains__(self, item: Any) -> Any:
        if not isinstance(item, NUMBERS):
            return False
        between = select(
            self.step > 0, (self.start <= item) & (item < self.stop), (self.stop < item) & (item <= self.start)
        )
        return between & ((item - self.start) % self.step == 0)


@builtin(range)
def make_range(*bounds: Any) -> Any:
    if not 1 <= len(bounds) <= 3:
        raise TypeError(f"`range` takes one to three arguments, not {len(bounds)}. Write `range(start, stop, step)`.")
    numbers = [as_index(int(bound) if isinstance(bound, bool) else bound, "A range's bound") for bound in bounds]
    start, stop, step = (*numbers, 1)[:3] if len(numbers) > 1 else (0, numbers[0], 1)
    if is_static(start, stop, step) and step:
        return range(start, stop, step)
    active().require(value_of(step != 0, bool_), ValueError, "A range's step is zero")
    return Range(start, stop, step)


def _join_range(parts: tuple[Any, ...]) -> Any:
    bounds = [as_index(part) for part in parts]
    return range(*bounds) if is_static(*bounds) and bounds[2] else Range(*bounds)


registry.composites[range] = registry.composites[Range] = registry.Composite(
    lambda span: (span.start, span.stop, span.step), _join_range, kind=range
)
registry.iterators[range] = lambda span: Range(span.start, span.stop, span.step)


class _Unrolled(control.LoopSource):
    def __init__(self, sequence: Sequence, factor: int) -> None:
        self.sequence = sequence
        self.factor = factor

    def each(self, body: Callable[[Any], Any], hints: LoopHints) -> None:
        self.sequence.each(body, hints, unroll=self.factor)

    def items(self, expected: int | None = None) -> list[Any]:
        return self.sequence.items(expected)


@in_cpython
def unroll(iterable: Any, by: int | None = None) -> Any:
    """Unroll a loop over `iterable`: fully, or `by` iterations at a time, in which case its length may vary."""
    if by is None:
        return tuple(iteration.items_of(iterable))
    factor, source = known(by), iteration.as_source(iterable)
    if type(factor) is not int or not 1 <= factor <= _LARGEST_UNROLL_FACTOR:
        raise ValueError(f"`by` must be an integer from 1 to {_LARGEST_UNROLL_FACTOR}, known while compiling. Try 4.")
    return _Unrolled(source, factor) if isinstance(source, Sequence) else iterable


class _Changing(control.LoopSource):
    def __init__(self, iterable: Any, fields: list[Cell]) -> None:
        self.iterable = iterable
        self.fields = fields

    def each(self, body: Callable[[Any], Any], hints: LoopHints) -> None:
        iteration.for_each(self.iterable, body, hints._replace(fields=self.fields))


@in_cpython
def changing(fields: Any, iterable: Any) -> Any:
    """`iterable`, for a loop that changes these (object, name) pairs. To find that out would take one more pass."""
    return _Changing(iterable, [Cell(owner, name) for owner, name in fields])


def as_sequence(iterable: Any) -> Sequence | None:
    source = iteration.as_source(iterable)
    source = source.sequence if isinstance(source, _Unrolled) else source
    return source if isinstance(source, Sequence) else None


@builtin(zip)
def _zip(*iterables: Any, strict: bool = False) -> Any:
    iterables = tuple(map(iteration.started, iterables))
    if any(map(iteration.runs_statements, iterables)):
        return _zip_stepwise(iterables, strict)
    sequences = [as_sequence(iterable) for iterable in iterables]
    pairs = zip(iterables, sequences, strict=True)
    lists = [iteration.items_of(iterable) if sequence is None else None for iterable, sequence in pairs]
    parts = [
        Sequence(len(items), items.__getitem__) if items is not None else sequence
        for items, sequence in zip(lists, sequences, strict=True)
    ]
    lengths = [part.length for part in parts if part is not None]
    for length in lengths[1:] if strict else ():
        active().require(value_of(length == lengths[0], bool_), ValueError, DIFFERENT_LENGTHS)
    shortest = functools.reduce(minimum, lengths) if lengths else 0
    zipped = Sequence(shortest, lambda index: tuple(part.item_at(index) for part in parts if part is not None))
    zipped.width = sum(part.width for part in parts if part is not None)
    if zipped.width > iteration.MAX_UNROLLED:
        iteration.check_unrolled(zipped.width)
    if all(items is None for items in lists) and lists:
        return zipped
    # A tuple's items may differ in type, so the loop is unrolled.
    if is_static(shortest):
        return tuple(zipped.items())
    return _CutShort(zipped, min(len(items) for items in lists if items is not None))


def _zip_stepwise(iterables: tuple[Any, ...], strict: bool) -> Generator:
    """Only an object with `__next__` can be resumed, so one loop goes over the generator, if there is one."""
    lazy = [place for place, part in enumerate(iterables) if isinstance(part, iteration.Lazy)]
    generators = [place for place in lazy if not isinstance(iterables[place], iteration.Stepped)]
    if len(generators) > 1:
        raise TypeError("`zip` can take only one generator. Make the others lists, or classes with `__next__`.")

    def stepped(part: Any) -> Any:
        if isinstance(part, iteration.Stepped):
            return part.iterator
        sequence = as_sequence(part)
        return call(
            Cursor, part if isinstance(part, list) else iteration.items_of(part) if sequence is None else sequence
        )

    place = (generators or lazy)[0]
    before, after = ([stepped(part) for part in side] for side in (iterables[:place], iterables[place + 1 :]))
    return generator_of(Zipped(before, iterables[place], after, strict))


class _CutShort(control.LoopSource):
    """An unrolled sequence that may end early at run time."""

    def __init__(self, sequence: Sequence, most: int) -> None:
        self.sequence = sequence
        self.most = most

    def each(self, body: Callable[[Any], Any], hints: LoopHints) -> None:
        def visit(index: int) -> None:
            present = index < self.sequence.length
            control.branch(present, lambda: body(self.sequence.item_at(cast(i64, index))), lambda: None, hints.live)

        iteration.unroll(list(range(self.most)), visit)

    def items(self, expected: int | None = None) -> list[Any]:
        message = "`zip` was given a tensor or a range that is shorter than the tuple beside it"
        active().require(value_of(self.sequence.length >= self.most, bool_), ValueError, message)
        return [self.sequence.item_at(cast(i64, index)) for index in range(self.most)]


@builtin(enumerate)
def _enumerate(iterable: Any, start: Any = 0) -> Any:
    start = expect_integer(start, "The start of `enumerate`")
    if (sequence := as_sequence(iterable := iteration.started(iterable))) is not None:
        return _like(iterable, Sequence(sequence.length, lambda index: (index + start, sequence.item_at(index))))
    numbered = _Numbered(iterable, start)
    return generator_of(numbered) if numbered.runs_statements else numbered


class _Numbered(iteration.Lazy):
    """The items of a tuple, a list or a generator, each with its place."""

    def __init__(self, iterable: Any, start: Any) -> None:
        self.iterable = iterable
        self.start = start
        self.runs_statements = iteration.runs_statements(iterable)

    def each(self, body: Callable[[Any], Any], hints: LoopHints) -> None:
        state, index = active().state, Cell(Variables(), "place")
        state.write(index, self.start)

        def visit(item: Any) -> None:
            number = index.get()
            state.write(index, number + 1)
            body((number, item))

        iteration.for_each(self.iterable, visit, hints._replace(fields=[*hints.fields, index]))


def _like(iterable: Any, sequence: Sequence) -> Any:
    """`sequence`, unrolled by as much as `iterable` is."""
    return _Unrolled(sequence, iterable.factor) if isinstance(iterable, _Unrolled) else sequence


@builtin(reversed)
def _reversed(iterable: Any) -> Any:
    if (sequence := as_sequence(iterable)) is None:
        return tuple(iteration.items_of(iterable)[::-1])
    length = sequence.length
    return _like(iterable, Sequence(length, lambda index: sequence.item_at(length - 1 - index)))


@builtin(map)
def _map(function: Any, iterable: Any, /, *others: Any) -> Any:
    if not others and as_sequence(iterable) is None:
        return call(_map_lazily, function, iterable)
    zipped = _zip(iterable, *others)
    if isinstance(zipped, Sequence):
        return Sequence(zipped.length, lambda index: call(function, *zipped.item_at(index)))
    return call(_map_lazily, Method(_spread, function), zipped)


def _map_lazily(function: Any, iterable: Any) -> Any:
    return (function(item) for item in iterable)


def _spread(function: Any, row: tuple[Any, ...]) -> Any:
    return function(*row)


@replaces(filter)
def _filter(function: Any, iterable: Any, /) -> Any:
    return (item for item in iterable if (item if function is None else function(item)))
