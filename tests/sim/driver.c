// The driver's entry points, except those for streams. cuda.h's macros give them their versioned names.
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "sim/ptx.h"

typedef struct {
    char *start;
    size_t bytes;
} Pinned;

static Arena arena;
static VEC(Pinned) pinned;
static bool initialised;
static int retained;
static _Atomic int64_t library_bytes;
int current_device;
static _Thread_local bool has_context;

int card_sm(void) { return (int)sim_option("SM", 90); }
static int64_t card_bytes(void) { return sim_option("MEMORY", INT64_C(80) << 30); }

static int64_t free_bytes(void) { return card_bytes() - memory_in_use() - library_bytes; }

bool take_library_memory(int64_t bytes) {
    if (bytes > 0 && bytes > free_bytes()) return false;
    library_bytes += bytes;
    return true;
}

static int most_shared_bytes(void) {
    int sm = card_sm();
    return (sm == 80 || sm == 87 ? 163 : sm == 90 || sm / 10 == 10 ? 227 : 99) << 10;
}

void enter_call(const char *name) {
    if (sim_option("TRACE", 0)) fprintf(stderr, "call %s\n", name);
    REQUIRE(has_context && retained, "%s with no current context", name);
    hang_if_wedged(name);
}

void enter_call_outside_capture(const char *name) {
    enter_call(name);
    REQUIRE(!is_capturing(), "illegal during capture: %s", name);
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the header's names are not in our style
CUresult cuInit(unsigned flags) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    initialised = !visible || *visible;
    return initialised ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int *version) {
    *version = (int)sim_option("DRIVER", CUDA_VERSION);
    return CUDA_SUCCESS;
}

// NVRTC asks, and does without.
CUresult cuGetExportTable(const void **table, const CUuuid *id) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = "an error of the simulated device";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    *count = (int)sim_option("GPUS", 8);
    return initialised ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return !initialised                       ? CUDA_ERROR_NOT_INITIALIZED
           : ordinal >= sim_option("GPUS", 8) ? CUDA_ERROR_INVALID_DEVICE
                                              : CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int room, CUdevice device) {
    snprintf(name, (size_t)room, "tpcc's simulated GPU");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    bool major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    REQUIRE(major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            "device attribute %d is not simulated", attribute);
    *value = major ? card_sm() / 10 : card_sm() % 10;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    if (!initialised) return CUDA_ERROR_NOT_INITIALIZED;
    retained++;
    current_device = device;
    *context = (CUcontext)&retained;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    REQUIRE(retained-- > 0, "a context was released more often than retained");
    REQUIRE(retained || (!memory_in_use() && !pinned.count),
            "a leak: %" PRId64 " bytes on the device and %d pinned blocks", memory_in_use(), pinned.count);
    has_context &= retained > 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    has_context = context;
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    enter_call_outside_capture(__func__);
    *total = (size_t)card_bytes();
    *free = (size_t)max64(free_bytes(), 0);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    enter_call_outside_capture(__func__);
    if (!bytes) return CUDA_ERROR_INVALID_VALUE;
    if ((int64_t)bytes > free_bytes()) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = memory_allocate(bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    enter_call_outside_capture(__func__);
    synchronize_everything();
    memory_free(address);
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **host, size_t bytes, unsigned flags) {
    enter_call_outside_capture(__func__);
    *host = memset(must_realloc(NULL, bytes), 0xff, bytes);
    VEC_PUSH(&arena, pinned, (Pinned){*host, bytes});
    return CUDA_SUCCESS;
}

static Pinned *find_pinned(const char *host, size_t bytes) {
    for (Pinned *p = pinned.items; p < END_OF(pinned); p++) {
        if (host < p->start || host >= p->start + p->bytes) continue;
        REQUIRE(host + bytes <= p->start + p->bytes, "a copy runs past its pinned memory");
        return p;
    }
    return NULL;
}

CUresult cuMemFreeHost(void *host) {
    enter_call_outside_capture(__func__);
    Pinned *block = find_pinned(host, 0);
    REQUIRE(block && block->start == host, "cuMemFreeHost of memory that is not pinned");
    synchronize_everything();
    *block = pinned.items[--pinned.count];
    free(host);
    return CUDA_SUCCESS;
}

// From the host or `from`, or else of `value`; to the host or `to`.
typedef struct {
    CUdeviceptr to, from;
    char *host;
    size_t bytes;
    unsigned char value;
} Copy;

static void run_copy(const Command *command) {
    const Copy *c = command->details;
    const char *from = c->from ? access_global(c->from, (int64_t)c->bytes, READ, 0) : c->host;
    char *to = c->to ? access_global(c->to, (int64_t)c->bytes, WRITE, 1) : c->host;
    INVARIANT(to);
    if (!from)
        memset(to, c->value, c->bytes);
    else
        memcpy(to, from, c->bytes);
    if (c->host && find_pinned(c->host, c->bytes)) hold_host_memory(c->host, c->bytes, c->to ? NULL : from);
}

// A download to pageable memory has finished when it returns. An upload from there may not have landed.
static CUresult copy(const char *name, Copy c, CUstream stream) {
    bool pageable = c.host && !find_pinned(c.host, c.bytes);
    (pageable ? enter_call_outside_capture : enter_call)(name);
    if (!c.bytes || (!c.to && !c.host)) return CUDA_ERROR_INVALID_VALUE;
    if (c.host && !pageable && sim_option("TRACE", 0)) fprintf(stderr, "pinned\n");
    submit((Command){run_copy, stream, .details = &c, sizeof c});
    if (pageable && !c.to) wait_for_stream(stream);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    return copy(__func__, (Copy){to, 0, (char *)from, bytes}, stream);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return copy(__func__, (Copy){0, from, to, bytes}, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return copy(__func__, (Copy){to, from, NULL, bytes}, stream);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    return copy(__func__, (Copy){to, 0, NULL, bytes, value}, stream);
}

// Like a card newer than the cubin, it takes only PTX.
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    enter_call_outside_capture(__func__);
    if (!strncmp(image, ELFMAG, SELFMAG)) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    const char *target = strstr(image, ".target sm_");
    if (!target || strtol(target + strlen(".target sm_"), NULL, 10) > card_sm())
        return CUDA_ERROR_INVALID_PTX;
    *module = ptx_parse(image);
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    enter_call_outside_capture(__func__);
    synchronize_everything();
    ptx_free(module);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    enter_call(__func__);
    *function = map_get(&module->functions, name);
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    enter_call(__func__);
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            "function attribute %d is not simulated", attribute);
    REQUIRE(value + function->static_shared <= most_shared_bytes(),
            "a bad launch: %s asks for %d bytes of shared memory, which sm_%d lacks", function->name, value,
            card_sm());
    function->most_dynamic_shared = value;
    return CUDA_SUCCESS;
}

static void run_launch(const Command *command) { run_grid(command->details); }

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **args, void **extra) {
    enter_call(__func__);
    Grid grid = {function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes};
    uint64_t threads = (uint64_t)block_x * block_y * block_z;
    REQUIRE(grid_x && grid_y && grid_z && grid_x <= INT32_MAX && grid_y <= 65535 && grid_z <= 65535,
            "a bad launch: %s has a grid of %u by %u by %u", function->name, grid_x, grid_y, grid_z);
    REQUIRE(threads && threads <= (uint64_t)function->most_threads && block_z <= 64,
            "a bad launch: %s has %" PRIu64 " threads in a block", function->name, threads);
    REQUIRE(shared_bytes <= function->most_dynamic_shared,
            "a bad launch: %s has not opted into %u bytes of shared memory", function->name, shared_bytes);
    REQUIRE(!extra && (args || !function->params.count), "a bad launch: %s has no arguments", function->name);
    for (int i = 0; i < function->params.count; i++)
        memcpy(grid.params + function->params.items[i].offset, args[i],
               (size_t)function->params.items[i].bytes);
    submit((Command){run_launch, stream, marked_tensors, &grid, sizeof grid});
    return CUDA_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
