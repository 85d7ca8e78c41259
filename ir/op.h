// The op table. One record holds everything that is known about an op; passes ask it.
//
// An op with `lower` can be written in a model. An op with `infer` can be a node of the IR, where operands
// are already promoted and broadcast and axes are non-negative. Many ops are both.
#pragma once

#include "model/gemm.h"
#include "model/mesh.h"
#include "ir/graph.h"

typedef struct Builder Builder;

typedef enum { ATTR_INT, ATTR_NUMBER, ATTR_BOOL, ATTR_WORD, ATTR_INTS, ATTR_NUMBERS } AttrKind;

typedef struct {
    const char *name;
    AttrKind kind;
    double fallback; // for a word, its place in `words`
    bool required;
    bool internal; // only passes set it
    const char *const *words;
} AttrSpec;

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
    Attr attrs[MAX_ATTRS];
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

struct Op {
    const char *name;
    OpKind kind;
    AttrSpec attrs[MAX_ATTRS];

    const char *operands; // as in "x, weight?, bias?" or "x, ..."
    Promotion promotion;
    Node *(*lower)(Builder *b, const Call *call);
    // For an op with a list of results.
    int64_t (*result_count)(const Call *call);

    // Checks the operands, and sets dtype and shape.
    bool (*infer)(Builder *b, Node *node);
    // The gradient of one operand, given the node's; NULL when it has none.
    Node *(*gradient)(Builder *b, Node *node, Node *g, int operand);
    // A composite in terms of other ops. It stays whole until autodiff has used its own gradient.
    Node *(*decompose)(Builder *b, const Node *node);
    // A cheaper equal, or NULL.
    Node *(*simplify)(Builder *b, const Node *node);

    // How many leading operands autocast narrows. Every other op keeps computing in f32.
    int narrow_operands;
    bool mixes_elements; // a composite that is not pointwise, so it must decompose before it can be sharded

    // Pointwise ops: the meaning, for operands of type `dtype`. Kernels call the function NAME_DTYPE.
    Scalar (*scalar)(const Scalar *x, DType dtype);
    double (*real)(double x); // in place of `scalar`, for a function of one float
    // Views, except reshape.
    AxisSource (*axis_source)(const Node *node, int axis);
    // Reductions: the pointwise op that joins two elements, and its neutral element.
    const Op *combine;
    double neutral;
    // Library ops: the type of a further result.
    TensorSpec (*result_type)(const Node *node, int result);
    // The meaning of an op that has none of the above.
    void (*evaluate)(const Evaluation *e);
};

// Every op, for i from 0 until it returns NULL.
const Op *op_at(int i);
// An op that models may use, or NULL.
const Op *op_find(const char *name);
int op_attr_count(const Op *op);
void op_operand_range(const Op *op, int *least, int *most);
// A call with every attribute at its default.
Call op_default_call(const Op *op);

// The ops that passes and other ops' rules name.
extern const Op op_input, op_param, op_state, op_cache, op_setting, op_constant, op_full, op_iota;
extern const Op op_neg, op_abs, op_exp, op_log, op_log1p, op_sqrt, op_sin, op_cos, op_tanh, op_sigmoid,
    op_erf;
extern const Op op_cast, op_convert, op_copy, op_detach, op_round_randomly;
extern const Op op_add, op_sub, op_mul, op_div, op_pow, op_maximum, op_minimum;
extern const Op op_eq, op_ne, op_lt, op_le, op_and, op_or, op_not, op_where;
extern const Op op_reshape, op_expand, op_permute, op_slice, op_cat;
extern const Op op_sum, op_amax, op_amin, op_scan;
extern const Op op_check_index, op_gather, op_scatter_add, op_select, op_matmul, op_gemm;
extern const Op op_relu, op_gelu, op_gelu_backward, op_pin;
extern const Op op_flash_attention, op_flash_attention_grad, op_cached_attention, op_retention, op_result;

// Places of attributes that are read outside the op's own file.
enum { SOURCE_SHAPE, SOURCE_DTYPE, SOURCE_VALUE }; // the value is an index, a constant or a list of them
enum { REDUCE_DIM, REDUCE_KEEPDIM, REDUCE_BLOCK };
enum { SLICE_DIM, SLICE_START, SLICE_END, SLICE_STEP };
enum { CHECK_BOUND, CHECK_ALWAYS };
enum { SELECT_COUNT, SELECT_LARGEST };
enum { GEMM_DTYPE, GEMM_ACTIVATION, GEMM_TF32 };
enum { FLASH_CAUSAL, FLASH_SCALE, FLASH_DROPOUT, FLASH_GRADIENT_DTYPE };
// Operands of flash_attention, which has the first five, and of its gradient.
enum { FLASH_Q, FLASH_K, FLASH_V, FLASH_BIAS, FLASH_KEY, FLASH_OUT, FLASH_STATS, FLASH_OUT_GRAD };

enum { FLASH_START = FLASH_KEY }; // of cached_attention: the position of each example's first query

// The first attribute of cat, scan, gather and scatter_add is the axis.
static inline int node_axis(const Node *node) { return (int)node->attrs[0].i; }
// Whether it must run even if nothing reads it, because other ranks count on that.
static inline bool has_effect(const Node *node) {
    return node->op->kind == KIND_COLLECTIVE || (node->op == &op_check_index && node->attrs[CHECK_ALWAYS].i);
}
static inline bool writes_cache(const Node *node) {
    return node->op == &op_scatter_add && node->in[0]->op == &op_cache;
}
Collective collective_of(const Node *node);
// The nearest node that is not a view.
Node *beneath_views(const Node *node);
// Whether it turns a half-precision value into f32.
bool is_widening(const Node *node);
// The value of a `full` node.
Scalar full_value(const Node *node);
bool is_full_of(const Node *node, double value);
Scalar reduction_neutral(const Op *op, DType dtype);
// Applies a pointwise node to one element of each operand.
Scalar pointwise_apply(const Node *node, const Scalar *operands);
// The type that a pointwise node's function is chosen by.
static inline DType pointwise_dtype(const Node *node) { return node->in[node->count - 1]->dtype; }
