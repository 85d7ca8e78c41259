// The op table. One record holds everything that is known about an op; passes ask it.
//
// An op with `lower` can be written in a model. An op with `infer` can be a node of the IR, where operands
// are already promoted and broadcast and axes are non-negative. Many ops are both.
#pragma once

#include "ir/graph.h"
#include "model/gemm.h"
#include "model/mask_blocks.h"
#include "model/mesh.h"

typedef struct Builder Builder;

typedef enum { ATTR_INT, ATTR_NUMBER, ATTR_BOOL, ATTR_WORD, ATTR_INTS, ATTR_NUMBERS } AttrKind;

typedef struct {
    const char *name;
    AttrKind kind;
    double fallback; // for a word, its place in `words`
    bool required;
    bool internal; // only passes set it
    bool computed; // its default depends on the operands, so only `given` tells that there is a value
    const char *const *words;
} AttrSpec;

#define TAKES(...)                                                                                           \
    .attr_count = COUNT_OF(((AttrSpec[]){__VA_ARGS__})), .attrs = (const AttrSpec[]) { __VA_ARGS__ }

// How a node executes.
typedef enum {
    KIND_COMPOSITE, // never does: it lowers or decomposes to other ops
    KIND_STORED,    // is in memory before the step starts
    KIND_FULL,      // one constant
    KIND_IOTA,      // each element is its own index
    KIND_VIEW,      // another order or selection of its operand's elements
    KIND_POINTWISE,
    KIND_GATHER,
    KIND_REDUCE,
    KIND_SCAN,
    KIND_SCATTER,
    KIND_CAT,
    KIND_MATMUL,
    KIND_LIBRARY, // has a tiled kernel of its own
    KIND_RESULT,  // a further result of a library op
    KIND_COLLECTIVE,
    KIND_LOOP, // moves a value into a loop, between its turns, or out; at most a copy, with no kernel
} OpKind;

// What happens to a model's operands before `lower` sees them.
typedef enum {
    AS_GIVEN,
    PROMOTE,          // all to one type
    PROMOTE_TO_FLOAT, // the same, with integers becoming f32
    PROMOTE_BRANCHES, // all but the first
} Promotion;

// A request for an op.
typedef struct {
    const Op *op;
    int count;
    Node *const *in;
    int attr_count; // `emit` gives the rest their defaults, but `lower` needs them all
    const Attr *attrs;
    int result; // which one, when there are several
} Call;

// Where one axis of a view comes from: element i is element start + i * step of axis `from`.
typedef struct {
    int from;
    int64_t start, step;
} AxisSource;

// One node's inputs and output in the interpreter, all dense.
typedef struct {
    const Node *node;
    const Scalar *const *in;
    Scalar *out;
    int result;
    Arena *scratch;
    Error *error;
} Evaluation;

// A *slot* is one of a node's tensors: an operand by its number, RESULT, or RESULT - n for further result n.
enum { RESULT = -1 };

// Factors are labels for axes, as in einsum. Any number from 0 is one, and REDUCED is clear of axes' numbers.
enum { WHOLE = -1, REDUCED = MAX_RANK };

// How a library op's kernel needs a tensor to lie in memory.
typedef enum {
    ANY_STRIDES,   // one for each axis
    DENSE,         // in row-major order
    BLAS_MATRICES, // with contiguous rows or columns, and one stride between matrices
} Arrangement;

// How the back ends launch a library op.
typedef enum {
    LAUNCH_BY_ROWS,        // its kernel takes a LibraryCall; the first axis is what divides among threads
    LAUNCH_AS_ATTENTION,   // with tiles that depend on the target and the sizes
    LAUNCH_OVER_MASK,      // as attention is, but with only its mask
    LAUNCH_AS_CONVOLUTION, // by a method that depends on the target and the sizes
    LAUNCH_AS_GROUPED,     // as a matmul for each expert
    LAUNCH_AS_GEMM,        // by the target's own library
} LaunchKind;

// What only a library op has.
typedef struct {
    LaunchKind launch;
    // Launched by rows: NAME, where NAME.c has run_NAME for the CPU and NAME.cuh has NAME for CUDA.
    const char *kernel;
    int64_t (*flops)(const Node *node);
    bool multiplies; // launched by rows: its FLOPs are f32 matrix products, and a CUDA block has scratch
                     // memory
    // Optional: what one CPU thread needs, when it is launched by rows.
    int64_t (*scratch_bytes)(const Node *node);
    // Optional: how many pieces threads or blocks of them may share, if not one for each row.
    int64_t (*pieces)(const Node *node);
    int further_results;
    TensorSpec (*result_type)(const Node *node, int result); // of those, from 1
    // Optional: of an operand, or of every result. The default is ANY_STRIDES.
    Arrangement (*arrangement)(int slot);
    // Optional: whether that operand is a mask, which the kernel computes as it goes. See passes/masks.
    bool (*is_mask)(int operand);
    // Optional: whether the result may take that operand's memory.
    bool (*writes_over)(const Node *node, int operand);
} LibraryOp;

struct Op {
    const char *name;
    OpKind kind;
    int attr_count; // TAKES sets this and the next
    const AttrSpec *attrs;

    const char *operands; // as in "x, weight?, bias?" or "x, ..."
    Promotion promotion;
    Node *(*lower)(Builder *b, const Call *call);
    // For an op with a list of results.
    int64_t (*result_count)(const Call *call);
    bool optional_results; // so a node may name only the first few

    // Checks the operands, and sets dtype and shape.
    bool (*infer)(Builder *b, Node *node);
    // The gradient of one operand, given the node's. An op with operands and `infer` has a rule, or says
    // `no_gradient` or `not_differentiable`. Autodiff reports a missing rule, or one that returns NULL.
    Node *(*gradient)(Builder *b, Node *node, Node *g, int operand);
    // A composite in terms of other ops. It stays whole until autodiff has used its own gradient.
    Node *(*decompose)(Builder *b, const Node *node);
    // A cheaper equal, or NULL.
    Node *(*simplify)(Builder *b, const Node *node);

    // The factor of one axis, or WHOLE if it never divides. Axes of one factor divide together: among ranks,
    // micro-batches and chunks, and into decoding's window. A library op's may differ in length, and divide
    // in proportion. A factor that the result lacks is summed over, except that a library op with further
    // results must keep each factor in its first. Without a rule, an elementwise op divides along every axis,
    // a reshape follows the order of the elements, and any other op stays whole.
    int (*factor)(const Node *node, int slot, int axis);
    // Optional: what factors cannot say about a split of the first operand.
    bool (*allows_split)(const Node *node, Split split);
    // Optional: how many independent heads that axis of the result has, or 0. Tensor parallelism starts
    // there.
    int64_t (*heads)(const Node *node, int axis);
    // For an op whose attributes hold its shape: the same, with a result of another shape.
    Node *(*resize)(Builder *b, const Node *node, Node *const *in, Shape shape);
    bool linear; // in all its operands together, so that a sum over ranks may wait until after it

    // How many leading operands autocast narrows. Every other op keeps computing in f32.
    int narrow_operands;
    bool mixes_elements; // a composite that is not pointwise, so it must decompose before it can be sharded
    bool is_identity;    // a pointwise op that only says where or when its operand is computed
    bool owns_memory;    // each node is one more place in memory for a value, so two are never merged
    bool leaves_loop;    // it is inside a loop, and is read after it
    bool passes_values;  // each element of the result is one of an operand's, as in any view
    bool needs_positive; // operands, or the result may be NaN
    // Optional: whether it must run even if nothing reads it, because other ranks count on that.
    bool (*has_effect)(const Node *node);
    // Optional: how many elements go into each one of the result, or how far they are moved. See ir/calls.h.
    int64_t (*reach)(const Node *node);

    // Pointwise ops: the meaning, for operands of type `dtype`. Kernels call the function NAME_DTYPE.
    Scalar (*scalar)(const Scalar *x, DType dtype);
    double (*real)(double x); // in place of `scalar`, for a function of one float
    // Views, except reshape and strided.
    AxisSource (*axis_source)(const Node *node, int axis);
    // Reductions: the pointwise op that joins two elements, and its neutral element.
    const Op *combine;
    double neutral;
    LibraryOp library;
    // The meaning of an op that has none of the above.
    void (*evaluate)(const Evaluation *e);
};

// In place of a gradient rule: the result counts as a constant, as a comparison's or detach's does.
Node *no_gradient(Builder *b, Node *node, Node *g, int operand);
// In place of a gradient rule: only later passes make this op, and a gradient through it is an error.
Node *not_differentiable(Builder *b, Node *node, Node *g, int operand);
static inline bool passes_gradients(const Node *node) {
    return node->op->gradient != no_gradient && dtype_is_float(node->dtype);
}

static inline Arrangement arrangement_of(const Op *op, int slot) {
    return op->library.arrangement ? op->library.arrangement(slot) : ANY_STRIDES;
}

static inline bool is_mask_operand(const Node *node, int operand) {
    return node->op->library.is_mask && node->op->library.is_mask(operand);
}

// A scalar constant stands for an operand that a library op does without.
static inline bool is_absent(const Node *operand) {
    return operand->op->kind == KIND_FULL && !operand->shape.rank;
}

Shape slot_shape(const Node *node, int slot);
// What the op's `factor` rule says, or its default. Not for a reshape.
int factor_of(const Node *node, int slot, int axis);

// Every op, for i from 0 until it returns NULL.
const Op *op_at(int i);
// An op that models may use, or NULL.
const Op *op_find(const char *name);
void op_operand_range(const Op *op, int *least, int *most);
Attr *op_default_attrs(const Op *op, Arena *arena);

// The ops that passes and other ops' rules name.
extern const Op op_input, op_param, op_state, op_cache, op_setting, op_constant, op_full, op_iota;
extern const Op op_neg, op_abs, op_exp, op_log, op_log1p, op_sqrt, op_sin, op_cos, op_tanh, op_sigmoid,
    op_erf;
extern const Op op_cast, op_convert, op_copy, op_detach, op_round_randomly;
extern const Op op_add, op_sub, op_mul, op_div, op_pow, op_maximum, op_minimum;
extern const Op op_eq, op_ne, op_lt, op_le, op_and, op_or, op_not, op_where;
extern const Op op_reshape, op_expand, op_permute, op_slice, op_strided, op_cat;
extern const Op op_sum, op_amax, op_amin, op_scan;
extern const Op op_check_index, op_gather, op_scatter_add, op_write_cache, op_matmul, op_fused_matmul,
    op_gemm;
extern const Op op_relu, op_gelu, op_gelu_backward, op_pin;
extern const Op op_flash_attention, op_flash_attention_grad, op_cached_attention, op_mask_blocks;
extern const Op op_order, op_select, op_result;
extern const Op op_carry, op_next, op_part, op_stack;

// Places of attributes that are read outside the op's own file.
enum { SOURCE_SHAPE, SOURCE_DTYPE, SOURCE_VALUE }; // the value is an index, a constant or a list of them
enum { REDUCE_DIM, REDUCE_KEEPDIM, REDUCE_BLOCK };
enum { SLICE_DIM, SLICE_START, SLICE_END, SLICE_STEP };
enum { STRIDED_SHAPE, STRIDED_STRIDES, STRIDED_OFFSET };
enum { CHECK_BOUND, CHECK_ALWAYS };
enum { NEXT_CARRY, NEXT_VALUE }; // operands
enum { FUSED_ROUNDING, FUSED_COARSE };
enum { FUSED_ADDEND = 2 };                                  // the first operand of the second product
enum { DEEPEST_FUSED_ADDEND = 64, FEWEST_FUSED_ROWS = 33 }; // fewer have kernels that take no addend
enum { GEMM_DTYPE, GEMM_ACTIVATION, GEMM_TF32, GEMM_SUMMED };
// A window of n lets a query see its own key and the n - 1 before. 0 is no window, and no cap.
enum { FLASH_CAUSAL, FLASH_SCALE, FLASH_DROPOUT, FLASH_SOFTCAP, FLASH_WINDOW };
enum { FLASH_GRADIENT_DTYPE = FLASH_WINDOW + 1, FLASH_UNGROUPED };
// Operands of flash_attention, and the further ones of its gradient.
enum { FLASH_Q, FLASH_K, FLASH_V, FLASH_BIAS, FLASH_KEY, FLASH_SINKS, FLASH_BLOCKS, FLASH_OPERANDS };
enum { FLASH_OUT = FLASH_OPERANDS, FLASH_STATS, FLASH_OUT_GRAD };
enum { BLOCKS_CAUSAL, BLOCKS_WINDOW, BLOCKS_HIDING }; // a bias of at most the last hides its score

enum { FLASH_START = FLASH_KEY }; // of cached_attention: the position of each example's first query

// The first attribute of cat, scan, gather and scatter_add is the axis.
static inline int node_axis(const Node *node) { return (int)node->attrs[0].i; }
static inline bool has_effect(const Node *node) { return node->op->has_effect && node->op->has_effect(node); }
static inline bool leaves_loop(const Node *node) { return node->op->leaves_loop; }
// Whether kernels work its elements out, so that they are in no memory.
static inline bool is_generated(const Node *node) {
    return node->op->kind == KIND_FULL || node->op->kind == KIND_IOTA;
}
// Whether it starts a kernel of its own.
static inline bool stands_apart(const Node *node) { return node->op == &op_pin && node->attrs[0].i; }
static inline bool writes_cache(const Node *node) { return node->op == &op_write_cache; }
Collective collective_of(const Node *node);
// The nearest node that is not a view.
Node *beneath_views(const Node *node);
// Whether it turns a half-precision value into f32.
bool is_widening(const Node *node);
// Whether it turns blocks into f32.
bool is_unpacking(const Node *node);
// The value of a `full` node.
Scalar full_value(const Node *node);
bool is_full_of(const Node *node, double value);
Scalar reduction_neutral(const Op *op, DType dtype);
// Applies a pointwise node to one element of each operand.
Scalar pointwise_apply(const Node *node, const Scalar *operands);
// The type that a pointwise node's function is chosen by.
static inline DType pointwise_dtype(const Node *node) { return node->in[node->count - 1]->dtype; }
