#include "model/shape.h"

#include <stdio.h>
#include <string.h>

Shape shape_from(const int64_t *dims, int rank) {
    INVARIANT(rank <= MAX_RANK);
    Shape shape = {.rank = rank};
    for (int i = 0; i < rank; i++) shape.dims[i] = dims[i];
    return shape;
}

bool shape_equal(Shape a, Shape b) {
    return a.rank == b.rank && !memcmp(a.dims, b.dims, (size_t)a.rank * sizeof *a.dims);
}

bool shape_is_valid(Shape shape) {
    int64_t size = 1;
    for (int i = 0; i < shape.rank; i++) {
        if (shape.dims[i] < 0 || shape.dims[i] > MAX_ELEMENTS / size) return false;
        size *= max64(shape.dims[i], 1);
    }
    return true;
}

int64_t shape_span(Shape shape, int first, int end) {
    int64_t size = 1;
    for (int i = first; i < end; i++) size *= shape.dims[i];
    return size;
}

Shape shape_with(Shape shape, int axis, int64_t size) {
    shape.dims[axis] = size;
    return shape;
}

Shape shape_insert(Shape shape, int axis, int64_t size) {
    INVARIANT(shape.rank < MAX_RANK);
    for (int i = shape.rank++; i > axis; i--) shape.dims[i] = shape.dims[i - 1];
    return shape_with(shape, axis, size);
}

Shape shape_remove(Shape shape, int axis) {
    for (int i = axis + 1; i < shape.rank; i++) shape.dims[i - 1] = shape.dims[i];
    shape.rank--;
    return shape;
}

bool shape_broadcast(Shape a, Shape b, Shape *both) {
    while (a.rank < b.rank) a = shape_insert(a, 0, 1);
    while (b.rank < a.rank) b = shape_insert(b, 0, 1);
    for (int i = 0; i < a.rank; i++) {
        if (a.dims[i] == 1)
            a.dims[i] = b.dims[i];
        else if (b.dims[i] != 1 && b.dims[i] != a.dims[i])
            return false;
    }
    *both = a;
    return true;
}

Phrase phrase_shape(Shape shape) {
    Phrase phrase = {"["};
    size_t used = 1;
    for (int i = 0; i < shape.rank; i++)
        used += (size_t)snprintf(phrase.text + used, sizeof phrase.text - used, "%s%" PRId64, i ? ", " : "",
                                 shape.dims[i]);
    phrase.text[used] = ']';
    return phrase;
}
