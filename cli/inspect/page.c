// The HTML report: templates/page.html with the style, the script and the plan's facts put into it.
#include <string.h>

#include "base/embedded.h"
#include "base/files.h"
#include "base/template.h"
#include "cli/inspect/inspect.h"

static const char *module_of(const Node *node) { return node->origin.module ? node->origin.module : ""; }

// The IR nodes that one node of the model became. They are adjacent, and share one label.
typedef struct {
    int first, end;
    const Node *result; // NULL if they are all constants
} NodeRange;

static NodeRange span_from(const Graph *graph, int first) {
    NodeRange span = {.first = first, .end = first};
    for (; span.end < graph->nodes.count; span.end++) {
        const Node *node = graph->nodes.items[span.end];
        if (node->origin.label != graph->nodes.items[first]->origin.label) break;
        if (node->op->kind != KIND_FULL) span.result = node;
    }
    return span;
}

// `places` has each IR node's place in the list of the model's nodes, or -1.
static void reads_as_json(const Graph *graph, NodeRange span, const int *places, JsonTree *list) {
    for (int id = span.first; id < span.end; id++) {
        const Node *node = graph->nodes.items[id];
        for (int i = 0; i < node->count; i++) {
            int from = places[node->in[i]->id];
            bool is_iota = beneath_views(node->in[i])->op->kind == KIND_IOTA; // which nodes share by accident
            if (from >= 0 && from != places[span.result->id] && !is_iota) json_add_integer(list, NULL, from);
        }
    }
}

static void model_as_json(Inspection *in, JsonTree *list) {
    const Graph *graph = in->anatomy.model->builder.graph;
    int *places = NEW_ARRAY(&in->arena, int, graph->nodes.count);
    int listed = 0;
    for (NodeRange span = {0}; span.end < graph->nodes.count;) {
        span = span_from(graph, span.end);
        for (int id = span.first; id < span.end; id++)
            places[id] = graph->nodes.items[id]->op->kind == KIND_FULL ? -1 : listed;
        if (!span.result) continue;
        listed++;

        const Node *head = graph->nodes.items[span.first];
        SourcePos pos = head->origin.pos;
        bool is_declared = head->op == &op_input || head->op == &op_param;
        JsonTree *entry = json_add_object(list, NULL);
        json_add_string(entry, "label", head->origin.label);
        json_add_string(entry, "module", module_of(head));
        json_add_string(entry, "kind", is_declared ? head->op->name : "node");
        json_add_string(entry, "source", arena_format(&in->arena, "%s:%d", path_name(pos.file), pos.line));
        json_add_integers(entry, "shape", span.result->shape.dims, span.result->shape.rank);
        reads_as_json(graph, span, places, json_add_list(entry, "reads"));
    }
}

// Of one turn: a kernel takes the compiler's estimate, and a collective moves at the link's speed.
static double modelled_nanoseconds(const Inspection *in, const KernelInfo *kernel) {
    enum { LATENCY = 10000 };
    if (is_collective(kernel))
        return LATENCY + (double)kernel->bytes / target_traits[in->program->kind].link_bytes_a_nanosecond;
    if (on_accelerator(in->program)) return (double)kernel->nanoseconds;
    int64_t busy_threads = max64(min64(in->engine->device->threads, kernel->pieces), 1);
    return (double)kernel->nanoseconds / (double)busy_threads;
}

static const char *phase_of_launch(const Inspection *in, int index) {
    static const char *const phases[] = {[PHASE_FORWARD] = "forward",
                                         [PHASE_BACKWARD] = "backward",
                                         [PHASE_CLIP] = "backward",
                                         [PHASE_UPDATE] = "update"};
    if (is_collective(launch_kernel(in->program, index))) return "collective";
    int last = in->anatomy.contents[index].count - 1;
    return phases[in->anatomy.contents[index].items[last]->phase];
}

// A model, not a measurement: collectives run one at a time, beside the kernels. A loop is shown once, with
// the time of all its turns.
static void timeline_as_json(Inspection *in, JsonTree *list) {
    const Program *program = in->program;
    double *collective_ends = NEW_ARRAY(&in->arena, double, program->launches.count + 1);
    int collectives = 0;
    double now = 0;
    for (int i = 0; i < program->launches.count; i++) {
        const Launch *launch = &program->launches.items[i];
        const KernelInfo *kernel = launch_kernel(program, i);
        double length = (double)launch->turns * modelled_nanoseconds(in, kernel);
        now = fmax(now, collective_ends[launch->awaits]);
        double start = now;
        if (is_collective(kernel)) {
            start = fmax(now, collective_ends[collectives]);
            collective_ends[++collectives] = start + length;
        } else {
            now += length;
        }
        JsonTree *entry = json_add_object(list, NULL);
        json_add_string(entry, "label", launch->label);
        json_add_string(entry, "phase", phase_of_launch(in, i));
        json_add_string(entry, "module", module_of(in->anatomy.contents[i].items[0]));
        json_add_integer(entry, "kernel", launch->kernel);
        json_add_f32(entry, "start", 1e-9 * start);
        json_add_f32(entry, "seconds", 1e-9 * length);
    }
}

static void print_facts(Inspection *in, Text *out) {
    Text summary = {0};
    describe_summary(in, &summary);
    JsonTree *facts = json_new_object();
    summary_as_json(in, false, facts);
    json_add_string(facts, "summary", text_finish(&summary, &in->arena).data);
    buffers_as_json(in, facts);
    kernels_as_json(in, facts);
    model_as_json(in, json_add_list(facts, "nodes"));
    timeline_as_json(in, json_add_list(facts, "timeline"));
    json_print_inline(out, facts);
    json_free(facts);
}

// With no "<" left, no name can end the script element that holds the facts.
static const char *facts_for_script(Inspection *in) {
    Text facts = {0}, escaped = {0};
    print_facts(in, &facts);
    for (const char *c = facts.data; *c; c++) {
        if (*c == '<')
            text_put(&escaped, "\\u003c");
        else
            text_append(&escaped, c, 1);
    }
    text_free(&facts);
    return text_finish(&escaped, &in->arena).data;
}

bool write_page(Inspection *in, const char *path, Error *error) {
    Map blanks = {0};
    fill_blank(&in->arena, &blanks, "page.css", embedded_find("cli/page.css")->contents.data);
    fill_blank(&in->arena, &blanks, "page.js", embedded_find("cli/page.js")->contents.data);
    fill_blank(&in->arena, &blanks, "facts", facts_for_script(in));
    Text page = {0};
    expand_template(&page, embedded_find("cli/page.html")->contents.data, &blanks);
    bool ok = write_file(path, text_bytes(&page), error);
    text_free(&page);
    return ok;
}
