KERNEL trace(float4* nodes, float4* spheres, V* image, int samples, int seed, int height, int width) {
    int col = ME, row = ME_Y;
    if (col >= width || row >= height) return;
    V total = {0, 0, 0};
    for (int s = 0; s < samples; s++) {
        Philox rng = {(unsigned)seed, (unsigned)(row * width + col), 4u * s};
        float u = (col + rng.uniform()) / width - .5f, v = (row + rng.uniform()) / height - .5f;
        V o = {0, 0, -3}, d = unit({u, v, 1}), carried = {1, 1, 1};
        for (int bounce = 0; bounce < 4; bounce++) {
            int stack[32], top = 1, hit = -1;
            float best = 1e30f;
            stack[0] = 0;
            V inverse = {1 / d.x, 1 / d.y, 1 / d.z};
            while (top) {
                int k = stack[--top];
                float4 low = nodes[2 * k], high = nodes[2 * k + 1];
                V a = (xyz(low) - o) * inverse, b = (xyz(high) - o) * inverse;
                if (fmaxf(fmaxf(fminf(a.x, b.x), fminf(a.y, b.y)), fmaxf(fminf(a.z, b.z), 0.f)) >
                    fminf(fminf(fmaxf(a.x, b.x), fmaxf(a.y, b.y)), fminf(fmaxf(a.z, b.z), best))) continue;
                int left = __float_as_int(low.w), right = __float_as_int(high.w);
                if (left >= 0) {
                    stack[top++] = left, stack[top++] = right;
                    continue;
                }
                float4 ball = spheres[2 * right];
                V gap = o - xyz(ball);
                float half = dot(gap, d), square = half * half - dot(gap, gap) + ball.w * ball.w;
                if (square > 0) {
                    float t = -half - sqrtf(square);
                    if (1e-3f < t && t < best) best = t, hit = right;
                }
            }
            if (hit < 0) {
                total = total + carried * (.6f + .4f * d.y);
                break;
            }
            float4 ball = spheres[2 * hit], paint = spheres[2 * hit + 1];
            o = o + d * best, total = total + carried * paint.w, carried = carried * xyz(paint);
            float z = 2 * rng.uniform() - 1, angle = 6.2831853f * rng.uniform(), ring = sqrtf(1 - z * z);
            d = unit(unit(o - xyz(ball)) + V{ring * cosf(angle), ring * sinf(angle), z} * .999f);
        }
    }
    image[row * width + col] = total * (1.f / samples);
}

KERNEL smooth(float* image, int radius, float spread, float contrast, float* out, int height, int width) {
    int x = ME, y = ME_Y;
    if (x >= width || y >= height) return;
    float centre = image[y * width + x], total = 0, weights = 0;
    for (int dy = -radius; dy <= radius; dy++)
        for (int dx = -radius; dx <= radius; dx++) {
            float value = image[min(max(y + dy, 0), height - 1) * width + min(max(x + dx, 0), width - 1)];
            float weight = expf(-(dx * dx + dy * dy) * spread - (value - centre) * (value - centre) * contrast);
            total += weight * value, weights += weight;
        }
    out[y * width + x] = total / weights;
}

KERNEL cast_rays(float* volume, float absorption, float* image, int side, int height, int width) {
    int col = ME, row = ME_Y;
    if (row >= height || col >= width) return;
    float last = side - 1, dx = (col + .5f) / width - .5f, dy = (row + .5f) / height - .5f, light = 0, through = 1;
    for (float z = 0; z < last && through > .02f; z += .75f) {
        float x = .5f * last + dx * z, y = .5f * last + dy * z, rows[4];
        int i = x, j = y, k = z;
        float u = x - i, v = y - j, w = z - k;
        EACH(r, 4) {
            float* at = volume + ((k + r / 2) * side + j + r % 2) * side + i;
            rows[r] = at[0] * (1 - u) + at[1] * u;
        }
        float value = (rows[0] * (1 - v) + rows[1] * v) * (1 - w) + (rows[2] * (1 - v) + rows[3] * v) * w;
        float opacity = 1 - expf(-absorption * value);
        light += through * opacity * value, through *= 1 - opacity;
    }
    image[row * width + col] = light;
}

KERNEL resize(const unsigned char* photo, float* out, int rows, int columns, int height, int width) {
    int x = ME, y = ME_Y;
    if (y >= height || x >= width) return;
    float u = (float)x * (columns - 1) / width, v = (float)y * (rows - 1) / height;
    int i = u, j = v;
    const unsigned char *a = photo + (j * columns + i) * 3, *b = a + columns * 3;
    float values[3];
    EACH(c, 3) {
        float top = a[c] * (i + 1 - u) + a[c + 3] * (u - i), bottom = b[c] * (i + 1 - u) + b[c + 3] * (u - i);
        values[c] = (top * (j + 1 - v) + bottom * (v - j)) * (1.f / 255);
    }
    EACH(c, 3) out[(c * height + y) * width + x] = values[c];
}
