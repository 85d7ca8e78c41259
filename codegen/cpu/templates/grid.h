// How a matmul's result is cut: into a rectangle for each part, and that into blocks.
#pragma once

#include "multiplier.h"

INLINE i64 length(Range range) { return range.end - range.first; }
INLINE Range next_block(i64 first, i64 size, i64 end) { return (Range){first, smaller(first + size, end)}; }

// The size that cuts `count` into the fewest blocks of at most `limit`, evenly.
static i64 even_block(i64 count, i64 limit, i64 unit) {
    return count <= limit ? padded(count, unit) : padded(units_in(count, units_in(count, limit)), unit);
}

typedef struct {
    i64 row_unit;        // unless the shape has its own
    i64 a_row, b_column; // fetching and packing one takes as long as multiplying this many results
} Costs;

typedef struct {
    i64 batch, down, across;
} Grid;

// The grid whose largest cell is quickest.
static Grid choose_grid(const MatmulShape *shape, int parts, Costs costs) {
    Grid best = {1, 1, parts};
    i64 best_cost = -1;
    for (int batch = 1; batch <= smaller(parts, shape->batch) && parts > 1; batch++)
        for (int down = 1; down <= parts / batch && parts % batch == 0; down++) {
            if (parts / batch % down) continue;
            Grid grid = {batch, down, parts / batch / down};
            i64 rows = padded(units_in(shape->rows, down), costs.row_unit),
                columns = padded(units_in(shape->columns, grid.across), TILE_COLUMNS);
            i64 cost = units_in(shape->batch, batch) *
                       (rows * columns + costs.b_column * columns + costs.a_row * rows);
            if (best_cost >= 0 && cost >= best_cost) continue;
            best = grid;
            best_cost = cost;
        }
    return best;
}

typedef struct {
    Range batches, rows, columns;
} Cell;

__attribute__((unused)) static Cell cell_of(const MatmulShape *shape, int part, int parts, Costs costs) {
    if (shape->block > 1) costs.row_unit = shape->block;
    const Grid grid = choose_grid(shape, parts, costs);
    return (Cell){share(shape->batch, 1, part / (grid.down * grid.across), grid.batch),
                  share(shape->rows, costs.row_unit, part / grid.across % grid.down, grid.down),
                  share(shape->columns, TILE_COLUMNS, part % grid.across, grid.across)};
}
