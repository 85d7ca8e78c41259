#include "engine/machine.h"

#include <math.h>
#include <stdlib.h>

#include "engine/rates.h"
#include "model/h100.h"
#include "runtime/pages.h"

// An H100 SXM in a host of eight, with NVLink and a 400 Gb/s link for each card. The rates are those of
// NVIDIA's data sheets, less what large products and copies are assumed to lose, and the memory is less
// CUDA's libraries.
static Machine nominal_gpu(const Engine *engine) {
    Precision precision = precision_of(&engine->how);
    double peak = 1e12 * (precision.autocast ? H100_HALF : engine->how.tf32 ? H100_TF32 : H100_F32);
    return (Machine){.memory = 76 * 0x1p30,
                     .flops = 0.7 * peak,
                     .memory_bandwidth = 0.9 * 1e9 * H100_BYTES_PER_NANOSECOND,
                     .host_ranks = 8,
                     .within_host = 450e9,
                     .between_hosts = 50e9,
                     .latency = 10e-6,
                     .overlaps = true,
                     .source = "a nominal H100"};
}

// All the ranks are on this host.
static Machine nominal_cpu(const Engine *engine) {
    double ranks = mesh_size(engine->device->mesh), threads = engine->device->threads;
    return (Machine){.memory = (double)machine_memory() / ranks,
                     .flops = 100e9 * threads,
                     .memory_bandwidth = 10e9 * threads,
                     .host_ranks = ranks,
                     .within_host = 4e9,
                     .between_hosts = 1e9,
                     .latency = 10e-6,
                     .source = "a nominal processor"};
}

// The least time of one way, between the first rank and `other`.
static bool time_message(Ranks *ranks, int rank, int other, int64_t bytes, double *seconds, Error *error) {
    enum { TRIPS = 3 };
    char *data = memset(must_realloc(NULL, (size_t)bytes), 1, (size_t)bytes);
    bool ok = true;
    *seconds = INFINITY;
    for (int trip = 0; ok && trip < TRIPS && (!rank || rank == other); trip++) {
        double start = seconds_now();
        ok = rank ? ranks_receive(ranks, 0, data, bytes, error) && ranks_send(ranks, 0, data, bytes, error)
                  : ranks_send(ranks, other, data, bytes, error) &&
                        ranks_receive(ranks, other, data, bytes, error);
        *seconds = fmin(*seconds, (seconds_now() - start) / 2);
    }
    free(data);
    return ok;
}

// In a collective a rank sends and receives at once, and copies besides, so it gets about half of one
// message's rate.
static bool measure_link(const Device *device, int other, double *bandwidth, double *latency, Error *error) {
    enum { LONG_MESSAGE = 4 << 20 };
    double brief, longer;
    if (!time_message(device->ranks, device->mesh.rank, other, 1, &brief, error) ||
        !time_message(device->ranks, device->mesh.rank, other, LONG_MESSAGE, &longer, error))
        return false;
    *bandwidth = LONG_MESSAGE / longer / 2;
    *latency = fmax(*latency, brief);
    return true;
}

// MPI does not carry a GPU's collectives, so those links stay nominal.
static bool measure(const Engine *engine, Machine *machine, Error *error) {
    Device *device = engine->device;
    int64_t host_ranks = max64(find_task().local_size, 1), room = 0;
    if (!ranks_broadcast(device->ranks, &host_ranks, sizeof host_ranks, error)) return false;
    Ceilings rates = measure_plain_rates(engine, error);
    if (!all_ranks_succeed(device->ranks, !error->status && device->kind->room(device, &room, error), error))
        return false;
    machine->flops = rates.flops;
    machine->memory_bandwidth = rates.bytes;
    machine->memory = (double)room;
    machine->host_ranks = (double)host_ranks;
    machine->source = machine->overlaps ? "this machine, with an H100's nominal links" : "this machine";
    if (machine->overlaps) return true;
    return (host_ranks < 2 || measure_link(device, 1, &machine->within_host, &machine->latency, error)) &&
           (host_ranks >= mesh_size(device->mesh) ||
            measure_link(device, (int)host_ranks, &machine->between_hosts, &machine->latency, error));
}

static bool take_description(const Json *file, Machine *machine, Error *error) {
    static const char *const keys[] = {"memory",      "flops",         "memory_bandwidth", "host_ranks",
                                       "within_host", "between_hosts", "latency",          NULL};
    double *figures[] = {&machine->memory,     &machine->flops,       &machine->memory_bandwidth,
                         &machine->host_ranks, &machine->within_host, &machine->between_hosts,
                         &machine->latency};
    if (!json_expect(file, JSON_OBJECT, "a machine", error) ||
        !json_expect_keys(file, keys, "a machine", error))
        return false;
    for (int i = 0; i < COUNT_OF(figures); i++) {
        const Json *figure = json_get(file, keys[i]);
        if (!figure) continue;
        if (figure->kind != JSON_NUMBER || !(figure->number > 0) || isinf(figure->number))
            return FAIL_AT(error, figure->pos, "a machine's %s must be a positive number", keys[i]);
        if (figures[i] == &machine->host_ranks && figure->number != floor(figure->number))
            return FAIL_AT(error, figure->pos, "a machine's host_ranks must be a whole number");
        *figures[i] = figure->number;
    }
    machine->source = "the described machine";
    return true;
}

bool find_machine(const Engine *engine, const char *path, Machine *machine, Error *error) {
    *machine = target_traits[engine->target.kind].is_accelerator ? nominal_gpu(engine) : nominal_cpu(engine);
    if (engine->device->ranks && !measure(engine, machine, error)) return false;
    Arena arena = {0};
    const Json *file = path ? json_read(&arena, path, error) : NULL;
    bool ok = !path || (file && take_description(file, machine, error));
    arena_free(&arena);
    if (engine->how.memory_limit) machine->memory = (double)engine->how.memory_limit;
    return ok;
}

// Peers on several hosts form rings, one for each of them on a host, so all those ranks' links carry a share.
double message_seconds(const Machine *machine, Mesh mesh, Peers peers, double bytes) {
    Mesh first = as_peer(mesh, peers, 0);
    double stride = peer_rank(first, peers, 1) - first.rank, count = peers_count(mesh, peers);
    double together = peers == PEERS_PP ? 1 : fmax(machine->host_ranks / stride, 1);
    double bandwidth = stride * count <= machine->host_ranks ? machine->within_host
                       : machine->host_ranks < 2
                           ? machine->between_hosts
                           : fmin(machine->within_host, machine->between_hosts * together);
    return machine->latency * (peers == PEERS_PP ? 1 : count - 1) + bytes / bandwidth;
}

static double collective_seconds(const Machine *machine, Mesh mesh, const KernelInfo *kernel) {
    Collective c = kernel->collective;
    double peers = peers_count(mesh, c.over), share = is_transfer(c.kind) ? 0.5 : (peers - 1) / peers;
    return (c.kind == ALL_REDUCE ? 2 : 1) *
           message_seconds(machine, mesh, c.over, share * (double)kernel->bytes);
}

// A kernel takes the longer of its arithmetic and its traffic. Only products reach the machine's FLOPs.
static double kernel_seconds(const Machine *machine, const KernelInfo *kernel) {
    const double launch = 2e-6, slowdown_without_products = 4;
    double arithmetic =
        (double)kernel->flops / machine->flops * (kernel->multiplies ? 1 : slowdown_without_products);
    return launch + fmax(arithmetic, (double)kernel->bytes / machine->memory_bandwidth);
}

ModelledTime model_program(const Machine *machine, Mesh mesh, const Program *program) {
    const double hidden_share = 0.8; // of the computing, behind which data peers' collectives can run
    ModelledTime time = {0};
    double may_hide = 0;
    for (int i = 0; i < program->launches.count; i++) {
        const KernelInfo *kernel = launch_kernel(program, i);
        double turns = (double)program->launches.items[i].turns;
        Peers over = kernel->collective.over;
        bool carries_weights =
            over == PEERS_FSDP || over == PEERS_DP || over == PEERS_DATA || over == PEERS_EP_SHARDS;
        if (!is_collective(kernel))
            time.computing += turns * kernel_seconds(machine, kernel);
        else
            *(machine->overlaps && carries_weights ? &may_hide : &time.communicating) +=
                turns * collective_seconds(machine, mesh, kernel);
    }
    time.communicating += fmax(may_hide - hidden_share * time.computing, (1 - hidden_share) * may_hide);
    return time;
}
