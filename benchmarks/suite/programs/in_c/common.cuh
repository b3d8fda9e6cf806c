// As C is usually written: `int` indices, no bounds checks, and 16-byte loads where the data allow. No fast math.
#define DEV __device__ __forceinline__
#define KERNEL extern "C" __global__ void
#define ME (int)(blockIdx.x * blockDim.x + threadIdx.x)
#define ME_Y (int)(blockIdx.y * blockDim.y + threadIdx.y)
#define ALL (int)(gridDim.x * blockDim.x)
#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < n; i++)
typedef unsigned long long u64;

struct V { float x, y, z; };
DEV V operator+(V a, V b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
DEV V operator-(V a, V b) { return {a.x - b.x, a.y - b.y, a.z - b.z}; }
DEV V operator*(V a, V b) { return {a.x * b.x, a.y * b.y, a.z * b.z}; }
DEV V operator*(V a, float s) { return {a.x * s, a.y * s, a.z * s}; }
DEV float dot(V a, V b) { return a.x * b.x + a.y * b.y + a.z * b.z; }
DEV V unit(V a) { return a * rsqrtf(dot(a, a)); }
DEV V xyz(float4 a) { return {a.x, a.y, a.z}; }

struct Philox {
    unsigned seed, stream, counter, w0, w1, w2, w3;
    int left;
    DEV unsigned next() {
        if (!left) {
            unsigned k0 = seed, k1 = 0;
            w0 = counter++, w1 = 0, w2 = stream, w3 = 0, left = 4;
            EACH(r, 10) {
                u64 a = w0 * 0xD2511F53ull, b = w2 * 0xCD9E8D57ull;
                w0 = (unsigned)(b >> 32) ^ w1 ^ k0, w1 = b, w2 = (unsigned)(a >> 32) ^ w3 ^ k1, w3 = a;
                k0 += 0x9E3779B9u, k1 += 0xBB67AE85u;
            }
        }
        unsigned word = w0;
        w0 = w1, w1 = w2, w2 = w3, left--;
        return word;
    }
    DEV float uniform() { return (next() >> 8) * (1.f / 16777216); }
};

#ifdef __CUDACC__
DEV float warp_sum(float v) { for (int d = 16; d; d /= 2) v += __shfl_xor_sync(~0u, v, d); return v; }
DEV float warp_max(float v) { for (int d = 16; d; d /= 2) v = fmaxf(v, __shfl_xor_sync(~0u, v, d)); return v; }
DEV unsigned to_bf16x2(float low, float high) {
    unsigned both;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}
#endif

DEV float block_sum(float v) {
    __shared__ float warps[32];
    v = warp_sum(v);
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = v;
    __syncthreads();
    return warp_sum(threadIdx.x % 32 < (blockDim.x + 31) / 32 ? warps[threadIdx.x % 32] : 0);
}

// The barrier of cooperative groups, written out so that NVRTC needs no headers. The host launches only what fits.
DEV void grid_sync(unsigned* arrived) {
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        unsigned old = atomicAdd(arrived, blockIdx.x == 0 ? 0x80000000u - (gridDim.x - 1) : 1u);
        while (((old ^ *(volatile unsigned*)arrived) & 0x80000000u) == 0) {}
        __threadfence();
    }
    __syncthreads();
}

