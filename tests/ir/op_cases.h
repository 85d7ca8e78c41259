// Small uses of every op that a model can have. Each is held to the interpreter and to finite differences in
// test_ops.c, and divided in every legal way in test_op_sharding.c.
#pragma once

#include "support/oracle.h"

typedef struct {
    const char *op;
    const char *sources; // as small_model takes them
    const char *rest;    // of the node, after "'op': NAME,"
    OracleOptions options;
    const char *out;    // when it is not just y
    const char *before; // nodes that make its operands
} OpCase;

extern const OpCase op_cases[];
extern const int op_case_count;

// Writes the case as a model, and returns the path.
const char *op_case_model(const OpCase *c);
