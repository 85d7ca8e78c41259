// The two products that attention is made of, on tensor cores or with plain FMAs. Either way a warp's results
// lie in its registers as mma.sync leaves them, so the algorithm above is written once.
//
// P describes the problem; codegen/cuda/attention.c prints it.
#pragma once

#include "scalar.cuh"

// TALL by WIDE fragments of 16 by 8. Element e of one is in row `fragment_row(e)` and column
// `fragment_column(e)`.
template <int TALL, int WIDE> using Fragments = float[TALL][WIDE][4];

INLINE int fragment_row(int e) { return threadIdx.x % WARP / 4 + e / 2 * 8; }
INLINE int fragment_column(int e) { return threadIdx.x % 4 * 2 + e % 2; }
template <int TALL> INLINE int warp_top() { return threadIdx.x / WARP * TALL * MMA_ROWS; }

#define EACH_ELEMENT(TALL, WIDE)                                                                             \
    UNROLLED for (int i = 0; i < TALL; i++) UNROLLED for (int j = 0; j < WIDE; j++)                          \
        UNROLLED for (int e = 0; e < 4; e++)

// One head of the argument ARG: COUNT rows of SIZE elements.
template <typename P, int ARG> struct Rows {
    static constexpr bool KEYS = ARG == ARG_K || ARG == ARG_V || (P::backward && ARG > ARG_Q_GRAD),
                          VALUES = ARG == ARG_V || ARG == ARG_OUT || ARG == ARG_OUT_GRAD ||
                                   ARG == (P::backward ? (int)ARG_V_GRAD : (int)ARG_NEW_OUT),
                          PRESENT = P::present >> ARG & 1, ALIGNED = P::aligned >> ARG & 1;
    static constexpr Format FORMAT = P::shape().formats[ARG];
    static constexpr int COUNT = KEYS ? P::shape().keys : P::shape().queries,
                         SIZE = VALUES ? P::shape().value_size : P::shape().size,
                         WIDTH = FORMAT == FORMAT_f32 ? 4 : 2;
    static constexpr i64 BATCH = P::shape().strides[ARG][0], ROW = P::shape().strides[ARG][1],
                         HEAD = P::shape().strides[ARG][2], STEP = P::shape().strides[ARG][3];
    static constexpr int SHARING = KEYS ? P::shape().heads / P::shape().key_heads : 1;
    char *data;

    MEMBER Rows(void *const *args, int batch, int head)
        : data((char *)args[ARG] + (batch * BATCH + head / SHARING * HEAD) * WIDTH) {}

    MEMBER char *address(int row, int column) const { return data + (row * ROW + column * STEP) * WIDTH; }
    MEMBER float at(int row, int column) const { return read_element(address(row, column), FORMAT, 0); }
    MEMBER void put(int row, int column, float x) const { write_element(address(row, column), FORMAT, 0, x); }

    // `column` is even.
    MEMBER void put_pair(int row, int column, float x, float y) const {
        if (!PRESENT || row >= COUNT || column >= SIZE) return;
        if constexpr (ALIGNED && FORMAT == FORMAT_f32) {
            *(float2 *)address(row, column) = {x, y};
        } else if constexpr (ALIGNED) {
            *(u32 *)address(row, column) = pack_halves<FORMAT>(x, y);
        } else {
            put(row, column, x);
            if (column + 1 < SIZE) put(row, column + 1, y);
        }
    }

    // Writes a block's results, whose corner is at `top` and `left`.
    template <int TALL, int WIDE>
    MEMBER void put_all(const Fragments<TALL, WIDE> &x, int top, int left, float factor) const {
        EACH_ELEMENT(TALL, WIDE)
        if (e % 2 == 0)
            put_pair(top + warp_top<TALL>() + i * MMA_ROWS + fragment_row(e),
                     left + j * 8 + fragment_column(e), x[i][j][e] * factor, x[i][j][e + 1] * factor);
    }
};

// HEIGHT rows from `first` on, with zeros past the last. For tensor cores they are copied to shared memory.
template <typename P, int ARG, int HEIGHT> struct Tile {
    typedef Rows<P, ARG> Source;
    static constexpr int SIZE = Source::SIZE, PITCH = 2 * SIZE + TILE_PADDING, BYTES = HEIGHT * PITCH;
    Source source;
    int first;
    int offset; // in shared memory

    MEMBER u32 address(int row, int column) const {
        return (u32)__cvta_generic_to_shared(shared_memory) + offset + row * PITCH + 2 * column;
    }

    MEMBER void start_copying() const {
        if constexpr (P::tensor_cores) {
            constexpr int PIECES = 2 * SIZE / WIDEST_ACCESS, ALL = HEIGHT * PIECES;
            UNROLLED for (int done = 0; done < ALL; done += ATTENTION_THREADS) {
                const int piece = done + threadIdx.x, row = piece / PIECES, column = piece % PIECES * 8;
                const bool inside = Source::COUNT % HEIGHT == 0 || first + row < Source::COUNT;
                if (done + ATTENTION_THREADS <= ALL || piece < ALL)
                    asm volatile(
                        "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address(row, column)),
                        "l"(__cvta_generic_to_global(source.address(inside ? first + row : 0, column))),
                        "r"(inside ? WIDEST_ACCESS : 0)
                        : "memory");
            }
        }
    }

    // Without tensor cores: COLUMNS columns from `left` on, as floats.
    template <int COLUMNS> MEMBER void stage(float (*to)[COLUMNS + TILE_PADDING / 4], int left) const {
#pragma unroll 4
        for (int i = threadIdx.x; i < HEIGHT * COLUMNS; i += ATTENTION_THREADS) {
            const int row = i / COLUMNS, column = i % COLUMNS;
            to[row][column] = first + row < Source::COUNT && left + column < SIZE
                                  ? source.at(first + row, left + column)
                                  : 0;
        }
    }
};

// Visits the tiles of two tensors' rows in [first, end), but for those whose first row `is_skipped`; `first`
// is a multiple of their height. The next pair is copied while this one is used, and so is any tile whose
// copying has started already.
template <typename P, typename A, typename B, typename Skip, typename Visit>
INLINE void stream_tiles(typename A::Source a, typename B::Source b, int first, int end, int offset,
                         Skip is_skipped, Visit visit) {
    constexpr int PAIR = A::BYTES + B::BYTES;
    const auto start_copying_from = [&](int row, int stage) {
        while (row < end && is_skipped(row)) row += P::streamed;
        if (row >= end) return row;
        A{a, row, offset + stage * PAIR}.start_copying();
        B{b, row, offset + stage * PAIR + A::BYTES}.start_copying();
        return row;
    };
    first = start_copying_from(first, 0);
#pragma unroll 1
    for (int stage = 0;; stage ^= 1) {
        if constexpr (P::tensor_cores) {
            asm volatile("cp.async.wait_all;" ::: "memory");
            __syncthreads(); // everyone's copies have landed, and everyone has left the other stage
        }
        if (first >= end) return;
        const int next = start_copying_from(first + P::streamed, stage ^ 1);
        visit(A{a, first, offset + stage * PAIR}, B{b, first, offset + stage * PAIR + A::BYTES});
        first = next;
    }
}

// Four 8 by 8 matrices of halves. Each lane gives the address of one row.
template <bool TRANSPOSED> INLINE void load_matrices(u32 (&x)[4], u32 address) {
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                     : "r"(address)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                     : "r"(address)
                     : "memory");
}

#define MMA(type)                                                                                            \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                      \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                      \
                 : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                    \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

template <Format FORMAT> INLINE void mma(float (&sum)[4], const u32 (&a)[4], const u32 *b) {
    if constexpr (FORMAT == FORMAT_bf16)
        MMA("bf16");
    else
        MMA("f16");
}

// sums += a × bᵀ
template <typename P, int TALL, int WIDE, typename A, typename B>
INLINE void multiply_transposed(Fragments<TALL, WIDE> &sums, const A &a, const B &b) {
    const int lane = threadIdx.x % WARP;
    if constexpr (P::tensor_cores) {
        // Wholly unrolled, a wide head's loads would all be moved to the front, and spill.
#pragma unroll(A::SIZE > ATTENTION_SLICE ? 4 : A::SIZE / 16)
        for (int k = 0; k < A::SIZE; k += 16) {
            u32 left[TALL][4], right[4];
            UNROLLED for (int i = 0; i < TALL; i++) load_matrices<false>(
                left[i], a.address(warp_top<TALL>() + i * MMA_ROWS + lane % 16, k + lane / 16 * 8));
            UNROLLED for (int j = 0; j < WIDE; j += 2) {
                load_matrices<false>(right,
                                     b.address(j * 8 + lane / 16 * 8 + lane % 8, k + lane / 8 % 2 * 8));
                UNROLLED for (int i = 0; i < TALL; i++) {
                    mma<A::Source::FORMAT>(sums[i][j], left[i], right);
                    mma<A::Source::FORMAT>(sums[i][j + 1], left[i], right + 2);
                }
            }
        }
    } else {
        constexpr int DEPTH = A::SIZE < PLAIN_DEPTH ? (A::SIZE + 3) / 4 * 4 : PLAIN_DEPTH;
        const auto lefts = (float(*)[DEPTH + TILE_PADDING / 4]) shared_memory,
                   rights = lefts + TALL * ATTENTION_ROWS;
#pragma unroll 1
        for (int left = 0; left < A::SIZE; left += DEPTH) {
            __syncthreads();
            a.template stage<DEPTH>(lefts, left);
            b.template stage<DEPTH>(rights, left);
            __syncthreads();
#pragma unroll 1
            for (int k = 0; k < DEPTH; k += 4) EACH_ELEMENT(TALL, WIDE) {
                    const float4
                        x = *(const float4 *)&lefts[warp_top<TALL>() + i * MMA_ROWS + fragment_row(e)][k],
                        y = *(const float4 *)&rights[j * 8 + fragment_column(e)][k];
                    sums[i][j][e] =
                        fmaf(x.w, y.w, fmaf(x.z, y.z, fmaf(x.y, y.y, fmaf(x.x, y.x, sums[i][j][e]))));
                }
        }
    }
}

// sums += a × the columns of b from `left` on
template <typename P, int TALL, int WIDE, int DEEP, typename B>
INLINE void multiply(Fragments<TALL, WIDE> &sums, const Fragments<TALL, DEEP> &a, const B &b, int left) {
    const int lane = threadIdx.x % WARP;
    if constexpr (P::tensor_cores) {
        constexpr Format FORMAT = B::Source::FORMAT;
        UNROLLED for (int k = 0; k < DEEP; k += 2) {
            u32 halves[TALL][4], right[4];
            UNROLLED for (int i = 0; i < TALL; i++) UNROLLED for (int r = 0; r < 4; r++) halves[i][r] =
                pack_halves<FORMAT>(a[i][k + r / 2][r % 2 * 2], a[i][k + r / 2][r % 2 * 2 + 1]);
            UNROLLED for (int j = 0; j < WIDE; j += 2) {
                if (P::slices > 1 && left + j * 8 >= B::SIZE) continue;
                load_matrices<true>(right, b.address(k * 8 + lane % 16, left + j * 8 + lane / 16 * 8));
                UNROLLED for (int i = 0; i < TALL; i++) {
                    mma<FORMAT>(sums[i][j], halves[i], right);
                    mma<FORMAT>(sums[i][j + 1], halves[i], right + 2);
                }
            }
        }
    } else {
        const auto rights = (float(*)[WIDE * 8 + TILE_PADDING / 4]) shared_memory;
        __syncthreads();
        b.template stage<WIDE * 8>(rights, left);
        __syncthreads();
        // A row of `a` is spread over four lanes, which take turns to share theirs.
#pragma unroll 1
        for (int owner = 0; owner < 4; owner++) EACH_ELEMENT(TALL, DEEP) {
                const float x = __shfl_sync(~0U, a[i][j][e], lane / 4 * 4 + owner);
                UNROLLED for (int n = 0; n < WIDE; n++) {
                    const float2 y =
                        *(const float2 *)&rights[j * 8 + owner * 2 + e % 2][n * 8 + fragment_column(0)];
                    sums[i][n][e / 2 * 2] = fmaf(x, y.x, sums[i][n][e / 2 * 2]);
                    sums[i][n][e / 2 * 2 + 1] = fmaf(x, y.y, sums[i][n][e / 2 * 2 + 1]);
                }
            }
    }
}
