// Where a tensor's elements lie: a function from an element's row-major index to an offset.
//
// The index is read as a mixed-radix number, and each digit has a stride. No shape is involved, so a
// reshape changes nothing, and tensors of different shapes but equal size can share one loop.
#pragma once

#include "ir/op.h"

enum { MAX_DIGITS = 16 };

typedef struct {
    int64_t extent, stride;
} Digit;

// Outermost digit first. No digit has extent 1, and digits that could be one are.
typedef struct {
    int count;
    Digit digits[MAX_DIGITS];
    int64_t offset;
} Layout;

Layout layout_dense(int64_t size);
Layout layout_strided(Shape shape, const int64_t *strides, int64_t offset);
// Adds an innermost digit. Returns false when there is no room for it.
bool layout_append(Layout *layout, Digit digit);
// Each element `times` times over.
Layout layout_repeated(Layout layout, int64_t times);
bool layout_equal(const Layout *a, const Layout *b);
int64_t layout_offset(const Layout *layout, int64_t index);
Digit layout_innermost(const Layout *layout);
// Divides the digits among a shape's axes, if they divide.
MUST_USE bool layout_split(const Layout *layout, Shape shape, Layout *axes);
// One stride for each axis, if one is enough.
MUST_USE bool layout_strides(const Layout *layout, Shape shape, int64_t *strides);
// How a library would address the [batch, rows, columns] matrices, if it can.
MUST_USE bool layout_as_gemm_operand(const Layout *layout, Shape shape, struct GemmOperand *operand);
// From a view node's operand to the node, if strides can express it.
MUST_USE bool layout_apply(Layout *layout, const Node *view);

// A node seen as elements of the nearest node that is not a view.
typedef struct {
    Node *base;
    Layout layout;
} View;

// The views of a graph that may still be growing.
typedef struct {
    const Graph *graph;
    Arena *arena;
    VEC(const View *) known;
} Views;

const View *view_of(Views *views, const Node *node);
// Whether the view is all of its base, in order.
bool view_is_whole(const View *view);
