"""The math library. It is written in the kernel language, so it needs no other on any device."""

from gridwork.lang.math import (  # noqa: F401 (importing a module registers its functions)
    basic,
    complex_functions,
    hyperbolic,
    integers,
    inverse_trigonometry,
    lengths,
    number_theory,
    powers,
    remainders,
    special,
    summation,
    ufuncs,
)
