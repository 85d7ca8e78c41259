// The first-run check: cuDNN's attention against tpcc's own, at full size, in the memory that the step will
// use.
//
// It fills and compares whole buffers, with whatever lies between a tensor's rows, so a stray write shows
// too.
#include "base/hash.h"
#include "runtime/cuda/attention.h"

enum { ALL_ONES = 0xff }; // which is a NaN in every floating type

// Who computed a copy of the results. The library goes twice.
enum { OURS, THEIRS, THEIRS_AGAIN, RUNS };

// What holds one or more of the problem's tensors.
typedef struct {
    AttentionTensor tensor;
    GpuAddress address;
    int64_t bytes;
    DType dtype;
    char *seeded, *results[RUNS]; // on the host; it has one or the other
} HeldBuffer;

typedef VEC(HeldBuffer) HeldBuffers;

typedef struct {
    Gpu *gpu;
    const Executable *executable;
    int index;
    const AttentionProblem *problem;
    Arena arena;
    HeldBuffers operands, results;
    Pages host;
} Trial;

static void list_buffers(Trial *t) {
    const GpuProgram *own = t->executable->own;
    for (AttentionTensor tensor = 0; tensor < ATTENTION_TENSORS; tensor++) {
        if (t->problem->tensors[tensor].arg < 0) continue;
        Address arg =
            t->executable->program->launches.items[t->index].args.items[t->problem->tensors[tensor].arg];
        INVARIANT(arg.space == SPACE_ARENA);
        HeldBuffer buffer = {tensor, own->bases[arg.space] + (GpuAddress)arg.start, arg.bytes,
                             tensor == TENSOR_LOG_SUMS ? F32 : (DType)t->problem->dtype};
        HeldBuffers *list = is_written(t->problem, tensor) ? &t->results : &t->operands;
        bool is_listed = false;
        for (int i = 0; i < list->count; i++) is_listed |= list->items[i].address == buffer.address;
        if (!is_listed) VEC_PUSH(&t->arena, *list, buffer);
    }
}

static bool make_room_on_host(Trial *t) {
    int64_t bytes = 0;
    for (int i = 0; i < t->operands.count; i++)
        bytes += round_up(t->operands.items[i].bytes, TENSOR_ALIGNMENT);
    for (int i = 0; i < t->results.count; i++)
        bytes += RUNS * round_up(t->results.items[i].bytes, TENSOR_ALIGNMENT);
    if (!pages_reserve(&t->host, bytes, "checking cuDNN's attention", t->gpu->driver.error)) return false;
    char *next = t->host.data;
    for (HeldBuffer *b = t->operands.items; b < END_OF(t->operands); b++) {
        b->seeded = next;
        next += round_up(b->bytes, TENSOR_ALIGNMENT);
    }
    for (HeldBuffer *b = t->results.items; b < END_OF(t->results); b++)
        for (int run = 0; run < RUNS; run++) {
            b->results[run] = next;
            next += round_up(b->bytes, TENSOR_ALIGNMENT);
        }
    return true;
}

static int64_t elements_in(const HeldBuffer *b) { return b->bytes / dtype_bytes(b->dtype); }

static double keys_seen_by(const AttentionProblem *p, int64_t query) {
    int64_t position = p->keys - p->queries + query;
    int64_t first = p->window ? max64(position - p->window + 1, 0) : 0;
    return (double)((p->causal ? position + 1 : p->keys) - first);
}

// Scores get a spread of about 1, so that every key counts and none dominates. The backward pass is defined
// for any output and log sums, so those need only be of a likely size.
static void seed(const AttentionProblem *p, const HeldBuffer *b) {
    bool makes_scores = b->tensor == TENSOR_Q || b->tensor == TENSOR_K;
    double bound = makes_scores ? fmin(sqrt(3 / (p->scale * sqrt((double)p->size))), 8) : 1;
    uint64_t stream = hash_combine(hash_string("attention"), b->tensor);
    for (int64_t i = 0; i < elements_in(b); i++) {
        double value = bound * ((double)(hash_combine(stream, (uint64_t)i) >> 11) * 0x1p-52 - 1);
        if (b->tensor == TENSOR_LOG_SUMS) value += log(keys_seen_by(p, i % p->queries));
        scalar_store(b->dtype, b->seeded, i, (Scalar){.f = value});
    }
}

static bool reset_memory(const Trial *t) {
    Gpu *gpu = t->gpu;
    int64_t workspace = launch_kernel(t->executable->program, t->index)->scratch_bytes;
    bool ok = CALL(gpu, fill, gpu->shared[SPACE_SCRATCH].address, ALL_ONES, (size_t)workspace, gpu->work);
    for (const HeldBuffer *b = t->results.items; ok && b < END_OF(t->results); b++)
        ok = CALL(gpu, fill, b->address, ALL_ONES, (size_t)b->bytes, gpu->work);
    for (const HeldBuffer *b = t->operands.items; ok && b < END_OF(t->operands); b++)
        ok = CALL(gpu, upload, b->address, b->seeded, (size_t)b->bytes, gpu->work);
    return ok && CALL(gpu, synchronize, gpu->work);
}

static bool fetch_results(const Trial *t, int run) {
    for (const HeldBuffer *b = t->results.items; b < END_OF(t->results); b++)
        if (!CALL(t->gpu, download, b->results[run], b->address, (size_t)b->bytes, t->gpu->work))
            return false;
    return CALL(t->gpu, synchronize, t->gpu->work);
}

static bool run_ours(const Trial *t) {
    const GpuProgram *own = t->executable->own;
    const Program *program = t->executable->program;
    int64_t end = t->index + launch_kernel(program, t->index)->cuda.attention.launches;
    bool ok = reset_memory(t);
    for (int i = t->index; ok && i < end; i++)
        ok = step_launch_kernel(t->gpu, launch_kernel(program, i), &own->launches[i]);
    return ok && fetch_results(t, OURS);
}

static bool run_theirs(const Trial *t, const DnnGraph *graph, int run, Error *fault) {
    if (!reset_memory(t)) return false;
    if (!attention_execute(graph, t->executable, t->index, fault)) return true;
    return fetch_results(t, run) || FAIL_ENVIRONMENT(fault, "it broke the GPU's context");
}

// Sums over the elements that tpcc's kernels wrote.
typedef struct {
    double count, squares, squared_errors;
    bool unwritten, stray;
} Comparison;

static Comparison compare(const HeldBuffer *b, int64_t first, int64_t end) {
    Comparison c = {0};
    for (int64_t i = first; i < end; i++) {
        double ours = scalar_load(b->dtype, b->results[OURS], i).f,
               theirs = scalar_load(b->dtype, b->results[THEIRS], i).f;
        c.stray |= isnan(ours) && !isnan(theirs);
        if (isnan(ours)) continue;
        c.unwritten |= !isfinite(theirs);
        c.count++;
        c.squares += ours * ours;
        c.squared_errors += (theirs - ours) * (theirs - ours);
    }
    return c;
}

// A piece at a time, or one wrong row would be lost among the right ones. Rounding to bf16 makes a piece
// differ by under 1%. The floor is for pieces that are nearly zero.
static void judge_values(const HeldBuffer *b, Error *fault) {
    enum { PIECE = 64 };
    static const char *const names[ATTENTION_TENSORS] = {[TENSOR_OUT] = "output",
                                                         [TENSOR_LOG_SUMS] = "statistics",
                                                         [TENSOR_Q_GRAD] = "gradient",
                                                         [TENSOR_K_GRAD] = "gradient",
                                                         [TENSOR_V_GRAD] = "gradient"};
    const double tolerance = b->dtype == F32 ? 0.005 : 0.05, floor_share = 0.1;
    Comparison all = compare(b, 0, elements_in(b));
    if (all.unwritten)
        error_set(fault, STATUS_FAILED, "part of its %s is unwritten, or not finite", names[b->tensor]);
    if (all.stray) error_set(fault, STATUS_FAILED, "it writes outside its %s", names[b->tensor]);
    double floor = floor_share * sqrt(PIECE * all.squares / fmax(all.count, 1));
    for (int64_t first = 0; first < elements_in(b) && !fault->status; first += PIECE) {
        Comparison piece = compare(b, first, min64(first + PIECE, elements_in(b)));
        double error = sqrt(piece.squared_errors), size = sqrt(piece.squares) + floor;
        if (error > tolerance * size)
            error_set(fault, STATUS_FAILED, "part of its %s differs from tpcc's by %.0f%%", names[b->tensor],
                      100 * error / size);
    }
}

static bool run_trial(Trial *t, const DnnGraph *graph, Error *fault) {
    list_buffers(t);
    if (!make_room_on_host(t)) return false;
    for (int i = 0; i < t->operands.count; i++) seed(t->problem, &t->operands.items[i]);
    if (!run_ours(t) || !run_theirs(t, graph, THEIRS, fault)) return false;
    for (int i = 0; i < t->results.count && !fault->status; i++) judge_values(&t->results.items[i], fault);
    if (fault->status || !t->problem->repeatable) return true;
    if (!run_theirs(t, graph, THEIRS_AGAIN, fault)) return false;
    for (const HeldBuffer *b = t->results.items; b < END_OF(t->results); b++)
        if (memcmp(b->results[THEIRS], b->results[THEIRS_AGAIN], (size_t)b->bytes) != 0)
            error_set(fault, STATUS_FAILED, "two runs gave different bits");
    return true;
}

bool attention_check(Gpu *gpu, const DnnGraph *graph, const Executable *executable, int index, Error *fault) {
    Trial trial = {gpu, executable, index,
                   &launch_kernel(executable->program, index)->cuda.attention.problem};
    bool gpu_works = run_trial(&trial, graph, fault);
    pages_free(&trial.host);
    arena_free(&trial.arena);
    return gpu_works;
}
