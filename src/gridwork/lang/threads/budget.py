"""What library code may use in one attempt at compiling a kernel. If that proves too much, there is another attempt."""

from dataclasses import dataclass

from gridwork.frontend.session import SessionVar, active


@dataclass
class Budget:
    shared_bytes: int  # The most that one call may take as scratch memory.
    disabled_strategies: frozenset[str] = frozenset()  # Those that library code has found it must not use.
    disabled_on_error: frozenset[str] = frozenset()  # Those without which a `CompileError` might go away.
    largest_scratch: int = 0  # The most that one call took.


budget = SessionVar(lambda: Budget(active().target.max_shared_bytes))


def disable(strategy: str) -> None:
    """Have the kernel compiled again, without `strategy`."""
    budget.get().disabled_strategies |= {strategy}


def disable_on_error(strategy: str) -> None:
    """If the kernel does not compile, have it tried again without `strategy`."""
    budget.get().disabled_on_error |= {strategy}


def is_disabled(strategy: str) -> bool:
    return strategy in budget.get().disabled_strategies
