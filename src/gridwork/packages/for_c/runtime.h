/* What every gridwork header shares. It needs GCC or Clang, and POSIX threads. */
#ifndef GW_RUNTIME_1
#define GW_RUNTIME_1

#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { GW_OK, GW_BAD_LAUNCH, GW_FAULT, GW_NO_RESOURCES, GW_DRIVER_ERROR };
enum { GW_AUTO = -1, GW_MAX_RANK = 8 };

typedef struct { int64_t x, y, z; } gw_dim3;
typedef struct { void *data; int rank; int64_t shape[GW_MAX_RANK], strides[GW_MAX_RANK]; int element_; } gw_tensor;

static inline gw_dim3 gw_3d(int64_t x, int64_t y, int64_t z) { gw_dim3 size = {x, y, z}; return size; }
static inline gw_dim3 gw_2d(int64_t x, int64_t y) { return gw_3d(x, y, 1); }
static inline gw_dim3 gw_1d(int64_t x) { return gw_3d(x, 1, 1); }

/* A row-major array. Strides are in elements, and may be changed afterwards. */
static inline gw_tensor gw_array(const void *data, int rank, const int64_t *shape) {
    gw_tensor tensor = {(void *)(uintptr_t)data, rank, {0}, {0}, 0};
    uint64_t step = 1;
    for (int axis = rank > GW_MAX_RANK ? -1 : rank - 1; axis >= 0; axis--) {
        tensor.shape[axis] = shape[axis];
        tensor.strides[axis] = (int64_t)step;
        step *= (uint64_t)shape[axis];
    }
    return tensor;
}
static inline gw_tensor gw_vector(const void *data, int64_t length) { return gw_array(data, 1, &length); }
static inline gw_tensor gw_matrix(const void *data, int64_t rows, int64_t columns) {
    int64_t shape[2] = {rows, columns};
    return gw_array(data, 2, shape);
}

/* Those three also note what the pointer's type says of its elements. That of `void`, bytes or a struct says nothing. */
#define GW_NUMBER_(is_float, size) (0x67770000 | (is_float) << 8 | (int)(size))
#ifdef __cplusplus
extern "C++" {
#include <type_traits>
template <class Pointer> static inline int gw_element_() {
    typedef typename std::remove_pointer<typename std::decay<Pointer>::type>::type Target;
    typedef typename std::conditional<std::is_arithmetic<Target>::value, Target, char>::type T;
    return std::is_pointer<typename std::decay<Pointer>::type>::value && sizeof(T) > 1
        ? GW_NUMBER_(std::is_floating_point<T>::value, sizeof(T)) : 0;
}
}
#define GW_ELEMENT_(data) gw_element_<decltype(data)>()
#else
#define GW_CASE_(T, is_float) T *: GW_NUMBER_(is_float, sizeof(T)), const T *: GW_NUMBER_(is_float, sizeof(T))
#define GW_INTEGER_(T) GW_CASE_(T, 0), GW_CASE_(unsigned T, 0)
#define GW_ELEMENT_(data) __extension__ _Generic((data), GW_CASE_(float, 1), GW_CASE_(double, 1), GW_INTEGER_(short), \
                                                 GW_INTEGER_(int), GW_INTEGER_(long), GW_INTEGER_(long long), default: 0)
#endif
static inline gw_tensor gw_of_(int element, gw_tensor tensor) { tensor.element_ = element; return tensor; }
#define gw_array(data, ...) gw_of_(GW_ELEMENT_(data), gw_array(data, __VA_ARGS__))
#define gw_vector(data, ...) gw_of_(GW_ELEMENT_(data), gw_vector(data, __VA_ARGS__))
#define gw_matrix(data, ...) gw_of_(GW_ELEMENT_(data), gw_matrix(data, __VA_ARGS__))

/* Why this thread's last call did not give GW_OK. */
static inline const char *gw_error(void);

/* The rest is private. Variables are weak, so that all of a program's files share them. */

enum { GW_TRY_NEXT_ = -1, GW_MOST_WORKERS_ = 256, GW_MOST_CONTEXTS_ = 16 };
/* LAYOUT */

typedef struct { uint64_t shared, workspace, zeroed, is_brief; } gw_needs_;
typedef struct {
    int (*plan)(const uint64_t *values, const int64_t *grid, const int64_t *block, gw_needs_ *needs);
    const char *const *sites;
    int count, cluster, needs_residency, spins;
    uint64_t scratch_bytes, work_bytes;
    void (*run)(void *job, void *memory);
    const char *ptx, *name;
    int capability, is_for_one_generation;
    void *functions[GW_MOST_CONTEXTS_];
} gw_code_;

__attribute__((weak)) __thread char gw_message_[1024];

static inline const char *gw_error(void) { return gw_message_; }

__attribute__((format(printf, 2, 3))) static inline int gw_fail_(int status, const char *format, ...) {
    va_list rest;
    va_start(rest, format);
    vsnprintf(gw_message_, sizeof gw_message_, format, rest);
    va_end(rest);
    return status;
}

static inline uint64_t gw_f32_(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }
static inline uint64_t gw_f64_(double x) { uint64_t bits; memcpy(&bits, &x, 8); return bits; }

/* Python's division, made total. */
static inline uint64_t gw_floordiv_(int64_t a, int64_t b) {
    if (b == 0 || b == -1) return b ? 0 - (uint64_t)a : 0;
    return (uint64_t)(a / b - (a % b != 0 && (a < 0) != (b < 0)));
}

static inline int gw_check_tensor_(const char *name, const gw_tensor *tensor, int rank, int alignment) {
    int is_empty = 0;
    if (tensor->rank != rank) return gw_fail_(GW_BAD_LAUNCH, "`%s` must have rank %d, not %d.", name, rank, tensor->rank);
    for (int axis = 0; axis < rank; axis++) {
        if ((uint64_t)tensor->shape[axis] > 1ull << 56)
            return gw_fail_(GW_BAD_LAUNCH, "`%s` has the extent %lld.", name, (long long)tensor->shape[axis]);
        is_empty |= tensor->shape[axis] == 0;
    }
    if (!is_empty && (!tensor->data || (uintptr_t)tensor->data % alignment))
        return gw_fail_(GW_BAD_LAUNCH, "`%s` is null or misaligned.", name);
    return GW_OK;
}

static inline int gw_check_element_(const char *name, const gw_tensor *tensor, int expected, const char *type) {
    int given = tensor->element_;
    if (given == expected || given >> 16 != expected >> 16) return GW_OK;
    return gw_fail_(GW_BAD_LAUNCH, "`%s` must hold %s, but its pointer is to %s of %d bits. If that is meant, cast it to `void *`.",
                    name, type, given >> 8 & 1 ? "floats" : "integers", 8 * (given & 255));
}

static inline int gw_check_extent_(const char *name, const gw_tensor *tensor, int axis, int64_t expected) {
    long long extent = tensor->shape[axis];
    if (extent == expected) return GW_OK;
    return gw_fail_(GW_BAD_LAUNCH, "Dimension %d of `%s` is %lld, not %lld.", axis, name, extent, (long long)expected);
}

static inline int gw_check_sizes_(gw_dim3 grid, gw_dim3 block, int max_threads) {
    if (block.x < 1 || block.x > 1024 || block.y < 1 || block.y > 1024 || block.z < 1 || block.z > 64 ||
        block.x * block.y * block.z > max_threads)
        return gw_fail_(GW_BAD_LAUNCH, "The block must have from 1 to %d threads, and at most 64 along z.", max_threads);
    if (grid.x == GW_AUTO && grid.y == 1 && grid.z == 1) return GW_OK;
    if ((uint64_t)grid.x > INT32_MAX || (uint64_t)grid.y > 65535 || (uint64_t)grid.z > 65535 ||
        grid.x * grid.y * grid.z > 1ll << 44)
        return gw_fail_(GW_BAD_LAUNCH, "The grid must have from 0 to 2**31 - 1 blocks along x, and 65535 along y and z.");
    return GW_OK;
}

/* In a site's text, a byte of 1 comes before a number's kind, its bits (2 digits) and its word in the record (3). */
static inline int gw_report_(const uint64_t *record) {
    const char *text = ((const gw_code_ *)(uintptr_t)record[0])->sites[record[1] - 1];
    char line[800];
    size_t used = 0;
    for (; *text && used < sizeof line - 40; text++) {
        if (*text != 1) { line[used++] = *text; continue; }
        int bits = (text[2] - '0') * 10 + text[3] - '0';
        uint64_t word = record[(text[4] - '0') * 100 + (text[5] - '0') * 10 + text[6] - '0'];
        float single; double wide;
        memcpy(&single, &word, 4);
        memcpy(&wide, &word, 8);
        if (text[1] == 'f') used += snprintf(line + used, 32, "%g", bits == 32 ? single : wide);
        else if (text[1] == 'i') used += snprintf(line + used, 32, "%lld", (long long)(word << (64 - bits)) >> (64 - bits));
        else used += snprintf(line + used, 32, "%llu", (unsigned long long)word);
        text += 6;
    }
    return gw_fail_(GW_FAULT, "%.*s, in block (%d, %d, %d), thread (%d, %d, %d).", (int)used, line, (int)record[2],
                    (int)record[3], (int)record[4], (int)record[5], (int)record[6], (int)record[7]);
}

static inline int gw_too_much_(const char *what, uint64_t most) {
    return gw_fail_(GW_BAD_LAUNCH, "These arguments ask for a negative size of %s, or for more than %llu bytes.", what,
                    (unsigned long long)most);
}

/* The CPU. */

typedef struct { const gw_code_ *code; uint64_t *job; char *memory; pthread_mutex_t *gate; pthread_t thread; } gw_worker_;

static inline void *gw_work_(void *argument) {
    gw_worker_ *worker = (gw_worker_ *)argument;
    pthread_mutex_lock(worker->gate);
    pthread_mutex_unlock(worker->gate);
    if (worker->memory) worker->code->run(worker->job, worker->memory);
    return NULL;
}

static inline int gw_cores_(void) {
    const char *chosen = getenv("GRIDWORK_CPU_THREADS");
    long count = chosen && atol(chosen) > 0 ? atol(chosen) : sysconf(_SC_NPROCESSORS_ONLN);
    return count < 1 ? 1 : count > GW_MOST_WORKERS_ ? (int)GW_MOST_WORKERS_ : (int)count;
}

static inline char *gw_aligned_(char *memory) { return memory + (0 - (uintptr_t)memory) % 64; }

static inline int gw_run_on_cpu_(gw_code_ *code, uint64_t *values, gw_dim3 grid, gw_dim3 block) {
    int64_t g[3] = {grid.x == GW_AUTO ? 4 * gw_cores_() : grid.x, grid.y, grid.z}, b[3] = {block.x, block.y, block.z};
    int64_t blocks = g[0] * g[1] * g[2];
    gw_needs_ needs = {0, 0, 0, 0};
    if (!code->plan(values, g, b, &needs)) return GW_TRY_NEXT_;
    if (needs.shared > GW_CPU_SHARED_BYTES_) return gw_too_much_("shared memory", GW_CPU_SHARED_BYTES_);
    if (needs.workspace >> 47) return gw_too_much_("workspace", 1ull << 47);
    if (code->needs_residency && blocks > GW_MOST_RESIDENT_)
        return gw_fail_(GW_BAD_LAUNCH, "This kernel waits at grid scope, so it can have %d blocks.", GW_MOST_RESIDENT_);

    int is_brief = needs.is_brief != 0;
    int cores = is_brief && !code->spins ? 1 : gw_cores_(), count = 1;
    uint64_t record[GW_RECORD_WORDS_], status[GW_STATUS_WORDS_] = {0};
    uint64_t job[GW_JOB_PARAMETERS_ + GW_MAX_PARAMETERS_ + 3] __attribute__((aligned(64))) = {0};
    gw_worker_ workers[GW_MOST_WORKERS_];
    pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;

    /* Blocks that wait for each other are shared among the threads that did start, so those wait at the gate. */
    pthread_mutex_lock(&gate);
    for (int wanted = blocks < cores ? (int)blocks : cores; ; count++) {
        gw_worker_ *worker = &workers[count - 1];
        worker->code = code, worker->job = job, worker->memory = NULL, worker->gate = &gate;
        if (count == wanted || pthread_create(&worker->thread, NULL, gw_work_, worker)) break;
    }
    int is_resident = code->needs_residency || (code->spins && blocks <= 4 * cores);
    uint64_t share = is_resident ? (blocks + count - 1) / count : 1;
    uint64_t block_bytes = (code->scratch_bytes + needs.shared + 63) / 64 * 64;
    uint64_t each = (code->work_bytes + share * block_bytes + 63) / 64 * 64, chunk = blocks / (32 * count) + 1;
    char *memory = (char *)malloc(count * each + 64), *workspace = (char *)calloc(needs.workspace + 64, 1);
    status[GW_FAULT_RECORD_] = (uintptr_t)record;
    job[GW_JOB_CHUNK_] = is_resident || code->spins ? share : chunk < 1024 ? chunk : 1024;
    job[GW_JOB_BLOCK_BYTES_] = block_bytes;
    job[GW_JOB_YIELD_] = (uintptr_t)sched_yield;
    memcpy(job + GW_JOB_GRID_, g, sizeof g);
    memcpy(job + GW_JOB_BLOCK_, b, sizeof b);
    values[code->count] = workspace ? (uintptr_t)gw_aligned_(workspace) : 0;
    values[code->count + 1] = (uintptr_t)status, values[code->count + 2] = (uintptr_t)code;
    memcpy(job + GW_JOB_PARAMETERS_, values, 8 * (code->count + 3));
    for (int place = 0; place < count && memory && workspace; place++)
        workers[place].memory = gw_aligned_(memory) + place * each;
    pthread_mutex_unlock(&gate);

    gw_work_(&workers[count - 1]);
    for (int place = 0; place < count - 1; place++) pthread_join(workers[place].thread, NULL);
    int has_run = memory && workspace;
    free(memory);
    free(workspace);
    if (!has_run) return gw_fail_(GW_NO_RESOURCES, "The host has no room for this launch.");
    return status[GW_FAULT_LOCK_] ? gw_report_(record) : GW_OK;
}

#endif

#if defined(CUDA_VERSION) && !defined(GW_CUDA_RUNTIME_1)
#define GW_CUDA_RUNTIME_1

/* Waits for a stream, and gives GW_FAULT if a kernel has failed in the current context. */
static inline int gw_cuda_wait(CUstream stream);

typedef struct { CUcontext context; CUdevice device; int capability; CUdeviceptr status; uint64_t *record; } gw_gpu_;
__attribute__((weak)) gw_gpu_ gw_gpus_[GW_MOST_CONTEXTS_];
__attribute__((weak)) unsigned long long gw_status_ids_[GW_MOST_CONTEXTS_];
__attribute__((weak)) pthread_mutex_t gw_lock_ = PTHREAD_MUTEX_INITIALIZER;

#define GW_CU_(call) do { CUresult result_ = (call); if (result_) return gw_driver_error_(result_, #call); } while (0)

static inline int gw_driver_error_(CUresult result, const char *call) {
    const char *text = NULL;
    cuGetErrorString(result, &text);
    return gw_fail_(GW_DRIVER_ERROR, "%.*s failed: %s.", (int)strcspn(call, "("), call, text ? text : "unknown");
}

static inline int gw_reset_(gw_gpu_ *gpu) {
    uint64_t status[GW_STATUS_WORDS_] = {0};
    status[GW_FAULT_RECORD_] = (uintptr_t)gpu->record;
    gpu->record[0] = 0;
    GW_CU_(cuMemcpyHtoD(gpu->status, status, sizeof status));
    GW_CU_(cuStreamSynchronize(NULL));
    return GW_OK;
}

/* A new or reset context may have an old one's handle. No two allocations ever have one id, so that tells them apart. */
static inline bool gw_is_for_(const gw_gpu_ *gpu, CUcontext context) {
    unsigned long long id = 0;
    if (gpu->context != context || cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, gpu->status)) return false;
    return id == gw_status_ids_[gpu - gw_gpus_];
}

/* The caller holds the lock. */
static inline int gw_current_gpu_(gw_gpu_ **found) {
    CUcontext context;
    gw_gpu_ *gpu = gw_gpus_;
    int major, minor;
    GW_CU_(cuCtxGetCurrent(&context));
    if (!context) return gw_fail_(GW_BAD_LAUNCH, "This thread has no current CUDA context.");
    while (gpu->context && !gw_is_for_(gpu, context))
        if (++gpu == gw_gpus_ + GW_MOST_CONTEXTS_) return gw_fail_(GW_NO_RESOURCES, "A program can use 16 CUDA contexts in all.");
    *found = gpu;
    if (gpu->context) return GW_OK;
    GW_CU_(cuCtxGetDevice(&gpu->device));
    GW_CU_(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu->device));
    GW_CU_(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu->device));
    GW_CU_(cuMemAlloc(&gpu->status, 8 * GW_STATUS_WORDS_));
    GW_CU_(cuPointerGetAttribute(&gw_status_ids_[gpu - gw_gpus_], CU_POINTER_ATTRIBUTE_BUFFER_ID, gpu->status));
    GW_CU_(cuMemHostAlloc((void **)&gpu->record, 8 * GW_RECORD_WORDS_, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
    int status = gw_reset_(gpu);
    gpu->capability = 10 * major + minor, gpu->context = status ? NULL : context;
    return status;
}

static inline int gw_take_fault_(gw_gpu_ *gpu) {
    if (!*(volatile uint64_t *)gpu->record) return GW_OK;
    GW_CU_(cuCtxSynchronize());  /* Until then, the record may be half written. */
    int status = gw_report_(gpu->record), failure = gw_reset_(gpu);
    return failure ? failure : status;
}

static inline int gw_cuda_wait(CUstream stream) {
    gw_gpu_ *gpu = NULL;
    GW_CU_(cuStreamSynchronize(stream));
    pthread_mutex_lock(&gw_lock_);
    int status = gw_current_gpu_(&gpu);
    status = status ? status : gw_take_fault_(gpu);
    pthread_mutex_unlock(&gw_lock_);
    return status;
}

/* Settles an automatic grid, and loads the code if this is its first use. The caller holds the lock. */
static inline int gw_prepare_(gw_code_ *code, uint64_t *values, int64_t *g, int64_t *b, gw_needs_ *needs, CUfunction *found) {
    gw_gpu_ *gpu = NULL;
    int status = gw_current_gpu_(&gpu), is_automatic = g[0] == GW_AUTO, threads = (int)(b[0] * b[1] * b[2]);
    int most_shared, most_threads, each, processors;
    if (status || (status = gw_take_fault_(gpu))) return status;
    if (code->is_for_one_generation ? gpu->capability != code->capability : gpu->capability < code->capability) return GW_TRY_NEXT_;
    g[0] = is_automatic ? 1 : g[0];
    if (!code->plan(values, g, b, needs)) return GW_TRY_NEXT_;
    values[code->count + 1] = gpu->status, values[code->count + 2] = (uintptr_t)code;

    GW_CU_(cuDeviceGetAttribute(&most_shared, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, gpu->device));
    CUfunction *function = (CUfunction *)&code->functions[gpu - gw_gpus_];
    if (!*function) {
        CUmodule module;
        GW_CU_(cuModuleLoadData(&module, code->ptx));
        GW_CU_(cuModuleGetFunction(function, module, code->name));
        GW_CU_(cuFuncSetAttribute(*function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most_shared));
    }
    *found = *function;
    GW_CU_(cuFuncGetAttribute(&most_threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, *function));
    if (threads > most_threads) return gw_fail_(GW_BAD_LAUNCH, "This kernel has registers for %d threads.", most_threads);
    if (needs->shared <= (uint64_t)most_shared && (is_automatic || code->needs_residency)) {
        GW_CU_(cuOccupancyMaxActiveBlocksPerMultiprocessor(&each, *function, threads, needs->shared));
        GW_CU_(cuDeviceGetAttribute(&processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, gpu->device));
        if (is_automatic) {
            g[0] = each * processors / code->cluster * code->cluster;
            if (!code->plan(values, g, b, needs)) return GW_TRY_NEXT_;
        } else if (g[0] * g[1] * g[2] > each * processors) {
            return gw_fail_(GW_BAD_LAUNCH, "This kernel waits at grid scope, so it can have %d blocks.", each * processors);
        }
    }
    if (needs->shared > (uint64_t)most_shared) return gw_too_much_("shared memory", most_shared);
    if (needs->workspace >> 47) return gw_too_much_("workspace", 1ull << 47);
    return g[0] % code->cluster ? gw_fail_(GW_BAD_LAUNCH, "The grid's x must be a multiple of %d.", code->cluster) : GW_OK;
}

static inline int gw_run_on_cuda_(CUstream stream, gw_code_ *code, uint64_t *values, gw_dim3 grid, gw_dim3 block) {
    int64_t g[3] = {grid.x, grid.y, grid.z}, b[3] = {block.x, block.y, block.z};
    void *addresses[GW_MAX_PARAMETERS_ + 3];
    gw_needs_ needs = {0, 0, 0, 0};
    CUfunction function = NULL;
    CUdeviceptr workspace = 0;
    CUresult result = CUDA_SUCCESS;
    pthread_mutex_lock(&gw_lock_);
    int status = gw_prepare_(code, values, g, b, &needs, &function);
    pthread_mutex_unlock(&gw_lock_);
    if (status) return status;

    if (needs.workspace) GW_CU_(cuMemAllocAsync(&workspace, (needs.workspace + 15) / 16 * 16, stream));
    if (needs.zeroed) result = cuMemsetD8Async(workspace, 0, needs.zeroed, stream);
    values[code->count] = workspace;
    for (int place = 0; place < code->count + 3; place++) addresses[place] = values + place;
    if (!result && code->needs_residency)
        result = cuLaunchCooperativeKernel(function, g[0], g[1], g[2], b[0], b[1], b[2], needs.shared, stream, addresses);
    else if (!result)
        result = cuLaunchKernel(function, g[0], g[1], g[2], b[0], b[1], b[2], needs.shared, stream, addresses, NULL);
    if (workspace) GW_CU_(cuMemFreeAsync(workspace, stream));
    return result ? gw_driver_error_(result, "The launch") : GW_OK;
}

#endif
