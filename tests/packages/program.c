/* Launches wares.py's kernels with no Python. With -DON_GPU it uses the CUDA driver. */
#ifdef ON_GPU
#include <cuda.h>
#endif
#include "wares.h"

#define EXPECT(condition) if (!(condition)) return printf("Line %d: %s\n", __LINE__, gw_error()), 1

#ifdef ON_GPU
static int finished(int status) { return status ? status : gw_cuda_wait(NULL); }
#define LAUNCH(name, ...) finished(wares_##name##_cuda(NULL, __VA_ARGS__))
static void *memory(size_t size) {
    void *start = NULL;
    cuMemHostAlloc(&start, size, CU_MEMHOSTALLOC_DEVICEMAP);
    return memset(start, 0, size);
}
#else
#define LAUNCH(name, ...) wares_##name##_cpu(__VA_ARGS__)
#define memory(size) calloc(size, 1)
#endif

typedef struct { float mass; int16_t charge; } Particle;

int main(void) {
#ifdef ON_GPU
    CUcontext context;
    EXPECT(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
#endif
    enum { n = 200000 };
    float *x = (float *)memory(4 * n), *y = (float *)memory(4 * n);
    for (int i = 0; i < n; i++) x[i] = (float)i;
    gw_tensor xs = gw_vector(x, n), ys = gw_vector(y, n), backwards = gw_vector(x + n - 1, n);
    backwards.strides[0] = -1;

    EXPECT(LAUNCH(saxpy, gw_1d(n / 256 + 1), gw_1d(256), 0.0f, xs, ys, -9999) == GW_FAULT);
    EXPECT(LAUNCH(saxpy, gw_1d(4), gw_1d(256), 2.0f, gw_vector(x, 1000), gw_vector(y, 1000), 0) == GW_OK);
    EXPECT(y[999] == 1998 && y[1000] == 0);
    EXPECT(LAUNCH(saxpy, gw_1d(100), gw_1d(50), 1.0f, backwards, ys, 0) == GW_OK);
    EXPECT(y[4999] == n - 5000 && y[5000] == 0);
    EXPECT(LAUNCH(saxpy, gw_1d(0), gw_1d(256), 2.0f, xs, ys, 0) == GW_OK);

    EXPECT(LAUNCH(saxpy, gw_1d(1), gw_1d(256), 1.0f, gw_vector(x, 9), gw_vector(y, 9), 1) == GW_FAULT);
    puts(gw_error());
    EXPECT(LAUNCH(saxpy, gw_1d(1), gw_1d(1), 1.0f, xs, ys, 77) == GW_FAULT);
    puts(gw_error());
    EXPECT(LAUNCH(saxpy, gw_1d(1), gw_1d(256), 1.0f, xs, gw_vector(y, 9), 0) == GW_BAD_LAUNCH);
    puts(gw_error());
    EXPECT(LAUNCH(saxpy, gw_1d(1), gw_1d(2000), 1.0f, xs, ys, 0) == GW_BAD_LAUNCH);
    EXPECT(LAUNCH(saxpy, gw_1d(1), gw_1d(256), 1.0f, gw_vector(NULL, n), ys, 0) == GW_BAD_LAUNCH);
    EXPECT(LAUNCH(saxpy, gw_1d(1), gw_1d(1), 1.0f, gw_vector((const double *)x, n), ys, 0) == GW_BAD_LAUNCH);
    EXPECT(LAUNCH(saxpy, gw_1d(1), gw_1d(1), 1.0f, xs, gw_vector((int32_t *)y, n), 0) == GW_BAD_LAUNCH);
    EXPECT(LAUNCH(saxpy, gw_1d(1), gw_1d(1), 1.0f, xs, gw_vector((void *)y, n), 0) == GW_OK);

    float extra = 100;
    EXPECT(LAUNCH(mirror, gw_2d(20, 20), gw_2d(16, 16), gw_matrix(x, 320, 320), gw_matrix(y, 320, 320), NULL) == GW_OK);
    EXPECT(y[0] == 15 * 320 + 15 && y[320 * 320 - 1] == 304 * 320 + 304);
    EXPECT(LAUNCH(mirror, gw_2d(2, 2), gw_2d(5, 3), gw_matrix(x, 6, 10), gw_matrix(y, 6, 10), &extra) == GW_OK);
    EXPECT(y[0] == 124 && y[59] == 135);

    Particle *particles = (Particle *)memory(1000 * sizeof(Particle));
    for (int i = 0; i < 1000; i++) particles[i].mass = 1, particles[i].charge = (int16_t)(i - 500);
    gw_tensor all = gw_vector(particles, 1000), total = gw_vector(y, 1);
    EXPECT(LAUNCH(weigh, gw_1d(GW_AUTO), gw_1d(256), all, -3, 3.5, total, 1) == GW_OK && y[0] == 14);
    EXPECT(LAUNCH(weigh, gw_1d(7), gw_1d(33), all, -3, 3.5, total, 10) == GW_OK && y[0] == 140);
    EXPECT(LAUNCH(weigh, gw_1d(1 << 20), gw_1d(256), all, 0, 0, total, 1) == GW_BAD_LAUNCH);
#ifdef ON_GPU
    EXPECT(!cuDevicePrimaryCtxReset(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
    x = (float *)memory(8);
    x[0] = 3, x[1] = 1;
    EXPECT(LAUNCH(saxpy, gw_1d(1), gw_1d(256), 2.0f, gw_vector(x, 1), gw_vector(x + 1, 1), 0) == GW_OK && x[1] == 7);
#endif
    return 0;
}
