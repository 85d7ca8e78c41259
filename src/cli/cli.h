// The tpcc command.
#pragma once

#include "api/bench.h"
#include "api/check.h"
#include "api/flags.h"

typedef struct {
    const char *name, *usage, *summary, *details;
    bool (*run)(Arguments *arguments, Error *error);
} Command;

extern const Command commands[COMMAND_COUNT];

MUST_USE bool generate_completions(Engine *engine, Arguments *arguments, Text *out, Error *error);
MUST_USE bool launch_ranks(int ranks, const Arguments *arguments, Error *error);

// What `inspect`, `bench` and `check` print.
void report_plan(const Engine *engine, const Model *model, const Program *program, bool trains,
                 const Arguments *arguments, Text *out);
void report_bench(const Engine *engine, const BenchResult *result, bool json, Text *out);

void report_check(const CheckReport *report, bool json, Text *out);

typedef struct {
    const Signature *signature;
    const Program *program;
    Footprint memory;
    bool trains;
} MeshFacts;

void describe_mesh(const MeshFacts *facts, Text *out);
void mesh_as_json(const MeshFacts *facts, Text *out);

// Members of a JSON object. Counts and numbers are never its first.
void put_string(Text *out, const char *before, const char *key, const char *value);
void put_count(Text *out, const char *key, int64_t value);
void put_number(Text *out, const char *key, double value);

// Shows training's progress on stderr: one line that updates on a terminal, or a line now and then.
typedef struct {
    bool terminal, line_open;
    double last_shown, last_kept;
    double seconds, work; // since the last line
    int64_t steps;
} ProgressMeter;

// `context` is a ProgressMeter.
void show_progress(void *context, const StepReport *report);
void end_progress(ProgressMeter *meter);
