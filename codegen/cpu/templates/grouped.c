// The experts' products. A thread gathers a block of one expert's choices and hands it to the matmul, whose
// epilogue puts each strip where its choices belong. Parts share the choices, so any routing keeps all busy.
#include "grouped.h"

#include "grid.h"
#include "inner_product.h"

enum { FEWEST_OWN_CHOICES = 96 }; // with fewer, packing the same weights again would outweigh a part's sums
enum { STORE_COST = 16 }; // writing an expert's sums takes as long as adding this many choices to them

typedef struct {
    const GroupedCall *call;
    void *const *args;
    const int *order, *starts;
    float *gathered, *for_matmul;
} Task;

// Where a product goes: row i to row rows[i] of `to`, or without a list to row i.
typedef struct {
    float *to;
    i64 row_stride;
    const int *rows;
    int adds;
} Destination;

static void put_strip(void *const *args, i64 top, i64 bottom, i64 left, i64 right, const float *tile,
                      i64 tile_stride) {
    const Destination *d = args[0];
    for (i64 row = top; row < bottom; row++, tile += tile_stride) {
        float *to = d->to + (d->rows ? d->rows[row] : row) * d->row_stride + left;
        for (i64 j = 0; j < right - left; j += LANES) {
            const i64 lanes = smaller(right - left - j, LANES);
            const vf32 sums = load_vector(tile + j);
            if (lanes == LANES)
                store_vector(to + j, d->adds ? load_vector(to + j) + sums : sums);
            else
                for (i64 i = 0; i < lanes; i++) to[j + i] = d->adds ? to[j + i] + sums[i] : sums[i];
        }
    }
}

static void multiply(const Task *t, i64 rows, i64 columns, Factors factors, Destination d) {
    const Multiplier *multiplier = t->call->multiplier;
    multiply_within(multiplier ? run_matmul : run_thin_matmul, multiplier, rows, columns, factors,
                    (Delivery){put_strip, &d, d.to, d.row_stride, !d.rows}, t->for_matmul);
}

// Those columns of an operand, for some places in the order.
static Matrix gather(const Task *t, int arg, Range places, Range columns, float *to) {
    const GroupedShape *s = &t->call->shape;
    const GroupedOperand *operand = arg == GROUPED_X ? &s->x : &s->second;
    const i64 *strides = operand->strides, stride = gathered_stride(length(columns));
    const Format format = strides[2] == 1 ? operand->format : FORMAT_f32;
    for (i64 i = 0; i < length(places); i++) {
        const int choice = t->order[places.first + i];
        const Matrix row = {t->args[arg],
                            operand->format,
                            {0, strides[2]},
                            choice / (int)s->choices * strides[0] + choice % (int)s->choices * strides[1] +
                                columns.first * strides[2]};
        if (strides[2] == 1)
            __builtin_memcpy((char *)to + bytes_of(format, i * stride), first_byte(row),
                             bytes_of(format, length(columns)));
        else
            pack(to + i * stride, stride, row, 1, length(columns));
    }
    return (Matrix){to, format, {stride, 1}};
}

static void zero_rows(Destination d, i64 rows, i64 columns) {
    for (i64 row = 0; row < rows; row++)
        __builtin_memset(d.to + (d.rows ? d.rows[row] : row) * d.row_stride, 0, columns * sizeof(float));
}

// One past the last expert stands for those that do not exist.
static void apply_expert(const Task *t, i64 expert, Range places, Range columns) {
    const GroupedShape *s = &t->call->shape;
    const i64 *strides = s->second.strides, block = even_block(length(places), t->call->together, 1);
    const Matrix weights = {t->args[GROUPED_SECOND],
                            s->second.format,
                            {strides[1], strides[2]},
                            s->second.first + expert * strides[0] + columns.first * strides[2],
                            s->rounding};
    for (i64 first = places.first; first < places.end; first += block) {
        const Range some = next_block(first, block, places.end);
        const Destination d = {(float *)t->args[GROUPED_RESULT] + columns.first, s->outputs,
                               t->order + first};
        if (expert == s->experts) {
            zero_rows(d, length(some), length(columns));
            continue;
        }
        const Matrix x = gather(t, GROUPED_X, some, (Range){0, s->inputs}, t->gathered);
        multiply(t, length(some), length(columns), (Factors){s->inputs, x, weights}, d);
    }
}

static Range overlap(Range a, Range b) { return (Range){larger(a.first, b.first), smaller(a.end, b.end)}; }

static void apply_experts(const Task *t, int part, int parts) {
    const GroupedShape *s = &t->call->shape;
    const i64 chosen = t->starts[s->experts], unchosen = s->rows * s->choices - chosen;
    int down = 1;
    for (int more = 2; more <= parts; more++)
        if (parts % more == 0 && chosen / more >= FEWEST_OWN_CHOICES) down = more;
    const Range own = share(chosen, 1, part % down, down),
                columns = share(s->outputs, WIDEST_TILE, part / down, parts / down);
    const Range zeros = share(unchosen, 1, part, parts);
    for (i64 expert = 0; expert < s->experts && length(columns); expert++)
        apply_expert(t, expert, overlap(own, (Range){t->starts[expert], t->starts[expert + 1]}), columns);
    apply_expert(t, s->experts, (Range){chosen + zeros.first, chosen + zeros.end}, (Range){0, s->outputs});
}

// Those rows of one expert's sums. The blocks depend on the routing alone, and so does the order of the sums.
static void sum_for_expert(const Task *t, i64 expert, Range rows) {
    const GroupedShape *s = &t->call->shape;
    const Range places = {t->starts[expert], t->starts[expert + 1]};
    const i64 block = even_block(length(places), t->call->together, 1);
    float *for_y = t->gathered + t->call->together * gathered_stride(s->inputs);
    Destination d = {(float *)t->args[GROUPED_RESULT] + (expert * s->inputs + rows.first) * s->outputs,
                     s->outputs};
    if (!length(places)) zero_rows(d, length(rows), s->outputs);
    for (i64 first = places.first; first < places.end; first += block, d.adds = 1) {
        const Range some = next_block(first, block, places.end);
        const Factors f = {length(some), transposed(gather(t, GROUPED_X, some, rows, t->gathered)),
                           gather(t, GROUPED_SECOND, some, (Range){0, s->outputs}, for_y)};
        multiply(t, length(rows), s->outputs, f, d);
    }
}

// All the experts' rows lie end to end, each as long as it takes, and a part has an equal stretch of that.
static void sum_for_experts(const Task *t, int part, int parts) {
    const GroupedShape *s = &t->call->shape;
    const Range own = share(t->starts[s->experts] + s->experts * STORE_COST, 1, part, parts);
    for (i64 expert = 0; expert < s->experts; expert++) {
        const Range whole = {t->starts[expert] + expert * STORE_COST,
                             t->starts[expert + 1] + (expert + 1) * STORE_COST};
        const Range mine = overlap(own, whole);
        const Range rows = {(mine.first - whole.first) * s->inputs / length(whole),
                            (mine.end - whole.first) * s->inputs / length(whole)};
        if (length(rows) > 0) sum_for_expert(t, expert, rows);
    }
}

void run_grouped(const GroupedCall *call, void *const *args, int part, int parts, float *scratch) {
    const GroupedShape *s = &call->shape;
    const i64 widths = gathered_stride(s->inputs) + (s->is_outer ? gathered_stride(s->outputs) : 0);
    const Task t = {
        call, args, args[GROUPED_ORDER], args[GROUPED_STARTS], scratch, scratch + call->together * widths};
    (s->is_outer ? sum_for_experts : apply_experts)(&t, part, parts);
}
