"""`scope.matmul`: checks a call, and hands it to the inner loop that suits the target and the scope."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gridwork.core.aliases import Bool, Int
from gridwork.frontend.registry import in_cpython
from gridwork.lang.differentiable import is_differentiating
from gridwork.lang.python.compile_time import target
from gridwork.lang.tensors import overlap
from gridwork.lang.threads.synchronisation import is_users_call
from gridwork.lib.matmul.problem import Problem, checked
from gridwork.lib.operands import read_then_write

if TYPE_CHECKING:
    from gridwork.lib.scopes.base import Scope

__all__ = ["checked", "multiply"]


def multiply(scope: Scope, problem: Problem) -> None:
    if _overlaps(problem):
        _multiply_through_temporaries(scope, problem)
    else:
        _main_loop()(scope, problem)


@in_cpython
def _overlaps(problem: Problem) -> Bool:
    """Whether `out` may share memory with an operand. The library's own kernels are given ones that lie apart."""
    return is_users_call() and overlap.some(overlap.overlaps(problem.out, operand) for operand in problem[:2])


def _multiply_through_temporaries(scope: Scope, problem: Problem) -> None:
    def dot(row: Int, col: Int) -> Any:
        total = problem.total(0)
        for step in range(problem.shape[2]):
            total += problem.total(problem.a[row, step]) * problem.total(problem.b[step, col])
        return total

    what = "The `out` of `matmul` overlaps `a` or `b`"
    read_then_write(scope, what, problem.out.shape, problem.total, dot, problem.store)


@in_cpython
def _main_loop() -> Any:
    """The target's `multiply`. It is imported only now, so that `import gridwork` stays quick."""
    if is_differentiating():
        from gridwork.lib.matmul.gpu import differentiably as multiply
    elif target.kind == "cpu":
        from gridwork.lib.matmul.cpu import multiply
    elif target.kind == "check":
        from gridwork.lib.matmul.plain import multiply
    else:
        from gridwork.lib.matmul.gpu import multiply
    return multiply
