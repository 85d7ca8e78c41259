#include "runtime/program.h"

#include <stdlib.h>

Program *program_new(void) {
    Program *program = must_realloc(NULL, sizeof *program);
    *program = (Program){0};
    return program;
}

void program_free(Program *program) {
    if (program) arena_free(&program->arena);
    free(program);
}
