#include "model/target.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const char *const target_kind_names[] = {[TARGET_CPU] = "cpu", [TARGET_CUDA] = "cuda", NULL};

const TargetTraits target_traits[TARGET_KINDS] = {
    [TARGET_CPU] = {.most_chunks = 8, .most_column_blocks = 128, .link_bytes_a_nanosecond = 5},
    [TARGET_CUDA] = {.multiplies_by_library = true,
                     .batches_launches = true,
                     .has_tf32 = true,
                     .is_accelerator = true,
                     .joins_lose_nan = true,
                     .most_chunks = 4,
                     .most_column_blocks = 256, // two for each multiprocessor of a large GPU
                     .link_bytes_a_nanosecond = 400},
};

static bool always(void) { return true; }

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool has_avx2(void) {
    unsigned unused, features = 0;
    __get_cpuid(1, &unused, &unused, &features, &unused);
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && features & bit_F16C;
}

static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
}

static bool has_avx512_vnni(void) { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }

static bool has_avx512_bf16(void) {
    unsigned unused, features = 0;
    __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
    return has_avx512_vnni() && features & bit_AVX512BF16;
}

// Linux lets a process use the unit's registers only once it has asked.
static bool has_amx(void) {
    enum { AMX_BF16 = 1 << 22, AMX_TILE = 1 << 24, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned unused, features = 0;
    __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
    return has_avx512_bf16() && features & AMX_BF16 && features & AMX_TILE &&
           !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
}

// Intel's cores take as long over a pair of bf16 as over two f32, or longer.
static bool is_amd(void) { return __builtin_cpu_is("amd"); }

#define AVX512_FLAGS "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma", "-mtune=skylake-avx512"
#endif

// Best first.
static const CpuKind cpu_kinds[] = {
#ifdef __x86_64__
    {"amx", "an x86-64 processor with AMX-BF16, and AVX-512 F, DQ, BW, VL, VNNI and BF16",
     (const char *const[]){AVX512_FLAGS, "-DHAS_BYTE_DOTS", "-DHAS_PAIR_DOTS", "-DHAS_AMX", NULL}, has_amx,
     .multiplies_tiles = true, .multiplies_bytes = true},
    {"avx512-bf16", "an x86-64 processor with AVX-512 F, DQ, BW, VL, VNNI and BF16",
     (const char *const[]){AVX512_FLAGS, "-DHAS_BYTE_DOTS", "-DHAS_PAIR_DOTS", NULL}, has_avx512_bf16,
     .gains = is_amd, .multiplies_pairs = true, .multiplies_bytes = true},
    {"avx512-vnni", "an x86-64 processor with AVX-512 F, DQ, BW, VL and VNNI",
     (const char *const[]){AVX512_FLAGS, "-DHAS_BYTE_DOTS", NULL}, has_avx512_vnni, .multiplies_bytes = true},
    {"avx512", "an x86-64 processor with AVX-512 F, DQ, BW and VL", (const char *const[]){AVX512_FLAGS, NULL},
     has_avx512, .multiplies_bytes = true},
    {"avx2", "an x86-64 processor with AVX2, FMA and F16C",
     (const char *const[]){"-mavx2", "-mfma", "-mtune=skylake", NULL}, has_avx2, .multiplies_bytes = true},
    {"sse2", "an x86-64 processor", (const char *const[]){NULL}, always},
#elif defined(__aarch64__)
    {"neon", "a 64-bit Arm processor", (const char *const[]){NULL}, always},
#else
    {"generic", "this kind of processor", (const char *const[]){NULL}, always},
#endif
    // For tests: the packing and tiles of amx, and of avx512-bf16, over an emulation of their instructions.
    {"emulated-amx", "this kind of processor", (const char *const[]){NULL}, always, .multiplies_tiles = true},
    {"emulated", "this kind of processor", (const char *const[]){NULL}, always, .multiplies_pairs = true,
     .multiplies_bytes = true},
};

static bool suits_host(const CpuKind *kind) { return kind->supported() && (!kind->gains || kind->gains()); }

static bool parse_cuda(const char *text, Target *target, Error *error) {
    char *end = NULL;
    long sm = starts_with(text, "cuda:sm_") ? strtol(text + strlen("cuda:sm_"), &end, 10) : 0;
    if (!end || *end || sm < 80 || sm > 999)
        return FAIL(error, "'%s' is not a CUDA target: write cuda, or cuda:sm_80 or a later architecture",
                    text);
    *target = (Target){.kind = TARGET_CUDA, .sm = (int)sm};
    return true;
}

bool target_parse(const char *text, Target *target, Error *error) {
    *target = (Target){0};
    if (text && starts_with(text, "cuda")) return parse_cuda(text, target, error);
    bool host = !text || !strcmp(text, "cpu");
    for (int i = 0; i < COUNT_OF(cpu_kinds); i++) {
        target->cpu = &cpu_kinds[i];
        if (host ? suits_host(target->cpu) : !strcmp(text, target_name(*target).text)) return true;
    }
    error_set(error, STATUS_BAD_INPUT, "unknown target '%s'; this build has cpu,", text);
    for (int i = 0; i < COUNT_OF(cpu_kinds); i++) error_append(error, " cpu:%s,", cpu_kinds[i].name);
    error_append(error, " cuda and cuda:sm_NN");
    return false;
}

Phrase target_name(Target target) {
    Phrase name;
    if (target.kind == TARGET_CPU)
        snprintf(name.text, sizeof name.text, "cpu:%s", target.cpu->name);
    else
        snprintf(name.text, sizeof name.text, "cuda:sm_%d", target.sm);
    return name;
}
