#include "runtime/plan.h"

#include <string.h>

#include "base/files.h"
#include "base/hash.h"

typedef struct {
    char magic[8];
    uint32_t version, checksum; // of everything after the header
} Header;

static const Header current_header = {{'T', 'P', 'C', 'C', 'P', 'L', 'A', 'N'}, PLAN_FORMAT_VERSION};

// Reads or writes, so that one description of the layout serves both. Reading past the end gives zeros.
typedef struct {
    bool reading, damaged;
    Bytes rest;
    Text written;
    Arena *arena;
} Codec;

static void code_raw(Codec *c, void *data, size_t length) {
    if (!c->reading) {
        text_append(&c->written, data, length);
    } else if (length > c->rest.length) {
        c->damaged = true;
        memset(data, 0, length);
    } else {
        memcpy(data, c->rest.data, length);
        c->rest = (Bytes){c->rest.data + length, c->rest.length - length};
    }
}

static void code_number(Codec *c, int64_t *value) { code_raw(c, value, sizeof *value); }

// Returns the value, which must be from 0 to `most`.
static int64_t code_up_to(Codec *c, int64_t value, int64_t most) {
    code_number(c, &value);
    if (!c->reading || (value >= 0 && value <= most)) return value;
    c->damaged = true;
    return 0;
}

static void code_bytes(Codec *c, Bytes *bytes) {
    bytes->length = (size_t)code_up_to(c, (int64_t)bytes->length, (int64_t)c->rest.length);
    if (c->reading) bytes->data = arena_alloc(c->arena, bytes->length + 1);
    code_raw(c, (char *)bytes->data, bytes->length);
}

static void code_string(Codec *c, const char **string) {
    Bytes bytes = {*string, c->reading ? 0 : strlen(*string)};
    code_bytes(c, &bytes);
    *string = bytes.data;
}

#define CODE_VEC(c, vec, code_item)                                                                          \
    do {                                                                                                     \
        (vec).count = (vec).capacity = (int)code_up_to(                                                      \
            c, (vec).count, min64((int64_t)((c)->rest.length / sizeof(int64_t)), INT32_MAX));                \
        if ((c)->reading) (vec).items = arena_alloc((c)->arena, (size_t)(vec).count * sizeof *(vec).items);  \
        for (int item = 0; item < (vec).count; item++) code_item(c, &(vec).items[item]);                     \
    } while (0)

static void code_shape(Codec *c, Shape *shape) {
    shape->rank = (int)code_up_to(c, shape->rank, MAX_RANK);
    for (int i = 0; i < shape->rank; i++) code_number(c, &shape->dims[i]);
}

static void code_kernel(Codec *c, KernelInfo *kernel) {
    code_string(c, &kernel->symbol);
    code_string(c, &kernel->summary);
    int64_t *numbers[] = {&kernel->pieces,       &kernel->parts_each, &kernel->scratch_bytes,
                          &kernel->flops,        &kernel->bytes,      &kernel->nanoseconds,
                          &kernel->copied_bytes, &kernel->multiplies, &kernel->streams};
    for (int i = 0; i < COUNT_OF(numbers); i++) code_number(c, numbers[i]);
    code_raw(c, &kernel->cuda, sizeof kernel->cuda);
    code_raw(c, &kernel->collective, sizeof kernel->collective);
}

static void code_address(Codec *c, Address *address) {
    address->space = (Space)code_up_to(c, address->space, SPACE_COUNT - 1);
    code_number(c, &address->offset);
    code_number(c, &address->start);
    code_number(c, &address->bytes);
    code_number(c, &address->advance);
    address->use = (Use)code_up_to(c, address->use, USE_FILL);
}

static void code_launch(Codec *c, Launch *launch) {
    code_number(c, &launch->kernel);
    code_string(c, &launch->label);
    CODE_VEC(c, launch->args, code_address);
    code_number(c, &launch->checks_end);
    code_number(c, &launch->awaits);
    code_number(c, &launch->updates);
    code_number(c, &launch->turns);
    code_number(c, &launch->closes);
}

static void code_port(Codec *c, Port *port) {
    code_string(c, &port->tensor.name);
    port->tensor.dtype = (DType)code_up_to(c, port->tensor.dtype, DTYPE_COUNT - 1);
    code_shape(c, &port->tensor.shape);
    code_number(c, &port->offset);
    code_number(c, &port->bound);
    code_raw(c, &port->rows, sizeof port->rows);
    port->role = (Role)code_up_to(c, port->role, ROLE_GRADIENT);
}

static void code_check(Codec *c, IndexCheck *check) {
    code_string(c, &check->where);
    code_number(c, &check->bound);
    code_shape(c, &check->shape);
}

static void code_one_program(Codec *c, Program **slot) {
    Arena *outer = c->arena;
    if (c->reading) *slot = program_new();
    Program *program = *slot;
    c->arena = &program->arena;
    code_string(c, &program->key);
    code_string(c, &program->target);
    program->kind = (TargetKind)code_up_to(c, program->kind, TARGET_KINDS - 1);
    code_bytes(c, &program->image);
    code_bytes(c, &program->ptx);
    code_bytes(c, &program->constants);
    CODE_VEC(c, program->kernels, code_kernel);
    CODE_VEC(c, program->launches, code_launch);
    CODE_VEC(c, program->inputs, code_port);
    CODE_VEC(c, program->results, code_port);
    CODE_VEC(c, program->checks, code_check);
    CODE_VEC(c, program->warnings, code_string);
    int64_t *numbers[] = {&program->arena_bytes,    &program->random_keys,   &program->scales_loss,
                          &program->weight_bytes,   &program->state_bytes,   &program->toolkit,
                          &program->exchange_bytes, &program->micro_batches, &program->recomputed_quarters,
                          &program->cache_bytes,    &program->copy_bytes};
    for (int i = 0; i < COUNT_OF(numbers); i++) code_number(c, numbers[i]);
    c->arena = outer;
}

static void code_program(Codec *c, Program **slot) {
    code_one_program(c, slot);
    if ((*slot)->copy_bytes) code_one_program(c, &(*slot)->refresher);
}

static void code_entry(Codec *c, PlanEntry *entry) {
    code_string(c, &entry->name);
    code_bytes(c, &entry->contents);
}

// Everything up to and including the ABI is the stable part of the format.
static void code_plan(Codec *c, Plan *plan) {
    CODE_VEC(c, plan->files, code_entry);
    CODE_VEC(c, plan->flags, code_entry);
    code_string(c, &plan->target);
    code_number(c, &plan->inference);
    const char *abi = PROGRAM_ABI;
    code_string(c, &abi);
    if (!strcmp(abi, PROGRAM_ABI)) CODE_VEC(c, plan->programs, code_program);
}

bool is_plan(Bytes file) {
    return file.length >= sizeof current_header.magic &&
           !memcmp(file.data, current_header.magic, sizeof current_header.magic);
}

bool plan_read(Plan *plan, Bytes file, const char *path, Error *error) {
    Codec c = {.reading = true, .rest = file, .arena = &plan->arena};
    Header header;
    code_raw(&c, &header, sizeof header);
    if (header.version > PLAN_FORMAT_VERSION)
        return FAIL(error, "%s has plan format %u, but this tpcc reads up to %d; use a newer tpcc", path,
                    header.version, PLAN_FORMAT_VERSION);
    c.damaged |= !header.version || header.checksum != checksum(0, c.rest.data, c.rest.length);
    if (!c.damaged) code_plan(&c, plan);
    return (!c.damaged && plan->files.count) ||
           FAIL(error, "%s is damaged or cut short; compile it again", path);
}

bool plan_write(Plan *plan, const char *path, Error *error) {
    Codec c = {0};
    Header header = current_header;
    code_raw(&c, &header, sizeof header);
    code_plan(&c, plan);
    header.checksum = checksum(0, c.written.data + sizeof header, c.written.length - sizeof header);
    memcpy(c.written.data, &header, sizeof header);
    bool ok = write_file(path, text_bytes(&c.written), error);
    text_free(&c.written);
    return ok;
}

void plan_free(Plan *plan) {
    for (int i = 0; i < plan->programs.count; i++) program_free(plan->programs.items[i]);
    arena_free(&plan->arena);
    *plan = (Plan){0};
}
