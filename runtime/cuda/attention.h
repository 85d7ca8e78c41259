// Attention through cuDNN, wherever it proves itself on this card. tpcc's own kernels stand by for the rest.
#pragma once

#include "runtime/cuda/cudnn.h"
#include "runtime/cuda/gpu.h"

// Decides which of the program's launches the library replaces, and warns of those that it should have. It
// overwrites the arena when it checks a new problem.
MUST_USE bool attention_prepare(Gpu *gpu, Executable *executable);
// For a launch that it replaces.
MUST_USE bool attention_launch(Gpu *gpu, const Executable *executable, int index);
void attention_close(Gpu *gpu);

// Enqueues the graph on the tensors of that launch.
MUST_USE bool attention_execute(const DnnGraph *graph, const Executable *executable, int index, Error *error);
// Holds the graph against the launches from `index` on. It fills `fault` with anything that is the library's
// fault, and returns false if the GPU can no longer be used.
MUST_USE bool attention_check(Gpu *gpu, const DnnGraph *graph, const Executable *executable, int index,
                              Error *fault);
