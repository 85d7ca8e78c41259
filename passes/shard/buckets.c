// Small values travel together. A parcel's shares are padded to one size, so that a bucket is a matrix with a
// row for each peer.
#include "passes/shard/ranks.h"

enum { BUCKET = 1 << 22 }; // elements

static Node *padded_to(Builder *b, Node *flat, int64_t size) {
    return ir_pad(b, flat, 0, 0, size - node_size(flat));
}

static bool is_summed_along(Parcel parcel, int axis) {
    return parcel.from.by[axis].pending == &op_sum && !parcel.to.by[axis].split.over;
}

static void send_bucket(Sharder *s, Parcels parcels) {
    Builder *b = &s->p.r.b;
    INVARIANT(parcels.items);
    Spread from = parcels.items[0].from.by[BY_DATA], to = parcels.items[0].to.by[BY_DATA];
    bool gathers = is_split(from), sums_all = !gathers && !to.split.over;
    int peers = sums_all ? 1 : peers_count(s->p.mesh, PEERS_FSDP);
    Pieces *pieces = NEW_ARRAY(&s->p.r.scratch, Pieces, parcels.count);
    Node **parts = NEW_ARRAY(&s->p.r.scratch, Node *, parcels.count);
    for (int i = 0; i < parcels.count; i++) {
        Parcel parcel = parcels.items[i];
        Shape flat = SHAPE(1, 1, node_size(parcel.value));
        Pieces p = pieces[i] = sums_all
                                   ? (Pieces){.own = parcel.value->shape, flat, flat, shape_size(flat)}
                                   : pieces_of(s, parcel.old, gathers ? parcel.from : parcel.to, BY_DATA);
        int rows = gathers ? 1 : peers;
        parts[i] =
            ir_reshape(b,
                       padded_to(b, units_first(b, parcel.value, gathers ? p.around_own : p.around_whole),
                                 rows * p.each),
                       SHAPE(rows, p.each));
    }
    Node *bucket = ir_cat(b, parts, parcels.count, 1);
    int64_t width = bucket->shape.dims[1], start = 0;
    bucket = gathers    ? collective(s, ALL_GATHER, PEERS_FSDP, NULL, bucket, peers * width, width)
             : sums_all ? collective(s, ALL_REDUCE, from.split.over, &op_sum, bucket, width, 0)
                        : reduce_scatter(s, bucket, from, PEERS_FSDP, width);
    for (int axis = 0; axis < BY_DATA; axis++)
        if (is_summed_along(parcels.items[0], axis))
            bucket = collective(s, ALL_REDUCE, peers_along[axis], &op_sum, bucket, width, 0);
    bucket = ir_reshape(b, bucket, SHAPE(gathers ? peers : 1, width));
    for (int i = 0; i < parcels.count; start += pieces[i++].each) {
        Shape around = gathers ? pieces[i].around_whole : pieces[i].around_own;
        Node *flat = ir_slice(b, bucket, 1, start, start + pieces[i].each);
        flat = ir_slice(b, ir_reshape(b, flat, SHAPE(node_size(flat))), 0, 0, shape_size(around));
        remember(&s->p, parcels.items[i].old, parcels.items[i].to,
                 units_back(b, flat, around, gathers ? pieces[i].whole : pieces[i].own));
    }
}

static bool travel_alike(Parcel a, Parcel b) {
    for (int axis = 0; axis < BY_DATA; axis++)
        if (is_summed_along(a, axis) != is_summed_along(b, axis)) return false;
    return a.old->dtype == b.old->dtype && a.from.by[BY_DATA].pending == b.from.by[BY_DATA].pending &&
           a.from.by[BY_DATA].split.over == b.from.by[BY_DATA].split.over &&
           a.to.by[BY_DATA].split.over == b.to.by[BY_DATA].split.over;
}

void send_waiting(Sharder *s) {
    while (s->waiting.count) {
        Parcels alike = {0};
        Parcel first = s->waiting.items[0];
        int left = 0;
        for (int i = 0; i < s->waiting.count; i++) {
            if (travel_alike(first, s->waiting.items[i]))
                VEC_PUSH(&s->p.r.scratch, alike, s->waiting.items[i]);
            else
                s->waiting.items[left++] = s->waiting.items[i];
        }
        s->waiting.count = left;
        send_bucket(s, alike);
    }
    s->waiting_size = 0;
}

// Until the bucket goes, the wanted version is known but has no value.
void post(Sharder *s, Parcel parcel) {
    remember(&s->p, parcel.old, parcel.to, NULL);
    VEC_PUSH(&s->p.r.scratch, s->waiting, parcel);
    s->waiting_size += node_size(parcel.old);
    if (s->waiting_size >= BUCKET) send_waiting(s);
}

// Only a gradient waits for its sum along another axis than the data's. An activation is wanted at once.
bool fits_a_bucket(Parcel parcel) {
    Spread data = parcel.from.by[BY_DATA], wanted = parcel.to.by[BY_DATA];
    bool is_gradient = parcel.old->phase == PHASE_BACKWARD && !parcel.old->recomputed,
         sums = data.pending == &op_sum;
    if (node_size(parcel.old) > SMALL || (data.split.over && !sums)) return false;
    for (int axis = 0; axis < BY_DATA; axis++) {
        if (is_gradient && is_summed_along(parcel, axis))
            sums = true;
        else if (!spread_equal(parcel.from.by[axis], parcel.to.by[axis]))
            return false;
    }
    return sums && (!wanted.split.over || (wanted.split.over == PEERS_FSDP && can_scatter(data, wanted)));
}
