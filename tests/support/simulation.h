// Holds the graphs of a mesh's ranks to the whole step, all in the interpreter: no MPI, and no kernels.
#pragma once

#include "support/oracle.h"

typedef struct {
    Engine engine;
    Error error;
    Model *model;
    PassContext context;
    Graph *step;
    const char *folder;     // of a golden case, which gives the inputs and weights; or NULL for seeded ones
    const Scalar **sources; // whole, by id in `step`
    Scalar **expected;      // by root
} Simulation;

// Lowers the model for that goal. The caller then makes `step`, and calls simulation_run_whole.
void simulation_open(Simulation *s, const EngineOptions *options, Goal goal);
void simulation_run_whole(Simulation *s);
// Runs a graph for each rank of the signature's mesh, and frees them. Returns what went wrong, or NULL.
const char *simulation_fault(Simulation *s, Graph *const *graphs, double tolerance);
// The same for the graphs that all the passes make for that mesh, and it fails the test.
void expect_division_agrees(Simulation *s, Mesh mesh, MemoryChoices memory);
void simulation_close(Simulation *s);
