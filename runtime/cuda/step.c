// One program's step on the GPU: its kernels, their arguments, and the graph that replays them.
#include "runtime/cuda/attention.h"

// A newer card cannot run the cubin, but its driver can compile the PTX.
static bool load_module(Gpu *gpu, const Program *program, GpuModule *module) {
    unsigned result = gpu->driver.api.load_module(module, program->image.data);
    if (result == GPU_NO_BINARY) result = gpu->driver.api.load_module(module, program->ptx.data);
    return driver_succeeded(&gpu->driver, result, "load_module");
}

bool step_load_kernels(Gpu *gpu, Executable *executable) {
    enum { SHARED_BYTES_UNASKED = 48 << 10 };
    const Program *program = executable->program;
    GpuProgram *own = executable->own;
    own->launches = NEW_ARRAY(&executable->arena, GpuLaunch, program->launches.count);
    if (!load_module(gpu, program, &own->module) ||
        !CALL(gpu, get_function, &own->plain_gemm, own->module, PLAIN_GEMM_SYMBOL))
        return false;
    for (int i = 0; i < program->launches.count; i++) {
        const KernelInfo *kernel = launch_kernel(program, i);
        GpuLaunch *launch = &own->launches[i];
        int count = program->launches.items[i].args.count;
        launch->args = NEW_ARRAY(&executable->arena, GpuAddress, count);
        launch->pointers = NEW_ARRAY(&executable->arena, void *, count);
        for (int a = 0; a < count; a++)
            launch->pointers[a] = kernel->cuda.by_table ? &launch->table : &launch->args[a];
        if (is_collective(kernel) && (!CALL(gpu, create_event, &launch->ready, GPU_UNTIMED) ||
                                      !CALL(gpu, create_event, &launch->done, GPU_UNTIMED)))
            return false;
        if (!kernel->cuda.block_threads) continue;
        if (!CALL(gpu, get_function, &launch->function, own->module, kernel->symbol) ||
            (kernel->cuda.shared_bytes > SHARED_BYTES_UNASKED &&
             !CALL(gpu, set_function_attribute, launch->function, GPU_DYNAMIC_SHARED_BYTES,
                   (int)kernel->cuda.shared_bytes)))
            return false;
    }
    return true;
}

static bool start_collective(Gpu *gpu, Collective collective, const GpuLaunch *launch) {
    return CALL(gpu, record, launch->ready, gpu->work) &&
           CALL(gpu, wait, gpu->collectives, launch->ready, 0) &&
           nccl_launch(gpu, collective, launch->args[0], launch->args[1]) &&
           CALL(gpu, record, launch->done, gpu->collectives);
}

// Collectives that the work stream has waited for, and the launch after the last of them.
typedef struct {
    int64_t count;
    int next;
} Awaited;

static bool await_collectives(Gpu *gpu, const Executable *executable, Awaited *awaited, int64_t wanted,
                              int before) {
    const GpuProgram *own = executable->own;
    GpuEvent last = NULL;
    for (; awaited->count < wanted && awaited->next < before; awaited->next++) {
        if (!own->launches[awaited->next].done) continue;
        last = own->launches[awaited->next].done;
        awaited->count++;
    }
    return !last || CALL(gpu, wait, gpu->work, last, 0);
}

static bool enqueue_copy(Gpu *gpu, const Executable *executable, Cursor at) {
    const GpuProgram *own = executable->own;
    const Address *planned = executable->program->launches.items[at.launch].args.items;
    const GpuAddress *args = own->launches[at.launch].args;
    return CALL(gpu, copy, args[1] + (GpuAddress)(at.turn * planned[1].advance),
                args[0] + (GpuAddress)(at.turn * planned[0].advance),
                (size_t)launch_kernel(executable->program, at.launch)->copied_bytes, gpu->work);
}

bool step_launch_kernel(Gpu *gpu, const KernelInfo *kernel, const GpuLaunch *launch) {
    return CALL(gpu, launch, launch->function, (unsigned)min64(kernel->pieces, UINT32_MAX), 1, 1,
                (unsigned)kernel->cuda.block_threads, 1, 1, (unsigned)kernel->cuda.shared_bytes, gpu->work,
                launch->pointers, NULL);
}

static bool enqueue_launch(Gpu *gpu, const Executable *executable, int index) {
    const GpuProgram *own = executable->own;
    const KernelInfo *kernel = launch_kernel(executable->program, index);
    GpuLaunch *launch = &own->launches[index];
    nvtx_push(&gpu->nvtx, executable->program->launches.items[index].label);
    nvtx_mark_tensors(&gpu->nvtx, &executable->program->launches.items[index], own->bases);
    bool ok = is_collective(kernel) ? start_collective(gpu, kernel->collective, launch)
              : is_gemm(kernel)     ? gemm_launch(gpu, kernel, launch, own->plain_gemm)
              : launch->cudnn       ? attention_launch(gpu, executable, index)
                                    : step_launch_kernel(gpu, kernel, launch);
    nvtx_pop(&gpu->nvtx);
    return ok;
}

// The graph holds every turn of a loop, since a copy's addresses differ in each. Only the first is timed.
static bool enqueue_launches(Gpu *gpu, const Executable *executable, bool timed) {
    const Program *program = executable->program;
    const GpuProgram *own = executable->own;
    Awaited awaited = {0};
    bool ok = true;
    for (Cursor at = {0}, next; ok && at.launch < program->launches.count; at = next) {
        const Launch *launch = &program->launches.items[at.launch];
        GpuLaunch *own_launch = &own->launches[at.launch];
        bool times = timed && !at.turn;
        next = program_next(program, at);
        if (at.went_back) awaited = (Awaited){.count = launch->awaits, .next = at.launch};
        bool ends_stretch = next.went_back || next.launch == program->launches.count;
        ok = (!times || CALL(gpu, record, own_launch->began, gpu->work)) &&
             await_collectives(gpu, executable, &awaited, launch->awaits, at.launch) &&
             (is_copy(launch_kernel(program, at.launch)) ? enqueue_copy(gpu, executable, at)
                                                         : enqueue_launch(gpu, executable, at.launch)) &&
             (!ends_stretch || await_collectives(gpu, executable, &awaited, INT64_MAX, at.launch + 1)) &&
             (!times || CALL(gpu, record, own_launch->ended, gpu->work));
    }
    return ok;
}

// The settings are read from pinned memory when the step runs, so a graph can hold all of this.
static bool enqueue_step(Gpu *gpu, const Executable *executable, bool timed) {
    const Program *program = executable->program;
    const GpuProgram *own = executable->own;
    size_t fault_bytes = (size_t)program->checks.count * sizeof(Fault);
    bool ok = CALL(gpu, upload, own->bases[SPACE_SETTINGS], executable->settings,
                   (size_t)settings_bytes(program), gpu->work) &&
              (!fault_bytes || CALL(gpu, fill, own->bases[SPACE_FAULTS], 0, fault_bytes, gpu->work));
    ok = ok && enqueue_launches(gpu, executable, timed);
    for (int i = 0; ok && i < program->results.count; i++) {
        const Port *port = &program->results.items[i];
        size_t bytes = (size_t)tensor_bytes(&port->tensor);
        ok = !bytes || CALL(gpu, download, executable->results[i],
                            own->bases[SPACE_ARENA] + (GpuAddress)port->offset, bytes, gpu->work);
    }
    return ok && (!fault_bytes ||
                  CALL(gpu, download, executable->faults, own->bases[SPACE_FAULTS], fault_bytes, gpu->work));
}

// Relaxed, because cuBLASLt may load a kernel, and so allocate, the first time that it is called.
static bool capture(Gpu *gpu, const Executable *executable) {
    GpuProgram *own = executable->own;
    GpuGraph graph = NULL;
    if (own->replay) gpu->driver.api.destroy_replay(own->replay);
    own->replay = NULL;
    if (!CALL(gpu, begin_capture, gpu->work, GPU_RELAXED_CAPTURE)) return false;
    gpu->capturing = true;
    bool ok = enqueue_step(gpu, executable, false);
    gpu->capturing = false;
    if (gpu->health == GPU_STUCK) return false;
    ok = CALL(gpu, end_capture, gpu->work, &graph) && ok && CALL(gpu, instantiate, &own->replay, graph, 0);
    if (graph) gpu->driver.api.destroy_graph(graph);
    return ok;
}

static bool is_first_choice(const GemmCall *call) {
    return call->share == call->wanted && !call->launch_failure;
}

static void warn_of_fallback(const Gpu *gpu, const char *summary, const GemmCall *call) {
    const char *instead = call->share == call->wanted      ? "a later one is used"
                          : call->share != LT_DOES_NOTHING ? "its epilogue runs as a kernel of its own"
                                                           : "a much slower kernel computes it";
    if (call->launch_failure)
        sink_printf(gpu->warnings, "cuBLASLt's first algorithm for %s failed to launch (status %u), so %s",
                    summary, call->launch_failure, instead);
    else
        sink_printf(gpu->warnings, "cuBLASLt has no algorithm for %s, so %s", summary, instead);
}

// Once for each kernel.
static void warn_of_fallbacks(const Gpu *gpu, const Executable *executable) {
    const GpuProgram *own = executable->own;
    const Program *program = executable->program;
    for (int k = 0; k < program->kernels.count; k++) {
        int i = 0;
        while (i < program->launches.count &&
               (program->launches.items[i].kernel != k || is_first_choice(&own->launches[i].gemm)))
            i++;
        if (i < program->launches.count && is_gemm(&program->kernels.items[k]))
            warn_of_fallback(gpu, program->kernels.items[k].summary, &own->launches[i].gemm);
    }
}

bool step_prepare(Gpu *gpu, Executable *executable) {
    const Program *program = executable->program;
    GpuProgram *own = executable->own;
    GpuAddress table = own->tables;
    for (int space = 0; space < SPACE_COUNT; space++)
        if (gpu->shared[space].address) own->bases[space] = gpu->shared[space].address;
    for (int i = 0; i < program->launches.count; i++) {
        const Launch *planned = &program->launches.items[i];
        const KernelInfo *kernel = launch_kernel(program, i);
        GpuLaunch *launch = &own->launches[i];
        size_t bytes = (size_t)planned->args.count * sizeof(GpuAddress);
        for (int a = 0; a < planned->args.count; a++)
            launch->args[a] =
                own->bases[planned->args.items[a].space] + (GpuAddress)planned->args.items[a].offset;
        if (is_gemm(kernel) && !(gemm_prepare(gpu, kernel, launch) && gemm_tune(gpu, kernel, launch)))
            return false;
        if (!kernel->cuda.by_table) continue;
        launch->table = table;
        table += bytes;
        if (!CALL(gpu, upload, launch->table, launch->args, bytes, gpu->work)) return false;
    }
    return attention_prepare(gpu, executable) && CALL(gpu, synchronize, gpu->work);
}

bool step_capture(Gpu *gpu, Executable *executable) {
    const GpuProgram *own = executable->own;
    if (!own->replay) warn_of_fallbacks(gpu, executable);
    return capture(gpu, executable);
}

bool step_bind(Gpu *gpu, Executable *executable) {
    return step_prepare(gpu, executable) && step_capture(gpu, executable);
}

bool step_start(Gpu *gpu, Executable *executable) {
    const GpuProgram *own = executable->own;
    if (!executable->seconds) return CALL(gpu, replay, own->replay, gpu->work);
    for (GpuLaunch *launch = own->launches; launch < own->launches + executable->program->launches.count;
         launch++)
        if (!launch->ended &&
            (!CALL(gpu, create_event, &launch->began, 0) || !CALL(gpu, create_event, &launch->ended, 0)))
            return false;
    return enqueue_step(gpu, executable, true);
}

bool step_add_times(Gpu *gpu, Executable *executable) {
    const GpuProgram *own = executable->own;
    for (int i = 0; executable->seconds && i < executable->program->launches.count; i++) {
        float milliseconds;
        if (!CALL(gpu, elapsed_time, &milliseconds, own->launches[i].began, own->launches[i].ended))
            return false;
        executable->seconds[i] += 1e-3 * milliseconds * (double)executable->program->launches.items[i].turns;
    }
    return true;
}

void step_release(Gpu *gpu, Executable *executable) {
    const DriverApi *api = &gpu->driver.api;
    GpuProgram *own = executable->own;
    int count = executable->program->launches.count;
    if (own->replay) api->destroy_replay(own->replay);
    for (GpuLaunch *launch = own->launches; launch && launch < own->launches + count; launch++) {
        gemm_release(gpu, &launch->gemm);
        const GpuEvent events[] = {launch->ready, launch->done, launch->began, launch->ended};
        for (int i = 0; i < COUNT_OF(events); i++)
            if (events[i]) api->destroy_event(events[i]);
    }
    if (own->module) api->unload_module(own->module);
}
