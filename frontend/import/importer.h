// From a Hugging Face config.json to the text of a model file: each family fills the blanks of its template.
#pragma once

#include "base/json.h"
#include "base/json_writer.h"
#include "base/map.h"

typedef struct Importer Importer;

typedef struct {
    const char *model_type, *template;
    const char *architectures[3];
    const char *prefix; // of every name but the head's, when the model is saved with its head
    const char *table;  // the token embedding's module, after that
    bool tied;          // unless the config says
    void (*read_config)(Importer *im);
} Family;

// What the files beside the config show.
typedef struct {
    const char *prefix;
    enum { HEAD_UNKNOWN, HEAD_ABSENT, HEAD_ALONE, HEAD_SAME, HEAD_DISTINCT } head; // against the embedding
    const Json *generation_config;                                                 // may be NULL
} CheckpointFacts;

typedef enum { LOSS_CROSS_ENTROPY, LOSS_GRPO } ImportedLoss;
extern const char *const imported_loss_names[];

const Family *find_family(const Json *config, Error *error);
MUST_USE bool import_config(const Json *config, const Family *family, const CheckpointFacts *facts,
                            ImportedLoss loss, Text *model, Sink warnings, Error *error);

// For the families.
struct Importer {
    Arena arena;
    const Json *config;
    Error *error;
    Map blanks; // the template's, by name
    Map read;   // the config's keys that have been looked at
};

extern const Family gpt2_family, llama_family, qwen2_family, opt_family;

void fill(Importer *im, const char *blank, const char *text);
// With the members of an object or list, for the template to enclose. It frees the tree.
void fill_members(Importer *im, const char *blank, JsonTree *tree);
double fill_number(Importer *im, const char *blank, double number);
// NULL for an absent or null key, and after an error.
const Json *setting_in(Importer *im, const Json *object, const char *key, JsonKind kind);
static inline const Json *setting(Importer *im, const char *key, JsonKind kind) {
    return setting_in(im, im->config, key, kind);
}
bool flag(Importer *im, const char *key, bool fallback);
// These fill the blank of the key's name.
bool copy_flag(Importer *im, const char *key, bool fallback);
double copy_number(Importer *im, const char *key, double fallback);
double copy_size(Importer *im, const char *key, double fallback);
// The token whose embedding gets no gradient from being looked up. A negative fallback stands for none.
void copy_padding(Importer *im, double vocabulary, double fallback);
void choose_activation(Importer *im, const char *key, const char *fallback);
void require_multiple(Importer *im, double whole, const char *what, double part, const char *parts);
void refuse_setting(Importer *im, const Json *value);
