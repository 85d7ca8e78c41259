// Chooses attention's tiles, and describes the problem to templates/attention.cuh.
#include "codegen/cuda/cuda.h"
#include "codegen/cuda/one_query.h"
#include "codegen/mask.h"

enum { QUERY_FACTS_BYTES = 16 }; // of the templates' QueryFacts
enum { WIDEST_TENSOR_CORE_HEAD = 2 * ATTENTION_SLICE };
enum {
    BUSY_BLOCKS = 512,   // two rounds of a large GPU, so that short blocks fill in behind the long ones
    SHORTEST_RUN = 512,  // queries that a block streams, under which dividing them saves less than a launch
    FEWEST_ABREAST = 32, // runs of heads. With many more, they would no longer find each other's reads in L2.
};
typedef enum { FORWARD, BY_QUERY, BY_KEY, JOIN } Pass;

typedef struct {
    bool tensor_cores;
    int fragments; // of 16 rows, that each warp owns
    int streamed;  // rows in a tile of the other side
} Tiles;

// How a pass is dealt out to blocks. A *run* is the query heads that one block takes.
typedef struct {
    int64_t heads_each;   // in a run
    int64_t heads_summed; // into each partial sum of the keys' gradients
    int64_t abreast;      // runs that start together
    int64_t slices, blocks;
} Grid;

// Whether each of the argument's rows is whole, aligned pieces of 16 bytes.
static bool has_aligned_rows(const Kernel *k, int arg) {
    const KernelArg *own = &k->args.items[arg];
    const int64_t *strides = k->library_args.items[arg].strides;
    if (!own->node || (arg > FLASH_V && arg < FLASH_OPERANDS)) return false;
    int64_t unit = WIDEST_ACCESS / dtype_bytes(own->node->dtype);
    return strides[3] == 1 && !((own->offset | strides[0] | strides[1] | strides[2] | k->attention.size |
                                 k->attention.value_size) %
                                unit);
}

static bool suits_tensor_cores(const Kernel *k) {
    const Attention *a = &k->attention;
    const int operands[] = {FLASH_Q, FLASH_K, FLASH_V, a->backward ? FLASH_OUT_GRAD : FLASH_Q};
    DType dtype = k->args.items[FLASH_Q].node->dtype;
    bool suits = dtype_is_half(dtype) && (a->size | a->value_size) % MMA_ROWS == 0 &&
                 max64(a->size, a->value_size) <= WIDEST_TENSOR_CORE_HEAD;
    for (int i = 0; i < COUNT_OF(operands); i++)
        suits &= has_aligned_rows(k, operands[i]) && k->args.items[operands[i]].node->dtype == dtype;
    return suits;
}

// As large as registers allow without spilling, and within the 99 KB of shared memory that every card has.
static Tiles choose_tiles(const Kernel *k, Pass pass) {
    const Attention *a = &k->attention;
    if (!suits_tensor_cores(k)) return (Tiles){false, 1, 32};
    bool narrow = max64(a->size, a->value_size) <= 64,
         bare = !k->body.count && !k->args.items[FLASH_KEY].node && a->softcap == 0;
    if (max64(a->size, a->value_size) > ATTENTION_SLICE) return (Tiles){true, 1, pass == FORWARD ? 32 : 16};
    if (pass == FORWARD) return (Tiles){true, narrow && bare && a->queries > ATTENTION_ROWS ? 2 : 1, 64};
    if (pass == BY_QUERY) return (Tiles){true, 1, narrow && bare ? 64 : 32};
    return (Tiles){true, 1, bare || a->size + a->value_size <= 192 ? 32 : 16};
}

static int64_t shared_bytes(const Attention *a, Tiles tiles, Pass pass) {
    if (pass == JOIN) return 0;
    int64_t owned = (int64_t)tiles.fragments * ATTENTION_ROWS, streamed = tiles.streamed;
    if (!tiles.tensor_cores)
        return max64((owned + streamed) * (4 * PLAIN_DEPTH + TILE_PADDING),
                     streamed * (4 * ATTENTION_SLICE + TILE_PADDING));
    int64_t first = 2 * a->size + TILE_PADDING, second = 2 * a->value_size + TILE_PADDING;
    return owned * (pass == FORWARD ? first : first + second) + 2 * streamed * (first + second);
}

static int64_t group_size(const Attention *a) { return a->heads / a->key_heads; }

static int64_t slices_of(const Attention *a, Pass pass) {
    int64_t widest = pass == FORWARD    ? a->value_size
                     : pass == BY_QUERY ? a->size
                                        : max64(a->size, a->value_size);
    return ceil_div(widest, ATTENTION_SLICE);
}

static int64_t blocks_by_key(const Attention *a, int64_t heads_each) {
    return a->batch * a->heads / heads_each * ceil_div(a->keys, ATTENTION_ROWS) * slices_of(a, BY_KEY);
}

// A whole group, unless that would leave the card with a few long blocks.
static int64_t heads_summed(const Attention *a) {
    int64_t chosen = group_size(a);
    for (int64_t heads = chosen - 1; heads > 0 && heads * a->queries >= SHORTEST_RUN; heads--)
        if (group_size(a) % heads == 0 && blocks_by_key(a, chosen) < BUSY_BLOCKS) chosen = heads;
    return chosen;
}

static Grid choose_grid(const Attention *a, Tiles tiles, Pass pass) {
    Grid grid = {1, 1, 1, slices_of(a, pass)};
    if (pass == FORWARD || pass == BY_QUERY) {
        grid.blocks = a->batch * a->heads * grid.slices *
                      ceil_div(a->queries, (int64_t)tiles.fragments * ATTENTION_ROWS);
        return grid;
    }
    grid.heads_summed = heads_summed(a);
    grid.heads_each = pass == JOIN ? group_size(a) : grid.heads_summed;
    grid.blocks = blocks_by_key(a, grid.heads_each) * (pass == JOIN ? JOINING_BLOCKS : 1);
    // Blocks of several heads are few and long, so one that started late would finish alone.
    int64_t runs = a->batch * a->heads / grid.heads_each;
    if (a->causal && group_size(a) > 1) grid.abreast = min64(runs, FEWEST_ABREAST);
    while (runs % grid.abreast) grid.abreast++;
    return grid;
}

static int64_t partial_bytes(const Attention *a) {
    if (heads_summed(a) == group_size(a)) return 0;
    int64_t columns =
        min64(round_up(a->size, 8), ATTENTION_SLICE) + min64(round_up(a->value_size, 8), ATTENTION_SLICE);
    return blocks_by_key(a, heads_summed(a)) * ATTENTION_ROWS * columns * (int64_t)sizeof(float);
}

// cuDNN's workspace and our own are the same memory, since only one of the two runs.
static int adapt_by_tiles(Kernel *k, Arena *arena) {
    const Attention *a = &k->attention;
    int64_t bytes = a->backward ? a->batch * a->heads * a->queries * QUERY_FACTS_BYTES + partial_bytes(a) : 0;
    if (!k->offer.obstacle) bytes = max64(bytes, attention_workspace(&k->offer.problem));
    if (bytes) VEC_PUSH(arena, k->args, (KernelArg){.fixed = {SPACE_SCRATCH, .bytes = bytes, USE_WRITE}});
    return !a->backward ? 1 : partial_bytes(a) ? 3 : 2;
}

int adapt_attention(Kernel *k, Arena *arena) {
    k->offer.launches = splits_keys(&k->attention) ? adapt_one_query(k, arena) : adapt_by_tiles(k, arena);
    return (int)k->offer.launches;
}

static int64_t result_bytes(const Kernel *k, int operand) {
    const Node *gradient = k->args.items[ATTENTION_FIRST_RESULT + operand].node;
    return gradient ? node_bytes(gradient) : 0;
}

// Both backward passes read nearly everything, and each computes the scores and their slopes for itself.
static void count_work(const Kernel *k, Pass pass, KernelInfo *info) {
    const Attention *a = &k->attention;
    info->scratch_bytes = k->args.items[k->args.count - 1].fixed.bytes;
    if (pass == FORWARD) return;
    int64_t by_query = result_bytes(k, FLASH_Q) + result_bytes(k, FLASH_BIAS),
            by_key = result_bytes(k, FLASH_K) + result_bytes(k, FLASH_V), read = k->bytes - by_query - by_key;
    if (pass == JOIN) {
        info->bytes = partial_bytes(a) + by_key;
        info->flops = 0;
        return;
    }
    info->bytes = read + (pass == BY_QUERY ? by_query : partial_bytes(a) ? partial_bytes(a) : by_key);
    info->flops = k->flops / (3 * a->size + 2 * a->value_size) *
                  (2 * a->size + (pass == BY_KEY ? 2 : 1) * a->value_size);
}

static void print_mask(Printer *p) {
    print_line(p, "INLINE float bias(void *const *args, int batch, int head, int query, int key) {");
    if (p->kernel->body.count) {
        print_line(p, "const int lanes = 1;");
        print_mask_before_keys(p, LANES_BY_KEY);
        print_mask_at_key(p, LANES_BY_KEY);
    }
    print_line(p, "return %s;", p->kernel->body.count ? "bias" : "0");
    print_line(p, "}");
}

static void print_problem(Printer *p, Tiles tiles, Grid grid) {
    const Kernel *k = p->kernel;
    unsigned present = 0, aligned = 0;
    for (int i = 0; i < ATTENTION_ARGS; i++) {
        present |= (unsigned)(k->args.items[i].node != NULL) << i;
        aligned |= (unsigned)has_aligned_rows(k, i) << i;
    }
    print_line(p, "struct " SYMBOL_MARK "_problem {");
    print_line(p, "static constexpr bool backward = %d, tensor_cores = %d, log_sums = %d;",
               k->attention.backward, tiles.tensor_cores, k->attention.log_sums);
    print_line(p, "static constexpr int fragments = %d, streamed = %d, slices = %" PRId64 ";",
               tiles.fragments, tiles.streamed, grid.slices);
    print_line(p,
               "static constexpr int heads_each = %" PRId64 ", heads_summed = %" PRId64 ", abreast = %" PRId64
               ";",
               grid.heads_each, grid.heads_summed, grid.abreast);
    print_line(p, "static constexpr u32 present = %#x, aligned = %#x; // by argument", present, aligned);
    print_line(p, "static constexpr __device__ AttentionShape shape() {");
    print_line(p, "return {");
    print_attention_shape(p);
    print_line(p, "};");
    print_line(p, "}");
    print_mask(p);
    print_line(p, "};");
}

static void print_entry_with_args(Printer *p, const KernelInfo *info) {
    print_entry(p, info);
    print_line(p, "void *const args[] = {");
    for (int i = 0; i < p->kernel->args.count; i++) print_line(p, "a%d,", i);
    print_line(p, "};");
}

// A warp has each block of the mask.
void print_mask_blocks(Printer *p, KernelInfo *info) {
    const Kernel *k = p->kernel;
    Arena arena = {0};
    info->pieces = ceil_div(node_size(k->args.items[FLASH_BLOCKS].node), BLOCK_THREADS / WARP);
    info->cuda = (CudaKernel){BLOCK_THREADS};
    model_time(info, H100_F32);
    print_problem(p, (Tiles){0}, (Grid){0});
    print_entry_with_args(p, info);
    print_line(p, "mask_blocks<" SYMBOL_MARK "_problem>(args, %s);",
               constant_of((Scalar){.f = k->attention.hiding}, F32, &arena));
    print_line(p, "}");
    arena_free(&arena);
}

static void print_one_query(Printer *p, KernelInfo *info) {
    size_one_query(p->kernel, info);
    print_line(p, "#include \"one_query.cuh\"");
    print_problem(p, (Tiles){0}, (Grid){0});
    print_entry_with_args(p, info);
    print_one_query_call(p);
    print_line(p, "}");
}

static void print_by_tiles(Printer *p, KernelInfo *info) {
    static const char *const functions[] = {"attention", "attention_by_query", "attention_by_key",
                                            "attention_join"};
    const Kernel *k = p->kernel;
    const Attention *a = &k->attention;
    Pass pass = a->backward ? (Pass)(BY_QUERY + k->launch) : FORWARD;
    Tiles tiles = choose_tiles(k, pass);
    Grid grid = choose_grid(a, tiles, pass);
    info->pieces = grid.blocks;
    info->cuda = (CudaKernel){ATTENTION_THREADS, shared_bytes(a, tiles, pass)};
    count_work(k, pass, info);
    int64_t teraflops = tiles.tensor_cores ? H100_HALF : H100_F32;
    model_time(info, teraflops);
    // Under a causal mask, the longest block has about twice the average's work.
    model_longest_block(info, info->flops / grid.blocks * (a->causal && !a->window ? 2 : 1), teraflops);

    print_problem(p, tiles, grid);
    print_entry_with_args(p, info);
    if (a->backward)
        print_line(p, "%s<" SYMBOL_MARK "_problem>(args, (QueryFacts *)a%d);", functions[pass],
                   k->args.count - 1);
    else
        print_line(p, "%s<" SYMBOL_MARK "_problem>(args);", functions[pass]);
    print_line(p, "}");
}

void print_attention(Printer *p, KernelInfo *info) {
    const Kernel *k = p->kernel;
    // Kernels are merged by their text, so it has to tell these apart.
    if (!k->offer.obstacle) print_line(p, "// It stands by for cuDNN.");
    (splits_keys(&k->attention) ? print_one_query : print_by_tiles)(p, info);
    info->cuda.attention = k->offer;
    info->cuda.attention.place = k->launch;
}
