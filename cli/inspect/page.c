// The HTML report: templates/page.html with the style, the script and the plan's facts put into it.
#include <string.h>

#include "base/embedded.h"
#include "base/files.h"
#include "cli/inspect/inspect.h"

// The IR nodes that one node of the model became are adjacent, and share one label.
static void model_as_json(Inspection *in, Text *out) {
    const Graph *graph = in->anatomy.model->builder.graph;
    int *numbers = NEW_ARRAY(&in->arena, int, graph->nodes.count), count = 0;
    text_put(out, ", \"nodes\": [");
    for (int first = 0, end; first < graph->nodes.count; first = end) {
        const Node *head = graph->nodes.items[first], *last = NULL;
        for (end = first;
             end < graph->nodes.count && graph->nodes.items[end]->origin.label == head->origin.label; end++) {
            if (graph->nodes.items[end]->op == &op_full) continue;
            last = graph->nodes.items[end];
            numbers[end] = count + 1;
        }
        if (!last) continue;
        put_string(out, count++ ? ", {" : "{", "label", head->origin.label);
        put_string(out, ", ", "module", head->origin.module ? head->origin.module : "");
        put_string(out, ", ", "kind",
                   head->op == &op_input || head->op == &op_param ? head->op->name : "node");
        put_string(
            out, ", ", "source",
            arena_format(&in->arena, "%s:%d", path_name(head->origin.pos.file), head->origin.pos.line));
        text_printf(out, ", \"shape\": %s, \"reads\": [", phrase_shape(last->shape).text);
        for (int id = first, listed = 0; id < end; id++)
            for (int i = 0; i < graph->nodes.items[id]->count; i++) {
                int from = numbers[graph->nodes.items[id]->in[i]->id];
                // Nodes share their iotas by accident.
                if (from && from != count && beneath_views(graph->nodes.items[id]->in[i])->op != &op_iota)
                    text_printf(out, "%s%d", listed++ ? ", " : "", from - 1);
            }
        text_put(out, "]}");
    }
    text_put(out, "]");
}

// A model, not a measurement: kernels take the compiler's estimates, and collectives move at one speed, one
// at a time.
static void timeline_as_json(Inspection *in, Text *out) {
    enum { HOST_BYTES_A_NANOSECOND = 5, NVLINK_BYTES_A_NANOSECOND = 400, LATENCY = 10000 };
    static const char *const phases[] = {"forward", "backward", "backward", "update"};
    const Program *program = in->program;
    double *ends = NEW_ARRAY(&in->arena, double, program->launches.count + 1), now = 0;
    text_put(out, ", \"timeline\": [");
    for (int i = 0, started = 0; i < program->launches.count; i++) {
        const Launch *launch = &program->launches.items[i];
        const KernelInfo *kernel = launch_kernel(program, i);
        const Node *main = in->anatomy.contents[i].items[0];
        double start = now = fmax(now, ends[launch->awaits]), length;
        if (is_collective(kernel)) {
            start = fmax(now, ends[started]);
            length = LATENCY + (double)kernel->bytes /
                                   (program->toolkit ? NVLINK_BYTES_A_NANOSECOND : HOST_BYTES_A_NANOSECOND);
            ends[++started] = start + length;
        } else {
            now += length =
                (double)kernel->nanoseconds /
                (program->toolkit ? 1 : (double)max64(min64(in->engine->device->threads, kernel->pieces), 1));
        }
        put_string(out, i ? ", {" : "{", "label", launch->label);
        put_string(out, ", ", "phase",
                   is_collective(kernel)
                       ? "collective"
                       : phases[in->anatomy.contents[i].items[in->anatomy.contents[i].count - 1]->phase]);
        put_string(out, ", ", "module", main->origin.module ? main->origin.module : "");
        put_count(out, "kernel", launch->kernel);
        put_number(out, "start", 1e-9 * start);
        put_number(out, "seconds", 1e-9 * length);
        text_put(out, "}");
    }
    text_put(out, "]");
}

// With no "<" left, no name can end the script element that holds the facts.
static void put_facts(Inspection *in, Text *page) {
    Text facts = {0}, summary = {0};
    describe_summary(in, &summary);
    summary_as_json(in, false, &facts);
    put_string(&facts, ", ", "summary", summary.data);
    buffers_as_json(in, &facts);
    kernels_as_json(in, &facts);
    model_as_json(in, &facts);
    timeline_as_json(in, &facts);
    text_put(&facts, "}");
    for (const char *c = facts.data; *c; c++) {
        if (*c == '<')
            text_put(page, "\\u003c");
        else
            text_append(page, c, 1);
    }
    text_free(&facts);
    text_free(&summary);
}

bool write_page(Inspection *in, const char *path, Error *error) {
    Text page = {0};
    const char *text = embedded_find("cli/page.html")->contents.data;
    for (const char *blank; (blank = strstr(text, "${")); text = strchr(blank, '}') + 1) {
        const EmbeddedFile *part =
            embedded_find(arena_format(&in->arena, "cli/%.*s", (int)strcspn(blank + 2, "}"), blank + 2));
        text_append(&page, text, (size_t)(blank - text));
        if (part)
            text_put(&page, part->contents.data);
        else
            put_facts(in, &page);
    }
    text_put(&page, text);
    bool ok = write_file(path, text_bytes(&page), error);
    text_free(&page);
    return ok;
}
