// The machine that --ranks chooses a mesh for, and how long a program would take on it.
#pragma once

#include "engine/engine.h"

// Each is of one rank, in bytes, FLOPs and seconds.
typedef struct {
    double memory;
    double flops, memory_bandwidth; // as one large product reaches, and one pass over memory
    double host_ranks;
    double within_host, between_hosts; // the bandwidth to another rank, in one direction
    double latency;                    // of a message
    bool overlaps;                     // so gradients and weights travel while kernels run
    const char *source;                // of these figures, as a phrase
} Machine;

// From the JSON file at `path`, which may be NULL. What that lacks is measured if the engine's ranks are
// running, and is otherwise nominal for its target. All ranks must call it.
MUST_USE bool find_machine(const Engine *engine, const char *path, Machine *machine, Error *error);

// Of sending that many bytes to such a peer.
double message_seconds(const Machine *machine, Mesh mesh, Peers peers, double bytes);

typedef struct {
    double computing, communicating; // the second is only what computing does not hide
} ModelledTime;

// It leaves out waiting for other stages.
ModelledTime model_program(const Machine *machine, Mesh mesh, const Program *program);
