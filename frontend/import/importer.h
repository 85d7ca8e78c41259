// From a Hugging Face config.json to the text of a model file, by its family's definition.
#pragma once

#include "base/json_edit.h"
#include "frontend/dims.h"
#include "frontend/import/family.h"

// What the files beside the config show.
typedef struct {
    const char *prefix;
    enum { HEAD_UNKNOWN, HEAD_ABSENT, HEAD_ALONE, HEAD_SAME, HEAD_DISTINCT } head; // against the embedding
    const Json *generation_config;                                                 // may be NULL
} CheckpointFacts;

typedef enum { LOSS_CROSS_ENTROPY, LOSS_GRPO, LOSS_SFT, LOSS_DPO } ImportedLoss;
extern const char *const imported_loss_names[];

// The head's module, beside a body that has that prefix.
const char *head_beside(const char *prefix);
MUST_USE bool import_config(const Family *family, const CheckpointFacts *facts, ImportedLoss loss,
                            Text *model, Sink warnings, Error *error);

// The rest is for this folder. After an error, its functions give harmless values.
typedef struct {
    Arena arena;
    const Family *family;
    const Json *config; // the language model's
    Error *error;
    Sink warnings;
    Map read;       // the config's keys that have been looked at
    DimScope dims;  // the model's
    int64_t refill; // the length past which a rope changes, or 0
} Importer;

static inline const Json *family_part(const Importer *im, const char *key) {
    return json_get(&im->family->definition, key);
}

// config.c
// NULL for an absent or null key.
const Json *setting_in(Importer *im, const Json *object, const char *key, JsonKind kind);
// The config's, or else the family's default, or else NULL.
const Json *setting(Importer *im, const char *key, JsonKind kind);
void refuse_setting(Importer *im, const Json *value);
// The list may be NULL.
bool lists_key(const Json *list, const char *key);
void review_unread_settings(Importer *im);

// tables.c
// Adds the family's dims to those given, and defines them all in `im->dims`.
void read_dims(Importer *im, Json *dims);
// The dims of the module Block.
Json read_layer_dims(Importer *im);
double dim_value(Importer *im, const char *name);

// rope.c: a module that takes x and positions. It may add to the model's dims.
Json rope_module(Importer *im, const Json *spec, Json *dims);

// print.c: with a line for each node.
void print_model(Text *out, const Json *model);
