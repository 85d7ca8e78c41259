// One tile of a matrix product whose operands are gathered, an element at a time, straight into shared
// memory. Half-precision factors use tensor cores.
#pragma once

#include "tiles.cuh"

// COLUMNS is of the whole product, so that a narrow one skips the rest of its tile.
template <Format FACTORS, i64 COLUMNS> struct StagedTile {
    static constexpr int TILE = STAGED_TILE, DEPTH = 32, PITCH = DEPTH + 8, WIDE = TILE / 8;
    typedef float Staged[TILE][PITCH];

    Fragments<1, WIDE> sums = {};

    // Neighbouring threads read neighbours in memory, which are terms or else lines of the tile.
    template <bool ALONG_TERMS, typename Element>
    static MEMBER void stage(Staged &to, i64 first, i64 end, Element element) {
#pragma unroll 4
        for (int i = threadIdx.x; i < TILE * DEPTH; i += STAGED_THREADS) {
            const int line = ALONG_TERMS ? i / DEPTH : i % TILE, term = ALONG_TERMS ? i % DEPTH : i / TILE;
            to[line][term] = first + term < end ? element(line, first + term) : 0;
        }
    }

    static MEMBER u32 pair_at(const Staged &tile, int line, int term) {
        const float2 pair = *(const float2 *)&tile[line][term + fragment_column(0)];
        return pack_halves<FACTORS>(pair.x, pair.y);
    }

    MEMBER void multiply(const Staged &lefts, const Staged &rights) {
        const int top = warp_top<1>();
        if constexpr (FACTORS != FORMAT_f32 && __CUDA_ARCH__ >= 800) {
            UNROLLED for (int k = 0; k < DEPTH; k += 16) {
                u32 a[4];
                UNROLLED for (int r = 0; r < 4; r++) a[r] =
                    pair_at(lefts, top + fragment_row(r % 2 * 2), k + r / 2 * 8);
                UNROLLED for (int j = 0; j < WIDE; j++) {
                    const int line = j * 8 + fragment_row(0);
                    const u32 b[] = {pair_at(rights, line, k), pair_at(rights, line, k + 8)};
                    if (j * 8 < COLUMNS) mma<FACTORS>(sums[0][j], a, b);
                }
            }
        } else {
#pragma unroll 1
            for (int k = 0; k < DEPTH; k += 4) EACH_ELEMENT(1, WIDE) {
                    if (j * 8 >= COLUMNS) continue;
                    const float4 x = *(const float4 *)&lefts[top + fragment_row(e)][k],
                                 y = *(const float4 *)&rights[j * 8 + fragment_column(e)][k];
                    sums[i][j][e] =
                        fmaf(x.w, y.w, fmaf(x.z, y.z, fmaf(x.y, y.y, fmaf(x.x, y.x, sums[i][j][e]))));
                }
        }
    }

    // Adds left(row, term) * right(column, term) for the terms in [first, end). Lines count within the tile.
    template <bool LEFT_ALONG_TERMS, bool RIGHT_ALONG_TERMS, typename Left, typename Right>
    MEMBER void add(i64 first, i64 end, Left left, Right right) {
        __shared__ __align__(16) Staged lefts, rights;
#pragma unroll 1
        for (; first < end; first += DEPTH) {
            stage<LEFT_ALONG_TERMS>(lefts, first, end, left);
            stage<RIGHT_ALONG_TERMS>(rights, first, end, right);
            __syncthreads();
            multiply(lefts, rights);
            __syncthreads();
        }
    }

    template <typename Write> MEMBER void put(Write write) const {
        EACH_ELEMENT(1, WIDE)
        write(warp_top<1>() + fragment_row(e), j * 8 + fragment_column(e), sums[i][j][e]);
    }
};
