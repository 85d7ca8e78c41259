// A matrix product that a library computes: activation(left × right + bias + addend). A CUDA kernel reads
// this file too, so it includes nothing.
#pragma once

// GELU is the tanh form. The last multiplies by its slope at GEMM_SAVED.
typedef enum { ACTIVATION_NONE, ACTIVATION_RELU, ACTIVATION_GELU, ACTIVATION_GELU_SLOPE } Activation;
typedef enum { GEMM_F32, GEMM_BF16, GEMM_F16, GEMM_E4M3, GEMM_E5M2 } GemmType;

// An operand that is also summed along the depth, as a layer's gradient is for its bias.
typedef enum { SUMS_NOTHING, SUMS_LEFT, SUMS_RIGHT } GemmSums;

// Its operands and results, in order. GEMM_BEFORE is the result before the activation.
enum {
    GEMM_LEFT,
    GEMM_RIGHT,
    GEMM_BIAS,
    GEMM_ADDEND,
    GEMM_SAVED,
    GEMM_LEFT_SCALE, // this and the next are what FP8 operands are multiplied by
    GEMM_RIGHT_SCALE,
    GEMM_RESULT,
    GEMM_BEFORE,
    GEMM_SUMS,
    GEMM_ARGS
};

// Results are dense, and all but the two matrices have their type.
typedef struct {
    long batch, rows, columns, depth;
    struct GemmOperand {
        long transposed;    // so its columns are contiguous, not its rows
        long leading, next; // elements from one row or column to the next, and from one matrix
    } operands[2];
    GemmType operand_types[2], result_type;
    Activation activation;
    int tf32;
    GemmSums sums;
    long sum_stretches; // whose sums lie in the workspace until they are added up
} Gemm;

// Whether the depth of the operand that a gemm sums is the side that is not contiguous, as cuBLASLt needs.
static inline int sums_across_lines(const Gemm *g) {
    return g->sums == SUMS_LEFT ? g->operands[GEMM_LEFT].transposed != 0
                                : !g->operands[GEMM_RIGHT].transposed;
}

// FP8 operands have sides that are multiples of the first, and a block of threads packs a tile of the others.
enum { FP8_MULTIPLE = 16, FP8_TILE_ROWS = 256, FP8_TILE_COLUMNS = 64 };

enum { GEMM_WORKSPACE_BYTES = 32 << 20 }; // what cuBLAS's manual recommends for Hopper

// The kernel that stands in when the library has no algorithm, and the square that each of its blocks takes.
#define PLAIN_GEMM_SYMBOL "plain_gemm"
enum { PLAIN_GEMM_TILE = 16 };

// A gemm with an epilogue has a kernel of its own, for whatever the library leaves to it. A thread takes this
// many neighbours, and for sums one of at most that many stretches of the depth.
enum { EPILOGUE_LANES = 8, MOST_SUM_STRETCHES = 256 };
