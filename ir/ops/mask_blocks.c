// Which blocks of attention's scores a bias hides, and which it leaves alone. See model/mask_blocks.h.
#include "ir/ops/attention.h"

static bool infer_mask_blocks(Builder *b, Node *y) {
    const Node *bias = y->in[0];
    if (bias->dtype != F32 || bias->shape.rank != 4)
        return REJECT(b, "the bias must be f32, and [batch, heads, queries, keys]");
    return set_type(y, I32, blocks_of(bias->shape));
}

// A block with no score in the band is hidden, whatever the bias is there.
static void evaluate_mask_blocks(const Evaluation *e) {
    const Node *y = e->node;
    int64_t queries = y->in[0]->shape.dims[2], keys = y->in[0]->shape.dims[3];
    bool *in_band = NEW_ARRAY(e->scratch, bool, node_size(y));
    for (int64_t i = 0; i < node_size(y->in[0]); i++) {
        int64_t key = i % keys, query = i / keys % queries, head = i / keys / queries;
        int64_t block = (head * y->shape.dims[2] + query / MASK_BLOCK) * y->shape.dims[3] + key / MASK_BLOCK;
        double bias = e->in[0][i].f;
        if (!(bias <= y->attrs[BLOCKS_HIDING].f)) e->out[block].i |= BLOCK_VISIBLE;
        if (bias != 0) e->out[block].i |= BLOCK_BIASED;
        in_band[block] |=
            is_in_band(y->attrs[BLOCKS_CAUSAL].i, y->attrs[BLOCKS_WINDOW].i, query + keys - queries - key);
    }
    for (int64_t block = 0; block < node_size(y); block++)
        if (!in_band[block]) e->out[block].i = BLOCK_BIASED;
}

static bool is_bias(int operand) { return true; }
static int64_t mask_blocks_flops(const Node *y) { return node_size(y->in[0]); }

const Op op_mask_blocks = {
    "mask_blocks",
    KIND_LIBRARY,
    TAKES({"causal", ATTR_BOOL}, {"window"}, {"hiding", ATTR_NUMBER}),
    .operands = "bias",
    .infer = infer_mask_blocks,
    .gradient = no_gradient,
    .library = {.launch = LAUNCH_OVER_MASK, .flops = mask_blocks_flops, .is_mask = is_bias},
    .evaluate = evaluate_mask_blocks};
