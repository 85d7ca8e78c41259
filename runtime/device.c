#include "runtime/device.h"

#include "base/hash.h"
#include "runtime/schedule.h"

const DeviceKind *const device_kinds[TARGET_KINDS] = {
    [TARGET_CPU] = &cpu_device, [TARGET_CUDA] = &cuda_device};

Footprint program_footprint(const Program *program, int threads) {
    Footprint f = {program->weight_bytes, program->state_bytes, program->arena_bytes + program->cache_bytes,
                   program_scratch(program)};
    if (on_accelerator(program)) // the next batch waits on the card
        f.arena += ports_bytes(program->inputs.items, program->inputs.count);
    else
        f.scratch *= threads;
    f.scratch += program->exchange_bytes;
    f.copies = program->copy_bytes;
    f.weights += f.copies;
    f.total = f.weights + f.state + f.arena + f.scratch;
    return f;
}

bool refuse_footprint(Footprint need, const char *room, int64_t bytes, Error *error) {
    return FAIL_ENVIRONMENT(error,
                            "out of memory: a step needs %s (weights %s, optimizer %s, activations and "
                            "gradients %s), but %s %s",
                            phrase_bytes(need.total).text, phrase_bytes(need.weights).text,
                            phrase_bytes(need.state).text, phrase_bytes(need.arena).text, room,
                            phrase_bytes(bytes).text);
}

static Executable *add_executable(Device *device, const Program *program) {
    Executable *executable = NEW(&device->arena, Executable);
    executable->program = program;
    executable->inputs = executable->next_inputs =
        NEW_ARRAY(&executable->arena, char *, program->inputs.count);
    executable->results = NEW_ARRAY(&executable->arena, char *, program->results.count);
    VEC_PUSH(&device->arena, device->loaded, executable);
    return executable;
}

Executable *device_load(Device *device, const Program *program, Error *error) {
    for (int i = 0; i < device->loaded.count; i++)
        if (device->loaded.items[i]->program == program) return device->loaded.items[i];
    Executable *executable = add_executable(device, program);
    if (program->refresher) executable->refresher = add_executable(device, program->refresher);
    device->changes++;
    device->last_run = NULL; // the copies may move
    return device->kind->load(device, executable, error) ? executable : NULL;
}

bool device_adopt_choices(Device *device, const Json *metadata, Error *error) {
    bool changed = choices_adopt(&device->choices, metadata);
    return !changed || !device->kind->follow_choices || device->kind->follow_choices(device, error);
}

static void write_settings(const Executable *executable, const StepSettings *step) {
    int32_t *cells = executable->settings;
    cells[SETTING_STEP] = (int32_t)min64(step->step, INT32_MAX);
    cells[SETTING_HALT] = 0;
    scalar_store(F32, cells, SETTING_LR,
                 (Scalar){.f = scheduled_lr(step->rates, step->step, step->total_steps)});
    scalar_store(F32, cells, SETTING_WEIGHT_DECAY, (Scalar){.f = step->rates.weight_decay});
    scalar_store(F32, cells, SETTING_LOSS_SCALE, (Scalar){.f = step->loss_scale});
    uint64_t stream = hash_combine(hash_combine(hash_string("dropout"), step->seed), (uint64_t)step->step);
    for (int64_t i = 0; i < executable->program->random_keys; i++)
        cells[SETTING_FIRST_RANDOM_KEY + i] = (int32_t)hash_combine(stream, (uint64_t)i);
}

// Only a program's own steps keep its copies right, so it trusts them only if it was the last to run.
static bool refresh_copies(Device *device, const Executable *executable, Error *error) {
    if (!executable->refresher || device->last_run == executable) return true;
    Errand for_the_step = device->errand;
    device->errand = (Errand){0};
    bool ok = device->kind->run(device, executable->refresher, false, error);
    device->errand = for_the_step;
    return ok;
}

bool device_run(Device *device, Executable *executable, const StepSettings *settings, bool again,
                Error *error) {
    write_settings(executable, settings);
    device->changes++;
    bool ok =
        refresh_copies(device, executable, error) && device->kind->run(device, executable, again, error);
    device->last_run = ok ? executable : NULL;
    executable->timed_runs += executable->seconds != NULL;
    device->errand = (Errand){0};
    return ok;
}

int executable_fault(const Executable *executable) {
    for (int i = 0; i < executable->program->checks.count; i++)
        if (executable->faults[i].raised) return i;
    return -1;
}

void *executable_input(Executable *executable, int port) {
    executable->has_next = true;
    return executable->next_inputs[port];
}

double executable_scalar(const Executable *executable, int result) {
    return scalar_load(F32, executable->results[result], 0).f;
}

static void note_write(Device *device, Space space) {
    device->changes++;
    if (space == SPACE_WEIGHTS) device->last_run = NULL;
}

bool device_clear(Device *device, Space space, int64_t bytes, Error *error) {
    note_write(device, space);
    return device->kind->clear(device, space, bytes, error);
}

const char *device_read(Device *device, Space space, int64_t offset, int64_t bytes, Error *error) {
    return device->kind->borrow(device, space, offset, bytes, true, error);
}

char *device_write(Device *device, Space space, int64_t offset, int64_t bytes, Error *error) {
    note_write(device, space);
    return device->kind->borrow(device, space, offset, bytes, false, error);
}

bool device_write_back(Device *device, Error *error) {
    return !device->kind->write_back || device->kind->write_back(device, error);
}

bool device_close(Device *device) {
    bool released = !device->own || device->kind->close(device);
    for (int i = 0; i < device->loaded.count; i++) arena_free(&device->loaded.items[i]->arena);
    arena_free(&device->choices.arena);
    arena_free(&device->arena);
    *device = (Device){0};
    return released;
}

void executable_start_timing(Executable *executable) {
    if (!executable->seconds)
        executable->seconds = NEW_ARRAY(&executable->arena, double, executable->program->launches.count);
}
