#include "codegen/cuda/sort.h"

enum {
    MOST_PICKED = 16,   // keys, past which sweeping a run for each is more work than sorting it
    PICKED_SPAN = 4096, // elements of such a run, which stay in L1
    NETWORK_TRIPS = 10, // the steps of a sort in shared memory take about as long as that many
};

static bool picks(Sorting s) {
    return s.kept <= MOST_PICKED && s.length > BLOCK_THREADS && s.key_bytes == sizeof(int64_t);
}

// The elements that each run stands for after that launch.
static int64_t span_after(Sorting s, int launch) {
    int64_t span = picks(s) ? PICKED_SPAN : 1;
    while (span < min64(s.length, SORTED_TOGETHER)) span *= 2;
    for (int i = 0; i < launch; i++) span *= MERGED_RUNS;
    return span;
}

// Of each row.
static int64_t keys_after(Sorting s, int launch) {
    int64_t span = span_after(s, launch);
    return s.length / span * min64(span, s.kept) + min64(s.length % span, s.kept);
}

int sorting_launches(Sorting s) {
    int last = 0;
    while (span_after(s, last) < s.length) last++;
    return last + 1;
}

int64_t sorting_offset(Sorting s, int launch) { return launch % 2 * s.rows * keys_after(s, 0); }

int64_t sorting_scratch_bytes(Sorting s, bool keeps_keys) {
    int64_t writers = sorting_launches(s) - !keeps_keys, keys = 0;
    for (int launch = 0; launch < min64(writers, 2); launch++) keys += s.rows * keys_after(s, launch);
    return keys * s.key_bytes;
}

static int64_t blocks_of(Sorting s, int launch) {
    if (launch) return s.rows * ceil_div(keys_after(s, launch - 1), BLOCK_THREADS);
    int64_t span = span_after(s, 0), runs = s.rows * ceil_div(s.length, span);
    return picks(s) ? runs : ceil_div(runs * span, SORTED_TOGETHER);
}

static int64_t round_trips(Sorting s, int launch) {
    if (!launch)
        return picks(s) ? PICKED_SPAN / BLOCK_THREADS / 4 + s.kept
                        : SORTED_TOGETHER / BLOCK_THREADS + NETWORK_TRIPS;
    int64_t trips = 1;
    for (int64_t step = min64(span_after(s, launch - 1), s.kept); step; step /= 2) trips++;
    return trips;
}

void print_sorting(Printer *p, Sorting s, int launch, KernelInfo *info) {
    int64_t read_bytes = launch ? keys_after(s, launch - 1) * s.key_bytes : s.length * s.key_bytes / 2;
    info->pieces = blocks_of(s, launch);
    info->cuda = (CudaKernel){BLOCK_THREADS, launch ? 0 : SORTED_TOGETHER * s.key_bytes};
    info->bytes = s.rows * (read_bytes + keys_after(s, launch) * s.key_bytes);
    if (launch) info->flops = 0;
    model_time(info, H100_F32);
    model_round_trips(info, round_trips(s, launch));
    print_line(p, "struct S {");
    print_line(
        p, "enum : i64 { ROWS = %" PRId64 ", LENGTH = %" PRId64 ", KEPT = %" PRId64 ", SPAN = %" PRId64 " };",
        s.rows, s.length, s.kept, span_after(s, launch));
    print_line(p, "enum : i64 { PICKS = %d, MERGES = %d, FROM = %" PRId64 ", TO = %" PRId64 " };", picks(s),
               launch > 0, sorting_offset(s, launch + 1), sorting_offset(s, launch));
    print_line(p, "};");
}
