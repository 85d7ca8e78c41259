#include "support/simulation.h"

#include "ir/build.h"
#include "ir/interpret.h"

void simulation_open(Simulation *s, const EngineOptions *options, Goal goal) {
    *s = (Simulation){0};
    EXPECT(engine_open(&s->engine, options, &s->error), &s->error);
    s->model = engine_lower(&s->engine, &(Request){goal}, &s->error);
    EXPECT(s->model, &s->error);
    s->context = engine_pass_context(&s->engine, s->model, goal, &s->error);
}

void simulation_close(Simulation *s) {
    graph_free(s->step);
    model_free(s->model);
    engine_close(&s->engine);
}

static int64_t index_of(const Node *source) { return source->attrs[SOURCE_VALUE].i; }

static const Scalar *setting_value(const Node *source) {
    static const double settings[SETTING_FIRST_RANDOM_KEY] = {
        [SETTING_STEP] = 3, [SETTING_LR] = 0.1, [SETTING_WEIGHT_DECAY] = 0.1, [SETTING_LOSS_SCALE] = 1};
    int64_t index = index_of(source);
    double number = index < SETTING_FIRST_RANDOM_KEY ? settings[index] : 1000003 * (double)index;
    Scalar value = scalar_cast((Scalar){.f = number}, F32, source->dtype);
    return arena_copy(&test_arena, &value, sizeof value);
}

static const Scalar *stored_values(const char *path, const Node *source) {
    const double *numbers = read_tensor(path, source->name).values;
    Scalar *values = NEW_ARRAY(&test_arena, Scalar, node_size(source));
    for (int64_t i = 0; i < node_size(source); i++)
        values[i] = scalar_cast((Scalar){.f = numbers[i]}, F32, source->dtype);
    return values;
}

static const Scalar *make_source(Simulation *s, const Node *source) {
    if (source->op == &op_setting) return setting_value(source);
    bool is_state = source->op == &op_state;
    if (!s->folder || is_state)
        return seeded_values(&s->engine, &(TensorSpec){source->name, source->dtype, source->shape}, is_state);
    const char *file = source->op == &op_input ? "inputs" : "weights";
    return stored_values(FORMAT("%s/%s.safetensors", s->folder, file), source);
}

// The node of the whole step that a source of any graph stands for.
static const Node *whole_source(const Simulation *s, const Node *source) {
    for (Node **node = s->step->nodes.items; node < END_OF(s->step->nodes); node++)
        if ((*node)->op == source->op && index_of(*node) == index_of(source)) return *node;
    fail_test(FORMAT("the whole step does not read %s", source->name));
}

static const Scalar *feed_whole(void *context, const Node *source) {
    Simulation *s = context;
    const Scalar **values = &s->sources[whole_source(s, source)->id];
    if (!*values) *values = make_source(s, whole_source(s, source));
    return *values;
}

void simulation_run_whole(Simulation *s) {
    EXPECT(s->step, &s->error);
    s->sources = NEW_ARRAY(&test_arena, const Scalar *, s->step->nodes.count);
    s->expected = interpret(s->step, (Feed){feed_whole, s}, &test_arena, &s->error);
    EXPECT(s->expected, &s->error);
}

typedef struct {
    Simulation *simulation;
    Mesh mesh;
    Arena *arena;
} Rank;

static bool holds_element(Split split, Mesh mesh, Shape whole, int64_t element) {
    if (!split.over) return true;
    int64_t place = element / shape_span(whole, split.axis + 1, whole.rank) % whole.dims[split.axis];
    int segment = 0;
    while (has_segments(split) && place >= split.units * split.widths[segment])
        place -= split.units * split.widths[segment++];
    int64_t unit = place / (has_segments(split) ? split.widths[segment] : split.inner) % split.units;
    Span share = split_share(split, mesh);
    return unit >= share.first && unit < share.first + share.count;
}

// What the rank keeps of a value that is stored as `source` is.
static const Scalar *own_part(const Rank *rank, const Node *source, const Scalar *values) {
    if (source->op != &op_param && source->op != &op_state) return values;
    const Signature *signature = &rank->simulation->model->signature;
    const Variable *param = variable_of(signature, source);
    Shape whole = whole_source(rank->simulation, source)->shape;
    Scalar *part = NEW_ARRAY(rank->arena, Scalar, shape_size(whole));
    int64_t count = 0;
    for (int64_t i = 0; i < shape_size(whole); i++)
        if (stage_holds(param, rank->mesh) && holds_element(param->splits[BY_TP], rank->mesh, whole, i) &&
            holds_element(param->splits[BY_DATA], rank->mesh, whole, i))
            part[count++] = values[i];
    assert_int_equal(count, node_size(source));
    return part;
}

static const Scalar *own_rows(const Rank *rank, const Node *input, const Scalar *values) {
    Scalar *own = NEW_ARRAY(rank->arena, Scalar, node_size(input));
    int64_t size = node_size(input) / input->shape.dims[0];
    for (int64_t i = 0; i < node_size(input); i++)
        own[i] = values[row_in_batch(input_rows(input), i / size) * size + i % size];
    return own;
}

static const Scalar *feed_rank(void *context, const Node *source) {
    const Rank *rank = context;
    bool has_own_rows = source->op == &op_input && input_rows(source).batch;
    return (has_own_rows ? own_rows : own_part)(rank, source, feed_whole(rank->simulation, source));
}

static const double *as_numbers(const Scalar *values, const Node *node, Arena *arena) {
    double *numbers = NEW_ARRAY(arena, double, node_size(node));
    for (int64_t i = 0; i < node_size(node); i++) numbers[i] = scalar_number(values[i], node->dtype);
    return numbers;
}

// Legalize drops such a root.
static bool updates_nothing(const Rank *rank, const Root *root) {
    if (root->kind != ROOT_UPDATE) return false;
    return !variable_part_bytes(variable_of(&rank->simulation->model->signature, root->target), rank->mesh);
}

static const char *find_wrong_root(const Rank *rank, const SimulatedRank *run, double tolerance) {
    const Simulation *s = rank->simulation;
    for (int i = 0, next = 0; i < s->step->roots.count; i++) {
        const Root *whole = &s->step->roots.items[i];
        bool is_kept =
            next < run->graph->roots.count && !strcmp(run->graph->roots.items[next].name, whole->name);
        if (!is_kept && updates_nothing(rank, whole)) continue;
        if (!is_kept) return FORMAT("rank %d lacks '%s'", rank->mesh.rank, whole->name);
        const Scalar *result = run->results[next];
        const Root *root = &run->graph->roots.items[next++];
        const Node *value = root->value;
        bool updates = root->kind == ROOT_UPDATE;
        if (!shape_equal(value->shape, (updates ? root->target : whole->value)->shape))
            return FORMAT("'%s' has the wrong shape on rank %d", root->name, rank->mesh.rank);
        const Scalar *expected = updates ? own_part(rank, root->target, s->expected[i]) : s->expected[i];
        double error = relative_error(as_numbers(result, value, rank->arena),
                                      as_numbers(expected, value, rank->arena), node_size(value), 1e-3);
        if (error > tolerance)
            return FORMAT("'%s' is off by %g on rank %d", root->name, error, rank->mesh.rank);
    }
    return NULL;
}

const char *simulation_fault(Simulation *s, Graph *const *graphs, double tolerance) {
    Arena arena = {0};
    Error error = {0};
    Mesh mesh = s->model->signature.mesh;
    int count = mesh_size(mesh);
    Rank *ranks = NEW_ARRAY(&arena, Rank, count);
    SimulatedRank *runs = NEW_ARRAY(&arena, SimulatedRank, count);
    for (mesh.rank = 0; mesh.rank < count; mesh.rank++) {
        ranks[mesh.rank] = (Rank){s, mesh, &arena};
        runs[mesh.rank] = (SimulatedRank){graphs[mesh.rank], {feed_rank, &ranks[mesh.rank]}};
    }
    const char *fault = interpret_ranks(runs, mesh, &arena, &error) ? NULL : FORMAT("%s", error.message);
    for (int r = 0; r < count && !fault; r++) fault = find_wrong_root(&ranks[r], &runs[r], tolerance);
    for (int r = 0; r < count; r++) graph_free(graphs[r]);
    arena_free(&arena);
    return fault;
}

static void keep_legal_graph(void *context, const char *pass, const Graph *graph) {
    Graph **kept = context;
    if (!strcmp(pass, "legalize")) *kept = graph_decompose(graph, &(Error){0});
}

// After every pass that makes a graph. NULL after an error.
static Graph *graph_of_rank(Simulation *s, int rank, MemoryChoices memory) {
    Graph *legal = NULL;
    PassContext context = s->context;
    context.memory = memory;
    context.observer = (Observer){keep_legal_graph, &legal};
    s->model->signature.mesh.rank = rank;
    Mesh mesh = s->model->signature.mesh;
    bool builds_again = mesh.cp > 1 || mesh.pp > 1; // since passes that build the step depend on those
    fusion_free(builds_again ? run_pipeline(s->model->builder.graph, &context)
                             : plan_step(s->step, &context));
    return legal;
}

void expect_division_agrees(Simulation *s, Mesh mesh, MemoryChoices memory) {
    Signature *signature = &s->model->signature;
    signature->mesh = mesh;
    for (Variable *param = signature->params.items; param < END_OF(signature->params); param++)
        variable_place_like(param, &(Variable){0});
    EXPECT(choose_param_splits(s->model->builder.graph, signature, &s->error), &s->error);
    signature_lay_out(signature);
    Graph **graphs = NEW_ARRAY(&test_arena, Graph *, mesh_size(mesh));
    for (int rank = 0; rank < mesh_size(mesh); rank++) {
        graphs[rank] = graph_of_rank(s, rank, memory);
        EXPECT(graphs[rank], &s->error);
    }
    // Constants fold in f32.
    const char *fault = simulation_fault(s, graphs, 1e-5);
    if (fault)
        fail_test(FORMAT("%s with tp %d, fsdp %d, dp %d, ep %d, cp %d, pp %d and %d micro-batches: %s",
                         s->folder, mesh.tp, mesh.fsdp, mesh.dp, mesh.ep, mesh.cp, mesh.pp,
                         memory.micro_batches, fault));
}
