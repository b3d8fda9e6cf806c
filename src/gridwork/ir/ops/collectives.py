"""What threads do together, and the marks by which passes check that they are together."""

from gridwork.ir.ops.declaration import Effect, Memory, Traits, Uniform, declare

# Each of these three waits for the threads of `scope`, which may be a group of a warp's lanes.
# With `is_whole`, none of them is missing.
declare(
    Traits(Effect.COLLECTIVE, Uniform.NO_RESULT, Memory.CLOBBERS, predicated=False),
    {"barrier": "Wait for the threads of `scope` that have not exited, and fence."},
)
declare(
    Traits(Effect.COLLECTIVE, Uniform.WARP, Memory.CLOBBERS, predicated=False),
    {
        "shuffle": "(value, lane) -> that lane's value, or its own if that lane is not running.",
        "ballot": "(flag) -> a u32 with a bit for each running lane whose flag is set.",
    },
)

declare(
    Traits(Effect.WRITES, Uniform.NO_RESULT, Memory.NONE, predicated=False),
    {"resident": "Does nothing, but the launch must run all of its blocks at once."},
)
declare(
    Traits(Effect.READS, Uniform.GRID, Memory.NONE, predicated=False),
    {
        "may_be_partial": "Whether some of the block may not get here. A pass makes it a constant.",
        "must_wait": "False if the `if` on this only repeats the wait `key`. A pass answers it.",
    },
)
declare(
    Traits(Effect.WRITES, Uniform.NO_RESULT, Memory.CLOBBERS, predicated=False),
    {
        "collective": "(*operands). Marks a scope's call, until the frontend has ended.",
        "uniform": "(*values). Likewise: all of `scope` have the same, maybe only `unless_returned`.",
        "join": "For the interpreter: no thread may get here while others wait at a collective above.",
    },
)
