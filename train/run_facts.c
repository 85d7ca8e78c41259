// The facts come from the user's source and not from the IR, so that they mean the same to a later tpcc.
#include "train/run_facts.h"

#include <ctype.h>
#include <string.h>

#include "base/hash.h"

// Blind to layout, comments and the order of keys.
static uint64_t hash_json(const Json *json) {
    uint64_t hash = json->string ? hash_string(json->string) : 0;
    if (json->kind == JSON_NUMBER || json->kind == JSON_BOOL) memcpy(&hash, &json->number, sizeof hash);
    for (const Json *item = json->items; item < END_OF(*json); item++) {
        if (!item->key)
            hash = hash_combine(hash, hash_json(item));
        else if (strcmp(item->key, "comment") != 0)
            hash += hash_combine(hash_string(item->key), hash_json(item));
    }
    return hash;
}

static void add_hash(Arena *arena, Facts *facts, const char *key, uint64_t hash, const char *what) {
    VEC_PUSH(arena, *facts, (Fact){key, arena_format(arena, "%" PRIx64, hash), what});
}

// The first release wrote other nodes for the same config. A run that it began goes on after a fresh import,
// and is then held only to the dims, which have the config's values.
static void add_graph(const Json *main, const Json *part, Fact fact, Arena *arena, Facts *facts) {
    fact.value = arena_format(arena, "%" PRIx64, hash_json(part));
    if (json_get(main, "family")) fact.former_key = NULL;
    VEC_PUSH(arena, *facts, fact);
}

static void add_source(const Sources *sources, Arena *arena, Facts *facts) {
    const Json *main = sources->files.items[0].json;
    if (json_get(main, "nodes"))
        add_graph(
            main, json_get(main, "nodes"),
            (Fact){"graph/nodes", .what = "the model's nodes have changed", .former_key = "model/nodes"},
            arena, facts);
    if (json_get_string(main, "loss"))
        VEC_PUSH(arena, *facts, (Fact){"model/loss", json_get_string(main, "loss")});
    for (const SourceFile *file = sources->files.items; file < END_OF(sources->files); file++) {
        const Json *modules =
            starts_with(file->name, LIBRARY_PREFIX) ? NULL : json_get(file->json, "modules");
        for (int i = 0; modules && i < modules->count; i++) {
            const char *name = modules->items[i].key;
            Fact fact = {arena_format(arena, "graph/module/%s", name),
                         .what = arena_format(arena, "the module '%s' has changed", name),
                         .former_key = arena_format(arena, "module/%s", name)};
            add_graph(main, &modules->items[i], fact, arena, facts);
        }
    }
}

static bool is_name_character(char c) { return isalnum((unsigned char)c) || c == '_'; }

static bool mentions_any(const char *expression, const Strings *names) {
    for (int i = 0; i < names->count; i++)
        for (const char *at = expression; (at = strstr(at, names->items[i])); at++)
            if ((at == expression || !is_name_character(at[-1])) &&
                !is_name_character(at[strlen(names->items[i])]))
                return true;
    return false;
}

// The `varying` dims may change, and with them any dim that is worked out from one.
static void add_dims(const Engine *engine, Model *model, Strings varying, Arena *arena, Facts *facts) {
    const Json *dims = json_get(engine->sources.files.items[0].json, "dims");
    if (!dims) return;
    for (int known = 0; known < varying.count;) {
        known = varying.count;
        for (const Json *dim = dims->items; dim < END_OF(*dims); dim++)
            if (dim->string && strings_find(&varying, dim->key) < 0 && !engine_sets_dim(engine, dim->key) &&
                mentions_any(dim->string, &varying))
                VEC_PUSH(arena, varying, dim->key);
    }
    for (const Json *dim = dims->items; dim < END_OF(*dims); dim++) {
        double value;
        if (strings_find(&varying, dim->key) < 0 && dims_get(&model->dims, dim->key, &value))
            VEC_PUSH(arena, *facts,
                     (Fact){arena_format(arena, "dim/%s", dim->key), arena_format(arena, "%.15g", value)});
    }
}

static void add_flags(const How *how, Arena *arena, Facts *facts) {
    for (const Flag *flag = all_flags; flag->name; flag++) {
        if (!(flag->traits & OF_RUN)) continue;
        Strings values = how_values(how, flag, arena);
        Text value = {0};
        for (int i = 0; i < values.count; i++) text_printf(&value, "%s%s", i ? " " : "", values.items[i]);
        if (!values.count) text_put(&value, "not given");
        VEC_PUSH(arena, *facts,
                 (Fact){arena_format(arena, "flag/%s", flag->name), text_finish(&value, arena).data});
    }
}

static Strings batch_dims(const Signature *signature, Arena *arena) {
    Strings dims = {0};
    if (signature->batch_dim) VEC_PUSH(arena, dims, signature->batch_dim);
    return dims;
}

void gather_model_facts(const Engine *engine, Arena *arena, Facts *facts) {
    const Signature *signature = &engine->resident->signature;
    Strings varying = batch_dims(signature, arena);
    for (const InputSpec *input = signature->inputs.items; input < END_OF(signature->inputs); input++) {
        if (input->sets_dim) VEC_PUSH(arena, varying, input->sets_dim);
        for (int axis = 0; axis < input->tensor.shape.rank; axis++)
            if (input->axis_dims[axis]) VEC_PUSH(arena, varying, input->axis_dims[axis]);
    }
    add_source(&engine->sources, arena, facts);
    add_flags(&engine->how, arena, facts);
    add_dims(engine, engine->resident, varying, arena, facts);
}

bool gather_facts(const Batches *batches, Arena *arena, Facts *facts, Error *error) {
    if (batches->maker.make) {
        gather_model_facts(batches->engine, arena, facts);
        return true;
    }
    const Feeder *feeder = &batches->feeder;
    const Signature *signature = &feeder->model->signature;
    add_source(&feeder->engine->sources, arena, facts);
    add_flags(&feeder->engine->how, arena, facts);
    add_dims(feeder->engine, feeder->model, batch_dims(signature, arena), arena, facts);
    for (int i = 0; i < signature->inputs.count; i++) {
        const char *name = signature->inputs.items[i].tensor.name;
        uint32_t sum;
        if (!feeder->data.columns[i].tensor) continue;
        if (!dataset_checksum(&feeder->data, i, &sum, error)) return false;
        add_hash(arena, facts, arena_format(arena, "data/%s", name), sum,
                 arena_format(arena, "the data has other values for '%s'", name));
    }
    return true;
}
