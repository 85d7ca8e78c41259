#include "frontend/dims.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/bounds.h"

typedef struct {
    const Json *definition; // NULL once `value` is known
    bool evaluating;
    long double value; // which holds every 64-bit integer
} Dim;

void dims_define(DimScope *scope, const char *name, const Json *definition) {
    map_put(scope->arena, &scope->dims, name,
            arena_copy(scope->arena, &(Dim){.definition = definition}, sizeof(Dim)));
}

void dims_set(DimScope *scope, const char *name, long double value) {
    map_put(scope->arena, &scope->dims, name, arena_copy(scope->arena, &(Dim){.value = value}, sizeof(Dim)));
}

static size_t name_length(const char *text) {
    size_t length = 0;
    for (unsigned char c; (c = (unsigned char)text[length]); length++)
        if (!isalpha(c) && c != '_' && c < 0x80 && !(length && isdigit(c))) break;
    return length;
}

bool is_dim_name(const char *text) { return *text && name_length(text) == strlen(text); }

// Recursive descent. After an error the values no longer matter, and every loop stops.
typedef struct {
    DimScope *scope;
    const Json *source;
    const char *at;
    int depth;
} Parser;

static long double parse_comparison(Parser *p);
static bool evaluate(DimScope *scope, const Json *json, const char *what, int depth, long double *value);

static long double complain(const Parser *p, const char *problem) {
    error_set_at(p->scope->error, p->source->pos, "%s in the expression '%s'", problem, p->source->string);
    return 0;
}

static bool take(Parser *p, char wanted) {
    while (isspace((unsigned char)*p->at)) p->at++;
    if (p->scope->error->status || *p->at != wanted) return false;
    p->at += wanted != '\0';
    return true;
}

static bool resolve(DimScope *scope, const char *name, Dim *dim, int depth) {
    if (!dim->definition) return true;
    if (dim->evaluating)
        return FAIL_AT(scope->error, dim->definition->pos, "the dim '%s' is defined in terms of itself",
                       name);
    dim->evaluating = true;
    if (dim->definition->kind == JSON_BOOL)
        dim->value = dim->definition->number;
    else if (!evaluate(scope, dim->definition, "a dim", depth, &dim->value))
        return false;
    dim->definition = NULL;
    return true;
}

static long double look_up(const Parser *p, const char *name) {
    Error *error = p->scope->error;
    for (DimScope *scope = p->scope; scope; scope = scope->parent) {
        Dim *dim = map_get(&scope->dims, name);
        if (dim) return resolve(scope, name, dim, p->depth) ? dim->value : 0;
    }
    Suggestion near = {.wanted = name};
    for (const DimScope *scope = p->scope; scope; scope = scope->parent) suggest_keys(&near, &scope->dims);
    error_set_at(error, p->source->pos, "unknown dim '%s'%s", name, did_you_mean(&near).text);
    return 0;
}

static long double parse_rest_of_group(Parser *p) {
    long double value = parse_comparison(p);
    return take(p, ')') ? value : complain(p, "a ')' is missing");
}

// "D/3*3" and "0.1*30" are whole, whatever binary fractions make of them.
static long double snapped(long double value) {
    return fabsl(value - roundl(value)) <= 1e-15L * fabsl(value) ? roundl(value) : value;
}

static long double parse_rest_of_extreme(Parser *p, long double (*choose)(long double, long double)) {
    long double value = parse_comparison(p);
    while (take(p, ',')) value = choose(value, parse_comparison(p));
    return take(p, ')') ? value : complain(p, "a ')' is missing");
}

// pick(i, a, b, ...) is a for 0, b for 1, and so on.
static long double parse_rest_of_pick(Parser *p) {
    long double wanted = snapped(parse_comparison(p)), picked = NAN;
    for (int place = 0; take(p, ','); place++) {
        long double value = parse_comparison(p);
        if (place == wanted) picked = value;
    }
    if (!take(p, ')')) return complain(p, "a ')' is missing");
    return isnan(picked) ? complain(p, "pick's first number is not the place of another") : picked;
}

static long double parse_rest_of_power(Parser *p) {
    long double base = parse_comparison(p);
    if (!take(p, ',')) return complain(p, "pow's exponent is missing");
    long double power = powl(base, parse_rest_of_group(p));
    return isnan(power) ? complain(p, "a negative number is raised to a fraction") : power;
}

static long double parse_rest_of_call(Parser *p, const char *name) {
    if (!strcmp(name, "pick")) return parse_rest_of_pick(p);
    if (!strcmp(name, "min")) return parse_rest_of_extreme(p, fminl);
    if (!strcmp(name, "max")) return parse_rest_of_extreme(p, fmaxl);
    if (!strcmp(name, "floor")) return floorl(parse_rest_of_group(p));
    if (!strcmp(name, "ceil")) return ceill(parse_rest_of_group(p));
    if (!strcmp(name, "f64")) return (double)parse_rest_of_group(p);
    if (!strcmp(name, "trunc")) return truncl(parse_rest_of_group(p));
    if (!strcmp(name, "round")) return nearbyintl(parse_rest_of_group(p));
    if (!strcmp(name, "cos")) return cos((double)parse_rest_of_group(p));
    if (!strcmp(name, "pow")) return parse_rest_of_power(p);
    if (!strcmp(name, "log")) {
        long double x = parse_rest_of_group(p);
        return x > 0 ? log((double)x)
                     : complain(p, "the logarithm of a number that is not positive is taken");
    }
    if (strcmp(name, "sqrt") != 0)
        return complain(
            p,
            "the only functions are sqrt, log, pow, cos, floor, ceil, trunc, round, min, max, pick and f64");
    long double square = parse_rest_of_group(p);
    return square < 0 ? complain(p, "the square root of a negative number is taken") : sqrtl(square);
}

static long double parse_atom(Parser *p) {
    if (take(p, '(')) return parse_rest_of_group(p);
    if (isdigit((unsigned char)*p->at) || *p->at == '.') {
        char *end;
        long double value = strtold(p->at, &end);
        p->at = end;
        return value;
    }
    size_t length = name_length(p->at);
    if (!length) return complain(p, "a number or a dim is missing");
    const char *name = arena_substring(p->scope->arena, p->at, length);
    p->at += length;
    return take(p, '(') ? parse_rest_of_call(p, name) : look_up(p, name);
}

static long double parse_factor(Parser *p) {
    if (p->depth == DEEPEST_EXPRESSION) return complain(p, "the nesting is too deep");
    p->depth++;
    long double value = take(p, '-') ? -parse_factor(p) : take(p, '+') ? parse_factor(p) : parse_atom(p);
    p->depth--;
    return value;
}

static bool take_pair(Parser *p, const char *wanted) {
    const char *start = p->at;
    if (take(p, wanted[0]) && *p->at == wanted[1]) return take(p, wanted[1]);
    p->at = start;
    return false;
}

static long double parse_divisor(Parser *p) {
    long double divisor = parse_factor(p);
    if (divisor != 0) return divisor;
    complain(p, "there is a division by zero");
    return 1;
}

// As in Python, it has the divisor's sign.
static long double modulo(long double value, long double divisor) {
    long double rest = fmodl(snapped(value), snapped(divisor));
    return rest != 0 && (rest < 0) != (divisor < 0) ? rest + divisor : rest;
}

static long double floor_quotient(long double value, long double divisor) {
    return roundl((value - modulo(value, divisor)) / divisor);
}

static long double parse_product(Parser *p) {
    for (long double value = parse_factor(p);;) {
        if (take(p, '*'))
            value *= parse_factor(p);
        else if (take_pair(p, "//"))
            value = floor_quotient(value, parse_divisor(p));
        else if (take(p, '/'))
            value /= parse_divisor(p);
        else if (take(p, '%'))
            value = modulo(value, parse_divisor(p));
        else
            return value;
    }
}

static long double parse_sum(Parser *p) {
    for (long double value = parse_product(p);;) {
        if (take(p, '+'))
            value += parse_product(p);
        else if (take(p, '-'))
            value -= parse_product(p);
        else
            return value;
    }
}

// A comparison is 1 or 0.
static long double parse_comparison(Parser *p) {
    long double value = parse_sum(p), left = snapped(value);
    if (take_pair(p, "==")) return left == snapped(parse_sum(p));
    if (take_pair(p, "!=")) return left != snapped(parse_sum(p));
    if (take_pair(p, "<=")) return left <= snapped(parse_sum(p));
    if (take_pair(p, ">=")) return left >= snapped(parse_sum(p));
    if (take(p, '<')) return left < snapped(parse_sum(p));
    if (take(p, '>')) return left > snapped(parse_sum(p));
    return value;
}

static bool evaluate(DimScope *scope, const Json *json, const char *what, int depth, long double *value) {
    *value = json_exact(json);
    if (json->kind != JSON_STRING) return json_expect(json, JSON_NUMBER, what, scope->error);
    if (strlen(json->string) > LONGEST_EXPRESSION)
        return FAIL_AT(scope->error, json->pos, "an expression has at most %d characters",
                       LONGEST_EXPRESSION);
    Parser p = {scope, json, json->string, depth};
    *value = snapped(parse_comparison(&p));
    if (fabsl(*value) < 0x1p53) *value = (double)*value;
    if (!take(&p, '\0')) complain(&p, "only + - * / // % ( ), functions and one comparison are allowed");
    return !scope->error->status;
}

bool dims_get(DimScope *scope, const char *name, double *value) {
    Dim *dim = map_get(&scope->dims, name);
    if (!dim || !resolve(scope, name, dim, 0)) return false;
    *value = (double)dim->value;
    return true;
}

bool eval_exact(DimScope *scope, const Json *json, const char *what, long double *value) {
    return evaluate(scope, json, what, 0, value);
}

bool eval_number(DimScope *scope, const Json *json, const char *what, double *value) {
    long double exact;
    bool ok = eval_exact(scope, json, what, &exact);
    *value = (double)exact;
    return ok;
}

bool eval_integer(DimScope *scope, const Json *json, const char *what, int64_t *value) {
    long double number;
    if (!eval_exact(scope, json, what, &number)) return false;
    if (number != floorl(number)) {
        if (json->string)
            return FAIL_AT(scope->error, json->pos, "%s must be whole, but '%s' is %.10Lg", what,
                           json->string, number);
        return FAIL_AT(scope->error, json->pos, "%s must be whole, not %.10Lg", what, number);
    }
    // Saturates, because exporters write 2^63 - 1 for "to the end".
    *value = (int64_t)fmaxl(fminl(number, 0x1p62), -0x1p62);
    return true;
}

bool eval_flag(DimScope *scope, const Json *json, const char *what, bool *value) {
    double number = json->number;
    if (json->kind != JSON_NUMBER && json->kind != JSON_STRING) {
        if (!json_expect(json, JSON_BOOL, what, scope->error)) return false;
    } else if (!eval_number(scope, json, what, &number)) {
        return false;
    }
    *value = number != 0;
    return true;
}

bool eval_shape(DimScope *scope, const Json *json, const char *owner, Shape *shape) {
    Error *error = scope->error;
    if (!json_expect(json, JSON_ARRAY, "a shape", error)) return false;
    if (json->count > MAX_USER_RANK)
        return FAIL_AT(error, json->pos, "'%s' has %d axes; the limit is %d", owner, json->count,
                       MAX_USER_RANK);
    *shape = (Shape){.rank = json->count};
    const char *what = arena_format(scope->arena, "a size of '%s'", owner);
    for (int i = 0; i < json->count; i++) {
        if (!eval_integer(scope, &json->items[i], what, &shape->dims[i])) return false;
        if (shape->dims[i] < 0)
            return FAIL_AT(error, json->items[i].pos, "%s is negative: %" PRId64, what, shape->dims[i]);
    }
    return shape_is_valid(*shape) ||
           FAIL_AT(error, json->pos, "'%s' is too large: %s has more than 2^40 elements", owner,
                   phrase_shape(*shape).text);
}
