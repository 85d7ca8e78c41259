#include "diagnose/trace.h"

#include <math.h>
#include <string.h>

#include "codegen/emit.h"
#include "ir/build.h"

static bool is_measured(const Node *node) {
    return dtype_is_float(node->dtype) && node->op->kind != KIND_VIEW && node->op->kind != KIND_FULL &&
           node_size(node);
}

// A graph whose one result lists the peak of each measured node, in the order of `measured`.
static Graph *with_probes(const Graph *step, Nodes *measured, Arena *arena, Error *error) {
    Rewriter r = rewriter_new(step, error);
    Builder *b = &r.b;
    Nodes peaks = {0};
    rewrite_nodes(&r, NULL);
    for (int id = 0; id < step->nodes.count; id++) {
        if (!r.uses[id] || !is_measured(step->nodes.items[id])) continue;
        Node *size = ir_unary(b, &op_abs, ir_cast(b, r.map[id], F32));
        VEC_PUSH(&r.scratch, peaks, ir_reshape(b, ir_reduce(b, &op_amax, size, all_axes(size)), SHAPE(1)));
        VEC_PUSH(arena, *measured, step->nodes.items[id]);
    }
    graph_add_root(b->graph, (Root){ROOT_RESULT, "peaks",
                                    peaks.count ? ir_cat(b, peaks.items, peaks.count, 0)
                                                : ir_full(b, SHAPE(1), F32, 0)});
    return rewriter_finish(&r);
}

static Program *compile_probes(Engine *engine, Trace *trace, Nodes *measured, Error *error) {
    PassContext context = engine_pass_context(engine, trace->model, GOAL_GRADIENTS, error);
    trace->step = build_step(trace->model->builder.graph, &context);
    Graph *probed = trace->step ? with_probes(trace->step, measured, &trace->model->arena, error) : NULL;
    Fusion *fusion = probed ? plan_step(probed, &context) : NULL;
    Program *program = program_new();
    program->key = "trace";
    VEC_PUSH(&engine->plan.arena, engine->plan.programs, program);
    bool ok = fusion && emit_program(fusion, engine->target, &context, program);
    fusion_free(fusion);
    graph_free(probed);
    return ok ? program : NULL;
}

typedef enum { FROM_PORTS, TO_PORTS } Direction;

static void copy_input(const Executable *executable, const char *name, char *whole, Direction direction) {
    for (int i = 0; i < executable->program->inputs.count; i++) {
        const Port *port = &executable->program->inputs.items[i];
        DType dtype = port->tensor.dtype;
        if (strcmp(port->tensor.name, name) != 0) continue;
        char *own =
            direction == TO_PORTS ? executable_input((Executable *)executable, i) : executable->inputs[i];
        for (int64_t at = 0; at < shape_size(port->tensor.shape); at += port_run(port)) {
            char *in_port = own + dtype_size(dtype, at),
                 *in_whole = whole + dtype_size(dtype, port_place(port, at));
            memcpy(direction == TO_PORTS ? in_port : in_whole, direction == TO_PORTS ? in_whole : in_port,
                   (size_t)dtype_size(dtype, port_run(port)));
        }
    }
}

// Loading may move the arena, so the inputs are carried across. Probes may read more of them than this rank
// had. What no rank had cannot have mattered, and is zero.
static Executable *load_with_inputs_of(Engine *engine, const Program *program, const Executable *last,
                                       Model *model, Error *error) {
    const InputSpec *inputs = model->signature.inputs.items;
    int count = model->signature.inputs.count;
    char **values = NEW_ARRAY(&model->arena, char *, count);
    for (int i = 0; i < count; i++) {
        int64_t bytes = tensor_bytes(&inputs[i].tensor);
        values[i] = arena_alloc(&model->arena, (size_t)bytes);
        copy_input(last, inputs[i].tensor.name, values[i], FROM_PORTS);
        if (!ranks_merge_bits(engine->device->ranks, BITS_OR, values[i], bytes, error)) return NULL;
    }
    Executable *executable = device_load(engine->device, program, error);
    for (int i = 0; executable && i < count; i++)
        copy_input(executable, inputs[i].tensor.name, values[i], TO_PORTS);
    return executable;
}

bool trace_step(Engine *engine, const Request *request, const Executable *last, const StepSettings *settings,
                Trace *trace, Error *error) {
    *trace = (Trace){engine_lower(engine, request, error)};
    if (!trace->model) return false;
    Arena *arena = &trace->model->arena;
    Nodes measured = {0};
    const Program *program = compile_probes(engine, trace, &measured, error);
    Executable *executable = program ? load_with_inputs_of(engine, program, last, trace->model, error) : NULL;
    if (!executable || !device_run(engine->device, executable, settings, false, error)) return false;
    int fault = executable_fault(executable);
    if (fault >= 0) return FAIL(error, "%s: an index is out of range", program->checks.items[fault].where);
    trace->peaks = NEW_ARRAY(arena, double, trace->step->nodes.count);
    for (int i = 0; i < measured.count; i++)
        trace->peaks[measured.items[i]->id] = scalar_load(F32, executable->results[0], i).f;
    return true;
}

void trace_free(Trace *trace) {
    graph_free(trace->step);
    model_free(trace->model);
}

const Node *trace_root(const Trace *trace, const char *name) {
    for (int i = 0; i < trace->step->roots.count; i++)
        if (!strcmp(trace->step->roots.items[i].name, name)) return trace->step->roots.items[i].value;
    return NULL;
}

// Follows the operand that `blame` rates highest, the earliest among equals, until it rates none above 0.
static const Node *follow(const Trace *trace, const Node *node, int (*blame)(const Node *, double peak)) {
    for (const Node *next = beneath_views(node); next;) {
        node = next;
        next = NULL;
        for (int i = 0, best = 0; i < node->count; i++) {
            const Node *operand = beneath_views(node->in[i]);
            int rating = is_measured(operand) ? blame(operand, trace->peaks[operand->id]) : 0;
            if (rating < best || !rating || (next && rating == best && next->id < operand->id)) continue;
            next = operand;
            best = rating;
        }
    }
    return node;
}

static int blame_nan(const Node *node, double peak) { return isnan(peak) != 0; }
static int blame_infinity(const Node *node, double peak) { return isinf(peak) != 0; }

static bool writes_infinity(const Node *node) {
    for (int i = 0; i < node->count; i++)
        if (is_full_of(node->in[i], INFINITY) || is_full_of(node->in[i], -INFINITY)) return true;
    return false;
}

// A NaN usually comes of an overflow further back. But if that infinity was meant, as a mask's is, the NaN is
// the fault.
const Node *trace_non_finite(const Trace *trace, const Node *value) {
    double peak = trace->peaks[beneath_views(value)->id];
    if (isfinite(peak)) return NULL;
    const Node *first_nan = follow(trace, value, blame_nan),
               *first_infinity = follow(trace, first_nan, blame_infinity);
    return isnan(peak) && writes_infinity(first_infinity) ? first_nan : first_infinity;
}

// A zero gradient from above explains more than a zero activation, and that more than a zero parameter.
static int blame_zero(const Node *node, double peak) {
    return peak != 0 ? 0 : node->phase == PHASE_BACKWARD ? 3 : node->count ? 2 : 1;
}

const Node *trace_zero(const Trace *trace, const Node *value) { return follow(trace, value, blame_zero); }

const char *describe_origin(const Node *node, Arena *arena) {
    SourcePos pos = node->origin.pos;
    const char *place = pos.file ? arena_format(arena, "%s:%d:%d: ", pos.file, pos.line, pos.column) : "";
    if (node->op != &op_input && node->op != &op_param)
        return arena_format(arena, "%s%s", place, node->origin.label ? node->origin.label : node->op->name);
    return arena_format(arena, "%sthe %s '%s'", place, node->op == &op_input ? "input" : "parameter",
                        node->name);
}

const char *describe_non_finite(const Trace *trace, const Node *culprit, Arena *arena) {
    const char *what = isnan(trace->peaks[culprit->id]) ? "NaN" : "infinity",
               *where = describe_origin(culprit, arena);
    if (!culprit->count) return arena_format(arena, "%s holds %s", where, what);
    return arena_format(arena, "%s was the first to produce %s%s%s", where, what,
                        culprit->phase == PHASE_BACKWARD ? ", in its gradient" : "",
                        culprit->dtype == F16 ? ": a value overflowed f16, whose largest is 65504" : "");
}
