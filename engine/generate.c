// Two programs share one cache. Prefill takes prompts a window at a time, all but their last tokens, so it
// needs no head. Decoding then takes one token of every example, each at its own position.
#include "engine/generate.h"

#include <string.h>

#include "runtime/random.h"

enum {
    LARGEST_BATCH = 64,
    CAPACITY_UNIT = 64,
    SHORTEST_WINDOW = 8,
    LONGEST_WINDOW = 128,
    MOST_PREFILL_TOKENS = 2048
};

typedef struct {
    Arena arena;
    Engine *engine;
    const GenerateOptions *options;
    Completions *out;
    Error *error;
    const InputSpec *ids;
    int64_t longest, batch, capacity;
    Executable *prefill, *decode;
    uint64_t *streams; // by prompt
    Candidate *candidates;
    int32_t *tokens, *positions; // of the next step
    Sample *samples;             // by example
} Generator;

static bool check_options(Generator *g) {
    Sampling s = g->options->sampling;
    const Signature *signature = &g->engine->resident->signature;
    int ids = signature_find_input(signature, TOKENS_INPUT);
    if (ids < 0 || signature->inputs.items[ids].tensor.shape.rank != 2 ||
        !dtype_is_integer(signature->inputs.items[ids].tensor.dtype))
        return FAIL(g->error, "to generate, a model needs the integer input '" TOKENS_INPUT
                              "' of [batch, positions], and the value 'logits'");
    g->ids = &signature->inputs.items[ids];
    if (!(s.temperature >= 0 && isfinite(s.temperature)) || s.top_k < 0 || !(s.top_p > 0 && s.top_p <= 1))
        return FAIL(g->error,
                    "the temperature and top-k must not be negative, and top-p must be over 0 and at most 1");
    if (g->out->max_tokens < 1 || g->out->max_tokens > MOST_POSITIONS)
        return FAIL(g->error, "the number of tokens to generate must be from 1 to %d", MOST_POSITIONS);
    for (int i = 0; i < g->options->prompts.count; i++) {
        int64_t length = g->options->prompts.items[i].length;
        if (length < 1 || length > MOST_POSITIONS)
            return FAIL(g->error, "prompt %d is %s", i + 1,
                        length ? "too long" : "empty; a prompt needs at least one token");
        g->longest = max64(g->longest, length);
    }
    return true;
}

static Request request_for(Generator *g, int64_t window) {
    Request request = {GOAL_FORWARD, .window = window};
    const int64_t sizes[] = {g->batch, g->capacity};
    for (int axis = 0; axis < COUNT_OF(sizes); axis++)
        if (g->ids->axis_dims[axis])
            VEC_PUSH(&g->arena, request.bound,
                     (DimSetting){g->ids->axis_dims[axis], arena_format(&g->arena, "%" PRId64, sizes[axis])});
    return request;
}

// A model can be limited by a fixed shape, by parameters whose shapes depend on the length, or by a table of
// positions.
static bool model_allows(Generator *g, Error *cause) {
    Request request = request_for(g, 1);
    Model *model = engine_lower(g->engine, &request, cause);
    if (!model) return false;
    Shape own = g->ids->tensor.shape,
          asked = model->signature.inputs.items[signature_find_input(&model->signature, TOKENS_INPUT)]
                      .tensor.shape;
    bool ok = ((shape_equal(asked, SHAPE(g->batch, g->capacity)) &&
                has_same_params(&model->signature, &g->engine->resident->signature)) ||
               FAIL(cause, "its shapes are made for %" PRId64, own.dims[1])) &&
              check_constant_indices(model->builder.graph, cause);
    model_free(model);
    return ok;
}

// Lengths are rounded up, so that similar requests share their programs.
static bool choose_shape(Generator *g) {
    const Signature *signature = &g->engine->resident->signature;
    const int64_t *own = g->ids->tensor.shape.dims, needed = max64(g->longest + g->out->max_tokens - 1, 2);
    bool is_fixed = !g->ids->batched || engine_has_flag(g->engine, signature->batch_dim);
    const int64_t batches[] = {is_fixed ? own[0] : min64(g->options->prompts.count, LARGEST_BATCH), own[0]},
                  capacities[] = {round_up(needed, CAPACITY_UNIT), needed, own[1]};
    Error first = {0};
    for (int i = 0; i < COUNT_OF(batches) * COUNT_OF(capacities); i++) {
        g->batch = batches[i / COUNT_OF(capacities)];
        g->capacity = capacities[i % COUNT_OF(capacities)];
        Error cause = {0};
        if (g->capacity >= (g->options->may_cut ? g->longest : needed) && g->batch && model_allows(g, &cause))
            return true;
        if (!first.status) first = cause;
    }
    g->capacity = own[1];
    return model_allows(g, g->error) && FAIL(g->error,
                                             "the longest prompt and its completion need %" PRId64
                                             " positions, which the model does not have: %s",
                                             needed, first.message);
}

static bool load_programs(Generator *g) {
    int64_t window = SHORTEST_WINDOW;
    while (window < min64(g->longest - 1, LONGEST_WINDOW) && 2 * window * g->batch <= MOST_PREFILL_TOKENS)
        window *= 2;
    Request decode = request_for(g, 1), prefill = request_for(g, window);
    if (!(g->decode = engine_load(g->engine, &decode, g->error))) return false;
    g->candidates =
        NEW_ARRAY(&g->arena, Candidate, shape_last(g->decode->program->results.items[0].tensor.shape));
    g->tokens = NEW_ARRAY(&g->arena, int32_t, g->batch * window);
    g->positions = NEW_ARRAY(&g->arena, int32_t, g->batch * window);
    g->samples = NEW_ARRAY(&g->arena, Sample, g->batch);
    if (g->longest > 1 && g->decode->program->cache_bytes)
        g->prefill = engine_load(g->engine, &prefill, g->error);
    return !g->error->status;
}

// A prompt's draws depend on its own tokens and on how often it has come before, and not on its neighbours.
static void choose_streams(Generator *g) {
    const Prompts *prompts = &g->options->prompts;
    Map seen = {0};
    g->streams = NEW_ARRAY(&g->arena, uint64_t, prompts->count);
    for (int i = 0; i < prompts->count; i++) {
        uint64_t stream = random_stream(g->options->seed, "generate");
        for (int64_t t = 0; t < prompts->items[i].length; t++)
            stream = hash_combine(stream, (uint32_t)prompts->items[i].tokens[t]);
        const char *key = arena_format(&g->arena, "%" PRIx64, stream);
        const uint64_t *earlier = map_get(&seen, key);
        g->streams[i] = earlier ? hash_mix(*earlier + 1) : stream;
        map_put(&g->arena, &seen, key, &g->streams[i]);
    }
}

static bool may_go_on(const Generator *g) {
    Poll poll = g->options->poll;
    int64_t stops = poll.should_stop && poll.should_stop(poll.context);
    if (poll.should_stop && !ranks_largest(g->engine->device->ranks, &stops, g->error)) return false;
    if (stops) error_set(g->error, STATUS_STOPPED, "generation was interrupted");
    return !stops;
}

static bool run_step(Generator *g, Executable *executable) {
    if (!may_go_on(g)) return false;
    for (int port = 0; port < executable->program->inputs.count; port++) {
        const TensorSpec *input = &executable->program->inputs.items[port].tensor;
        const int32_t *from = strcmp(input->name, TOKENS_INPUT) ? g->positions : g->tokens;
        void *to = executable_input(executable, port);
        for (int64_t i = 0; i < shape_size(input->shape); i++)
            scalar_store(input->dtype, to, i, (Scalar){.i = from[i]});
    }
    return engine_step(g->engine, executable, &(StepSettings){0}, g->error);
}

static bool prefill(Generator *g, const Prompt *prompts, int64_t count) {
    int64_t window = g->prefill->program->inputs.items[0].tensor.shape.dims[1], longest = 0;
    for (int64_t i = 0; i < count; i++) longest = max64(longest, prompts[i].length);
    for (int64_t start = 0; start < longest - 1; start += window) {
        for (int64_t i = 0; i < g->batch * window; i++) {
            int64_t example = i / window, position = start + i % window;
            bool is_token = example < count && position < prompts[example].length - 1;
            g->tokens[i] = is_token ? prompts[example].tokens[position] : 0;
            g->positions[i] = is_token ? (int32_t)position : -1;
        }
        if (!run_step(g, g->prefill)) return false;
    }
    return true;
}

static bool is_stop(const Generator *g, int32_t token) {
    const Tokens *stop = g->options->stop ? g->options->stop : &g->engine->resident->stop;
    for (int i = 0; i < stop->count; i++)
        if (stop->items[i] == token) return true;
    return false;
}

// The first rank's choices hold for all, since another kind of processor could round a logit otherwise.
static bool sample_step(Generator *g, int64_t first, int64_t step) {
    int64_t vocabulary = shape_last(g->decode->program->results.items[0].tensor.shape);
    for (int64_t i = 0; i < g->batch; i++)
        if (g->positions[i] >= 0)
            g->samples[i] = sample_token(
                (const float *)g->decode->results[0] + i * vocabulary, (int32_t)vocabulary,
                g->options->sampling,
                (double)(hash_combine(g->streams[first + i], (uint64_t)step) >> 11) * 0x1p-53, g->candidates);
    return ranks_broadcast(g->engine->device->ranks, g->samples, g->batch * (int64_t)sizeof(Sample),
                           g->error);
}

static bool decode_batch(Generator *g, int64_t first, int64_t count) {
    const Prompt *prompts = g->options->prompts.items + first;
    Completions *out = g->out;
    for (int64_t i = 0; i < g->batch; i++) {
        g->tokens[i] = i < count ? prompts[i].tokens[prompts[i].length - 1] : 0;
        g->positions[i] = i < count ? (int32_t)prompts[i].length - 1 : -1;
    }
    for (int64_t step = 0, running = count; step < out->max_tokens && running; step++) {
        if (!run_step(g, g->decode) || !sample_step(g, first, step)) return false;
        for (int64_t i = 0; i < count; i++) {
            if (g->positions[i] < 0) continue;
            if (g->samples[i].token < 0) {
                error_set(g->error, STATUS_FAILED,
                          "the logits of prompt %" PRId64 " are not finite at position %d", first + i + 1,
                          g->positions[i]);
                return false;
            }
            int64_t at = (first + i) * out->max_tokens + step;
            out->tokens[at] = g->samples[i].token;
            if (out->logprobs) out->logprobs[at] = g->samples[i].logprob;
            if (out->mask) out->mask[at] = true;
            bool ends = is_stop(g, g->samples[i].token) || ++g->positions[i] == g->capacity;
            g->tokens[i] = ends ? 0 : g->samples[i].token;
            if (ends) g->positions[i] = -1;
            running -= ends;
        }
    }
    return true;
}

static bool run_batches(Generator *g) {
    const Prompts *prompts = &g->options->prompts;
    Completions *out = g->out;
    size_t size = (size_t)(prompts->count * out->max_tokens);
    memset(out->tokens, 0, size * sizeof *out->tokens);
    if (out->logprobs) memset(out->logprobs, 0, size * sizeof *out->logprobs);
    if (out->mask) memset(out->mask, 0, size);
    choose_streams(g);
    double start = seconds_now();
    for (int64_t first = 0; first < prompts->count; first += g->batch) {
        int64_t count = min64(g->batch, prompts->count - first);
        if (!device_clear(g->engine->device, SPACE_CACHE, g->decode->program->cache_bytes, g->error) ||
            (g->prefill && !prefill(g, prompts->items + first, count)) || !decode_batch(g, first, count))
            return false;
    }
    out->seconds = seconds_now() - start;
    return true;
}

bool generate(Engine *engine, const GenerateOptions *options, Completions *completions, Error *error) {
    Generator g = {.engine = engine, options, completions, error};
    bool ok = check_options(&g) &&
              (!options->prompts.count || (choose_shape(&g) && load_programs(&g) && run_batches(&g)));
    arena_free(&g.arena);
    return ok;
}
