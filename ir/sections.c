// Which section of a graph each node belongs to, and the rules that loops must keep.
#include "ir/sections.h"

// The first section that can read the node.
static int readable_from(const Node *node) { return node->section + leaves_loop(node); }

// Whether the node must happen in every turn, even on the same operands. A copy gives a kernel a place to
// write, and other ranks count on a collective.
static bool repeats(const Node *node) {
    return node->op->kind == KIND_LOOP || node->op->kind == KIND_COLLECTIVE || node->op->owns_memory;
}

int choose_section(const Graph *graph, const Node *node, int wanted) {
    if (!node->count) return 0;
    int section = node->phase == PHASE_UPDATE ? last_section(graph) : wanted;
    if (is_loop(section) && !repeats(node)) section--;
    for (int i = 0; i < node->count; i++) {
        int earliest = readable_from(node->in[i]);
        if (is_loop(earliest)) return earliest;
        if (earliest > section) section = earliest;
    }
    return section;
}

bool can_stand_for(const Node *existing, const Node *node) {
    if (existing->section == node->section) return true;
    return existing->section < node->section && !is_loop(existing->section) && !is_loop(node->section);
}

void sort_sections(Graph *graph) {
    if (!graph->loop_turns.count) return;
    Arena scratch = {0};
    int *starts = NEW_ARRAY(&scratch, int, last_section(graph) + 2), count = graph->nodes.count;
    Node **unsorted = arena_copy(&scratch, graph->nodes.items, (size_t)count * sizeof(Node *));
    for (int i = 0; i < count; i++) starts[unsorted[i]->section + 1]++;
    for (int section = 1; section <= last_section(graph); section++) starts[section] += starts[section - 1];
    for (int i = 0; i < count; i++) {
        Node *node = unsorted[i];
        node->id = starts[node->section]++;
        graph->nodes.items[node->id] = node;
    }
    arena_free(&scratch);
}

int64_t row_in_turn(const Node *node, int64_t turn) {
    const Node *rows = node->op == &op_part ? node->in[0] : node;
    bool reversed = node->attrs[node->op->attr_count - 2].i;
    return reversed ? rows->shape.dims[0] - 1 - turn : turn;
}

bool is_in_place(const Node *node) { return node->attrs[node->op->attr_count - 1].i; }

static const char *misplaced_operand(const Node *node) {
    for (int i = 0; i < node->count; i++) {
        int earliest = readable_from(node->in[i]);
        if (earliest > node->section) return "it reads a value that is not ready yet";
        if (is_loop(earliest) && earliest != node->section) return "it reads a value from inside a loop";
    }
    return NULL;
}

const char *section_fault(const Graph *graph, const Node *node) {
    if (node->section > last_section(graph)) return "it is in a loop that the graph lacks";
    if (node->id && graph->nodes.items[node->id - 1]->section > node->section) return "it is out of order";
    if (node->op->kind != KIND_LOOP) return misplaced_operand(node);
    if (!is_loop(node->section)) return "it must be inside a loop, and read nothing that leaves that loop";
    if ((node->op == &op_carry || node->op == &op_part) && readable_from(node->in[0]) >= node->section)
        return "its operand must come from before the loop";
    const Node *rows = node->op == &op_part ? node->in[0] : node;
    if ((node->op == &op_part || node->op == &op_stack) &&
        rows->shape.dims[0] != section_turns(graph, node->section))
        return "it needs one row for each turn";
    return misplaced_operand(node);
}
