"""`itertools`. CPython runs it on items that are known while compiling, and kernel code does on the rest."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from gridwork.core.dtypes import i64
from gridwork.core.layout.symbolic import is_static, known
from gridwork.frontend.evaluate import foreign, iteration
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import builtin
from gridwork.frontend.values import Closure, Method, Scalar
from gridwork.lang.numbers.conversion import expect_integer
from gridwork.lang.python.ranges import Sequence, as_sequence

_MOST_PRODUCT_FACTORS = 32


@builtin(itertools.count)
def _count(start: Any = 0, step: Any = 1) -> Any:
    first, stride = (expect_integer(number, "`itertools.count`") for number in (start, step))
    return Sequence(i64.max, lambda index: first + index * stride)


@builtin(itertools.product)
def _product(*iterables: Any, repeat: Any = 1) -> Any:
    count = operator.index(expect_integer(repeat, "`repeat`"))
    if not 0 <= count * len(iterables) <= _MOST_PRODUCT_FACTORS:
        raise ValueError(f"`itertools.product` takes up to {_MOST_PRODUCT_FACTORS} factors here. Write nested loops.")
    kept = [part if as_sequence(part) is not None else tuple(iteration.items_of(part)) for part in iterables]
    return call(_rows_of_product, tuple(kept) * count)


def _rows_of_product(factors: tuple[Any, ...]) -> Any:
    if not factors:
        return ((),)
    return ((first, *rest) for first in factors[0] for rest in _rows_of_product(factors[1:]))


def _needs_kernel_code(value: Any) -> bool:
    if (sequence := as_sequence(value)) is not None:
        return not is_static(sequence.length) or sequence.length > iteration.MAX_UNROLLED
    return iteration.runs_statements(value) or isinstance(known(value), Scalar | Closure | Method)


def _lazily(original: Any, iterables: slice) -> Callable[[Any], Any]:
    """Use a generator in place of `original`, where CPython cannot run that. These of its arguments are iterables."""

    def register(generator: Any) -> Any:
        @builtin(original)
        def rule(*args: Any, **kwargs: Any) -> Any:
            given = list(args)
            given[iterables] = map(iteration.started, args[iterables])
            if not any(map(_needs_kernel_code, [*given, *kwargs.values()])):
                return foreign.call(original, tuple(given), kwargs)
            if generator is None:
                raise TypeError(f"`{original.__name__}` needs items known while compiling. Use `list(...)`, or a loop.")
            return call(generator, *given, **kwargs)

        return generator

    return register


_ALL, _FIRST, _SECOND = slice(None), slice(1), slice(1, 2)


@_lazily(itertools.chain, _ALL)
def chain(*iterables: Any) -> Iterator[Any]:
    for iterable in iterables:
        yield from iterable


@_lazily(itertools.islice, _FIRST)
def islice(iterable: Any, first: Any, /, *others: Any) -> Iterator[Any]:
    start, stop, step = (first, *others, None)[:3] if others else (None, first, None)
    start, step = 0 if start is None else start, 1 if step is None else step
    assert start >= 0 and step > 0 and (stop is None or stop >= 0), "`islice` was given a negative bound or step"
    if stop is not None and start == 0 and stop == 0:
        return
    for place, item in enumerate(iterable):
        if place >= start and (stop is None or place < stop) and (place - start) % step == 0:
            yield item
        if stop is not None and place + 1 >= max(start, stop):
            return


@_lazily(itertools.takewhile, _SECOND)
def takewhile(predicate: Any, iterable: Any, /) -> Iterator[Any]:
    for item in iterable:
        if not predicate(item):
            return
        yield item


@_lazily(itertools.dropwhile, _SECOND)
def dropwhile(predicate: Any, iterable: Any, /) -> Iterator[Any]:
    is_open = False
    for item in iterable:
        if is_open or not predicate(item):
            is_open = True
            yield item


@_lazily(itertools.starmap, _SECOND)
def starmap(function: Any, iterable: Any, /) -> Iterator[Any]:
    for row in iterable:
        yield function(*row)


@_lazily(itertools.accumulate, _FIRST)
def accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    has_total = initial is not None
    if has_total:
        yield (total := initial)
    for item in iterable:
        total = (operator.add if func is None else func)(total, item) if has_total else item
        has_total = True
        yield total


@_lazily(itertools.pairwise, _FIRST)
def pairwise(iterable: Any, /) -> Iterator[tuple[Any, Any]]:
    has_last = False
    last: Any
    for item in iterable:
        if has_last:
            yield last, item  # noqa: F821 (an earlier turn has assigned it)
        has_last, last = True, item


# CPython would be given all of a generator's items before it had asked for them.
for _name, _iterables in [("zip_longest", _ALL), ("compress", _ALL), ("filterfalse", _SECOND)]:
    _lazily(getattr(itertools, _name), _iterables)(None)
for _name in ("cycle", "groupby", "tee", "batched"):
    if hasattr(itertools, _name):
        _lazily(getattr(itertools, _name), _FIRST)(None)
