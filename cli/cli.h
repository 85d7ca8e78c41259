// The tpcc command.
#pragma once

#include "diagnose/bench.h"
#include "diagnose/check.h"
#include "engine/flags.h"

typedef struct {
    const char *name, *usage, *summary, *details;
    bool (*run)(Arguments *arguments, Error *error);
} Command;

extern const Command commands[COMMAND_COUNT];

MUST_USE bool generate_completions(Engine *engine, Arguments *arguments, Text *out, Error *error);
MUST_USE bool inspect_plan(Engine *engine, Arguments *arguments, Text *out, Error *error);
MUST_USE bool opt_command(Arguments *arguments, Error *error);
MUST_USE bool test_command(Arguments *arguments, Error *error);
MUST_USE bool diff_command(Arguments *arguments, Error *error);
MUST_USE bool print_command(Arguments *arguments, Error *error);
MUST_USE bool launch_ranks(int ranks, const Arguments *arguments, Error *error);

// SIGINT, SIGTERM and SIGUSR1 then only ask for a stop, except that a second SIGINT ends the process.
void catch_stop_signals(bool catches);
bool stop_was_requested(void);

// What `bench`, `check` and --profile print.
void report_bench(const Engine *engine, const BenchResult *result, bool json, Text *out);
void report_check(const CheckReport *report, bool json, Text *out);
void report_profile(const Profile *profile, bool json, Text *out);
MUST_USE bool write_trace(const Profile *profile, const char *path, Error *error);

void print_warning(void *context, const char *text);
// The items between commas, each once. It accepts NULL.
Strings split_list(const char *list, Arena *arena);

// The context of write_dump, which keeps the first failure for finish_dumps to report.
typedef struct {
    Arguments *arguments;
    Error error;
} DumpWriter;

void write_dump(void *context, const char *pass, const char *text);
MUST_USE bool finish_dumps(const DumpWriter *writer, Error *error);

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
