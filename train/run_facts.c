// The facts come from the user's source and not from the IR, so that they mean the same to a later tpcc.
#include "train/run_facts.h"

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

static void add_source(const Sources *sources, Arena *arena, Facts *facts) {
    const Json *main = sources->files.items[0].json;
    if (json_get(main, "nodes"))
        add_hash(arena, facts, "model/nodes", hash_json(json_get(main, "nodes")),
                 "the model's nodes have changed");
    VEC_PUSH(arena, *facts, (Fact){"model/loss", json_get_string(main, "loss")});
    for (const SourceFile *file = sources->files.items; file < END_OF(sources->files); file++) {
        const Json *modules =
            starts_with(file->name, LIBRARY_PREFIX) ? NULL : json_get(file->json, "modules");
        for (int i = 0; modules && i < modules->count; i++)
            add_hash(arena, facts, arena_format(arena, "module/%s", modules->items[i].key),
                     hash_json(&modules->items[i]),
                     arena_format(arena, "the module '%s' has changed", modules->items[i].key));
    }
}

// The batch size may change, and with it any dim that is an expression.
static void add_dims(Feeder *feeder, Arena *arena, Facts *facts) {
    const Json *dims = json_get(feeder->engine->sources.files.items[0].json, "dims");
    const char *batch = feeder->model->signature.batch_dim;
    for (int i = 0; dims && i < dims->count; i++) {
        const Json *dim = &dims->items[i];
        double value;
        if ((!batch || strcmp(dim->key, batch) != 0) &&
            (!dim->string || engine_has_flag(feeder->engine, dim->key)) &&
            dims_get(&feeder->model->dims, dim->key, &value))
            VEC_PUSH(arena, *facts,
                     (Fact){arena_format(arena, "dim/%s", dim->key), arena_format(arena, "%.15g", value)});
    }
}

bool gather_facts(Feeder *feeder, Arena *arena, Facts *facts, Error *error) {
    add_source(&feeder->engine->sources, arena, facts);
    add_dims(feeder, arena, facts);
    const Signature *signature = &feeder->model->signature;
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
