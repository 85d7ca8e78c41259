// The kernel IR, shared by both targets: a domain of rows and columns, positional buffers, and a scalar body.
// It holds no names and no addresses, so equal work in different layers is one kernel.
#pragma once

#include "model/program.h"
#include "passes/fusion.h"

typedef enum {
    // Values.
    INSTR_CONSTANT,
    INSTR_INDEX,      // the layout's offset itself
    INSTR_LOAD,       // from `arg`, by the layout
    INSTR_GATHER,     // the same, plus in[0] * `extent`
    INSTR_PRODUCT,    // the matmul's element
    INSTR_APPLY,      // a pointwise op
    INSTR_CHECK,      // in[1] if it is under `extent`; else it reports to `arg`, and gives 0
    INSTR_REDUCE_ROW, // in[0], joined by `op` along the row
    // Effects on `arg`.
    INSTR_STORE,
    INSTR_REDUCE_COLUMNS, // joins in[0] into the row of partials for this block of rows
    INSTR_SCAN,           // stores in[0] + in[1] * the previous row's result, within a block
    INSTR_SCATTER,        // adds in[1] at the layout's offset plus in[0] * `extent`; write_cache stores it
} InstrKind;

typedef struct {
    InstrKind kind;
    DType dtype;
    const Op *op;
    int count, in[3]; // earlier instructions
    int arg;
    Layout layout;
    int64_t extent;
    Scalar value;
    bool varies;    // along the row; otherwise it runs once a row
    int stage;      // how many sweeps of the row come before it
    bool from_peak; // an exp of something less a maximum, as in a softmax
    int peak;       // if not 0: this sums exp(in[0] - that maximum), in the sweep that finds the maximum
} Instr;

// `offset` elements into the buffer of `node`, or the fault record of a check_index. Without a node it is
// `fixed`, which is a null pointer unless the back end added it.
typedef struct {
    const Node *node;
    int64_t offset;
    bool fault;
    Address fixed;
} KernelArg;

typedef struct {
    int arg;
    Layout batch;
    int64_t row_stride, column_stride;
} MatrixOperand;

typedef struct {
    int64_t depth;
    MatrixOperand a, b;
} Factors;

typedef struct {
    int64_t batch, rows, columns;
    Factors main, addend; // the second may have no depth
    DType rounding;       // of the operands, as they are read
    bool coarse;          // as in op_fused_matmul
} Product;

// Its arguments are the gradient's operands (FLASH_Q and on) and then four results, whichever op it is. The
// bias is not among them: the kernel's body computes it, from the arguments that follow.
enum { ATTENTION_FIRST_RESULT = FLASH_OUT_GRAD + 1, ATTENTION_ARGS = ATTENTION_FIRST_RESULT + 4 };

typedef struct {
    bool backward, cached, causal;
    bool log_sums; // its statistics are as cuDNN has them, so that either may compute each pass
    double scale, dropout, softcap, hiding;
    int64_t window, batch, heads, key_heads, queries, keys, size, value_size;
} Attention;

// One argument of a library op. Launched by rows, it has its operands and then its results.
typedef struct {
    Shape shape;
    int64_t strides[MAX_RANK];
    int64_t first; // how far inside a block it starts
} LibraryArg;

typedef enum {
    KERNEL_LOOP,
    KERNEL_MATMUL,
    KERNEL_GEMM,
    KERNEL_ATTENTION,
    KERNEL_MASK_BLOCKS,
    KERNEL_CONVOLUTION,
    KERNEL_GROUPED,
    KERNEL_BY_ROWS
} KernelKind;

typedef struct {
    KernelKind kind;
    const Group *group;
    const CpuKind *cpu; // that it is printed for, or NULL
    int launch;         // which of its launches is being printed
    VEC(KernelArg) args;
    VEC(Instr) body; // of a matmul, its epilogue; of attention, its mask
    int64_t rows, columns;
    int64_t run;   // divides `columns`; within a run, every layout has one stride
    int64_t block; // rows that one worker visits in order
    int stages;
    bool reduces_rows;
    Product product;
    Gemm gemm;
    Attention attention;
    AttentionLaunch offer; // to cuDNN
    VEC(LibraryArg) library_args;
    int64_t flops, bytes;
} Kernel;

Kernel *kernel_from_group(Fusion *fusion, const Group *group, Arena *arena);
// A few words on what it does, such as "matmul 512x768x3072 + add, store".
const char *kernel_summary(const Kernel *kernel, Arena *arena);

// The bytes that one sweep reads or writes through the layout.
int64_t layout_bytes(const Layout *layout, DType dtype);

static inline bool instr_is_effect(const Instr *instr) { return instr->kind >= INSTR_STORE; }

static inline bool replaces_elements(const Instr *instr) {
    return instr->kind == INSTR_SCATTER && !instr->op->combine;
}
static inline bool scatters_float_sums(const Instr *instr) {
    return instr->op == &op_scatter_add && instr->dtype == F32;
}

// Such a scan keeps what rounding drops, or a long one would drift.
static inline bool instr_scans_floats(const Instr *instr) {
    return instr->kind == INSTR_SCAN && instr->dtype == F32;
}

static inline bool instr_accumulates_in(const Instr *instr, int stage) {
    return instr->kind == INSTR_REDUCE_ROW && instr->stage == stage + 1;
}
