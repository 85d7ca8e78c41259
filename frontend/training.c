#include "frontend/training.h"

#include <fnmatch.h>
#include <math.h>

#include "frontend/optimizers.h"

// Leaves `value` alone when `json` is absent.
static bool read_below(Lowering *l, const Json *json, const char *what, double limit, double *value) {
    if (!json) return true;
    if (!eval_number(&l->model->dims, json, what, value)) return false;
    if (*value < 0) return FAIL_AT(l->error, json->pos, "%s must not be negative", what);
    return *value < limit || FAIL_AT(l->error, json->pos, "%s must be less than %g", what, limit);
}

static bool read_share(Lowering *l, const Json *train, const char *key, double *share) {
    const Json *json = json_get(train, key);
    const char *what = arena_format(l->arena, "'%s'", key);
    return read_below(l, json, what, INFINITY, share) &&
           (*share <= 1 || FAIL_AT(l->error, json->pos, "%s is a share, and so at most 1", what));
}

bool lr_factor_at(const TrainSpec *spec, int64_t step, double *factor, Error *error) {
    const Json *formula = json_get(spec->source, "lr_factor");
    *factor = 1;
    if (!formula) return true;
    Arena scratch = {0};
    DimScope scope = {&scratch, error};
    dims_set(&scope, "step", (long double)step);
    bool ok = eval_number(&scope, formula, "'lr_factor'", factor);
    arena_free(&scratch);
    return ok && ((*factor >= 0 && isfinite(*factor)) ||
                  FAIL_AT(error, formula->pos, "'lr_factor' is %g at step %" PRId64, *factor, step));
}

static bool read_rates(Lowering *l, const Json *train, Rates *rates) {
    const Json *schedule = json_get(train, "schedule"), *warmup = json_get(train, "warmup");
    int index = SCHEDULE_CONSTANT;
    if (schedule && !json_expect_word(schedule, schedule_names, "'schedule'", &index, l->error)) return false;
    rates->schedule = (LrSchedule)index;
    if (warmup && json_get(train, "warmup_share"))
        return FAIL_AT(l->error, warmup->key_pos, "give either 'warmup' or 'warmup_share'");
    double in_range;
    return read_share(l, train, "warmup_share", &rates->warmup_share) &&
           read_share(l, train, "lr_floor", &rates->floor) &&
           read_share(l, train, "decay_share", &rates->decay_share) &&
           read_below(l, warmup, "'warmup'", INT32_MAX, &in_range) &&
           (!warmup || eval_integer(&l->model->dims, warmup, "'warmup'", &rates->warmup));
}

static bool exempt_from_decay(Lowering *l, const Json *patterns) {
    Signature *signature = &l->model->signature;
    if (patterns && !json_expect(patterns, JSON_ARRAY, "'no_decay'", l->error)) return false;
    for (int i = 0; patterns && i < patterns->count; i++) {
        const Json *pattern = &patterns->items[i];
        if (!json_expect(pattern, JSON_STRING, "a pattern", l->error)) return false;
        bool matched = false;
        for (int p = 0; p < signature->params.count; p++) {
            if (fnmatch(pattern->string, signature->params.items[p].tensor.name, 0)) continue;
            signature->params.items[p].decays = false;
            matched = true;
        }
        if (!matched) return FAIL_AT(l->error, pattern->pos, "no parameter matches '%s'", pattern->string);
    }
    return true;
}

bool declare_training(Lowering *l, const Json *train) {
    static const char *const keys[] = {"groups",      "ema",       "clip_norm", "no_decay",
                                       "warmup",      "schedule",  "lr_floor",  "warmup_share",
                                       "decay_share", "lr_factor", NULL};
    if (train && !json_expect(train, JSON_OBJECT, "'train'", l->error)) return false;
    TrainSpec *spec = &l->model->signature.train;
    *spec = (TrainSpec){
        .source = train, .clip_norm = INFINITY, .rates.decay_share = 0.2, .averages = json_get(train, "ema")};
    double first_factor;
    if (!read_rates(l, train, &spec->rates) || !lr_factor_at(spec, 1, &first_factor, l->error) ||
        !read_below(l, json_get(train, "clip_norm"), "'clip_norm'", INFINITY, &spec->clip_norm) ||
        !read_below(l, json_get(train, "ema"), "'ema'", 1, &spec->average_decay) ||
        !exempt_from_decay(l, json_get(train, "no_decay")) || !declare_optimizers(l, train, keys))
        return false;
    signature_lay_out(&l->model->signature);
    return true;
}
