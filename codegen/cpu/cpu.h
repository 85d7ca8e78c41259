// The parts of the CPU back end.
#pragma once

#include "codegen/backend.h"
#include "codegen/body.h"

// `sweep` prints the loop along the row around print_sweep_body. The rest of a row is printed here.
void print_row(Printer *p, void (*sweep)(Printer *, int stage));
void print_sweep_body(Printer *p, int stage);
void cpu_print(const Kernel *kernel, KernelInfo *info, Text *out);
bool cpu_build(const Strings *sources, Target target, Program *program, Error *error);
