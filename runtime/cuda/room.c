// Whether a program fits on the card. The libraries take memory of their own after tpcc has taken its share,
// and fail obscurely if there is none, so some is kept back for them.
#include "runtime/cuda/gpu.h"

// Estimates, on the generous side.
enum {
    LAZY_KERNEL_BYTES = 256 << 20,  // cuBLASLt's handle, and the kernels that it loads when first used
    CUDNN_BYTES = 256 << 20,        // the same for cuDNN
    COMMUNICATOR_BYTES = 512 << 20, // NCCL's buffers and kernels, from the first collective on
    GRAPH_BYTES_A_LAUNCH = 16 << 10,
};

// What earlier programs made the libraries take is gone from the free memory already.
static int64_t bytes_for_libraries(const Gpu *gpu, const Program *program) {
    bool multiplies = false, attends = false, communicates = false;
    for (int i = 0; i < program->kernels.count; i++) {
        multiplies |= is_gemm(&program->kernels.items[i]);
        attends |= is_offered_to_cudnn(&program->kernels.items[i]);
        communicates |= is_collective(&program->kernels.items[i]);
    }
    int64_t bytes = program_launches_run(program) * GRAPH_BYTES_A_LAUNCH;
    if (multiplies && !gpu->lt_handle) bytes += LAZY_KERNEL_BYTES;
    if (attends && !gpu->attention) bytes += CUDNN_BYTES;
    for (int peers = 0; communicates && peers < PEERS_COUNT; peers++)
        if (gpu->communicators[peers] && !gpu->connected[peers]) bytes += COMMUNICATOR_BYTES;
    return bytes;
}

// A space never shrinks, so what it holds beyond this program's need is of no use to the others.
static int64_t bytes_already_held(const Gpu *gpu, const Program *program) {
    const int64_t needed[SPACE_COUNT] = {
        [SPACE_WEIGHTS] = program->weight_bytes, [SPACE_STATE] = program->state_bytes,
        [SPACE_CACHE] = program->cache_bytes,    [SPACE_COPIES] = program->copy_bytes,
        [SPACE_ARENA] = program->arena_bytes,    [SPACE_SCRATCH] = program_scratch(program)};
    int64_t bytes = 0;
    for (int space = 0; space < SPACE_COUNT; space++) bytes += min64(gpu->shared[space].bytes, needed[space]);
    return bytes;
}

bool has_room(Gpu *gpu, const Program *program) {
    size_t free, total;
    if (!CALL(gpu, memory_info, &free, &total)) return false;
    Footprint need = program_footprint(program, 1);
    need.total += (int64_t)program->constants.length;
    int64_t kept_back = bytes_for_libraries(gpu, program);
    int64_t room = (int64_t)free + bytes_already_held(gpu, program) - kept_back;
    if (need.total <= room) return true;
    refuse_footprint(need, "the GPU has", max64(room, 0), gpu->driver.error);
    error_append(gpu->driver.error, " free, of %s (%s), after %s for CUDA's libraries and the step's graph",
                 phrase_bytes((int64_t)total).text, gpu->driver.name, phrase_bytes(kept_back).text);
    return false;
}

bool room_for_any_program(Gpu *gpu, int64_t *bytes) {
    size_t free, total;
    if (!CALL(gpu, memory_info, &free, &total)) return false;
    *bytes = (int64_t)free - LAZY_KERNEL_BYTES - (gpu->attention ? 0 : CUDNN_BYTES);
    for (int space = 0; space < SPACE_COUNT; space++) *bytes += gpu->shared[space].bytes;
    for (int peers = 0; peers < PEERS_COUNT; peers++)
        if (gpu->communicators[peers] && !gpu->connected[peers]) *bytes -= COMMUNICATOR_BYTES;
    return true;
}
