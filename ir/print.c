#include <string.h>

#include "base/files.h"
#include "base/map.h"
#include "ir/op.h"
#include "ir/text.h"

const char *const phase_names[] = {"forward", "backward", "clip", "update", "refresh", NULL};
const char *const root_names[] = {"result", "gradient", "next", NULL};

// They do not depend on ids, so a dump changes only where the graph does.
const char **graph_names(const Graph *graph, Arena *arena) {
    const int *uses = graph_count_uses(graph, arena);
    const char **names = NEW_ARRAY(arena, const char *, graph->nodes.count);
    Map counts = {0};
    for (int id = 0, unnamed = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        if (!uses[id] || node->op == &op_full) continue;
        Text text = {0};
        text_put(&text, "%");
        if (node->name) {
            int *count = map_get(&counts, node->name);
            if (!count) map_put(arena, &counts, node->name, count = NEW(arena, int));
            text_name(&text, node->name);
            if (++*count > 1) text_printf(&text, "#%d", *count);
        } else {
            text_printf(&text, "%d", unnamed++);
        }
        names[id] = text_finish(&text, arena).data;
    }
    return names;
}

const Node *typical_operand(Node *const *in, int count) {
    while (count && (!in[count - 1] || in[count - 1]->op == &op_full)) count--;
    return count ? in[count - 1] : NULL;
}

bool is_implied(const char *attribute) {
    return word_index((const char *const[]){"shape", "dtype", "keepdim", NULL}, attribute) >= 0;
}

static void print_type(const Node *node, Text *out) {
    text_printf(out, "%s%s", dtype_names[node->dtype], phrase_shape(node->shape).text);
}

// Constants are written where they are used.
static void print_operand(const Node *node, const Node *typical, const char *const *names, Text *out) {
    if (node->op != &op_full) {
        text_put(out, names[node->id]);
        return;
    }
    if (dtype_is_float(node->dtype))
        text_number(out, full_value(node).f);
    else
        text_printf(out, "%" PRId64, full_value(node).i);
    if (typical && typical->dtype == node->dtype && shape_equal(typical->shape, node->shape)) return;
    text_put(out, ":");
    print_type(node, out);
}

static void print_attr(const AttrSpec *spec, const Attr *attr, Text *out) {
    text_printf(out, " %s=", spec->name);
    switch (spec->kind) {
    case ATTR_INT: text_printf(out, "%" PRId64, attr->i); break;
    case ATTR_NUMBER:
        if (attr->whole && fabs(attr->f) >= 0x1p53)
            text_printf(out, "%" PRId64, attr->i);
        else
            text_number(out, attr->f);
        break;
    case ATTR_BOOL: text_put(out, attr->i ? "true" : "false"); break;
    case ATTR_WORD: text_put(out, spec->words[attr->i]); break;
    default:
        text_put(out, "[");
        for (int i = 0; i < attr->count; i++) {
            text_put(out, i ? ", " : "");
            if (spec->kind == ATTR_INTS)
                text_printf(out, "%" PRId64, attr->ints[i]);
            else
                text_number(out, attr->numbers[i]);
        }
        text_put(out, "]");
    }
}

// What is left out reads back as its default.
static bool is_worth_printing(const Node *node, int index) {
    const AttrSpec *spec = &node->op->attrs[index];
    const Attr *attr = &node->attrs[index];
    if (is_implied(spec->name)) return false;
    if (spec->computed) return attr->given;
    if (spec->kind == ATTR_INTS || spec->kind == ATTR_NUMBERS) return true;
    return (spec->kind == ATTR_INT && !spec->internal) ||
           (spec->kind == ATTR_NUMBER ? attr->f : (double)attr->i) != spec->fallback;
}

static void print_declaration(const Node *node, const Signature *signature, Text *out) {
    if (node->op->kind != KIND_STORED) return;
    int64_t index = node->attrs[SOURCE_VALUE].i;
    if (node->op == &op_input && signature->inputs.items[index].batched) text_put(out, " batched");
    if (node->op != &op_param) return;
    const Variable *param = &signature->params.items[index];
    const char *role = is_trained(param) ? "" : param->role == VARIABLE_UPDATED ? " updated" : " frozen";
    text_printf(out, "%s%s", role, param->decays ? "" : " no_decay");
    if (param->annotated) text_printf(out, " tp=%d", param->tp_axis);
}

static void print_line(const Node *node, const Signature *signature, const char *const *names, Text *out) {
    enum { SOURCE_COLUMN = 96 };
    size_t start = out->length;
    const Node *typical = typical_operand(node->in, node->count);
    text_printf(out, "  %s: ", names[node->id]);
    print_type(node, out);
    if (node->placement) text_printf(out, " {%s}", node->placement);
    text_printf(out, " = %s", node->op->name);
    for (int i = 0; i < node->count; i++) {
        text_put(out, i ? ", " : " ");
        print_operand(node->in[i], typical, names, out);
    }
    for (int i = 0; i < node->op->attr_count; i++)
        if (is_worth_printing(node, i)) print_attr(&node->op->attrs[i], &node->attrs[i], out);
    if (node->op->narrow_operands && node->origin.precision)
        text_printf(out, " precision=%s", dtype_names[node->origin.precision]);
    if (node->in_chunk) text_put(out, " in_chunk");
    if (node->recomputed) text_put(out, " recomputed");
    if (node->origin.stage) text_printf(out, " stage=%d", node->origin.stage);
    if (signature) print_declaration(node, signature, out);
    if (node->origin.pos.file) {
        text_printf(out, "%*s@ ", (int)max64(SOURCE_COLUMN - (int64_t)(out->length - start), 1), "");
        text_name(out, path_name(node->origin.pos.file));
        text_printf(out, ":%d", node->origin.pos.line);
    }
    text_put(out, "\n");
}

void node_print(const Node *node, const char *const *names, Text *out) { print_line(node, NULL, names, out); }

static void print_loop_borders(const Graph *graph, int from, int to, Text *out) {
    if (from != to && is_loop(from)) text_put(out, "}\n");
    if (from != to && is_loop(to)) text_printf(out, "loop %" PRId64 " {\n", section_turns(graph, to));
}

void graph_print(const Graph *graph, const Signature *signature, Text *out) {
    Arena scratch = {0};
    const char **names = graph_names(graph, &scratch);
    int phase = -1, section = 0;
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        if (!names[id]) continue;
        print_loop_borders(graph, section, node->section, out);
        section = node->section;
        if ((int)node->phase != phase) text_printf(out, "%s:\n", phase_names[node->phase]);
        phase = (int)node->phase;
        print_line(node, signature, names, out);
    }
    print_loop_borders(graph, section, last_section(graph), out);
    text_put(out, "results:\n");
    for (const Root *root = graph->roots.items; root < END_OF(graph->roots); root++) {
        text_printf(out, "  %s ", root_names[root->kind]);
        text_name(out, root->name);
        if (root->target) text_printf(out, " of %s", names[root->target->id]);
        text_put(out, " = ");
        print_operand(root->value, NULL, names, out);
        text_put(out, "\n");
    }
    arena_free(&scratch);
}
