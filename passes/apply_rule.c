#include "passes/apply_rule.h"

#include <stdlib.h>

#include "ir/variables.h"

// Where a rule's node stands to the matrix products. Without a mesh all come before.
typedef enum { BEFORE_PRODUCTS, AMONG_PRODUCTS, AFTER_PRODUCTS } Stage;

// One parameter's copy of its rule. The arrays are by the ids of the rule's nodes.
typedef struct {
    const Step *step;
    ParamUpdate *update;
    const Variable *param;
    const Graph *rule;
    const int *uses;
    Stage *stages;
    Node **made;     // as the rule's further nodes see it: a variable's next value is as it will be stored
    Node **on_owner; // whole, on the rank that does the products
    double flops;
} Copy;

Node *update_variable(const Step *step, Node *variable, Node *value) {
    Builder *b = step->b;
    b->phase = PHASE_UPDATE;
    Node *next = ir_where(b, step->healthy, value, ir_cast(b, variable, F32));
    next = ir_round_for_storage(b, next, variable->dtype);
    graph_add_root(b->graph, (Root){ROOT_UPDATE, variable->name, next, variable});
    return ir_cast(b, next, F32);
}

static Node *state_node(const Copy *c, int place) {
    int index = c->param->first_state + place;
    return ir_stored(c->step->b, &op_state, index, c->step->signature->states.items[index].tensor);
}

static Node *copy_input(const Copy *c, int index) {
    const Step *step = c->step;
    switch (index) {
    case RULE_WEIGHT: return ir_cast(step->b, c->update->weight, F32);
    case RULE_GRADIENT: return ir_mul(step->b, c->update->gradient, step->gradient_scale);
    case RULE_LR: return step->lr;
    case RULE_WEIGHT_DECAY: return step->weight_decay;
    case RULE_STEP: return step->number;
    default: return ir_cast(step->b, state_node(c, index - RULE_FIRST_STATE), F32);
    }
}

// Whether it follows from the step's settings alone, and so is computed once for all parameters.
static bool is_shared_scalar(const Node *old, Node *const *in) {
    for (int i = 0; i < old->count; i++) {
        bool is_setting = in[i]->op == &op_setting || in[i]->op == &op_full;
        if (in[i]->shape.rank || (!is_setting && (!in[i]->count || in[i]->phase != PHASE_CLIP))) return false;
    }
    return !old->shape.rank;
}

static Node *copy_node(const Copy *c, const Node *old, Node *const *copies) {
    Builder *b = c->step->b;
    b->phase = PHASE_UPDATE;
    b->origin = c->update->weight->origin;
    if (old->op == &op_input) return copy_input(c, (int)old->attrs[SOURCE_VALUE].i);
    if (old->op == &op_setting) // a random key
        return ir_stored(b, &op_setting, SETTING_FIRST_RANDOM_KEY + b->graph->random_keys++,
                         (TensorSpec){old->name, old->dtype});
    Node **in = NEW_ARRAY(c->step->scratch, Node *, old->count);
    for (int i = 0; i < old->count; i++) in[i] = copies[old->in[i]->id];
    if (is_shared_scalar(old, in)) {
        b->phase = PHASE_CLIP;
        b->origin = (Origin){0};
    }
    return emit_like(b, old, in);
}

// Stores the value in each variable whose next value it is.
static void keep(Copy *c, const Node *old, Node *value) {
    c->made[old->id] = value;
    c->step->b->origin = c->update->weight->origin;
    for (int i = c->rule->roots.count - 1; i >= 0; i--) {
        if (c->rule->roots.items[i].value != old) continue;
        Node *stored = update_variable(c->step, i ? state_node(c, i - 1) : c->update->weight, value);
        if (old->count) c->made[old->id] = stored;
        if (!i) c->update->next_weight = stored;
    }
}

static bool is_in_stage(const Copy *c, const Node *old, Stage stage) {
    return c->uses[old->id] && c->stages[old->id] == stage;
}

static void copy_stage(Copy *c, Stage stage) {
    for (Node *const *old = c->rule->nodes.items; old < END_OF(c->rule->nodes); old++)
        if (is_in_stage(c, *old, stage)) keep(c, *old, copy_node(c, *old, c->made));
}

// Sharing out

// What travels is beneath any views and widening, so that it goes once, and narrow.
static void send_to_owner(Copy *c, const Node *old) {
    if (c->on_owner[old->id] || c->stages[old->id] == AMONG_PRODUCTS) return;
    if (old->op->kind == KIND_VIEW || is_widening(old) || old->op == &op_full) {
        if (old->count) send_to_owner(c, old->in[0]);
        c->on_owner[old->id] = copy_node(c, old, c->on_owner);
        return;
    }
    c->step->b->phase = PHASE_UPDATE;
    c->on_owner[old->id] = emit(c->step->b, (Call){&op_to_owner, OPERANDS(c->made[old->id])});
}

static void send_operands(Copy *c) {
    for (Node *const *old = c->rule->nodes.items; old < END_OF(c->rule->nodes); old++)
        for (int i = 0; is_in_stage(c, *old, AMONG_PRODUCTS) && i < (*old)->count; i++)
            send_to_owner(c, (*old)->in[i]);
}

static void copy_products(Copy *c) {
    for (Node *const *old = c->rule->nodes.items; old < END_OF(c->rule->nodes); old++)
        if (is_in_stage(c, *old, AMONG_PRODUCTS)) c->on_owner[(*old)->id] = copy_node(c, *old, c->on_owner);
}

// Those that nothing reads are dead, and so do not travel.
static void fetch_results(Copy *c, int owner) {
    Builder *b = c->step->b;
    for (Node *const *old = c->rule->nodes.items; old < END_OF(c->rule->nodes); old++) {
        if (!is_in_stage(c, *old, AMONG_PRODUCTS)) continue;
        b->phase = PHASE_UPDATE;
        b->origin = c->update->weight->origin;
        Node *result = c->on_owner[(*old)->id];
        if (!dtype_is_integer(result->dtype)) result = ir_cast(b, result, F32); // which ranks can add up
        result = emit(b, (Call){&op_from_owner, OPERANDS(result), ATTRS(int_attr(owner))});
        keep(c, *old, ir_cast(b, result, (*old)->dtype));
    }
}

// Each rank owns one. No rank starts on its products before it has sent the others what they need.
static void share_out(Copy *round, int count) {
    for (int i = 0; i < count; i++) {
        copy_stage(&round[i], BEFORE_PRODUCTS);
        send_operands(&round[i]);
    }
    for (int i = 0; i < count; i++) copy_products(&round[i]);
    for (int i = 0; i < count; i++) fetch_results(&round[i], i);
    for (int i = 0; i < count; i++) copy_stage(&round[i], AFTER_PRODUCTS);
}

// A node is among the products if it is one, or lies between two.
static void find_stages(Copy *c) {
    const Nodes nodes = c->rule->nodes;
    for (int id = 0; id < nodes.count; id++) {
        const Node *node = nodes.items[id];
        for (int i = 0; i < node->count; i++)
            if (c->stages[node->in[i]->id] != BEFORE_PRODUCTS) c->stages[id] = AFTER_PRODUCTS;
        if (node->op->kind != KIND_MATMUL || !c->uses[id]) continue;
        c->stages[id] = AMONG_PRODUCTS;
        c->flops += 2 * (double)node_size(node) * (double)shape_last(node->in[0]->shape);
    }
    for (int id = nodes.count - 1; id >= 0; id--)
        for (int i = 0; c->stages[id] == AMONG_PRODUCTS && i < nodes.items[id]->count; i++) {
            Stage *of_operand = &c->stages[nodes.items[id]->in[i]->id];
            if (*of_operand == AFTER_PRODUCTS) *of_operand = AMONG_PRODUCTS;
        }
}

static int dearest_first(const void *left, const void *right) {
    const Copy *a = left, *b = right;
    if (a->flops != b->flops) return a->flops > b->flops ? -1 : 1;
    return a->update < b->update ? -1 : a->update > b->update;
}

static Copy start_copy(const Step *step, ParamUpdate *update) {
    const Variable *param = variable_of(step->signature, update->weight);
    const Graph *rule = param->rule->graph;
    int count = rule->nodes.count;
    return (Copy){step,
                  update,
                  param,
                  rule,
                  graph_count_uses(rule, step->scratch),
                  NEW_ARRAY(step->scratch, Stage, count),
                  NEW_ARRAY(step->scratch, Node *, count),
                  NEW_ARRAY(step->scratch, Node *, count)};
}

void apply_rules(const Step *step, ParamUpdate *updates, int count) {
    int ranks = stage_size(step->signature->mesh);
    VEC(Copy) shared = {0};
    for (int i = 0; i < count; i++) {
        Copy copy = start_copy(step, &updates[i]);
        if (ranks > 1) find_stages(&copy);
        if (copy.flops > 0) {
            VEC_PUSH(step->scratch, shared, copy);
            continue;
        }
        copy.stages = NEW_ARRAY(step->scratch, Stage, copy.rule->nodes.count);
        copy_stage(&copy, BEFORE_PRODUCTS);
    }
    // A round takes as long as its dearest, so like ones go together.
    if (shared.count) qsort(shared.items, (size_t)shared.count, sizeof(Copy), dearest_first);
    for (int first = 0; first < shared.count; first += ranks)
        share_out(shared.items + first, (int)min64(ranks, shared.count - first));
}
