// The experts' products. A tile gathers its choices through the order, and reads the weights as they lie.
#pragma once

#include "grouped_shape.h"
#include "staged.cuh"

template <typename P> struct Grouped {
    static constexpr i64 EXPERTS = P::shape().experts, INPUTS = P::shape().inputs,
                         OUTPUTS = P::shape().outputs;
    static constexpr u32 CHOICES = P::shape().choices, PLACES = P::shape().rows * CHOICES;
    static constexpr u32 TILE = STAGED_TILE, ACROSS = (OUTPUTS + TILE - 1) / TILE;

    const void *x, *second;
    const int *order, *starts;
    float *result;

    template <int ARG> MEMBER float of_choice(i64 place, i64 column) const {
        constexpr GroupedOperand OPERAND = ARG == GROUPED_X ? P::shape().x : P::shape().second;
        const u32 choice = order[place];
        return read_element(ARG == GROUPED_X ? x : second, OPERAND.format,
                            choice / CHOICES * OPERAND.strides[0] + choice % CHOICES * OPERAND.strides[1] +
                                column * OPERAND.strides[2]);
    }

    MEMBER float weight(i64 expert, i64 input, i64 output) const {
        constexpr GroupedOperand W = P::shape().second;
        constexpr Format ROUNDING = P::shape().rounding;
        const i64 at = W.first + expert * W.strides[0] + input * W.strides[1] + output * W.strides[2];
        float value;
        if constexpr (W.format == FORMAT_q8_0)
            value = load_q8_0((const mem_q8_0 *)second, at, 0, ONCE);
        else if constexpr (W.format == FORMAT_q4_0)
            value = load_q4_0((const mem_q4_0 *)second, at, 0, ONCE);
        else
            value = read_element(second, W.format, at);
        return ROUNDING == FORMAT_bf16  ? round_bf16(value)
               : ROUNDING == FORMAT_f16 ? round_f16(value)
                                        : value;
    }

    // One past the last expert stands for those that do not exist.
    MEMBER u32 end_of(int expert) const { return expert < EXPERTS ? starts[expert + 1] : PLACES; }

    MEMBER void matmul() const {
        const i64 left = (i64)(blockIdx.x % ACROSS) * TILE;
        u32 tiles_before = blockIdx.x / ACROSS, first = 0;
        int expert = 0;
#pragma unroll 1
        for (; expert <= EXPERTS; first = end_of(expert++)) {
            const u32 tiles = (end_of(expert) - first + TILE - 1) / TILE;
            if (tiles_before < tiles) break;
            tiles_before -= tiles;
        }
        if (expert > EXPERTS) return;
        const i64 top = first + tiles_before * TILE, end = end_of(expert);
        StagedTile<P::FACTORS, OUTPUTS> tile;
        tile.template add<true, P::shape().second.strides[1] == 1>(
            0, expert < EXPERTS ? INPUTS : 0,
            [&](int row, i64 input) { return top + row < end ? of_choice<GROUPED_X>(top + row, input) : 0; },
            [&](int column, i64 input) {
                return left + column < OUTPUTS ? weight(expert, input, left + column) : 0;
            });
        tile.put([&](int row, int column, float sum) {
            if (top + row < end && left + column < OUTPUTS)
                result[order[top + row] * OUTPUTS + left + column] = sum;
        });
    }

    MEMBER void outer() const {
        constexpr u32 DOWN = (INPUTS + TILE - 1) / TILE;
        const i64 left = (i64)(blockIdx.x % ACROSS) * TILE, top = (i64)(blockIdx.x / ACROSS % DOWN) * TILE;
        const i64 expert = blockIdx.x / ACROSS / DOWN;
        StagedTile<P::FACTORS, OUTPUTS> tile;
        tile.template add<false, false>(
            starts[expert], starts[expert + 1],
            [&](int row, i64 place) {
                return top + row < INPUTS ? of_choice<GROUPED_X>(place, top + row) : 0;
            },
            [&](int column, i64 place) {
                return left + column < OUTPUTS ? of_choice<GROUPED_SECOND>(place, left + column) : 0;
            });
        tile.put([&](int row, int column, float sum) {
            if (top + row < INPUTS && left + column < OUTPUTS)
                result[(expert * INPUTS + top + row) * OUTPUTS + left + column] = sum;
        });
    }
};
