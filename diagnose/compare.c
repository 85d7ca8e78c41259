#include "diagnose/compare.h"

#include <fnmatch.h>
#include <stdio.h>

#include "base/files.h"

static double element(const Elements *x, int64_t i) {
    return !x ? 0 : x->stored ? tensor_number(x->stored, i) : scalar_number(x->scalars[i], x->dtype);
}

double sum_of_squares(Elements x, const Elements *origin, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) {
        double value = element(&x, i) - element(origin, i);
        sum += isfinite(value) ? value * value : 0;
    }
    return sum;
}

Distance distance_between(Elements got, Elements want, const Elements *origin, int64_t count, double floor,
                          bool nans_agree) {
    Distance d = {0};
    double sum = 0, largest = -1;
    for (int64_t i = 0; i < count; i++) {
        double x = element(&got, i), y = element(&want, i),
               gap = x == y || (nans_agree && isnan(x) && isnan(y)) ? 0 : fabs(x - y);
        if (isnan(gap)) gap = INFINITY;
        if (gap > largest) d = (Distance){0, i, x, y};
        largest = fmax(largest, gap);
        sum += gap * gap;
    }
    if (sum > 0)
        d.error = sqrt(sum / (double)count) /
                  fmax(fmax(sqrt(sum_of_squares(want, origin, count) / (double)count), floor), 1e-30);
    return d;
}

Phrase phrase_distance(Distance d, Shape shape) {
    Shape place = shape;
    for (int axis = shape.rank - 1; axis >= 0; d.worst /= shape.dims[axis--])
        place.dims[axis] = d.worst % shape.dims[axis];
    Phrase phrase;
    snprintf(phrase.text, sizeof phrase.text,
             "relative error %.2e; the worst element is %.140s: %.9g, expected %.9g", d.error,
             phrase_shape(place).text, d.got, d.want);
    return phrase;
}

static bool check_tolerance(const Json *value, Error *error) {
    return json_expect(value, JSON_NUMBER, "a tolerance", error) &&
           (value->number >= 0 || FAIL_AT(error, value->pos, "a tolerance must not be negative"));
}

static bool read_section(const Json *section, bool is_outer, Tolerances *tolerances, Error *error) {
    const char *const keys[] = {"value", "grad", "update", "tensors", is_outer ? "half" : NULL, NULL};
    const Json *tensors = json_get(section, "tensors");
    if (!json_expect_keys(section, keys, "the tolerances", error) ||
        (tensors && !json_expect(tensors, JSON_OBJECT, "'tensors'", error)))
        return false;
    for (int i = 0; tensors && i < tensors->count; i++)
        if (!check_tolerance(&tensors->items[i], error)) return false;
    for (int kind = 0; kind < TOLERANCE_KINDS; kind++) {
        const Json *value = json_get(section, keys[kind]);
        if (value && !check_tolerance(value, error)) return false;
        if (value) tolerances->of[kind] = value->number;
    }
    tolerances->tensors = tensors;
    return true;
}

bool read_tolerances(const char *folder, bool half_precision, Arena *arena, Tolerances *tolerances,
                     Error *error) {
    const char *path = path_join(arena, folder, "tolerances.json");
    const Json *file = path_exists(path) ? json_read(arena, path, error) : NULL,
               *inner = json_get(file, "half");
    Tolerances full = {{1e-4, 2e-4, 5e-3}}, half = {{3e-2, 2e-1, 4e-1}};
    if (error->status || (file && !read_section(file, true, &full, error)) ||
        (inner && !read_section(inner, false, &half, error)))
        return false;
    *tolerances = half_precision ? half : full;
    return true;
}

double tolerance_for(const Tolerances *tolerances, ToleranceKind kind, const char *name) {
    for (int i = 0; tolerances->tensors && i < tolerances->tensors->count; i++)
        if (!fnmatch(tolerances->tensors->items[i].key, name, 0)) return tolerances->tensors->items[i].number;
    return tolerances->of[kind];
}

double floor_for(ToleranceKind kind, int64_t size, double typical) {
    return kind == OF_GRADIENT ? 0.05 * typical : kind == OF_UPDATE ? 0.2 * typical : size == 1 ? 0.1 : 1e-3;
}

bool is_gradient(const StoredTensor *tensor) { return starts_with(tensor->name, "grad."); }

double typical_gradient(const TensorFile *file) {
    double squares = 0, count = 0;
    for (int i = 0; i < file->tensors.count; i++) {
        const StoredTensor *tensor = file->tensors.items[i];
        if (!is_gradient(tensor) || !tensor_read(tensor, 0, 0, F32, &(float){0}, &(Error){0})) continue;
        squares += sum_of_squares((Elements){tensor}, NULL, shape_size(tensor->shape));
        count += (double)shape_size(tensor->shape);
    }
    return sqrt(squares / fmax(count, 1));
}
