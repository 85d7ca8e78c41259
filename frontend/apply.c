#include "frontend/apply.h"

#include "frontend/adapt.h"
#include "ir/build.h"
#include "ir/calls.h"

// A larger value of an expression is taken for a float, as 1e30 is.
static const double LARGEST_INTEGER_EXPRESSION = 0x1p64;

bool read_number(const Scope *scope, const Json *json, const char *what, Number *number) {
    long double value;
    if (!eval_exact(scope->dims, json, what, &value)) return false;
    bool is_integer = json->kind == JSON_NUMBER
                          ? json->spelled_as_integer
                          : value == floorl(value) && fabsl(value) <= LARGEST_INTEGER_EXPRESSION;
    if (is_integer && value == 0) value = 0; // only -0.0 has a sign
    *number = (Number){value, is_integer && !number_attr(value).whole};
    return true;
}

// Taking it for a float would round the other integers too.
static bool check_overflow(Builder *b, Number number, Values operands) {
    bool among_integers = operands.count;
    for (int i = 0; i < operands.count; i++) {
        const Value *value = &operands.items[i];
        among_integers &= !dtype_is_float(value->dtype) || (value->literal && value->number.overflows);
    }
    return !number.overflows || !among_integers ||
           REJECT(b, "the integer %.20Lg does not fit in i64; for a float, write %.6Le", number.value,
                  number.value);
}

static bool read_list(Lowering *l, const Scope *scope, const AttrSpec *spec, const Json *json,
                      const char *what, Attr *attr) {
    bool single = json->kind != JSON_ARRAY;
    *attr = (Attr){.given = true, .single = single, .count = single ? 1 : json->count};
    int64_t *ints = spec->kind == ATTR_INTS ? NEW_ARRAY(l->arena, int64_t, attr->count) : NULL;
    double *numbers = ints ? NULL : NEW_ARRAY(l->arena, double, attr->count);
    attr->ints = ints;
    attr->numbers = numbers;
    for (int i = 0; i < attr->count; i++) {
        const Json *item = single ? json : &json->items[i];
        if (!(ints ? eval_integer(scope->dims, item, what, &ints[i])
                   : eval_number(scope->dims, item, what, &numbers[i])))
            return false;
    }
    return true;
}

static bool read_attr(Lowering *l, const Scope *scope, const AttrSpec *spec, const Json *json,
                      Values operands, Attr *attr) {
    const char *what = arena_format(l->arena, "'%s'", spec->name);
    Number number = {0};
    int64_t integer = 0;
    bool flag = false, ok;
    int word = 0;
    switch (spec->kind) {
    case ATTR_INT:
        ok = eval_integer(scope->dims, json, what, &integer);
        *attr = int_attr(integer);
        return ok;
    case ATTR_NUMBER:
        ok = read_number(scope, json, what, &number) && check_overflow(l->b, number, operands);
        *attr = number_attr(number.value);
        return ok;
    case ATTR_BOOL:
        ok = eval_flag(scope->dims, json, what, &flag);
        *attr = int_attr(flag);
        return ok;
    case ATTR_WORD:
        ok = json_expect_word(json, spec->words, what, &word, l->error);
        *attr = int_attr(word);
        return ok;
    default: return read_list(l, scope, spec, json, what, attr);
    }
}

// A null attribute is absent, like Python's None.
static bool read_attrs(Lowering *l, const Scope *scope, const Json *node, Values operands, const Op *op,
                       Attr *attrs) {
    const char **known = NEW_ARRAY(l->arena, const char *, op->attr_count + 1);
    int count = 0;
    for (; count < op->attr_count && !op->attrs[count].internal; count++)
        known[count] = op->attrs[count].name;
    if (!check_node_keys(l, node, known)) return false;
    for (int i = 0; i < count; i++) {
        const Json *json = json_get(node, known[i]);
        if (json && json->kind != JSON_NULL) {
            if (!read_attr(l, scope, &op->attrs[i], json, operands, &attrs[i])) return false;
        } else if (op->attrs[i].required) {
            return REJECT(l->b, "the attribute '%s' is missing", known[i]);
        }
    }
    return true;
}

static int category(DType dtype) { return dtype_is_float(dtype) ? 2 : dtype_is_integer(dtype); }

// Tensors with axes decide. Scalars, and after them literals, count only if their category is higher.
static DType promoted_type(const Value *values, int count) {
    DType result = BOOL;
    for (int standing = 0; standing < 3; standing++) {
        DType joined = BOOL;
        for (int i = 0; i < count; i++)
            if ((values[i].literal ? 2 : !values[i].node->shape.rank) == standing)
                joined = dtype_promote(joined, values[i].dtype);
        if (category(joined) > category(result)) result = joined;
    }
    for (int i = 0; i < count && result == I32; i++)
        if (values[i].literal && full_value(values[i].node).i != (int32_t)full_value(values[i].node).i)
            result = I64;
    return result;
}

// Fills `in`, and returns the type that a floating-point result has in the model's eyes.
static DType promote(Builder *b, const Op *op, Values operands, Node **in) {
    int first = op->promotion == PROMOTE_BRANCHES;
    DType common = op->promotion ? promoted_type(operands.items + first, operands.count - first) : BOOL;
    if (op->promotion == PROMOTE_TO_FLOAT && !dtype_is_float(common)) common = F32;
    for (int i = 0; i < operands.count; i++) {
        const Value *value = &operands.items[i];
        if (!op->promotion && !dtype_is_float(common)) common = value->dtype;
        if (!op->promotion || i < first)
            in[i] = value->node;
        else if (value->literal)
            in[i] = ir_full(b, SCALAR_SHAPE, dtype_widened(common), value->number.value);
        else
            in[i] = ir_cast(b, value->node, dtype_widened(common));
    }
    return dtype_is_float(common) && op != &op_cast ? common : F32;
}

bool apply_op(Lowering *l, const Scope *scope, const Op *op, const Json *node, Values operands, int wanted,
              Values *results) {
    int least, most;
    op_operand_range(op, &least, &most);
    if (operands.count < least || operands.count > most)
        return REJECT(l->b, "'in' has %d operand%s, but the op takes (%s)", operands.count,
                      plural(operands.count), op->operands);
    Node **in = NEW_ARRAY(l->arena, Node *, operands.count);
    Attr *attrs = op_default_attrs(op, l->arena);
    if (!read_attrs(l, scope, node, operands, op, attrs)) return false;
    Call call = {op, operands.count, in, op->attr_count, attrs};
    for (int i = 0; i < operands.count && op->promotion != PROMOTE_TO_FLOAT; i++)
        if (operands.items[i].literal && !check_overflow(l->b, operands.items[i].number, operands))
            return false;
    DType float_type = promote(l->b, op, operands, in);

    int64_t count = op->result_count ? op->result_count(&call) : 1;
    for (; call.result < min64(count, wanted); call.result++) {
        int first_made = l->b->graph->nodes.count;
        Value result = value_of(l->b, op->lower(l->b, &call));
        if (builder_failed(l->b)) return false;
        note_call(l->b, &call, node, first_made, result.node);
        if (result.node->shape.rank > MAX_USER_RANK)
            return REJECT(l->b, "the result would have more than %d axes", MAX_USER_RANK);
        if (result.dtype == F32) result.dtype = float_type;
        VEC_PUSH(l->arena, *results, result);
    }
    if (results->count && !adapt_node(l, &call, operands, results->items)) return false;
    return count == wanted || (op->optional_results && count > wanted) ||
           REJECT(l->b, "it gives %" PRId64 " result%s, but 'out' names %d", count, plural(count), wanted);
}
