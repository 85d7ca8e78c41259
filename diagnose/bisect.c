// Each pass's graph is interpreted, and held against the results as they first appeared. If all agree, the
// step is compiled so that no memory is reused, and every value that a kernel stored is held against the
// interpreter's.
#include "diagnose/bisect.h"

#include <string.h>

#include "codegen/emit.h"
#include "engine/feeder.h"
#include "ir/interpret.h"
#include "ir/sections.h"
#include "passes/loop_memory.h"

typedef struct {
    Arena arena;
    Engine *engine;
    const BisectOptions *options;
    Text *verdict;
    Error *error;
    Feeder feeder;
    Model *model;
    StepSettings settings;
    Scalar **inputs, **params; // by their places in the signature
    int32_t *cells;            // the settings, as a program reads them
    Map references;            // each result's Elements, by name
    double typical[TOLERANCE_KINDS];
} Bisector;

static bool is_over(const Bisector *b) { return b->verdict->length || b->error->status; }

static Scalar *widen(Bisector *b, DType dtype, const void *data, int64_t count) {
    Scalar *values = NEW_ARRAY(&b->arena, Scalar, count);
    for (int64_t i = 0; data && i < count; i++) values[i] = scalar_load(dtype, data, i);
    return values;
}

static const Scalar *feed(void *context, const Node *source) {
    Bisector *b = context;
    int64_t index = source->attrs[SOURCE_VALUE].i;
    if (source->op == &op_input || source->op == &op_param)
        return (source->op == &op_input ? b->inputs : b->params)[index];
    return widen(b, source->dtype, source->op == &op_setting ? b->cells + index : NULL, node_size(source));
}

static bool load_sources(Bisector *b) {
    const Signature *signature = &b->model->signature;
    Feeder *feeder = &b->feeder;
    b->inputs = NEW_ARRAY(&b->arena, Scalar *, signature->inputs.count);
    b->params = NEW_ARRAY(&b->arena, Scalar *, signature->params.count);
    for (int64_t i = 0; i < feeder->batch; i++) feeder->rows[i] = i;
    for (int i = 0; i < signature->inputs.count; i++) {
        const TensorSpec *tensor = &signature->inputs.items[i].tensor;
        char *data = arena_alloc(&b->arena, (size_t)tensor_bytes(tensor));
        if (feeder->data.columns[i].tensor &&
            !dataset_read(&feeder->data, i, tensor->dtype, feeder->rows, feeder->batch,
                          feeder->data.columns[i].row_size, data, b->error))
            return false;
        b->inputs[i] = widen(b, tensor->dtype, data, shape_size(tensor->shape));
    }
    for (int i = 0; i < signature->params.count; i++) {
        const Variable *param = &signature->params.items[i];
        b->params[i] = widen(b, param->tensor.dtype,
                             device_read(b->engine->device, SPACE_WEIGHTS, param->offset,
                                         tensor_bytes(&param->tensor), b->error),
                             shape_size(param->tensor.shape));
    }
    return !b->error->status;
}

static ToleranceKind kind_of(const Root *root) {
    return root->kind == ROOT_UPDATE ? OF_UPDATE : root->kind == ROOT_GRADIENT ? OF_GRADIENT : OF_VALUE;
}

// What a parameter's update starts from, in `room`; or NULL.
static const Elements *origin_of(Bisector *b, const Root *root, Elements *room) {
    if (root->kind != ROOT_UPDATE || root->target->op != &op_param) return NULL;
    *room = (Elements){NULL, feed(b, root->target), root->target->dtype};
    return room;
}

// Optimizer state shows in the parameters.
static bool is_watched(const Root *root) {
    return root->kind != ROOT_UPDATE || root->target->op == &op_param;
}
static const char *key_of(Bisector *b, const Root *root) {
    return arena_format(&b->arena, "%d %s", root->kind, root->name);
}

static bool is_off(Bisector *b, const Root *root, Elements got, Elements want, Phrase *how) {
    ToleranceKind kind = kind_of(root);
    int64_t size = node_size(root->value);
    Distance d = distance_between(got, want, origin_of(b, root, &(Elements){0}), size,
                                  floor_for(kind, size, b->typical[kind]), false);
    if (size) *how = phrase_distance(d, root->value->shape);
    return d.error > tolerance_for(&b->options->tolerances, kind, root->name);
}

static void find_typical_sizes(Bisector *b, const Graph *graph, Scalar **values) {
    double sums[TOLERANCE_KINDS] = {0}, counts[TOLERANCE_KINDS] = {0};
    for (int i = 0; i < graph->roots.count; i++) {
        const Root *root = &graph->roots.items[i];
        if (!root->target || !is_watched(root)) continue;
        sums[kind_of(root)] += sum_of_squares((Elements){NULL, values[i], root->value->dtype},
                                              origin_of(b, root, &(Elements){0}), node_size(root->value));
        counts[kind_of(root)] += (double)node_size(root->value);
    }
    for (int kind = 0; kind < TOLERANCE_KINDS; kind++)
        if (counts[kind] > 0 && b->typical[kind] == 0) b->typical[kind] = sqrt(sums[kind] / counts[kind]);
}

static void see_pass(void *context, const char *pass, const Graph *graph) {
    Bisector *b = context;
    Scalar **values = is_over(b) ? NULL : interpret(graph, (Feed){feed, b}, &b->arena, b->error);
    if (values) find_typical_sizes(b, graph, values);
    for (int i = 0; values && i < graph->roots.count && !is_over(b); i++) {
        const Root *root = &graph->roots.items[i];
        Elements got = {NULL, values[i], root->value->dtype};
        const Elements *reference = map_get(&b->references, key_of(b, root));
        const StoredTensor *expected =
            b->options->expected ? tensor_find(b->options->expected, root->name) : NULL;
        Phrase how;
        if (!is_watched(root)) continue;
        if (reference && is_off(b, root, got, *reference, &how))
            text_printf(b->verdict, "the pass '%s' is the first to change '%s': %s", pass, root->name,
                        how.text);
        if (reference) continue;
        map_put(&b->arena, &b->references, key_of(b, root), arena_copy(&b->arena, &got, sizeof got));
        if (expected && shape_equal(expected->shape, root->value->shape) &&
            is_off(b, root, got, (Elements){expected}, &how))
            text_printf(b->verdict,
                        "even the interpreter's '%s' is off, as soon as the pass '%s' makes it, so look at "
                        "the model, the expected file or that pass: %s",
                        root->name, pass, how.text);
    }
}

// Puts the first weights and state back, and runs.
static Executable *run(Bisector *b, const Program *program) {
    Engine *engine = b->engine;
    Executable *executable = device_load(engine->device, program, b->error);
    for (int port = 0; executable && port < program->inputs.count; port++) {
        const TensorSpec *tensor = &program->inputs.items[port].tensor;
        const Scalar *values = b->inputs[signature_find_input(&b->model->signature, tensor->name)];
        for (int64_t i = 0; i < shape_size(tensor->shape); i++)
            scalar_store(tensor->dtype, executable_input(executable, port), i, values[i]);
    }
    return executable &&
                   weights_load(&b->model->signature, &b->options->weights, engine->device, (Sink){0},
                                b->error) &&
                   device_clear(engine->device, SPACE_STATE, program->state_bytes, b->error) &&
                   device_run(engine->device, executable, &b->settings, false, b->error)
               ? executable
               : NULL;
}

// In elements. A value that lies in a loop's rows is compared as the last turn left it.
static int64_t start_of_last_turn(const Fusion *f, const Node *node) {
    const Node *rows = rows_around(f, node);
    if (!rows) return 0;
    int64_t row = row_in_turn(rows, section_turns(f->graph, rows->section) - 1);
    return row * node_size(rows->op == &op_part ? rows : rows->in[0]);
}

static Elements read_stored(Bisector *b, Fusion *f, const Node *node) {
    const Placement *own = &f->of[node->id];
    const Node *owner = own->buffer->owner;
    const Variable *variable = is_variable(owner) ? variable_of(&b->model->signature, owner) : NULL;
    Space space = variable ? variable_space(variable) : is_lasting_copy(owner) ? SPACE_COPIES : SPACE_ARENA;
    int64_t offset = variable ? variable->offset : own->buffer->offset;
    const char *data = device_read(b->engine->device, space, offset, own->buffer->bytes, b->error);
    Scalar *values = NEW_ARRAY(&b->arena, Scalar, node_size(node));
    int64_t start = start_of_last_turn(f, node);
    for (int64_t i = 0; data && i < node_size(node); i++)
        values[i] = scalar_load(node->dtype, data, start + layout_offset(&own->home, i));
    return (Elements){NULL, values, node->dtype};
}

static double root_mean_square(const Node *node, const Scalar *values) {
    return sqrt(sum_of_squares((Elements){NULL, values, node->dtype}, NULL, node_size(node)) /
                (double)max64(node_size(node), 1));
}

// Of attention. Each kernel keeps them in a form of its own.
static bool is_statistics(const Node *node) {
    return node->op == &op_result && node->in[0]->op == &op_flash_attention;
}

// All values are roots, so a value's number among them is its id. A scatter overwrites its base, and a
// loop its carries. An update overwrites the copies of its weight.
static void check_kernels(Bisector *b, Fusion *f, const Program *program, const EmitNotes *notes) {
    Graph probes = {.names = f->graph->names, .nodes = f->graph->nodes, .loop_turns = f->graph->loop_turns};
    bool *overwritten = NEW_ARRAY(&b->arena, bool, probes.nodes.count);
    for (int id = 0; id < probes.nodes.count; id++) {
        Node *node = probes.nodes.items[id];
        VEC_PUSH(&b->arena, probes.roots, (Root){ROOT_RESULT, "value", node});
        if (node->op->kind == KIND_SCATTER || node->op == &op_carry)
            overwritten[beneath_views(node->in[0])->id] = true;
        overwritten[id] |= node->op == &op_carry;
    }
    for (const Root *root = f->graph->roots.items; root < END_OF(f->graph->roots); root++)
        if (root->kind == ROOT_UPDATE) overwritten[root->target->id] = true;
    for (int id = 0; id < probes.nodes.count; id++) {
        const Node *node = probes.nodes.items[id];
        for (int i = 0; is_lasting_copy(node) && node->op == &op_cat && i < node->count; i++)
            overwritten[id] |= overwritten[beneath_views(node->in[i])->id];
    }
    Scalar **values = interpret(&probes, (Feed){feed, b}, &b->arena, b->error);
    for (int g = 0, launch = 0; values && g < f->groups.count; g++) {
        const Group *group = f->groups.items[g];
        double floor = 0; // what cancels to nothing is judged on the scale of its operands
        while (launch + 1 < notes->times.count && notes->times.items[launch] < group->time) launch++;
        for (int m = 0; m < group->members.count && !is_over(b); m++) {
            const Node *node = group->members.items[m], *first = node->in[0];
            if (dtype_is_float(first->dtype)) {
                double size = root_mean_square(first, values[first->id]);
                bool has_cancelled = m && beneath_views(first) == group->members.items[m - 1] && size < floor;
                if (!has_cancelled) floor = 0.01 * size;
            }
            if (!f->of[node->id].stored || overwritten[node->id] || is_statistics(node)) continue;
            Distance d =
                distance_between(read_stored(b, f, node), (Elements){NULL, values[node->id], node->dtype},
                                 NULL, node_size(node), floor, true);
            if (d.error > b->options->tolerances.of[node->phase == PHASE_FORWARD  ? OF_VALUE
                                                    : node->phase == PHASE_UPDATE ? OF_UPDATE
                                                                                  : OF_GRADIENT])
                text_printf(
                    b->verdict,
                    "launch %d, of kernel %" PRId64 " (%s), is the first to leave the interpreter, in %s: %s",
                    launch, program->launches.items[launch].kernel, launch_kernel(program, launch)->summary,
                    node->origin.label ? node->origin.label : node->op->name,
                    phrase_distance(d, node->shape).text);
        }
    }
}

static void check_results(Bisector *b, const Graph *graph, const Executable *ran) {
    for (int i = 0, port = 0; i < graph->roots.count && !is_over(b); i++) {
        const Root *root = &graph->roots.items[i];
        const Elements *reference = map_get(&b->references, key_of(b, root));
        if (!is_watched(root)) continue;
        const char *data =
            root->kind != ROOT_UPDATE
                ? ran->results[port++]
                : device_read(b->engine->device, SPACE_WEIGHTS,
                              b->model->signature.params.items[root->target->attrs[SOURCE_VALUE].i].offset,
                              node_bytes(root->value), b->error);
        Phrase how;
        if (reference && is_off(b, root,
                                (Elements){NULL, widen(b, root->value->dtype, data, node_size(root->value)),
                                           root->value->dtype},
                                *reference, &how))
            text_printf(b->verdict,
                        "the pass 'memory' is at fault, since '%s' is right only if no memory is reused: %s",
                        root->name, how.text);
    }
}

static void search(Bisector *b) {
    EmitNotes notes;
    PassContext context = engine_pass_context(b->engine, b->model, b->options->goal, b->error);
    context.observer = (Observer){see_pass, b};
    context.keeps_values = true;
    context.notes = &notes;
    Program *program = program_new();
    program->key = "bisect";
    VEC_PUSH(&b->engine->plan.arena, b->engine->plan.programs, program);
    Fusion *f = run_pipeline(b->model->builder.graph, &context);
    if (f && !is_over(b) && emit_program(f, b->engine->target, &context, program) && run(b, program))
        check_kernels(b, f, program, &notes);
    const Executable *ran = f && !is_over(b) ? run(b, b->feeder.full->program) : NULL;
    if (ran) check_results(b, f->graph, ran);
    fusion_free(f);
}

bool bisect(Engine *engine, const BisectOptions *options, Text *verdict, Error *error) {
    enum { SAFE_LOSS_SCALE = 128 };
    Bisector b = {.engine = engine, options, verdict, error};
    if (feeder_open(&b.feeder, engine, options->inputs, (Request){options->goal}, error)) {
        Request request = feeder_request(&b.feeder, b.feeder.batch);
        b.model = engine_lower(engine, &request, error);
    }
    if (b.model && weights_load(&b.model->signature, &options->weights, engine->device, (Sink){0}, error) &&
        load_sources(&b)) {
        b.settings = (StepSettings){1, 1, .rates = b.model->signature.train.rates, SAFE_LOSS_SCALE};
        const Executable *ran = run(&b, b.feeder.full->program);
        if (ran) b.cells = ran->settings;
        if (ran) search(&b);
    }
    model_free(b.model);
    feeder_close(&b.feeder);
    arena_free(&b.arena);
    return !error->status;
}
