// What code is generated for.
#pragma once

#include "base/error.h"
#include "base/text.h"

// An instruction set for the CPU back end.
typedef struct {
    const char *name, *needs;
    const char *const *flags; // for the C compiler, NULL-terminated
    bool (*supported)(void);
    bool (*gains)(void);   // optional: unless this processor does, "cpu" passes over the kind
    bool multiplies_pairs; // of bf16, in one instruction
    bool multiplies_tiles; // of bf16, on a matrix unit
    bool multiplies_bytes; // in fours
} CpuKind;

typedef enum { TARGET_CPU, TARGET_CUDA, TARGET_KINDS } TargetKind;

// How a kind of target differs, for the passes and for reports. Some of these fix the order of sums, so none
// depends on the machine.
typedef struct {
    bool multiplies_by_library; // so nothing fuses into a product but that library's epilogues
    bool batches_launches;      // which cost enough that light kernels should share one
    bool has_tf32;
    bool joins_lose_nan;         // a maximum or minimum over ranks passes over it, as NCCL's do
    bool is_accelerator;         // it has memory and threads of its own, and its times are modelled
    int most_chunks;             // of logits
    int most_column_blocks;      // of rows, in a sum down columns
    int link_bytes_a_nanosecond; // between ranks, for a modelled timeline
} TargetTraits;

extern const TargetTraits target_traits[TARGET_KINDS];
extern const char *const target_kind_names[]; // NULL-terminated

typedef struct {
    TargetKind kind;
    const CpuKind *cpu; // NULL for CUDA
    int sm;             // 90 for sm_90
} Target;

enum { FIRST_SM_WITH_FP8 = 89 };
static inline bool multiplies_fp8(Target target) {
    return target.kind == TARGET_CUDA && target.sm >= FIRST_SM_WITH_FP8;
}

// Takes "cpu", "cpu:NAME" or "cuda:sm_NN"; NULL means this processor.
MUST_USE bool target_parse(const char *text, Target *target, Error *error);
Phrase target_name(Target target);
