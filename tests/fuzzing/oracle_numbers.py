"""The kernel language's typed numbers, as subclasses of Python's. Nothing here comes from gridwork.

A plain `int` or `float` is a weak number, and so is a float that comes from integers.
Comparisons are inherited, since Python's are exact.
"""

import functools
import math
import operator
import struct

_ARITHMETIC = ("add", "sub", "mul", "and", "or", "xor", "floordiv", "mod", "truediv")


class Integer(int):
    __slots__ = ()

    def __new__(cls, value):
        if isinstance(value, float):
            value = int(min(max(value, cls.least), cls.most)) if value == value else 0
        return int.__new__(cls, (int(value) - cls.least) % cls.span + cls.least)

    def __lshift__(self, count):
        return type(self)(int(self) << min(int(count), 64))

    def __rshift__(self, count):
        return type(self)(int(self) >> int(count))

    def __pow__(self, exponent):
        return promote(type(self), type(exponent))(pow(int(self), int(exponent), 2**64))

    def __neg__(self):
        return type(self)(-int(self))

    def __invert__(self):
        return type(self)(~int(self))

    def __abs__(self):
        return type(self)(abs(int(self)))


class Real(float):
    __slots__ = ()

    def __new__(cls, value):
        if isinstance(value, int):
            value = round_to_multiple(int(value), 1 << max(value.bit_length() - cls.digits, 0))
        value = float(value)
        if cls.bits < 64 and math.isfinite(value):
            exponent = max(math.frexp(value)[1], cls.least_exponent) - cls.digits
            size = round(math.ldexp(abs(value), -exponent)) * 2.0**exponent
            value = math.copysign(size if size <= cls.most else cls.most if cls.bits == 8 else math.inf, value)
        elif cls.__name__ == "f8e4m3" and math.isinf(value):
            value = math.copysign(cls.most, value)
        return float.__new__(cls, value)

    def __neg__(self):
        return type(self)(-float(self))

    def __abs__(self):
        return type(self)(abs(float(self)))

    def _whole(self, rounding):
        return i64(rounding(float(self)) if abs(float(self)) < 2**62 else self)

    __round__ = functools.partialmethod(_whole, round)
    __floor__ = functools.partialmethod(_whole, math.floor)
    __ceil__ = functools.partialmethod(_whole, math.ceil)


class Complex(complex):
    __slots__ = ()

    def __new__(cls, value):
        real, imaginary = (value.real, value.imag) if isinstance(value, complex) else (value, 0)
        return complex.__new__(cls, cls.part(real), cls.part(imaginary))

    real = property(lambda self: self.part(complex(self).real))
    imag = property(lambda self: self.part(complex(self).imag))

    def __add__(self, other):
        return type(self)(complex(self) + complex(other))

    def __sub__(self, other):
        return type(self)(complex(self) - complex(other))

    def __neg__(self):
        return type(self)(-complex(self))

    def conjugate(self):
        return type(self)(complex(self).conjugate())


def round_to_multiple(number, unit):
    """Ties go to the even multiple."""
    quotient, remainder = divmod(number, unit)
    return (quotient + (2 * remainder + quotient % 2 > unit)) * unit


def _subclass(base, name, **facts):
    return type(name, (base,), {"__slots__": (), **facts})


def _integer(name):
    bits = int(name[1:])
    least = -(2 ** (bits - 1)) if name[0] == "i" else 0
    return _subclass(Integer, name, bits=bits, span=2**bits, least=least, most=least + 2**bits - 1)


def _real(name, bits, digits, least_exponent, most):
    return _subclass(Real, name, bits=bits, digits=digits, least_exponent=least_exponent, most=most)


INTEGERS = [_integer(f"{kind}{bits}") for bits in (8, 16, 32, 64) for kind in "iu"]
i64, u64 = INTEGERS[-2:]
f16, bf16, f32, f64 = REALS = [
    _real("f16", 16, 11, -13, 65504),
    _real("bf16", 16, 8, -125, 2.0**128 - 2.0**120),
    _real("f32", 32, 24, -125, 2.0**128 - 2.0**104),
    _real("f64", 64, 53, -1021, math.inf),
]
STORAGE = [_real("f8e4m3", 8, 4, -5, 448), _real("f8e5m2", 8, 3, -13, 57344)]
COMPLEXES = [_subclass(Complex, "c64", part=f32), _subclass(Complex, "c128", part=f64)]
TYPES = {cls.__name__: cls for cls in [bool, *INTEGERS, *REALS, *STORAGE, *COMPLEXES]}


@functools.cache
def promote(a, b):
    """The type of an operation on two real numbers, of which at least one is typed."""
    if float in (a, b) and not issubclass(a, Real) and not issubclass(b, Real):
        return float
    if a is b or b in (int, float, bool):
        return a
    if a in (int, float, bool):
        return b
    reals = [cls for cls in (a, b) if issubclass(cls, Real)]
    if reals:
        return f32 if {a, b} == {f16, bf16} else max(reals, key=lambda cls: cls.bits)
    holding_both = (cls for cls in INTEGERS if cls.least <= min(a.least, b.least) and cls.most >= max(a.most, b.most))
    return next(holding_both, u64)


def _widened(a, b):
    """Like `promote`, for the operations in which a weak int keeps its value."""
    cls = promote(type(a), type(b))
    fits = issubclass(cls, float) or all(cls.least <= x <= cls.most for x in (a, b) if type(x) is int)
    return cls if fits else promote(cls, i64)


def _divide(a, b):
    if b:
        return a / b
    return math.nan if a == 0 or a != a else math.copysign(math.inf, a) * math.copysign(1, b)


def _operand(cls, number):
    """An integer is not rounded to a narrow float."""
    return float((f32 if cls.bits < 32 and isinstance(number, int) else cls)(number))


def _operation(name):
    function = _divide if name == "truediv" else getattr(operator, f"__{name}__")
    wraps = name not in ("floordiv", "mod")

    def apply(a, b):
        cls = promote(type(a), type(b)) if wraps else _widened(a, b)
        if cls.__base__ is Real:
            return cls(function(_operand(cls, a), _operand(cls, b)))
        if cls is float or name == "truediv":
            return function(float(a), float(b))
        exact = function(int(a), int(b)) if wraps else function(int(cls(a)), int(cls(b)))
        return int.__new__(cls, (exact - cls.least) % cls.span + cls.least)

    return apply


for _name in _ARITHMETIC:
    _apply = _operation(_name)
    for _base in (Integer, Real):
        setattr(_base, f"__{_name}__", _apply)
        setattr(_base, f"__r{_name}__", lambda b, a, apply=_apply: apply(a, b))


def minimum(a, b):
    return _widened(a, b)(min(a, b))


def maximum(a, b):
    return _widened(a, b)(max(a, b))


def bitcast(value, cls):
    """From an integer to a real number of the same size, or from `f64` to `u64`."""
    if cls is u64:
        return u64(int.from_bytes(struct.pack("<d", value), "little"))
    data = (int(value) % 2**cls.bits).to_bytes(cls.bits // 8, "little")
    if cls is bf16:
        data = bytes(2) + data
    return cls(struct.unpack({2: "<e", 4: "<f", 8: "<d"}[len(data)], data)[0])


def _unsigned(x):
    return int(x) % x.span


INTRINSICS = {
    "bitcast": bitcast,
    "clz": lambda x: type(x)(x.bits - _unsigned(x).bit_length()),
    "ctz": lambda x: type(x)((_unsigned(x) & -_unsigned(x)).bit_length() - 1 if x else x.bits),
    "mulhi": lambda a, b: type(a)(int(a) * int(b) >> a.bits),
}
