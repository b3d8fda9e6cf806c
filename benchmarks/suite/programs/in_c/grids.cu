KERNEL march(float* a, float* out, int nx, int ny, int nz) {
    int x = ME, y = ME_Y, c = y * nx + x, xy = nx * ny;
    int w = c - (x > 0), e = c + (x < nx - 1), n = c - nx * (y > 0), s = c + nx * (y < ny - 1);
    for (int k = 0; k < nz; k++, c += xy, w += xy, e += xy, n += xy, s += xy) out[c] = a[w] + a[e] + a[n] + a[s] + a[c];
}

KERNEL stream_and_collide(float* f, float omega, float* out, int height, int width) {
    const int cx[] = {0, 1, 0, -1, 0, 1, -1, -1, 1}, cy[] = {0, 0, 1, 0, -1, 1, 1, -1, -1};
    int x = ME, y = ME_Y;
    if (x >= width || y >= height) return;
    int columns[] = {x + 1 < width ? x + 1 : 0, x, x ? x - 1 : width - 1};
    int rows[] = {y + 1 < height ? y + 1 : 0, y, y ? y - 1 : height - 1};
    float p[9], rho = 0;
    EACH(q, 9) rho += p[q] = f[(q * height + rows[cy[q] + 1]) * width + columns[cx[q] + 1]];
    float ux = (p[1] - p[3] + p[5] - p[6] - p[7] + p[8]) / rho, uy = (p[2] - p[4] + p[5] + p[6] - p[7] - p[8]) / rho;
    EACH(q, 9) {
        float along = cx[q] * ux + cy[q] * uy, weight = q == 0 ? 4.f / 9 : q < 5 ? 1.f / 9 : 1.f / 36;
        float settled = weight * rho * (1 + 3 * along + 4.5f * along * along - 1.5f * (ux * ux + uy * uy));
        out[(q * height + y) * width + x] = p[q] + omega * (settled - p[q]);
    }
}

KERNEL propagate(float* now, float* before, float* speed, float* after, int nz, int ny, int nx) {
    const float curvature[] = {-205.f / 72, 8.f / 5, -1.f / 5, 8.f / 315, -1.f / 560};
    int x = ME + 4, y = ME_Y + 4, plane = nx * ny;
    if (x >= nx - 4 || y >= ny - 4) return;
    for (int z = 4, i = (4 * ny + y) * nx + x; z < nz - 4; z++, i += plane) {
        float total = 3 * curvature[0] * now[i];
        EACH(step, 4) {
            int k = step + 1;
            float across = now[i - k] + now[i + k] + now[i - k * nx] + now[i + k * nx];
            total += curvature[k] * (across + now[i - k * plane] + now[i + k * plane]);
        }
        after[i] = 2 * now[i] - before[i] + speed[i] * total;
    }
}

KERNEL live(const unsigned char* cells, unsigned char* following, int height, int width) {
    int x = ME, y = ME_Y, count = 0;
    if (x >= width || y >= height) return;
    int rows[] = {y ? y - 1 : height - 1, y, y + 1 < height ? y + 1 : 0};
    int columns[] = {x ? x - 1 : width - 1, x, x + 1 < width ? x + 1 : 0};
    EACH(j, 3) EACH(i, 3) count += cells[rows[j] * width + columns[i]];
    following[y * width + x] = count == 3 || (count == 4 && cells[y * width + x] == 1);
}
