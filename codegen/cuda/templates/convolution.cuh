// Convolutions. Each is a matrix product whose operands are gathered a tile at a time.
#pragma once

#include "staged.cuh"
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

    MEMBER void by_tiles() const {
        constexpr u32 TILE = STAGED_TILE, ACROSS = (COLUMNS + TILE - 1) / TILE,
                      DOWN = (ROWS + TILE - 1) / TILE;
        const i64 first_column = (i64)(blockIdx.x % ACROSS) * TILE,
                  first_row = (i64)(blockIdx.x / ACROSS % DOWN) * TILE;
        const i64 group = blockIdx.x / ACROSS / DOWN % GROUPS, piece = blockIdx.x / ACROSS / DOWN / GROUPS;
        StagedTile<FIRST == SECOND ? FIRST : FORMAT_f32, COLUMNS> tile;
        tile.template add<RESULT != CONV_WEIGHTS, RESULT == CONV_RESPONSE>(
            first_term(piece), first_term(piece + 1),
            [&](int row, i64 term) {
                return first_row + row < ROWS ? left(group, first_row + row, term) : 0;
            },
            [&](int column, i64 term) {
                return first_column + column < COLUMNS ? right(group, first_column + column, term) : 0;
            });
        tile.put([&](int row, int column, float sum) {
            if (first_row + row < ROWS && first_column + column < COLUMNS)
                write(piece, group, first_row + row, first_column + column, sum);
        });
    }

    // Neighbouring threads have neighbouring channels.
    MEMBER void depthwise() const {
        const u64 thread = (u64)blockIdx.x * STAGED_THREADS + threadIdx.x, rest = thread / GROUPS;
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
