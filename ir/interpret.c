#include "ir/interpret.h"

#include "ir/builder.h"
#include "ir/interpreter.h"
#include "ir/ops/recurrence.h"
#include "ir/sections.h"

static void evaluate_pointwise(const Evaluation *e) {
    for (int64_t i = 0; i < node_size(e->node); i++) {
        Scalar operands[3];
        for (int k = 0; k < e->node->count; k++) operands[k] = e->in[k][i];
        e->out[i] = pointwise_apply(e->node, operands);
    }
}

static int64_t viewed_element(const Node *view, int64_t i) {
    if (!view->op->axis_source) return i;
    Shape from = view->in[0]->shape;
    int64_t element = 0;
    for (int axis = view->shape.rank - 1; axis >= 0; axis--) {
        AxisSource source = view->op->axis_source(view, axis);
        element += (source.start + i % view->shape.dims[axis] * source.step) *
                   shape_span(from, source.from + 1, from.rank);
        i /= view->shape.dims[axis];
    }
    return element;
}

static const Scalar *evaluate(const Node *node, const Scalar **values, Feed feed, Arena *arena,
                              Error *error) {
    if (node->op->kind == KIND_STORED && !node->op->evaluate) return feed.values(feed.context, node);
    bool further = node->op == &op_result;
    const Node *computed = further ? node->in[0] : node;
    const Scalar **in = NEW_ARRAY(arena, const Scalar *, computed->count);
    for (int i = 0; i < computed->count; i++) in[i] = values[computed->in[i]->id];
    Evaluation e = {
        computed, in,   NEW_ARRAY(arena, Scalar, node_size(node)), further ? (int)node->attrs[0].i : 0,
        arena,    error};
    if (computed->op->evaluate)
        computed->op->evaluate(&e);
    else if (node->op->kind == KIND_POINTWISE)
        evaluate_pointwise(&e);
    else
        for (int64_t i = 0; i < node_size(node); i++) e.out[i] = in[0][viewed_element(node, i)];
    return e.out;
}

static const Scalar *evaluate_loop_op(const Node *node, int64_t turn, const Scalar **values,
                                      const Scalar **carried, Arena *arena) {
    const Scalar *x = values[node->in[0]->id];
    if (node->op == &op_carry) return turn && carried[node->id] ? carried[node->id] : x;
    if (node->op == &op_part) return x + row_in_turn(node, turn) * node_size(node);
    if (node->op == &op_next) return carried[node->in[NEXT_CARRY]->id] = values[node->in[NEXT_VALUE]->id];
    Scalar *rows = turn ? (Scalar *)values[node->id] : NEW_ARRAY(arena, Scalar, node_size(node));
    int64_t size = node_size(node->in[0]);
    memcpy(rows + row_in_turn(node, turn) * size, x, (size_t)size * sizeof *rows);
    return rows;
}

bool interpreter_start(Interpreter *it, const Graph *graph, Feed feed, Error *error) {
    Graph *looped = graph_with_recurrent_loops(graph, false, error);
    *it = (Interpreter){looped ? graph_decompose(looped, error) : NULL, feed, error};
    graph_free(looped);
    if (!it->graph) return false;
    it->uses = graph_count_uses(it->graph, &it->arena);
    it->values = NEW_ARRAY(&it->arena, const Scalar *, it->graph->nodes.count);
    it->carried = NEW_ARRAY(&it->arena, const Scalar *, it->graph->nodes.count);
    return true;
}

// To the next node, or from a loop's last one back to its first.
static void move_on(Interpreter *it) {
    const Nodes nodes = it->graph->nodes;
    int section = nodes.items[it->next++]->section;
    if (it->next < nodes.count && nodes.items[it->next]->section == section) return;
    if (++it->turn < section_turns(it->graph, section)) {
        it->next = it->section_start;
        return;
    }
    it->section_start = it->next;
    it->turn = 0;
}

const Node *interpreter_run(Interpreter *it) {
    for (; it->next < it->graph->nodes.count && !it->error->status; move_on(it)) {
        const Node *node = it->graph->nodes.items[it->next];
        if (!it->uses[node->id] || !section_turns(it->graph, node->section)) continue;
        if (node->op->kind == KIND_COLLECTIVE) return node;
        it->values[node->id] = node->op->kind == KIND_LOOP
                                   ? evaluate_loop_op(node, it->turn, it->values, it->carried, &it->arena)
                                   : evaluate(node, it->values, it->feed, &it->arena, it->error);
    }
    return NULL;
}

void interpreter_receive(Interpreter *it, const Scalar *received) {
    it->values[it->next] = received;
    move_on(it);
}

Scalar **interpreter_finish(Interpreter *it, Arena *arena) {
    if (!it->graph) return NULL;
    Scalar **results = it->error->status ? NULL : NEW_ARRAY(arena, Scalar *, it->graph->roots.count);
    for (int i = 0; results && i < it->graph->roots.count; i++) {
        const Node *value = it->graph->roots.items[i].value;
        results[i] = arena_copy(arena, it->values[value->id], (size_t)node_size(value) * sizeof(Scalar));
    }
    arena_free(&it->arena);
    graph_free(it->graph);
    return results;
}

Scalar **interpret(const Graph *graph, Feed feed, Arena *arena, Error *error) {
    Interpreter it;
    const Node *collective = interpreter_start(&it, graph, feed, error) ? interpreter_run(&it) : NULL;
    if (collective)
        error_set(error, STATUS_BAD_INPUT, "%s cannot be interpreted without the other ranks' graphs",
                  collective->op->name);
    return interpreter_finish(&it, arena);
}
