// Device memory, and the checks on every access. Its addresses mean nothing to the host, and are never
// reused.
#include <string.h>
#include <sys/mman.h>

#include "sim/sim.h"

enum { PROVENANCE_SHIFT = 47, MOST_TENSORS = (1 << 16) - 1, GAP = 1 << 20 };
#define ADDRESS_MASK ((UINT64_C(1) << PROVENANCE_SHIFT) - 1)

typedef struct {
    CUdeviceptr start, end;
    char *data;
    Shadow *shadow;
} Allocation;

// A declared tensor, or a whole allocation, with what the running work has touched of it.
typedef struct {
    Tensor tensor;
    Allocation allocation;
    CUdeviceptr lowest[2], highest[2]; // read, and written
} Region;

Intervals intervals = {1, 1, 1};
static Arena arena;
static VEC(Allocation) allocations;
static VEC(Region) regions; // the declared ones first
static int declared;
static CUdeviceptr next_address = UINT64_C(0x200000000000);

static void *reserve(size_t bytes) {
    void *pages =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(pages != MAP_FAILED, "the host cannot simulate %zu more bytes", bytes);
    return pages;
}

// Aligned as the driver promises, and no better.
CUdeviceptr memory_allocate(size_t bytes) {
    CUdeviceptr start = next_address + 256;
    VEC_PUSH(&arena, allocations,
             (Allocation){start, start + bytes, reserve(bytes), reserve(bytes * sizeof(Shadow))});
    next_address += (bytes / GAP + 2) * GAP;
    return start;
}

void memory_free(CUdeviceptr address) {
    for (Allocation *a = allocations.items; a < END_OF(allocations); a++) {
        if (a->start != address) continue;
        munmap(a->data, a->end - a->start);
        munmap(a->shadow, (a->end - a->start) * sizeof(Shadow));
        *a = allocations.items[--allocations.count];
        return;
    }
    fatal("cuMemFree of %#llx, which is not an allocation", address);
}

int64_t memory_in_use(void) {
    int64_t bytes = 0;
    for (int i = 0; i < allocations.count; i++)
        bytes += (int64_t)(allocations.items[i].end - allocations.items[i].start);
    return bytes;
}

static Allocation allocation_of(CUdeviceptr start, CUdeviceptr end) {
    for (int i = 0; i < allocations.count; i++)
        if (allocations.items[i].start <= start && end <= allocations.items[i].end)
            return allocations.items[i];
    fatal("an access outside any allocation: %llu bytes at %#llx", end - start, start);
}

static Region *add_region(Tensor tensor, Allocation allocation) {
    VEC_PUSH(&arena, regions, (Region){tensor, allocation, {UINT64_MAX, UINT64_MAX}});
    return &regions.items[regions.count - 1];
}

// Arguments that are the same pointer cannot be told apart, so they count as one.
static void declare(Tensor tensor) {
    Allocation allocation = allocation_of(tensor.start, tensor.end);
    if (tensor.fresh)
        memset(allocation.shadow + (tensor.start - allocation.start), 0,
               (tensor.end - tensor.start) * sizeof(Shadow));
    for (int i = 0; i < regions.count; i++) {
        Tensor *known = &regions.items[i].tensor;
        if (known->pointer != tensor.pointer) continue;
        known->start = known->start < tensor.start ? known->start : tensor.start;
        known->end = known->end > tensor.end ? known->end : tensor.end;
        known->writable |= tensor.writable;
        return;
    }
    REQUIRE(regions.count < MOST_TENSORS, "a launch has too many tensors to check");
    add_region(tensor, allocation);
}

void begin_work(const Tensors *tensors) {
    intervals.launch = intervals.block = ++intervals.now;
    regions.count = 0;
    for (int i = 0; i < tensors->count; i++) declare(tensors->items[i]);
    declared = regions.count;
}

void end_work(void) {
    for (const Region *r = regions.items; r < END_OF(regions); r++)
        for (int writes = 0; writes < 2; writes++)
            if (r->highest[writes]) note_use(r->lowest[writes], r->highest[writes], writes);
}

uint64_t with_provenance(uint64_t value) {
    for (int i = 0; value < next_address && value >> 32 && i < declared; i++)
        if (regions.items[i].tensor.pointer == value) return value | (uint64_t)(i + 1) << PROVENANCE_SHIFT;
    return value;
}

// Whether an earlier access could come before or after this one, on a real card.
static inline bool is_concurrent(uint32_t interval, int by, int thread) {
    return interval >= intervals.launch &&
           (interval < intervals.block || (interval == intervals.now && by != thread));
}

void check_shadow(Shadow *shadow, int64_t bytes, Access access, int thread, uint32_t valid_from,
                  const char *space) {
    for (Shadow *s = shadow; s < shadow + bytes; s++) {
        if (s->written < valid_from) {
            REQUIRE(access == WRITE || in_timing_trial, "an uninitialised read of %s memory", space);
            *s = (Shadow){0};
        }
        REQUIRE(!(s->writer & COPY_IN_FLIGHT),
                "a missing cp.async wait: the copy to these bytes may not have landed");
        REQUIRE(!is_concurrent(s->written, s->writer & MANY_THREADS, thread) ||
                    (access == ATOMIC && s->writer & ATOMIC_WRITER),
                "a race in %s memory: another thread has written these bytes", space);
        if (access != READ) {
            REQUIRE(!is_concurrent(s->read, s->reader, thread),
                    "a race in %s memory: another thread has read these bytes", space);
            // An earlier block's atomic write is the one that later plain accesses would race with.
            bool contended = access == ATOMIC && is_concurrent(s->written, s->writer & MANY_THREADS, thread);
            if (!contended) s->written = intervals.now;
            s->writer =
                (uint16_t)((contended ? MANY_THREADS : thread) | (access == ATOMIC ? ATOMIC_WRITER : 0));
        } else if (is_concurrent(s->read, s->reader, thread)) {
            s->reader = MANY_THREADS;
        } else {
            s->read = intervals.now;
            s->reader = (uint16_t)thread;
        }
    }
}

// Where tensors are declared, any other memory, such as a table of arguments, may only be read.
static Region *undeclared_region(CUdeviceptr start, CUdeviceptr end) {
    for (Region *r = regions.items + declared; r < END_OF(regions); r++)
        if (r->tensor.start <= start && end <= r->tensor.end) return r;
    Allocation allocation = allocation_of(start, end);
    return add_region((Tensor){allocation.start, allocation.end, .writable = !declared}, allocation);
}

char *access_global(uint64_t address, int64_t bytes, Access access, int thread) {
    uint64_t number = address >> PROVENANCE_SHIFT;
    CUdeviceptr start = address & ADDRESS_MASK, end = start + (uint64_t)bytes;
    REQUIRE(number <= (uint64_t)declared, "an access outside any allocation, at %#" PRIx64, address);
    Region *r = number ? &regions.items[number - 1] : undeclared_region(start, end);
    bool writes = access != READ;
    REQUIRE(r->tensor.start <= start && end <= r->tensor.end,
            "an access outside its tensor: %" PRId64 " bytes at offset %lld of %llu", bytes,
            (long long)(start - r->tensor.start), r->tensor.end - r->tensor.start);
    REQUIRE(!writes || r->tensor.writable, "a write to memory that the launch should only read");
    if (start < r->lowest[writes]) r->lowest[writes] = start;
    if (end > r->highest[writes]) r->highest[writes] = end;
    check_shadow(r->allocation.shadow + (start - r->allocation.start), bytes, access, thread, 1, "global");
    return r->allocation.data + (start - r->allocation.start);
}

char *access_inside(CUdeviceptr address, int64_t bytes, Access access) {
    for (int i = 0; i < declared; i++)
        if (regions.items[i].tensor.start <= address && address < regions.items[i].tensor.end)
            return access_global(address | (uint64_t)(i + 1) << PROVENANCE_SHIFT, bytes, access, 0);
    return access_global(address, bytes, access, 0);
}
