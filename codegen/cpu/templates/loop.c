// Divides a loop kernel among threads: by rows if there are enough, and by columns too if not.
#include "kernel.h"

void run_loop(const LoopShape *shape, void *const *args, int part, int parts, float *scratch) {
    if (parts == 1) {
        shape->body(args, 0, shape->rows, 0, shape->columns, 0, 0);
        return;
    }
    i64 blocks = units_in(shape->rows, shape->block), across = 1;
    while (blocks < 4 * (parts / across) && across < smaller(parts, shape->strips)) {
        do across++;
        while (parts % across);
    }
    if (shape->strips == 1) across = 1;
    Range rows = share(shape->rows, shape->block, part / across, parts / across);
    Range columns = share(shape->columns, STRIP_COLUMNS, part % across, across);
    if (columns.first < columns.end)
        shape->body(args, rows.first, rows.end, columns.first, columns.end, 0, 0);
}
