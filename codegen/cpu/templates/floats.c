// Multiplies in f32, whatever the operands are stored as.
#define ADD_PRODUCTS multiply_add
#include "tiles.h"

const Multiplier by_floats = {.terms = 1,
                              .format = FORMAT_f32,
                              .pack_along = pack,
                              .pack_down = pack,
                              .tiles = EVERY_TILE,
                              .tall_tile = tall_tile};
