// Follows a Sequential or Functional model from its inputs to its outputs.
#include <string.h>

#include "base/bounds.h"
#include "frontend/keras/keras.h"

enum { DEFAULT_BATCH = 32, DEFAULT_LENGTH = 16, MOST_CALLS = 10000 };

// One call of a model, which may be a layer of another.
typedef struct {
    const char *prefix;
    bool frozen;
    int depth;
    Map tensors; // by layer, call and result
} Frame;

static bool is_of_class(const Json *entry, const char *name) {
    const char *own = json_get_string(entry, "class_name");
    return own && !strcmp(own, name);
}

static bool is_model(const Json *entry) {
    return is_of_class(entry, "Sequential") || is_of_class(entry, "Functional");
}

bool is_keras_model(const Json *file) { return json_get(file, "class_name") && json_get(file, "config"); }

static const char *name_of(Keras *k, const Json *entry) {
    const Json *name = option(k, json_get(entry, "config"), "name", JSON_STRING);
    if (!name) refuse(k, entry, "a layer needs a config with a name");
    return name ? name->string : "";
}

static Tensor declare_input(Keras *k, const char *name, const Json *where, const Json *sizes,
                            const char *type) {
    Tensor x = {quoted(k, name), SHAPE(BATCH_AXIS)};
    if (!sizes || !sizes->count || sizes->count >= MAX_USER_RANK)
        refuse(k, where, "the model's input needs a shape; begin it with keras.Input");
    for (; sizes && x.shape.rank < sizes->count && !k->error->status; x.shape.rank++)
        if (!json_count(&sizes->items[x.shape.rank], &x.shape.dims[x.shape.rank]))
            x.shape.dims[x.shape.rank] = BATCH_AXIS - ++k->lengths;
    const char *dtype = !type                    ? "f32"
                        : !strcmp(type, "bool")  ? "bool"
                        : !strcmp(type, "int64") ? "i64"
                        : strstr(type, "int")    ? "i32"
                                                 : "f32";
    text_printf(&k->inputs, "%s\n    %s: {\"shape\": %s, \"dtype\": \"%s\"}", k->inputs.length ? "," : "",
                x.name, shape_as_text(k, x.shape), dtype);
    map_put(&k->arena, &k->declared, x.name, k);
    return x;
}

static Tensor input_layer(Keras *k, const Json *entry) {
    const Json *config = json_get(entry, "config");
    return declare_input(k, name_of(k, entry), entry, option(k, config, "batch_shape", JSON_ARRAY),
                         json_get_string(config, "dtype"));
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

// Every tensor that is named within, in order, and with `numbers` every number. False if one is not made yet.
static bool collect(Keras *k, const Frame *frame, const Json *json, bool numbers, Tensors *found) {
    if (is_of_class(json, "__keras_tensor__")) json = json_get(json_get(json, "config"), "keras_history");
    if (!json) return true;
    if (is_of_class(json, "__tensor__") || is_of_class(json, "__numpy__"))
        refuse(k, json, "tpcc does not import a constant tensor");
    if (numbers && json->kind == JSON_NUMBER)
        VEC_PUSH(&k->arena, *found, (Tensor){number_as_text(k, json->number)});
    if (is_history(json)) {
        const Tensor *tensor = map_get(&frame->tensors, history_key(k, json));
        if (tensor) VEC_PUSH(&k->arena, *found, *tensor);
        return tensor;
    }
    for (int i = 0; i < json->count; i++)
        if (!collect(k, frame, &json->items[i], numbers, found)) return false;
    return true;
}

static Tensors call_model(Keras *k, Frame frame, const Json *entry, Tensors in);

static Tensors call_layer(Keras *k, const Frame *frame, Layer layer) {
    layer.config = json_get(layer.entry, "config");
    layer.path = arena_format(&k->arena, "%s%s", frame->prefix, name_of(k, layer.entry));
    layer.frozen = frame->frozen || !flag_option(k, layer.config, "trainable", true);
    if (!layer.in.count) refuse(k, layer.entry, "the layer '%s' has no input", layer.path);
    if (++k->calls > MOST_CALLS || frame->depth > DEEPEST_NESTING)
        refuse(k, layer.entry, "the model has more than %d layers, or nests too deep", MOST_CALLS);
    Tensors out = {0};
    if (k->error->status) return out;
    // A model's own flag is not looked at: setting it sets its layers', which may then be set back.
    if (is_model(layer.entry))
        return call_model(
            k, (Frame){arena_format(&k->arena, "%s.", layer.path), frame->frozen, frame->depth + 1},
            layer.entry, layer.in);
    VEC_PUSH(&k->arena, out, apply_layer(k, &layer));
    return out;
}

static Tensors call_sequential(Keras *k, Frame *frame, const Json *entry, const Json *layers, Tensors x) {
    for (int i = 0; i < layers->count && !k->error->status; i++) {
        const Json *layer = &layers->items[i];
        if (!x.count)
            VEC_PUSH(&k->arena, x,
                     is_of_class(layer, "InputLayer")
                         ? input_layer(k, layer)
                         : declare_input(
                               k, "input", entry,
                               option(k, json_get(entry, "config"), "build_input_shape", JSON_ARRAY), NULL));
        if (!is_of_class(layer, "InputLayer")) x = call_layer(k, frame, (Layer){layer, .in = x});
    }
    return x;
}

static void keep_tensor(Keras *k, Frame *frame, const char *key, Tensor tensor) {
    map_put(&k->arena, &frame->tensors, key, arena_copy(&k->arena, &tensor, sizeof tensor));
}

static void bind_inputs(Keras *k, Frame *frame, const Json *listed, const Json *layers, Tensors *given) {
    for (int i = 0; !is_history(listed) && i < listed->count; i++)
        bind_inputs(k, frame, &listed->items[i], layers, given);
    if (!is_history(listed)) return;
    if (given->count) {
        keep_tensor(k, frame, history_key(k, listed), *given->items);
        *given = (Tensors){given->items + 1, given->count - 1};
        return;
    }
    for (int i = 0; !frame->depth && i < layers->count; i++)
        if (!strcmp(name_of(k, &layers->items[i]), listed->items[0].string))
            keep_tensor(k, frame, history_key(k, listed), input_layer(k, &layers->items[i]));
}

// False if it must wait for an operand.
static bool try_call(Keras *k, Frame *frame, const Json *entry, const Json *call, int number) {
    static const char *const firsts[] = {"inputs", "query", "x1", "x2"}, *const others[] = {"value", "key",
                                                                                            "attention_mask"};
    Layer layer = {entry, .keywords = json_get(call, "kwargs")};
    Tensors named[COUNT_OF(others)] = {0};
    bool ready = !json_get(call, "args") || collect(k, frame, json_get(call, "args"), true, &layer.in);
    for (int i = 0; i < COUNT_OF(firsts); i++)
        ready &= collect(k, frame, json_get(layer.keywords, firsts[i]), true, &layer.in);
    for (int i = 0; i < COUNT_OF(others); i++)
        ready &= collect(k, frame, json_get(layer.keywords, others[i]), false, &named[i]);
    if (!ready) return false;
    refuse_options(k, layer.keywords, (const char *const[]){"training", NULL});
    layer.value = named[0].items;
    layer.key = named[1].items;
    layer.mask = named[2].items;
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
    const Json *config = json_get(entry, "config"), *inputs = json_get(config, "input_layers"),
               *outputs = json_get(config, "output_layers");
    int *done = NEW_ARRAY(&k->arena, int, layers->count);
    if (inputs) bind_inputs(k, frame, inputs, layers, &in);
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
    if (!collect(k, frame, outputs, false, &out))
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

static void write_model(Keras *k, const char *name, Tensors outputs, Text *model) {
    text_printf(model, "{\n  \"tpcc\": 1,\n  \"name\": %s,\n  \"dims\": {\"B\": %d", quoted(k, name),
                DEFAULT_BATCH);
    if (k->lengths) text_printf(model, ", \"T\": %d", DEFAULT_LENGTH);
    for (int i = 2; i <= k->lengths; i++) text_printf(model, ", \"T%d\": \"T\"", i);
    text_printf(model,
                "},\n  \"batch\": \"B\",\n  \"inputs\": {%s\n  },\n  \"params\": {%s\n  },\n  \"nodes\": "
                "[%s\n  ],\n  \"outputs\": [",
                text_string(&k->inputs), text_string(&k->params), text_string(&k->nodes));
    for (int i = 0; i < outputs.count; i++) text_printf(model, "%s%s", i ? ", " : "", outputs.items[i].name);
    text_printf(model, "]%s\n}\n", text_string(&k->ending));
}

// The names that scripts will use do not depend on the layers'.
static void name_outputs(Keras *k, Tensors outputs) {
    for (int i = 0; i < outputs.count; i++) {
        const char *name = quoted(k, outputs.count > 1 ? arena_format(&k->arena, "output_%d", i) : "output");
        add_node(k, name, "cast", outputs.items[i].name, ", \"dtype\": \"f32\"");
        outputs.items[i].name = name;
    }
}

bool import_keras(const Json *file, Text *model, Sink warnings, Error *error) {
    Keras k = {.error = error, .warnings = warnings};
    static const char *const ours[] = {"output", "targets", "loss", "truth", "positive", "below", "allowed"};
    for (int i = 0; i < COUNT_OF(ours); i++) map_put(&k.arena, &k.declared, quoted(&k, ours[i]), &k);
    Tensors outputs = call_model(&k, (Frame){""}, file, (Tensors){0});
    name_outputs(&k, outputs);
    if (!error->status) add_training(&k, json_get(file, "compile_config"), outputs);
    const char *name = name_of(&k, file);
    if (!error->status) write_model(&k, name, outputs, model);
    Text *texts[] = {&k.inputs, &k.params, &k.nodes, &k.ending};
    for (int i = 0; i < COUNT_OF(texts); i++) text_free(texts[i]);
    arena_free(&k.arena);
    return !error->status;
}
