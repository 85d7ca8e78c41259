// Static tensor shapes.
#pragma once

#include "base/text.h"
#include "model/dtype.h"

// Some ops add an axis or two inside, so users get fewer than a Shape holds.
enum { MAX_USER_RANK = 8, MAX_RANK = 10 };

// Small enough that bytes, and sums of bytes over a graph, cannot overflow.
#define MAX_ELEMENTS (INT64_C(1) << 40)

typedef struct {
    int rank;
    int64_t dims[MAX_RANK];
} Shape;

#define SHAPE(...) ((Shape){COUNT_OF(((int64_t[]){__VA_ARGS__})), {__VA_ARGS__}})
#define SCALAR_SHAPE ((Shape){0})

Shape shape_from(const int64_t *dims, int rank);
bool shape_equal(Shape a, Shape b);
// No negative size, and no more than MAX_ELEMENTS.
bool shape_is_valid(Shape shape);
// The product of dims [first, end).
int64_t shape_span(Shape shape, int first, int end);
static inline int64_t shape_size(Shape shape) { return shape_span(shape, 0, shape.rank); }
static inline int64_t shape_last(Shape shape) { return shape.rank ? shape.dims[shape.rank - 1] : 1; }
Shape shape_with(Shape shape, int axis, int64_t size);
Shape shape_insert(Shape shape, int axis, int64_t size);
Shape shape_remove(Shape shape, int axis);
MUST_USE bool shape_broadcast(Shape a, Shape b, Shape *both);
Phrase phrase_shape(Shape shape); // "[4, 8]"

// A name with a type: an input, a parameter, a result.
typedef struct {
    const char *name;
    DType dtype;
    Shape shape;
} TensorSpec;

static inline int64_t tensor_bytes(const TensorSpec *spec) {
    return dtype_size(spec->dtype, shape_size(spec->shape));
}
