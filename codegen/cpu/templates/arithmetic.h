// The exact pointwise ops, reductions across lanes, index checks and random numbers.
#pragma once

#include "vector.h"

#define AS_MASK(x) __builtin_convertvector(x, vbool)

#define NUMBER_OPS(t)                                                                                        \
    INLINE v##t add_##t(v##t x, v##t y) { return x + y; }                                                    \
    INLINE v##t sub_##t(v##t x, v##t y) { return x - y; }                                                    \
    INLINE v##t mul_##t(v##t x, v##t y) { return x * y; }                                                    \
    INLINE v##t neg_##t(v##t x) { return -x; }                                                               \
    INLINE vbool eq_##t(v##t x, v##t y) { return AS_MASK(x == y); }                                          \
    INLINE vbool ne_##t(v##t x, v##t y) { return AS_MASK(x != y); }                                          \
    INLINE vbool lt_##t(v##t x, v##t y) { return AS_MASK(x < y); }                                           \
    INLINE vbool le_##t(v##t x, v##t y) { return AS_MASK(x <= y); }                                          \
    INLINE vbool bool_from_##t(v##t x) { return AS_MASK(x != 0); }                                           \
    INLINE v##t t##_from_bool(vbool x) { return __builtin_convertvector(x & 1, v##t); }

NUMBER_OPS(f32)
NUMBER_OPS(i32)
NUMBER_OPS(i64)

#define f32_from_i32(x) __builtin_convertvector(x, vf32)
#define f32_from_i64(x) __builtin_convertvector(x, vf32)
#define i32_from_f32(x) __builtin_convertvector(x, vi32)
#define i32_from_i64(x) __builtin_convertvector(x, vi32)
#define i64_from_f32(x) __builtin_convertvector(x, vi64)
#define i64_from_i32(x) __builtin_convertvector(x, vi64)

INLINE vbool logical_and_bool(vbool x, vbool y) { return x & y; }
INLINE vbool logical_or_bool(vbool x, vbool y) { return x | y; }
INLINE vbool logical_not_bool(vbool x) { return ~x; }

INLINE vf32 div_f32(vf32 x, vf32 y) { return x / y; }
INLINE vf32 abs_f32(vf32 x) { return (vf32)((vu32)x & 0x7fffffff); }
// All ones is a NaN, so or-ing in the mask passes on a NaN in y. One in x comes through by itself.
INLINE vf32 maximum_f32(vf32 x, vf32 y) { return (vf32)((vi32)max_or_second(y, x) | nan_lanes(y)); }
INLINE vf32 minimum_f32(vf32 x, vf32 y) { return (vf32)((vi32)min_or_second(y, x) | nan_lanes(y)); }

INLINE vf32 fmod_f32(vf32 x, vf32 y) {
    for (int i = 0; i < LANES; i++) x[i] = __builtin_fmodf(x[i], y[i]);
    return x;
}

static __attribute__((cold, noinline, unused)) void raise_fault(Fault *fault, int position, i64 value) {
    if (!__atomic_exchange_n(&fault->raised, 1, __ATOMIC_RELAXED)) *fault = (Fault){1, position, value};
}

INLINE i64 integer_power(i64 base, i64 exponent) {
    if (exponent < 0 && base != 1 && base != -1) return 0;
    i64 result = 1;
    for (u64 bits = exponent; bits; bits >>= 1, base *= base)
        if (bits & 1) result *= base;
    return result;
}

#define INTEGER_OPS(t)                                                                                       \
    INLINE v##t maximum_##t(v##t x, v##t y) { return where_##t(lt_##t(x, y), y, x); }                        \
    INLINE v##t minimum_##t(v##t x, v##t y) { return where_##t(lt_##t(y, x), y, x); }                        \
    INLINE v##t abs_##t(v##t x) { return maximum_##t(x, -x); }                                               \
    INLINE v##t pow_##t(v##t x, v##t y) {                                                                    \
        for (int i = 0; i < LANES; i++) x[i] = integer_power(x[i], y[i]);                                    \
        return x;                                                                                            \
    }                                                                                                        \
    INLINE v##t bitwise_and_##t(v##t x, v##t y) { return x & y; }                                            \
    /* Dividing by 0, or the lowest integer by -1, would trap. */                                            \
    INLINE v##t quotient_##t(v##t x, v##t y) {                                                               \
        vbool is_plain = lt_##t(y, splat_##t(-1)) | lt_##t(splat_##t(0), y);                                 \
        return where_##t(is_plain, x / where_##t(is_plain, y, splat_##t(1)), x * y);                         \
    }                                                                                                        \
    INLINE v##t fmod_##t(v##t x, v##t y) {                                                                   \
        return where_##t(bool_from_##t(y), x - quotient_##t(x, y) * y, y);                                   \
    }                                                                                                        \
    INLINE vi32 check_index_##t(Fault *fault, vi32 position, v##t id, int bound, i64 lanes) {                \
        vbool inside = le_##t(splat_##t(0), id) & lt_##t(id, splat_##t(bound));                              \
        if (any_lane(~inside))                                                                               \
            for (int i = 0; i < (lanes == ONCE ? 1 : lanes); i++)                                            \
                if (!inside[i]) raise_fault(fault, position[i], id[i]);                                      \
        return __builtin_convertvector(id, vi32) & inside;                                                   \
    }

INTEGER_OPS(i32)
INTEGER_OPS(i64)

#define ACCUMULATE(op, t, total, x, lanes)                                                                   \
    ((lanes) == LANES ? op##_##t(total, x) : where_##t(lanes_in_use(lanes), op##_##t(total, x), total))

// Adds `recent` to `total`, and returns what that addition rounded away.
INLINE vf32 set_aside(vf32 *total, vf32 recent) {
    const vf32 before = *total;
    *total += recent;
    return where_f32(abs_f32(*total) < INFINITE, recent - (*total - before), splat_f32(0));
}

// A running sum in two parts: `high` is the sum rounded, and `low` is what that rounding dropped.
typedef struct {
    vf32 high, low;
} RunningSum;

// decay * sum + x. An infinity or a NaN stays as it is, with no low part.
INLINE RunningSum advance_sum(RunningSum sum, vf32 decay, vf32 x) {
    const vf32 carried = sum.high * decay, rough = carried + x, part_of_x = rough - carried;
    const vf32 dropped = (carried - (rough - part_of_x)) + (x - part_of_x) + sum.low * decay;
    const vf32 low = where_f32(abs_f32(dropped) < INFINITE, dropped, splat_f32(0)), high = rough + low;
    return (RunningSum){high, where_f32(abs_f32(high) < INFINITE, low - (high - rough), splat_f32(0))};
}

// A butterfly, after which every lane holds the result.
#define PARTNER(lane, distance) (((lane) ^ (distance)) % LANES)
#define ACROSS(op, t)                                                                                        \
    INLINE v##t across_##op##_##t(v##t x) {                                                                  \
        if (LANES > 8) x = op##_##t(x, SHUFFLE(x, x, PARTNER, 8));                                           \
        if (LANES > 4) x = op##_##t(x, SHUFFLE(x, x, PARTNER, 4));                                           \
        x = op##_##t(x, SHUFFLE(x, x, PARTNER, 2));                                                          \
        return op##_##t(x, SHUFFLE(x, x, PARTNER, 1));                                                       \
    }
#define REDUCTIONS(t) ACROSS(add, t) ACROSS(maximum, t) ACROSS(minimum, t)

REDUCTIONS(f32)
REDUCTIONS(i32)
REDUCTIONS(i64)

INLINE vu32 mix32(vu32 x) {
    x = (x ^ (x >> 16)) * 0x85ebca6bU;
    x = (x ^ (x >> 13)) * 0xc2b2ae35U;
    return x ^ (x >> 16);
}

// As in ir/ops/dropout.c.
INLINE vf32 random_uniform(vi32 key, vi32 low, vi32 high) {
    return f32_from_i32(
               (vi32)(mix32(mix32((vu32)low + (vu32)key) ^ ((vu32)key + (vu32)high * 0x9e3779b9U)) >> 8)) *
           0x1p-24f;
}

INLINE vf32 random_i32(vi32 key, vi32 position) { return random_uniform(key, position, splat_i32(0)); }
INLINE vf32 random_i64(vi32 key, vi64 position) {
    return random_uniform(key, i32_from_i64(position), i32_from_i64(position >> 32));
}
