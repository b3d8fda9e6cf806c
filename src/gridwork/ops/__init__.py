"""`use`, and the built-in ops. Each op is imported when it is first wanted, so `import gridwork` stays quick."""

from typing import TYPE_CHECKING, Any

from gridwork.ops import builtin
from gridwork.ops.dispatch import messages
from gridwork.ops.dispatch.choice import use

if TYPE_CHECKING:  # For editors.
    from gridwork.ops.builtin.copies import contiguous  # noqa: F401
    from gridwork.ops.builtin.elementwise import clip, round, where  # noqa: F401
    from gridwork.ops.builtin.fourier import fft, ifft  # noqa: F401
    from gridwork.ops.builtin.normalising import softmax  # noqa: F401
    from gridwork.ops.builtin.products import matmul  # noqa: F401
    from gridwork.ops.builtin.reductions import all, any, argmax, argmin, max, mean, min, prod, sum  # noqa: F401
    from gridwork.ops.builtin.scans import cumsum  # noqa: F401
    from gridwork.ops.builtin.sorting import argsort, sort, sort_pairs  # noqa: F401

__all__ = ["use", *builtin.NAMES, *builtin.ALIASES]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"gw.ops has no {name!r}.{messages.suggestion(name, __all__)}")
    globals()[name] = value = builtin.load(name)
    return value


def __dir__() -> list[str]:
    return __all__
