#include "frontend/training.h"

#include <fnmatch.h>
#include <math.h>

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

static bool read_optimizer(Lowering *l, const Json *train, TrainSpec *spec) {
    const Json *optimizer = json_get(train, "optimizer"), *betas = json_get(train, "betas");
    const Json *momentum = json_get(train, "momentum"), *eps = json_get(train, "eps"),
               *eps_first = json_get(train, "eps_first");
    int index = OPTIMIZER_ADAMW;
    if (optimizer && !json_expect_word(optimizer, optimizer_names, "'optimizer'", &index, l->error))
        return false;
    spec->optimizer = (Optimizer)index;
    spec->rates.weight_decay = index == OPTIMIZER_ADAMW ? 0.01 : 0;
    const Json *foreign = index != OPTIMIZER_SGD ? momentum : betas ? betas : eps ? eps : eps_first;
    if (foreign)
        return FAIL_AT(l->error, foreign->key_pos, "%s does not take '%s'", optimizer_names[index],
                       foreign->key);
    if (betas && (betas->kind != JSON_ARRAY || betas->count != 2))
        return FAIL_AT(l->error, betas->pos, "'betas' must be a list of two numbers");
    for (int i = 0; betas && i < 2; i++)
        if (!read_below(l, &betas->items[i], "a beta", 1, &spec->betas[i])) return false;
    return (!eps_first || eval_flag(&l->model->dims, eps_first, "'eps_first'", &spec->eps_first)) &&
           read_below(l, momentum, "'momentum'", INFINITY, &spec->momentum) &&
           read_below(l, eps, "'eps'", INFINITY, &spec->eps) &&
           read_below(l, json_get(train, "clip_norm"), "'clip_norm'", INFINITY, &spec->clip_norm);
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
           read_below(l, json_get(train, "lr"), "'lr'", INFINITY, &rates->lr) &&
           read_below(l, json_get(train, "weight_decay"), "'weight_decay'", INFINITY, &rates->weight_decay) &&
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
    static const char *const keys[] = {"optimizer",    "lr",           "momentum", "betas",       "eps",
                                       "weight_decay", "clip_norm",    "warmup",   "schedule",    "no_decay",
                                       "eps_first",    "warmup_share", "lr_floor", "decay_share", NULL};
    if (train && !json_expect_keys(train, keys, "'train'", l->error)) return false;
    TrainSpec *spec = &l->model->signature.train;
    *spec = (TrainSpec){
        .betas = {0.9, 0.999}, .eps = 1e-8, .clip_norm = INFINITY, .rates = {.lr = 1e-3, .decay_share = 0.2}};
    if (!read_optimizer(l, train, spec) || !read_rates(l, train, &spec->rates) ||
        !exempt_from_decay(l, json_get(train, "no_decay")))
        return false;
    signature_add_state(&l->model->signature, l->arena);
    signature_lay_out(&l->model->signature);
    return true;
}
