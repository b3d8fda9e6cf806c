"""Integer arithmetic that works alike on Python ints and on a kernel's run-time values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from gridwork.core.aliases import Bool
from gridwork.core.errors import also_builtin

IN_CPYTHON = True  # Kernels have CPython run this module's code, and do not compile it.


class Symbolic:
    """A number that may be known only at run time. It has Python's operators, but no truth value."""

    __slots__ = ()
    # The language sets these two.
    _require: ClassVar[Callable[[Any, str], None]]  # Reports a ValueError unless this is true.
    _computed_alike: ClassVar[Callable[[Any, Any], bool]]

    def _known(self) -> Any:
        """The value if it is known while compiling, else None."""
        raise NotImplementedError

    def _select(self, if_true: Any, if_false: Any) -> Any:
        raise NotImplementedError

    def _extreme(self, other: Any, greatest: bool) -> Any:
        raise NotImplementedError

    def _as_index(self) -> Any:
        """This integer as an `i64`, or as an int if it is known."""
        raise NotImplementedError


class Dynamic(Symbolic):
    """An extent or a stride that is not known while compiling, as in `gw.Tensor[gw.f32, gw.DYNAMIC, 3]`.

    Whatever is computed from it is not known either.
    """

    __slots__ = ()

    def _absorb(self, *others: Any) -> Any:
        return self

    def _known(self) -> None:
        return None

    def _select(self, if_true: Any, if_false: Any) -> Any:
        return if_true if surely(equal(if_true, if_false)) else self

    def __mul__(self, other: Any) -> Any:
        return 0 if surely(equal(other, 0)) else self

    def __and__(self, other: Any) -> Any:
        return False if other is False else self

    def __or__(self, other: Any) -> Any:
        return True if other is True else self

    def __repr__(self) -> str:
        return "DYNAMIC"

    def __reduce__(self) -> str:
        return "DYNAMIC"

    __rmul__, __rand__, __ror__ = __mul__, __and__, __or__
    __add__ = __radd__ = __sub__ = __rsub__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __neg__ = _absorb
    __xor__ = __rxor__ = __lshift__ = __rshift__ = __lt__ = __le__ = __gt__ = __ge__ = _absorb
    _extreme = _as_index = _require = _absorb  # type: ignore[assignment]


DYNAMIC: Any = Dynamic()


def equal(a: Any, b: Any) -> Any:
    """`a == b`, which is known if they were computed alike. Nothing is known to equal or to differ from `DYNAMIC`."""
    if a is DYNAMIC or b is DYNAMIC:
        return DYNAMIC
    return (isinstance(a, Symbolic) and isinstance(b, Symbolic) and a._computed_alike(b)) or a == b


def known(value: Any) -> Any:
    """A Python number if `value` is known while compiling, else `value` itself."""
    if isinstance(value, Symbolic) and (number := value._known()) is not None:
        return number
    return value


def is_static(*values: Any) -> bool:
    return not any(isinstance(known(value), Symbolic) for value in values)


def surely(condition: Bool) -> bool:
    """Whether `condition` is known, while compiling, to hold."""
    return is_static(condition) and bool(known(condition))


def require(condition: Bool, message: Callable[[], str]) -> None:
    """Raise a ValueError unless `condition` holds: now if that is known, and otherwise when the kernel runs."""
    if isinstance(condition := known(condition), Symbolic):
        type(condition)._require(condition, message())
    elif not condition:
        raise also_builtin(ValueError, message())


def as_index(value: Any, what: str = "An index") -> Any:
    if isinstance(value, Symbolic):
        index = value._as_index()
        if index is not None:
            return index
    elif hasattr(value, "__index__") and not isinstance(value, bool | type) and not getattr(value, "ndim", 0):
        return value if isinstance(value, int) else value.__index__()
    kind = getattr(value, "dtype", None) if isinstance(value, Symbolic) else type(value).__name__
    kind = getattr(type(value), "described_as", kind)
    raise TypeError(f"{what} must be an integer, not {kind}.")


def select(condition: Bool, if_true: Any, if_false: Any) -> Any:
    if isinstance(condition, Symbolic):
        return known(condition._select(if_true, if_false))
    return if_true if condition else if_false


def minimum(a: Any, b: Any) -> Any:
    return _extreme(a, b, greatest=False)


def maximum(a: Any, b: Any) -> Any:
    return _extreme(a, b, greatest=True)


def _extreme(a: Any, b: Any, greatest: bool) -> Any:
    if isinstance(a, Symbolic):
        return known(a._extreme(b, greatest))
    if isinstance(b, Symbolic):
        return known(b._extreme(a, greatest))
    return max(a, b) if greatest else min(a, b)


def ceildiv(a: Any, b: Any) -> Any:
    """`a / b` rounded up, where neither is negative. A zero `b` counts as 1."""
    b = maximum(b, 1)
    return known((a + (b - 1)) // b)


def product(values: Any) -> Any:
    """The product of the numbers in a sequence, and in the tuples nested in it."""
    result = 1
    for value in values:
        result = result * (product(value) if type(value) is tuple else value)
    return known(result)


def every(conditions: Any) -> Any:
    result: Any = True
    for condition in conditions:
        result = result & condition
    return known(result)
