DEV float grid_sum(float v, float* parts, unsigned* arrived) {
    v = block_sum(v);
    if (threadIdx.x == 0) parts[blockIdx.x] = v;
    grid_sync(arrived);
    v = 0;
    for (int b = threadIdx.x; b < gridDim.x; b += blockDim.x) v += parts[b];
    return block_sum(v);
}

KERNEL cg_solve(int* starts, int* columns, float* values, float* b, float* x, float tolerance, int most, int* steps,
                float* work, unsigned* arrived, int n) {
    float *r = work, *p = r + n, *Ap = p + n, *parts = Ap + n, mine = 0;
    for (int i = ME; i < n; i += ALL) {
        float v = b[i];
        x[i] = 0, r[i] = p[i] = v, mine += v * v;
    }
    float rr = grid_sum(mine, parts, arrived), goal = rr * tolerance * tolerance;
    int step = 0;
    for (; rr > goal && step < most; step++) {
        mine = 0;
        for (int i = ME; i < n; i += ALL) {
            float v = 0;
            for (int k = starts[i], end = starts[i + 1]; k < end; k++) v += values[k] * p[columns[k]];
            Ap[i] = v, mine += p[i] * v;
        }
        float alpha = rr / grid_sum(mine, parts + 4096, arrived), old = rr;
        mine = 0;
        for (int i = ME; i < n; i += ALL) x[i] += alpha * p[i], r[i] -= alpha * Ap[i], mine += r[i] * r[i];
        rr = grid_sum(mine, parts, arrived);
        for (int i = ME; i < n; i += ALL) p[i] = r[i] + rr / old * p[i];
        grid_sync(arrived);
    }
    if (ME == 0) *steps = step;
}

KERNEL clear_forces(V* forces, int n) {
    if (ME < n) forces[ME] = {0, 0, 0};
}

#define PRODUCT(out, term) float out[3][3] = {}; EACH(i, 3) EACH(j, 3) EACH(k, 3) out[i][j] += term

KERNEL elastic_forces(float* x, int4* tets, float* rest, float mu, float lam, float* forces, int n) {
    int t = ME;
    if (t >= n) return;
    int4 tet = tets[t];
    int corners[] = {tet.x, tet.y, tet.z, tet.w};
    float inverse[3][3], edges[3][3];
    EACH(i, 3) EACH(j, 3) inverse[i][j] = rest[9 * t + 3 * i + j], edges[i][j] = x[3 * corners[j] + i] - x[3 * tet.w + i];
    PRODUCT(f, edges[i][k] * inverse[k][j]);
    PRODUCT(stress, f[k][i] * f[k][j]);
    float trace = .5f * (stress[0][0] + stress[1][1] + stress[2][2] - 3);
    EACH(i, 3) EACH(j, 3) stress[i][j] = i == j ? mu * (stress[i][j] - 1) + lam * trace : mu * stress[i][j];
    PRODUCT(piola, f[i][k] * stress[k][j]);
    PRODUCT(h, piola[i][k] * inverse[j][k]);
    EACH(axis, 3) {
        EACH(k, 3) atomicAdd(forces + 3 * corners[k] + axis, -h[axis][k]);
        atomicAdd(forces + 3 * tet.w + axis, h[axis][0] + h[axis][1] + h[axis][2]);
    }
}

KERNEL thomas(const float* __restrict__ diagonal, const float* __restrict__ right, float* __restrict__ ratios,
              float* __restrict__ x, int rows, int columns) {
    int j = ME;
    if (j >= columns) return;
    float ratio = 0, value = 0;
    for (int i = 0; i < rows; i++) {
        int at = i * columns + j;
        ratios[at] = ratio = 1 / (diagonal[at] - ratio);
        x[at] = value = (right[at] + value) * ratio;
    }
    for (int i = rows - 2; i >= 0; i--) x[i * columns + j] = value = x[i * columns + j] + ratios[i * columns + j] * value;
}
