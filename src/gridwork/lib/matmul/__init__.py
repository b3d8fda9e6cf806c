"""`scope.matmul`: checks a call, and hands it to the inner loop that suits the target and the scope."""

from __future__ import annotations

import importlib
from typing import Any

from gridwork.frontend.registry import native
from gridwork.lang.compile_time import target
from gridwork.lib.matmul.problem import Problem, checked

__all__ = ["checked", "multiply"]


@native
def _inner_loop(name: str) -> Any:
    """Its module is imported only now, so that `import gridwork` stays quick."""
    return importlib.import_module(f"{__name__}.{name}")


def multiply(scope: Any, problem: Problem) -> None:
    if target.kind == "cuda":
        _inner_loop("gpu").multiply(scope, problem)
    elif target.kind not in ("cpu", "check"):
        _inner_loop("tiled").multiply(scope, problem)
    elif target.kind == "cpu" and _inner_loop("cpu").is_worth_packing(scope, problem):
        _inner_loop("cpu").multiply(scope, problem)
    else:
        _inner_loop("plain").multiply(problem, scope.rank, scope.size)
