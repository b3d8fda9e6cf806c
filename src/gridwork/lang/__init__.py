"""What a kernel can call. Importing a module here registers its meanings with the frontend."""

from gridwork.lang import math  # First, since the others are written with it.

# isort: split
from gridwork.lang import linalg, vectors
from gridwork.lang.python import builtin_functions, containers, folds, itertools_functions, operators, ranges
from gridwork.lang.tensors import expressions as tensor_expressions
from gridwork.lang.tensors import meeting
from gridwork.lang.tensors import operations as tensor_operations
from gridwork.lang.tensors import reductions as tensor_reductions

__all__ = [
    "builtin_functions",
    "containers",
    "folds",
    "itertools_functions",
    "linalg",
    "math",
    "meeting",
    "operators",
    "ranges",
    "tensor_expressions",
    "tensor_operations",
    "tensor_reductions",
    "vectors",
]
