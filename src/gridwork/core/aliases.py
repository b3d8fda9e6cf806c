"""Names for what an annotation means where no class says it.

A number in a kernel is a Python number if it is known while compiling, and else a `Scalar`, and either mixes with any
other. So to a type checker these are `Any`, and they fix no element type.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

Bool: TypeAlias = Any
Int: TypeAlias = Any
Number: TypeAlias = Any
Index: TypeAlias = Any  # What may stand in a tensor's subscript.
ShapeLike: TypeAlias = Any  # An `Int`, or a tuple of them.
DTypeLike: TypeAlias = Any  # gridwork's, NumPy's or PyTorch's element type, its name, or a struct's class.
Operator: TypeAlias = Callable[[Any, Any], Any]  # It combines two values into one.
