#include "runtime/stores.h"

#include <stdlib.h>
#include <string.h>

enum { PIECE_ELEMENTS = 1 << 18 };

// The elements around `at` that have each of a split's units once, in order.
static Span segment_around(Shape shape, Split split, int64_t at) {
    int64_t for_each_width = split.units * shape_span(shape, split.axis + 1, shape.rank);
    Span segment = {at - at % (split.inner * for_each_width), split.inner * for_each_width};
    for (int i = 0; i < segment_count(split); i++) {
        segment.count = split.widths[i] * for_each_width;
        if (at < segment.first + segment.count) break;
        segment.first += segment.count;
    }
    return segment;
}

// Whether the rank has the element `at`. Lowers `end` to where that may change.
static bool owns(const Variable *variable, Mesh mesh, int64_t at, int64_t *end) {
    if (!stage_holds(variable, mesh)) return false;
    for (int axis = MESH_AXES - 1; axis >= 0; axis--) {
        Split split = variable->splits[axis];
        if (!split.over) continue;
        Span share = split_share(split, mesh), segment = segment_around(variable->tensor.shape, split, at);
        int64_t unit = segment.count / split.units, first = segment.first + share.first * unit,
                last = first + share.count * unit;
        *end = min64(*end, at < first ? first : at < last ? last : segment.first + segment.count);
        if (at < first || at >= last) return false;
    }
    return true;
}

typedef enum { ONLY_COUNT, FROM_PIECE, TO_PIECE } Direction;

// A rank's elements of a piece are adjacent in its part, from `part` on. Returns their bytes.
static int64_t copy_owned(const Variable *variable, Mesh mesh, Piece piece, char *part, Direction direction) {
    DType dtype = variable->tensor.dtype;
    int64_t done = 0;
    for (int64_t at = piece.first, end; at < piece.first + piece.count; at = end) {
        end = piece.first + piece.count;
        if (!owns(variable, mesh, at, &end)) continue;
        char *whole = piece.data + dtype_size(dtype, at - piece.first);
        size_t bytes = (size_t)dtype_size(dtype, end - at);
        if (direction == FROM_PIECE) memcpy(part + done, whole, bytes);
        if (direction == TO_PIECE) memcpy(whole, part + done, bytes);
        done += (int64_t)bytes;
    }
    return done;
}

static char *piece_buffer(const Variable *variable) {
    return must_realloc(NULL,
                        (size_t)dtype_size(variable->tensor.dtype,
                                           min64(shape_size(variable->tensor.shape) + 1, PIECE_ELEMENTS)));
}

typedef enum { PRODUCES, CONSUMES } Handling;

static bool handle(PieceHandler handler, Handling handling, const Variable *variable, Piece piece,
                   Error *error) {
    DType dtype = variable->tensor.dtype;
    if (!dtype_has_blocks(dtype)) return handler.run(handler.context, variable, piece, error);
    Variable plain = unpacked(*variable);
    float *values = (float *)piece_buffer(&plain);
    if (handling == CONSUMES) unpack_blocks(dtype, piece.data, values, piece.count);
    bool ok = handler.run(handler.context, &plain, (Piece){piece.first, piece.count, (char *)values}, error);
    if (ok && handling == PRODUCES) pack_blocks(dtype, piece.data, values, piece.count);
    free(values);
    return ok;
}

bool store_fill(Device *device, const Variable *variable, PieceHandler produce, Error *error) {
    char *part = device_write(device, variable_space(variable), variable->offset,
                              variable_part_bytes(variable, device->mesh), error);
    Piece piece = {.data = piece_buffer(variable)};
    bool ok = part;
    for (int64_t size = shape_size(variable->tensor.shape); ok && piece.first < size;
         piece.first += piece.count) {
        piece.count = min64(PIECE_ELEMENTS, size - piece.first);
        if (!copy_owned(variable, device->mesh, piece, NULL, ONLY_COUNT)) continue;
        ok = handle(produce, PRODUCES, variable, piece, error);
        if (ok) part += copy_owned(variable, device->mesh, piece, part, FROM_PIECE);
    }
    free(piece.data);
    return ok && device_write_back(device, error);
}

// Of the ranks that hold the same part, the first speaks for them.
static bool speaks(const Variable *variable, Mesh mesh) {
    for (int axis = 0; axis < MESH_AXES; axis++)
        if (peers_place(mesh, peers_along[axis]) >= peers_count(mesh, variable->splits[axis].over))
            return false;
    return stage_holds(variable, mesh);
}

static int64_t bytes_spoken_for(const Variable *variable, Mesh mesh, int rank, Piece piece) {
    mesh.rank = rank;
    return speaks(variable, mesh) ? copy_owned(variable, mesh, piece, NULL, ONLY_COUNT) : 0;
}

// Ranks that each have some of several pieces take turns with them. This rank must have some of it.
static int choose_holder(const Variable *variable, Mesh mesh, Piece piece) {
    int holders = 0;
    for (int rank = 0; rank < mesh_size(mesh); rank++)
        holders += rank == mesh.rank || bytes_spoken_for(variable, mesh, rank, piece);
    int64_t passed_over = piece.first / PIECE_ELEMENTS % max64(holders, 1);
    for (int rank = 0;; rank++)
        if (bytes_spoken_for(variable, mesh, rank, piece) && !passed_over--) return rank;
}

static bool collect_from_others(Device *device, const Variable *variable, Piece piece, char *inbox,
                                Error *error) {
    Mesh other = device->mesh;
    for (other.rank = 0; other.rank < mesh_size(other); other.rank++) {
        int64_t bytes = bytes_spoken_for(variable, other, other.rank, piece);
        if (!bytes || other.rank == device->mesh.rank) continue;
        if (!ranks_receive(device->ranks, other.rank, inbox, bytes, error)) return false;
        copy_owned(variable, other, piece, inbox, TO_PIECE);
    }
    return true;
}

bool store_visit(Device *device, const Variable *variable, Visitor visitor, PieceHandler consume,
                 Error *error) {
    Mesh mesh = device->mesh;
    bool takes_all = visitor == FIRST_RANK && !mesh.rank;
    if (!takes_all && !speaks(variable, mesh)) return true;
    char *part = (char *)device_read(device, variable_space(variable), variable->offset,
                                     variable_part_bytes(variable, mesh), error),
         *inbox = piece_buffer(variable);
    Piece piece = {.data = piece_buffer(variable)};
    bool ok = part;
    for (int64_t size = shape_size(variable->tensor.shape); ok && piece.first < size;
         piece.first += piece.count) {
        piece.count = min64(PIECE_ELEMENTS, size - piece.first);
        int64_t own = copy_owned(variable, mesh, piece, NULL, ONLY_COUNT);
        if (!own && !takes_all) continue;
        int taker = visitor == FIRST_RANK ? 0 : choose_holder(variable, mesh, piece);
        if (taker == mesh.rank) {
            copy_owned(variable, mesh, piece, part, TO_PIECE);
            ok = collect_from_others(device, variable, piece, inbox, error) &&
                 handle(consume, CONSUMES, variable, piece, error);
        } else {
            ok = ranks_send(device->ranks, taker, part, own, error);
        }
        part += own;
    }
    free(piece.data);
    free(inbox);
    return ok;
}
