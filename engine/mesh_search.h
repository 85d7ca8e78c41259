// --ranks: the mesh, micro-batches and recomputation with which a step should be quickest, and fit.
#pragma once

#include "engine/machine.h"

typedef struct {
    Mesh mesh;
    MemoryChoices choices;
    double bytes, seconds; // of the fullest rank, and modelled
} Candidate;

enum { MOST_CANDIDATES_KEPT = 5 };

typedef struct MeshSearch {
    Machine machine;
    Candidate best[MOST_CANDIDATES_KEPT]; // that fit, quickest first
    int count;
    int estimated, planned; // how many candidates were
} MeshSearch;

// Flags that the engine was given stay as they are.
MUST_USE bool search_meshes(Engine *engine, const EngineOptions *options, MeshSearch *search, Error *error);
// The flags that pin it.
How flags_of_candidate(Candidate candidate);
const char *pinning_flags(Candidate candidate, Arena *arena);
