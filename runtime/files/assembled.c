#include "runtime/files/assembled.h"

#include <math.h>
#include <string.h>

enum { VALUES, SCALES };
enum { MXFP4_BLOCK = 32, FP8_SQUARE = 128 };

static StoredTensor *assemble(TensorFile *file, const char *name, Shape shape, Assembly assembly) {
    if (!shape_is_valid(shape)) return NULL;
    StoredTensor whole = {.name = arena_string(&file->arena, name),
                          .file = assembly.parts.items[0]->file,
                          .shape = shape,
                          .type_name = "F32",
                          .kind = STORED_FLOAT,
                          .width = sizeof(float),
                          .assembly = arena_copy(&file->arena, &assembly, sizeof assembly)};
    for (int i = 0; i < assembly.parts.count; i++)
        if (strcmp(assembly.parts.items[i]->file, whole.file) != 0)
            whole.file = path_join(&file->arena, path_folder(&file->arena, whole.file), INDEX_NAME);
    return arena_copy(&file->arena, &whole, sizeof whole);
}

static Assembly with_scales(TensorFile *file, const StoredTensor *values, const StoredTensor *scales) {
    Assembly assembly = {values->shape.rank == 2 ? FROM_SCALED_FP8 : FROM_MXFP4};
    VEC_PUSH(&file->arena, assembly.parts, values);
    VEC_PUSH(&file->arena, assembly.parts, scales);
    return assembly;
}

static const StoredTensor *find_with_ending(TensorFile *file, const char *name, const char *ending) {
    return tensor_find(file, arena_format(&file->arena, "%s%s", name, ending));
}

// Without scales that fit, FP8 stays a type that tpcc does not read.
static const StoredTensor *find_matrix(TensorFile *file, const char *name) {
    const StoredTensor *values = tensor_find(file, name);
    if (!values || strcmp(values->type_name, "F8_E4M3") != 0 || values->shape.rank != 2) return values;
    const StoredTensor *scales = find_with_ending(file, name, "_scale_inv");
    Shape squares =
        SHAPE(ceil_div(values->shape.dims[0], FP8_SQUARE), ceil_div(values->shape.dims[1], FP8_SQUARE));
    return scales && scales->kind >= STORED_FLOAT && shape_equal(scales->shape, squares)
               ? assemble(file, name, values->shape, with_scales(file, values, scales))
               : values;
}

static bool is_of_bytes(const StoredTensor *tensor) {
    return tensor && tensor->kind == STORED_UINT && tensor->width == 1 && !tensor->column_major;
}

// The blocks are [experts, out, in / 32, 16], and the weight is [experts, in, out].
static const StoredTensor *find_mxfp4(TensorFile *file, const char *name) {
    const StoredTensor *blocks = find_with_ending(file, name, "_blocks"),
                       *scales = find_with_ending(file, name, "_scales");
    if (!is_of_bytes(blocks) || !is_of_bytes(scales) || scales->shape.rank != 3 ||
        !shape_equal(blocks->shape, shape_insert(scales->shape, 3, MXFP4_BLOCK / 2)))
        return NULL;
    const int64_t *sizes = scales->shape.dims;
    return assemble(file, name, SHAPE(sizes[0], sizes[2] * MXFP4_BLOCK, sizes[1]),
                    with_scales(file, blocks, scales));
}

static const StoredTensor *stack_experts(TensorFile *file, const char *name, const char *const *layers) {
    int stem = (int)(strrchr(name, '.') - name), each = layers[1] ? 2 : 1;
    Assembly stack = {STACKED};
    for (;;) {
        const char *wanted = arena_format(&file->arena, "%.*s.%d.%s.weight", stem, name,
                                          stack.parts.count / each, layers[stack.parts.count % each]);
        const StoredTensor *part = find_matrix(file, wanted);
        if (!part && stack.parts.count % each)
            file->why_unassembled = arena_format(&file->arena, "the file lacks '%s'", wanted);
        if (!part) break;
        VEC_PUSH(&file->arena, stack.parts, part);
        const StoredTensor *first = stack.parts.items[0];
        if (part->shape.rank == 2 && shape_equal(part->shape, first->shape)) continue;
        file->why_unassembled =
            arena_format(&file->arena, "'%s' is %s, and '%s' is %s", wanted, phrase_shape(part->shape).text,
                         first->name, phrase_shape(first->shape).text);
        return NULL;
    }
    if (!stack.parts.count || stack.parts.count % each) return NULL;
    Shape part = stack.parts.items[0]->shape;
    StoredTensor *whole =
        assemble(file, name, SHAPE(stack.parts.count / each, each * part.dims[0], part.dims[1]), stack);
    for (int i = 0; whole && i < stack.parts.count; i++)
        if (stack.parts.items[i]->kind == STORED_UNSUPPORTED) {
            whole->kind = STORED_UNSUPPORTED;
            whole->type_name = stack.parts.items[i]->type_name;
        }
    return whole;
}

static const StoredTensor *find_as_named(TensorFile *file, const char *name) {
    static const struct {
        const char *ending, *layers[2];
    } stacks[] = {{"experts.gate_up_proj", {"gate_proj", "up_proj"}},
                  {"experts.gate_up_proj", {"w1", "w3"}},
                  {"experts.down_proj", {"down_proj"}},
                  {"experts.down_proj", {"w2"}}};
    const StoredTensor *found = find_matrix(file, name);
    for (int i = 0; !found && i < COUNT_OF(stacks); i++)
        if (ends_with(name, stacks[i].ending)) found = stack_experts(file, name, stacks[i].layers);
    return found ? found : find_mxfp4(file, name);
}

// Mixtral's files have an older name for the module that holds its experts.
const StoredTensor *weight_find(TensorFile *file, const char *name) {
    static const char module[] = ".mlp.";
    const StoredTensor *found = find_as_named(file, name);
    const char *at = found ? NULL : strstr(name, module);
    return at ? find_as_named(file, arena_format(&file->arena, "%.*s.block_sparse_moe.%s", (int)(at - name),
                                                 name, at + strlen(module)))
              : found;
}

// Reading

// A byte has two values, the earlier in its low half, and a scale is an exponent of two.
static double mxfp4_element(const StoredTensor *tensor, int64_t row, int64_t column) {
    static const float sizes[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    enum { SIGN = 8, EXPONENT_BIAS = 127 };
    const StoredTensor *const *parts = tensor->assembly->parts.items;
    int64_t inputs = tensor->shape.dims[1],
            at = (row / inputs * tensor->shape.dims[2] + column) * inputs + row % inputs;
    int code = (unsigned char)parts[VALUES]->data[at / 2] >> at % 2 * 4,
        exponent = (unsigned char)parts[SCALES]->data[at / MXFP4_BLOCK] - EXPONENT_BIAS;
    return ldexp(code & SIGN ? -sizes[code % SIGN] : sizes[code % SIGN], exponent);
}

static double fp8_element(const StoredTensor *tensor, int64_t row, int64_t column) {
    const StoredTensor *values = tensor->assembly->parts.items[VALUES],
                       *scales = tensor->assembly->parts.items[SCALES];
    return scalar_load(E4M3, values->data, row * values->shape.dims[1] + column).f *
           tensor_number(scales, row / FP8_SQUARE * scales->shape.dims[1] + column / FP8_SQUARE);
}

bool read_assembled(const StoredTensor *tensor, int64_t first, int64_t count, DType dtype, char *to,
                    Error *error) {
    const Assembly *assembly = tensor->assembly;
    int64_t run =
        assembly->kind == STACKED ? shape_size(assembly->parts.items[0]->shape) : shape_last(tensor->shape);
    for (int64_t at = first, taken; at < first + count; at += taken, to += dtype_size(dtype, taken)) {
        int64_t number = at / run, start = at % run;
        taken = min64(run - start, first + count - at);
        if (assembly->kind == STACKED) {
            if (!tensor_read(assembly->parts.items[number], start, taken, dtype, to, error)) return false;
            continue;
        }
        for (int64_t i = 0; i < taken; i++) {
            double value =
                (assembly->kind == FROM_MXFP4 ? mxfp4_element : fp8_element)(tensor, number, start + i);
            scalar_store(dtype, to, i, (Scalar){.f = value});
        }
    }
    return true;
}

// Quantised values are read out of order, so they go all at once, after the last.
void release_assembled(const StoredTensor *tensor, int64_t first, int64_t count) {
    const Assembly *assembly = tensor->assembly;
    int64_t size = shape_size(tensor->shape), each = size / assembly->parts.count;
    for (int i = 0; i < assembly->parts.count; i++) {
        const StoredTensor *part = assembly->parts.items[i];
        int64_t start = max64(first - i * each, 0), end = min64(first + count - i * each, each);
        if (assembly->kind == STACKED && start < end) tensor_release(part, start, end - start);
        if (assembly->kind != STACKED && first + count == size)
            tensor_release(part, 0, shape_size(part->shape));
    }
}
