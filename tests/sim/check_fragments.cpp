// Holds the simulated device's fragment layouts against those of NVIDIA's CuTe. scripts/check-fragments runs
// it.
#include <cstdio>

#include <cute/tensor.hpp>

#include "fragments.h"

static int checked, wrong;

static void expect(const char *what, int lane, int i, int ours, int theirs) {
    checked++;
    if (ours == theirs) return;
    wrong++;
    std::printf("%s: element %d of lane %d is at %d, but at %d in CuTe\n", what, i, lane, ours, theirs);
}

// CuTe counts down the columns of A and of the sums, and along the rows of B.
template <typename Instruction> static void check_mma() {
    using Traits = cute::MMA_Traits<Instruction>;
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < 8; i++) {
            const Place a = place_in_a(lane, i), b = place_in_b(lane, i % 4),
                        sum = place_in_sums(lane, i % 4);
            expect("A", lane, i, a.column * 16 + a.row, typename Traits::ALayout{}(lane, i));
            expect("B", lane, i, b.row * 8 + b.column, typename Traits::BLayout{}(lane, i % 4));
            expect("sums", lane, i, sum.column * 16 + sum.row, typename Traits::CLayout{}(lane, i % 4));
        }
}

// Its layouts are in bits: of what each lane points to, and of what each receives.
template <typename Instruction> static void check_ldmatrix(int transposed) {
    using Traits = cute::Copy_Traits<Instruction>;
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < 8; i++) {
            const Place from = place_loaded(lane, i, transposed);
            expect("ldmatrix", lane, i, typename Traits::SrcLayout{}(from.row, 16 * from.column),
                   typename Traits::DstLayout{}(lane, 16 * i));
        }
}

int main() {
    check_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>();
    check_mma<cute::SM80_16x8x16_F32F16F16F32_TN>();
    check_ldmatrix<cute::SM75_U32x4_LDSM_N>(0);
    check_ldmatrix<cute::SM75_U16x8_LDSM_T>(1);
    std::printf("%d of %d places agree with CuTe\n", checked - wrong, checked);
    return wrong != 0;
}
