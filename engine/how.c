#include "engine/how.h"

#include <string.h>

static size_t offset_in_how(const Flag *flag) { return flag->offset - offsetof(Arguments, engine.how); }

static const void *field_of(const How *how, const Flag *flag) {
    return (const char *)how + offset_in_how(flag);
}

static const Flag *find_how_flag(const char *name) {
    for (const Flag *flag = all_flags; flag->name; flag++)
        if (flag->is_how && !strcmp(flag->name, name)) return flag;
    return NULL;
}

// NULL if it was not given.
static const char *single_value(const Flag *flag, const void *field, Arena *arena) {
    switch (flag->kind) {
    case FLAG_SWITCH: return *(const bool *)field ? "1" : NULL;
    case FLAG_TEXT:
    case FLAG_WORD: return *(const char *const *)field;
    case FLAG_POSITIVE:
    case FLAG_SIZE: {
        int64_t count = *(const int64_t *)field;
        return count ? arena_format(arena, "%" PRId64, count) : NULL;
    }
    case FLAG_SHARE:
    case FLAG_POSITIVE_NUMBER: {
        double number = *(const double *)field;
        return number != 0 ? arena_string(arena, phrase_double(number).text) : NULL;
    }
    default: invariant_broken(__FILE__, __LINE__, "a HOW flag's kind lets zero mean that it was not given");
    }
}

Strings how_values(const How *how, const Flag *flag, Arena *arena) {
    const void *field = field_of(how, flag);
    if (flag->kind == FLAG_TEXTS) return *(const Strings *)field;
    Strings values = {0};
    const char *value = single_value(flag, field, arena);
    if (value) VEC_PUSH(arena, values, value);
    return values;
}

void describe_how(const How *how, Text *out) {
    Arena scratch = {0};
    for (const Flag *flag = all_flags; flag->name; flag++) {
        if (!flag->is_how) continue;
        Strings values = how_values(how, flag, &scratch);
        for (int i = 0; i < values.count; i++) {
            bool is_repeat = strings_find(&values, values.items[i]) < i;
            if (!is_repeat) text_printf(out, " %s=%s", flag->name, values.items[i]);
        }
    }
    arena_free(&scratch);
}

double how_ranks(const How *how) {
    double ranks = 1;
    bool given = false;
    for (const Flag *flag = all_flags; flag->name; flag++) {
        if (!(flag->traits & MULTIPLIES_RANKS)) continue;
        int64_t factor = *(const int64_t *)field_of(how, flag);
        ranks *= (double)max64(factor, 1);
        given |= factor > 0;
    }
    return given ? ranks : 0;
}

static void add_entry(Plan *plan, const char *name, const char *value) {
    PlanEntry entry = {arena_string(&plan->arena, name), {arena_string(&plan->arena, value), strlen(value)}};
    VEC_PUSH(&plan->arena, plan->flags, entry);
}

void keep_how(Plan *plan, const How *how) {
    for (const Flag *flag = all_flags; flag->name; flag++) {
        if (!flag->is_how) continue;
        Strings values = how_values(how, flag, &plan->arena);
        for (int i = 0; i < values.count; i++) add_entry(plan, flag->name, values.items[i]);
    }
}

void keep_dims(Plan *plan, const DimSettings *dims) {
    for (int i = 0; i < dims->count; i++) add_entry(plan, dims->items[i].name, dims->items[i].value);
}

void inherit_how(Plan *plan, const Plan *owners) {
    for (const PlanEntry *entry = owners->flags.items; entry < END_OF(owners->flags); entry++) {
        const Flag *flag = find_how_flag(entry->name);
        if (flag && flag->traits & OF_WEIGHTS) add_entry(plan, entry->name, entry->contents.data);
    }
}

static bool is_none(const char *word) { return word && !strcmp(word, "none"); }

// Flags that mean the same come out the same, so that they find the same programs in a plan.
static bool settle_defaults(How *how, Error *error) {
    enum { DEFAULT_LORA_RANK = 8 };
    if (is_none(how->autocast)) how->autocast = NULL;
    if (is_none(how->quantize)) how->quantize = NULL;
    if (how->attention && !strcmp(how->attention, "repeatable")) how->attention = NULL;
    if (is_none(how->recompute) && !how->memory_limit) how->recompute = NULL;
    if (!how->lora.count)
        return (!how->lora_rank && how->lora_alpha == 0) ||
               FAIL(error, "--lora-rank and --lora-alpha need --lora");
    if (!how->lora_rank) how->lora_rank = DEFAULT_LORA_RANK;
    if (how->lora_alpha == 0) how->lora_alpha = 2 * (double)how->lora_rank;
    return true;
}

bool read_how(Plan *plan, How *how, DimSettings *dims, Error *error) {
    *how = (How){0};
    *dims = (DimSettings){0};
    for (const PlanEntry *entry = plan->flags.items; entry < END_OF(plan->flags); entry++) {
        const char *value = entry->contents.data;
        if (!starts_with(entry->name, "--")) {
            VEC_PUSH(&plan->arena, *dims, (DimSetting){entry->name, value});
            continue;
        }
        const Flag *flag = find_how_flag(entry->name);
        if (!flag)
            return FAIL(error, "the plan was compiled with %s, which this tpcc does not have", entry->name);
        if (!parse_flag(flag, value, (char *)how + offset_in_how(flag), &plan->arena, error)) return false;
    }
    return settle_defaults(how, error);
}

Precision precision_of(const How *how) {
    bool fp8 = how->autocast && !strcmp(how->autocast, "fp8");
    return (Precision){.autocast = fp8 ? BF16 : float_named(how->autocast),
                       .params = float_named(how->param_dtype),
                       .state = float_named(how->state_dtype),
                       .frozen = float_named(how->quantize),
                       .fp8 = fp8};
}

Mesh mesh_of(const How *how) {
    return (Mesh){.tp = (int)how->tp,
                  .fsdp = (int)how->fsdp,
                  .dp = (int)how->dp,
                  .ep = (int)min64(how->ep, INT32_MAX),
                  .cp = (int)how->cp,
                  .pp = (int)how->pp};
}
