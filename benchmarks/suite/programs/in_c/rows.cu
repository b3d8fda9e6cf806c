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
