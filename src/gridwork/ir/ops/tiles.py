"""Operations on whole tiles. `lib/tiles/` turns them into threads' code as soon as the frontend ends.

An attribute `body` is a function of elements. Its `captured` values are the last operands. A reduction
also has the `identity` of its first tile, and NumPy's name for it as its `kind`.
"""

from gridwork.ir.ops.declaration import Effect, Memory, Traits, Uniform, declare

declare(
    Traits(Effect.READS, Uniform.GRID, Memory.NONE, predicated=False),
    {
        "tile_arange": "0, 1, 2, … as i64.",
        "tile_map": "(*tiles, *captured) -> `body` of each element. The tiles, if any, have the result's shape.",
        "tile_view": "(tile) -> its elements, as `view` arranges them.",
        "tile_concatenate": "(*tiles) -> those, one after another along `axis`.",
        "tile_reduce": "(*tiles, *captured) -> each with its `axes` cut to 1 by `body`, which commutes.",
        "tile_scan": "(*tiles, *captured) -> each, scanned along `axis` by `body`.",
        "tile_sort": "(tile, *captured) -> it in order along `axis`, and each element's i32 place. `body` is `<`.",
        "tile_dot": "(a, b, *acc) -> a @ b + acc.",
        "tile_item": "(tile) -> the parts of its only element.",
    },
)
declare(
    Traits(Effect.READS, Uniform.GRID, Memory.READS, predicated=False),
    {"tile_load": "(*window) -> its elements, with zeros outside it. See `lib/tiles/windows.py`."},
)
declare(
    Traits(Effect.WRITES, Uniform.GRID, Memory.WRITES, predicated=False),
    {
        "tile_each": "A `tile_map` whose `body` uses memory or may fail.",
        "tile_store": "(tile, *window). Store it, or with `adds`, add it atomically.",
    },
)
declare(
    Traits(Effect.WRITES, Uniform.NO_RESULT, Memory.NONE, predicated=False),
    {"tile_fetched": "What comes before this in its loop is a pipeline's `fetch`. Has `stages`."},
)
declare(
    Traits(Effect.WRITES, Uniform.NO_RESULT, Memory.CLOBBERS, predicated=False),
    {"tile_flush": "Wait for the stores that this thread has handed to TMA."},
)

# Only planning makes these. Each `ring_` has a `pipeline`, or a `ring` of one.
declare(
    Traits(Effect.WRITES, Uniform.GRID, Memory.CLOBBERS, predicated=False),
    {
        "tile_wait": "(*products, *operands) -> the products, once at most `pending` later ones are unfinished.",
        "tile_prime": "Make room for the operands that the `product`, by `mma`, keeps from each step for the next.",
        "ring_open": "Set the pipeline up.",
        "ring_lookahead": "How many steps ahead its loads are, as an i64; those of TMA if `by_tma`.",
        "ring_is_producer": "Whether this warp is the one that starts that ring's loads by TMA.",
        "ring_lags": "Whether TMA refills the stage before the one that is released.",
        "ring_copy": "(step, *window). Start that step's `cp.async` copies.",
        "ring_load": "(position, *corner). Start a load by TMA. A position is a step, plus any that it resumed from.",
        "ring_resume": "(position). The loop that follows has its first step there.",
        "ring_wrap": "(position) -> a small one that has the same stage and phase.",
        "ring_commit": "End a step's group of `cp.async` copies.",
        "ring_advance": "Wait for this step's `cp.async` copies, and for all threads.",
        "ring_await": "(step). Wait for TMA to load that step's stage.",
        "ring_release": "(step). Let TMA overwrite that step's stage.",
        "ring_close": "Wait for loads that are still under way.",
    },
)
declare(
    Traits(Effect.READS, Uniform.GRID, Memory.NONE, predicated=False),
    {
        "tile_copy": "(tile) -> the same, cast, with a place of its own. In memory, its lines may be along `axis`.",
        "ring_stage": "(step) -> the tile in that step's stage. It is `held` if it belongs to the step before.",
    },
)
