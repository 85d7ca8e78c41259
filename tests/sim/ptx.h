// PTX, parsed for the interpreter. It runs a warp at a time: each instruction loops over the active lanes.
#pragma once

#include "base/map.h"
#include "sim/sim.h"

enum { LANES = 32, MOST_OPERANDS = 16, MOST_PARAM_BYTES = 4096 };

typedef enum { UNTYPED, BITS, UNSIGNED, SIGNED, FLOAT, BFLOAT, PREDICATE, FP8_E4M3, FP8_E5M2 } TypeKind;

typedef struct {
    TypeKind kind;
    int bits;
    bool pair; // two halves in one register
} Type;

// X(name): the modifiers that are simulated. Any other makes an instruction unknown.
// clang-format off
#define MODIFIERS(X) \
    X(rn) X(rz) X(rm) X(rp) X(rni) X(rzi) X(rmi) X(rpi) X(ftz) X(sat) X(satfinite) X(approx) X(full) \
    X(lo) X(hi) X(wide) X(eq) X(ne) X(lt) X(le) X(gt) X(ge) X(equ) X(neu) X(ltu) \
    X(leu) X(gtu) X(geu) X(num) X(nan) X(global) X(shared) X(local) X(param) X(nc) X(to) X(v2) \
    X(v4) X(cc) X(uni) X(shiftamt) X(l) X(r) X(wrap) X(clamp) X(NaN) X(sync) X(aligned) X(bfly) \
    X(idx) X(ballot) X(trans) X(exch) X(m8n8) X(x4) X(m16n8k16) X(row) X(col) X(async) X(cg) X(wait_all)
// clang-format on

#define AS_MODIFIER(name) MODIFIER_##name,
enum { MODIFIERS(AS_MODIFIER) MODIFIER_COUNT };
#define BIT(name) (UINT64_C(1) << MODIFIER_##name)
#define HAS(instr, name) (((instr)->modifiers & BIT(name)) != 0)

// The first registers of every function.
enum {
    SINK,
    TID,
    NTID = TID + 3,
    CTAID = NTID + 3,
    NCTAID = CTAID + 3,
    LANEID = NCTAID + 3,
    CARRY,
    FIXED_REGISTERS
};

typedef struct Warp Warp;
typedef struct Instr Instr;

typedef enum {
    FLOW_NEXT,
    FLOW_BRANCH,
    FLOW_EXIT,
    FLOW_BARRIER,
    FLOW_TOGETHER
} Flow; // the last needs the whole warp

typedef struct {
    const char *name;
    void (*run)(Warp *warp, const Instr *instr);
    uint64_t modifiers; // that it may have
    Flow flow;
} Opcode;

// Each list ends with a zeroed entry.
extern const Opcode arithmetic_opcodes[], transfer_opcodes[], warp_opcodes[];

struct Instr {
    const Opcode *opcode;
    uint64_t modifiers;
    Type type, from; // the first and the second that it names
    int guard;       // a predicate, or SINK for none
    bool negated;
    int count, results,
        operands[MOST_OPERANDS]; // registers; constants have theirs too, and vectors are flattened
    int64_t offset;              // of an address
    int target;
    const char *text; // up to its semicolon
};

typedef struct {
    int offset, bytes;
} Param;

typedef struct {
    int number;
    uint64_t value;
} Constant;

struct CUfunc_st {
    const char *name;
    VEC(Param) params;
    VEC(Instr) code;
    VEC(Constant) constants;
    int registers, most_threads;
    int64_t static_shared, most_dynamic_shared, local_bytes;
};

struct CUmod_st {
    Arena arena;
    Map functions;
    VEC(CUdeviceptr) globals;
};

CUmodule ptx_parse(const char *text);
void ptx_free(CUmodule module);

typedef struct {
    CUfunction function;
    unsigned blocks[3], threads[3], shared_bytes;
    char params[MOST_PARAM_BYTES];
} Grid;

void run_grid(const Grid *grid);

// Shared or local memory.
typedef struct {
    char *data;
    Shadow *shadow;
    int64_t bytes;
} Window;

typedef struct {
    int lane;
    uint32_t to;
    char data[16];
} AsyncCopy;

struct Warp {
    const Grid *grid;
    uint64_t (*registers)[LANES];
    uint32_t active, live, at_barrier;
    int first_thread, next[LANES];
    Window shared, local; // the block's; each thread has `local_bytes` of the second
    VEC(AsyncCopy) copies;
    Arena *arena;
};

// NOLINTBEGIN(bugprone-macro-parentheses): it declares the lane
#define EACH_LANE(warp, lane)                                                                                \
    for (int lane = 0; lane < LANES; lane++)                                                                 \
        if ((warp)->active >> (lane)&1)
// NOLINTEND(bugprone-macro-parentheses)
#define OPERAND(warp, instr, i) ((warp)->registers[(instr)->operands[i]])

// Registers may hold rubbish above their type's bits.
static inline uint64_t extended(Type type, uint64_t x) {
    int spare = 64 - type.bits;
    return type.kind == SIGNED ? (uint64_t)((int64_t)(x << spare) >> spare) : x << spare >> spare;
}

double real_value(Type type, uint64_t bits);
uint64_t real_bits(Type type, double value);
// Checks alignment, bounds and races, and returns the bytes.
char *access_shared(Warp *warp, int lane, uint32_t address, int bytes, Access access);
