#include "runtime/device.h"

#include <dlfcn.h>
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/hash.h"

// Handing work to another core costs about a microsecond, and then its data has to follow.
enum { SHORTEST_PART_NS = 15000, LONGEST_PART_NS = 1500000, MOST_PARTS_EACH = 8 };

// Long kernels get more parts than threads, so that a slow core does not hold up the rest.
static int choose_parts(const KernelInfo *kernel, int threads) {
    if (threads == 1) return 1;
    int64_t each = min64(ceil_div(kernel->nanoseconds, (int64_t)threads * LONGEST_PART_NS), MOST_PARTS_EACH);
    int64_t parts = min64(min64(each * threads, kernel->pieces), kernel->nanoseconds / SHORTEST_PART_NS);
    return (int)max64(parts > threads ? parts / threads * threads : parts, 1);
}

static int64_t scratch_stride(const Program *program) {
    enum { PAGE = 4096 };
    int64_t bytes = 0;
    for (int i = 0; i < program->kernels.count; i++)
        bytes = max64(bytes, program->kernels.items[i].scratch_bytes);
    return round_up(bytes, PAGE);
}

Footprint program_footprint(const Program *program, int threads) {
    Footprint f = {program->weight_bytes, program->state_bytes, program->arena_bytes,
                   scratch_stride(program) * threads};
    f.total = f.weights + f.state + f.arena + f.scratch;
    return f;
}

static bool reserve_memory(Device *device, const Program *program, Error *error) {
    Footprint need = program_footprint(program, device->threads);
    if (need.total > machine_memory())
        return FAIL_ENVIRONMENT(error,
                                "out of memory: a step needs %s (weights %s, optimizer %s, activations and "
                                "gradients %s), but this machine has %s",
                                phrase_bytes(need.total).text, phrase_bytes(need.weights).text,
                                phrase_bytes(need.state).text, phrase_bytes(need.arena).text,
                                phrase_bytes(machine_memory()).text);
    INVARIANT(!device->weights.data || device->weights.bytes == need.weights);
    device->scratch_stride = max64(device->scratch_stride, scratch_stride(program));
    return pages_reserve(&device->weights, need.weights, "the weights", error) &&
           pages_reserve(&device->state, need.state, "the optimizer", error) &&
           pages_reserve(&device->temporaries, need.arena, "activations and gradients", error) &&
           pages_reserve(&device->scratch, device->scratch_stride * device->threads,
                         "the threads' scratch memory", error);
}

// The file stays open, because the loader would take another one with the same number for this library.
static bool open_library(Executable *executable, Error *error) {
    Bytes image = executable->program->image;
    executable->library_file = memfd_create("tpcc-kernels", MFD_CLOEXEC);
    if (executable->library_file < 0 ||
        write(executable->library_file, image.data, image.length) != (ssize_t)image.length)
        return FAIL_ENVIRONMENT(error, "cannot stage the compiled kernels: %s", strerror(errno));
    executable->library =
        dlopen(arena_format(&executable->arena, "/proc/self/fd/%d", executable->library_file), RTLD_NOW);
    return executable->library || FAIL_ENVIRONMENT(error, "cannot load the compiled kernels: %s", dlerror());
}

static bool prepare_jobs(const Device *device, Executable *executable, Error *error) {
    const Program *program = executable->program;
    Arena *arena = &executable->arena;
    executable->settings = NEW_ARRAY(arena, int32_t, SETTING_FIRST_RANDOM_KEY + program->random_keys);
    executable->faults = NEW_ARRAY(arena, Fault, program->checks.count);
    executable->jobs = NEW_ARRAY(arena, Job, program->launches.count);
    for (int i = 0; i < program->launches.count; i++) {
        const Launch *launch = &program->launches.items[i];
        const KernelInfo *kernel = &program->kernels.items[launch->kernel];
        void *symbol = dlsym(executable->library, kernel->symbol);
        if (!symbol) return FAIL_ENVIRONMENT(error, "the compiled kernels lack %s", kernel->symbol);
        executable->jobs[i] = (Job){.args = NEW_ARRAY(arena, void *, launch->args.count),
                                    .parts = choose_parts(kernel, device->threads)};
        memcpy(&executable->jobs[i].function, &symbol, sizeof symbol);
    }
    return true;
}

static void resolve_addresses(const Device *device, const Executable *executable) {
    const Program *program = executable->program;
    char *const bases[SPACE_COUNT] = {
        [SPACE_ARENA] = device->temporaries.data,
        [SPACE_WEIGHTS] = device->weights.data,
        [SPACE_STATE] = device->state.data,
        [SPACE_CONSTANTS] = (char *)program->constants.data,
        [SPACE_SETTINGS] = (char *)executable->settings,
        [SPACE_FAULTS] = (char *)executable->faults,
    };
    for (int i = 0; i < program->launches.count; i++)
        for (int a = 0; a < program->launches.items[i].args.count; a++) {
            Address address = program->launches.items[i].args.items[a];
            executable->jobs[i].args[a] =
                address.space == SPACE_NONE ? NULL : bases[address.space] + address.offset;
        }
}

Executable *device_load(Device *device, const Program *program, Error *error) {
    for (int i = 0; i < device->loaded.count; i++)
        if (device->loaded.items[i]->program == program) return device->loaded.items[i];
    if (!device->pool) device->pool = pool_new(device->threads, error);
    if (!device->pool || !reserve_memory(device, program, error)) return NULL;
    Executable *executable = NEW(&device->arena, Executable);
    executable->program = program;
    VEC_PUSH(&device->arena, device->loaded, executable);
    if (!open_library(executable, error) || !prepare_jobs(device, executable, error)) return NULL;
    for (int i = 0; i < device->loaded.count; i++) resolve_addresses(device, device->loaded.items[i]);
    return executable;
}

static void write_settings(const Executable *executable, const StepSettings *step) {
    int32_t *cells = executable->settings;
    cells[SETTING_STEP] = (int32_t)min64(step->step, INT32_MAX);
    cells[SETTING_TOTAL_STEPS] = (int32_t)min64(step->total_steps, INT32_MAX);
    cells[SETTING_WARMUP] = (int32_t)min64(step->rates.warmup, INT32_MAX);
    cells[SETTING_SCHEDULE] = (int32_t)step->rates.schedule;
    scalar_store(F32, cells, SETTING_LR, (Scalar){.f = step->rates.lr});
    scalar_store(F32, cells, SETTING_WEIGHT_DECAY, (Scalar){.f = step->rates.weight_decay});
    scalar_store(F32, cells, SETTING_LOSS_SCALE, (Scalar){.f = step->loss_scale});
    uint64_t stream = hash_combine(hash_combine(hash_string("dropout"), step->seed), (uint64_t)step->step);
    for (int64_t i = 0; i < executable->program->random_keys; i++)
        cells[SETTING_FIRST_RANDOM_KEY + i] = (int32_t)hash_combine(stream, (uint64_t)i);
}

bool device_run(Device *device, Executable *executable, const StepSettings *settings, int *fault) {
    const Program *program = executable->program;
    write_settings(executable, settings);
    memset(executable->faults, 0, (size_t)program->checks.count * sizeof(Fault));
    *fault = 0;
    for (int i = 0; i < program->launches.count; i++) {
        double start = executable->seconds ? seconds_now() : 0;
        pool_run(device->pool, &executable->jobs[i], device->scratch.data, device->scratch_stride);
        if (executable->seconds) executable->seconds[i] += seconds_now() - start;
        for (; *fault < program->launches.items[i].checks_end; ++*fault)
            if (executable->faults[*fault].raised) return false;
    }
    return true;
}

void device_close(Device *device) {
    pool_free(device->pool);
    for (int i = 0; i < device->loaded.count; i++) {
        Executable *executable = device->loaded.items[i];
        if (executable->library) dlclose(executable->library);
        if (executable->library_file >= 0) close(executable->library_file);
        arena_free(&executable->arena);
    }
    pages_free(&device->weights);
    pages_free(&device->state);
    pages_free(&device->temporaries);
    pages_free(&device->scratch);
    arena_free(&device->arena);
    *device = (Device){0};
}
