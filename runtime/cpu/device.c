// The CPU device: programs are shared objects, and every space is the host's own memory.
#include "runtime/device.h"

#include <dlfcn.h>
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/cpu/pool.h"

typedef struct {
    Pool *pool;
    Pages shared[SPACE_COUNT]; // the spaces that all programs share
    int64_t scratch_stride;
    Pages inbox;
} Cpu;

typedef struct {
    void *library;
    Job *jobs; // one for each launch
    Exchange *exchanges;
} CpuProgram;

// Handing work to another core costs about a microsecond, and then its data has to follow, unless that
// comes from memory anyway. In a loop, each thread finds the weights that it had in the turn before.
enum {
    SHORTEST_PART_NS = 15000,
    SHORTEST_LOOPED_NS = 5000,
    SHORTEST_STREAMING_NS = 2000,
    LONGEST_PART_NS = 1500000
};

// Long kernels get more parts than threads, so that a slow core does not hold up the rest.
static int choose_parts(const KernelInfo *kernel, int threads, bool in_loop) {
    if (threads == 1) return 1;
    int64_t each =
        min64(ceil_div(kernel->nanoseconds, (int64_t)threads * LONGEST_PART_NS), kernel->parts_each);
    int64_t shortest = kernel->streams ? SHORTEST_STREAMING_NS
                       : in_loop       ? SHORTEST_LOOPED_NS
                                       : SHORTEST_PART_NS;
    int64_t parts = min64(min64(each * threads, kernel->pieces), kernel->nanoseconds / shortest);
    return (int)max64(parts > threads ? parts / threads * threads : parts, 1);
}

static bool reserve_memory(Cpu *cpu, int threads, const Program *program, Error *error) {
    Footprint need = program_footprint(program, threads);
    Pages *shared = cpu->shared;
    if (need.total > machine_memory())
        return refuse_footprint(need, "this machine has", machine_memory(), error);
    INVARIANT(!shared[SPACE_WEIGHTS].data || shared[SPACE_WEIGHTS].bytes == need.weights);
    cpu->scratch_stride = max64(cpu->scratch_stride, program_scratch(program));
    return pages_reserve(&cpu->inbox, program->exchange_bytes, "collectives", error) &&
           pages_reserve(&shared[SPACE_WEIGHTS], need.weights, "the weights", error) &&
           pages_reserve(&shared[SPACE_STATE], need.state, "the optimizer", error) &&
           pages_reserve(&shared[SPACE_CACHE], program->cache_bytes, "the KV cache", error) &&
           pages_reserve(&shared[SPACE_ARENA], program->arena_bytes, "activations and gradients", error) &&
           pages_reserve(&shared[SPACE_SCRATCH], cpu->scratch_stride * threads, "the threads' scratch memory",
                         error);
}

// The loader knows a library by its path, and a descriptor's number is used again once it is closed. So the
// path also spells the file's inode number, in steps that lead nowhere: "./" for a 1 and "/" for a 0.
static const char *unique_path(int file, ino_t inode, Arena *arena) {
    Text path = {0};
    text_put(&path, "/proc/self/fd/");
    for (; inode; inode >>= 1) text_put(&path, inode & 1 ? "./" : "/");
    text_printf(&path, "%d", file);
    return text_finish(&path, arena).data;
}

static bool write_image(int file, Bytes image) {
    for (ssize_t wrote; image.length; image = (Bytes){image.data + wrote, image.length - (size_t)wrote})
        if ((wrote = write(file, image.data, image.length)) < 0) return false;
    return true;
}

static bool open_library(Executable *executable, Error *error) {
    CpuProgram *own = executable->own;
    int file = memfd_create("tpcc-kernels", MFD_CLOEXEC);
    struct stat status;
    if (file < 0 || !write_image(file, executable->program->image) || fstat(file, &status) != 0)
        error_set(error, STATUS_ENVIRONMENT, "cannot stage the compiled kernels: %s", strerror(errno));
    else if (!(own->library = dlopen(unique_path(file, status.st_ino, &executable->arena), RTLD_NOW)))
        error_set(error, STATUS_ENVIRONMENT, "cannot load the compiled kernels: %s", dlerror());
    if (file >= 0) close(file);
    return own->library;
}

static bool prepare_jobs(Executable *executable, int threads, Error *error) {
    const Program *program = executable->program;
    CpuProgram *own = executable->own;
    Arena *arena = &executable->arena;
    executable->settings = NEW_ARRAY(arena, int32_t, SETTING_FIRST_RANDOM_KEY + program->random_keys);
    executable->faults = NEW_ARRAY(arena, Fault, program->checks.count);
    Job *jobs = NEW_ARRAY(arena, Job, program->launches.count);
    for (int i = 0; i < program->launches.count; i++) {
        const KernelInfo *kernel = launch_kernel(program, i);
        void *symbol = dlsym(own->library, kernel->symbol);
        if (!symbol && !is_collective(kernel) && !is_copy(kernel))
            return FAIL_ENVIRONMENT(error, "the compiled kernels lack %s", kernel->symbol);
        jobs[i] = (Job){.args = NEW_ARRAY(arena, void *, program->launches.items[i].args.count),
                        .parts = choose_parts(kernel, threads, program->launches.items[i].turns > 1)};
        memcpy(&jobs[i].function, &symbol, sizeof symbol);
    }
    own->jobs = jobs;
    own->exchanges = NEW_ARRAY(arena, Exchange, program->launches.count);
    return true;
}

static void resolve_addresses(const Cpu *cpu, const Executable *executable) {
    const Program *program = executable->program;
    Job *jobs = ((CpuProgram *)executable->own)->jobs;
    char *const bases[SPACE_COUNT] = {
        [SPACE_ARENA] = cpu->shared[SPACE_ARENA].data,   [SPACE_WEIGHTS] = cpu->shared[SPACE_WEIGHTS].data,
        [SPACE_STATE] = cpu->shared[SPACE_STATE].data,   [SPACE_CONSTANTS] = (char *)program->constants.data,
        [SPACE_SETTINGS] = (char *)executable->settings, [SPACE_FAULTS] = (char *)executable->faults,
        [SPACE_CACHE] = cpu->shared[SPACE_CACHE].data,
    };
    for (int i = 0; jobs && i < program->launches.count; i++)
        for (int a = 0; a < program->launches.items[i].args.count; a++) {
            Address address = program->launches.items[i].args.items[a];
            jobs[i].args[a] = address.space == SPACE_NONE ? NULL : bases[address.space] + address.offset;
        }
    for (int i = 0; i < program->inputs.count; i++)
        executable->inputs[i] = bases[SPACE_ARENA] + program->inputs.items[i].offset;
    for (int i = 0; i < program->results.count; i++)
        executable->results[i] = bases[SPACE_ARENA] + program->results.items[i].offset;
}

static Cpu *enter(Device *device) {
    if (!device->own) device->own = NEW(&device->arena, Cpu);
    return device->own;
}

static bool load(Device *device, Executable *executable, Error *error) {
    Cpu *cpu = enter(device);
    executable->own = NEW(&executable->arena, CpuProgram);
    if (!cpu->pool) cpu->pool = pool_new(device->threads, error);
    if (!cpu->pool || !reserve_memory(cpu, device->threads, executable->program, error) ||
        !open_library(executable, error) || !prepare_jobs(executable, device->threads, error))
        return false;
    for (int i = 0; i < device->loaded.count; i++) resolve_addresses(cpu, device->loaded.items[i]);
    return true;
}

static void advance_args(const Launch *launch, const Job *job, int64_t turns) {
    for (int a = 0; turns && a < launch->args.count; a++)
        if (job->args[a]) job->args[a] = (char *)job->args[a] + turns * launch->args.items[a].advance;
}

static void run_here(const Cpu *cpu, const KernelInfo *kernel, const Job *job) {
    if (is_copy(kernel))
        memcpy(job->args[1], job->args[0], (size_t)kernel->copied_bytes);
    else
        pool_run(cpu->pool, job, cpu->shared[SPACE_SCRATCH].data, cpu->scratch_stride);
}

static bool found_bad_index(const Executable *executable, int launch) {
    const Launch *launches = executable->program->launches.items;
    for (int64_t check = launch ? launches[launch - 1].checks_end : 0; check < launches[launch].checks_end;
         check++)
        if (executable->faults[check].raised) return true;
    return false;
}

// After a bad index one process stops at once. Ranks, which all see it, go on together and only skip the
// updates.
static bool run(Device *device, Executable *executable, bool again, Error *error) {
    const Program *program = executable->program;
    const Cpu *cpu = device->own;
    const CpuProgram *own = executable->own;
    Exchanges queue = {own->exchanges};
    bool faulted = false;
    memset(executable->faults, 0, (size_t)program->checks.count * sizeof(Fault));
    for (Cursor at = {0}; at.launch < program->launches.count && (device->ranks || !faulted);
         at = program_next(program, at)) {
        const Launch *launch = &program->launches.items[at.launch];
        const KernelInfo *kernel = launch_kernel(program, at.launch);
        const Job *job = &own->jobs[at.launch];
        double start = executable->seconds ? seconds_now() : 0;
        if (at.went_back && device->ranks) { // the last turn's collectives end, and are then counted afresh
            if (!ranks_advance(device->ranks, &queue, queue.started, error)) return false;
            queue.started = queue.finished = (int)launch->awaits;
        }
        advance_args(launch, job, at.turn);
        if (is_collective(kernel))
            queue.exchanges[queue.started++] =
                (Exchange){kernel->collective, job->args[0], job->args[1], cpu->inbox.data};
        bool ready = !device->ranks || ranks_advance(device->ranks, &queue, (int)launch->awaits, error);
        if (ready && !is_collective(kernel) && !(faulted && launch->updates)) run_here(cpu, kernel, job);
        advance_args(launch, job, -at.turn);
        if (!ready) return false;
        if (executable->seconds) executable->seconds[at.launch] += seconds_now() - start;
        faulted |= found_bad_index(executable, at.launch);
    }
    return !device->ranks || ranks_advance(device->ranks, &queue, queue.started, error);
}

static bool clear(Device *device, Space space, int64_t bytes, Error *error) {
    Pages *pages = &enter(device)->shared[space];
    if (bytes > machine_memory())
        return FAIL_ENVIRONMENT(
            error, "out of memory: the weights or their optimizer need %s, but this machine has %s",
            phrase_bytes(bytes).text, phrase_bytes(machine_memory()).text);
    if (pages->data && bytes <= pages->bytes) memset(pages->data, 0, (size_t)bytes);
    return pages_reserve(pages, bytes, "the weights or their optimizer", error);
}

static char *borrow(Device *device, Space space, int64_t offset, int64_t bytes, bool read, Error *error) {
    return ((Cpu *)device->own)->shared[space].data + offset;
}

static bool close_cpu(Device *device) {
    Cpu *cpu = device->own;
    pool_free(cpu->pool);
    pages_free(&cpu->inbox);
    for (int i = 0; i < device->loaded.count; i++) {
        const CpuProgram *own = device->loaded.items[i]->own;
        if (own->library) dlclose(own->library);
    }
    for (int space = 0; space < SPACE_COUNT; space++) pages_free(&cpu->shared[space]);
    return true;
}

static bool room(Device *device, int64_t *bytes, Error *error) {
    *bytes = free_memory() / (device->ranks ? max64(find_task().local_size, 1) : 1);
    return true;
}

const DeviceKind cpu_device = {load, run, clear, borrow, .close = close_cpu, .room = room};
