// The IR as text.
#include <ctype.h>

#include "base/files.h"
#include "ir/op.h"

void node_print_name(const Node *node, Text *out) {
    text_put(out, "%");
    for (const char *c = node->name; c && *c; c++) text_append(out, isspace((unsigned char)*c) ? "_" : c, 1);
    text_printf(out, "%s%d", node->name ? "#" : "", node->id);
}

// Constants are written where they are used.
static void print_operand(const Node *node, Text *out) {
    if (node->op != &op_full)
        node_print_name(node, out);
    else if (dtype_is_float(node->dtype))
        text_printf(out, "%.9g", full_value(node).f);
    else
        text_printf(out, "%" PRId64, full_value(node).i);
}

static void print_attr(const AttrSpec *spec, const Attr *attr, Text *out) {
    text_printf(out, " %s=", spec->name);
    switch (spec->kind) {
    case ATTR_INT: text_printf(out, "%" PRId64, attr->i); break;
    case ATTR_NUMBER: text_printf(out, "%.9g", attr->f); break;
    case ATTR_BOOL: text_put(out, attr->i ? "true" : "false"); break;
    case ATTR_WORD: text_put(out, spec->words[attr->i]); break;
    default:
        text_put(out, "[");
        for (int i = 0; i < attr->count; i++) {
            if (spec->kind == ATTR_INTS)
                text_printf(out, "%s%" PRId64, i ? ", " : "", attr->ints[i]);
            else
                text_printf(out, "%s%.9g", i ? ", " : "", attr->numbers[i]);
        }
        text_put(out, "]");
    }
}

static bool worth_printing(const AttrSpec *spec, const Attr *attr) {
    static const char *const shown_by_the_type[] = {"shape", "dtype", "keepdim", NULL};
    return word_index(shown_by_the_type, spec->name) < 0 && (!spec->internal || attr->i);
}

void node_print(const Node *node, Text *out) {
    enum { COMMENT_COLUMN = 88 };
    size_t start = out->length;
    text_put(out, "  ");
    node_print_name(node, out);
    text_printf(out, ": %s%s = %s", dtype_names[node->dtype], phrase_shape(node->shape).text, node->op->name);
    for (int i = 0; i < node->count; i++) {
        text_put(out, i ? ", " : " ");
        print_operand(node->in[i], out);
    }
    for (int i = 0; i < op_attr_count(node->op); i++)
        if (worth_printing(&node->op->attrs[i], &node->attrs[i]))
            print_attr(&node->op->attrs[i], &node->attrs[i], out);
    SourcePos pos = node->origin.pos;
    int padding = (int)max64(COMMENT_COLUMN - (int64_t)(out->length - start), 1);
    if (pos.file) text_printf(out, "%*s; %s:%d", padding, "", path_name(pos.file), pos.line);
    text_put(out, "\n");
}

void graph_print(const Graph *graph, Text *out) {
    static const char *const phases[] = {"forward", "backward", "update"};
    Arena scratch = {0};
    const int *uses = graph_count_uses(graph, &scratch);
    int phase = -1;
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        if (!uses[id] || node->op == &op_full) continue;
        if ((int)node->phase != phase) text_printf(out, "%s:\n", phases[node->phase]);
        phase = (int)node->phase;
        node_print(node, out);
    }
    text_put(out, "results:\n");
    for (int i = 0; i < graph->roots.count; i++) {
        const Root *root = &graph->roots.items[i];
        text_printf(out, "  %s %s ", root->name, root->kind == ROOT_UPDATE ? "<-" : "=");
        print_operand(root->value, out);
        text_put(out, "\n");
    }
    arena_free(&scratch);
}
