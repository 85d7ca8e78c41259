// A tensor that lasts from step to step: a model's parameter, or an optimizer's state.
#pragma once

#include "model/mesh.h"
#include "model/program.h"

// What changes it. A step whose loss or gradient is not finite changes nothing.
typedef enum {
    VARIABLE_TRAINED,      // the optimizer
    VARIABLE_FROZEN,       // nothing
    VARIABLE_UPDATED,      // the model's own `updates`
    VARIABLE_OF_OPTIMIZER, // the optimizer, which keeps it beside a trained one
} VariableRole;

typedef enum { INIT_UNSPECIFIED, INIT_CONSTANT, INIT_NORMAL, INIT_UNIFORM } InitKind;

// With an adapter, a weight W acts as W + scale B A, or if it is stored [in, out], as the transpose of that.
typedef struct {
    double scale; // 0 without one
    bool transposed;
} Lora;

typedef struct {
    TensorSpec tensor; // whole
    VariableRole role;
    InitKind init;
    double init_value; // the constant, the standard deviation or the bound
    bool decays;
    const struct UpdateRule *rule; // of a trained one,
    int first_state, average;      // with the places of its state, and of its average if the model keeps one
    int follows;                   // of an optimizer's: the place of the parameter whose splits it has

    Split splits[MESH_AXES];
    int stage;      // of the pipeline; the others hold none of it
    int64_t offset; // of this rank's part, in its space
    bool annotated; // with `tp_axis`, which is -1 to keep it whole
    int tp_axis;
    const char *why_whole; // under tensor parallelism

    bool of_experts; // its first axis counts experts, so it is their matrices, or else their biases
    Lora lora;
    bool adapter; // it is another's A or B
} Variable;

typedef VEC(Variable) Variables;

static inline bool is_trained(const Variable *variable) { return variable->role == VARIABLE_TRAINED; }

// Only training needs the optimizer's, so they lie apart.
static inline Space variable_space(const Variable *variable) {
    return variable->role == VARIABLE_OF_OPTIMIZER ? SPACE_STATE : SPACE_WEIGHTS;
}

static inline bool stage_holds(const Variable *variable, Mesh mesh) {
    return variable->stage == peers_place(mesh, PEERS_PP);
}

// Puts it on the same ranks as another of its shape.
void variable_place_like(Variable *variable, const Variable *other);
// What one rank holds of it.
Shape variable_part(const Variable *variable, Mesh mesh);
int64_t variable_part_bytes(const Variable *variable, Mesh mesh);
// Its place, or -1.
int variables_find(const Variables *variables, const char *name);
// PEFT's name for a weight's matrix A or B.
const char *adapter_name(Arena *arena, const char *weight, char letter);
