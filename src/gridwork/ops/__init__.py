"""`use`, and the built-in ops. Each op is imported when it is first wanted, so `import gridwork` stays quick."""

from typing import TYPE_CHECKING, Any

from gridwork.core.spelling import suggestion
from gridwork.ops import builtin

if TYPE_CHECKING:  # For editors.
    from gridwork.ops.builtin.copy.ops import contiguous  # noqa: F401
    from gridwork.ops.builtin.elementwise.ops import clip, map, round, where  # noqa: F401
    from gridwork.ops.builtin.fft.ops import fft, ifft  # noqa: F401
    from gridwork.ops.builtin.matmul.ops import matmul  # noqa: F401
    from gridwork.ops.builtin.rows.reductions import all, any, argmax, argmin, max, mean, min, prod, sum  # noqa: F401
    from gridwork.ops.builtin.rows.softmax import softmax  # noqa: F401
    from gridwork.ops.builtin.scan.ops import cumsum  # noqa: F401
    from gridwork.ops.builtin.sort.ops import argsort, sort, sort_pairs  # noqa: F401
    from gridwork.ops.dispatch.choice import use

__all__ = ["use", *builtin.FUNCTIONS, *builtin.NAMES, *builtin.ALIASES]


def __getattr__(name: str) -> Any:
    from gridwork.ops.dispatch import choice

    if name not in __all__:
        raise AttributeError(f"gw.ops has no {name!r}.{suggestion(name, __all__)}")
    globals()[name] = value = choice.use if name == "use" else builtin.load(name)
    return value


def __dir__() -> list[str]:
    return __all__
