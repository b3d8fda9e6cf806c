"""`np.linalg` on a kernel's small matrices. `functions.py` has NumPy's signatures, and `factors.py` what they call."""

from gridwork.lang.linalg import functions

__all__ = ["functions"]
