KERNEL payoffs(int seed, int steps, float drift, float volatility, float strike, float* out, int n) {
    int path = ME;
    if (path >= n) return;
    Philox rng = {(unsigned)seed, (unsigned)path};
    float price = 1, total = 0, normal, spare;
    for (int step = 0; step < steps; step++) {
        if (step % 2) normal = spare;
        else {
            float radius = sqrtf(-2 * logf((rng.next() + .5f) * 0x1p-32f));
            sincospif((int)rng.next() * 0x1p-31f, &spare, &normal);
            normal *= radius, spare *= radius;
        }
        total += price *= expf(drift + volatility * normal);
    }
    out[path] = fmaxf(total / steps - strike, 0);
}

KERNEL flip(signed char* spins, int colour, float coupling, int seed, int rows, int cols) {
    int row = ME_Y, col = 2 * ME + ((row + colour) & 1), i = row * cols + col;
    if (row >= rows || col >= cols) return;
    int above = spins[(row ? row - 1 : rows - 1) * cols + col], below = spins[row + 1 < rows ? i + cols : col];
    int field = above + below + spins[col ? i - 1 : i + cols - 1] + spins[col + 1 < cols ? i + 1 : i - col];
    Philox rng = {(unsigned)seed, (unsigned)i};
    if (rng.uniform() < expf(-2 * coupling * field * spins[i])) spins[i] = -spins[i];
}

KERNEL nearest_centre(const float4* points, const float4* centres, int* labels, int n, int count) {
    int i = ME, best = 0;
    if (i >= n) return;
    float4 p[] = {points[2 * i], points[2 * i + 1]};
    float least = 3e38f;
    for (int k = 0; k < count; k++) {
        float distance = 0;
        EACH(h, 2) {
            float4 c = centres[2 * k + h];
            float x = p[h].x - c.x, y = p[h].y - c.y, z = p[h].z - c.z, w = p[h].w - c.w;
            distance += x * x, distance += y * y, distance += z * z, distance += w * w;
        }
        if (distance < least) best = k, least = distance;
    }
    labels[i] = best;
}
