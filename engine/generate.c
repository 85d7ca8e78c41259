// Two programs share one cache. Prefill takes prompts a window at a time, all but their last tokens, so it
// needs no head. Decoding then takes one token of every example, each at its own position.
#include "engine/generate.h"

#include <string.h>

#include "engine/sampler.h"
#include "ir/calls.h"
#include "runtime/random.h"

enum { LARGEST_BATCH = 64, CAPACITY_UNIT = 64, SHORTEST_WINDOW = 8, MOST_PREFILL_TOKENS = 2048 };
// A conversation grows, and each new size would be compiled and start with an empty cache.
enum { LEAST_KEPT_CAPACITY = 2048, SHORTEST_KEPT_WINDOW = 32 };

// A prompt, and what has been generated after it.
typedef struct {
    Prompt text;
    int64_t row, made; // in the completions
    uint64_t stream;
    bool has_ended;
} Sequence;

typedef struct {
    Arena arena;
    Engine *engine;
    const GenerateOptions *options;
    Completions *out;
    Error *error;
    const InputSpec *ids;
    Sequence *sequences; // by prompt
    // A stage generates at the lengths between two bounds, over which the model stays the same.
    int64_t least_length, most_length;
    VEC(Sequence *) running;         // in this stage
    int64_t longest, needed;         // positions: of those now, and by the stage's end
    int64_t batch, capacity, window; // the last is of a prefill
    Executable *prefill, *decode;
    Sampler sampler;
    int32_t *tokens, *positions; // of the next step
    Sample *samples;             // by example
    int64_t cached;              // positions of the one prompt that the kept cache has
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
    double penalty = g->options->repetition_penalty;
    if (!(s.min_p >= 0 && s.min_p <= 1 && penalty >= 0 && isfinite(penalty)))
        return FAIL(g->error, "min-p must be from 0 to 1, and a repetition penalty must be over 0");
    if (g->options->kept && g->options->prompts.count != 1)
        return FAIL(g->error, "the cache is kept only for one prompt at a time");
    if (g->out->max_tokens < 1 || g->out->max_tokens > MOST_POSITIONS)
        return FAIL(g->error, "the number of tokens to generate must be from 1 to %d", MOST_POSITIONS);
    for (int i = 0; i < g->options->prompts.count; i++) {
        int64_t length = g->options->prompts.items[i].length;
        if (length < 1 || length > MOST_POSITIONS)
            return FAIL(g->error, "prompt %d is %s", i + 1,
                        length ? "too long" : "empty; a prompt needs at least one token");
    }
    return true;
}

typedef struct {
    int64_t batch, capacity;
} Sizes;

static Request request_at(Generator *g, Sizes sizes, int64_t window) {
    Request request = {GOAL_FORWARD, .window = window};
    const int64_t by_axis[] = {sizes.batch, sizes.capacity};
    for (int axis = 0; axis < COUNT_OF(by_axis); axis++)
        if (g->ids->axis_dims[axis] && by_axis[axis] != g->ids->tensor.shape.dims[axis])
            VEC_PUSH(
                &g->arena, request.bound,
                (DimSetting){g->ids->axis_dims[axis], arena_format(&g->arena, "%" PRId64, by_axis[axis])});
    return request;
}

static Model *lower_at(Generator *g, Sizes sizes, Error *error) {
    Request request = request_at(g, sizes, 1);
    return engine_lower(g->engine, &request, error);
}

// The model at those sizes, which differ from `from`'s along one axis of the tokens, or NULL. A model can be
// limited by a fixed shape, by parameters whose shapes depend on the dim, or by using the dim as a number.
static Model *resize(Generator *g, const Model *from, Sizes sizes, int axis, Error *cause) {
    Model *model = lower_at(g, sizes, cause);
    if (!model) return NULL;
    const Signature *signature = &model->signature;
    Shape got = signature->inputs.items[signature_find_input(signature, TOKENS_INPUT)].tensor.shape;
    if (!shape_equal(got, SHAPE(sizes.batch, sizes.capacity)) ||
        !has_same_params(signature, &from->signature))
        error_set(cause, STATUS_BAD_INPUT, "its shapes are made for %" PRId64,
                  g->ids->tensor.shape.dims[axis]);
    else if (!g->ids->axis_dims[axis] || check_same_model(from->builder.graph, model->builder.graph,
                                                          g->ids->axis_dims[axis], ONE_AXIS, cause))
        return model;
    model_free(model);
    return NULL;
}

// So that similar requests share their programs.
static int64_t rounded_capacity(const Generator *g) {
    if (!g->options->kept) return round_up(g->needed, CAPACITY_UNIT);
    int64_t capacity = LEAST_KEPT_CAPACITY;
    while (capacity < g->needed) capacity *= 2;
    return capacity;
}

// Returns the model at the one chosen.
static Model *choose_capacity(Generator *g, const Model *own, int64_t own_length) {
    const int64_t *dims = g->ids->tensor.shape.dims, needed = g->needed;
    const int64_t capacities[] = {min64(rounded_capacity(g), g->most_length), needed, own_length};
    Error first = {0};
    for (int i = 0; i < COUNT_OF(capacities); i++) {
        g->capacity = capacities[i];
        if (g->capacity < (g->options->may_cut ? g->longest : needed)) continue;
        Error cause = {0};
        Model *model = resize(g, own, (Sizes){dims[0], g->capacity}, 1, &cause);
        if (model && check_constant_indices(model->builder.graph, &cause))
            return model; // as in a table of positions
        model_free(model);
        if (!first.status) first = cause;
    }
    if (check_constant_indices(own->builder.graph, g->error))
        error_set(g->error, STATUS_BAD_INPUT,
                  "the longest prompt and its completion need %" PRId64
                  " positions, which the model does not have: %s",
                  needed, first.message);
    return NULL;
}

// The model's own batch size serves wherever the number of prompts may not.
static void choose_batch(Generator *g, const Model *at_own_batch) {
    g->batch = g->ids->tensor.shape.dims[0];
    int64_t wanted = min64(g->running.count, LARGEST_BATCH);
    if (wanted == g->batch || !g->ids->batched ||
        engine_sets_dim(g->engine, at_own_batch->signature.batch_dim))
        return;
    Error cause = {0};
    Model *model = resize(g, at_own_batch, (Sizes){wanted, g->capacity}, 0, &cause);
    if (model && check_constant_indices(model->builder.graph, &cause)) g->batch = wanted;
    model_free(model);
}

static bool choose_shape(Generator *g) {
    const int64_t *dims = g->ids->tensor.shape.dims;
    if (!dims[0]) return FAIL(g->error, "to generate, '" TOKENS_INPUT "' needs at least one row");
    int64_t length = min64(max64(dims[1], g->least_length), g->most_length);
    Model *own = lower_at(g, (Sizes){dims[0], length}, g->error);
    Model *long_enough = own ? choose_capacity(g, own, length) : NULL;
    bool found = long_enough;
    if (found) choose_batch(g, long_enough);
    model_free(long_enough);
    model_free(own);
    return found;
}

// All of the kept cache or none: a ring, or a recurrence's state, cannot be wound back.
static int64_t count_cached(const Generator *g) {
    const KeptCache *kept = g->options->kept;
    Prompt text = g->running.items[0]->text;
    bool goes_on = kept && kept->decode == g->decode && kept->device_changes == g->engine->device->changes &&
                   kept->tokens.count < text.length &&
                   !memcmp(kept->tokens.items, text.tokens, (size_t)kept->tokens.count * sizeof *text.tokens);
    return goes_on ? kept->tokens.count : 0;
}

static bool load_programs(Generator *g) {
    Sizes sizes = {g->batch, g->capacity};
    Request decode = request_at(g, sizes, 1);
    decode.samples = target_traits[g->engine->target.kind].is_accelerator;
    decode.penalises = decode.samples && is_penalty(g->options->repetition_penalty);
    if (!(g->decode = engine_load(g->engine, &decode, g->error))) return false;
    g->cached = count_cached(g);
    int64_t unread = g->longest - 1 - g->cached,
            window = g->options->kept ? SHORTEST_KEPT_WINDOW : SHORTEST_WINDOW;
    while (window < min64(unread, LONGEST_WINDOW) && 2 * window * g->batch <= MOST_PREFILL_TOKENS)
        window *= 2;
    g->sampler = sampler_new(g->decode, g->options->sampling, g->options->repetition_penalty, &g->arena);
    g->tokens = NEW_ARRAY(&g->arena, int32_t, g->batch * window);
    g->positions = NEW_ARRAY(&g->arena, int32_t, g->batch * window);
    g->samples = NEW_ARRAY(&g->arena, Sample, g->batch);
    Request prefill = request_at(g, sizes, window);
    g->window = window;
    int64_t cache_bytes = g->decode->program->cache_bytes; // of which a stage of a pipeline may have none
    if (!ranks_largest(g->engine->device->ranks, &cache_bytes, g->error)) return false;
    bool prefills = unread > 0 && cache_bytes;
    g->prefill = prefills ? engine_load(g->engine, &prefill, g->error) : NULL;
    return !g->error->status;
}

// A prompt's draws depend on its own tokens and on how often it has come before, and not on its neighbours.
static void start_sequences(Generator *g) {
    const Prompts *prompts = &g->options->prompts;
    Map seen = {0};
    g->sequences = NEW_ARRAY(&g->arena, Sequence, prompts->count);
    for (int i = 0; i < prompts->count; i++) {
        uint64_t stream = random_stream(g->options->seed, "generate");
        for (int64_t t = 0; t < prompts->items[i].length; t++)
            stream = hash_combine(stream, (uint32_t)prompts->items[i].tokens[t]);
        const char *key = arena_format(&g->arena, "%" PRIx64, stream);
        const uint64_t *earlier = map_get(&seen, key);
        g->sequences[i] =
            (Sequence){prompts->items[i], .row = i, .stream = earlier ? hash_mix(*earlier + 1) : stream};
        map_put(&g->arena, &seen, key, &g->sequences[i].stream);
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
        void *to = executable_input(executable, port);
        if (sampler_feed(&g->sampler, input->name, to)) continue;
        const int32_t *from = strcmp(input->name, TOKENS_INPUT) ? g->positions : g->tokens;
        for (int64_t i = 0; i < shape_size(input->shape); i++)
            scalar_store(input->dtype, to, i, (Scalar){.i = from[i]});
    }
    return engine_step(g->engine, executable, &(StepSettings){0}, g->error);
}

static bool prefill(Generator *g, Sequence *const *batch, int64_t count) {
    int64_t window = g->window, longest = 0;
    for (int64_t i = 0; i < count; i++) longest = max64(longest, batch[i]->text.length);
    for (int64_t start = g->cached; start < longest - 1; start += window) {
        for (int64_t i = 0; i < g->batch * window; i++) {
            int64_t example = i / window, position = start + i % window;
            bool is_token = example < count && position < batch[example]->text.length - 1;
            g->tokens[i] = is_token ? batch[example]->text.tokens[position] : 0;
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

static void prepare_draws(Generator *g, Sequence *const *batch) {
    for (int64_t i = 0; i < g->batch; i++) {
        if (g->positions[i] < 0) continue;
        uint64_t bits = hash_combine(batch[i]->stream, (uint64_t)batch[i]->made);
        g->sampler.uniforms[i] = (double)(bits >> 11) * 0x1p-53;
        sampler_mark_seen(&g->sampler, i, g->tokens[i]);
    }
}

// The first rank's choices hold for all, since another kind of processor could round a logit otherwise.
static bool sample_step(Generator *g, Sequence *const *batch) {
    prepare_draws(g, batch);
    if (!run_step(g, g->decode)) return false;
    for (int64_t i = 0; i < g->batch; i++)
        if (g->positions[i] >= 0) g->samples[i] = sampler_take(&g->sampler, i);
    return ranks_broadcast(g->engine->device->ranks, g->samples, g->batch * (int64_t)sizeof(Sample),
                           g->error);
}

static bool keep_sample(Generator *g, Sequence *sequence, Sample sample, int32_t position) {
    Completions *out = g->out;
    if (sample.token < 0) {
        error_set(g->error, STATUS_FAILED, "the logits of prompt %" PRId64 " are not finite at position %d",
                  sequence->row + 1, position);
        return false;
    }
    int64_t at = sequence->row * out->max_tokens + sequence->made++;
    out->tokens[at] = sample.token;
    if (out->logprobs) out->logprobs[at] = sample.logprob;
    if (out->mask) out->mask[at] = true;
    bool is_cut = position + 1 == g->capacity && g->capacity < g->most_length;
    sequence->has_ended = is_stop(g, sample.token) || sequence->made == out->max_tokens || is_cut;
    Listener listener = g->options->listener;
    if (!listener.on_token) return true;
    int64_t is_enough = listener.on_token(listener.context, (size_t)sequence->row, sample.token) != 0;
    if (!ranks_largest(g->engine->device->ranks, &is_enough, g->error)) return false;
    sequence->has_ended |= is_enough != 0;
    return true;
}

static bool decode_batch(Generator *g, Sequence *const *batch, int64_t count) {
    for (int64_t i = 0; i < g->batch; i++) {
        g->tokens[i] = i < count ? batch[i]->text.tokens[batch[i]->text.length - 1] : 0;
        g->positions[i] = i < count ? (int32_t)batch[i]->text.length - 1 : -1;
    }
    sampler_forget(&g->sampler);
    for (int64_t i = 0; i < count; i++)
        for (int64_t t = 0; t < batch[i]->text.length; t++)
            sampler_mark_seen(&g->sampler, i, batch[i]->text.tokens[t]);
    for (int64_t running = count; running;) {
        if (!sample_step(g, batch)) return false;
        for (int64_t i = 0; i < count; i++) {
            if (g->positions[i] < 0) continue;
            if (!keep_sample(g, batch[i], g->samples[i], g->positions[i])) return false;
            bool leaves = batch[i]->has_ended || ++g->positions[i] == g->capacity;
            g->tokens[i] = leaves ? 0 : g->samples[i].token;
            if (leaves) g->positions[i] = -1;
            running -= leaves;
        }
    }
    return true;
}

static bool run_batches(Generator *g) {
    double start = seconds_now();
    for (int64_t first = 0; first < g->running.count; first += g->batch) {
        int64_t count = min64(g->batch, g->running.count - first);
        Sequence *const *batch = g->running.items + first;
        if ((!g->cached &&
             !device_clear(g->engine->device, SPACE_CACHE, g->decode->program->cache_bytes, g->error)) ||
            (g->prefill && !prefill(g, batch, count)) || !decode_batch(g, batch, count))
            return false;
    }
    g->out->seconds += seconds_now() - start;
    return true;
}

// What an earlier stage made is part of this one's prompt.
static Prompt text_so_far(Generator *g, const Sequence *sequence) {
    Prompt text = g->options->prompts.items[sequence->row];
    if (!sequence->made) return text;
    int32_t *tokens = NEW_ARRAY(&g->arena, int32_t, text.length + sequence->made);
    memcpy(tokens, text.tokens, (size_t)text.length * sizeof *tokens);
    memcpy(tokens + text.length, g->out->tokens + sequence->row * g->out->max_tokens,
           (size_t)sequence->made * sizeof *tokens);
    return (Prompt){.tokens = tokens, .length = text.length + sequence->made};
}

static bool run_stage(Generator *g, int64_t least_length, int64_t most_length) {
    g->least_length = least_length;
    g->most_length = most_length;
    g->running.count = 0;
    g->longest = 0;
    g->needed = 2;
    for (Sequence *s = g->sequences; s < g->sequences + g->options->prompts.count; s++) {
        if (s->has_ended) continue;
        s->text = text_so_far(g, s);
        if (s->text.length > most_length) continue;
        VEC_PUSH(&g->arena, g->running, s);
        g->longest = max64(g->longest, s->text.length);
        g->needed = min64(max64(g->needed, s->text.length + g->out->max_tokens - s->made - 1), most_length);
    }
    return !g->running.count || (choose_shape(g) && load_programs(g) && run_batches(g));
}

static bool run_stages(Generator *g) {
    Completions *out = g->out;
    size_t size = (size_t)(g->options->prompts.count * out->max_tokens);
    memset(out->tokens, 0, size * sizeof *out->tokens);
    if (out->logprobs) memset(out->logprobs, 0, size * sizeof *out->logprobs);
    if (out->mask) memset(out->mask, 0, size);
    out->seconds = 0;
    start_sequences(g);
    int64_t refill = g->engine->resident->refill;
    return (!refill || run_stage(g, 0, refill)) && run_stage(g, refill ? refill + 1 : 0, INT64_MAX);
}

// The last token has been sampled, but not read.
static void keep_cache(Generator *g, KeptCache *kept) {
    Prompt text = text_so_far(g, g->sequences);
    arena_free(&kept->arena);
    *kept =
        (KeptCache){.decode = g->decode, .device_changes = g->engine->device->changes, .reused = g->cached};
    for (int64_t i = 0; i < text.length - 1; i++) VEC_PUSH(&kept->arena, kept->tokens, text.tokens[i]);
}

bool generate(Engine *engine, const GenerateOptions *options, Completions *completions, Error *error) {
    Generator g = {.engine = engine, options, completions, error};
    bool ok = check_options(&g) && (!options->prompts.count || run_stages(&g));
    if (ok && options->kept) keep_cache(&g, options->kept);
    arena_free(&g.arena);
    return ok;
}
