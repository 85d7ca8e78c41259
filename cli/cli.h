// The tpcc command.
#pragma once

#include "base/json_writer.h"
#include "diagnose/bench.h"
#include "diagnose/check.h"
#include "engine/arguments.h"
#include "train/train.h"

typedef struct {
    const char *name, *usage, *summary, *details;
    bool (*run)(Arguments *arguments, Error *error);
} Command;

extern const Command commands[COMMAND_COUNT];

typedef struct {
    const char *name, *summary;
} TextCommand;

// A row with no name ends it.
extern const TextCommand text_commands[];
// Runs that command of the Python package in this process's place. It returns only if it cannot.
MUST_USE bool hand_to_python(const char *command, const char *const *words, Error *error);

// Whether --prompt has text for a model that has a tokenizer beside its weights.
bool needs_tokenizer(Engine *engine, Arguments *arguments);
MUST_USE bool generate_completions(Engine *engine, Arguments *arguments, Text *out, Error *error);
MUST_USE bool evaluate_file(Engine *engine, Arguments *arguments, Text *out, Error *error);
MUST_USE bool inspect_plan(Engine *engine, Arguments *arguments, Text *out, Error *error);
MUST_USE bool opt_command(Arguments *arguments, Error *error);
MUST_USE bool test_command(Arguments *arguments, Error *error);
MUST_USE bool diff_command(Arguments *arguments, Error *error);
MUST_USE bool print_command(Arguments *arguments, Error *error);
// Refuses outputs that would replace inputs. `engine` is NULL for a command that opens no model.
MUST_USE bool guard_inputs(Arguments *arguments, Engine *engine, Error *error);
MUST_USE bool launch_ranks(int ranks, const Arguments *arguments, Error *error);

// SIGINT, SIGTERM and SIGUSR1 then only ask for a stop, except that a second SIGINT ends the process.
void catch_stop_signals(bool catches);
bool stop_was_requested(void *unused);
// After this, exit() ends the process within seconds, whatever its handlers do.
void limit_exit(void);

// What `bench`, `check` and --profile print.
void report_bench(const Engine *engine, const BenchResult *result, bool json, Text *out);
void report_check(const CheckReport *report, bool json, Text *out);
void report_profile(const Profile *profile, Text *out);
void profile_as_json(const Profile *profile, JsonTree *object);
MUST_USE bool write_trace(const Profile *profile, const char *path, Error *error);

void print_warning(void *context, const char *text);

// The context of write_dump, which keeps the first failure for finish_dumps to report.
typedef struct {
    Arguments *arguments;
    Error error;
} DumpWriter;

const char *dump_path(const char *folder, const char *pass, Arena *arena);
void write_dump(void *context, const char *pass, const char *text);
MUST_USE bool finish_dumps(const DumpWriter *writer, Error *error);

// Shows training's progress on stderr: one line that updates on a terminal, or a line now and then.
typedef struct {
    bool terminal, line_open;
    double last_shown, last_kept;
    double seconds, work; // since the last line
    int64_t steps;
} ProgressMeter;

// For TrainHooks, whose context is a ProgressMeter. They never ask for a stop.
bool show_progress(void *context, const StepReport *report);
bool show_baseline(void *context, const StepReport *report);
void end_progress(ProgressMeter *meter);
