// Kernels: a table, each one's source and nodes, and the graph of their launches for Graphviz.
#include <stdlib.h>
#include <string.h>

#include "cli/inspect/inspect.h"
#include "ir/text.h"

typedef struct {
    int first, count;
} Uses;

static Uses *find_uses(Inspection *in) {
    Uses *uses = NEW_ARRAY(&in->arena, Uses, in->program->kernels.count);
    for (int i = in->program->launches.count - 1; i >= 0; i--) {
        Uses *own = &uses[in->program->launches.items[i].kernel];
        *own = (Uses){i, own->count + (int)in->program->launches.items[i].turns};
    }
    return uses;
}

void list_kernels(Inspection *in, Text *out) {
    const Uses *uses = find_uses(in);
    text_put(out, "\n kernel  launches         MB      GFLOP  work; --kernel N shows its source\n");
    for (int k = 0; k < in->program->kernels.count; k++) {
        const KernelInfo *kernel = &in->program->kernels.items[k];
        text_printf(out, "%7d %9d %10.3f %10.4f  %s  (%s)\n", k, uses[k].count, 1e-6 * (double)kernel->bytes,
                    1e-9 * (double)kernel->flops, kernel->summary,
                    in->program->launches.items[uses[k].first].label);
    }
}

bool describe_kernels(Inspection *in, const char *which, Text *out, Error *error) {
    const Anatomy *a = &in->anatomy;
    const Uses *uses = find_uses(in);
    char *end;
    long only = strtol(which, &end, 10);
    bool all = !strcmp(which, "all");
    if (!all && (*end || only < 0 || only >= in->program->kernels.count))
        return FAIL(error, "--kernel takes all, or a number under %d; --kernels lists them",
                    in->program->kernels.count);
    for (int k = 0; k < in->program->kernels.count; k++) {
        if (!all && k != only) continue;
        text_printf(out, "kernel %d runs %d time%s. In launch %d it works for:\n", k, uses[k].count,
                    plural(uses[k].count), uses[k].first);
        Strings nodes = nodes_of_launch(a, uses[k].first, &in->arena);
        for (int i = 0; i < nodes.count; i++) text_printf(out, "  %s\n", nodes.items[i]);
        text_put(out, "by computing:\n");
        for (int i = 0; i < a->contents[uses[k].first].count; i++)
            node_print(a->contents[uses[k].first].items[i], a->names, out);
        text_printf(out, "\n%s\n", a->notes.sources.items[k]);
    }
    return true;
}

void kernels_as_json(Inspection *in, JsonTree *object) {
    const Uses *uses = find_uses(in);
    JsonTree *list = json_add_list(object, "kernels");
    for (int k = 0; k < in->program->kernels.count; k++) {
        const KernelInfo *kernel = &in->program->kernels.items[k];
        JsonTree *entry = json_add_object(list, NULL);
        json_add_string(entry, "kernel", kernel->summary);
        json_add_integer(entry, "launches", uses[k].count);
        json_add_integer(entry, "flops", kernel->flops);
        json_add_integer(entry, "bytes", kernel->bytes);
        json_add_string(entry, "source", in->anatomy.notes.sources.items[k]);
        json_add_strings(entry, "nodes", nodes_of_launch(&in->anatomy, uses[k].first, &in->arena));
    }
}

// One left-aligned line of a label. Graphviz reads entities and backslashes even inside quotes.
static void put_dot_line(Text *out, const char *line) {
    for (const char *c = line; *c; c++) {
        if (*c == '"' || *c == '\\') text_put(out, "\\");
        text_append(out, (unsigned char)*c < ' ' ? " " : c, 1);
        if (*c == '&') text_put(out, "amp;");
    }
    text_put(out, "\\l");
}

// A cat has no launch, so its readers depend on its parts.
static void put_edges(Inspection *in, const Group *group, int to, int *drawn, Text *out) {
    for (int r = 0; r < group->reads.count; r++) {
        const Node *value = group->reads.items[r].view->base;
        const Group *source = in->anatomy.fusion->of[value->id].group;
        if (!source || drawn[value->id] == to + 1) continue;
        drawn[value->id] = to + 1;
        if (value->op->kind == KIND_CAT)
            put_edges(in, source, to, drawn, out);
        else
            text_printf(out, "  %d -> %d [label=\" %s\"];\n", launch_at(&in->anatomy, source->time), to,
                        phrase_shape(value->shape).text);
    }
}

void write_dot(Inspection *in, Text *out) {
    enum { MOST_LINES = 8 };
    static const char *const colours[] = {"#dbeafe", "#fde8d7", "#ede9fe", "#dcfce7"};
    const Anatomy *a = &in->anatomy;
    int *drawn = NEW_ARRAY(&in->arena, int, a->fusion->graph->nodes.count);
    text_put(out, "digraph step {\n  node [shape=box, style=\"filled,rounded\", fontname=sans, "
                  "fontsize=10];\n  edge [fontname=sans, fontsize=8];\n");
    for (int i = 0; i < in->program->launches.count; i++) {
        Strings nodes = nodes_of_launch(a, i, &in->arena);
        text_printf(out, "  %d [fillcolor=\"%s\", label=\"%d  ", i,
                    colours[a->contents[i].items[a->contents[i].count - 1]->phase], i);
        put_dot_line(out, launch_kernel(in->program, i)->summary);
        for (int n = 0; n < nodes.count && n <= MOST_LINES; n++)
            put_dot_line(out, n < MOST_LINES ? nodes.items[n] : "...");
        text_put(out, "\"];\n");
    }
    for (int g = 0; g < a->fusion->groups.count; g++)
        if (group_anchor(a->fusion->groups.items[g])->op->kind != KIND_CAT)
            put_edges(in, a->fusion->groups.items[g], launch_at(a, a->fusion->groups.items[g]->time), drawn,
                      out);
    text_put(out, "}\n");
}
