// Which element of a matrix each lane holds, in mma.sync.m16n8k16 and ldmatrix. check_fragments.cpp holds
// these against CuTe's traits. Elements count through a lane's registers, the lower half first.
#pragma once

typedef struct {
    int row, column;
} Place;

static inline Place place_at(int row, int column) {
    Place place = {row, column};
    return place;
}

// A is 16 by 16, and B is 16 by 8; both have 8 or 4 halves in a lane. The sums are 16 by 8, in 4 floats.
static inline Place place_in_a(int lane, int i) {
    return place_at(lane / 4 + i / 2 % 2 * 8, lane % 4 * 2 + i % 2 + i / 4 * 8);
}
static inline Place place_in_b(int lane, int i) {
    return place_at(lane % 4 * 2 + i % 2 + i / 2 * 8, lane / 4);
}
static inline Place place_in_sums(int lane, int i) {
    return place_at(lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2);
}

// ldmatrix.x4 reads 32 rows of 8 halves: row r from the address that lane r gives.
static inline Place place_loaded(int lane, int i, int transposed) {
    int own = lane / 4, other = lane % 4 * 2 + i % 2;
    return transposed ? place_at(i / 2 * 8 + other, own) : place_at(i / 2 * 8 + own, other);
}
