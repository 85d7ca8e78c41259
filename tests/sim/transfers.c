// Instructions that touch memory.
#include <string.h>

#include "sim/ptx.h"

// Where shared and local memory appear among generic addresses.
#define SHARED_WINDOW (UINT64_C(1) << 32)
#define LOCAL_WINDOW (UINT64_C(2) << 32)

static void require_aligned(uint64_t address, int bytes) {
    REQUIRE(address % (uint64_t)bytes == 0, "a misaligned access: %d bytes at an address that ends in %#x",
            bytes, (unsigned)(address & 0xff));
}

char *access_shared(Warp *w, int lane, uint32_t address, int bytes, Access access) {
    require_aligned(address, bytes);
    REQUIRE((int64_t)address + bytes <= w->shared.bytes,
            "an access outside shared memory: at %" PRIu32 " of %" PRId64, address, w->shared.bytes);
    check_shadow(w->shared.shadow + address, bytes, access, w->first_thread + lane, intervals.block,
                 "shared");
    return w->shared.data + address;
}

static char *access_local(Warp *w, int lane, uint32_t address, int bytes, Access access) {
    int64_t each = w->grid->function->local_bytes, at = (w->first_thread + lane) * each + address;
    REQUIRE((int64_t)address + bytes <= each, "an access outside local memory");
    check_shadow(w->local.shadow + at, bytes, access, 0, intervals.block, "local");
    return w->local.data + at;
}

static char *access(Warp *w, const Instr *in, int lane, int operand, int bytes, Access kind) {
    uint64_t address = OPERAND(w, in, operand)[lane] + (uint64_t)in->offset,
             window = HAS(in, global) ? 0 : address >> 32 << 32;
    require_aligned(address, bytes);
    if (HAS(in, param)) return (char *)w->grid->params + address % MOST_PARAM_BYTES;
    if (HAS(in, shared) || (!HAS(in, local) && window == SHARED_WINDOW))
        return access_shared(w, lane, (uint32_t)address, bytes, kind);
    if (HAS(in, local) || window == LOCAL_WINDOW)
        return access_local(w, lane, (uint32_t)address, bytes, kind);
    return access_global(address, bytes, kind, w->first_thread + lane);
}

static void load(Warp *w, const Instr *in) {
    int width = in->type.bits / 8;
    EACH_LANE(w, lane) {
        const char *from = access(w, in, lane, in->results, width * in->results, READ);
        for (int i = 0; i < in->results; i++, from += width) {
            uint64_t value = 0;
            memcpy(&value, from, (size_t)width);
            OPERAND(w, in, i)[lane] = width == 8 ? with_provenance(value) : extended(in->type, value);
        }
    }
}

static void store(Warp *w, const Instr *in) {
    int width = in->type.bits / 8;
    EACH_LANE(w, lane) {
        char *to = access(w, in, lane, 0, width * (in->count - 1), WRITE);
        for (int i = 1; i < in->count; i++, to += width) memcpy(to, &OPERAND(w, in, i)[lane], (size_t)width);
    }
}

static void exchange(Warp *w, const Instr *in) {
    size_t width = (size_t)in->type.bits / 8;
    EACH_LANE(w, lane) {
        char *cell = access(w, in, lane, 1, (int)width, ATOMIC);
        uint64_t value = OPERAND(w, in, 2)[lane];
        memcpy(&OPERAND(w, in, 0)[lane], cell, width);
        memcpy(cell, &value, width);
    }
}

static void convert_address(Warp *w, const Instr *in) {
    uint64_t window = HAS(in, shared) ? SHARED_WINDOW : HAS(in, local) ? LOCAL_WINDOW : 0;
    EACH_LANE(w, lane) OPERAND(w, in, 0)[lane] = OPERAND(w, in, 1)[lane] + (HAS(in, to) ? -window : window);
}

// The bytes land only when this thread waits, and others may read them only after a barrier that follows.
static void finish_copies(Warp *w) {
    int left = 0;
    for (int i = 0; i < w->copies.count; i++) {
        const AsyncCopy *c = &w->copies.items[i];
        if (!(w->active >> c->lane & 1)) {
            w->copies.items[left++] = *c;
            continue;
        }
        for (size_t b = 0; b < sizeof c->data; b++)
            w->shared.shadow[c->to + b].writer &= (uint16_t)~COPY_IN_FLIGHT;
        memcpy(access_shared(w, c->lane, c->to, sizeof c->data, WRITE), c->data, sizeof c->data);
    }
    w->copies.count = left;
}

// Its operands are the destination, the source and its offset, the size, and how much of that is read.
static void copy_async(Warp *w, const Instr *in) {
    if (HAS(in, wait_all)) {
        finish_copies(w);
        return;
    }
    EACH_LANE(w, lane) {
        AsyncCopy c = {lane, (uint32_t)(OPERAND(w, in, 0)[lane] + (uint64_t)in->offset)};
        uint64_t from = OPERAND(w, in, 1)[lane] + OPERAND(w, in, 2)[lane];
        uint32_t bytes = (uint32_t)OPERAND(w, in, in->count - 1)[lane];
        REQUIRE(OPERAND(w, in, 3)[lane] == sizeof c.data && bytes <= sizeof c.data,
                "cp.async.cg copies 16 bytes");
        require_aligned(from, sizeof c.data);
        if (bytes) memcpy(c.data, access_global(from, bytes, READ, w->first_thread + lane), bytes);
        access_shared(w, lane, c.to, sizeof c.data, WRITE);
        for (size_t b = 0; b < sizeof c.data; b++) w->shared.shadow[c.to + b].writer |= COPY_IN_FLIGHT;
        VEC_PUSH(w->arena, w->copies, c);
    }
}

#define SPACES (BIT(global) | BIT(shared) | BIT(local))
#define VECTORS (BIT(v2) | BIT(v4))

const Opcode transfer_opcodes[] = {
    {"ld", load, SPACES | VECTORS | BIT(param) | BIT(nc)},
    {"st", store, SPACES | VECTORS},
    {"atom", exchange, BIT(global) | BIT(exch)},
    {"cvta", convert_address, SPACES | BIT(to)},
    {"cp", copy_async, BIT(async) | BIT(cg) | BIT(shared) | BIT(global) | BIT(wait_all)},
    {0},
};
