// The views that `inspect` has of a plan.
#pragma once

#include "cli/cli.h"
#include "diagnose/anatomy.h"
#include "diagnose/masks.h"
#include "engine/mesh_search.h"

typedef struct {
    Anatomy anatomy;
    const Engine *engine;
    const Signature *signature;
    const Program *program;
    Footprint memory;              // of the fullest rank
    Footprint stages[MOST_STAGES]; // of each one's first rank
    MaskReport masks;
    Arena arena;
} Inspection;

// Each NAME_as_json adds members to the object that it is given.

// summary.c
void describe_summary(const Inspection *in, Text *out);
void list_launches(const Program *program, Text *out);
void summary_as_json(const Inspection *in, bool launches, JsonTree *object);

// masks.c
void describe_masks(const Inspection *in, Text *out);
void masks_as_json(const Inspection *in, JsonTree *object);

// attention.c
void describe_attention(const Inspection *in, Text *out);
void attention_as_json(const Inspection *in, JsonTree *object);

// mesh.c
void describe_mesh(const Inspection *in, Text *out);
void mesh_as_json(const Inspection *in, JsonTree *object);

// search.c
void describe_search(const MeshSearch *search, Text *out);
void search_as_json(const MeshSearch *search, JsonTree *object);

// The rest need the anatomy in depth.
// memory.c
void describe_memory(Inspection *in, Text *out);
void buffers_as_json(Inspection *in, JsonTree *object);
// kernels.c
void list_kernels(Inspection *in, Text *out);
MUST_USE bool describe_kernels(Inspection *in, const char *which, Text *out, Error *error);
void kernels_as_json(Inspection *in, JsonTree *object);
void write_dot(Inspection *in, Text *out);
// page.c
MUST_USE bool write_page(Inspection *in, const char *path, Error *error);
