// The last pass: from scheduled groups to a runnable program.
#pragma once

#include "base/target.h"
#include "passes/pipeline.h"
#include "runtime/program.h"

MUST_USE bool emit_program(Fusion *fusion, Target target, const PassContext *context, Program *program);
