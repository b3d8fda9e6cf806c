"""Arithmetic, threads' indices, faults and control flow. Each math intrinsic is declared beside its portable body."""

from gridwork.ir.ops.declaration import ARITHMETIC, Effect, Memory, Traits, Uniform, declare

declare(
    ARITHMETIC,
    {
        "add sub mul": "Integers wrap; `no_wrap` says that none occurs. A pass may fuse floats if `contract`.",
        "neg": "Flip a float's sign.",
        "and or xor": "Bitwise, on integers or bools.",
        "shl shr": "Shift by a count of the same type. A count out of range shifts every bit out.",
        "min max": "Of two integers.",
        "eq ne lt le": "Compare two numbers of one type. Only `ne` holds for NaN.",
        "inrange": "(index, extent): 0 <= index < extent, where the extent is never negative.",
        "in_bounds": "`inrange` of an (index, extent) for each of `axes`. Only the interpreter has it.",
        "select": "(condition, if_true, if_false)",
        "cast": "Integers wrap, floats round, and a float saturates to an integer, with NaN as 0.",
        "bitcast": "The same bits as another type.",
    },
)
declare(ARITHMETIC._replace(cost=10), {"div": "Divide floats; `approximate` allows the hardware's quick way."})
declare(
    ARITHMETIC._replace(cost=20),
    {
        "floordiv mod": "As in Python, but 0 for a zero divisor. `natural`: a >= 0 and b > 0. `near`: -b <= a < 2 * b.",
        "deferred": "A call on floats, which a pass has `expand` inline once it knows their type.",
    },
)
declare(
    Traits(Effect.READS, Uniform.GRID, Memory.NONE, predicated=False),
    {"pin": "(integer) -> the same, but an optimiser can neither see that nor move it. Only for GPUs."},
)

declare(ARITHMETIC, {"after": "(earlier, value) -> `value`, but not before `earlier` has arrived. Only for CUDA."})

# Indices. Each is an i64.
declare(
    Traits(Effect.PURE, Uniform.THREAD, Memory.NONE, predicated=False, cost=0),
    {
        "thread_idx": "As in CUDA, along `axis`.",
        "thread_rank": "The thread's number in its block, with x fastest. `is_x` if that is all.",
    },
)
declare(
    Traits(Effect.PURE, Uniform.BLOCK, Memory.NONE, predicated=False, cost=0),
    {"block_idx": "As in CUDA, along `axis`."},
)
declare(
    Traits(Effect.PURE, Uniform.GRID, Memory.NONE, predicated=False, cost=0),
    {"block_dim grid_dim": "As in CUDA, along `axis`."},
)

# Faults and output.
declare(
    Traits(Effect.WRITES, Uniform.NO_RESULT, Memory.NONE, predicated=True),
    {"require": "(predicate). Does nothing but note the fault."},
)
declare(
    Traits(Effect.READS, Uniform.THREAD, Memory.NONE, predicated=False),
    {"faulted": "Whether this thread has noted a fault. A target may answer for the warp, and must if `is_whole`."},
)
declare(
    Traits(Effect.WRITES, Uniform.NO_RESULT, Memory.CLOBBERS, predicated=False),
    {"fail": "(*values). Report a fault at `site` now, unless one was noted before. `exit` follows."},
)
declare(
    Traits(Effect.WRITES, Uniform.NO_RESULT, Memory.WRITES, predicated=False),
    {"print": "(*values). Add the message of `site` to the queue's output."},
)

# Control flow. The uniformity of these results also depends on which threads take each jump.
declare(
    Traits(Effect.CONTROL, Uniform.GRID, Memory.NONE, predicated=False),
    {
        "block": "Run the region. Its results come from the `leave` that exits it.",
        "for": "(start, stop, step, *initial) -> the carried values. The region takes the counter, then those. "
        "The step is positive, and the counter does not overflow. `unroll` says how many iterations to do at a time. "
        "With `lanes`, which only the CPU has, there are 32 that run in step, and none is carried.",
    },
)
declare(
    Traits(Effect.CONTROL, Uniform.NO_RESULT, Memory.NONE, predicated=False),
    {
        "if": "(condition). Run the first region or the second. With `shortcut`, the second is right in either case. "
        "With `is_likely`, that is rarely run.",
        "loop": "(*initial). Run the region again at each `repeat`. Only a `leave` or `exit` ends it.",
        "leave": "(*results). Go to the end of the enclosing block `target`.",
        "repeat": "(*carried). Begin the next iteration. It stands only at the end of a loop's region.",
        "exit": "End this thread, and report its fault if it noted one. `returns` if the user wrote it, and "
        "`has_failed` if it surely did note one.",
        "unreachable": "Control never gets here.",
    },
)
