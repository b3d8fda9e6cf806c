// The example's blending kernel in CUDA C: the same tiles, layout and arithmetic, with no bounds checks.
#define TILE 16
#define THREADS (TILE * TILE)
constexpr int UNROLL = UNROLL_BY;  // The benchmark tries several, and keeps the fastest.

__device__ float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

extern "C" __global__ void __launch_bounds__(THREADS) blend(
    const float4* __restrict__ splats, const unsigned long long* __restrict__ keys, const int* __restrict__ starts,
    float back_red, float back_green, float back_blue, float* __restrict__ image, int width, int height) {
    __shared__ float4 staged[THREADS][3];
    const int me = threadIdx.x, warp = me / 32, lane = me % 32, tiles_across = (width + TILE - 1) / TILE;
    const int row = blockIdx.x / tiles_across * TILE + warp / 2 * 4 + lane / 8;
    const int column = blockIdx.x % tiles_across * TILE + warp % 2 * 8 + lane % 8;
    const int start = starts[blockIdx.x], stop = starts[blockIdx.x + 1];
    const float x = column + 0.5f, y = row + 0.5f;
    const bool is_inside = row < height && column < width;
    float red = 0, green = 0, blue = 0, light = 1;
    bool is_done = !is_inside;

    for (int base = start; base < stop; base += THREADS) {
        if (__syncthreads_and(is_done)) break;
        if (base + me < stop) {
            const float4* splat = splats + 3 * (int)keys[base + me];
            for (int part = 0; part < 3; part++) staged[me][part] = splat[part];
        }
        __syncthreads();
        if (is_done) continue;
        const int count = min(stop - base, THREADS);
#pragma unroll UNROLL
        for (int k = 0; k < count; k++) {
            const float4 a = staged[k][0], b = staged[k][1];  // x, y, xx, xy; yy, opacity, red, green.
            const float dx = x - a.x, dy = y - a.y;
            const float alpha = b.y * fast_exp2(dx * (a.z * dx + a.w * dy) + b.x * dy * dy);
            if (alpha >= 1.0f / 255) {
                const float share = fminf(alpha, 0.99f) * light;
                if (light - share < 1e-4f) {
                    is_done = true;
                    break;
                }
                red += share * b.z;
                green += share * b.w;
                blue += share * staged[k][2].x;
                light -= share;
            }
        }
    }
    if (is_inside) {
        float* pixel = image + 3 * (row * width + column);
        pixel[0] = red + light * back_red;
        pixel[1] = green + light * back_green;
        pixel[2] = blue + light * back_blue;
    }
}
