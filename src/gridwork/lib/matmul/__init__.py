"""`scope.matmul`: checks a call, and hands it to the inner loop that suits the target and the scope."""

from __future__ import annotations

import importlib
from typing import Any

from gridwork.frontend.registry import native
from gridwork.lang.python.compile_time import target
from gridwork.lang.tensors import overlap
from gridwork.lang.threads.synchronisation import is_users_call
from gridwork.lib.matmul.problem import Problem, checked
from gridwork.lib.operands import read_then_write

__all__ = ["checked", "multiply"]


@native
def _inner_loop(name: str) -> Any:
    """Its module is imported only now, so that `import gridwork` stays quick."""
    return importlib.import_module(f"{__name__}.{name}")


def multiply(scope: Any, problem: Problem) -> None:
    if _overlaps(problem):
        _multiply_through_temporaries(scope, problem)
    else:
        _multiply_apart(scope, problem)


@native
def _overlaps(problem: Problem) -> Any:
    """The host sees to it that the library's own kernels are given operands that lie apart."""
    return is_users_call() and overlap.some(overlap.overlaps(problem.out, operand) for operand in problem[:2])


def _multiply_through_temporaries(scope: Any, problem: Problem) -> None:
    def dot(row: Any, col: Any) -> Any:
        total = problem.total(0)
        for step in range(problem.shape[2]):
            total += problem.total(problem.a[row, step]) * problem.total(problem.b[step, col])
        return total

    what = "The `out` of `matmul` overlaps `a` or `b`"
    read_then_write(scope, what, problem.out.shape, problem.total, dot, problem.store)


def _multiply_apart(scope: Any, problem: Problem) -> None:
    if target.kind == "cuda":
        _inner_loop("gpu").multiply(scope, problem)
    elif target.kind not in ("cpu", "check"):
        _inner_loop("tiled").multiply(scope, problem)
    elif target.kind == "cpu" and _inner_loop("cpu").is_worth_packing(scope, problem):
        _inner_loop("cpu").multiply(scope, problem)
    else:
        _inner_loop("plain").multiply(problem, scope.rank, scope.size)
