// Rows are read 16 bytes at a time, so their lengths are multiples of eight.
struct Eight {
    float v[8];
    DEV Eight(uint4 packed) {
        unsigned words[] = {packed.x, packed.y, packed.z, packed.w};
        EACH(k, 4) v[2 * k] = __uint_as_float(words[k] << 16), v[2 * k + 1] = __uint_as_float(words[k] & 0xFFFF0000);
    }
    DEV uint4 packed() { return {to_bf16x2(v[0], v[1]), to_bf16x2(v[2], v[3]), to_bf16x2(v[4], v[5]), to_bf16x2(v[6], v[7])}; }
};

KERNEL normalise(uint4* x, uint4* weight, float epsilon, uint4* out, int width) {
    int start = blockIdx.x * (width / 8);
    float total = 0;
    for (int i = threadIdx.x; i < width / 8; i += blockDim.x) {
        Eight a(x[start + i]);
        EACH(k, 8) total += a.v[k] * a.v[k];
    }
    float scale = rsqrtf(block_sum(total) / width + epsilon);
    for (int i = threadIdx.x; i < width / 8; i += blockDim.x) {
        Eight a(x[start + i]), w(weight[i]);
        EACH(k, 8) a.v[k] = a.v[k] * scale * w.v[k];
        out[start + i] = a.packed();
    }
}

DEV float block_max(float v) {
    __shared__ float warps[32];
    v = warp_max(v);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = v;
    __syncthreads();
    return warp_max(warps[threadIdx.x % 32 < (blockDim.x + 31) / 32 ? threadIdx.x % 32 : 0]);
}

KERNEL loss_and_gradient(uint4* logits, int* labels, float* losses, uint4* gradient, int width) {
    int start = blockIdx.x * (width / 8), label = labels[blockIdx.x];
    float peak = -3e38f, total = 0;
    for (int i = threadIdx.x; i < width / 8; i += blockDim.x) {
        Eight a(logits[start + i]);
        EACH(k, 8) peak = fmaxf(peak, a.v[k]);
    }
    peak = block_max(peak);
    for (int i = threadIdx.x; i < width / 8; i += blockDim.x) {
        Eight a(logits[start + i]);
        EACH(k, 8) total += expf(a.v[k] - peak);
    }
    float normaliser = peak + logf(block_sum(total));
    for (int i = threadIdx.x; i < width / 8; i += blockDim.x) {
        Eight a(logits[start + i]);
        EACH(k, 8) a.v[k] = expf(a.v[k] - normaliser) - (8 * i + k == label);
        gradient[start + i] = a.packed();
    }
    if (threadIdx.x == 0) losses[blockIdx.x] = normaliser - __uint_as_float(((unsigned short*)(logits + start))[label] << 16);
}

KERNEL quantise(uint4* x, float* scales, int2* codes, int width) {
    int start = blockIdx.x * (width / 8);
    float peak = 0;
    for (int i = threadIdx.x; i < width / 8; i += blockDim.x) {
        Eight a(x[start + i]);
        EACH(k, 8) peak = fmaxf(peak, fabsf(a.v[k]));
    }
    float scale = 127 / block_max(peak);
    for (int i = threadIdx.x; i < width / 8; i += blockDim.x) {
        Eight a(x[start + i]);
        int words[] = {0, 0};
        EACH(k, 8) words[k / 4] |= ((int)rintf(a.v[k] * scale) & 255) << k % 4 * 8;
        codes[start + i] = {words[0], words[1]};
    }
    if (threadIdx.x == 0) scales[blockIdx.x] = scale;
}
