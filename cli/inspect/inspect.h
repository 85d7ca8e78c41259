// The views that `inspect` has of a plan.
#pragma once

#include "diagnose/anatomy.h"
#include "cli/cli.h"

typedef struct {
    Anatomy anatomy;
    const Engine *engine;
    const Signature *signature;
    const Program *program;
    Footprint memory;
    Arena arena;
} Inspection;

// summary.c
void describe_summary(const Inspection *in, Text *out);
void list_launches(const Program *program, Text *out);
// It leaves the object open.
void summary_as_json(const Inspection *in, bool launches, Text *out);

// mesh.c
void describe_mesh(const Inspection *in, Text *out);
void mesh_as_json(const Inspection *in, Text *out);

// The rest need the anatomy in depth.
// memory.c
void describe_memory(Inspection *in, Text *out);
void buffers_as_json(Inspection *in, Text *out);
// kernels.c
void list_kernels(Inspection *in, Text *out);
MUST_USE bool describe_kernels(Inspection *in, const char *which, Text *out, Error *error);
void kernels_as_json(Inspection *in, Text *out);
void write_dot(Inspection *in, Text *out);
// page.c
MUST_USE bool write_page(Inspection *in, const char *path, Error *error);
