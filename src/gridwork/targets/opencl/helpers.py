"""The C functions that kernels call. A program gets only those that it uses."""

from gridwork.core import opencl_image

FLOOR_DIVIDE = """
{T} gw_floordiv_{T}({T} a, {T} b) {{
    if (b == 0) return 0;
    if (b == -1) return ({T})(0 - (u{T})a);
    {T} rest = a % b;
    return a / b - (rest != 0 && (rest ^ b) < 0);
}}"""

MODULO = """
{T} gw_mod_{T}({T} a, {T} b) {{
    if (b == 0 || b == -1) return 0;
    {T} rest = a % b;
    return rest != 0 && (rest ^ b) < 0 ? rest + b : rest;
}}"""

# NVIDIA's compiler takes a quotient that it can see is 0 / 0 not to be NaN, so it is not shown the division.
DIVIDE = """
{T} gw_divide_{T}({T} a, {T} b) {{
#if defined(GW_NVIDIA) && !(defined(GW_SOFT_F64) && {bits} == 64)
    asm("div.rn.f{bits} %0, %0, %1;" : "+{register}"(a) : "{register}"(b));
    return a;
#else
    return a / b;
#endif
}}"""

# `half` is only pointed to, which needs no extension.
# OpenCL converts `half` only through a pointer. In a kernel with barriers, PoCL 3.0 can give each thread its own
# variable and yet pass the first thread's address to the built-in, so there the bits are worked out by hand.
WIDEN_F16 = """
float gw_widen_f16(ushort bits) {
#if defined(GW_POCL)
    uint size = bits & 0x7fffu, moved = size << 13;
    uint finite = size < 0x400 ? as_uint(size * 0x1p-24f) : moved + 0x38000000;
    return as_float((size < 0x7c00 ? finite : moved | 0x7f800000) | (bits & 0x8000u) << 16);
#else
    ushort_any held = bits;
    return vload_half(0, (const half *)&held);
#endif
}"""

NARROW_F16 = """
ushort gw_narrow_f16(float x) {
#if defined(GW_POCL)
    // The last place of 0.5f is the smallest subnormal half, so adding it rounds those.
    uint size = as_uint(x) & 0x7fffffff, subnormal = as_uint(as_float(size) + 0.5f) - as_uint(0.5f);
    uint normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    uint code = size < 0x38800000 ? subnormal : size < 0x47800000 ? normal : size > 0x7f800000 ? 0x7e00 : 0x7c00;
    return code | as_uint(x) >> 31 << 15;
#else
    ushort_any held;
    vstore_half_rte(x, 0, (half *)&held);
    return held;
#endif
}"""

WIDEN_BF16 = """
float gw_widen_bf16(ushort bits) {
    return as_float((uint)bits << 16);
}"""

NARROW_BF16 = """
ushort gw_narrow_bf16(float x) {
    uint bits = as_uint(x);
    return (x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}"""

ADD_FLOAT = """
{T} gw_add_{space}_{T}(volatile {space} {U}_any *place, {T} value) {{
    {U} old, seen = *place;
    do {{
        old = seen;
        seen = {swap}(place, old, as_{U}({sum}));
    }} while (seen != old);
    return as_{T}(old);
}}"""

ADD_NARROW = """
ushort gw_add_{space}_{T}(volatile {space} ushort_any *place, ushort value) {{
    uint upper = (size_t)place >> 1 & 1, shift = upper * 16;
    volatile {space} uint_any *pair = (volatile {space} uint_any *)(place - upper);
    uint old, seen = *pair;
    do {{
        old = seen;
        uint sum = gw_narrow_{T}(gw_widen_{T}(old >> shift) + gw_widen_{T}(value));
        seen = atomic_cmpxchg(pair, old, (old & ~(0xffffu << shift)) | sum << shift);
    }} while (seen != old);
    return old >> shift;
}}"""

# OpenCL 1.2's own fence speaks only of one work-group.
DEVICE_FENCE = """
void gw_device_fence(void) {
#if defined(GW_NVIDIA)
    asm volatile("membar.gl;" ::: "memory");
#elif defined(GW_POCL) && !defined(__NVPTX__)
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
#elif __OPENCL_C_VERSION__ == 200 || defined(GW_ORDERS_MEMORY)
    atomic_work_item_fence(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE, memory_order_seq_cst, memory_scope_device);
#else
    mem_fence(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE);
#endif
}"""

ROLL_CALL = f"""
// All of the blocks, if they have signed in. If not, one block closes the roll and gets its count, and the rest get 0.
uint gw_roll_call(volatile global uint *roll, uint blocks) {{
    uint closed = 1u << 31, seen = atomic_inc(roll) + 1, patience = roll[{opencl_image.ROLL_PATIENCE}];
    for (uint idle = 0; seen < blocks; idle++) {{
        uint now = atomic_cmpxchg(roll, seen, idle < patience ? seen : seen | closed);
        if (now != seen) seen = now, idle = 0;
        else if (idle >= patience) return roll[{opencl_image.ROLL_PRESENT}] = seen;
    }}
    return seen == blocks ? blocks : 0;
}}"""

FAULT_RECORD = f"""
// The queue's one fault record, or null if another thread has it.
global ulong *gw_fault_record(global ulong *status) {{
    volatile global uint_any *lock = (volatile global uint_any *)(status + {opencl_image.FAULT_LOCK});
    return *lock || atomic_xchg(lock, 1u) ? 0 : status + {opencl_image.FAULT_RECORD};
}}"""

PRINT_RECORD = f"""
// Room for a message, or null. The first that does not fit leaves a zero, which tells the reader where to stop.
global ulong *gw_print_record(global ulong *status, global ulong *printed, uint words) {{
    volatile global uint_any *used = (volatile global uint_any *)(status + {opencl_image.PRINT_USED});
    ulong capacity = status[{opencl_image.PRINT_CAPACITY}];
    if (*used > capacity) return 0;
    ulong start = atomic_add(used, words);
    if (start + words <= capacity) return printed + start;
    if (start <= capacity) printed[start] = 0;
    return 0;
}}"""

# Threads exchange through a board with two sides, used by turns, so that one barrier is enough for each exchange.

ANY = """
bool gw_any(volatile local uint *stamps, uint turn, bool flag) {
    if (flag) stamps[turn & 1] = turn;
    barrier(CLK_LOCAL_MEM_FENCE);
    return stamps[turn & 1] == turn;
}"""

BALLOT = """
uint gw_ballot(local uint_any *flags, uint turn, uint rank, bool flag) {
    flags += (turn & 1) * (SLOTS / 4);
    ((local uchar *)flags)[rank] = flag;
    barrier(CLK_LOCAL_MEM_FENCE);
    uint first = rank & ~31u, bits = 0;
    // The product gathers the lowest bits of four bytes.
#define GW_FOUR(i) bits |= (flags[first / 4 + i] & 0x01010101u) * 0x01020408u >> 24 << 4 * i;
    GW_FOUR(0) GW_FOUR(1) GW_FOUR(2) GW_FOUR(3) GW_FOUR(4) GW_FOUR(5) GW_FOUR(6) GW_FOUR(7)
    return first + 32 > THREADS ? bits & ((1u << THREADS % 32) - 1) : bits;
}"""

SHUFFLE = """
uint gw_shuffle(local uint *values, uint turn, uint rank, uint value, uint lane) {
    values += (turn & 1) * SLOTS;
    values[rank] = value;
    barrier(CLK_LOCAL_MEM_FENCE);
    uint source = (rank & ~31u) | (lane & 31);
    return values[THREADS % 32 == 0 || source < THREADS ? source : rank];
}"""

SHUFFLE_AMONG = """
uint gw_shuffle_among(local uint *values, local uint_any *flags, uint turn, uint rank, bool on, uint value, uint lane) {
    local uchar *running = (local uchar *)flags + (turn & 1) * SLOTS;
    values += (turn & 1) * SLOTS;
    values[rank] = value;
    running[rank] = on;
    barrier(CLK_LOCAL_MEM_FENCE);
    uint source = (rank & ~31u) | (lane & 31);
    return values[source < THREADS && running[source] ? source : rank];
}"""

# The runtime defines one `GW_…_SUB_GROUPS` if it has seen sub-groups hold neighbouring threads. With Intel's extensions
# a kernel asks for 32. Otherwise it gets what the driver likes, and the runtime accepts 32 or 64.
SUB_GROUP_SIZE = """\
#ifdef GW_INTEL_SUB_GROUPS
__attribute__((intel_reqd_sub_group_size(32)))
#endif"""

SUB_GROUPS = """
#define GW_FIRST_LANE (get_sub_group_local_id() & 32)
#define GW_VOTES(flag) (uint)(sub_group_reduce_add((ulong)(flag) << get_sub_group_local_id()) >> GW_FIRST_LANE)
#if defined(GW_INTEL_SUB_GROUPS)
#define gw_from_lane(value, lane) intel_sub_group_shuffle((uint)(value), (uint)(lane) & 31)
#define gw_ballot(flags, turn, rank, flag) sub_group_reduce_add((uint)(flag) << rank % 32)
#elif defined(GW_KHR_SUB_GROUPS)
#define gw_from_lane(value, lane) sub_group_shuffle((uint)(value), GW_FIRST_LANE | ((uint)(lane) & 31))
#define gw_ballot(flags, turn, rank, flag) GW_VOTES(flag)
#elif defined(GW_AMD_SUB_GROUPS)
#define gw_from_lane(value, lane) (uint)__builtin_amdgcn_ds_bpermute(4 * (GW_FIRST_LANE | ((uint)(lane) & 31)), value)
#define gw_ballot(flags, turn, rank, flag) (uint)(__builtin_amdgcn_uicmp(flag, 0, 33 /* != */) >> GW_FIRST_LANE)
#elif defined(GW_PLAIN_SUB_GROUPS)
// With no shuffle, values go through local memory, but only the sub-group waits.
uint gw_from_any_lane(local uint *values, uint turn, uint rank, uint value, uint lane) {
    values += (turn & 1) * SLOTS;
    values[rank] = value;
    sub_group_barrier(CLK_LOCAL_MEM_FENCE);
    return values[(rank & ~31u) | (lane & 31)];
}
uint gw_from_one_lane(uint value, uint lane) {
    uint lower = sub_group_broadcast(value, lane & 31);
    uint upper = sub_group_broadcast(value, (get_sub_group_size() - 1 & 32) | (lane & 31));
    return GW_FIRST_LANE ? upper : lower;
}
uint gw_if_running(uint votes, uint lane, uint moved, uint value) { return votes >> (lane & 31) & 1 ? moved : value; }
#define gw_ballot(flags, turn, rank, flag) GW_VOTES(flag)
#define gw_shuffle gw_from_any_lane
#define gw_broadcast(values, turn, rank, value, lane) gw_from_one_lane(value, lane)
#define gw_shuffle_among(values, flags, turn, rank, on, value, lane) \\
    gw_if_running(GW_VOTES(on), lane, gw_from_any_lane(values, turn, rank, value, lane), value)
#endif
#ifdef gw_ballot
#define gw_warp_barrier sub_group_barrier
#else
#define gw_warp_barrier barrier
#endif
#ifndef gw_broadcast
#define gw_broadcast gw_shuffle
#endif
#ifdef gw_from_lane
uint gw_from_running(bool on, uint value, uint lane) {
    uint moved = gw_from_lane(value, lane);
    return gw_from_lane(on, lane) ? moved : value;
}
#define gw_shuffle(values, turn, rank, value, lane) gw_from_lane(value, lane)
#define gw_shuffle_among(values, flags, turn, rank, on, value, lane) gw_from_running(on, value, lane)
#endif"""

LANES_HAVE_MET = """
// A thread waits for 1 to 32 lanes, or is in one of these states. VOTE is added to its state if its flag is set.
enum { ENDED = 0, AT_BARRIER = 64, SPINNING = 65, VOTE = 128 };

bool gw_lanes_have_met(local const uchar *states, uint rank, uint lanes, uint *votes) {
    uint first = rank & -lanes, end = min(first + lanes, (uint)THREADS);
    *votes = 0;
    for (uint other = first; other < end; other++) {
        uint state = states[other];
        if (state != ENDED && state % VOTE != lanes) return false;
        *votes |= state / VOTE << other % 32;
    }
    return true;
}"""
