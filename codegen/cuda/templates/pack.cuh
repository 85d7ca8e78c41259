// Neighbouring elements that a thread moves together, up to 16 bytes in one instruction.
#pragma once

#include "scalar.cuh"

// How each type lies in memory. `Bits` is an unsigned integer of its size.
#define ELEMENT(name, value, bits, decoded, encoded)                                                         \
    struct as_##name {                                                                                       \
        typedef value Value;                                                                                 \
        typedef bits Bits;                                                                                   \
        INLINE Value decode(Bits x) { return decoded; }                                                      \
        INLINE Bits encode(Value x) { return encoded; }                                                      \
    };

ELEMENT(bool, vbool, mem_bool, x, x)
ELEMENT(i32, vi32, u32, x, x)
ELEMENT(i64, vi64, u64, x, x)
ELEMENT(f16, vf32, mem_f16, widen_f16(x), narrow_f16(x))
ELEMENT(bf16, vf32, mem_bf16, widen_bf16(x), narrow_bf16(x))
ELEMENT(f32, vf32, u32, __uint_as_float(x), __float_as_uint(x))

INLINE u32 encode_pair(as_f16, float low, float high) { return pack_halves<FORMAT_f16>(low, high); }
INLINE u32 encode_pair(as_bf16, float low, float high) { return pack_halves<FORMAT_bf16>(low, high); }

template <int WORDS> struct alignas(WORDS >= 4 ? WIDEST_ACCESS : 4 * WORDS) Words { u32 at[WORDS]; };

// It stays as whole words, so that halves take half a register each. With ALIGNED, a whole pack is contiguous
// and on a boundary of its own size, or of 16 bytes.
template <typename As, int LANES> struct Pack {
    typedef typename As::Bits Bits;
    enum { WIDTH = sizeof(Bits), WORDS = (LANES * WIDTH + 3) / 4, EACH = WIDTH < 4 ? 4 / WIDTH : 1 };
    Words<WORDS> words;

    MEMBER Bits bits(int lane) const {
        if constexpr (WIDTH == 8)
            return (u64)words.at[2 * lane + 1] << 32 | words.at[2 * lane];
        else
            return (Bits)(words.at[lane / EACH] >> lane % EACH * 8 * WIDTH);
    }

    // Lanes must be set in order.
    MEMBER void set_bits(int lane, Bits x) {
        if constexpr (WIDTH == 8) {
            words.at[2 * lane] = (u32)x;
            words.at[2 * lane + 1] = (u32)(x >> 32);
        } else {
            words.at[lane / EACH] =
                (lane % EACH ? words.at[lane / EACH] : 0) | (u32)x << lane % EACH * 8 * WIDTH;
        }
    }

    MEMBER typename As::Value operator[](int lane) const { return As::decode(bits(lane)); }

    template <bool ALIGNED> MEMBER void load(const void *from, i64 stride, int lanes) {
        if (ALIGNED && lanes == LANES)
            words = *(const Words<WORDS> *)from;
        else
            UNROLLED for (int i = 0; i < LANES; i++)
                set_bits(i, i < lanes ? ((const Bits *)from)[i * stride] : 0);
    }

    template <bool ALIGNED>
    INLINE void store(void *to, i64 stride, int lanes, const typename As::Value (&x)[LANES]) {
        if (ALIGNED && lanes == LANES) {
            Pack pack;
            if constexpr (WIDTH == 2 && LANES > 1) {
                UNROLLED for (int i = 0; i < WORDS; i++) pack.words.at[i] =
                    encode_pair(As{}, x[2 * i], x[2 * i + 1]);
            } else {
                UNROLLED for (int i = 0; i < LANES; i++) pack.set_bits(i, As::encode(x[i]));
            }
            *(Words<WORDS> *)to = pack.words;
        } else {
            UNROLLED for (int i = 0; i < LANES; i++) if (i < lanes)((Bits *)to)[i * stride] =
                As::encode(x[i]);
        }
    }
};
