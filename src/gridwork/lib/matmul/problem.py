"""One call of `matmul`, checked: its operands, and what becomes of each sum."""

from __future__ import annotations

from typing import Any, NamedTuple

from gridwork.core.aliases import Int, Number
from gridwork.core.dtypes import DType, bool_
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import equal, every, select, surely
from gridwork.core.structs import StructType
from gridwork.core.tensor.storage import Complaint
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.values import Closure, Method, describe
from gridwork.lang.numbers.conversion import expect_number
from gridwork.lang.tensors.access import is_valid, known_valid, on_parts, strided_parts
from gridwork.lang.tensors.storage import report_if_invalid
from gridwork.lang.tensors.values import Expression, expect_fresh
from gridwork.lang.threads.synchronisation import without_collectives
from gridwork.lib.operands import readable
from gridwork.lib.tiles.precisions import sum_type


class Problem(NamedTuple):
    """`out = epilogue(alpha * a @ b + beta * out, row, col)`. The shapes agree, and the tensors are unchecked."""

    a: Any
    b: Any
    out: Any
    alpha: Any
    beta: Any
    epilogue: Any
    precision: Any
    total: DType  # The type of the sums.
    is_transposed: bool = False  # Whether `out` is the transpose of the caller's.
    batch: Any = None  # For several problems: how many, and the steps from one `a`, `b` and `out` to the next.

    @property
    def shape(self) -> tuple[Any, Any, Any]:
        """M, N and K."""
        return self.out.shape[0], self.out.shape[1], self.a.shape[1]

    @property
    @in_cpython
    def is_unscaled(self) -> bool:
        return type(self.alpha) is int and self.alpha == 1

    @property
    @in_cpython
    def is_unread(self) -> bool:
        """Whether `out` surely is."""
        return surely(self.beta == 0)

    def transposed(self) -> Problem:
        """The same work, with rows and columns exchanged."""
        scaling = self.alpha, self.beta, self.epilogue
        return Problem(self.b.T, self.a.T, self.out.T, *scaling, self.precision, self.total, not self.is_transposed)

    @in_cpython
    def of_batch(self, index: Int) -> Problem:
        if self.batch is None:
            return self
        pairs = zip(self[:3], self.batch[1:], strict=True)
        a, b, out = (matrix._view(matrix.layout, offset=index * step) for matrix, step in pairs)
        return self._replace(a=a, b=b, out=out, batch=None)

    def apply_epilogue(self, total: Number, row: Int, col: Int) -> Number:
        """What `out[row, col]` becomes. Call it once for each element, and only in bounds."""
        value = total if self.is_unscaled else self.alpha * total
        if self.beta != 0:
            value = value + self.beta * widened(self.out[row, col])
        return value if self.epilogue is None else self.call_epilogue(value, row, col)

    def call_epilogue(self, value: Number, row: Int, col: Int) -> Number:
        position = (col, row) if self.is_transposed else (row, col)
        return without_collectives("An epilogue", self.epilogue, value, *position)

    def store(self, total: Number, row: Int, col: Int) -> None:
        self.out[row, col] = self.apply_epilogue(total, row, col)


def widened(number: Any) -> Number:
    return sum_type(number.dtype, number.dtype)(number)


@in_cpython
def checked(
    a: Any, b: Any, out: Tensor, alpha: Number, beta: Number, epilogue: Any, precision: Any
) -> tuple[Any, Problem]:
    """Whether the operands turn out to be usable, and the problem that they then pose. A fault is noted otherwise."""
    for name, tensor in (("a", a), ("b", b), ("out", out)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"`matmul` needs a tensor for `{name}`, but got {describe(tensor)}.")
        if tensor.ndim != 2:
            advice = "Add an axis with `t[None]` or `t[:, None]`." if tensor.ndim < 2 else "Index one matrix of them."
            raise TypeError(f"`matmul` takes matrices, but `{name}` has rank {tensor.ndim}. {advice}")
        if isinstance(tensor.dtype, StructType) or tensor.dtype is bool_:
            raise TypeError(f"`matmul` takes numbers, but `{name}` holds {tensor.dtype}. Use an integer or float type.")
    if isinstance(out, Expression):
        raise TypeError("The `out` of `matmul` must be memory, but it is an expression.")
    if epilogue is not None and not (callable(epilogue) or isinstance(epilogue, Closure | Method)):
        raise TypeError(f"`epilogue` must be a function of (value, row, col), but is {describe(epilogue)}.")
    if not (precision is None or (isinstance(precision, str) and precision == "tf32")):
        raise ValueError(f'`precision` must be None or "tf32", but is {describe(precision)}.')
    expect_fresh(a)
    expect_fresh(b)
    alpha, beta = expect_number(alpha, "`alpha`"), expect_number(beta, "`beta`")

    for part in (part for tensor in (a, b, out) for part in strided_parts(tensor)):
        report_if_invalid(part._storage)
    inner = equal(a.shape[1], b.shape[0])
    outer = every([equal(out.shape[0], a.shape[0]), equal(out.shape[1], b.shape[1])])
    a._required(inner, Complaint("`matmul` cannot multiply shapes {} and {}.", a.shape, b.shape))
    out._required(
        outer, Complaint("`matmul` of shapes {} and {} cannot fill an `out` of shape {}.", a.shape, b.shape, out.shape)
    )
    # Where one of two equal extents is static, both are.
    pairs = (a.shape[0], out.shape[0]), (b.shape[1], out.shape[1]), (a.shape[1], b.shape[0])
    m, n, k = (select(isinstance(second, int), second, first) for first, second in pairs)
    tensors = readable(_trusted(a, (m, k))), readable(_trusted(b, (k, n))), _trusted(out, (m, n))
    problem = Problem(*tensors, alpha, beta, epilogue, precision, sum_type(a.dtype, b.dtype))
    return every([is_valid(a, b, out), inner, outer]), problem


def _trusted(tensor: Tensor, shape: tuple[Any, Any]) -> Tensor:
    return on_parts(known_valid(tensor), lambda part: part._view(Layout._trusted(shape, part.strides)).unchecked())
