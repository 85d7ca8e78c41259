// Products with quantised blocks in generation. A is rounded to bytes, with a scale for each block's worth,
// and the steps are multiplied as integers. B's columns are read once, where they lie.
#include "dots.h"
#include "short.h"

enum { GROUP = LANES / 4 };             // blocks, whose first halves fill a vector
enum { FEWEST_IN_LANES = 4 };           // rows, from which each takes a lane
enum { DOT_LINES = 4, LANE_LINES = 8 }; // columns of B at once

// A group of B's blocks. Each has four lanes, and its steps have been made unsigned.
typedef struct {
    vu32 halves[2];
    vf32 scales;
} Group;

// A's side of a group.
typedef struct {
    vi32 halves[2];
    vi32 start; // of each lane's sum, which takes out what made B's steps unsigned
    vf32 scales;
} RowGroup;

// One block of a vector of A's rows, each in a lane.
typedef struct {
    vi32 quads[BLOCK_SIZE / 4];
    vi32 start;
    vf32 scales;
} LaneBlock;

typedef struct {
    const char *b;
    i64 line_bytes, blocks, groups, columns;
} Lines;

INLINE int zero_step(Format format) { return format == FORMAT_q8_0 ? 128 : 8; }

INLINE vi32 add_steps(Format format, vu32 b, vi32 a, vi32 sums) {
    return format == FORMAT_q8_0 ? add_byte_products(b, a, sums) : add_small_byte_products(b, a, sums);
}

// The last group of a line may overlap the one before it.
INLINE i64 first_block(const Lines *l, i64 group) { return smaller(group * GROUP, l->blocks - GROUP); }

INLINE const char *line_at(const Lines *l, i64 column) {
    return l->b + smaller(column, l->columns - 1) * l->line_bytes;
}

INLINE vf32 load_scales(const char *blocks, const int block_bytes) {
    vhalf scales;
#if NATIVE_X86 && LANES == 16
#define SCALE_OF(lane, bytes) ((lane) / 4 * (bytes) / 2)
    const vhalves places = {EACH_LANE(SCALE_OF, block_bytes)};
    vhalves first, second;
    __builtin_memcpy(&first, blocks, sizeof first);
    __builtin_memcpy(&second, blocks + (3 * block_bytes < (int)sizeof first ? 0 : sizeof first),
                     sizeof second);
    __asm__("vpermt2w %2, %1, %0" : "+v"(first) : "v"(places), "v"(second));
    __builtin_memcpy(&scales, &first, sizeof scales);
#elif NATIVE_X86
    // Compilers build this vector in memory, lane by lane, and the load then waits for the stores.
    __asm__("vpbroadcastw %1, %0\n\tvpinsrw $4, %2, %0, %0\n\tvpshufhw $0, %0, %0"
            : "=&x"(scales)
            : "m"(*(const mem_f16 *)blocks), "m"(*(const mem_f16 *)(blocks + block_bytes)));
#else
    for (i64 i = 0; i < LANES; i++) scales[i] = *(const mem_f16 *)(blocks + i / 4 * block_bytes);
#endif
    return widen_f16(scales);
}

INLINE Group load_group(Format format, const char *line, i64 block) {
    const int bytes = (int)bytes_of(format, BLOCK_SIZE);
    const char *blocks = line + block * bytes, *steps = blocks + sizeof(mem_f16);
    const vu32 first = (vu32)load_quads(steps, bytes);
    const vf32 scales = load_scales(blocks, bytes);
    if (format == FORMAT_q4_0) return (Group){{first & 0x0f0f0f0f, first >> 4 & 0x0f0f0f0f}, scales};
    return (Group){{first ^ 0x80808080, (vu32)load_quads(steps + HALF_BLOCK, bytes) ^ 0x80808080}, scales};
}

// The low byte of each lane is x in steps of a 127th of `peak`. A NaN lives on in the scale.
INLINE vu32 in_steps(vf32 x, vf32 peak) {
    return (vu32)multiply_add(x, where_f32(peak > 1e-30f, 127 / peak, splat_f32(0)), splat_f32(ROUNDER));
}

// What making B's steps unsigned adds to each lane's sum, negated.
INLINE vi32 start_of(Format format, const vi32 *steps, int vectors) {
    const vu32 zeros = (vu32)splat_i32(zero_step(format) * 0x01010101);
    vi32 sums = {0};
    for (int i = 0; i < vectors; i++) sums = add_small_byte_products(zeros, steps[i], sums);
    return -sums;
}

// A row at a time

static void round_row(Format format, const Lines *l, const float *row, RowGroup *groups) {
    for (i64 g = 0; g < l->groups; g++) {
        RowGroup *group = &groups[g];
        *group = (RowGroup){0};
        for (i64 block = g * GROUP; block < first_block(l, g) + GROUP; block++) {
            const float *x = row + block * BLOCK_SIZE;
            const i64 place = block - first_block(l, g);
            vf32 peak = splat_f32(0);
            UNROLLED for (i64 i = 0; i < BLOCK_SIZE; i += LANES) peak =
                maximum_f32(peak, abs_f32(load_vector(x + i)));
            peak = across_maximum_f32(peak);
            UNROLLED for (i64 i = 0; i < BLOCK_SIZE; i += LANES)
                write_vbyte((mem_bool *)&group->halves[i / HALF_BLOCK] + place * HALF_BLOCK + i % HALF_BLOCK,
                            1, LANES, truncate_to_bytes(in_steps(load_vector(x + i), peak)));
            store_f32((float *)&group->scales + 4 * place, 1, 4, peak * (1.0f / 127));
        }
    }
    for (i64 g = 0; g < l->groups; g++) groups[g].start = start_of(format, groups[g].halves, 2);
}

INLINE void dot_lines(Format format, const Lines *l, const RowGroup *row, i64 left, float *totals) {
    const char *lines[DOT_LINES], *ahead = line_at(l, left) + larger(FETCH_AHEAD, DOT_LINES * l->line_bytes);
    vf32 sums[DOT_LINES] = {0};
    UNROLLED for (int j = 0; j < DOT_LINES; j++) lines[j] = line_at(l, left + j);
    for (i64 g = 0; g < l->groups; g++) {
        const RowGroup a = row[g];
        ahead = fetch(ahead, bytes_of(format, (i64)DOT_LINES * GROUP * BLOCK_SIZE));
        UNROLLED for (int j = 0; j < DOT_LINES; j++) {
            const Group b = load_group(format, lines[j], first_block(l, g));
            const vi32 steps = add_steps(format, b.halves[1], a.halves[1],
                                         add_steps(format, b.halves[0], a.halves[0], a.start));
            sums[j] = multiply_add(f32_from_i32(steps), a.scales * b.scales, sums[j]);
        }
    }
    store_four_sums(totals, sums);
}

INLINE void multiply_by_dots(Format format, const Lines *l, const RowGroup *a, i64 rows, Range columns,
                             float *sums) {
    for (i64 j = columns.first; j < columns.end; j += DOT_LINES)
        for (i64 i = 0; i < rows; i++)
            dot_lines(format, l, a + i * l->groups, j, sums + i * SHORT_COLUMNS + j - columns.first);
}

// A vector of rows at a time

static void round_rows(Format format, Matrix a, i64 rows, i64 count, LaneBlock *blocks) {
    vf32 x[BLOCK_SIZE];
    for (i64 b = 0; b < count; b++) {
        pack((float *)x, LANES, transposed(matrix_from(a, 0, b * BLOCK_SIZE)), BLOCK_SIZE, rows);
        vf32 peak = splat_f32(0);
        for (int k = 0; k < BLOCK_SIZE; k++) peak = maximum_f32(peak, abs_f32(x[k]));
        for (int quad = 0; quad < BLOCK_SIZE / 4; quad++) {
            vu32 bytes = {0};
            UNROLLED for (int k = 0; k < 4; k++) bytes |= (in_steps(x[4 * quad + k], peak) & 0xff) << 8 * k;
            blocks[b].quads[quad] = (vi32)bytes;
        }
        blocks[b].start = start_of(format, blocks[b].quads, BLOCK_SIZE / 4);
        blocks[b].scales = peak * (1.0f / 127);
    }
}

// `place` is the block's in each of the groups.
INLINE void add_block(Format format, const LaneBlock *a, const Group *groups, i64 place, vf32 *sums) {
    vi32 steps[LANE_LINES];
    UNROLLED for (int j = 0; j < LANE_LINES; j++) steps[j] = a->start;
    UNROLLED for (int quad = 0; quad < BLOCK_SIZE / 4; quad++) {
        UNROLLED for (int j = 0; j < LANE_LINES; j++) {
            const int *words = (const int *)&groups[j].halves[quad / 4];
            steps[j] =
                add_steps(format, (vu32)splat_i32(words[4 * place + quad % 4]), a->quads[quad], steps[j]);
        }
    }
    UNROLLED for (int j = 0; j < LANE_LINES; j++) sums[j] = multiply_add(
        f32_from_i32(steps[j]), a->scales * ((const float *)&groups[j].scales)[4 * place], sums[j]);
}

INLINE void multiply_lines(Format format, const Lines *l, const LaneBlock *a, i64 left, float *sums_t) {
    const char *lines[LANE_LINES], *ahead = line_at(l, left + LANE_LINES);
    for (int j = 0; j < LANE_LINES; j++) lines[j] = line_at(l, left + j);
    vf32 sums[LANE_LINES] = {0};
    for (i64 g = 0; g < l->groups; g++) {
        const i64 first = first_block(l, g);
        Group groups[LANE_LINES];
        ahead = fetch(ahead, bytes_of(format, (i64)LANE_LINES * GROUP * BLOCK_SIZE));
        for (int j = 0; j < LANE_LINES; j++) groups[j] = load_group(format, lines[j], first);
        for (i64 block = g * GROUP; block < first + GROUP; block++)
            add_block(format, &a[block], groups, block - first, sums);
    }
    UNROLLED for (i64 j = 0; j < LANE_LINES; j++) store_vector(sums_t + j * LANES, sums[j]);
}

INLINE void multiply_in_lanes(Format format, const Lines *l, const LaneBlock *a, i64 rows, Range columns,
                              float *sums_t) {
    for (i64 j = columns.first; j < columns.end; j += LANE_LINES)
        for (i64 top = 0; top < rows; top += LANES)
            multiply_lines(format, l, a + top / LANES * l->blocks, j,
                           sums_at(sums_t, top, j - columns.first));
}

#define DEFINE_FORMAT(name)                                                                                  \
    static void multiply_##name(const Lines *l, const void *a, i64 rows, Range columns, float *sums) {       \
        if (rows < FEWEST_IN_LANES)                                                                          \
            multiply_by_dots(FORMAT_##name, l, a, rows, columns, sums);                                      \
        else                                                                                                 \
            multiply_in_lanes(FORMAT_##name, l, a, rows, columns, sums);                                     \
    }
DEFINE_FORMAT(q8_0)
DEFINE_FORMAT(q4_0)

void run_byte_matmul(const MatmulShape *shape, void *const *args, int part, int parts, float *scratch) {
    const Range own = share(shape->columns, WIDEST_LANES, part, parts);
    Factors f = shape->main;
    shape->operands(args, 0, &f, 0);
    const Format format = f.b.format;
    const i64 rows = shape->rows, blocks = f.depth / BLOCK_SIZE;
    const Lines l = {first_byte(f.b), bytes_of(format, f.b.strides.column), blocks, units_in(blocks, GROUP),
                     shape->columns};
    const ShortScratch at = short_scratch(rows, f.depth);
    const int in_lanes = rows >= FEWEST_IN_LANES;
    void *a = scratch + at.packed_a;
    fetch(line_at(&l, own.first), FETCH_AHEAD);
    for (i64 top = 0; in_lanes && top < rows; top += LANES)
        round_rows(format, matrix_from(f.a, top, 0), smaller(rows - top, LANES), blocks,
                   (LaneBlock *)a + top / LANES * blocks);
    for (i64 i = 0; !in_lanes && i < rows; i++) {
        pack(scratch + at.floats, 0, matrix_from(f.a, i, 0), 1, f.depth);
        round_row(format, &l, scratch + at.floats, (RowGroup *)a + i * l.groups);
    }
    for (i64 left = own.first; left < own.end; left += SHORT_COLUMNS) {
        const Range columns = {left, smaller(left + SHORT_COLUMNS, own.end)};
        (format == FORMAT_q8_0 ? multiply_q8_0 : multiply_q4_0)(&l, a, rows, columns,
                                                                scratch + (in_lanes ? at.sums_t : at.sums));
        if (in_lanes)
            finish_columns(shape, args, scratch + at.sums, scratch + at.sums_t, left, columns.end - left);
        else
            shape->epilogue(args, 0, rows, left, columns.end, scratch + at.sums, SHORT_COLUMNS);
    }
}
