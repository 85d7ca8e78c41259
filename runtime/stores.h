// Variables as whole tensors, a piece at a time, however the ranks hold them. No rank
// ever has more than its own part and one piece.
#pragma once

#include "model/variable.h"
#include "runtime/device.h"

// Elements [first, first + count) of the whole tensor. Pieces come in order, and begin at even places. A
// handler is given the variable as `unpacked` makes it, and so never meets blocks.
typedef struct {
    int64_t first, count;
    char *data;
} Piece;

typedef struct {
    bool (*run)(void *context, const Variable *variable, Piece piece, Error *error);
    void *context;
} PieceHandler;

static inline Variable unpacked(Variable variable) {
    variable.tensor.dtype = dtype_unpacked(variable.tensor.dtype);
    return variable;
}

// `produce` writes each piece that this rank has some of.
MUST_USE bool store_fill(Device *device, const Variable *variable, PieceHandler produce, Error *error);
// Whose `consume` gets a piece. With A_HOLDER, a piece that one rank has all of does not travel.
typedef enum { FIRST_RANK, A_HOLDER } Visitor;
// Every rank must call it.
MUST_USE bool store_visit(Device *device, const Variable *variable, Visitor visitor, PieceHandler consume,
                          Error *error);
