// Instructions that steer a warp, or that all its lanes execute together.
#include <string.h>

#include "sim/fragments.h"
#include "sim/ptx.h"

static void require_full_mask(const Warp *w, const Instr *in) {
    EACH_LANE(w, lane)
    REQUIRE((uint32_t)OPERAND(w, in, in->count - 1)[lane] == UINT32_MAX,
            "only masks of the whole warp are simulated");
}

static void shuffle(Warp *w, const Instr *in) {
    uint64_t values[LANES];
    require_full_mask(w, in);
    memcpy(values, OPERAND(w, in, in->results), sizeof values);
    EACH_LANE(w, lane) {
        uint64_t other = OPERAND(w, in, in->results + 1)[lane] % LANES;
        REQUIRE((uint32_t)OPERAND(w, in, in->results + 2)[lane] == LANES - 1,
                "only shuffles across the whole warp are simulated");
        OPERAND(w, in, 0)[lane] = values[HAS(in, bfly) ? (uint64_t)lane ^ other : other];
        if (in->results > 1) OPERAND(w, in, 1)[lane] = true;
    }
}

static void ballot(Warp *w, const Instr *in) {
    uint64_t votes = 0;
    require_full_mask(w, in);
    EACH_LANE(w, lane) votes |= (OPERAND(w, in, 1)[lane] & 1) << lane;
    EACH_LANE(w, lane) OPERAND(w, in, 0)[lane] = votes;
}

static void load_matrices(Warp *w, const Instr *in) {
    uint16_t rows[LANES][8];
    REQUIRE(HAS(in, x4) && HAS(in, shared), "an unknown instruction: only ldmatrix.x4.shared is simulated");
    EACH_LANE(w, lane)
    memcpy(rows[lane],
           access_shared(w, lane, (uint32_t)(OPERAND(w, in, 4)[lane] + (uint64_t)in->offset), sizeof rows[0],
                         READ),
           sizeof rows[0]);
    EACH_LANE(w, lane) for (int i = 0; i < 4; i++) {
        Place low = place_loaded(lane, 2 * i, HAS(in, trans)),
              high = place_loaded(lane, 2 * i + 1, HAS(in, trans));
        OPERAND(w, in, i)[lane] = (uint64_t)rows[high.row][high.column] << 16 | rows[low.row][low.column];
    }
}

static void multiply_matrices(Warp *w, const Instr *in) {
    enum { RESULT = 0, A = 4, B = 8, ADDEND = 10 };
    double a[16][16], b[16][8];
    REQUIRE(in->count == 14 && in->type.bits == 32 && in->from.bits == 16,
            "an unknown instruction: only mma of halves into f32 is simulated");
    EACH_LANE(w, lane) for (int i = 0; i < 8; i++) {
        Place in_a = place_in_a(lane, i), in_b = place_in_b(lane, i);
        a[in_a.row][in_a.column] = real_value(in->from, OPERAND(w, in, A + i / 2)[lane] >> i % 2 * 16);
        if (i < 4)
            b[in_b.row][in_b.column] = real_value(in->from, OPERAND(w, in, B + i / 2)[lane] >> i % 2 * 16);
    }
    EACH_LANE(w, lane) {
        double sums[4];
        for (int i = 0; i < 4; i++) {
            Place own = place_in_sums(lane, i);
            sums[i] = real_value(in->type, OPERAND(w, in, ADDEND + i)[lane]);
            for (int k = 0; k < 16; k++) sums[i] += a[own.row][k] * b[k][own.column];
        }
        for (int i = 0; i < 4; i++) OPERAND(w, in, RESULT + i)[lane] = real_bits(in->type, sums[i]);
    }
}

const Opcode warp_opcodes[] = {
    {"bra", NULL, BIT(uni), FLOW_BRANCH},
    {"ret", NULL, 0, FLOW_EXIT},
    {"bar", NULL, BIT(sync), FLOW_BARRIER},
    {"shfl", shuffle, BIT(sync) | BIT(bfly) | BIT(idx), FLOW_TOGETHER},
    {"vote", ballot, BIT(sync) | BIT(ballot), FLOW_TOGETHER},
    {"ldmatrix", load_matrices, BIT(sync) | BIT(aligned) | BIT(m8n8) | BIT(x4) | BIT(trans) | BIT(shared),
     FLOW_TOGETHER},
    {"mma", multiply_matrices, BIT(sync) | BIT(aligned) | BIT(m16n8k16) | BIT(row) | BIT(col), FLOW_TOGETHER},
    {0},
};
