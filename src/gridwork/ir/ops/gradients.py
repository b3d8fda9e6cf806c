"""What the frontend makes only in code that is being differentiated. `lib/autodiff/` leaves none of these behind."""

from gridwork.ir.ops.declaration import ARITHMETIC, Effect, Memory, Traits, Uniform, declare

declare(
    Traits(Effect.READS, Uniform.THREAD, Memory.NONE, predicated=False),
    {"call": "(*inputs, *captured) -> what its `callee` gives, which has a rule for its gradient."},
)
declare(
    Traits(Effect.COLLECTIVE, Uniform.THREAD, Memory.CLOBBERS, predicated=False),
    {"effect_call": "A `call` that writes memory or waits."},
)
declare(
    ARITHMETIC,
    {
        "indexed": "(*indices) -> True. A view whose predicate has this lies at those indices of its tensor's `axes`.",
        "share_start": "(start, first, end, most) -> `start`, where a thread's share of a `scope.range` begins.",
        "share_index": "(index, *bounds) -> `index`, along one `axis` of a `scope.range` of a shape.",
    },
)
declare(
    Traits(Effect.WRITES, Uniform.NO_RESULT, Memory.NONE, predicated=False),
    {"most_turns": "The loop that this is in goes round at most `count` times."},
)
