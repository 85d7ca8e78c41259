#include "frontend/optimizers.h"

#include <fnmatch.h>
#include <math.h>

#include "frontend/modules.h"
#include "frontend/optimizer_module.h"

static const char DEFAULT_OPTIMIZER[] = "adamw";
static const double DEFAULT_LR = 1e-3;

typedef struct {
    Optimizer optimizer;
    Strings patterns;
} Group;

typedef struct {
    Lowering *l;
    Lowering library; // std/optim's modules, which take none of the model's names
    Optimizer own;    // `train`'s
    VEC(Group) groups;
} Chooser;

static bool open_library(Chooser *c) {
    Lowering *l = c->l;
    Sources *sources = NEW(l->arena, Sources);
    sources->arena = l->arena;
    c->library = (Lowering){.model = l->model, .arena = l->arena, .error = l->error, .sources = sources};
    const Json *file =
        sources_include(sources, &(Json){JSON_STRING, .string = LIBRARY_PREFIX "optim"}, l->error);
    return file && collect_modules(&c->library, file);
}

static bool refuse_optimizer(Chooser *c, const Json *name) {
    Error *error = c->l->error;
    if (map_get(&c->l->modules, name->string))
        return FAIL_AT(error, name->pos, "the module '%s' is no optimizer, since it has no input 'grad'",
                       name->string);
    Suggestion near = {.wanted = name->string};
    suggest_keys(&near, &c->l->modules);
    error_set_at(error, name->pos, "unknown optimizer '%s'; it must be a module of the model's, or one of",
                 name->string);
    const Json *shipped = json_get(c->library.sources->files.items[0].json, "modules");
    for (const Json *module = shipped->items; module < END_OF(*shipped); module++) {
        if (!is_optimizer(module)) continue;
        suggest(&near, module->key);
        error_append(error, " %s", module->key);
    }
    error_append(error, "%s", did_you_mean(&near).text);
    return false;
}

// The model's own comes first.
static bool find_module(Chooser *c, const Json *name, Optimizer *optimizer) {
    if (!json_expect(name, JSON_STRING, "'optimizer'", c->l->error)) return false;
    const Map *places[] = {&c->l->modules, &c->library.modules};
    for (int i = 0; i < COUNT_OF(places); i++) {
        optimizer->modules = places[i];
        optimizer->module = map_get(places[i], name->string);
        if (is_optimizer(optimizer->module)) return true;
    }
    return refuse_optimizer(c, name);
}

static bool is_a_shipped_setting(const Chooser *c, const char *key) {
    const Map *modules = &c->library.modules;
    for (const MapSlot *slot = modules->slots; slot < modules->slots + modules->capacity; slot++)
        if (is_optimizer(slot->value) && json_get(json_get(slot->value, "dims"), key)) return true;
    return false;
}

static bool check_keys(Chooser *c, const Optimizer *optimizer, const char *const *other_keys,
                       const char *what) {
    Arena *arena = c->l->arena;
    const Json *given = optimizer->given, *dims = json_get(optimizer->module, "dims");
    if (!given) return true;
    Strings keys = {0};
    VEC_PUSH(arena, keys, "optimizer");
    VEC_PUSH(arena, keys, "lr");
    if (optimizer_takes(optimizer->module, "weight_decay")) VEC_PUSH(arena, keys, "weight_decay");
    for (int i = 0; dims && i < dims->count; i++)
        if (strings_find(&keys, dims->items[i].key) < 0) VEC_PUSH(arena, keys, dims->items[i].key);
    for (const char *const *key = other_keys; *key; key++) VEC_PUSH(arena, keys, *key);
    for (const Json *item = given->items; item < END_OF(*given); item++)
        if (strings_find(&keys, item->key) < 0 && is_a_shipped_setting(c, item->key))
            return FAIL_AT(c->l->error, item->key_pos, "%s does not take '%s'", optimizer->module->key,
                           item->key);
    VEC_PUSH(arena, keys, NULL);
    return json_expect_keys(given, keys.items, what, c->l->error);
}

// Leaves `rate` alone if neither the settings nor the module has one.
static bool read_rate(Lowering *l, const Optimizer *optimizer, const char *key, double *rate) {
    const Json *json = json_get(optimizer->given, key);
    if (!json && !optimizer->base) json = json_get(json_get(optimizer->module, "dims"), key);
    if (!json) return true;
    const char *what = arena_format(l->arena, "'%s'", key);
    if (json->kind == JSON_NULL) return FAIL_AT(l->error, optimizer->pos, "%s needs a number", what);
    if (!eval_number(&l->model->dims, json, what, rate)) return false;
    return (*rate >= 0 && isfinite(*rate)) ||
           FAIL_AT(l->error, json->pos, "%s must not be negative or infinite", what);
}

// `base` is what a group starts from, unless it names another optimizer.
static bool read_optimizer(Chooser *c, const Json *given, const Optimizer *base, Optimizer *optimizer) {
    Lowering *l = c->l;
    const Json *name = json_get(given, "optimizer");
    *optimizer = (Optimizer){.given = given, .pos = given ? given->pos : (SourcePos){0}, .lr = DEFAULT_LR};
    Json fallback = {JSON_STRING, .string = base ? base->module->key : DEFAULT_OPTIMIZER};
    if (!find_module(c, name ? name : &fallback, optimizer)) return false;
    if (base && base->module == optimizer->module) {
        optimizer->base = base;
        optimizer->lr = base->lr;
    }
    optimizer->own_weight_decay = base && (!optimizer->base || json_get(given, "weight_decay"));
    return read_rate(l, optimizer, "lr", &optimizer->lr) &&
           read_rate(l, optimizer, "weight_decay", &optimizer->weight_decay);
}

static bool matches_a_param(const Signature *signature, const char *pattern) {
    for (const Variable *param = signature->params.items; param < END_OF(signature->params); param++)
        if (!fnmatch(pattern, param->tensor.name, 0)) return true;
    return false;
}

// A pattern may be for adapters, which only --lora adds. So one that matches nothing is no error.
static bool read_patterns(Lowering *l, const Json *group, Strings *patterns) {
    const Json *match = json_require(group, "match", "a group", l->error);
    if (!match || !json_expect(match, JSON_ARRAY, "'match'", l->error)) return false;
    for (const Json *pattern = match->items; pattern < END_OF(*match); pattern++) {
        if (!json_expect(pattern, JSON_STRING, "a pattern", l->error)) return false;
        VEC_PUSH(l->arena, *patterns, pattern->string);
        if (l->options->training && !matches_a_param(&l->model->signature, pattern->string))
            VEC_PUSH(l->arena, l->model->warnings,
                     arena_format(l->arena, "%s:%d:%d: no parameter matches the group's pattern '%s'",
                                  pattern->pos.file, pattern->pos.line, pattern->pos.column,
                                  pattern->string));
    }
    return patterns->count || FAIL_AT(l->error, match->pos, "'match' needs at least one pattern");
}

static bool read_groups(Chooser *c, const Json *groups) {
    Lowering *l = c->l;
    if (groups && !json_expect(groups, JSON_ARRAY, "'groups'", l->error)) return false;
    if (groups && groups->count > MOST_GROUPS)
        return FAIL_AT(l->error, groups->pos, "there may be at most %d groups", MOST_GROUPS);
    for (int i = 0; groups && i < groups->count; i++) {
        const Json *json = &groups->items[i];
        Group group = {0};
        if (!json_expect(json, JSON_OBJECT, "a group", l->error) ||
            !read_optimizer(c, json, &c->own, &group.optimizer) ||
            !check_keys(c, &group.optimizer, (const char *const[]){"match", NULL}, "a group") ||
            !read_patterns(l, json, &group.patterns))
            return false;
        VEC_PUSH(l->arena, c->groups, group);
    }
    return true;
}

// The rate that is scheduled, and that --lr sets, is `train`'s. If that is 0, it is the fastest group's.
static double scale_rates(Chooser *c) {
    double peak = c->own.lr;
    for (int i = 0; c->own.lr == 0 && i < c->groups.count; i++)
        peak = fmax(peak, c->groups.items[i].optimizer.lr);
    c->own.lr_scale = peak == 0 ? 1 : c->own.lr / peak;
    for (Group *group = c->groups.items; group < END_OF(c->groups); group++)
        group->optimizer.lr_scale = peak == 0 ? 1 : group->optimizer.lr / peak;
    return peak;
}

static bool describe(Lowering *l, const Optimizer *optimizer, Strings patterns, OptimizerSpec *spec) {
    *spec = (OptimizerSpec){optimizer->module->key, patterns, optimizer->lr_scale};
    return list_settings(l, optimizer, &spec->settings);
}

static bool fill_spec(Chooser *c, TrainSpec *train) {
    train->rates.lr = scale_rates(c);
    train->rates.weight_decay = c->own.weight_decay;
    train->takes_weight_decay = optimizer_takes(c->own.module, "weight_decay");
    for (const Group *group = c->groups.items; group < END_OF(c->groups); group++) {
        OptimizerSpec spec;
        if (!describe(c->l, &group->optimizer, group->patterns, &spec)) return false;
        VEC_PUSH(c->l->arena, train->groups, spec);
    }
    return describe(c->l, &c->own, (Strings){0}, &train->optimizer);
}

static Optimizer *optimizer_of(Chooser *c, const char *name) {
    for (Group *group = c->groups.items; group < END_OF(c->groups); group++)
        for (int i = 0; i < group->patterns.count; i++)
            if (!fnmatch(group->patterns.items[i], name, 0)) return &group->optimizer;
    return &c->own;
}

static void add_state(Lowering *l, int follows, TensorSpec state) {
    Signature *signature = &l->model->signature;
    state.name = arena_format(l->arena, "%s/%s", state.name, signature->params.items[follows].tensor.name);
    VEC_PUSH(l->arena, signature->states,
             (Variable){.tensor = state, .role = VARIABLE_OF_OPTIMIZER, .follows = follows});
}

static bool give_rules(Chooser *c) {
    Lowering *l = c->l;
    Signature *signature = &l->model->signature;
    int64_t nodes = 0;
    for (int i = 0; i < signature->params.count; i++) {
        Variable *param = &signature->params.items[i];
        if (!is_trained(param)) continue;
        Optimizer *optimizer = optimizer_of(c, param->tensor.name);
        if (!(param->rule = rule_for(l, optimizer, param))) return false;
        nodes += param->rule->graph->nodes.count;
        if (nodes > MOST_UPDATE_NODES)
            return FAIL_AT(l->error, optimizer->pos, "the updates expand to more than %d nodes",
                           MOST_UPDATE_NODES);
        param->first_state = signature->states.count;
        for (int s = 0; s < param->rule->states.count; s++) add_state(l, i, param->rule->states.items[s]);
        if (!signature->train.averages) continue;
        // It moves by less than a narrow type's rounding, so --state-dtype leaves it alone.
        param->average = signature->states.count;
        add_state(l, i, (TensorSpec){WEIGHT_AVERAGE, F32, param->tensor.shape});
    }
    return true;
}

bool declare_optimizers(Lowering *l, const Json *train, const char *const *other_keys) {
    Chooser c = {l};
    return open_library(&c) && read_optimizer(&c, train, NULL, &c.own) &&
           check_keys(&c, &c.own, other_keys, "'train'") && read_groups(&c, json_get(train, "groups")) &&
           fill_spec(&c, &l->model->signature.train) && give_rules(&c);
}
