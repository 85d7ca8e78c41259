// Convolutions. Each is a matrix product whose operands are gathered a tile at a time, straight into shared
// memory. Half-precision operands use tensor cores.
#pragma once

#include "tiles.cuh"
#include "windows.h"

template <typename P> struct Convolution {
    static constexpr ConvolutionRole RESULT = P::shape().result;
    static constexpr i64 GROUPS = P::shape().groups, INPUTS = P::shape().inputs, OUTPUTS = P::shape().outputs,
                         TAPS = P::shape().taps, PIECES = P::shape().pieces,
                         WINDOWS = P::shape().batch * P::shape().windows,
                         POSITIONS = P::shape().batch * P::shape().positions,
                         LINE = P::shape().axes[INNER].windows;
    // The product, for one group.
    static constexpr i64 ROWS = RESULT == CONV_RESPONSE ? WINDOWS
                                : RESULT == CONV_IMAGE  ? POSITIONS
                                                        : OUTPUTS,
                         COLUMNS = RESULT == CONV_RESPONSE ? OUTPUTS
                                   : RESULT == CONV_IMAGE  ? INPUTS
                                                           : TAPS * INPUTS;
    static constexpr Format FIRST = P::shape().formats[RESULT == CONV_IMAGE ? CONV_WEIGHTS : CONV_IMAGE],
                            SECOND =
                                P::shape().formats[RESULT == CONV_RESPONSE ? CONV_WEIGHTS : CONV_RESPONSE];
    static constexpr int TILE = CONVOLUTION_TILE, DEPTH = 32, PITCH = DEPTH + 8, WIDE = TILE / 8;
    typedef float Staged[TILE][PITCH];

    void *tensors[CONV_ROLES];

    template <int ROLE> MEMBER float read(i64 at) const {
        constexpr Format FORMAT = P::shape().formats[ROLE];
        return read_element(tensors[ROLE], FORMAT, at);
    }

    // What a tap joins to `at`: a window's position, or for the transpose a position's window. Both count
    // through the whole batch. It is negative if there is none.
    template <int AXIS = INNER> MEMBER i64 across_tap(u64 at, u32 tap) const {
        if constexpr (AXIS < OUTER) {
            return at;
        } else {
            constexpr WindowAxis A = P::shape().axes[AXIS];
            constexpr u64 FROM = RESULT == CONV_IMAGE ? A.positions : A.windows,
                          TO = RESULT == CONV_IMAGE ? A.windows : A.positions, STRIDE = A.stride;
            const i64 shift = tap % (u32)A.taps * A.dilation - A.padding;
            const u64 reach = RESULT == CONV_IMAGE ? at % FROM - shift : at % FROM * STRIDE + shift;
            const u64 other = RESULT == CONV_IMAGE ? reach / STRIDE : reach;
            if (other >= TO || (RESULT == CONV_IMAGE && reach % STRIDE)) return -1;
            return across_tap<AXIS - 1>(at / FROM, tap / (u32)A.taps) * (i64)TO + (i64)other;
        }
    }

    // Element `index` of [taps, channels], around a window or a position.
    MEMBER float gathered(i64 group, i64 at, u64 index) const {
        constexpr int SOURCE = RESULT == CONV_IMAGE ? CONV_RESPONSE : CONV_IMAGE;
        constexpr u64 CHANNELS = RESULT == CONV_IMAGE ? OUTPUTS : INPUTS;
        const i64 other = across_tap(at, index / CHANNELS);
        return other < 0 ? 0 : read<SOURCE>((other * GROUPS + group) * CHANNELS + index % CHANNELS);
    }

    MEMBER float left(i64 group, i64 row, u64 term) const {
        if constexpr (RESULT == CONV_WEIGHTS)
            return read<CONV_RESPONSE>((term * GROUPS + group) * OUTPUTS + row);
        return gathered(group, row, term);
    }

    MEMBER float right(i64 group, i64 column, u64 term) const {
        if constexpr (RESULT == CONV_WEIGHTS) return gathered(group, term, column);
        if constexpr (RESULT == CONV_RESPONSE)
            return read<CONV_WEIGHTS>((group * OUTPUTS + column) * TAPS * INPUTS + term);
        return read<CONV_WEIGHTS>(((group * OUTPUTS + term % OUTPUTS) * TAPS + term / OUTPUTS) * INPUTS +
                                  column);
    }

    // Where a piece's terms start, and the one before ends.
    MEMBER i64 first_term(i64 piece) const {
        if constexpr (RESULT == CONV_WEIGHTS) return WINDOWS / LINE * piece / PIECES * LINE;
        return piece * TAPS * (RESULT == CONV_IMAGE ? OUTPUTS : INPUTS);
    }

    MEMBER void write(i64 piece, i64 group, i64 row, i64 column, float x) const {
        const i64 line =
            RESULT == CONV_WEIGHTS ? (piece * GROUPS + group) * ROWS + row : row * GROUPS + group;
        if constexpr (RESULT == CONV_WEIGHTS) column = column % INPUTS * TAPS + column / INPUTS;
        ((float *)tensors[RESULT])[line * COLUMNS + column] = x;
    }

    // Neighbouring threads read neighbours in memory, which are terms or else lines of the tile.
    template <bool ALONG_TERMS, typename Element> MEMBER void stage(Staged &to, Element element) const {
#pragma unroll 4
        for (int i = threadIdx.x; i < TILE * DEPTH; i += CONVOLUTION_THREADS) {
            const int line = ALONG_TERMS ? i / DEPTH : i % TILE, term = ALONG_TERMS ? i % DEPTH : i / TILE;
            to[line][term] = element(line, term);
        }
    }

    MEMBER u32 pair_at(const Staged &tile, int line, int term) const {
        const float2 pair = *(const float2 *)&tile[line][term + fragment_column(0)];
        return pack_halves<FIRST>(pair.x, pair.y);
    }

    MEMBER void multiply(Fragments<1, WIDE> &sums, const Staged &lefts, const Staged &rights) const {
        const int top = warp_top<1>();
        if constexpr (FIRST == SECOND && FIRST != FORMAT_f32 && __CUDA_ARCH__ >= 800) {
            UNROLLED for (int k = 0; k < DEPTH; k += 16) {
                u32 a[4];
                UNROLLED for (int r = 0; r < 4; r++) a[r] =
                    pair_at(lefts, top + fragment_row(r % 2 * 2), k + r / 2 * 8);
                UNROLLED for (int j = 0; j < WIDE; j++) {
                    const int line = j * 8 + fragment_row(0);
                    const u32 b[] = {pair_at(rights, line, k), pair_at(rights, line, k + 8)};
                    if (j * 8 < COLUMNS) mma<FIRST>(sums[0][j], a, b);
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

    MEMBER void by_tiles() const {
        constexpr u32 ACROSS = (COLUMNS + TILE - 1) / TILE, DOWN = (ROWS + TILE - 1) / TILE;
        __shared__ __align__(16) Staged lefts, rights;
        const i64 first_column = (i64)(blockIdx.x % ACROSS) * TILE,
                  first_row = (i64)(blockIdx.x / ACROSS % DOWN) * TILE;
        const i64 group = blockIdx.x / ACROSS / DOWN % GROUPS, piece = blockIdx.x / ACROSS / DOWN / GROUPS;
        const i64 end = first_term(piece + 1);
        Fragments<1, WIDE> sums = {};
#pragma unroll 1
        for (i64 first = first_term(piece); first < end; first += DEPTH) {
            stage<RESULT != CONV_WEIGHTS>(lefts, [&](int row, int term) {
                return first_row + row < ROWS && first + term < end
                           ? left(group, first_row + row, first + term)
                           : 0;
            });
            stage<RESULT == CONV_RESPONSE>(rights, [&](int column, int term) {
                const bool inside = first_column + column < COLUMNS && first + term < end;
                return inside ? right(group, first_column + column, first + term) : 0;
            });
            __syncthreads();
            multiply(sums, lefts, rights);
            __syncthreads();
        }
        EACH_ELEMENT(1, WIDE) {
            const i64 row = first_row + warp_top<1>() + fragment_row(e),
                      column = first_column + j * 8 + fragment_column(e);
            if (row < ROWS && column < COLUMNS) write(piece, group, row, column, sums[i][j][e]);
        }
    }

    // Neighbouring threads have neighbouring channels.
    MEMBER void depthwise() const {
        const u64 thread = (u64)blockIdx.x * CONVOLUTION_THREADS + threadIdx.x, rest = thread / GROUPS;
        const i64 group = thread % GROUPS, column = rest % COLUMNS, row = rest / COLUMNS % ROWS,
                  piece = rest / COLUMNS / ROWS;
        if (piece >= PIECES) return;
        float sum = 0;
#pragma unroll 9
        for (i64 term = first_term(piece); term < first_term(piece + 1); term++)
            sum = fmaf(left(group, row, term), right(group, column, term), sum);
        write(piece, group, row, column, sum);
    }
};
