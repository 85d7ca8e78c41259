// Puts a model together: its family's body, a head and a loss.
#include "frontend/import/importer.h"

#include <string.h>

#include "base/embedded.h"

const char *const imported_loss_names[] = {"cross-entropy", "grpo", "sft", "dpo", NULL};

static Json parsed(Importer *im, const char *name, Bytes text) {
    const Json *value = json_parse(&im->arena, name, text, &(Error){0});
    INVARIANT(value);
    return *value;
}

// Its apostrophes stand for quotes.
static Json written(Importer *im, const char *text) {
    char *quoted = arena_format(&im->arena, "%s", text);
    for (char *c = quoted; *c; c++)
        if (*c == '\'') *c = '"';
    return parsed(im, "import", (Bytes){quoted, strlen(quoted)});
}

static Json loss_file(Importer *im, const char *name) {
    const EmbeddedFile *file = embedded_find(arena_format(&im->arena, "losses/%s.json", name));
    return parsed(im, file->name, file->contents);
}

// The wrapper's setting counts before the language model's.
static const Json *outermost(Importer *im, const char *key, JsonKind kind) {
    const Json *outer = setting_in(im, im->family->wrapper, key, kind), *inner = setting(im, key, kind);
    return outer ? outer : inner;
}

// Refuses an architecture that the family does not list.
static bool is_classifier(Importer *im) {
    const Json *listed = outermost(im, "architectures", JSON_ARRAY),
               *known = family_part(im, "architectures");
    if (!listed || !listed->count || !json_expect(listed->items, JSON_STRING, "an architecture", im->error))
        return false;
    const char *name = listed->items->string;
    bool is_known = im->family->wrapper && ends_with(name, "ForConditionalGeneration");
    Strings names = {0};
    for (const Json *own = known->items; own < END_OF(*known); own++)
        if (json_expect(own, JSON_STRING, "an architecture", im->error))
            VEC_PUSH(&im->arena, names, own->string);
    is_known |= strings_find(&names, name) >= 0;
    VEC_PUSH(&im->arena, names, NULL);
    if (!is_known && !im->error->status)
        error_set_at(im->error, listed->items->pos, "for import, the architecture must be %s, not '%s'",
                     names.count > 1 ? phrase_words(names.items).text : "left out", name);
    return ends_with(name, "ForSequenceClassification");
}

static Json classifier_task(Importer *im) {
    const Json *labels = outermost(im, "id2label", JSON_OBJECT),
               *counted = outermost(im, "num_labels", JSON_NUMBER),
               *named = outermost(im, "problem_type", JSON_STRING);
    static const char *const problems[] = {"single_label_classification", "multi_label_classification",
                                           "regression", NULL};
    enum { SINGLE_LABEL, MULTI_LABEL, REGRESSION };
    double classes = labels ? labels->count : counted ? counted->number : 2;
    int problem = classes == 1 ? REGRESSION : SINGLE_LABEL;
    Json task = loss_file(im, "classifier"), dims = *json_get(&task, "dims"),
         inputs = *json_get(&task, "inputs");
    if (named && !json_expect_word(named, problems, "'problem_type'", &problem, im->error)) return task;
    const Json *rest =
        json_get(json_get(&task, "problems"),
                 problem == REGRESSION && classes == 1 ? "regression of one number" : problems[problem]);
    json_set(&im->arena, &dims, "C", json_number(classes));
    json_set_all(&im->arena, &inputs, json_get(rest, "inputs"));
    json_set(&im->arena, &task, "dims", dims);
    json_set(&im->arena, &task, "inputs", inputs);
    json_set(&im->arena, &task, "nodes", *json_get(rest, "nodes"));
    return task;
}

static Json activation_module(Importer *im) {
    static const char *const names[] = {"gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu", "relu", "silu",
                                        "swish",    "tanh",      "sigmoid",           NULL};
    static const char *const ops[] = {"gelu", "gelu", "gelu", "gelu",   "relu",
                                      "silu", "silu", "tanh", "sigmoid"};
    enum { TANH_FORMS = 3 };
    const Json *key = family_part(im, "activation"), *value = setting(im, key->string, JSON_STRING);
    Json module = written(im, "{'inputs': ['x'], 'nodes': [], 'outputs': ['y']}"), nodes = {JSON_ARRAY};
    Json node = written(im, "{'out': 'y', 'op': '', 'in': ['x']}");
    int index;
    if (!value) error_set_at(im->error, key->pos, "'defaults' has no '%s'", key->string);
    if (!value ||
        !json_expect_word(value, names, arena_format(&im->arena, "'%s'", key->string), &index, im->error))
        return module;
    json_set(&im->arena, &node, "op", json_string(ops[index]));
    if (index < TANH_FORMS) json_set(&im->arena, &node, "approximate", json_string("tanh"));
    json_append(&im->arena, &nodes, node);
    json_set(&im->arena, &module, "nodes", nodes);
    return module;
}

static Json all_modules(Importer *im, Json *dims) {
    const Json *ropes = family_part(im, "ropes"), *block = json_get(family_part(im, "modules"), "Block");
    Json modules = {JSON_OBJECT}, layer_dims = read_layer_dims(im);
    json_set(&im->arena, &modules, "Activation", activation_module(im));
    for (int i = 0; ropes && i < ropes->count; i++)
        json_set(&im->arena, &modules, ropes->items[i].key, rope_module(im, &ropes->items[i], dims));
    json_set_all(&im->arena, &modules, family_part(im, "modules"));
    if (!block || !layer_dims.count || !json_expect(block, JSON_OBJECT, "a module", im->error))
        return modules;
    Json with_dims = {JSON_OBJECT};
    json_set(&im->arena, &with_dims, "dims", layer_dims);
    json_set_all(&im->arena, &with_dims, block);
    json_set(&im->arena, &modules, "Block", with_dims);
    return modules;
}

const char *head_beside(const char *prefix) {
    return strcmp(prefix, "language_model.model.") ? "lm_head" : "language_model.lm_head";
}

static bool is_tied(Importer *im, const CheckpointFacts *facts) {
    const Json *own_key = family_part(im, "tied_by"),
               *flag = own_key ? setting(im, own_key->string, JSON_BOOL) : NULL;
    if (!flag) flag = outermost(im, "tie_word_embeddings", JSON_BOOL);
    bool tied = flag && flag->number != 0;
    // Each multimodal type has a default of its own, or heeds either flag, so there the checkpoint decides.
    const Json *outer = json_get(im->family->wrapper, "tie_word_embeddings"),
               *inner = setting(im, "tie_word_embeddings", JSON_BOOL);
    if (im->family->wrapper && (!outer || (inner && inner->number != 0)))
        tied = facts->head == HEAD_ABSENT || (tied && (outer || facts->head != HEAD_DISTINCT));
    if (facts->head == (tied ? HEAD_DISTINCT : HEAD_ABSENT))
        error_set_at(im->error, im->config->pos,
                     "tie_word_embeddings is %s, but the checkpoint has %s; correct the config",
                     tied ? "true" : "false",
                     tied ? "an lm_head.weight that differs from the embedding" : "no lm_head.weight");
    return tied;
}

// Gives the body's names their prefix, and the embedding that name.
static void add_body(Importer *im, Json *nodes, const char *prefix, const char *embedding) {
    const Json *body = family_part(im, "nodes");
    for (int i = 0; i < body->count; i++) {
        Json node = body->items[i];
        const char *name = json_get_string(&node, "name");
        if (name) {
            const char *full = arena_format(&im->arena, "%s%s", prefix, name);
            if (!*name && *full)
                full = arena_substring(&im->arena, full, strlen(full) - 1); // without its dot
            json_set(&im->arena, &node, "name",
                     json_string(strcmp(name, im->family->embedding) ? full : embedding));
        }
        json_append(&im->arena, nodes, node);
    }
}

static Json language_head(Importer *im, const char *tied_to, const char *name) {
    Json operands = written(im, "['x']");
    Json node = tied_to ? written(im, "{'out': 'logits', 'op': 'linear'}")
                        : written(im, "{'out': 'logits', 'op': 'Linear', 'name': '', 'in': [], 'Out': 'V', "
                                      "'bias': false, 'std': 'std'}");
    if (tied_to)
        json_append(&im->arena, &operands, json_string(arena_format(&im->arena, "%s.weight", tied_to)));
    else
        json_set(&im->arena, &node, "name", json_string(name));
    json_set(&im->arena, &node, "in", operands);
    return node;
}

static Json all_nodes(Importer *im, const Json *task, const CheckpointFacts *facts) {
    Arena *arena = &im->arena;
    const Json *own_head = json_get(task, "head");
    bool tied = !own_head && is_tied(im, facts);
    const char *head = head_beside(facts->prefix);
    const char *embedding = tied && facts->head == HEAD_ALONE
                                ? head
                                : arena_format(arena, "%s%s", facts->prefix, im->family->embedding);
    Json nodes = *json_get(task, "first_nodes");
    add_body(im, &nodes, facts->prefix, embedding);
    json_append_all(arena, &nodes, json_get(task, "before_head"));
    if (!own_head) json_append(arena, &nodes, language_head(im, tied ? embedding : NULL, head));
    json_append_all(arena, &nodes, own_head ? own_head : family_part(im, "after_head"));
    json_append_all(arena, &nodes, json_get(task, "nodes"));
    json_append_all(arena, &nodes, family_part(im, "after_loss"));
    return nodes;
}

static Json generation_settings(Importer *im, const CheckpointFacts *facts) {
    const Json *stop = json_get(facts->generation_config, "eos_token_id");
    if (!stop) stop = json_get(im->family->wrapper, "eos_token_id");
    if (!stop) stop = json_get(im->config, "eos_token_id");
    bool several = stop && stop->kind == JSON_ARRAY;
    JsonTree *settings = json_new_object(), *list = json_add_list(settings, "stop");
    for (int i = 0; stop && i < (several ? stop->count : 1); i++) {
        int64_t token;
        if (json_count(several ? &stop->items[i] : stop, &token) && token <= INT32_MAX)
            json_add_integer(list, NULL, token);
    }
    if (im->refill) json_add_integer(settings, "refill", im->refill);
    return json_from_tree(&im->arena, settings);
}

static Json assemble(Importer *im, const Json *task, const CheckpointFacts *facts) {
    Arena *arena = &im->arena;
    Json model = written(im, "{'tpcc': 1}"), includes = written(im, "['std/nn', 'std/masks']"),
         dims = *json_get(task, "dims");
    json_append_all(arena, &includes, json_get(task, "include"));
    json_append_all(arena, &includes, family_part(im, "include"));
    read_dims(im, &dims);
    Json modules = all_modules(im, &dims), metrics = {JSON_ARRAY};
    json_append_all(arena, &metrics, json_get(task, "metrics"));
    json_append_all(arena, &metrics, family_part(im, "metrics"));
    json_set(arena, &model, "name", json_string(im->family->model_type));
    json_set(arena, &model, "family", json_string(im->family->model_type));
    json_set(arena, &model, "comment",
             json_string("Imported from a Hugging Face config. -D dropout=0 turns all dropout off."));
    json_set(arena, &model, "include", includes);
    json_set(arena, &model, "dims", dims);
    json_set(arena, &model, "batch", json_string("B"));
    json_set(arena, &model, "inputs", *json_get(task, "inputs"));
    json_set(arena, &model, "modules", modules);
    if (!im->error->status) review_unread_settings(im);
    json_set(arena, &model, "nodes", all_nodes(im, task, facts));
    json_set(arena, &model, "outputs", *json_get(task, "outputs"));
    json_set(arena, &model, "loss", json_string("loss"));
    if (metrics.count) json_set(arena, &model, "metrics", metrics);
    json_set(arena, &model, "train", *family_part(im, "train"));
    if (!json_get(task, "head") && !json_get(task, "before_head"))
        json_set(arena, &model, "generate", generation_settings(im, facts));
    return model;
}

bool import_config(const Family *family, const CheckpointFacts *facts, ImportedLoss loss, Text *model,
                   Sink warnings, Error *error) {
    Importer im = {.family = family, .config = family->config, .error = error, .warnings = warnings};
    im.dims = (DimScope){&im.arena, error};
    bool classifies = is_classifier(&im);
    if (classifies && loss)
        error_set(error, STATUS_BAD_INPUT, "--loss %s is for language models, and this is a classifier",
                  imported_loss_names[loss]);
    Json task = classifies ? classifier_task(&im) : loss_file(&im, imported_loss_names[loss]);
    Json whole = assemble(&im, &task, facts);
    if (!error->status) print_model(model, &whole);
    arena_free(&im.arena);
    return !error->status;
}
