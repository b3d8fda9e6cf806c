"""What only NVIDIA GPUs have, and what the interpreter runs in its place.

A false `enabled` skips an operation. Unlike a predicate, it notes no fault.
"""

from gridwork.ir.ops.declaration import ARITHMETIC, Effect, Memory, Traits, Uniform, declare

declare(
    Traits(Effect.COLLECTIVE, Uniform.THREAD, Memory.CLOBBERS, predicated=False),
    {"asm": "Inline PTX. In `text`, `$0`, `$1`, … are the results, then the operands."},
)
declare(
    Traits(Effect.READS, Uniform.GRID, Memory.READS, predicated=False),
    {"sample": "(handle, *coordinates) -> the four f32 channels that a CUDA texture object gives."},
)
declare(
    Traits(Effect.WRITES, Uniform.NO_RESULT, Memory.WRITES, predicated=True),
    {
        "red": "(predicate, pointer, index, *words). Add to neighbouring `element`s of global memory, each atomically "
        "and relaxed. A word is an f32, or a u32 of two narrower floats. The index counts elements.",
    },
)

# Narrow numbers side by side, the first in the lowest bits. `passes/lower/packing/` makes these.
declare(
    ARITHMETIC,
    {
        "permute": "(a, b, selector) -> a u32 with one of their eight bytes for each nibble of the selector.",
        "join_halves": "(low, high) -> a u32 of two 16-bit integers.",
        "and_xor": "(x, mask, flip) -> x & mask ^ flip",
        "narrow_pair": "(low, high) -> the two f32s, as a cast to `element` gives them.",
        "widen_pair": "(u16) -> its two 8-bit `element`s as f16s.",
        "narrow_arithmetic": "(a, b) -> the `operation` on each 16-bit `element` of two u32s or u16s.",
    },
)

declare(ARITHMETIC, {"opaque_false": "False, but the assembler cannot tell."})

# Tensor cores.
declare(
    Traits(Effect.COLLECTIVE, Uniform.THREAD, Memory.NONE, predicated=False),
    {"mma": "(*a, *b, *c) -> a @ b + c over a warp. `b` is `depth` registers of `element`s."},
)
declare(
    Traits(Effect.COLLECTIVE, Uniform.THREAD, Memory.READS, predicated=True),
    {
        "ldmatrix": "(predicate, pointer, index) -> a u32 of each matrix; zeros if any lane's predicate is false. "
        "The index counts `unit` bytes. Has `transpose`.",
    },
)
declare(
    Traits(Effect.COLLECTIVE, Uniform.NO_RESULT, Memory.WRITES, predicated=True),
    {"stmatrix": "(predicate, pointer, index, *registers). The mirror of `ldmatrix`."},
)
declare(
    Traits(Effect.COLLECTIVE, Uniform.THREAD, Memory.CLOBBERS, predicated=False),
    {
        "wgmma": "(accumulate, pointer, byte, *a, *c) -> a @ b + c, once it has been waited for. `b` is the tile's "
        "form, and so is `a` if that is a pointer and a byte too, and not four registers.",
    },
)
declare(
    Traits(Effect.COLLECTIVE, Uniform.GRID, Memory.CLOBBERS, predicated=False),
    {
        "wgmma_fence": "(*registers) -> the same, now fit for `wgmma`.",
        "wgmma_commit": "End the warpgroup's current group of multiplications.",
        "wgmma_wait": "(*accumulator) -> the same, once at most `pending` groups are unfinished.",
    },
)

# Asynchronous copies.
declare(
    Traits(Effect.WRITES, Uniform.NO_RESULT, Memory.WRITES, predicated=True),
    {
        "cp_async": "(predicate, pointer, index, source, index, count). Start to write `size` bytes: `count` of the "
        "source's, then zeros. The indices count `unit` and `source_unit` bytes.",
    },
)
declare(
    Traits(Effect.WRITES, Uniform.NO_RESULT, Memory.WRITES, predicated=False),
    {
        "tma_load": "(enabled, pointer, index, tensor, barrier, index, blocks, *corner). Start to copy a box of `map`; "
        "to a mask of the cluster's blocks if `multicast`. If it is not enabled, the barrier still gets the bytes.",
        "tma_store": "(enabled, pointer, index, tensor, *corner). Start to copy a box to `map`, or it `adds` it.",
    },
)
declare(
    Traits(Effect.WRITES, Uniform.NO_RESULT, Memory.CLOBBERS, predicated=False),
    {
        "cp_async_commit": "End this thread's current group of copies.",
        "cp_async_wait": "Wait until at most `pending` of this thread's groups are unfinished.",
        "tma_prefetch": "(tensor). Start to read the description of `map` into its cache.",
        "tma_commit": "End this thread's current group of stores.",
        "tma_wait": "Wait until at most `pending` groups are unfinished, or with `reads_only`, reading.",
        "schedule_barrier": "(opaque_false). Does nothing, but the assembler moves no instruction across it.",
        "fence_async": "Order ordinary accesses and TMA's or wgmma's; in any memory, or `shared_only`.",
    },
)

# Barriers.
declare(
    Traits(Effect.WRITES, Uniform.NO_RESULT, Memory.CLOBBERS, predicated=False),
    {
        "mbarrier_init": "(pointer). Make a barrier of each u64 there, for that many `arrivals`.",
        "mbarrier_inval": "(pointer). Invalidate `count` barriers there, so that they can be made again.",
        "mbarrier_arrive": "(enabled, pointer, index, bytes, *block). Arrive, here or in that block of the cluster, "
        "and expect that many bytes.",
        "mbarrier_wait": "(enabled, pointer, index, parity). Wait until the phase has another parity.",
        "grid_dependency_sync": "The launch may start before the one ahead of it ends. Wait for that.",
    },
)
declare(
    Traits(Effect.WRITES, Uniform.THREAD, Memory.CLOBBERS, predicated=False),
    {
        "mbarrier_test": "(pointer, index, parity) -> whether `mbarrier_wait` would go on.",
        "barrier_arrive": "(number, count) -> a ticket. The interpreter's arrival at a barrier for `total`.",
        "barrier_test": "(number, ticket) -> whether all have come, in the block or `in_cluster`.",
    },
)
declare(
    Traits(Effect.COLLECTIVE, Uniform.NO_RESULT, Memory.CLOBBERS, predicated=False),
    {
        "named_barrier": "(number). Arrive among `threads`, and if `waits`, wait for them.",
        "cluster_barrier": "Wait for every thread of the cluster. Maybe it `fences` too.",
    },
)
declare(
    Traits(Effect.COLLECTIVE, Uniform.BLOCK, Memory.CLOBBERS, predicated=False),
    {"barrier_count": "A block's barrier -> a u32, how many threads came to it."},
)

# Warps and warpgroups.
declare(
    Traits(Effect.COLLECTIVE, Uniform.THREAD, Memory.CLOBBERS, predicated=False),
    {"elect": "True in one lane of a whole warp, and always the same one."},
)
declare(
    Traits(Effect.COLLECTIVE, Uniform.GRID, Memory.CLOBBERS, predicated=False),
    {"same_in_warp": "(u32) -> the same, with a promise to the assembler that all lanes agree."},
)
declare(
    Traits(Effect.COLLECTIVE, Uniform.NO_RESULT, Memory.CLOBBERS, predicated=False),
    {"setmaxnreg": "Make a warpgroup's share of registers `count` a thread, which `grows` it."},
)
