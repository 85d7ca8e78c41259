// A small product of words on the matrix unit, where its operands lie.
#pragma once

#include "amx.h"
#include "multiplier.h"

// Rows and columns are whole squares, and the depth is whole registers. An A whose words are not neighbours
// along the depth is transposed first, and has at most KEY_BLOCK terms.
static void multiply_squares(const Product *p, i64 rows, i64 columns) {
    enum { TURNED_ROW = KEY_BLOCK / 2 };
    float turned[AMX_SIDE * TURNED_ROW] ALIGNED;
    Square square;
    for (i64 i = 0; i < rows; i += AMX_SIDE) {
        const float *a = p->a + i * p->a_row;
        i64 a_row = p->a_row;
        if (p->a_step != 1) {
            pack(turned, TURNED_ROW, (Matrix){a, FORMAT_f32, {p->a_row, p->a_step}}, AMX_SIDE, p->depth);
            a = turned;
            a_row = TURNED_ROW;
        }
        for (i64 j = 0; j < columns; j += AMX_SIDE) {
            float *c = p->c + i * p->c_row + j;
            if (p->accumulate)
                load_square(&square, c, p->c_row);
            else
                clear_square(&square);
            for (i64 k = 0; k < p->depth; k += AMX_WORDS)
                add_to_square(&square, a + k, a_row, p->b + k * p->b_step + j, p->b_step);
            store_square(&square, c, p->c_row);
        }
    }
}
