#include "runtime/buckets.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/random.h"

enum { SHORTEST_BUCKET = 16, POOLED_BATCHES = 32 };

static bool is_cut_at_its_end(const InputSpec *input, const char *dim) {
    for (int axis = 0; axis < input->tensor.shape.rank; axis++)
        if (input->axis_dims[axis] && !strcmp(input->axis_dims[axis], dim) && (axis != 1 || !input->batched))
            return false;
    return true;
}

static bool read_lengths(Buckets *buckets, const Shard *shard, Error *error) {
    const StoredTensor *stored = tensor_find(&shard->file, LENGTHS_TENSOR);
    int32_t *lengths = buckets->lengths + shard->first_row;
    if (!stored || !shape_equal(stored->shape, SHAPE(shard->rows)))
        return FAIL(error, "%s: '" LENGTHS_TENSOR "' must have one length for each of the %" PRId64 " rows",
                    shard->file.path, shard->rows);
    if (!tensor_read(stored, 0, shard->rows, I32, lengths, error)) return false;
    for (int64_t row = 0; row < shard->rows; row++)
        if (lengths[row] < 0 || lengths[row] > buckets->longest)
            return FAIL(error, "%s: row %" PRId64 " has the length %d, which is not from 0 to %" PRId64,
                        shard->file.path, row, lengths[row], buckets->longest);
    return true;
}

bool buckets_open(Buckets *buckets, Dataset *data, const Signature *signature, Error *error) {
    const StoredTensor *stored = tensor_find(&data->shards.items[0].file, LENGTHS_TENSOR);
    const char *path = data->path;
    int index = signature_find_input(signature, "input_ids");
    const InputSpec *ids = index < 0 ? NULL : &signature->inputs.items[index];
    if (!stored) return true;
    bool suits = ids && ids->batched && ids->axis_dims[1];
    for (int i = 0; suits && i < signature->inputs.count; i++)
        suits = is_cut_at_its_end(&signature->inputs.items[i], ids->axis_dims[1]);
    if (!suits)
        return FAIL(error,
                    "%s has '" LENGTHS_TENSOR
                    "', so the model needs input_ids of [batch, DIM], and that dim on no other axis",
                    path);
    *buckets = (Buckets){arena_string(&data->arena, ids->axis_dims[1]), ids->tensor.shape.dims[1], data->rows,
                         NEW_ARRAY(&data->arena, int32_t, data->rows)};
    for (int i = 0; i < data->shards.count; i++)
        if (!read_lengths(buckets, &data->shards.items[i], error)) return false;
    return true;
}

// The powers of two, and the lengths halfway between them: 16, 24, 32, 48, 64 and so on.
static int64_t round_up_to_bucket(int64_t length) {
    for (int64_t power = SHORTEST_BUCKET;; power *= 2) {
        int64_t halfway = power + power / 2;
        if (length <= power) return power;
        if (length <= halfway) return halfway;
    }
}

int64_t bucket_for(const Buckets *buckets, const int64_t *rows, int64_t count) {
    int64_t longest_row = 0;
    for (int64_t i = 0; i < count; i++) longest_row = max64(longest_row, buckets->lengths[rows[i]]);
    return min64(round_up_to_bucket(longest_row), buckets->longest);
}

typedef struct {
    int64_t length, place, row;
} Pooled;

static int shortest_first(const void *left, const void *right) {
    const Pooled *a = left, *b = right;
    return (int)(a->length != b->length ? a->length - b->length : a->place - b->place);
}

// Fills it with that span of the shuffled rows, shortest first.
static void fill_pool(const Buckets *buckets, uint64_t order, Span span, Pooled *pool) {
    for (int64_t place = 0; place < span.count; place++) {
        int64_t row = shuffled_index(span.first + place, buckets->rows, order);
        pool[place] = (Pooled){buckets->lengths[row], place, row};
    }
    qsort(pool, (size_t)span.count, sizeof *pool, shortest_first);
}

// Each pool of shuffled rows is sorted and cut into batches, which are shuffled again. A short one stays
// last.
void shuffle_by_length(const Buckets *buckets, int64_t batch, uint64_t order, int64_t first, int64_t count,
                       int64_t *rows) {
    int64_t room = POOLED_BATCHES * batch;
    Pooled *pool = must_realloc(NULL, (size_t)room * sizeof *pool);
    Span pooled = {0};
    for (int64_t at = first; at < first + count; at++) {
        if (at >= pooled.first + pooled.count) {
            pooled.first = at - at % room;
            pooled.count = min64(room, buckets->rows - pooled.first);
            fill_pool(buckets, order, pooled, pool);
        }
        int64_t full_batches = pooled.count / batch;
        int64_t turn = (at - pooled.first) / batch;
        uint64_t order_of_turns = hash_combine(order, (uint64_t)pooled.first);
        if (turn < full_batches) turn = shuffled_index(turn, full_batches, order_of_turns);
        rows[at - first] = pool[turn * batch + at % batch].row;
    }
    free(pool);
}
