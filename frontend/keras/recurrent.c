// SimpleRNN, GRU, LSTM and Bidirectional, as calls of std/recurrent's Recurrence.
#include <string.h>

#include "frontend/keras/keras.h"

#define FORMAT(...) arena_format(&k->arena, __VA_ARGS__)

enum { PLAIN_GATES = 1, GRU_GATES = 3, LSTM_GATES = 4 };

static int count_gates(const Layer *layer) {
    return is_of_class(layer->entry, "LSTM")  ? LSTM_GATES
           : is_of_class(layer->entry, "GRU") ? GRU_GATES
                                              : PLAIN_GATES;
}

static int count_states(const Layer *layer) { return count_gates(layer) == LSTM_GATES ? 2 : 1; }

static void add_transpose(Keras *k, Value out, Value x) {
    JsonTree *node = add_node(k, out, "transpose", IN(x));
    json_add_integer(node, "dim0", 0);
    json_add_integer(node, "dim1", 1);
}

// With the gates along its first axis, in PyTorch's order. Keras's GRU has its first two the other way round.
static Value gates_first(Keras *k, const Layer *layer, Value weight, int64_t units) {
    Value rows = new_value(k, layer, ".gates");
    add_transpose(k, rows, weight);
    if (count_gates(layer) != GRU_GATES) return rows;
    Value update = new_value(k, layer, ".update"), reset = new_value(k, layer, ".reset");
    json_add_integer(add_node_with_results(k, IN(update, reset, rows), "split", IN(rows)), "sizes", units);
    add_node(k, rows, "cat", IN(reset, update, rows));
    return rows;
}

// Those that are added to the inputs' product and to the hidden state's. Only a GRU has both.
static void add_biases(Keras *k, const Layer *layer, int64_t units, Value *biases) {
    int gates = count_gates(layer);
    biases[0] = biases[1] = literal(0);
    if (!flag_option(k, layer->config, "use_bias", true)) return;
    Value bias = add_weight(k, layer, "bias", "bias",
                            gates == GRU_GATES ? SHAPE(2, gates * units) : SHAPE(gates * units), 1);
    if (!k->live_weights && flag_option(k, layer->config, "unit_forget_bias", false))
        sink_printf(k->warnings,
                    "without --weights, the forget gate's bias in '%s' starts as the others do, and not at 1",
                    layer->path);
    biases[0] = bias;
    if (gates != GRU_GATES) return;
    Value columns = gates_first(k, layer, bias, units);
    for (int i = 0; i < 2; i++) biases[i] = new_value(k, layer, ".bias_part");
    JsonTree *split = add_node_with_results(k, IN(biases[0], biases[1]), "split", IN(columns));
    json_add_integer(split, "sizes", 1);
    json_add_integer(split, "dim", 1);
    for (int i = 0; i < 2; i++) add_along(k, biases[i], "squeeze", IN(biases[i]), 1);
}

// The output, with any sequence in the order of the positions; and then the final states.
static Tensors run_direction(Keras *k, const Layer *layer, Tensor x, const Tensor *first_states) {
    int64_t units = size_option(k, layer, "units", 0), width = count_gates(layer) * units;
    Tensors out = {0};
    if (x.shape.rank != 3)
        refuse(k, layer->entry, "the layer '%s' takes [batch, positions, width]", layer->path);
    if (k->error->status) return out;
    Value kernel = add_weight(k, layer, "kernel", "kernel", SHAPE(shape_last(x.shape), width), 1);
    Value recurrent = add_weight(k, layer, "recurrent_kernel", "recurrent", SHAPE(units, width), 1);
    Value biases[2], first[2], steps = new_value(k, layer, ".steps");
    add_biases(k, layer, units, biases);
    kernel = gates_first(k, layer, kernel, units);
    recurrent = gates_first(k, layer, recurrent, units);
    for (int i = 0; i < 2; i++)
        first[i] = first_states && i < count_states(layer) ? first_states[i].value : literal(0);
    add_transpose(k, steps, drop_whole_channels(k, layer, x, "dropout").value);

    Tensor hidden = {new_value(k, layer, ".hidden"), SHAPE(BATCH_AXIS, units)};
    Tensor memory = {new_value(k, layer, ".memory"), hidden.shape};
    JsonTree *call =
        add_node_with_results(k, IN(steps, hidden.value, memory.value), "Recurrence",
                              IN(steps, kernel, recurrent, biases[0], biases[1], first[0], first[1]));
    json_add_integer(call, "Gates", count_gates(layer));
    json_add_bool(call, "relu", !strcmp(plain_name(k, json_get(layer->config, "activation")), "relu"));
    json_add_bool(call, "reverse", flag_option(k, layer->config, "go_backwards", false));
    if (!k->includes_recurrent) json_add_string(json_add_list(k->model, "include"), NULL, "std/recurrent");
    k->includes_recurrent = true;

    Tensor output = hidden;
    if (flag_option(k, layer->config, "return_sequences", false)) {
        output = new_result(k, layer, shape_with(x.shape, 2, units));
        add_transpose(k, output.value, steps);
    }
    VEC_PUSH(&k->arena, out, output);
    if (!flag_option(k, layer->config, "return_state", false)) return out;
    VEC_PUSH(&k->arena, out, hidden);
    if (count_states(layer) > 1) VEC_PUSH(&k->arena, out, memory);
    return out;
}

// NULL if the call gives none.
static const Tensor *initial_states(Keras *k, const Layer *layer, int wanted) {
    Tensors given = layer->operands[word_index(layer->kind->arguments, "initial_state")];
    if (layer->in.count > 1 || (given.count && given.count != wanted))
        refuse(k, layer->entry, "the layer '%s' takes one input, and %d tensor%s as 'initial_state'",
               layer->path, wanted, plural(wanted));
    return given.items;
}

Tensors apply_recurrent(Keras *k, const Layer *layer, Tensor x) {
    Tensors out = run_direction(k, layer, x, initial_states(k, layer, count_states(layer)));
    bool lists_backwards =
        out.count && out.items[0].shape.rank == 3 && flag_option(k, layer->config, "go_backwards", false);
    if (lists_backwards)
        json_add_integer(add_node(k, out.items[0].value, "flip", IN(out.items[0].value)), "dims", 1);
    return out;
}

static Layer wrapped_layer(Keras *k, const Layer *wrapper, const char *key) {
    Layer inner = *wrapper;
    const Json *entry = json_get(wrapper->config, key);
    const LayerKind *kind = entry ? find_kind(entry) : NULL;
    const char *name = json_get_string(json_get(entry, "config"), "name");
    if (!name || !kind || kind->apply_several != apply_recurrent) {
        refuse(k, wrapper->entry, "the '%s' of '%s' must be a SimpleRNN, GRU or LSTM", key, wrapper->path);
        return inner;
    }
    inner.entry = entry;
    inner.config = json_get(entry, "config");
    inner.path = FORMAT("%s.%s", wrapper->path, name);
    inner.frozen |= !flag_option(k, inner.config, "trainable", true);
    return inner;
}

static Tensor merged(Keras *k, const Layer *layer, Tensor forward, Tensor backward, const char *mode) {
    Tensor y = new_result(k, layer, forward.shape);
    if (!strcmp(mode, "concat")) {
        y.shape.dims[y.shape.rank - 1] += shape_last(backward.shape);
        add_along(k, y.value, "cat", IN(forward.value, backward.value), -1);
        return y;
    }
    if (word_index(WORDS("sum", "ave", "mul"), mode) < 0)
        refuse(k, layer->entry, "the layer '%s' has the merge_mode '%s'", layer->path, mode);
    add_node(k, y.value, strcmp(mode, "mul") ? "add" : "mul", IN(forward.value, backward.value));
    if (!strcmp(mode, "ave")) add_node(k, y.value, "mul", IN(y.value, literal(0.5)));
    return y;
}

Tensors apply_bidirectional(Keras *k, const Layer *layer, Tensor x) {
    Layer inner[] = {wrapped_layer(k, layer, "layer"), wrapped_layer(k, layer, "backward_layer")};
    if (flag_option(k, inner[0].config, "go_backwards", false) ||
        !flag_option(k, inner[1].config, "go_backwards", true))
        refuse(k, layer->entry, "in '%s', only the backward layer may go backwards", layer->path);
    int forward_states = count_states(&inner[0]);
    const Tensor *first = initial_states(k, layer, forward_states + count_states(&inner[1]));
    Tensors ways[2] = {0}, out = {0};
    for (int i = 0; i < 2 && !k->error->status; i++) {
        ways[i] = run_direction(k, &inner[i], x, first && i ? first + forward_states : first);
        penalise_activity(k, &inner[i], ways[i]);
    }
    if (!ways[0].items || !ways[1].items) return out;
    const char *mode = plain_name(k, json_get(layer->config, "merge_mode"));
    VEC_PUSH(&k->arena, out,
             *mode ? merged(k, layer, ways[0].items[0], ways[1].items[0], mode) : ways[0].items[0]);
    if (!*mode) VEC_PUSH(&k->arena, out, ways[1].items[0]);
    for (int i = 0; i < 2; i++)
        for (int state = 1; state < ways[i].count; state++) VEC_PUSH(&k->arena, out, ways[i].items[state]);
    return out;
}
