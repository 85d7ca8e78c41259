// Launch geometry. The compiler reads this file too, to size the grids.
#pragma once

enum { WARP = 32, BLOCK_THREADS = 256, MATMUL_TILE = 64 };
