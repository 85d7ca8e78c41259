#include "engine/sampler.h"

#include <float.h>

#include "ir/ops/generation.h"

enum { TOKENS_RESULT, LOGPROBS_RESULT };

static const Port *find_input(const Program *program, const char *name) {
    for (const Port *port = program->inputs.items; port < END_OF(program->inputs); port++)
        if (!strcmp(port->tensor.name, name)) return port;
    return NULL;
}

// Only the last stage of a pipeline has the inputs for it, but all have the tokens.
static bool samples_in_step(const Sampler *s) {
    return dtype_is_integer(s->step->program->results.items[0].tensor.dtype);
}

Sampler sampler_new(Executable *step, Sampling sampling, double penalty, Arena *arena) {
    Shape result = step->program->results.items[0].tensor.shape;
    Sampler s = {step, sampling, penalty, .examples = result.dims[0]};
    s.uniforms = NEW_ARRAY(arena, double, s.examples);
    const Port *marks = find_input(step->program, SEEN_INPUT);
    if (marks) {
        s.room = shape_last(marks->tensor.shape) * SEEN_BITS;
        s.marks = NEW_ARRAY(arena, uint32_t, shape_size(marks->tensor.shape));
    }
    if (samples_in_step(&s)) return s;
    s.room = shape_last(result);
    s.candidates = NEW_ARRAY(arena, Candidate, s.room);
    if (!is_penalty(penalty)) return s;
    s.seen = NEW_ARRAY(arena, bool, shape_size(result));
    s.penalised = NEW_ARRAY(arena, float, s.room);
    return s;
}

static size_t marks_bytes(const Sampler *s) {
    return (size_t)(s->examples * s->room / SEEN_BITS) * sizeof *s->marks;
}

void sampler_forget(Sampler *s) {
    if (s->seen) memset(s->seen, 0, (size_t)(s->examples * s->room));
    if (s->marks) memset(s->marks, 0, marks_bytes(s));
}

void sampler_mark_seen(Sampler *s, int64_t example, int32_t token) {
    if (token < 0 || token >= s->room) return;
    int64_t at = example * s->room + token;
    if (s->seen) s->seen[at] = true;
    if (s->marks) s->marks[at / SEEN_BITS] |= UINT32_C(1) << at % SEEN_BITS;
}

static int64_t as_fraction(double share) { return share < 1 ? (int64_t)ldexp(share, 63) : INT64_MAX; }

static void write_rates(const Sampler *s, float *rates) {
    double temperature = s->sampling.temperature;
    rates[SAMPLE_SHARPNESS] = temperature > 0 ? (float)fmax(fmin(1 / temperature, FLT_MAX), FLT_MIN) : 0;
    rates[SAMPLE_MIN_P] = (float)s->sampling.min_p;
    rates[SAMPLE_PENALTY] = (float)s->penalty;
}

static void write_draws(const Sampler *s, int64_t *draws) {
    for (int64_t example = 0; example < s->examples; example++, draws += SAMPLE_DRAWS) {
        draws[SAMPLE_UNIFORM] = as_fraction(s->uniforms[example]);
        draws[SAMPLE_TOP_K] = s->sampling.top_k;
        draws[SAMPLE_SPARE] = as_fraction(1 - s->sampling.top_p);
    }
}

bool sampler_feed(const Sampler *s, const char *input, void *to) {
    if (!strcmp(input, RATES_INPUT))
        write_rates(s, to);
    else if (!strcmp(input, DRAWS_INPUT))
        write_draws(s, to);
    else if (!strcmp(input, SEEN_INPUT))
        memcpy(to, s->marks, marks_bytes(s));
    else
        return false;
    return true;
}

Sample sampler_take(Sampler *s, int64_t example) {
    char *const *results = s->step->results;
    if (samples_in_step(s))
        return (Sample){((const int32_t *)results[TOKENS_RESULT])[example],
                        ((const float *)results[LOGPROBS_RESULT])[example]};
    const float *logits = (const float *)results[0] + example * s->room;
    int32_t vocabulary = (int32_t)s->room;
    double uniform = s->uniforms[example];
    if (!s->seen) return sample_token(logits, vocabulary, s->sampling, uniform, s->candidates);
    Repetition repetition = {s->seen + example * s->room, s->penalty, s->penalised};
    return sample_with_penalty(logits, vocabulary, s->sampling, repetition, uniform, s->candidates);
}
