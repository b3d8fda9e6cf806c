"""The programs in Numba, with `prange` and `fastmath`. All stay in `float32`."""
