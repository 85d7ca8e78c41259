#include "runtime/pages.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>

#include "base/files.h"

enum { HUGE_PAGE = 2 << 20 };

bool pages_reserve(Pages *pages, int64_t bytes, const char *what, Error *error) {
    if (pages->data && bytes <= pages->bytes) return true;
    pages_free(pages);
    size_t length = (size_t)round_up(bytes, HUGE_PAGE) + HUGE_PAGE;
    char *mapping = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED)
        return FAIL_ENVIRONMENT(error, "out of memory: cannot allocate %s for %s", phrase_bytes(bytes).text,
                                what);
    *pages = (Pages){mapping + -(uintptr_t)mapping % HUGE_PAGE, bytes, mapping, length};
    // Only advice: small pages give the same results, more slowly.
    if (bytes >= HUGE_PAGE / 4) madvise(pages->data, length - HUGE_PAGE, MADV_HUGEPAGE);
    return true;
}

void pages_free(Pages *pages) {
    if (pages->mapping) munmap(pages->mapping, pages->mapping_bytes);
    *pages = (Pages){0};
}

// The number after `label` in a file of the kernel's, or 0.
static int64_t kernel_figure(const char *path, const char *label) {
    Arena scratch = {0};
    Error absent = {0};
    Bytes text;
    const char *found = read_file(&scratch, path, &text, &absent) ? strstr(text.data, label) : NULL;
    int64_t figure = found ? strtoll(found + strlen(label), NULL, 10) : 0;
    arena_free(&scratch);
    return figure;
}

// Or 0 if there is none.
static int64_t container_limit(void) {
    int64_t limit = kernel_figure("/sys/fs/cgroup/memory.max", "");
    return limit ? limit : kernel_figure("/sys/fs/cgroup/memory/memory.limit_in_bytes", "");
}

int64_t free_memory(void) {
    int64_t available = kernel_figure("/proc/meminfo", "MemAvailable:") * 1024, limit = container_limit();
    if (!available) available = machine_memory();
    return limit ? min64(available, limit - kernel_figure("/sys/fs/cgroup/memory.stat", "anon ")) : available;
}

int64_t machine_memory(void) {
    struct sysinfo machine;
    if (sysinfo(&machine)) return INT64_MAX;
    int64_t memory = (int64_t)machine.totalram * machine.mem_unit, limit = container_limit();
    return (limit ? min64(limit, memory) : memory) + (int64_t)machine.totalswap * machine.mem_unit;
}

// Not getrusage: its figure starts from the size of the parent process.
int64_t peak_resident_bytes(void) { return kernel_figure("/proc/self/status", "VmHWM:") * 1024; }
