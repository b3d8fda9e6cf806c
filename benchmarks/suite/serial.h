// What g++ needs to run the programs' CUDA C one thread at a time, which shows that it is right without a GPU.
#include <algorithm>
#include <cmath>
#include <cstring>
using std::max;
using std::min;
#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __constant__ const
struct float2 { float x, y; };
struct float4 { float x, y, z, w; };
struct int2 { int x, y; };
struct int4 { int x, y, z, w; };
struct uint4 { unsigned x, y, z, w; };
static struct { unsigned x, y; } blockIdx, threadIdx, blockDim, gridDim;
extern "C" void place(int x, int y, int across, int down) {
    blockIdx = {(unsigned)x, (unsigned)y}, gridDim = {(unsigned)across, (unsigned)down}, blockDim = {1, 1};
}
template <class To, class From> To bits_as(From v) { To to; memcpy(&to, &v, sizeof to); return to; }
inline int __float_as_int(float v) { return bits_as<int>(v); }
inline float __uint_as_float(unsigned v) { return bits_as<float>(v); }
inline float rsqrtf(float v) { return 1 / sqrtf(v); }
inline void sincospif(float v, float* sine, float* cosine) { *sine = sin(M_PI * v), *cosine = cos(M_PI * v); }
template <class T> T atomicAdd(T* p, T v) { T old = *p; *p += v; return old; }
template <class T> T atomicMin(T* p, T v) { T old = *p; *p = min(old, v); return old; }
template <class T> T atomicCAS(T* p, T a, T b) { T old = *p; if (old == a) *p = b; return old; }
inline void __syncthreads() {}
inline void __threadfence() {}
inline float warp_sum(float v) { return v; }
inline float warp_max(float v) { return v; }
inline unsigned to_bf16(float v) { unsigned b = bits_as<unsigned>(v); return (b + 0x7FFF + (b >> 16 & 1)) >> 16; }
inline unsigned to_bf16x2(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
