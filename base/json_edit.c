#include "base/json_edit.h"

// Other values may share the members, so they are never changed where they lie.
static void put_member(Arena *arena, Json *parent, int place, Json value) {
    Json *items = NEW_ARRAY(arena, Json, parent->count + 1);
    for (int i = 0; i < parent->count; i++) items[i] = parent->items[i];
    items[place] = value;
    parent->items = items;
    parent->count += place == parent->count;
}

void json_set(Arena *arena, Json *object, const char *key, Json value) {
    const Json *known = json_get(object, key);
    value.key = key;
    put_member(arena, object, known ? (int)(known - object->items) : object->count, value);
}

void json_set_all(Arena *arena, Json *object, const Json *other) {
    for (int i = 0; other && i < other->count; i++)
        json_set(arena, object, other->items[i].key, other->items[i]);
}

void json_append(Arena *arena, Json *list, Json value) {
    value.key = NULL;
    put_member(arena, list, list->count, value);
}

void json_append_all(Arena *arena, Json *list, const Json *other) {
    for (int i = 0; other && i < other->count; i++) json_append(arena, list, other->items[i]);
}

Json json_from_tree(Arena *arena, JsonTree *tree) {
    Text text = {0};
    json_print_compact(&text, tree);
    json_free(tree);
    const Json *value = json_parse(arena, "", text_finish(&text, arena), &(Error){0});
    INVARIANT(value);
    return *value;
}

void json_add_value(JsonTree *parent, const char *key, const Json *value) {
    switch (value->kind) {
    case JSON_NULL: json_add_null(parent, key); break;
    case JSON_BOOL: json_add_bool(parent, key, value->number != 0); break;
    case JSON_NUMBER: json_add_double(parent, key, value->number); break;
    case JSON_STRING: json_add_string(parent, key, value->string); break;
    default: {
        JsonTree *copy =
            value->kind == JSON_ARRAY ? json_add_list(parent, key) : json_add_object(parent, key);
        for (int i = 0; i < value->count; i++) json_add_value(copy, value->items[i].key, &value->items[i]);
    }
    }
}
