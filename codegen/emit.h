// The last pass: from scheduled groups to a runnable program.
#pragma once

#include "model/program.h"
#include "model/target.h"
#include "passes/pipeline.h"

MUST_USE bool emit_program(Fusion *fusion, Target target, const PassContext *context, Program *program);
