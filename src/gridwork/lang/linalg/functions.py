"""The functions of `np.linalg`, with NumPy's arguments and results. None raises as the kernel runs."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.aliases import Int, Number
from gridwork.core.dtypes import DType
from gridwork.core.layout import views
from gridwork.core.promotion import promote
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.lang.linalg import factors
from gridwork.lang.linalg.rows import epsilon
from gridwork.lang.tensors.assignment import array
from gridwork.lang.tensors.expressions import as_operand
from gridwork.lang.tensors.reductions import reduced_type
from gridwork.lang.vectors.operands import as_tensor, defines, expect_known, expect_small, one_of, small


class SlogdetResult(NamedTuple):
    sign: Number
    logabsdet: Number


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


@in_cpython
def _floats(tensor: Tensor) -> Tensor:
    """Integers become the default float. Narrow floats become `f32`, since their squares soon overflow."""
    dtype = reduced_type("mean", tensor.dtype)
    return tensor if dtype is tensor.dtype else tensor.astype(dtype)


@in_cpython
def _real(value: Any, name: str) -> Tensor:
    tensor = small(value, f"`np.linalg.{name}`")
    if tensor.dtype.is_complex:
        raise TypeError(f"In a kernel, `np.linalg.{name}` takes real numbers. Work with the `.real` and `.imag` parts.")
    return _floats(tensor)


@in_cpython
def _matrix(value: Any, name: str, is_square: bool = False) -> Tensor:
    matrix = _real(value, name)
    if matrix.ndim != 2 or not matrix.size or (is_square and matrix.shape[0] != matrix.shape[1]):
        wanted = "one square matrix" if is_square else "one matrix"
        raise ValueError(f"In a kernel, `np.linalg.{name}` takes {wanted}, but the shape is {matrix.shape}.")
    return matrix


@in_cpython
def _system(matrix: Tensor, b: Any, name: str) -> tuple[Tensor, Tensor]:
    right = _real(b, name)
    if right.ndim not in (1, 2) or len(right) != len(matrix) or not right.size:
        raise ValueError(
            f"`np.linalg.{name}` needs a vector or a matrix with {len(matrix)} rows on the right, but the shapes are "
            f"{matrix.shape} and {right.shape}."
        )
    dtype: DType = promote(matrix.dtype, right.dtype)
    return matrix.astype(dtype), right.astype(dtype)


@in_cpython
def _columns(matrix: Tensor, is_full: bool, name: str) -> int:
    """How many the orthogonal factor on the left has."""
    count = len(matrix) if is_full else min(matrix.shape)
    expect_small((len(matrix), count), f"`np.linalg.{name}`")
    return count


@defines(np.linalg.det)
def _det(a: Any) -> Number:
    return factors.det(_matrix(a, "det", is_square=True))


@defines(np.linalg.slogdet)
def _slogdet(a: Any) -> SlogdetResult:
    return SlogdetResult(*factors.slogdet(_matrix(a, "slogdet", is_square=True)))


@defines(np.linalg.inv)
def _inv(a: Any) -> Tensor:
    return factors.inv(_matrix(a, "inv", is_square=True))


@defines(np.linalg.solve)
def _solve(a: Any, b: Any) -> Tensor:
    matrix, right = _system(_matrix(a, "solve", is_square=True), b, "solve")
    return factors.solve(matrix, right) if right.ndim == 2 else factors.solve(matrix, right[:, None])[:, 0]


@defines(np.linalg.cholesky)
def _cholesky(a: Any, /, *, upper: bool = False) -> Tensor:
    matrix = _matrix(a, "cholesky", is_square=True)
    return factors.cholesky(matrix.T).T if one_of(upper, "upper", False, True) else factors.cholesky(matrix)


@defines(np.linalg.qr)
def _qr(a: Any, mode: str = "reduced") -> Any:
    matrix, mode = _matrix(a, "qr"), one_of(mode, "mode", "reduced", "complete", "r")
    result = QRResult(*factors.qr(matrix, _columns(matrix, mode == "complete", "qr")))
    return result.R if mode == "r" else result


@defines(np.linalg.eigh)
def _eigh(a: Any, UPLO: str = "L") -> EighResult:
    matrix = _matrix(a, "eigh", is_square=True)
    return EighResult(*factors.eigh(matrix if one_of(UPLO, "UPLO", "L", "U", "l", "u") in "Ll" else matrix.T))


@defines(np.linalg.eigvalsh)
def _eigvalsh(a: Any, UPLO: str = "L") -> Tensor:
    return _eigh(_matrix(a, "eigvalsh", is_square=True), UPLO).eigenvalues


@defines(np.linalg.svd)
def _svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    matrix, has_vectors = _matrix(a, "svd"), one_of(compute_uv, "compute_uv", True, False)
    is_full, is_wide = one_of(full_matrices, "full_matrices", True, False), matrix.shape[0] < matrix.shape[1]
    tall = matrix.T if is_wide else matrix
    u, s, vh = factors.svd(tall, _columns(tall, is_full and has_vectors, "svd"))
    if not has_vectors:
        return s
    return SVDResult(vh.T, s, u.T) if is_wide else SVDResult(u, s, vh)


@defines(np.linalg.svdvals)
def _svdvals(x: Any, /) -> Tensor:
    return _svd(_matrix(x, "svdvals"), compute_uv=False)


def _cutoff(matrix: Tensor, given: Number | None) -> Number:
    """The share of the greatest singular value, up to which the others are taken for rounding errors."""
    return max(matrix.shape) * epsilon(matrix.dtype) if given is None else given


@defines(np.linalg.matrix_rank)
def _matrix_rank(A: Any, tol: Number | None = None) -> Int:
    s = _svdvals(matrix := _matrix(A, "matrix_rank"))
    return (s > (s[0] * _cutoff(matrix, None) if tol is None else tol)).sum()


def _pseudo_inverse(matrix: Tensor, rcond: Number | None) -> tuple[Tensor, Int, Tensor]:
    u, s, vh = _svd(matrix, full_matrices=False)
    is_dropped = s <= s[0] * _cutoff(matrix, rcond)
    return (vh.T * np.where(is_dropped, 0, 1 / s)) @ u.T, (~is_dropped).sum(), s


@defines(np.linalg.pinv)
def _pinv(a: Any, rcond: Number | None = None) -> Tensor:
    return _pseudo_inverse(_matrix(a, "pinv"), rcond)[0]


@defines(np.linalg.lstsq)
def _lstsq(a: Any, b: Any, rcond: Number | None = None) -> tuple[Tensor, Tensor, Int, Tensor]:
    """The residuals are always there, since a shape cannot depend on the rank."""
    matrix, right = _system(_matrix(a, "lstsq"), b, "lstsq")
    inverse, rank, s = _pseudo_inverse(matrix, rcond)
    x = inverse @ right
    return x, np.square(matrix @ x - right).reshape(len(right), -1).sum(axis=0), rank, s


@defines(np.linalg.cond)
def _cond(x: Any) -> Number:
    s = _svdvals(_matrix(x, "cond"))
    return math.inf if s[-1] == 0 else s[0] / s[-1]


@defines(np.linalg.matrix_power)
def _matrix_power(a: Any, n: Int) -> Tensor:
    matrix, n = _matrix(a, "matrix_power", is_square=True), expect_known(n, "`np.linalg.matrix_power`")
    if n < 0:
        return _matrix_power(factors.inv(matrix), -n)
    matrix = array(a)  # Integers stay integers.
    if n < 2:
        return matrix if n else array(np.eye(len(matrix)), matrix.dtype)
    half = _matrix_power(matrix, n // 2)
    return half @ half @ matrix if n % 2 else half @ half


@defines(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    tensor = _floats(_as_operand(x))
    order, axes = _order_and_axes(tensor, ord, axis)
    sizes = np.abs(tensor)
    if order is None:
        return np.sqrt(np.sum(np.square(sizes), axis, keepdims=keepdims))
    if len(axes) == 2:
        total = _matrix_norm(tensor.permute(*axes), order)
        return np.full((1, 1), total) if keepdims else total
    if order in (math.inf, -math.inf):
        return (np.max if order > 0 else np.min)(sizes, axis, keepdims=keepdims)
    if order in (0, 1):
        return np.sum(sizes if order else (sizes != 0).astype(sizes.dtype), axis, keepdims=keepdims)
    return np.sum(sizes**order, axis, keepdims=keepdims) ** (1 / order)


def _matrix_norm(matrix: Tensor, order: Any) -> Number:
    if order == "nuc":
        return _svdvals(matrix).sum()
    sizes = _svdvals(matrix) if abs(order) == 2 else np.abs(matrix).sum(axis=0 if abs(order) == 1 else 1)
    return sizes.max() if order > 0 else sizes.min()


@in_cpython
def _as_operand(x: Any) -> Tensor:
    return as_operand(as_tensor(x, "`np.linalg.norm`"))


@in_cpython
def _order_and_axes(tensor: Tensor, order: Any, axis: Any) -> tuple[Any, tuple[int, ...]]:
    """The order is None for the root of the sum of squares."""
    order = expect_known(order, "`np.linalg.norm`")
    given = range(tensor.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    axes = tuple(views.as_axis(item, tensor.ndim) for item in given)
    if order is None or (order, len(axes)) in ((2, 1), ("fro", 2)):
        return None, axes
    if len(axes) == 1 and not isinstance(order, str):
        return order, axes
    if len(axes) == tensor.ndim == 2 and order in ("nuc", 1, -1, 2, -2, math.inf, -math.inf):
        return order, axes
    raise ValueError(f"`np.linalg.norm` cannot take `ord={order!r}` over {len(axes)} of a tensor's {tensor.ndim} axes.")
