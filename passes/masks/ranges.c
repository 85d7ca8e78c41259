// Bounds on a mask's terms, by interval arithmetic that also keeps track of the two positions. Intervals
// alone could not tell that query - key is positive in a region where both take many values.
//
// The bounds take no account of NaN.
#include <math.h>

#include "passes/masks/mask.h"

// by_query * query + by_key * key + something in `rest`.
typedef struct {
    double by_query, by_key;
    Interval rest;
} Form;

static const Interval ANYTHING = {-INFINITY, INFINITY}, EITHER = {0, 1}, MODEST = {-1e3, 1e3};

static Form between(double low, double high) {
    return (Form){.rest = isnan(low) || isnan(high) ? ANYTHING : (Interval){low, high}};
}
static Form within(Interval range) { return between(range.low, range.high); }
static Form truth(bool surely, bool possibly) { return between(surely, possibly); }
static bool is_point(Interval range) { return range.low == range.high; }

static Interval plus(Interval a, Interval b) { return (Interval){a.low + b.low, a.high + b.high}; }
static Interval times(Interval a, double factor) {
    return (Interval){fmin(a.low * factor, a.high * factor), fmax(a.low * factor, a.high * factor)};
}

// The tighter of two ways to write the form: by query and key, or by distance and key.
static Interval range_of(Form x, Region r) {
    Interval boxed = plus(times(r.queries, x.by_query), times(r.keys, x.by_key));
    Interval slanted = plus(times(r.distances, x.by_query), times(r.keys, x.by_query + x.by_key));
    return plus((Interval){fmax(boxed.low, slanted.low), fmin(boxed.high, slanted.high)}, x.rest);
}

static Form scaled(Form x, double factor) {
    return (Form){x.by_query * factor, x.by_key * factor, times(x.rest, factor)};
}

// Minus infinity hides a score whatever is added to it.
static Form sum(Form x, Form y) {
    if (x.rest.high == -INFINITY || y.rest.high == -INFINITY) return between(-INFINITY, -INFINITY);
    Form total = within(plus(x.rest, y.rest));
    return (Form){x.by_query + y.by_query, x.by_key + y.by_key, total.rest};
}

static Form over_corners(Interval a, Interval b, bool divides) {
    Interval result = {INFINITY, -INFINITY};
    for (int corner = 0; corner < 4; corner++) {
        double x = corner & 1 ? a.high : a.low, y = corner & 2 ? b.high : b.low, z = divides ? x / y : x * y;
        if (isnan(z)) return within(ANYTHING);
        result = (Interval){fmin(result.low, z), fmax(result.high, z)};
    }
    return within(result);
}

static Form product(Form x, Form y, Region r) {
    Interval a = range_of(x, r), b = range_of(y, r);
    if ((is_point(a) && a.low == 0) || (is_point(b) && b.low == 0)) return between(0, 0);
    bool finite = isfinite(a.low + a.high + b.low + b.high);
    if (finite && is_point(a)) return scaled(y, a.low);
    return finite && is_point(b) ? scaled(x, b.low) : over_corners(a, b, false);
}

static Form compared(const Op *op, Form x, Form y, Region r) {
    Interval a = range_of(x, r), b = range_of(y, r);
    Interval gap = isfinite(a.low + a.high + b.low + b.high) ? range_of(sum(x, scaled(y, -1)), r)
                                                             : between(a.low - b.high, a.high - b.low).rest;
    bool surely_equal = gap.low == 0 && gap.high == 0, maybe_equal = gap.low <= 0 && gap.high >= 0;
    if (op == &op_lt) return truth(gap.high < 0, gap.low < 0);
    if (op == &op_le) return truth(gap.high <= 0, gap.low <= 0);
    return op == &op_eq ? truth(surely_equal, maybe_equal) : truth(!maybe_equal, !surely_equal);
}

static Form converted(const Node *cast, Form x, Region r) {
    Interval a = range_of(x, r);
    if (cast->dtype == BOOL) return compared(&op_ne, x, between(0, 0), r);
    bool truncates = dtype_is_float(cast->in[0]->dtype) && !dtype_is_float(cast->dtype);
    return truncates && x.by_query == 0 && x.by_key == 0 ? between(trunc(a.low), trunc(a.high)) : x;
}

static Form chosen(Interval condition, Form x, Form y, Region r) {
    if (is_point(condition)) return condition.low != 0 ? x : y;
    Interval a = range_of(x, r), b = range_of(y, r);
    return between(fmin(a.low, b.low), fmax(a.high, b.high));
}

// Without rounding. An op that has no rule here may give anything.
static Form apply(const Node *node, const Form *in, Region r) {
    const Op *op = node->op;
    Form x = in[0], y = in[1];
    Interval a = range_of(x, r), b = range_of(y, r);
    if (op == &op_add) return sum(x, y);
    if (op == &op_sub) return sum(x, scaled(y, -1));
    if (op == &op_neg) return scaled(x, -1);
    if (op == &op_mul) return product(x, y, r);
    if (op == &op_div && (b.low > 0 || b.high < 0)) return over_corners(a, b, true);
    if (op == &op_abs) return a.low >= 0 ? x : a.high <= 0 ? scaled(x, -1) : between(0, fmax(-a.low, a.high));
    if (op == &op_log && is_point(a) && (a.low == 0 || a.low == 1)) return between(log(a.low), log(a.low));
    if (op == &op_maximum || op == &op_or) return between(fmax(a.low, b.low), fmax(a.high, b.high));
    if (op == &op_minimum || op == &op_and) return between(fmin(a.low, b.low), fmin(a.high, b.high));
    if (op == &op_not) return between(1 - a.high, 1 - a.low);
    if (op == &op_lt || op == &op_le || op == &op_eq || op == &op_ne) return compared(op, x, y, r);
    if (op == &op_where) return chosen(a, y, in[2], r);
    if (op == &op_cast || op == &op_convert) return converted(node, x, r);
    return op == &op_check_index ? y : within(ANYTHING);
}

static bool is_whole(double x) { return x == floor(x); }

static double rounded(double x, DType dtype) { return scalar_cast((Scalar){.f = (float)x}, F32, dtype).f; }

// A form keeps the positions only while it is exact, as small whole numbers are. Rounding keeps any order, so
// the rounded bounds hold for the rounded values.
static Form as_stored(Form x, DType dtype, Region r) {
    Interval range = range_of(x, r);
    double size = fmax(fabs(range.low), fabs(range.high));
    if (dtype == BOOL) return size <= 1 ? x : within(EITHER);
    if (!dtype_is_float(dtype)) {
        double limit = dtype == I32 ? 0x1p31 : 0x1p53;
        bool is_unbounded = isinf(size) && x.by_query == 0 && x.by_key == 0;
        return size < limit || is_unbounded ? x : within(ANYTHING);
    }
    bool is_exact = dtype == F32 && size <= 0x1p24 && is_whole(x.by_query) && is_whole(x.by_key) &&
                    is_point(x.rest) && is_whole(x.rest.low);
    return is_exact ? x : between(rounded(range.low, dtype), rounded(range.high, dtype));
}

static Form form_of(Access access, Shape scores) {
    Interval rest = {(double)access.first, (double)access.first};
    for (int c = BY_EXAMPLE; c <= BY_HEAD; c++)
        rest = plus(rest, times((Interval){0, (double)scores.dims[c] - 1}, (double)access.steps[c]));
    return (Form){(double)access.steps[BY_QUERY], (double)access.steps[BY_KEY], rest};
}

// As on the diagonal, where a query's document is its key's, whatever the documents are.
static bool compares_with_itself(const Mask *mask, const Term *term, Region region) {
    if (term->count != 2 || term->node->dtype != BOOL || term->node->op->kind != KIND_POINTWISE) return false;
    const Term *x = &mask->terms.items[term->in[0]], *y = &mask->terms.items[term->in[1]];
    Interval gap = range_of(form_of(add_access(x->access, y->access, -1), mask->scores), region);
    return x->node == y->node && dtype_is_integer(x->node->dtype) && gap.low == 0 && gap.high == 0;
}

static Form leaf_form(const Term *term, Shape scores) {
    const Node *node = term->node;
    if (node->op->kind == KIND_FULL) {
        double value = dtype_is_float(node->dtype) ? full_value(node).f : (double)full_value(node).i;
        return between(value, value);
    }
    return node->op->kind == KIND_IOTA ? form_of(term->access, scores) : within(ANYTHING);
}

Region whole_region(const Mask *mask) {
    double last_query = (double)mask->scores.dims[BY_QUERY] - 1,
           last_key = (double)mask->scores.dims[BY_KEY] - 1;
    return (Region){{0, last_query}, {0, last_key}, {-last_key, last_query}};
}

Interval bound_term(const Mask *mask, int term, Region region) {
    Form forms[MOST_TERMS];
    for (int t = 0; t <= term; t++) {
        const Term *own = &mask->terms.items[t];
        Form in[3] = {0};
        for (int i = 0; i < own->count; i++) in[i] = forms[own->in[i]];
        if (compares_with_itself(mask, own, region)) in[0] = in[1] = between(0, 0);
        Form exact = own->count ? apply(own->node, in, region) : leaf_form(own, mask->scores);
        bool is_data = own->count ? own->node->op->kind == KIND_GATHER : !is_generated(own->node);
        if (is_data && region.has_modest_data && dtype_is_float(own->node->dtype)) exact = within(MODEST);
        forms[t] = as_stored(exact, own->node->dtype, region);
    }
    return range_of(forms[term], region);
}

bool is_proved_in_range(const Mask *mask, int term) {
    Interval ids = bound_term(mask, term, whole_region(mask));
    return ids.low >= 0 && ids.high < mask->terms.items[term].node->attrs[CHECK_BOUND].f;
}
