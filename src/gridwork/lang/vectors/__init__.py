"""NumPy's functions on a kernel's small tensors, which are its vectors and matrices."""

from gridwork.lang.vectors import creation, products, rearranging, searching, sorting, summaries, views

__all__ = ["creation", "products", "rearranging", "searching", "sorting", "summaries", "views"]
