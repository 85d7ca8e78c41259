// Instructions that only compute. An approximate one gives the exact result, rounded.
#include <fenv.h>
#include <math.h>
#include <string.h>

#include "model/dtype.h"
#include "sim/ptx.h"

static inline float as_float(uint64_t bits) {
    float x;
    memcpy(&x, &(uint32_t){(uint32_t)bits}, sizeof x);
    return x;
}

static inline uint64_t float_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

double real_value(Type type, uint64_t bits) {
    double x;
    if (type.bits == 32) return as_float(bits);
    if (type.bits == 16)
        return scalar_load(type.kind == BFLOAT ? BF16 : F16, &(uint16_t){(uint16_t)bits}, 0).f;
    return *(double *)memcpy(&x, &bits, sizeof x);
}

uint64_t real_bits(Type type, double value) {
    uint64_t bits = 0;
    if (type.bits == 32) return float_bits((float)value);
    if (type.bits == 16) scalar_store(type.kind == BFLOAT ? BF16 : F16, &bits, 0, (Scalar){.f = value});
    return type.bits == 16 ? bits : *(uint64_t *)memcpy(&bits, &value, sizeof bits);
}

static inline double flushed(const Instr *in, double x) {
    return HAS(in, ftz) && fabs(x) < 0x1p-126 ? copysign(0, x) : x;
}
static inline double saturated(const Instr *in, double x) { return HAS(in, sat) ? fmin(fmax(x, 0), 1) : x; }

static void set_rounding(const Instr *in, bool on) {
    if (HAS(in, rz) || HAS(in, rm) || HAS(in, rp))
        fesetround(!on ? FE_TONEAREST : HAS(in, rz) ? FE_TOWARDZERO : HAS(in, rm) ? FE_DOWNWARD : FE_UPWARD);
}

// These define a function from an expression in a, b, c and d. Operands that the instruction lacks read SINK.
#define ON_INTEGERS(name, expression)                                                                        \
    static void name(Warp *w, const Instr *in) {                                                             \
        const Type type = in->type;                                                                          \
        EACH_LANE(w, lane) {                                                                                 \
            const uint64_t a = extended(type, OPERAND(w, in, 1)[lane]),                                      \
                           b = extended(type, OPERAND(w, in, 2)[lane]), c = OPERAND(w, in, 3)[lane],         \
                           d = OPERAND(w, in, 4)[lane];                                                      \
            (void)a, (void)b, (void)c, (void)d;                                                              \
            OPERAND(w, in, 0)[lane] = (uint64_t)(expression);                                                \
        }                                                                                                    \
    }

// A double holds the exact product of two floats, and rounding a sum, quotient or root twice does no harm.
#define ON_REALS(name, expression)                                                                           \
    static void name(Warp *w, const Instr *in) {                                                             \
        set_rounding(in, true);                                                                              \
        EACH_LANE(w, lane) {                                                                                 \
            const double a = flushed(in, real_value(in->type, OPERAND(w, in, 1)[lane])),                     \
                         b = flushed(in, real_value(in->type, OPERAND(w, in, 2)[lane])),                     \
                         c = flushed(in, real_value(in->type, OPERAND(w, in, 3)[lane]));                     \
            (void)b, (void)c;                                                                                \
            OPERAND(w, in, 0)[lane] = real_bits(in->type, saturated(in, flushed(in, expression)));           \
        }                                                                                                    \
        set_rounding(in, false);                                                                             \
    }

#define ON_NUMBERS(name, integers, reals)                                                                    \
    ON_INTEGERS(name##_integers, integers)                                                                   \
    ON_REALS(name##_reals, reals)                                                                            \
    static void name(Warp *w, const Instr *in) {                                                             \
        (in->type.kind == FLOAT ? name##_reals : name##_integers)(w, in);                                    \
    }

static inline bool less(Type type, uint64_t a, uint64_t b) {
    return type.kind == SIGNED ? (int64_t)a < (int64_t)b : a < b;
}

static inline uint64_t product(const Instr *in, uint64_t a, uint64_t b) {
    __extension__ typedef __int128 Wide;
    __extension__ typedef unsigned __int128 UnsignedWide;
    if (!HAS(in, hi)) return a * b;
    return in->type.kind == SIGNED ? (uint64_t)((Wide)(int64_t)a * (int64_t)b >> in->type.bits)
                                   : (uint64_t)((UnsignedWide)a * b >> in->type.bits);
}

static uint64_t quotient(Type type, uint64_t a, uint64_t b) {
    REQUIRE(b, "an integer division by zero");
    return type.kind != SIGNED ? a / b : (int64_t)b == -1 ? -a : (uint64_t)((int64_t)a / (int64_t)b);
}

// Adds a carry in if asked, and keeps the carry out if the instruction has .cc.
static inline uint64_t carried(Warp *w, const Instr *in, int lane, uint64_t a, uint64_t b, uint64_t carry) {
    if (!HAS(in, cc)) return a + b + carry;
    Type type = {UNSIGNED, in->type.bits};
    uint64_t sum = extended(type, a + b + carry);
    w->registers[CARRY][lane] = sum < extended(type, a) || (carry && sum == extended(type, a));
    return sum;
}

static inline uint64_t shifted_right(Type type, uint64_t a, uint32_t by) {
    return type.kind == SIGNED ? (uint64_t)((int64_t)a >> (by > 63 ? 63 : by)) : by > 63 ? 0 : a >> by;
}

static uint64_t low_ones(uint64_t count) { return count > 63 ? UINT64_MAX : (UINT64_C(1) << count) - 1; }

static uint64_t field_of(Type type, uint64_t a, uint32_t from, uint32_t length) {
    return length ? extended((Type){type.kind, (int)min64(length, 64)}, shifted_right(type, a, from)) : 0;
}

static uint64_t with_field(uint64_t field, uint64_t base, uint32_t from, uint32_t length) {
    return from > 63 ? base : (base & ~(low_ones(length) << from)) | (field & low_ones(length)) << from;
}

static uint64_t funnel(const Instr *in, uint64_t low, uint64_t high, uint32_t by) {
    by = HAS(in, wrap) ? by % 32 : (uint32_t)min64(by, 32);
    return HAS(in, l) ? (high << 32 | low) << by >> 32 : (high << 32 | low) >> by;
}

static uint64_t permuted(uint64_t bytes, uint64_t selectors) {
    uint64_t result = 0;
    for (int i = 0; i < 4; i++, selectors >>= 4) {
        uint64_t byte = bytes >> (selectors & 7) * 8 & 0xff;
        result |= (selectors & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
    }
    return result;
}

static uint64_t reversed(Type type, uint64_t a) {
    uint64_t result = 0;
    for (int i = 0; i < type.bits; i++) result = result << 1 | (a >> i & 1);
    return result;
}

static int leading_zeros(Type type, uint64_t a) {
    return a ? __builtin_clzll(a) - (64 - type.bits) : type.bits;
}

static int highest_bit(const Instr *in, uint64_t a) {
    REQUIRE(in->type.kind == UNSIGNED, "an unknown instruction: bfind on a signed value");
    return !a                  ? -1
           : HAS(in, shiftamt) ? leading_zeros(in->type, a)
                               : in->type.bits - 1 - leading_zeros(in->type, a);
}

static uint64_t dot_of_two(const Instr *in, uint64_t a, uint64_t b) {
    Type half = {in->type.kind, 16}, byte = {in->from.kind, 8};
    b >>= HAS(in, hi) ? 16 : 0;
    return extended(half, a) * extended(byte, b) + extended(half, a >> 16) * extended(byte, b >> 8);
}

static bool compares(const Instr *in, bool below, bool equal, bool unordered) {
    const uint64_t if_below = BIT(lt) | BIT(le) | BIT(ne) | BIT(ltu) | BIT(leu) | BIT(neu) | BIT(num),
                   if_equal = BIT(eq) | BIT(le) | BIT(ge) | BIT(equ) | BIT(leu) | BIT(geu) | BIT(num),
                   if_above = BIT(gt) | BIT(ge) | BIT(ne) | BIT(gtu) | BIT(geu) | BIT(neu) | BIT(num),
                   if_unordered = BIT(equ) | BIT(neu) | BIT(ltu) | BIT(leu) | BIT(gtu) | BIT(geu) | BIT(nan);
    return in->modifiers & (unordered ? if_unordered : below ? if_below : equal ? if_equal : if_above);
}

static inline bool comparison(const Instr *in, uint64_t a, uint64_t b) {
    if (in->type.kind != FLOAT) return compares(in, less(in->type, a, b), a == b, false);
    double x = flushed(in, real_value(in->type, a)), y = flushed(in, real_value(in->type, b));
    return compares(in, x < y, x == y, isunordered(x, y));
}

static double extreme(const Instr *in, double a, double b, double chosen) {
    return HAS(in, NaN) && isunordered(a, b) ? NAN : chosen;
}

ON_NUMBERS(add, carried(w, in, lane, a, b, 0), a + b)
ON_NUMBERS(subtract, a - b, a - b)
ON_NUMBERS(multiply, product(in, a, b), a *b)
ON_NUMBERS(multiply_add, carried(w, in, lane, product(in, a, b), c, 0),
           in->type.bits == 32 ? fmaf((float)a, (float)b, (float)c) : fma(a, b, c))
ON_NUMBERS(divide, quotient(type, a, b), HAS(in, approx) && fabs(b) > 0x1p126 ? a * copysign(0, b) : a / b)
ON_NUMBERS(negate, -a, -a)
ON_NUMBERS(absolute, (int64_t)a < 0 ? -a : a, fabs(a))
ON_NUMBERS(minimum, less(type, a, b) ? a : b, extreme(in, a, b, fmin(a, b)))
ON_NUMBERS(maximum, less(type, a, b) ? b : a, extreme(in, a, b, fmax(a, b)))
ON_INTEGERS(add_with_carry, carried(w, in, lane, a, b, w->registers[CARRY][lane]))
ON_INTEGERS(multiply_add_with_carry, carried(w, in, lane, product(in, a, b), c, w->registers[CARRY][lane]))
ON_INTEGERS(modulo, a - quotient(type, a, b) * b)
ON_INTEGERS(both, a &b)
ON_INTEGERS(either, a | b)
ON_INTEGERS(one_of, a ^ b)
ON_INTEGERS(invert, ~a)
ON_INTEGERS(shift_left, (uint32_t)OPERAND(w, in, 2)[lane] > 63 ? 0 : a << (uint32_t)OPERAND(w, in, 2)[lane])
ON_INTEGERS(shift_right, shifted_right(type, a, (uint32_t)OPERAND(w, in, 2)[lane]))
ON_INTEGERS(shift_both, funnel(in, a, b, (uint32_t)c))
ON_INTEGERS(extract, field_of(type, a, b & 0xff, c & 0xff))
ON_INTEGERS(insert, with_field(a, b, c & 0xff, d & 0xff))
ON_INTEGERS(permute, permuted(b << 32 | a, c))
ON_INTEGERS(reverse, reversed(type, a))
ON_INTEGERS(count_zeros, leading_zeros(type, a))
ON_INTEGERS(find_bit, highest_bit(in, a))
ON_INTEGERS(dot_product, dot_of_two(in, a, b) + c)
ON_INTEGERS(choose, c & 1 ? a : b)
ON_INTEGERS(compare_one, comparison(in, a, b))
ON_REALS(reciprocal, 1 / a)
ON_REALS(root, sqrt(a))
ON_REALS(inverse_root, 1 / sqrt(a))
ON_REALS(power_of_two, exp2(a))
ON_REALS(logarithm, log2(a))
ON_REALS(with_sign, copysign(b, a))

static void compare(Warp *w, const Instr *in) {
    REQUIRE(in->count == 3, "an unknown instruction: setp with two results");
    compare_one(w, in);
}

// Packs or unpacks, if one side is a vector.
static void move(Warp *w, const Instr *in) {
    int parts = in->count - 1, bits = in->type.bits / parts;
    EACH_LANE(w, lane) {
        uint64_t whole = in->results > 1 ? OPERAND(w, in, parts)[lane] : 0;
        for (int i = 0; i < parts; i++) {
            if (in->results > 1)
                OPERAND(w, in, i)[lane] = whole >> i * bits;
            else
                whole |= (OPERAND(w, in, i + 1)[lane] & low_ones((uint64_t)bits)) << i * bits;
        }
        if (in->results == 1) OPERAND(w, in, 0)[lane] = whole;
    }
}

static uint64_t clamped_integer(Type type, double x) {
    double limit = ldexp(1, type.bits - (type.kind == SIGNED));
    if (isnan(x)) return 0;
    if (x >= limit) return low_ones((uint64_t)(type.bits - (type.kind == SIGNED)));
    return type.kind == SIGNED ? (uint64_t)(int64_t)fmax(x, -limit) : (uint64_t)fmax(x, 0);
}

static uint64_t converted(const Instr *in, uint64_t bits) {
    if (in->from.kind < FLOAT) {
        uint64_t whole = extended(in->from, bits);
        if (in->type.kind < FLOAT) return extended(in->type, whole);
        long double exact = in->from.kind == SIGNED ? (long double)(int64_t)whole : (long double)whole;
        return real_bits(in->type, in->type.bits == 32 ? (float)exact : (double)exact);
    }
    double x = flushed(in, real_value(in->from, bits));
    if (in->type.kind >= FP8_E4M3) return to_fp8(fp8_format(in->type.kind == FP8_E4M3 ? E4M3 : E5M2), x);
    x = HAS(in, rni)   ? nearbyint(x)
        : HAS(in, rzi) ? trunc(x)
        : HAS(in, rmi) ? floor(x)
        : HAS(in, rpi) ? ceil(x)
                       : x;
    return in->type.kind < FLOAT ? clamped_integer(in->type, x) : real_bits(in->type, saturated(in, x));
}

// Of a pair, the first operand becomes the upper half.
static void convert(Warp *w, const Instr *in) {
    set_rounding(in, true);
    EACH_LANE(w, lane) {
        uint64_t first = converted(in, OPERAND(w, in, 1)[lane]);
        OPERAND(w, in, 0)
        [lane] = in->type.pair ? first << in->type.bits | converted(in, OPERAND(w, in, 2)[lane]) : first;
    }
    set_rounding(in, false);
}

#define ROUNDING (BIT(rn) | BIT(rz) | BIT(rm) | BIT(rp) | BIT(ftz))
#define HALVES (BIT(lo) | BIT(hi) | BIT(wide))

const Opcode arithmetic_opcodes[] = {
    {"add", add, ROUNDING | BIT(cc)},
    {"addc", add_with_carry, BIT(cc)},
    {"sub", subtract, ROUNDING},
    {"mul", multiply, ROUNDING | HALVES},
    {"mad", multiply_add, HALVES | BIT(cc)},
    {"madc", multiply_add_with_carry, HALVES | BIT(cc)},
    {"fma", multiply_add, ROUNDING},
    {"div", divide, ROUNDING | BIT(approx) | BIT(full)},
    {"rem", modulo},
    {"neg", negate, BIT(ftz)},
    {"abs", absolute, BIT(ftz)},
    {"min", minimum, BIT(ftz) | BIT(NaN)},
    {"max", maximum, BIT(ftz) | BIT(NaN)},
    {"and", both},
    {"or", either},
    {"xor", one_of},
    {"not", invert},
    {"shl", shift_left},
    {"shr", shift_right},
    {"shf", shift_both, BIT(l) | BIT(r) | BIT(wrap) | BIT(clamp)},
    {"bfe", extract},
    {"bfi", insert},
    {"prmt", permute},
    {"brev", reverse},
    {"clz", count_zeros},
    {"bfind", find_bit, BIT(shiftamt)},
    {"dp2a", dot_product, BIT(lo) | BIT(hi)},
    {"selp", choose},
    {"setp", compare, (2 * BIT(nan) - BIT(eq)) | BIT(ftz)},
    {"rcp", reciprocal, ROUNDING | BIT(approx)},
    {"sqrt", root, ROUNDING | BIT(approx)},
    {"rsqrt", inverse_root, BIT(ftz) | BIT(approx)},
    {"ex2", power_of_two, BIT(ftz) | BIT(approx)},
    {"lg2", logarithm, BIT(ftz) | BIT(approx)},
    {"copysign", with_sign},
    {"mov", move},
    {"cvt", convert, ROUNDING | BIT(rni) | BIT(rzi) | BIT(rmi) | BIT(rpi) | BIT(sat) | BIT(satfinite)},
    {0},
};
