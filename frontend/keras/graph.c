// Follows a Sequential or Functional model from its inputs to its outputs.
#include <stdlib.h>
#include <string.h>

#include "base/bounds.h"
#include "frontend/keras/keras.h"

enum { DEFAULT_BATCH = 32, DEFAULT_LENGTH = 16, MOST_CALLS = 10000 };

// One call of a model, which may be a layer of another.
typedef struct {
    const char *prefix;
    bool frozen, inference;
    int depth;
    Map tensors; // by layer, call and result
} Frame;

typedef VEC(const Json *) Histories;

static bool is_model(const Json *entry) {
    return is_of_class(entry, "Sequential") || is_of_class(entry, "Functional");
}

bool is_keras_model(const Json *file) { return json_get(file, "class_name") && json_get(file, "config"); }

static const char *name_of(Keras *k, const Json *entry) {
    const Json *name = option(k, json_get(entry, "config"), "name", JSON_STRING);
    if (!name) refuse(k, entry, "a layer needs a config with a name");
    return name ? name->string : "";
}

static const char *input_dtype(const char *type) {
    if (!type) return "f32";
    if (!strcmp(type, "bool")) return "bool";
    if (!strcmp(type, "int64") || !strcmp(type, "uint64") || !strcmp(type, "uint32")) return "i64";
    return strstr(type, "int") ? "i32" : "f32";
}

static Tensor declare_input(Keras *k, const char *name, const Json *where, const Json *sizes,
                            const char *type) {
    Tensor x = {named(name), SHAPE(BATCH_AXIS)};
    if (!sizes || !sizes->count || sizes->count >= MAX_USER_RANK)
        refuse(k, where, "the model's input needs a shape; begin it with keras.Input");
    for (; sizes && x.shape.rank < sizes->count && !k->error->status; x.shape.rank++)
        if (!json_count(&sizes->items[x.shape.rank], &x.shape.dims[x.shape.rank]))
            x.shape.dims[x.shape.rank] = new_length(k, "T");
    add_input(k, name, x.shape, input_dtype(type));
    map_put(&k->arena, &k->declared, name, k);
    VEC_PUSH(&k->arena, k->input_names, name);
    return x;
}

// Keras converts what a model is given to its input's type, and adds or drops a last axis of one.
static Tensor fit_to_input(Keras *k, const Frame *frame, const Json *entry, Tensor x) {
    Layer layer = {.entry = entry, .path = arena_format(&k->arena, "%s%s", frame->prefix, name_of(k, entry))};
    const Json *config = json_get(entry, "config"), *sizes = option(k, config, "batch_shape", JSON_ARRAY);
    const char *type = json_get_string(config, "dtype");
    if (type && (!strcmp(type, "float16") || !strcmp(type, "bfloat16"))) {
        Value rounded = add_cast(k, &layer, ".rounded", x.value, *type == 'b' ? "bf16" : "f16");
        x = (Tensor){add_cast(k, &layer, "", rounded, "f32"), x.shape};
    } else if (frame->depth && strcmp(input_dtype(type), "f32") != 0)
        x = (Tensor){add_cast(k, &layer, "", x.value, input_dtype(type)), x.shape};

    int last = x.shape.rank - 1;
    if (!sizes || sizes->count == x.shape.rank || last < 0) return x;
    if (sizes->count == last && x.shape.dims[last] == 1) {
        Tensor y = new_result(k, &layer, shape_remove(x.shape, last));
        add_along(k, y.value, "squeeze", IN(x.value), -1);
        return y;
    }
    if (sizes->count == last + 2 && sizes->count < MAX_USER_RANK && sizes->items[last + 1].number == 1) {
        Tensor y = new_result(k, &layer, shape_insert(x.shape, last + 1, 1));
        add_along(k, y.value, "unsqueeze", IN(x.value), -1);
        return y;
    }
    return x;
}

static Tensor input_layer(Keras *k, const Frame *frame, const Json *entry) {
    const Json *config = json_get(entry, "config");
    Tensor x = declare_input(k, name_of(k, entry), entry, option(k, config, "batch_shape", JSON_ARRAY),
                             json_get_string(config, "dtype"));
    return fit_to_input(k, frame, entry, x);
}

static const char *tensor_key(Keras *k, const char *layer, double call, double result) {
    return arena_format(&k->arena, "%g %g %s", call, result, layer);
}

// ["layer", call, result]
static bool is_history(const Json *json) {
    return json->kind == JSON_ARRAY && json->count == 3 && json->items[0].string && !json->items[1].string;
}

static const char *history_key(Keras *k, const Json *history) {
    return tensor_key(k, history->items[0].string, history->items[1].number, history->items[2].number);
}

static int compare_keys(const void *a, const void *b) {
    return strcmp(((const Json *)a)->key, ((const Json *)b)->key);
}

// Keras flattens a dict in the order of its keys.
static Json in_keras_order(Keras *k, const Json *json) {
    Json ordered = *json;
    if (json->kind != JSON_OBJECT || !json->count) return ordered;
    ordered.items = arena_copy(&k->arena, json->items, (size_t)json->count * sizeof *json->items);
    qsort(ordered.items, (size_t)ordered.count, sizeof *ordered.items, compare_keys);
    return ordered;
}

// Every tensor and number within, in order. False if one is not made yet.
static bool collect(Keras *k, const Frame *frame, const Json *json, Tensors *found) {
    if (is_of_class(json, "__keras_tensor__")) json = json_get(json_get(json, "config"), "keras_history");
    if (!json) return true;
    if (constant_number(json)) {
        VEC_PUSH(&k->arena, *found, (Tensor){literal(constant_number(json)->number)});
        return true;
    }
    if (is_history(json)) {
        const Tensor *tensor = map_get(&frame->tensors, history_key(k, json));
        if (tensor) VEC_PUSH(&k->arena, *found, *tensor);
        return tensor;
    }
    Json ordered = in_keras_order(k, json);
    for (int i = 0; i < ordered.count; i++)
        if (!collect(k, frame, &ordered.items[i], found)) return false;
    return true;
}

// The histories within a model's input_layers or output_layers. Those of the outermost model keep the file's
// order, which is the user's.
static void list_histories(Keras *k, const Frame *frame, const Json *json, Histories *found) {
    if (!json) return;
    if (is_history(json)) {
        VEC_PUSH(&k->arena, *found, json);
        return;
    }
    Json ordered = frame->depth ? in_keras_order(k, json) : *json;
    for (int i = 0; i < ordered.count; i++) list_histories(k, frame, &ordered.items[i], found);
}

static Tensors call_model(Keras *k, Frame frame, const Json *entry, Tensors in);

static Tensors call_layer(Keras *k, const Frame *frame, Layer layer) {
    const Json *training = call_argument(layer.kind, layer.call, "training");
    bool stops_dropout = training && training->kind != JSON_NULL && k->training_rule == TRAINING_HONOURED;
    layer.config = json_get(layer.entry, "config");
    layer.path = arena_format(&k->arena, "%s%s", frame->prefix, name_of(k, layer.entry));
    layer.frozen = frame->frozen || !flag_option(k, layer.config, "trainable", true);
    layer.inference = frame->inference || stops_dropout;
    if (stops_dropout) k->inference_call = layer.path;
    if (!layer.in.count || is_of_class(layer.entry, "InputLayer"))
        refuse(k, layer.entry, "the layer '%s' has no input", layer.path);
    if (++k->calls > MOST_CALLS || frame->depth > DEEPEST_NESTING)
        refuse(k, layer.entry, "the model has more than %d layers, or nests too deep", MOST_CALLS);
    Tensors out = {0};
    if (k->error->status) return out;
    if (is_model(layer.entry)) {
        // A model's own flag is not looked at: setting it sets its layers', which may then be set back.
        Frame inner = {.prefix = arena_format(&k->arena, "%s.", layer.path),
                       .frozen = frame->frozen,
                       .inference = layer.inference,
                       .depth = frame->depth + 1};
        return call_model(k, inner, layer.entry, layer.in);
    }
    out = apply_layer(k, &layer);
    penalise_activity(k, &layer, out);
    return out;
}

static Tensor first_input(Keras *k, const Frame *frame, const Json *model, const Json *first) {
    if (is_of_class(first, "InputLayer")) return input_layer(k, frame, first);
    const Json *sizes = option(k, json_get(model, "config"), "build_input_shape", JSON_ARRAY);
    return declare_input(k, "input", model, sizes, NULL);
}

static Tensors call_sequential(Keras *k, Frame *frame, const Json *entry, const Json *layers, Tensors x) {
    for (int i = 0; i < layers->count && !k->error->status; i++) {
        const Json *layer = &layers->items[i];
        if (!x.count)
            VEC_PUSH(&k->arena, x, first_input(k, frame, entry, layer));
        else if (is_of_class(layer, "InputLayer"))
            x.items[0] = fit_to_input(k, frame, layer, x.items[0]);
        if (!is_of_class(layer, "InputLayer"))
            x = call_layer(k, frame, (Layer){.entry = layer, .kind = find_kind(layer), .in = x});
    }
    return x;
}

static void keep_tensor(Keras *k, Frame *frame, const char *key, Tensor tensor) {
    map_put(&k->arena, &frame->tensors, key, arena_copy(&k->arena, &tensor, sizeof tensor));
}

static void bind_inputs(Keras *k, Frame *frame, const Json *entry, const Json *layers, Tensors given) {
    Histories inputs = {0};
    list_histories(k, frame, json_get(json_get(entry, "config"), "input_layers"), &inputs);
    if (frame->depth && inputs.count != given.count)
        refuse(k, entry, "'%s' has %d inputs, and is called with %d", name_of(k, entry), inputs.count,
               given.count);
    for (int i = 0; i < inputs.count && !k->error->status; i++)
        for (const Json *layer = layers->items; layer < layers->items + layers->count; layer++) {
            if (strcmp(name_of(k, layer), inputs.items[i]->items[0].string) != 0) continue;
            Tensor x = i < given.count ? fit_to_input(k, frame, layer, given.items[i])
                                       : input_layer(k, frame, layer);
            keep_tensor(k, frame, history_key(k, inputs.items[i]), x);
        }
}

// A model that lists its inputs may be given them in a dict, by their names. Any other argument is unchanged.
static const Json *as_model_takes_it(Keras *k, const Json *entry, const Json *given) {
    const Json *listed = json_get(json_get(entry, "config"), "input_layers");
    bool is_dict = given && given->kind == JSON_OBJECT && !json_get(given, "class_name");
    if (!is_dict || !listed || listed->kind != JSON_ARRAY || is_history(listed)) return given;
    Json list = {.kind = JSON_ARRAY, .items = NEW_ARRAY(&k->arena, Json, listed->count)};
    for (int i = 0; i < listed->count; i++) {
        const Json *named =
            is_history(&listed->items[i]) ? json_get(given, listed->items[i].items[0].string) : NULL;
        if (named) list.items[list.count++] = *named;
    }
    return arena_copy(&k->arena, &list, sizeof list);
}

// False if it must wait for an operand.
static bool try_call(Keras *k, Frame *frame, const Json *entry, const Json *call, int number) {
    Layer layer = {.entry = entry, .kind = find_kind(entry), .call = call};
    for (int i = 0; layer.kind->arguments[i]; i++) {
        const char *name = layer.kind->arguments[i];
        const Json *given = as_model_takes_it(k, entry, call_argument(layer.kind, call, name));
        bool is_input = i == 0 || !strcmp(name, "x2");
        if (!collect(k, frame, given, is_input ? &layer.in : &layer.operands[i])) return false;
    }
    Tensors out = call_layer(k, frame, layer);
    for (int i = 0; i < out.count; i++)
        keep_tensor(k, frame, tensor_key(k, name_of(k, entry), number, i), out.items[i]);
    return true;
}

// Where Keras lists outputs, and only there, it counts a nested Functional's calls from 1.
static void count_from_one(Keras *k, Frame *frame, const char *layer, int calls) {
    const Tensor *tensor;
    for (int call = calls - 1; call >= 0; call--)
        for (int i = 0; (tensor = map_get(&frame->tensors, tensor_key(k, layer, call, i))); i++)
            keep_tensor(k, frame, tensor_key(k, layer, call + 1, i), *tensor);
}

// A layer lists all its calls, and a later one may need a later layer.
static Tensors call_functional(Keras *k, Frame *frame, const Json *entry, const Json *layers, Tensors in) {
    int *done = NEW_ARRAY(&k->arena, int, layers->count);
    bind_inputs(k, frame, entry, layers, in);
    for (bool moved = true; moved && !k->error->status;) {
        moved = false;
        for (int i = 0; i < layers->count; i++) {
            const Json *calls = option(k, &layers->items[i], "inbound_nodes", JSON_ARRAY);
            for (; calls && done[i] < calls->count &&
                   try_call(k, frame, &layers->items[i], &calls->items[done[i]], done[i]);
                 done[i]++)
                moved = true;
        }
    }
    for (int i = 0; i < layers->count; i++)
        if (is_of_class(&layers->items[i], "Functional"))
            count_from_one(k, frame, name_of(k, &layers->items[i]), done[i]);
    Tensors out = {0};
    Histories outputs = {0};
    list_histories(k, frame, json_get(json_get(entry, "config"), "output_layers"), &outputs);
    for (int i = 0; i < outputs.count; i++)
        if (!collect(k, frame, outputs.items[i], &out))
            refuse(k, entry, "the model's outputs do not follow from its inputs; is it from Keras 3?");
    return out;
}

static Tensors call_model(Keras *k, Frame frame, const Json *entry, Tensors in) {
    const Json *layers = option(k, json_get(entry, "config"), "layers", JSON_ARRAY);
    Tensors out = {0};
    if (layers && is_model(entry))
        out = (is_of_class(entry, "Sequential") ? call_sequential : call_functional)(k, &frame, entry, layers,
                                                                                     in);
    if (!out.count) refuse(k, entry, "only a Sequential or Functional model with layers can be imported");
    return out;
}

static void begin_model(Keras *k, const char *name) {
    k->model = json_new_object();
    json_add_integer(k->model, "tpcc", 1);
    json_add_string(k->model, "name", name);
    k->dims = json_add_object(k->model, "dims");
    json_add_string(k->model, "batch", "B");
    k->inputs = json_add_object(k->model, "inputs");
    k->params = json_add_object(k->model, "params");
    k->nodes = json_add_list(k->model, "nodes");
    k->outputs = json_add_list(k->model, "outputs");
}

static void add_dims(Keras *k) {
    json_add_integer(k->dims, "B", DEFAULT_BATCH);
    if (k->lengths.count) json_add_integer(k->dims, "T", DEFAULT_LENGTH);
    for (int i = 1; i < k->lengths.count; i++)
        json_add_string(k->dims, size_text(k, BATCH_AXIS - 1 - i), k->lengths.items[i]);
}

// The names that scripts will use do not depend on the layers'.
static void add_outputs(Keras *k, Tensors outputs) {
    for (int i = 0; i < outputs.count; i++) {
        const char *name = outputs.count > 1 ? arena_format(&k->arena, "output_%d", i) : "output";
        add_conversion(k, named(name), outputs.items[i].value, "f32");
        outputs.items[i].value = named(name);
        json_add_string(k->outputs, NULL, name);
    }
}

// What from_keras adds to the JSON.
static void read_live_facts(Keras *k, const Json *live) {
    if (!live) return;
    k->live_weights = option(k, live, "weights", JSON_OBJECT);
    k->training_rule =
        flag_option(k, live, "honours_training", true) ? TRAINING_HONOURED : TRAINING_OVERRIDDEN;
}

bool import_keras(const Json *file, Text *model, Sink warnings, Error *error) {
    Keras k = {.error = error, .warnings = warnings};
    for (const char *const *ours = WORDS("output", "targets", "sample_weight", "loss"); *ours; ours++)
        map_put(&k.arena, &k.declared, *ours, &k);
    read_live_facts(&k, json_get(file, "tpcc_live"));
    survey_model(&k, file);
    begin_model(&k, name_of(&k, file));
    Tensors outputs = error->status ? (Tensors){0} : call_model(&k, (Frame){""}, file, (Tensors){0});
    add_dims(&k);
    add_outputs(&k, outputs);
    add_updates(&k);
    if (!error->status) add_training(&k, json_get(file, "compile_config"), outputs);
    if (!error->status) json_print_indented(model, k.model, 2);
    json_free(k.model);
    arena_free(&k.arena);
    return !error->status;
}
