#include "engine/text_data.h"

#include <string.h>

#include "engine/paths.h"

enum { ASCII_VOCABULARY = 128, BYTE_VOCABULARY = 256 };

// The size of the table that input_ids index, or else of the logits; 0 if it has neither.
static int64_t vocabulary_of(const Model *model) {
    const Graph *graph = model->builder.graph;
    int ids = signature_find_input(&model->signature, "input_ids");
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        const Node *indices = node->op == &op_check_index ? beneath_views(node->in[0]) : NULL;
        if (indices && indices->op == &op_input && indices->attrs[SOURCE_VALUE].i == ids)
            return node->attrs[CHECK_BOUND].i;
    }
    const Node *logits = model_value(model, "logits");
    return logits ? shape_last(logits->shape) : 0;
}

static const char *find_tokenizer(const char *folder, Arena *arena) {
    static const char *const names[] = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"};
    for (int i = 0; i < COUNT_OF(names); i++)
        if (path_exists(path_join(arena, folder, names[i]))) return path_join(arena, folder, names[i]);
    return NULL;
}

// Whether it gives each letter its own byte as an id, so that tokenizing would change nothing.
static bool spells_bytes(const char *tokenizer, Arena *arena) {
    Error unreadable = {0};
    const Json *file = json_read(arena, tokenizer, &unreadable);
    const Json *vocabulary = json_get(file, "model") ? json_get(json_get(file, "model"), "vocab") : file;
    for (int letter = 'a'; letter <= 'z'; letter++) {
        const Json *id = json_get(vocabulary, (char[]){(char)letter, '\0'});
        if (!id) id = json_get(vocabulary, arena_format(arena, "<0x%02X>", letter));
        if (!id || id->number != letter) return false;
    }
    return true;
}

// The folder of the tokenizer that the weights were trained with, or NULL. One that merely lies beside a file
// of weights counts only if the model could not be of bytes.
static const char *tokenizer_folder(const Strings *weights, bool may_be_bytes, Arena *arena) {
    for (int i = 0; i < weights->count; i++) {
        const char *path = weights_path(weights->items[i]);
        if (!path_is_folder(path) && may_be_bytes) continue;
        const char *folder = path_is_folder(path) ? path : path_folder(arena, path);
        const char *tokenizer = find_tokenizer(folder, arena);
        if (tokenizer && !(may_be_bytes && spells_bytes(tokenizer, arena))) return folder;
    }
    return NULL;
}

static void advise(const char *path, const char *tokenizer, Text *advice) {
    if (ends_with(path, ".jsonl") || ends_with(path, ".json"))
        text_printf(advice,
                    "\n  for conversations, use `tpcc tune`, or run: python/make_conversations.py %s %s -o "
                    "data.safetensors",
                    tokenizer, path);
    bool has_fields = advice->length || ends_with(path, ".csv") || ends_with(path, ".tsv");
    text_printf(advice, "\n  %s: python/make_tokens.py %s %s -o tokens.npy",
                has_fields ? "for plain text, save the field that holds it as text.txt, and run" : "run",
                tokenizer, has_fields ? "text.txt" : path);
}

bool check_text_suits(const Model *model, const char *path, const Strings *weights, Sink warnings,
                      Error *error) {
    Arena scratch = {0};
    int64_t vocabulary = vocabulary_of(model);
    bool may_be_bytes = !vocabulary || (vocabulary >= ASCII_VOCABULARY && vocabulary <= BYTE_VOCABULARY);
    const char *folder = tokenizer_folder(weights, may_be_bytes, &scratch);
    Text advice = {0};
    advise(path, folder ? folder : "TOKENIZER", &advice);
    if (folder)
        error_set(error, STATUS_BAD_INPUT,
                  "%s would be read as raw bytes, but the weights take the ids of the tokenizer in %s; "
                  "tokenize it first%s",
                  path, folder, advice.data);
    else if (!may_be_bytes)
        sink_printf(warnings,
                    "%s is read as raw bytes, but the model has %" PRId64 " tokens; if it has a tokenizer,%s",
                    path, vocabulary, advice.data);
    text_free(&advice);
    arena_free(&scratch);
    return !folder;
}
