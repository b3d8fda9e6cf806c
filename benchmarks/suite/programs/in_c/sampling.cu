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
