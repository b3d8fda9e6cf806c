"""Allocations, accesses and fences."""

from gridwork.ir.ops.declaration import ARITHMETIC, Effect, Memory, Traits, Uniform, declare

declare(
    Traits(Effect.READS, Uniform.BLOCK, Memory.NONE, predicated=False),
    {
        "shared": "(*extents) -> memory of `itemsize`-byte elements. Planning makes it `shared_at`.",
        "shared_at": "(offset, size) -> a pointer into the block's shared memory; both are in bytes.",
    },
)
# A pointer to a thread's own memory counts as uniform. What is loaded through it does not.
declare(
    Traits(Effect.READS, Uniform.GRID, Memory.NONE, predicated=False),
    {
        "workspace": "(*extents) -> global memory for one launch, maybe `zeroed`. Planned like `shared`.",
        "workspace_at": "(offset, size) -> a pointer into the launch's workspace; both are in bytes.",
        "local": "A pointer to `size` bytes of the thread's own.",
        "scratch": "A pointer to `size` bytes of the core's own, until the enclosing `lanes` loop ends.",
        "table": "A pointer to the read-only bytes `data`.",
    },
)
declare(ARITHMETIC, {"address": "(pointer) -> its address as a u64, for inline assembly."})

# On a GPU, a load or a store may be part of a wide access: `beyond` elements past the index, and aligned to `align`.
# With `unit`, an element is that many bytes, whatever is moved. Loads with one `run`, a number and a size in bytes, may
# be served by one read of that size. A load is `read_only` if nothing writes its memory while the kernel runs.
declare(Traits(Effect.READS, Uniform.GRID, Memory.READS, predicated=True), {"load": "(predicate, pointer, index)"})
declare(
    Traits(Effect.WRITES, Uniform.NO_RESULT, Memory.WRITES, predicated=True),
    {"store": "(predicate, pointer, index, value)"},
)
declare(
    Traits(Effect.WRITES, Uniform.THREAD, Memory.WRITES, predicated=True),
    {
        "atomic": "(predicate, pointer, index, *values) -> the old value; has `kind`, `order` and `scope`. "
        "An add that is `buffered` may be put off until the launch ends. Neighbouring adds with the same "
        "number in `group`, which also has the constant in the index, may be summed within the warp first."
    },
)
declare(
    Traits(Effect.WRITES, Uniform.NO_RESULT, Memory.CLOBBERS, predicated=False),
    {
        "fence": "Order this thread's accesses as the threads of `scope` see them.",
        "call_end": "A call has returned that made each `shared` whose `number` is past `since`.",
        "keep_apart": "Does nothing, but code beside it is not merged with another branch's.",
    },
)
