// How far one tensor is from another, and how far a golden case lets it be.
#pragma once

#include "runtime/files/tensor_file.h"

// Elements by row-major index, as doubles.
typedef struct {
    const StoredTensor *stored;
    const Scalar *scalars; // in its place
    DType dtype;           // of those
} Elements;

typedef struct {
    double error; // relative L2; infinite if either side has a NaN, or they disagree about an infinity
    int64_t worst;
    double got, want; // there
} Distance;

// The sum of squares of the finite elements, less `origin`'s if that is not NULL.
double sum_of_squares(Elements x, const Elements *origin, int64_t count);
// The error is relative to `want` less `origin`, or to `floor` if that is more. With `nans_agree`, two NaNs
// are equal.
Distance distance_between(Elements got, Elements want, const Elements *origin, int64_t count, double floor,
                          bool nans_agree);
// As in "relative error 2e-3; the worst element is [1, 2]: 0.5, expected 0.4".
Phrase phrase_distance(Distance distance, Shape shape);

typedef enum { OF_VALUE, OF_GRADIENT, OF_UPDATE, TOLERANCE_KINDS } ToleranceKind;

typedef struct {
    double of[TOLERANCE_KINDS];
    const Json *tensors; // by pattern; may be NULL
} Tolerances;

// The defaults, or what the case's tolerances.json says.
MUST_USE bool read_tolerances(const char *folder, bool half_precision, Arena *arena, Tolerances *tolerances,
                              Error *error);
double tolerance_for(const Tolerances *tolerances, ToleranceKind kind, const char *name);
// The scale of a result that is about zero. `typical` is the RMS of all gradients, or of all updates.
double floor_for(ToleranceKind kind, int64_t size, double typical);
bool is_gradient(const StoredTensor *tensor);
double typical_gradient(const TensorFile *file);
