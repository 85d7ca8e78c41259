// Whether a model that was lowered at two values of a dim is one model at two sizes, or two models.
//
// The graphs cannot tell, since a size of 1 or a whole slice leaves nodes out. So the front end notes each op
// that the model calls, and the notes are compared.
#pragma once

#include "ir/builder.h"

// `source` tells the model's nodes apart. Lowering the call made the nodes from `first_made` on.
void note_call(Builder *b, const Call *call, const void *source, int first_made, const Node *result);

typedef enum {
    ANY_AXES, // may grow with the dim, as both of attention's scores do with the length
    ONE_AXIS, // of a value that depends on an input, unless it is part of a mask
} Growth;

// Fails, naming the node, unless the roots of both graphs come from the same calls with the same numbers, and
// each value that depends on no input agrees in the elements that both have. Whether the inputs' own elements
// are mixed along the dim is for the caller to find.
MUST_USE bool check_same_model(const Graph *a, const Graph *b, const char *dim, Growth growth, Error *error);
