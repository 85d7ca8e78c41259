#include "codegen/cuda/one_query.h"

#include "codegen/cuda/templates/decoding.h"

enum { SPLIT, JOIN, LAUNCHES };
enum { MOST_HEADS_EACH = 8, SPANS_A_JOINER = 8, MOST_JOINERS = 16 };

bool splits_keys(const Attention *a) {
    return a->cached && a->queries == 1 && a->dropout == 0 &&
           max64(a->size, a->value_size) <= (int64_t)WARP * EIGHT;
}

static int64_t spans_of(const Attention *a) { return ceil_div(a->keys, KEY_SPAN); }

static int64_t partial_bytes(const Attention *a) {
    return a->batch * a->heads * spans_of(a) * (a->value_size + SPAN_FACTS) * (int64_t)sizeof(float);
}

// Heads that share their keys share a block, as far as its registers go, so that the cache is read once.
static int64_t heads_each(const Attention *a) {
    int64_t heads = MOST_HEADS_EACH;
    while (a->heads / a->key_heads % heads) heads--;
    return heads;
}

static int64_t power_of_two_from(int64_t least) {
    int64_t power = 1;
    while (power < least) power *= 2;
    return power;
}

// The threads that share a key.
static int64_t team_size(const Attention *a) {
    return power_of_two_from(ceil_div(max64(a->size, a->value_size), EIGHT));
}

// The threads that share an element of the result.
static int64_t joiners(const Attention *a) {
    return min64(power_of_two_from(ceil_div(spans_of(a), SPANS_A_JOINER)), MOST_JOINERS);
}

int adapt_one_query(Kernel *k, Arena *arena) {
    VEC_PUSH(arena, k->args,
             (KernelArg){.fixed = {SPACE_SCRATCH, .bytes = partial_bytes(&k->attention), .use = USE_WRITE}});
    return LAUNCHES;
}

// The bytes are those of a full cache.
void size_one_query(const Kernel *k, KernelInfo *info) {
    const Attention *a = &k->attention;
    int64_t result_bytes = node_bytes(k->args.items[ATTENTION_FIRST_RESULT].node);
    info->scratch_bytes = partial_bytes(a);
    if (k->launch == SPLIT) {
        int64_t shared_floats = heads_each(a) * KEY_SPAN + (int64_t)SPAN_THREADS * EIGHT;
        info->pieces = a->batch * a->heads / heads_each(a) * spans_of(a);
        info->cuda = (CudaKernel){SPAN_THREADS, shared_floats * (int64_t)sizeof(float)};
        info->bytes += partial_bytes(a) - result_bytes;
    } else {
        info->pieces = ceil_div(a->batch * a->heads * a->value_size * joiners(a), SPAN_THREADS);
        info->cuda = (CudaKernel){SPAN_THREADS};
        info->bytes = partial_bytes(a) + result_bytes;
        info->flops = 0;
    }
    model_time(info, H100_F32);
}

void print_one_query_call(Printer *p) {
    const Attention *a = &p->kernel->attention;
    int partials = p->kernel->args.count - 1;
    if (p->kernel->launch == SPLIT)
        print_line(p, "attend_to_span<" SYMBOL_MARK "_problem, %" PRId64 ", %" PRId64 ">(args, a%d);",
                   heads_each(a), team_size(a), partials);
    else
        print_line(p, "join_spans<" SYMBOL_MARK "_problem, %" PRId64 ">(args, a%d);", joiners(a), partials);
}
