// Parameters and optimizer state as whole tensors, a piece at a time, however the ranks hold them. No rank
// ever has more than its own part and one piece.
#pragma once

#include "runtime/device.h"

typedef struct {
    TensorSpec tensor;      // whole
    const ParamSpec *param; // whose splits it has
    Space space;
    int64_t offset;
} StoreEntry;

StoreEntry param_entry(const Signature *signature, int param);
StoreEntry state_entry(const Signature *signature, int state);

// Elements [first, first + count) of the whole tensor. Pieces come in order, and begin at even places.
typedef struct {
    int64_t first, count;
    char *data;
} Piece;

typedef struct {
    bool (*run)(void *context, const StoreEntry *entry, Piece piece, Error *error);
    void *context;
} PieceHandler;

// `produce` writes each piece that this rank has some of, or with `every_piece` all of them.
MUST_USE bool store_fill(Device *device, StoreEntry entry, bool every_piece, PieceHandler produce,
                         Error *error);
// Every rank must call it, but only the first one's `consume` runs.
MUST_USE bool store_visit(Device *device, StoreEntry entry, PieceHandler consume, Error *error);
