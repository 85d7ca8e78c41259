// What a target provides: a loop skeleton around the shared body, and a compiler.
#pragma once

#include "codegen/kernel.h"
#include "model/program.h"
#include "model/target.h"

// Stands for the kernel's symbol in printed source, so that equal kernels print equal text.
#define SYMBOL_MARK "@"

typedef struct {
    // Prints the kernel, and fills in how to launch it.
    void (*print)(const Kernel *kernel, KernelInfo *info, Text *out);
    // Compiles the printed kernels into the program's image, through the cache.
    bool (*build)(const Strings *sources, Target target, Program *program, Error *error);
    // Optional. Fits a kernel to the target, and returns how many launches it takes.
    int (*adapt)(Kernel *kernel, Arena *arena);
    // Optional. Prints loops that share a launch, and leaves them in the order of their arguments.
    void (*print_batch)(Kernel **kernels, int count, KernelInfo *info, Text *out);
} Backend;

extern const Backend cpu_backend, cuda_backend;
