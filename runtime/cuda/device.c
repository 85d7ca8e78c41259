// The CUDA device: its memory, and the traffic around each step.
//
// A batch goes from pinned memory to a staging block on a stream of its own, while the last step still reads
// its inputs in the arena. The host waits once a step, for the results.
#include <stdarg.h>
#include <stdio.h>

#include "runtime/cuda/attention.h"

ChoiceKey gpu_choice_key(const Gpu *gpu, const char *library, const char *problem, ...) {
    ChoiceKey key = {0};
    int used =
        snprintf(key.text, sizeof key.text, "%s, sm_%d; %s; ", gpu->driver.name, gpu->driver.sm, library);
    va_list arguments;
    va_start(arguments, problem);
    used += vsnprintf(key.text + used, sizeof key.text - (size_t)used, problem, arguments);
    va_end(arguments);
    INVARIANT(used < CHOICE_KEY_BYTES);
    return key;
}

static bool open_gpu(Gpu *gpu, Error *error) {
    nvtx_open(&gpu->nvtx);
    return driver_open(&gpu->driver, error) && CALL(gpu, retain_context, &gpu->context, gpu->driver.gpu) &&
           CALL(gpu, set_context, gpu->context) && CALL(gpu, create_stream, &gpu->work, GPU_NON_BLOCKING) &&
           (!gpu->ranks || nccl_open(gpu)) && CALL(gpu, create_stream, &gpu->uploads, GPU_NON_BLOCKING);
}

// The caller may be on another thread than last time, or have made another context current.
static Gpu *enter(Device *device, Error *error) {
    if (!device->own) {
        Gpu *gpu = device->own = NEW(&device->arena, Gpu);
        *gpu = (Gpu){.warnings = device->warnings, device->mesh, device->ranks, &device->choices};
        return open_gpu(gpu, error) ? gpu : NULL;
    }
    Gpu *gpu = device->own;
    gpu->driver.error = error;
    bool usable = gpu->uploads && gpu->health == GPU_HEALTHY;
    if (!usable)
        error_set(error, STATUS_ENVIRONMENT, "the GPU %s",
                  gpu->uploads ? "was given up when a collective failed" : "could not be opened");
    return usable && CALL(gpu, set_context, gpu->context) ? gpu : NULL;
}

static bool reserve(Gpu *gpu, GpuBlock *block, int64_t bytes, const char *what) {
    if (bytes <= block->bytes) return true;
    if (block->address) gpu->driver.api.free(block->address);
    *block = (GpuBlock){0};
    unsigned result = gpu->driver.api.allocate(&block->address, (size_t)bytes);
    if (result == GPU_OUT_OF_MEMORY)
        return FAIL_ENVIRONMENT(gpu->driver.error, "out of memory: cannot allocate %s on the GPU for %s",
                                phrase_bytes(bytes).text, what);
    block->bytes = result ? 0 : bytes;
    return driver_succeeded(&gpu->driver, result, "allocate");
}

// Sets `moved` if a space that other programs are bound to had to grow.
static bool reserve_shared(Gpu *gpu, const Program *program, bool *moved) {
    GpuBlock *shared = gpu->shared, *state = &shared[SPACE_STATE];
    int64_t scratch = program_scratch(program);
    bool new_state = program->state_bytes > state->bytes;
    *moved = program->arena_bytes > shared[SPACE_ARENA].bytes || scratch > shared[SPACE_SCRATCH].bytes ||
             program->cache_bytes > shared[SPACE_CACHE].bytes ||
             program->copy_bytes > shared[SPACE_COPIES].bytes;
    return has_room(gpu, program) &&
           reserve(gpu, &shared[SPACE_WEIGHTS], program->weight_bytes, "the weights") &&
           reserve(gpu, &shared[SPACE_COPIES], program->copy_bytes, "copies of the weights") &&
           reserve(gpu, state, program->state_bytes, "the optimizer") &&
           (!new_state || CALL(gpu, fill, state->address, 0, (size_t)state->bytes, gpu->work)) &&
           reserve(gpu, &shared[SPACE_CACHE], program->cache_bytes, "the KV cache") &&
           reserve(gpu, &shared[SPACE_ARENA], program->arena_bytes, "activations and gradients") &&
           reserve(gpu, &shared[SPACE_SCRATCH], scratch, "cuBLASLt's workspace");
}

// Returns where the next piece of a block begins.
static int64_t take(int64_t *used, int64_t bytes) {
    int64_t start = *used;
    *used += round_up(bytes, TENSOR_ALIGNMENT);
    return start;
}

static bool reserve_own(Gpu *gpu, const Program *program, GpuProgram *own) {
    int64_t used = 0, table_bytes = 0;
    for (int i = 0; i < program->launches.count; i++)
        if (launch_kernel(program, i)->cuda.by_table)
            table_bytes += program->launches.items[i].args.count * (int64_t)sizeof(GpuAddress);
    const struct {
        GpuAddress *address;
        int64_t bytes;
    } pieces[] = {{&own->bases[SPACE_CONSTANTS], (int64_t)program->constants.length},
                  {&own->bases[SPACE_SETTINGS], settings_bytes(program)},
                  {&own->bases[SPACE_FAULTS], program->checks.count * (int64_t)sizeof(Fault)},
                  {&own->tables, table_bytes},
                  {&own->staged, ports_bytes(program->inputs.items, program->inputs.count)}};
    for (int i = 0; i < COUNT_OF(pieces); i++) *pieces[i].address = (GpuAddress)take(&used, pieces[i].bytes);
    if (!reserve(gpu, &own->block, used, "the next batch")) return false;
    for (int i = 0; i < COUNT_OF(pieces); i++) *pieces[i].address += own->block.address;
    return !program->constants.length || CALL(gpu, upload, own->bases[SPACE_CONSTANTS],
                                              program->constants.data, program->constants.length, gpu->work);
}

static void place_ports(const Port *ports, int count, char *pinned, int64_t *used, char **places) {
    for (int i = 0; i < count; i++) places[i] = pinned + take(used, tensor_bytes(&ports[i].tensor));
}

static bool reserve_pinned(Gpu *gpu, Executable *executable) {
    const Program *program = executable->program;
    GpuProgram *own = executable->own;
    int64_t used = 0, settings = take(&used, settings_bytes(program)),
            faults = take(&used, program->checks.count * (int64_t)sizeof(Fault));
    int64_t bytes = used + 2 * ports_bytes(program->inputs.items, program->inputs.count) +
                    ports_bytes(program->results.items, program->results.count);
    if (!CALL(gpu, allocate_pinned, (void **)&own->pinned, (size_t)bytes, 0)) return false;
    executable->settings = (int32_t *)(own->pinned + settings);
    executable->faults = (Fault *)(own->pinned + faults);
    executable->next_inputs = NEW_ARRAY(&executable->arena, char *, program->inputs.count);
    place_ports(program->inputs.items, program->inputs.count, own->pinned, &used, executable->inputs);
    place_ports(program->inputs.items, program->inputs.count, own->pinned, &used, executable->next_inputs);
    place_ports(program->results.items, program->results.count, own->pinned, &used, executable->results);
    return true;
}

static bool bind_again(Gpu *gpu, const Device *device) {
    for (int i = 0; i < device->loaded.count; i++)
        if (((GpuProgram *)device->loaded.items[i]->own)->replay && !step_bind(gpu, device->loaded.items[i]))
            return false;
    return true;
}

// All of loading that a rank does without the others.
static bool load_alone(Gpu *gpu, Executable *executable, bool *moved) {
    const Program *program = executable->program;
    GpuProgram *own = executable->own;
    return driver_supports(&gpu->driver, program->toolkit, gpu->driver.error) &&
           step_load_kernels(gpu, executable) && reserve_shared(gpu, program, moved) &&
           reserve_own(gpu, program, own) && reserve_pinned(gpu, executable) &&
           CALL(gpu, create_event, &own->arrived, GPU_UNTIMED) &&
           CALL(gpu, create_event, &own->taken, GPU_UNTIMED) && step_prepare(gpu, executable);
}

// It uses only spaces that its step has reserved, and has no collectives and no choices.
static bool load_refresher(Gpu *gpu, Executable *refresher) {
    return !refresher || (load_alone(gpu, refresher, &(bool){false}) && step_capture(gpu, refresher));
}

static bool load(Device *device, Executable *executable, Error *error) {
    Executable *refresher = executable->refresher;
    executable->own = NEW(&executable->arena, GpuProgram);
    if (refresher) refresher->own = NEW(&refresher->arena, GpuProgram);
    Gpu *gpu = enter(device, error);
    bool moved = false, overruled = false;
    bool ready = gpu && load_alone(gpu, executable, &moved) && load_refresher(gpu, refresher);
    if (!all_ranks_succeed(device->ranks, ready, error) || !ready ||
        !choices_agree(&device->choices, device->ranks, device->warnings, &overruled, error))
        return false;
    // Ranks capture their collectives together, though only one's arena may have grown.
    int64_t stale = moved;
    return ranks_largest(device->ranks, &stale, error) && (!stale || bind_again(gpu, device)) &&
           (!overruled || step_prepare(gpu, executable)) && step_capture(gpu, executable);
}

static bool follow_choices(Device *device, Error *error) {
    Gpu *gpu = enter(device, error);
    return gpu && bind_again(gpu, device);
}

static bool stage_batch(Gpu *gpu, Executable *executable) {
    const Program *program = executable->program;
    GpuProgram *own = executable->own;
    if (!executable->has_next) return true;
    executable->has_next = false;
    own->has_staged = true;
    nvtx_push(&gpu->nvtx, "upload");
    bool ok = CALL(gpu, wait, gpu->uploads, own->taken, 0);
    int64_t used = 0;
    for (int i = 0; ok && i < program->inputs.count; i++) {
        int64_t bytes = tensor_bytes(&program->inputs.items[i].tensor);
        ok = !bytes || CALL(gpu, upload, own->staged + (GpuAddress)take(&used, bytes),
                            executable->next_inputs[i], (size_t)bytes, gpu->uploads);
    }
    nvtx_pop(&gpu->nvtx);
    return ok && CALL(gpu, record, own->arrived, gpu->uploads);
}

static bool take_batch(Gpu *gpu, Executable *executable) {
    const Program *program = executable->program;
    GpuProgram *own = executable->own;
    if (!own->has_staged) return true;
    own->has_staged = false;
    char **free_again = executable->inputs;
    executable->inputs = executable->next_inputs;
    executable->next_inputs = free_again;
    bool ok = CALL(gpu, wait, gpu->work, own->arrived, 0);
    int64_t used = 0;
    for (int i = 0; ok && i < program->inputs.count; i++) {
        const Port *port = &program->inputs.items[i];
        int64_t bytes = tensor_bytes(&port->tensor);
        ok = !bytes || CALL(gpu, copy, own->bases[SPACE_ARENA] + (GpuAddress)port->offset,
                            own->staged + (GpuAddress)take(&used, bytes), (size_t)bytes, gpu->work);
    }
    return ok && CALL(gpu, record, own->taken, gpu->work);
}

static bool run(Device *device, Executable *executable, bool again, Error *error) {
    Gpu *gpu = enter(device, error);
    if (!gpu) return false;
    nvtx_push(&gpu->nvtx, "step");
    bool ok = (again || (stage_batch(gpu, executable) && take_batch(gpu, executable))) &&
              step_start(gpu, executable);
    if (ok && device->errand.run) device->errand.run(device->errand.context);
    ok = ok && stage_batch(gpu, executable) && CALL(gpu, synchronize, gpu->uploads) &&
         (gpu->ranks ? nccl_wait_for_step(gpu) : CALL(gpu, synchronize, gpu->work)) &&
         step_add_times(gpu, executable);
    if (!ok) nccl_abort(gpu, device);
    nvtx_pop(&gpu->nvtx);
    return ok;
}

static bool clear(Device *device, Space space, int64_t bytes, Error *error) {
    Gpu *gpu = enter(device, error);
    return gpu && reserve(gpu, &gpu->shared[space], bytes, "the weights or their optimizer") &&
           (!bytes || CALL(gpu, fill, gpu->shared[space].address, 0, (size_t)bytes, gpu->work));
}

static char *borrow(Device *device, Space space, int64_t offset, int64_t bytes, bool read, Error *error) {
    Gpu *gpu = enter(device, error);
    if (!gpu || !pages_reserve(&gpu->window, bytes, "a copy of one tensor", error)) return NULL;
    gpu->borrowed = (GpuBlock){gpu->shared[space].address + (GpuAddress)offset, bytes};
    bool ok = !read || !bytes ||
              (CALL(gpu, download, gpu->window.data, gpu->borrowed.address, (size_t)bytes, gpu->work) &&
               CALL(gpu, synchronize, gpu->work));
    return ok ? gpu->window.data : NULL;
}

static bool write_back(Device *device, Error *error) {
    Gpu *gpu = enter(device, error);
    return gpu && (!gpu->borrowed.bytes || (CALL(gpu, upload, gpu->borrowed.address, gpu->window.data,
                                                 (size_t)gpu->borrowed.bytes, gpu->work) &&
                                            CALL(gpu, synchronize, gpu->work)));
}

static void release_program(Gpu *gpu, Executable *executable) {
    const DriverApi *api = &gpu->driver.api;
    GpuProgram *own = executable->own;
    step_release(gpu, executable);
    if (own->arrived) api->destroy_event(own->arrived);
    if (own->taken) api->destroy_event(own->taken);
    if (own->pinned) api->free_pinned(own->pinned);
    if (own->block.address) api->free(own->block.address);
}

// Failures here are of no more use to anyone.
static bool close_gpu(Device *device) {
    Gpu *gpu = device->own;
    const DriverApi *api = &gpu->driver.api;
    pages_free(&gpu->window);
    if (!gpu->context || gpu->health == GPU_STUCK) return gpu->health != GPU_STUCK;
    api->set_context(gpu->context);
    if (!device->left_in_step) nccl_abort(gpu, device);
    if (gpu->health == GPU_STUCK) return false;
    const GpuStream streams[] = {gpu->work, gpu->uploads, gpu->collectives};
    for (int i = 0; i < COUNT_OF(streams); i++) {
        if (!streams[i]) continue;
        api->synchronize(streams[i]);
        api->destroy_stream(streams[i]);
    }
    for (int i = 0; i < device->loaded.count; i++) release_program(gpu, device->loaded.items[i]);
    nccl_close(gpu);
    if (gpu->health == GPU_STUCK) return false;
    for (int space = 0; space < SPACE_COUNT; space++)
        if (gpu->shared[space].address) api->free(gpu->shared[space].address);
    if (gpu->lt_handle) gpu->lt.destroy(gpu->lt_handle);
    attention_close(gpu);
    api->release_context(gpu->driver.gpu);
    return true;
}

static bool room(Device *device, int64_t *bytes, Error *error) {
    Gpu *gpu = enter(device, error);
    return gpu && room_for_any_program(gpu, bytes);
}

const DeviceKind cuda_device = {load, run, clear, borrow, write_back, close_gpu, room, follow_choices};
