"""Element types."""

from __future__ import annotations

import builtins
import functools
import math
import typing
from typing import Any

import numpy as np

from gridwork.core.aliases import DTypeLike
from gridwork.core.errors import also_builtin

IN_CPYTHON = True  # Kernels have CPython run this module's code, and do not compile it.


class Annotation:
    """Lets a parameter's annotation be made optional with `| None`, as a class can be."""

    def __or__(self, other: Any) -> Any:
        return typing.Union[self, other]  # noqa: UP007

    __ror__ = __or__


class DType(Annotation):
    """A type of number. Calling it casts."""

    def __init__(self, name: str, kind: str, bits: int, numpy_name: str, largest: float = 0) -> None:
        self.name = name
        self.kind = kind  # As in NumPy: b, i, u, f or c.
        self.bits = bits
        self.itemsize = max(bits // 8, 1)
        self.numpy_name = numpy_name
        self.is_integer = kind in "iu"
        self.is_float = kind == "f"
        self.is_complex = kind == "c"
        self.max: Any = largest or 2 ** (bits - (kind == "i")) - 1
        self.min: Any = -largest or (-self.max - 1 if kind == "i" else 0)

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        """NumPy's equivalent. The name is the one that lets NumPy accept a `DType` as a dtype."""
        if hasattr(np, self.numpy_name):
            return np.dtype(self.numpy_name)
        import ml_dtypes  # Slow to import, and few programs need it.

        return np.dtype(getattr(ml_dtypes, self.numpy_name))

    @property
    def unsigned(self) -> DType:
        """The unsigned integer of the same width."""
        return BY_NAME[f"u{self.itemsize * 8}"]

    @property
    def signed(self) -> DType:
        """The signed integer of the same width."""
        return BY_NAME[f"i{self.itemsize * 8}"]

    @property
    def real(self) -> DType:
        """The type of one part of a complex number; any other type itself."""
        return BY_NAME[f"f{self.bits // 2}"] if self.is_complex else self

    def wrap(self, number: int) -> int:
        """`number` modulo this integer type's width."""
        return (number - self.min) % (1 << self.bits) + self.min

    def saturate(self, number: float) -> int:
        """`number` truncated into this integer type's range, with NaN as 0."""
        return 0 if math.isnan(number) else int(min(max(number, self.min), self.max))

    def within_range(self, values: Any) -> Any:
        """`values`, ready for NumPy to convert to this type. An `f8` saturates, which `ml_dtypes` does not."""
        if not self.is_float or self.bits > 8 or np.iscomplexobj(values):
            return values
        wide = np.asarray(values, np.float64)
        return np.where(np.isinf(wide) & (self is f8e5m2), wide, np.clip(wide, self.min, self.max))

    def holding(self, value: Any) -> Any:
        """A number that the host stores. Unlike a cast, and as in NumPy, it must fit an integer type."""
        if self.is_integer and isinstance(value, int | float | np.integer | np.floating):
            number = value.item() if isinstance(value, np.generic) else value
            if not self.min - 1 < number < self.max + 1:
                shown = number if isinstance(number, float) or abs(number) < 2**128 else "This number"
                problem = f"{shown} does not fit in {self}. Use a wider type, or cast it with `gw.{self}(...)`."
                raise also_builtin(OverflowError, problem)
        return self(value)

    def __call__(self, value: Any = 0) -> Any:
        if self.is_integer and isinstance(value, int | np.integer):
            value = self.wrap(int(value))
        elif self.is_integer and isinstance(value, float | np.floating):
            value = self.saturate(float(value))
        with np.errstate(over="ignore"):
            return self.dtype.type(self.within_range(value))

    def __eq__(self, other: object) -> builtins.bool:
        return self is other or (not isinstance(other, DType) and parse_dtype(other) is self)

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return find_dtype, (self.name,)


bool_ = DType("bool", "b", 1, "bool")
i8, i16, i32, i64 = (DType(f"i{bits}", "i", bits, f"int{bits}") for bits in (8, 16, 32, 64))
u8, u16, u32, u64 = (DType(f"u{bits}", "u", bits, f"uint{bits}") for bits in (8, 16, 32, 64))
f8e4m3 = DType("f8e4m3", "f", 8, "float8_e4m3fn", 448.0)
f8e5m2 = DType("f8e5m2", "f", 8, "float8_e5m2", 57344.0)
f16 = DType("f16", "f", 16, "float16", 65504.0)
bf16 = DType("bf16", "f", 16, "bfloat16", (2 - 2.0**-7) * 2.0**127)
f32 = DType("f32", "f", 32, "float32", (2 - 2.0**-23) * 2.0**127)
f64 = DType("f64", "f", 64, "float64", (2 - 2.0**-52) * 2.0**1023)
c64 = DType("c64", "c", 64, "complex64", f32.max)
c128 = DType("c128", "c", 128, "complex128", f64.max)

ALL = (bool_, i8, i16, i32, i64, u8, u16, u32, u64, f8e4m3, f8e5m2, f16, bf16, f32, f64, c64, c128)
BY_NAME = {dtype.name: dtype for dtype in ALL}
_BY_NUMPY_NAME = {dtype.numpy_name: dtype for dtype in ALL}


def find_dtype(spec: DTypeLike) -> DType | None:
    """The `DType` that a gridwork, NumPy, PyTorch or Numba type or a name stands for, if any."""
    if isinstance(spec, DType):
        return spec
    if isinstance(spec, np.dtype):
        return _from_numpy(spec)
    if isinstance(spec, str):
        return BY_NAME.get(spec) or _BY_NUMPY_NAME.get(spec)
    if type(spec).__module__ == "torch" and type(spec).__name__ == "dtype":
        return _BY_NUMPY_NAME.get(str(spec).removeprefix("torch."))
    if type(spec).__module__.startswith("numba.") and ".types" in type(spec).__module__:
        return _BY_NUMPY_NAME.get(str(spec))
    if isinstance(spec, type):
        try:
            return _from_numpy(np.dtype(spec))
        except (TypeError, ValueError):
            return None
    return None


def parse_dtype(spec: DTypeLike) -> DType | None:
    """`find_dtype` for what users write. A string that NumPy knows has NumPy's meaning, so "i8" is eight bytes."""
    try:
        return (_from_numpy(np.dtype(spec)) if isinstance(spec, str) else None) or find_dtype(spec)
    except (TypeError, ValueError, SyntaxError):
        return find_dtype(spec)


@functools.cache
def _from_numpy(dtype: np.dtype[Any]) -> DType | None:
    return _BY_NUMPY_NAME.get(dtype.name)
