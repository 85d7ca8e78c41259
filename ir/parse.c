// Reads what print.c writes, through the checking builder.
#include <stdlib.h>
#include <string.h>

#include "base/map.h"
#include "ir/build.h"
#include "ir/text.h"
#include "ir/variables.h"

enum { LAST_INDEX = 1 << 20 };

typedef struct {
    Scanner *s;
    Builder b;
    Signature *signature;
    Map values; // by their text
} Parser;

// A constant, until the other operands show its type.
typedef struct {
    const char *text;
    TensorSpec type;
    bool typed;
} Literal;

static TensorSpec parse_type(Scanner *s) {
    TensorSpec type = {NULL, (DType)scan_word(s, dtype_names, "a type")};
    scan_expect(s, "[");
    while (!scan_take(s, "]") && !s->error->status) {
        if (type.shape.rank) scan_expect(s, ",");
        if (type.shape.rank == MAX_RANK)
            scan_fail(s, "a value has at most %d axes", MAX_RANK);
        else
            type.shape.dims[type.shape.rank++] = scan_integer(s, 0, MAX_ELEMENTS);
    }
    if (!shape_is_valid(type.shape)) scan_fail(s, "the shape is too large");
    return type;
}

// After the percent sign. Returns the whole reference, and sets the name unless it is only a number.
static const char *parse_reference(Scanner *s, const char **name) {
    const char *start = s->at, *word = scan_name(s);
    *name = *start != '"' && !word[strspn(word, "0123456789")] ? NULL : word;
    if (*s->at == '#' && scan_take(s, "#")) scan_integer(s, 2, INT32_MAX);
    return s->error->status ? "" : arena_substring(s->arena, start, (size_t)(s->at - start));
}

static Node *parse_use(Parser *p) {
    SourcePos pos = scan_position(p->s);
    const char *name, *reference = parse_reference(p->s, &name);
    Node *node = map_get(&p->values, reference);
    if (node) return node;
    Suggestion near = {.wanted = reference};
    suggest_keys(&near, &p->values);
    error_set_at(p->s->error, pos, "%%%s is not defined%s", reference, did_you_mean(&near).text);
    return &p->b.placeholder;
}

// Returns NULL for a constant.
static Node *parse_operand(Parser *p, Literal *literal) {
    if (scan_take(p->s, "%")) return parse_use(p);
    literal->text = p->s->at;
    scan_number(p->s);
    if ((literal->typed = scan_take(p->s, ":"))) literal->type = parse_type(p->s);
    return NULL;
}

static Node *make_constant(Parser *p, Literal literal, const Node *typical) {
    if (!literal.typed && !typical) return reject(&p->b, "this constant needs a type, as in 1:f32[]");
    TensorSpec type = literal.typed ? literal.type : (TensorSpec){NULL, typical->dtype, typical->shape};
    Scalar value = {.f = strtod(literal.text, NULL)};
    if (!dtype_is_float(type.dtype)) {
        Attr number = number_attr(strtold(literal.text, NULL));
        value = scalar_cast((Scalar){.i = number.i}, I64, type.dtype);
        if (!number.whole || value.i != number.i)
            return reject(&p->b, "this constant is no %s", dtype_names[type.dtype]);
    }
    return ir_full_scalar(&p->b, type.shape, type.dtype, value);
}

static Nodes parse_operands(Parser *p, const Op *op) {
    Arena *arena = p->s->arena;
    Nodes in = {0};
    VEC(Literal) literals = {0};
    int least = 0, most = 0;
    if (op->operands) op_operand_range(op, &least, &most);
    for (bool more = most; more; more = scan_take(p->s, ",")) {
        VEC_PUSH(arena, literals, (Literal){""});
        Node *operand = parse_operand(p, &literals.items[in.count]);
        VEC_PUSH(arena, in, operand);
    }
    if (in.count < least || in.count > most) scan_fail(p->s, "%s takes (%s)", op->name, op->operands);
    const Node *typical = typical_operand(in.items, in.count);
    for (int i = 0; i < in.count; i++)
        if (!in.items[i]) in.items[i] = make_constant(p, literals.items[i], typical);
    return in;
}

static Attr parse_number(Scanner *s) {
    const char *digits = s->at;
    double number = scan_number(s);
    return number_attr(fabs(number) < 0x1p53 ? number : strtold(digits, NULL));
}

static Attr parse_attr(Scanner *s, const AttrSpec *spec) {
    VEC(int64_t) ints = {0};
    VEC(double) numbers = {0};
    scan_expect(s, "=");
    switch (spec->kind) {
    case ATTR_INT: return int_attr(scan_integer(s, -MAX_ELEMENTS * 8, MAX_ELEMENTS * 8));
    case ATTR_NUMBER: return parse_number(s);
    case ATTR_BOOL: return int_attr(scan_word(s, (const char *const[]){"false", "true", NULL}, spec->name));
    case ATTR_WORD: return int_attr(scan_word(s, spec->words, spec->name));
    default: scan_expect(s, "[");
    }
    while (!scan_take(s, "]") && !s->error->status) {
        if (ints.count + numbers.count) scan_expect(s, ",");
        if (spec->kind == ATTR_INTS)
            VEC_PUSH(s->arena, ints, scan_integer(s, 0, MAX_ELEMENTS));
        else
            VEC_PUSH(s->arena, numbers, scan_number(s));
    }
    return (Attr){
        .given = true, .count = ints.count + numbers.count, .ints = ints.items, .numbers = numbers.items};
}

// Shape rules trust the axes that passes give them.
static void check_axes(Parser *p, const Call *call) {
    if (!call->count || !call->attr_count || !starts_with(call->op->attrs[0].name, "dim")) return;
    const Attr *dim = &call->attrs[0];
    bool listed = call->op->attrs[0].kind == ATTR_INTS;
    for (int i = 0; i < (listed ? dim->count : 1); i++)
        if ((uint64_t)(listed ? dim->ints[i] : dim->i) >= (uint64_t)call->in[0]->shape.rank)
            reject(&p->b, "the operand has no such axis");
}

// What follows the operands. `declared` gets what only an input or a parameter has.
static void parse_attrs(Parser *p, Call *call, const TensorSpec *type, Variable *declared, bool *batched) {
    Scanner *s = p->s;
    const Op *op = call->op;
    Attr *attrs = op_default_attrs(op, s->arena);
    call->attrs = attrs;
    call->attr_count = op->attr_count;
    for (int i = 0; i < op->attr_count; i++)
        if (is_implied(op->attrs[i].name))
            attrs[i] = op->attrs[i].kind == ATTR_INTS
                           ? shape_attr(&type->shape)
                           : int_attr(op->attrs[i].kind == ATTR_WORD ? type->dtype : 1);
    while (!scan_line_ends(s)) {
        int i = 0;
        while (i < op->attr_count && (is_implied(op->attrs[i].name) || !scan_take(s, op->attrs[i].name))) i++;
        if (i < op->attr_count) {
            attrs[i] = parse_attr(s, &op->attrs[i]);
        } else if (scan_take(s, "@")) {
            p->b.origin.pos = (SourcePos){scan_name(s), .column = 1};
            scan_expect(s, ":");
            p->b.origin.pos.line = (int)scan_integer(s, 0, INT32_MAX);
        } else if (op->narrow_operands && scan_take(s, "precision=")) {
            p->b.origin.precision = float_named(float_names[scan_word(s, float_names, "precision")]);
        } else if (scan_take(s, "in_chunk")) {
            p->b.in_chunk = true;
        } else if (scan_take(s, "recomputed")) {
            p->b.recomputed = true;
        } else if (scan_take(s, "stage")) {
            scan_expect(s, "=");
            p->b.origin.stage = (int)scan_integer(s, 0, MOST_STAGES - 1);
        } else if (op == &op_input && scan_take(s, "batched")) {
            *batched = type->shape.rank;
        } else if (op == &op_param && scan_take(s, "frozen")) {
            declared->role = VARIABLE_FROZEN;
        } else if (op == &op_param && scan_take(s, "updated")) {
            declared->role = VARIABLE_UPDATED;
        } else if (op == &op_param && scan_take(s, "no_decay")) {
            declared->decays = false;
        } else if (op == &op_param && scan_take(s, "tp=")) {
            declared->annotated = true;
            declared->tp_axis = (int)scan_integer(s, -1, type->shape.rank - 1);
        } else {
            scan_fail(s, "%s has no such attribute", op->name);
        }
    }
}

// A rank may read an input as several sets of rows.
static bool are_alike(const TensorSpec *a, const TensorSpec *b) {
    return b->name && !strcmp(a->name, b->name) && a->dtype == b->dtype && shape_equal(a->shape, b->shape);
}

// Those that the text leaves out, being unused, stay as empty entries.
static void declare(Parser *p, const Node *node, Variable param, bool batched) {
    const TensorSpec unused = {"", F32, SHAPE(0)};
    Signature *signature = p->signature;
    Arena *arena = p->s->arena;
    if (node->op->kind != KIND_STORED || node->op == &op_constant || node->op == &op_cache) return;
    int64_t index = node->attrs[SOURCE_VALUE].i;
    const TensorSpec *slot = &unused;
    if (index < 0 || index > LAST_INDEX || (node->op != &op_setting && !node->name)) {
        reject(&p->b, "this needs a name, and an index from 0 to %d", LAST_INDEX);
    } else if (node->op == &op_input) {
        while (signature->inputs.count <= index) VEC_PUSH(arena, signature->inputs, (InputSpec){unused});
        if (input_rows(node).batch) param.tensor.shape.dims[0] = input_rows(node).batch;
        if (!*signature->inputs.items[index].tensor.name)
            signature->inputs.items[index] = (InputSpec){param.tensor, batched};
        slot = &signature->inputs.items[index].tensor;
    } else if (is_variable(node)) {
        Variables *list = node->op == &op_param ? &signature->params : &signature->states;
        Variable absent = {.tensor = unused, .role = VARIABLE_FROZEN};
        while (list->count <= index) VEC_PUSH(arena, *list, absent);
        if (!*list->items[index].tensor.name) list->items[index] = param;
        slot = &list->items[index].tensor;
    }
    bool is_same_input = node->op == &op_input && slot != &unused && are_alike(slot, &param.tensor);
    if (slot != &unused && slot->name != param.tensor.name && !is_same_input)
        reject(&p->b, "another %s has the index %" PRId64, node->op->name, index);
}

static const Op *parse_op(Scanner *s) {
    SourcePos pos = scan_position(s);
    Suggestion near = {.wanted = scan_name(s)};
    for (int i = 0; op_at(i); i++) {
        if (!op_at(i)->infer || op_at(i) == &op_full) continue;
        if (!strcmp(op_at(i)->name, near.wanted)) return op_at(i);
        suggest(&near, op_at(i)->name);
    }
    error_set_at(s->error, pos, "the IR has no op '%s'%s", near.wanted, did_you_mean(&near).text);
    return &op_iota;
}

static void parse_value(Parser *p, SourcePos line) {
    Scanner *s = p->s;
    const char *name, *reference = parse_reference(s, &name), *placement = NULL;
    if (map_get(&p->values, reference)) scan_fail(s, "%%%s is defined twice", reference);
    scan_expect(s, ":");
    TensorSpec type = parse_type(s);
    if (scan_take(s, "{")) {
        placement = arena_substring(s->arena, s->at, strcspn(s->at, "}\n"));
        s->at += strlen(placement);
        scan_expect(s, "}");
    }
    scan_expect(s, "=");
    p->b.origin = (Origin){line};
    p->b.in_chunk = p->b.recomputed = false;
    Call call = {parse_op(s)};
    Nodes in = parse_operands(p, call.op);
    call.in = in.items;
    call.count = in.count;
    Variable param = {.tensor = {name, type.dtype, type.shape},
                      .role = call.op == &op_state ? VARIABLE_OF_OPTIMIZER : VARIABLE_TRAINED,
                      .decays = true};
    bool batched = false;
    parse_attrs(p, &call, &type, &param, &batched);

    // Errors point at this text, and the value then at its own source.
    Origin source = {p->b.origin.pos.file == line.file ? (SourcePos){0} : p->b.origin.pos,
                     name ? name : call.op->name, p->b.origin.precision, .stage = p->b.origin.stage};
    p->b.origin.pos = line;
    check_axes(p, &call);
    Node *node = emit(&p->b, call);
    if (node->dtype != type.dtype || !shape_equal(node->shape, type.shape))
        reject(&p->b, "%s gives %s%s here", call.op->name, dtype_names[node->dtype],
               phrase_shape(node->shape).text);
    if (is_loop(node->section) && node->section != p->b.section)
        reject(&p->b, "a value leaves a loop only through next or stack");
    if (builder_failed(&p->b)) return;
    node->origin = source;
    node->placement = placement;
    declare(p, node_name(node, name), param, batched);
    map_put(s->arena, &p->values, reference, node);
}

static void parse_root(Parser *p) {
    Scanner *s = p->s;
    p->b.origin = (Origin){scan_position(s)};
    Root root = {(RootKind)scan_word(s, root_names, "a line of the results")};
    root.name = scan_name(s);
    if (root.kind != ROOT_RESULT && scan_take(s, "of")) {
        scan_expect(s, "%");
        root.target = parse_use(p);
    }
    scan_expect(s, "=");
    Literal literal = {""};
    root.value = parse_operand(p, &literal);
    if (!root.value) root.value = make_constant(p, literal, NULL);
    const Op *target = root.target ? root.target->op : NULL;
    bool lasts = target == &op_param || target == &op_state || target == &op_cache ||
                 (target && root.target->phase == PHASE_REFRESH);
    if (root.kind == ROOT_UPDATE ? !lasts : target && target != &op_param)
        reject(&p->b, "this must be 'of' a parameter%s",
               root.kind == ROOT_UPDATE ? ", state or a cache" : "");
    else if (target && (!shape_equal(root.value->shape, root.target->shape) && root.kind == ROOT_UPDATE))
        reject(&p->b, "an update must keep its target's shape");
    graph_add_root(p->b.graph, root);
}

// Loops do not nest.
static bool parse_loop_border(Parser *p) {
    if (is_loop(p->b.section)) {
        if (!scan_take(p->s, "}")) return false;
        ir_close_loop(&p->b);
        return true;
    }
    if (!scan_take(p->s, "loop")) return false;
    ir_open_loop(&p->b, scan_integer(p->s, 1, INT32_MAX));
    scan_expect(p->s, "{");
    return true;
}

Graph *graph_parse(Scanner *s, Signature *signature) {
    Parser p = {s, builder_new(s->arena, s->error), signature};
    for (bool in_results = false; scan_next_line(s) && !scan_take(s, "notes:"); scan_expect_line_end(s)) {
        SourcePos line = scan_position(s);
        if (in_results) {
            parse_root(&p);
        } else if (scan_take(s, "%")) {
            parse_value(&p, line);
        } else if (!parse_loop_border(&p) && !(in_results = scan_take(s, "results:"))) {
            p.b.phase = (Phase)scan_word(s, phase_names, "a line that is no value or 'results:'");
            scan_expect(s, ":");
        }
    }
    if (is_loop(p.b.section)) scan_fail(s, "a loop lacks its closing brace");
    Graph *graph = builder_finish(&p.b);
    if (!graph || graph_verify(graph, s->error)) return graph;
    error_append(s->error, " (in %s)", s->line.file);
    graph_free(graph);
    return NULL;
}
