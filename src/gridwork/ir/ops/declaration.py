"""What the passes know about an operation. Every fact must be stated, since no default is safe for all."""

import enum
from typing import NamedTuple


class Effect(enum.Enum):
    """How freely the operation can be moved or dropped."""

    PURE = "a function of its operands, and of which thread runs it; it can be moved, shared or dropped"
    READS = "it stays in place, but is dropped if unused"
    WRITES = "it stays"
    COLLECTIVE = "it stays, and threads run it together, so it is never duplicated"
    CONTROL = "it holds regions, or ends one"


class Uniform(enum.Enum):
    """Which threads get the same result, given the same operands."""

    GRID = "all of them, so the result is as uniform as the operands"
    BLOCK = "those of a block"
    WARP = "those of a warp"
    THREAD = "none: each thread has its own"
    NO_RESULT = "it gives nothing"


class Memory(enum.Enum):
    """What the operation does to memory."""

    NONE = "it neither touches memory nor orders accesses"
    READS = "it reads data"
    WRITES = "it writes data or output, and may read too"
    CLOBBERS = "no access may be moved across it"


class Traits(NamedTuple):
    effect: Effect
    uniform: Uniform
    memory: Memory
    predicated: (
        bool  # Its first operand is a predicate. If that is false, it only notes a fault at `site`, and gives zeros.
    )
    cost: int = 1  # Roughly, in instructions.


ARITHMETIC = Traits(Effect.PURE, Uniform.GRID, Memory.NONE, predicated=False)

TRAITS: dict[str, Traits] = {}


def declare(traits: Traits, meanings: dict[str, str]) -> None:
    """Add operations to the IR. Each key names one or more, and its value says what they do, for the reader."""
    for name in " ".join(meanings).split():
        if name in TRAITS:
            raise ValueError(f"The IR operation `{name}` is declared twice.")
        TRAITS[name] = traits
