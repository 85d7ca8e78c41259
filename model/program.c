#include "model/program.h"

#include <stdlib.h>

#include "model/signature.h"

Cursor program_next(const Program *program, Cursor at) {
    const Launch *launch = &program->launches.items[at.launch];
    if (!launch->closes) return (Cursor){.launch = at.launch + 1, .turn = at.turn};
    if (at.turn + 1 == launch->turns) return (Cursor){.launch = at.launch + 1};
    return (Cursor){.launch = at.launch + 1 - (int)launch->closes, .turn = at.turn + 1, .went_back = true};
}

int64_t program_launches_run(const Program *program) {
    int64_t count = 0;
    for (int i = 0; i < program->launches.count; i++) count += program->launches.items[i].turns;
    return count;
}

int64_t program_scratch(const Program *program) {
    enum { PAGE = 4096 };
    int64_t bytes = 0;
    for (int i = 0; i < program->kernels.count; i++)
        bytes = max64(bytes, program->kernels.items[i].scratch_bytes);
    return round_up(bytes, PAGE);
}

int64_t ports_bytes(const Port *ports, int count) {
    int64_t bytes = 0;
    for (int i = 0; i < count; i++) bytes += round_up(tensor_bytes(&ports[i].tensor), TENSOR_ALIGNMENT);
    return bytes;
}

Program *program_new(void) {
    Program *program = must_realloc(NULL, sizeof *program);
    *program = (Program){0};
    return program;
}

void program_free(Program *program) {
    if (!program) return;
    program_free(program->refresher);
    arena_free(&program->arena);
    free(program);
}

static int64_t row_size(const Port *input) {
    return shape_span(input->tensor.shape, 1, input->tensor.shape.rank);
}

int64_t port_run(const Port *input) {
    return input->rows.batch ? input->rows.run * row_size(input) : shape_size(input->tensor.shape);
}

int64_t port_place(const Port *input, int64_t at) {
    return row_in_batch(input->rows, at / row_size(input)) * row_size(input);
}
