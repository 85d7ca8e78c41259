#include "runtime/hugging_face_files.h"

#include <string.h>

#include "base/encoding.h"
#include "runtime/base_weights.h"

#define CONFIG "config.json"
#define WEIGHTS "model.safetensors"

// transformers would pass over adapters, and draw a base that was left out at random. So the config sends it
// to a file that does not exist, whose name it shows in its error.
#define WEIGHTS_KEY "\"transformers_weights\""
#define MERGE_FIRST "these-weights-have-LoRA-adapters--run-tpcc-merge-first.safetensors"

static const char *const names[] = {CONFIG,
                                    "generation_config.json",
                                    "tokenizer.json",
                                    "tokenizer_config.json",
                                    "tokenizer.model",
                                    "vocab.json",
                                    "merges.txt",
                                    "special_tokens_map.json",
                                    "added_tokens.json",
                                    "chat_template.jinja"};

static const char *folder_of(const char *source, Arena *arena) {
    const char *around = path_folder(arena, source);
    bool in_run = starts_with(path_name(source), "checkpoint") && !path_is_folder(source) &&
                  path_exists(path_join(arena, around, WEIGHTS));
    return in_run ? around : source;
}

bool read_hugging_face_files(const Strings *sources, Arena *arena, HuggingFaceFiles *files, Error *error) {
    *files = (HuggingFaceFiles){0};
    for (int source = 0; source < sources->count && !files->count; source++) {
        const char *folder = folder_of(sources->items[source], arena);
        if (!path_exists(path_join(arena, folder, CONFIG))) continue;
        for (int i = 0; i < COUNT_OF(names); i++) {
            HuggingFaceFile file = {names[i], path_join(arena, folder, names[i])};
            if (!path_exists(file.path)) continue;
            if (!read_file(arena, file.path, &file.contents, error)) return false;
            VEC_PUSH(arena, *files, file);
        }
    }
    return true;
}

// The config is edited as text: printed anew, its 1.0 would become 1, which transformers tells apart.
static const char *replaced(const char *text, const char *start, const char *end, const char *with,
                            Arena *arena) {
    return arena_format(arena, "%.*s%s%s", (int)(start - text), text, with, end);
}

// transformers loads weights in the type that the config names, so an old half type there would round ours.
static const char *with_f32_dtype(const char *config, Arena *arena) {
    static const char *const stale[] = {"dtype\": \"float16", "dtype\": \"bfloat16"};
    for (int i = 0; i < COUNT_OF(stale); i++)
        for (const char *at; (at = strstr(config, stale[i]));)
            config = replaced(config, at, at + strlen(stale[i]), "dtype\": \"float32", arena);
    return config;
}

static const char *without_weights_key(const char *config, Arena *arena) {
    const char *key = strstr(config, WEIGHTS_KEY), *end = key ? strpbrk(key, ",}") : NULL;
    if (!end) return config;
    const char *before = key;
    while (before > config && *before != ',' && *before != '{') before--;
    if (*end == ',') return replaced(config, before + 1, end + 1, "", arena);
    return replaced(config, before + (*before == '{'), end, "", arena);
}

// What is saved is never quantised. The config has its model_type too, so a comma is before or after this.
static const char *without_quantization(const char *config, Arena *arena) {
    const char *key = strstr(config, "\"quantization_config\""), *end = key ? strpbrk(key, "{,}") : NULL;
    if (!end || *end != '{') return config;
    for (int depth = 1; depth && *++end;) depth += (*end == '{') - (*end == '}');
    if (!*end) return config;
    end += 1 + strspn(end + 1, " \t\r\n");
    if (*end == ',') return replaced(config, key, end + 1 + strspn(end + 1, " \t\r\n"), "", arena);
    while (key > config && *key != ',') key--;
    return replaced(config, key, end, "\n", arena);
}

static const char *with_weights_key(const char *config, Arena *arena) {
    const char *brace = strchr(config, '{');
    if (!brace || !strchr(brace, '"')) return config;
    return replaced(config, brace + 1, brace + 1, "\n  " WEIGHTS_KEY ": \"" MERGE_FIRST "\",", arena);
}

static bool holds_adapters(const char *folder, Arena *arena) {
    TensorFile file;
    bool found = false;
    if (tensor_file_open(&file, path_join(arena, folder, WEIGHTS), AS_TENSORS, &(Error){0}) && file.metadata)
        for (const Json *note = file.metadata->items; note < END_OF(*file.metadata); note++)
            found |= note->key && (starts_with(note->key, "lora/") || starts_with(note->key, "base/"));
    tensor_file_close(&file);
    return found;
}

static bool write_config(Bytes raw, const char *folder, Arena *arena, Error *error) {
    const char *path = path_join(arena, folder, CONFIG);
    Bytes text;
    if (!decode_text(arena, path, raw, &text, error)) return false;
    const char *config =
        without_weights_key(without_quantization(with_f32_dtype(text.data, arena), arena), arena);
    if (holds_adapters(folder, arena)) config = with_weights_key(config, arena);
    return write_file(path, (Bytes){config, strlen(config)}, error);
}

// One that was in the folder already speaks for the new weights too.
static bool update_config(const char *folder, Arena *arena, Error *error) {
    Bytes config;
    if (!read_file(arena, path_join(arena, folder, CONFIG), &config, &(Error){0}) ||
        !strstr(config.data, "\"model_type\""))
        return true;
    bool is_marked = strstr(config.data, MERGE_FIRST);
    return is_marked == holds_adapters(folder, arena) || write_config(config, folder, arena, error);
}

bool write_hugging_face_files(const HuggingFaceFiles *files, const char *folder, Error *error) {
    Arena scratch = {0};
    bool ok = files->count || update_config(folder, &scratch, error);
    for (const HuggingFaceFile *file = files->items; ok && file < END_OF(*files); file++)
        ok = strcmp(file->name, CONFIG) != 0
                 ? write_file(path_join(&scratch, folder, file->name), file->contents, error)
                 : write_config(file->contents, folder, &scratch, error);
    arena_free(&scratch);
    return ok;
}

bool copy_hugging_face_files(const Strings *sources, const char *folder, Error *error) {
    Arena scratch = {0};
    HuggingFaceFiles files;
    bool ok = read_hugging_face_files(sources, &scratch, &files, error) &&
              write_hugging_face_files(&files, folder, error);
    arena_free(&scratch);
    return ok;
}

HuggingFaceFiles files_noted_in(const char *data_path, Arena *arena) {
    static const char *const noted[] = {"chat_template.jinja", "generation_config.json"};
    HuggingFaceFiles files = {0};
    if (!data_path || path_is_folder(data_path)) return files;
    TensorFile data;
    bool opened = tensor_file_open(&data, data_path, AS_SHARD, &(Error){0});
    for (int i = 0; opened && i < COUNT_OF(noted); i++) {
        const char *text = json_get_string(data.metadata, arena_format(&data.arena, "file/%s", noted[i]));
        if (text)
            VEC_PUSH(arena, files,
                     (HuggingFaceFile){noted[i], .contents = {arena_string(arena, text), strlen(text)}});
    }
    tensor_file_close(&data);
    return files;
}

// A stored copy of a tied head would be out of date.
static bool is_of_other_tower(const StoredTensor *tensor, const Signature *signature) {
    return !strstr(tensor->name, "language_model.") && !strstr(tensor->name, "lm_head.") &&
           tensor->kind != STORED_UNSUPPORTED && signature_find_param(signature, tensor->name) < 0;
}

// A source that cannot be read any longer must not keep the trained weights from being saved.
StoredTensors find_other_towers(const Strings *sources, const Signature *signature, TensorFile *file) {
    Arena scratch = {0};
    Error ignored = {0};
    HuggingFaceFiles files;
    StoredTensors towers = {0};
    *file = (TensorFile){0};
    bool is_multimodal = read_hugging_face_files(sources, &scratch, &files, &ignored) && files.count &&
                         json_get(json_read(&scratch, files.items[0].path, &ignored), "text_config");
    if (is_multimodal &&
        tensor_file_open(file, path_folder(&scratch, files.items[0].path), AS_TENSORS, &ignored) &&
        attach_base(file, "", sources, &ignored))
        for (int i = 0; i < file->tensors.count; i++)
            if (is_of_other_tower(file->tensors.items[i], signature))
                VEC_PUSH(&file->arena, towers, *file->tensors.items[i]);
    arena_free(&scratch);
    return towers;
}
