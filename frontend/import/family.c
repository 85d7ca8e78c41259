#include "frontend/import/family.h"

#include <ctype.h>
#include <string.h>

#include "base/embedded.h"
#include "base/files.h"
#include "base/json_edit.h"
#include "base/map.h"

#define FOLDER "families/"

// A family's tables are merged with those that it extends, member by member. The rest replace.
typedef enum { REPLACES, MERGES, NOT_INHERITED } Inheritance;

static const struct {
    const char *key;
    JsonKind kind;
    Inheritance inheritance;
    bool required;
} parts[] = {
    {"model_type", JSON_STRING, NOT_INHERITED, true},
    {"extends", JSON_STRING, NOT_INHERITED},
    {"architectures", JSON_ARRAY, NOT_INHERITED, true},
    {"within", JSON_OBJECT, NOT_INHERITED},
    {"prefix", JSON_STRING, REPLACES, true},
    {"embedding", JSON_STRING, REPLACES, true},
    {"defaults", JSON_OBJECT, MERGES, true},
    {"ignores", JSON_ARRAY, REPLACES},
    {"quantization", JSON_STRING, REPLACES},
    {"tied_by", JSON_STRING, REPLACES},
    {"include", JSON_ARRAY, REPLACES},
    {"dims", JSON_OBJECT, MERGES, true},
    {"requires", JSON_ARRAY, REPLACES},
    {"per_layer", JSON_OBJECT, MERGES},
    {"activation", JSON_STRING, REPLACES, true},
    {"ropes", JSON_OBJECT, MERGES},
    {"modules", JSON_OBJECT, MERGES, true},
    {"nodes", JSON_ARRAY, REPLACES, true},
    {"after_head", JSON_ARRAY, REPLACES},
    {"after_loss", JSON_ARRAY, REPLACES},
    {"metrics", JSON_ARRAY, REPLACES},
    {"train", JSON_OBJECT, REPLACES, true},
};

// NULL if there is none.
static const Json *built_in(const char *model_type, Arena *arena, Error *error) {
    const EmbeddedFile *file = embedded_find(arena_format(arena, FOLDER "%s.json", model_type));
    return file ? json_parse(arena, file->name, file->contents, error) : NULL;
}

static bool refuse_type(const Json *type, Arena *arena, Error *error) {
    Strings known = {0};
    for (const EmbeddedFile *file = embedded_files; file->name; file++)
        if (starts_with(file->name, FOLDER))
            VEC_PUSH(arena, known,
                     arena_substring(arena, path_name(file->name), strcspn(path_name(file->name), ".")));
    VEC_PUSH(arena, known, NULL);
    // No near name is offered, since one that differs by a digit is another model.
    return FAIL_AT(error, type->pos,
                   "import knows the families %s, but not '%s'\n"
                   "  export the model with tpcc.from_torch, or describe its family in a file for --family",
                   phrase_words(known.items).text, type->string);
}

static bool check_parts(const Json *file, Error *error) {
    const char *keys[COUNT_OF(parts) + 1] = {0};
    for (int i = 0; i < COUNT_OF(parts); i++) keys[i] = parts[i].key;
    if (!json_expect_keys(file, keys, "a family", error)) return false;
    for (int i = 0; i < COUNT_OF(parts); i++) {
        const Json *part = json_get(file, parts[i].key);
        if (part && !json_expect(part, parts[i].kind, parts[i].key, error)) return false;
    }
    return true;
}

// Only built-in families can be extended, and those have no cycle.
static bool resolve(const Json *file, Json *whole, Arena *arena, Error *error) {
    Json base = {JSON_OBJECT};
    if (!check_parts(file, error)) return false;
    const Json *extends = json_get(file, "extends");
    if (extends) {
        const Json *parent = built_in(extends->string, arena, error);
        if (!(parent ? resolve(parent, &base, arena, error) : refuse_type(extends, arena, error)))
            return false;
    }
    *whole = (Json){JSON_OBJECT, file->pos};
    for (int i = 0; i < COUNT_OF(parts); i++) {
        const Json *own = json_get(file, parts[i].key);
        const Json *inherited = parts[i].inheritance == NOT_INHERITED ? NULL : json_get(&base, parts[i].key);
        if (!own && !inherited) {
            if (parts[i].required) return FAIL_AT(error, file->pos, "a family needs '%s'", parts[i].key);
            continue;
        }
        Json part = inherited && (!own || parts[i].inheritance == MERGES) ? *inherited : *own;
        if (inherited && parts[i].inheritance == MERGES) json_set_all(arena, &part, own);
        json_set(arena, whole, parts[i].key, part);
    }
    return true;
}

static bool is_in_name(char c) { return isalnum((unsigned char)c) || c == '_'; }

// As a whole word, in any string but a comment.
static bool mentions(const Json *value, const char *name) {
    if (value->key && !strcmp(value->key, "comment")) return false;
    for (const char *at = value->string; at && *at && (at = strstr(at, name)) && *at; at++)
        if ((at == value->string || !is_in_name(at[-1])) && !is_in_name(at[strlen(name)])) return true;
    for (int i = 0; value->items && i < value->count; i++)
        if (mentions(&value->items[i], name)) return true;
    return false;
}

// A misspelt member would replace nothing, and leave the model as its parent's.
static bool check_all_used(const Json *own, const Json *whole, Error *error) {
    static const char *const tables[] = {"dims", "per_layer", "ropes", "modules"};
    static const char *const read_by_import[] = {"V", "L", "P", "std", "pad", NULL};
    for (int t = 0; t < COUNT_OF(tables); t++) {
        const Json *table = json_get(own, tables[t]), *merged = json_get(whole, tables[t]);
        for (int i = 0; table && i < table->count; i++) {
            Suggestion near = {table->items[i].key};
            if (mentions(whole, near.wanted) || word_index(read_by_import, near.wanted) >= 0) continue;
            for (const Json *other = merged->items; other < END_OF(*merged); other++)
                if (strcmp(other->key, near.wanted) != 0) suggest(&near, other->key);
            return FAIL_AT(error, table->items[i].key_pos, "nothing in this family uses '%s'%s", near.wanted,
                           did_you_mean(&near).text);
        }
    }
    return true;
}

static const Json *definition_of(const char *model_type, const Json *own, Arena *arena, Error *error) {
    const char *own_type = json_get_string(own, "model_type");
    if (!model_type) return NULL;
    return own_type && !strcmp(own_type, model_type) ? own : built_in(model_type, arena, error);
}

// A text config may leave out its type, where its wrapper implies it.
static const Json *definition_within(const Json *config, const Json *own, Arena *arena, Error *error) {
    const Json *text = json_get(config, "text_config");
    const char *wrapper = json_get_string(config, "model_type"), *type = json_get_string(text, "model_type");
    if (!text || text->kind != JSON_OBJECT) return NULL;
    const Json *file =
        definition_of(type ? type : arena_format(arena, "%s_text", wrapper), own, arena, error);
    return json_get_string(json_get(file, "within"), wrapper) ? file : NULL;
}

bool find_family(const Json *config, const Json *own, Family *family, Arena *arena, Error *error) {
    const Json *type = json_require(config, "model_type", "a Hugging Face config", error);
    if (!type || !json_expect(type, JSON_STRING, "'model_type'", error) || (own && !check_parts(own, error)))
        return false;
    const Json *alone = definition_of(type->string, own, arena, error);
    const Json *file = alone ? alone : definition_within(config, own, arena, error);
    if (own && file != own)
        return FAIL_AT(error, own->pos, "this family's model_type is not the config's, which is '%s'",
                       type->string);
    const char *inner = json_get_string(json_get(config, "text_config"), "model_type");
    if (!file && definition_of(inner, NULL, arena, error))
        return FAIL_AT(
            error, type->pos,
            "import knows '%s', but not within '%s'\n"
            "  export the model with tpcc.from_torch, or add it to 'within' in a file for --family",
            inner, type->string);
    if (!file) return refuse_type(type, arena, error);
    *family = (Family){.config = alone ? config : json_get(config, "text_config"),
                       .wrapper = alone ? NULL : config};
    if (!resolve(file, &family->definition, arena, error) ||
        (own && !check_all_used(own, &family->definition, error)))
        return false;
    family->model_type = json_get_string(&family->definition, "model_type");
    family->embedding = json_get_string(&family->definition, "embedding");
    family->prefix = alone ? json_get_string(&family->definition, "prefix")
                           : json_get_string(json_get(file, "within"), type->string);
    return true;
}
