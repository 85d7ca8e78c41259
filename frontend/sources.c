#include "frontend/sources.h"

#include <string.h>

#include "base/embedded.h"
#include "base/files.h"
#include "base/map.h"

void sources_add(Sources *sources, const char *name, Bytes text) {
    VEC_PUSH(sources->arena, sources->files, (SourceFile){name, text, NULL});
}

static const Json *parsed(Sources *sources, int index, Error *error) {
    SourceFile *file = &sources->files.items[index];
    if (!file->json) file->json = json_parse(sources->arena, file->name, file->text, error);
    return file->json;
}

const Json *sources_main(Sources *sources, Error *error) { return parsed(sources, 0, error); }

// Leading dots are folded away, so that two spellings of one file are included once.
static const char *relative_path(Arena *arena, const char *includer, const char *path) {
    const char *folder = path_folder(arena, includer);
    for (;;) {
        if (starts_with(path, "./")) {
            path += 2;
        } else if (starts_with(path, "../") && !ends_with(folder, ".")) {
            path += 3;
            folder = path_folder(arena, folder);
        } else {
            return path_join(arena, folder, path);
        }
    }
}

static bool read_library(const Json *entry, const char *name, Bytes *text, Error *error) {
    const EmbeddedFile *file = embedded_find(name);
    if (file) {
        *text = file->contents;
        return true;
    }
    error_set_at(error, entry->pos, "the standard library has no '%s'; it has", entry->string);
    for (file = embedded_files; file->name; file++)
        if (starts_with(file->name, LIBRARY_PREFIX))
            error_append(error, " '%.*s'", (int)(strlen(file->name) - strlen(".json")), file->name);
    return false;
}

static bool read_included(Arena *arena, const Json *entry, const char *path, Bytes *text, Error *error) {
    Error cause = {0};
    return read_file(arena, path, text, &cause) || FAIL_AT(error, entry->pos, "%s", cause.message);
}

const Json *sources_include(Sources *sources, const Json *entry, Error *error) {
    if (!json_expect(entry, JSON_STRING, "an include", error)) return NULL;
    Arena *arena = sources->arena;
    bool library = starts_with(entry->string, LIBRARY_PREFIX) && !ends_with(entry->string, ".json");
    const char *name = library ? arena_format(arena, "%s.json", entry->string)
                               : relative_path(arena, entry->pos.file, entry->string);
    for (int i = 0; i < sources->files.count; i++)
        if (!strcmp(sources->files.items[i].name, name)) return parsed(sources, i, error);
    Bytes text;
    if (!(library ? read_library(entry, name, &text, error)
                  : read_included(arena, entry, name, &text, error)))
        return NULL;
    sources_add(sources, name, text);
    return parsed(sources, sources->files.count - 1, error);
}

bool check_format_version(const Json *file, Error *error) {
    if (!json_expect(file, JSON_OBJECT, "a model file", error)) return false;
    const Json *version = json_get(file, "tpcc");
    if (!version && json_get(file, "model_type"))
        return FAIL_AT(error, file->pos,
                       "this is a Hugging Face config; `tpcc import` turns its folder into a model file");
    if (!version && json_get(file, "class_name"))
        return FAIL_AT(error, file->pos, "this is a Keras model; `tpcc import` turns it into a model file");
    if (!version)
        return FAIL_AT(error, file->pos, "a model file needs the key \"tpcc\": %d, its format version",
                       MODEL_FORMAT_VERSION);
    if (!json_expect(version, JSON_NUMBER, "the format version", error)) return false;
    return version->number == MODEL_FORMAT_VERSION ||
           FAIL_AT(error, version->pos, "the file has format version %g, but this tpcc reads version %d",
                   version->number, MODEL_FORMAT_VERSION);
}
