#include "runtime/stores.h"

#include <stdlib.h>
#include <string.h>

enum { PIECE_ELEMENTS = 1 << 18 };

StoreEntry param_entry(const Signature *signature, int param) {
    const ParamSpec *spec = &signature->params.items[param];
    return (StoreEntry){spec->tensor, spec, SPACE_WEIGHTS, spec->offset};
}

StoreEntry state_entry(const Signature *signature, int state) {
    const StateSpec *spec = &signature->states.items[state];
    return (StoreEntry){spec->tensor, &signature->params.items[spec->param], SPACE_STATE, spec->offset};
}

// Whether the rank has the element `at`. Lowers `end` to where that may change.
static bool owns(const StoreEntry *entry, Mesh mesh, int64_t at, int64_t *end) {
    bool owned = true;
    for (int axis = 0; axis < MESH_AXES; axis++) {
        Split split = entry->param->splits[axis];
        if (!split.over) continue;
        Span share = split_share(split, mesh);
        int64_t unit =
                    split.inner * shape_span(entry->tensor.shape, split.axis + 1, entry->tensor.shape.rank),
                place = at / unit % split.units,
                next = place < share.first                 ? share.first
                       : place < share.first + share.count ? share.first + share.count
                                                           : split.units;
        owned &= place >= share.first && place < share.first + share.count;
        *end = min64(*end, (at / unit - place + next) * unit);
    }
    return owned;
}

typedef enum { ONLY_COUNT, FROM_PIECE, TO_PIECE } Direction;

// A rank's elements of a piece are adjacent in its part, from `part` on. Returns their bytes.
static int64_t copy_owned(const StoreEntry *entry, Mesh mesh, Piece piece, char *part, Direction direction) {
    int64_t width = dtype_bytes(entry->tensor.dtype), done = 0;
    for (int64_t at = piece.first, end; at < piece.first + piece.count; at = end) {
        end = piece.first + piece.count;
        if (!owns(entry, mesh, at, &end)) continue;
        char *whole = piece.data + (at - piece.first) * width;
        size_t bytes = (size_t)((end - at) * width);
        if (direction == FROM_PIECE) memcpy(part + done, whole, bytes);
        if (direction == TO_PIECE) memcpy(whole, part + done, bytes);
        done += (int64_t)bytes;
    }
    return done;
}

static int64_t part_bytes(const StoreEntry *entry, Mesh mesh) {
    return shape_size(param_part(entry->param, mesh)) * dtype_bytes(entry->tensor.dtype);
}

static char *piece_buffer(const StoreEntry *entry) {
    return must_realloc(NULL, (size_t)(min64(shape_size(entry->tensor.shape) + 1, PIECE_ELEMENTS) *
                                       dtype_bytes(entry->tensor.dtype)));
}

bool store_fill(Device *device, StoreEntry entry, bool every_piece, PieceHandler produce, Error *error) {
    char *part = device_write(device, entry.space, entry.offset, part_bytes(&entry, device->mesh), error);
    Piece piece = {.data = piece_buffer(&entry)};
    bool ok = part;
    for (int64_t size = shape_size(entry.tensor.shape); ok && piece.first < size;
         piece.first += piece.count) {
        piece.count = min64(PIECE_ELEMENTS, size - piece.first);
        if (!every_piece && !copy_owned(&entry, device->mesh, piece, NULL, ONLY_COUNT)) continue;
        ok = produce.run(produce.context, &entry, piece, error);
        if (ok) part += copy_owned(&entry, device->mesh, piece, part, FROM_PIECE);
    }
    free(piece.data);
    return ok && device_write_back(device, error);
}

// Of the ranks that hold the same part, the first speaks for them.
static bool speaks(const StoreEntry *entry, Mesh mesh) {
    return !peers_place(mesh, PEERS_DP) &&
           (entry->param->splits[BY_TP].over || !peers_place(mesh, PEERS_TP)) &&
           (entry->param->splits[BY_DATA].over || !peers_place(mesh, PEERS_FSDP));
}

static bool collect_from_others(Device *device, const StoreEntry *entry, Piece piece, char *inbox,
                                Error *error) {
    for (Mesh other = device->mesh; ++other.rank < mesh_size(other);) {
        if (!speaks(entry, other)) continue;
        if (!ranks_receive(device->ranks, other.rank, inbox,
                           copy_owned(entry, other, piece, NULL, ONLY_COUNT), error))
            return false;
        copy_owned(entry, other, piece, inbox, TO_PIECE);
    }
    return true;
}

bool store_visit(Device *device, StoreEntry entry, PieceHandler consume, Error *error) {
    Mesh mesh = device->mesh;
    if (!speaks(&entry, mesh)) return true;
    char *part = (char *)device_read(device, entry.space, entry.offset, part_bytes(&entry, mesh), error),
         *inbox = piece_buffer(&entry);
    Piece piece = {.data = piece_buffer(&entry)};
    bool ok = part;
    for (int64_t size = shape_size(entry.tensor.shape); ok && piece.first < size;
         piece.first += piece.count) {
        piece.count = min64(PIECE_ELEMENTS, size - piece.first);
        int64_t own = copy_owned(&entry, mesh, piece, part, mesh.rank ? ONLY_COUNT : TO_PIECE);
        ok = mesh.rank ? ranks_send(device->ranks, 0, part, own, error)
                       : collect_from_others(device, &entry, piece, inbox, error) &&
                             consume.run(consume.context, &entry, piece, error);
        part += own;
    }
    free(piece.data);
    free(inbox);
    return ok;
}
