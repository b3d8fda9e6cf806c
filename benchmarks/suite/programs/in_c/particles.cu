#define NEAR(j) \
    int cx = here.x * n, cy = here.y * n, cz = here.z * n; \
    for (int a = max(cx - 1, 0); a < min(cx + 2, n); a++) \
        for (int b = max(cy - 1, 0); b < min(cy + 2, n); b++) \
            for (int c = max(cz - 1, 0); c < min(cz + 2, n); c++) \
                for (int k = 2 * ((a * n + b) * n + c), j = ranges[k], end = ranges[k + 1]; j < end; j++)

KERNEL density(V* x, int* ranges, int n, float h, float* rho, int count) {
    int i = ME;
    if (i >= count) return;
    V here = x[i];
    float total = 0;
    NEAR(j) {
        V d = here - x[j];
        float q = fmaxf(1 - dot(d, d) / (h * h), 0.f);
        total += q * q * q;
    }
    rho[i] = total;
}

KERNEL pressure(V* x, int* ranges, int n, float h, float* rho, V* out, int count) {
    int i = ME;
    if (i >= count) return;
    V here = x[i], force = {0, 0, 0};
    NEAR(j) {
        V d = here - x[j];
        float r2 = dot(d, d);
        if (0 < r2 && r2 < h * h) {
            float r = sqrtf(r2), q = 1 - r / h;
            force = force + d * ((rho[i] + rho[j]) / (2 * rho[j]) * q * q / r);
        }
    }
    out[i] = force;
}

struct Spline {
    int base;
    V f, w[3];
    DEV Spline(V x, int cells) {
        V at = x * cells;
        int i = at.x - .5f, j = at.y - .5f, k = at.z - .5f;
        base = (i * cells + j) * cells + k, f = at - V{(float)i, (float)j, (float)k};
        V a = V{1.5f, 1.5f, 1.5f} - f, b = f - V{1, 1, 1}, c = f - V{.5f, .5f, .5f};
        w[0] = a * a * .5f, w[1] = V{.75f, .75f, .75f} - b * b, w[2] = c * c * .5f;
    }
};

KERNEL clear_nodes(float4* nodes, int n) {
    if (ME < n) nodes[ME] = {0, 0, 0, 0};
}

KERNEL to_grid(V* x, V* v, V* affine, float* volume, float stiffness, float* nodes, int cells, int n) {
    int p = ME;
    if (p >= n) return;
    Spline s(x[p], cells);
    V velocity = v[p], c0 = affine[3 * p], c1 = affine[3 * p + 1], c2 = affine[3 * p + 2];
    float stress = stiffness * (1 - volume[p]);
    EACH(i, 3) EACH(j, 3) EACH(k, 3) {
        V d = {i - s.f.x, j - s.f.y, k - s.f.z};
        float weight = s.w[i].x * s.w[j].y * s.w[k].z, *node = nodes + 4 * (s.base + (i * cells + j) * cells + k);
        V momentum = (velocity + V{dot(c0, d), dot(c1, d), dot(c2, d)} + d * stress) * weight;
        atomicAdd(node, momentum.x), atomicAdd(node + 1, momentum.y), atomicAdd(node + 2, momentum.z);
        atomicAdd(node + 3, weight);
    }
}

KERNEL move_nodes(float4* nodes, float fall, int n) {
    if (ME >= n) return;
    float4 node = nodes[ME];
    if (node.w > 0) nodes[ME] = {node.x / node.w, node.y / node.w - fall, node.z / node.w, node.w};
}

KERNEL from_grid(V* x, float4* nodes, int cells, V* v, V* affine, int n) {
    int p = ME;
    if (p >= n) return;
    Spline s(x[p], cells);
    V velocity = {}, c0 = {}, c1 = {}, c2 = {};
    EACH(i, 3) EACH(j, 3) EACH(k, 3) {
        V d = {i - s.f.x, j - s.f.y, k - s.f.z};
        V part = xyz(nodes[s.base + (i * cells + j) * cells + k]) * (s.w[i].x * s.w[j].y * s.w[k].z);
        velocity = velocity + part, c0 = c0 + d * part.x, c1 = c1 + d * part.y, c2 = c2 + d * part.z;
    }
    v[p] = velocity, affine[3 * p] = c0 * 4, affine[3 * p + 1] = c1 * 4, affine[3 * p + 2] = c2 * 4;
}

KERNEL pair_forces(float4* atoms, int* neighbours, int* counts, float cutoff, float4* out, int n) {
    int i = ME;
    if (i >= n) return;
    V here = xyz(atoms[i]), force = {};
    float energy = 0;
    for (int k = 0, count = counts[i]; k < count; k++) {
        float4 other = atoms[neighbours[k * n + i]];
        V d = here - xyz(other);
        float r2 = dot(d, d);
        if (r2 < cutoff * cutoff) {
            float inverse = 1 / r2, sixth = inverse * inverse * inverse;
            force = force + d * (other.w * sixth * (48 * sixth - 24) * inverse);
            energy += other.w * sixth * (2 * sixth - 2);
        }
    }
    out[i] = {force.x, force.y, force.z, energy};
}

KERNEL pull(V* x, V* v, float stiffness, float damping, float dt, V* new_x, V* new_v, int rows, int cols) {
    int col = ME, row = ME_Y, i = row * cols + col;
    if (row >= rows || col >= cols) return;
    V here = x[i], moving = v[i], force = {0, -9.8f, 0};
    EACH(a, 5) EACH(b, 5) {
        int dx = a - 2, dy = b - 2, steps = abs(dx) + abs(dy), j = i + dy * cols + dx;
        if (steps == 0 || steps > 2 || (unsigned)(row + dy) >= rows || (unsigned)(col + dx) >= cols) continue;
        V d = x[j] - here;
        float length = sqrtf(dot(d, d)), stretch = length / sqrtf(dx * dx + dy * dy) - 1;
        V along = {d.x / length, d.y / length, d.z / length};
        force = force + along * (stiffness * stretch + damping * dot(v[j] - moving, along));
    }
    moving = moving + force * dt;
    new_x[i] = here + moving * dt, new_v[i] = moving;
}

KERNEL push(const float2* field, const float4* state, float4* moved, int side, int n) {
    if (ME >= n) return;
    float4 s = state[ME];
    for (int step = 0; step < 20; step++) {
        float u = s.x - floorf(s.x), v = s.y - floorf(s.y);
        int i = (int)floorf(s.x) % side, j = (int)floorf(s.y) % side;
        i += i < 0 ? side : 0, j += j < 0 ? side : 0;
        int columns[] = {i, i + 1 < side ? i + 1 : 0}, rows[] = {j, j + 1 < side ? j + 1 : 0};
        EACH(b, 2) EACH(a, 2) {
            float2 e = field[rows[b] * side + columns[a]];
            float weight = (a ? u : 1 - u) * (b ? v : 1 - v);
            s.z += weight * e.x, s.w += weight * e.y;
        }
        s.x += s.z, s.y += s.w;
    }
    moved[ME] = s;
}
