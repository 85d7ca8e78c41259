#include "model/target.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool always(void) { return true; }

#ifdef __x86_64__
#include <cpuid.h>

static bool has_avx2(void) {
    unsigned unused, features = 0;
    __get_cpuid(1, &unused, &unused, &features, &unused);
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && features & bit_F16C;
}

static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
}
#endif

// Best first.
static const CpuKind cpu_kinds[] = {
#ifdef __x86_64__
    {"avx512", "an x86-64 processor with AVX-512 F, DQ, BW and VL",
     (const char *const[]){"-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma",
                           "-mtune=skylake-avx512", NULL},
     has_avx512},
    {"avx2", "an x86-64 processor with AVX2, FMA and F16C",
     (const char *const[]){"-mavx2", "-mfma", "-mtune=skylake", NULL}, has_avx2},
    {"sse2", "an x86-64 processor", (const char *const[]){NULL}, always},
#elif defined(__aarch64__)
    {"neon", "a 64-bit Arm processor", (const char *const[]){NULL}, always},
#else
    {"generic", "this kind of processor", (const char *const[]){NULL}, always},
#endif
};

static bool parse_cuda(const char *text, Target *target, Error *error) {
    char *end = NULL;
    long sm = starts_with(text, "cuda:sm_") ? strtol(text + strlen("cuda:sm_"), &end, 10) : 0;
    if (!end || *end || sm < 80 || sm > 999)
        return FAIL(error, "'%s' is not a CUDA target: write cuda, or cuda:sm_80 or a later architecture",
                    text);
    target->sm = (int)sm;
    return true;
}

bool target_parse(const char *text, Target *target, Error *error) {
    *target = (Target){0};
    if (text && starts_with(text, "cuda")) return parse_cuda(text, target, error);
    bool host = !text || !strcmp(text, "cpu");
    for (int i = 0; i < COUNT_OF(cpu_kinds); i++) {
        target->cpu = &cpu_kinds[i];
        if (host ? target->cpu->supported() : !strcmp(text, target_name(*target).text)) return true;
    }
    error_set(error, STATUS_BAD_INPUT, "unknown target '%s'; this build has cpu,", text);
    for (int i = 0; i < COUNT_OF(cpu_kinds); i++) error_append(error, " cpu:%s,", cpu_kinds[i].name);
    error_append(error, " cuda and cuda:sm_NN");
    return false;
}

Phrase target_name(Target target) {
    Phrase name;
    if (target.cpu)
        snprintf(name.text, sizeof name.text, "cpu:%s", target.cpu->name);
    else
        snprintf(name.text, sizeof name.text, "cuda:sm_%d", target.sm);
    return name;
}
