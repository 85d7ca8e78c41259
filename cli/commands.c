// Each command: from its flags to the library, and back to the terminal.
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/files.h"
#include "cli/cli.h"
#include "diagnose/divergence.h"
#include "engine/import.h"
#include "engine/merge.h"
#include "engine/mesh_search.h"
#include "engine/run.h"

static bool required(const Arguments *arguments, bool given, const char *flag, Error *error) {
    const Command *command = &commands[arguments->command];
    return given ||
           FAIL(error, "%s needs %s; usage: tpcc %s %s", command->name, flag, command->name, command->usage);
}

static bool with_engine(Arguments *arguments, bool (*action)(Engine *, Arguments *, Text *out, Error *),
                        Error *error) {
    EngineOptions options;
    if (!engine_options(arguments, &options, error)) return false;
    DumpWriter dumps = {arguments};
    options.dumps = (DumpSink){write_dump, &dumps};
    options.warnings = (Sink){print_warning};
    Engine engine;
    Text out = {0};
    bool ok = engine_open(&engine, &options, error) && guard_inputs(arguments, &engine, error);
    if (ok && options.will_run && engine.search && engine_leads(&engine))
        fprintf(stderr, "--ranks %" PRId64 " chose %s\n", options.ranks,
                pinning_flags(engine.search->best[0], &arguments->arena));
    if (ok && needs_tokenizer(&engine, arguments))
        ok = hand_to_python(commands[GENERATE].name, arguments->words, error);
    else if (ok && options.will_run && engine_needs_ranks(&engine))
        ok = launch_ranks(mesh_size(engine.device->mesh), arguments, error);
    else
        ok = ok && action(&engine, arguments, &out, error) && finish_dumps(&dumps, error);
    if (ok) engine_leave_ranks(&engine);
    if (engine_leads(&engine)) fwrite(text_string(&out), 1, out.length, stdout);
    text_free(&out);
    if (!engine_close(&engine)) limit_exit();
    return ok;
}

// In the current folder.
static const char *named_after_model(Arguments *arguments, const char *ending) {
    const char *name = path_name(arguments->path), *dot = strrchr(name, '.');
    return arena_format(&arguments->arena, "%.*s.%s", (int)(dot ? (size_t)(dot - name) : strlen(name)), name,
                        ending);
}

static bool write_plan(Engine *engine, Arguments *arguments, Text *out, Error *error) {
    const char *path = arguments->output;
    double start = seconds_now();
    if (!engine_write_plan(engine, &arguments->more_batches, path, error)) return false;
    fprintf(stderr, "compiled %s for %s in %.1f s\n", path, target_name(engine->target).text,
            seconds_now() - start);
    return true;
}

static bool run_batches(Engine *engine, Arguments *arguments, Text *out, Error *error) {
    RunOptions options = {arguments->inputs, arguments->output, weight_source(arguments),
                          .gradients = arguments->gradients};
    options.outputs = split_list(arguments->outputs, &arguments->arena);
    return run_file(engine, &options, error);
}

static bool save_trace(const Engine *engine, const Profile *profile, const char *path, Error *error) {
    if (!profile->program || !engine_leads(engine)) return true;
    if (!write_trace(profile, path, error)) return false;
    fprintf(stderr, "wrote %s, which Perfetto opens\n", path);
    return true;
}

static bool train_model(Engine *engine, Arguments *arguments, Text *out, Error *error) {
    ProgressMeter meter = {.terminal = isatty(STDERR_FILENO)};
    TrainOptions options = arguments->train;
    options.folder = arguments->output;
    options.profile = arguments->profile || arguments->trace;
    bool shows = !arguments->quiet && engine_leads(engine);
    TrainJob job = {.options = options,
                    .data.path = options.data,
                    .eval_data.path = options.eval_data,
                    .hooks = {.on_baseline = shows ? show_baseline : NULL,
                              .on_step = shows ? show_progress : NULL,
                              .was_signalled = stop_was_requested,
                              .context = &meter,
                              .explain_divergence = explain_divergence}};
    Profile profile = {0};
    bool ok = train(engine, &job, error);
    catch_stop_signals(false);
    end_progress(&meter);
    ok = ok && (!options.profile || finish_profile(engine, &profile, error)) &&
         save_trace(engine, &profile, arguments->trace, error);
    if (ok && profile.program) report_profile(&profile, out);
    if (ok && shows)
        fprintf(stderr, "saved %s%s\n", path_join(&arguments->arena, options.folder, "model.safetensors"),
                engine->how.lora.count ? ", with its adapters apart; `tpcc merge` folds them in" : "");
    return ok;
}

static bool time_steps(Engine *engine, Arguments *arguments, Text *out, Error *error) {
    enum { MOST_STEPS = 100000000 };
    if (arguments->train.steps > MOST_STEPS) return FAIL(error, "bench times at most %d steps", MOST_STEPS);
    BenchResult result;
    if (!bench(engine, max64(arguments->train.steps, 0), arguments->profile || arguments->trace, &result,
               error))
        return false;
    report_bench(engine, &result, arguments->json, out);
    return save_trace(engine, &result.profile, arguments->trace, error);
}

static bool compile_command(Arguments *arguments, Error *error) {
    if (!arguments->output) arguments->output = named_after_model(arguments, "plan");
    return with_engine(arguments, write_plan, error);
}
static bool bench_command(Arguments *arguments, Error *error) {
    if (arguments->profile && !arguments->trace)
        arguments->trace = named_after_model(arguments, "trace.json");
    return with_engine(arguments, time_steps, error);
}
static bool inspect_command(Arguments *arguments, Error *error) {
    return with_engine(arguments, inspect_plan, error);
}

static bool generate_command(Arguments *arguments, Error *error) {
    return with_engine(arguments, generate_completions, error);
}

static bool run_file_command(Arguments *arguments, Error *error) {
    return required(arguments, arguments->inputs, "--inputs", error) &&
           required(arguments, arguments->output, "-o", error) && with_engine(arguments, run_batches, error);
}

static bool train_command(Arguments *arguments, Error *error) {
    const TrainOptions *options = &arguments->train;
    if (arguments->profile && !arguments->trace && arguments->output)
        arguments->trace = path_join(&arguments->arena, arguments->output, "trace.json");
    catch_stop_signals(true);
    return required(arguments, options->data, "--data", error) &&
           required(arguments, (options->steps >= 0) != (options->epochs >= 0), "either --steps or --epochs",
                    error) &&
           required(arguments, arguments->output, "-o", error) && with_engine(arguments, train_model, error);
}

static bool eval_command(Arguments *arguments, Error *error) {
    return required(arguments, arguments->train.data, "--data", error) &&
           with_engine(arguments, evaluate_file, error);
}

static bool check_command(Arguments *arguments, Error *error) {
    CheckOptions options = {.data = arguments->train.data, .weights = weight_source(arguments)};
    if (!engine_options(arguments, &options.engine, error)) return false;
    options.engine.warnings = (Sink){print_warning};
    CheckReport report;
    Text out = {0};
    if (check_model(&options, &report, error)) {
        report_check(&report, arguments->json, &out);
        fputs(text_string(&out), stdout);
        if (!report.gradients_flow) error->status = STATUS_FAILED; // the report has said why
    }
    text_free(&out);
    arena_free(&report.arena);
    return !error->status;
}

static bool import_command(Arguments *arguments, Error *error) {
    if (!required(arguments, arguments->output, "-o", error) || !guard_inputs(arguments, NULL, error) ||
        !import_model(arguments->path, (ImportOptions){(ImportedLoss)arguments->loss, arguments->family},
                      arguments->output, (Sink){print_warning}, error))
        return false;
    fprintf(stderr, "wrote %s\n", arguments->output);
    return true;
}

static bool merge_command(Arguments *arguments, Error *error) {
    if (!required(arguments, arguments->output, "-o", error) || !guard_inputs(arguments, NULL, error) ||
        !merge_adapters(arguments->path, arguments->output, error))
        return false;
    fprintf(stderr, "wrote %s\n", path_join(&arguments->arena, arguments->output, "model.safetensors"));
    return true;
}

#define PLAN_OR_MODEL "PLAN is a compiled plan or a model's JSON file."

const Command commands[COMMAND_COUNT] = {
    [COMPILE] = {"compile", "model.json [-o model.plan] [FLAGS]", "compile a model into a plan",
                 "Compiles the training step and the forward pass into one file, which also carries the "
                 "model's source.",
                 compile_command},
    [RUN] = {"run", "PLAN [--weights W] --inputs FILE [--outputs a,b] [--grads] -o out.safetensors",
             "compute outputs, and gradients, for a file of inputs",
             "Writes the model's outputs and its loss. Per-example results of several batches are "
             "concatenated,\nand others are stacked. " PLAN_OR_MODEL,
             run_file_command},
    [TRAIN] = {"train", "PLAN [--weights W] --data FILE (--steps N | --epochs N) [FLAGS] -o DIR",
               "train or fine-tune a model",
               "Trains with the model's \"train\" settings, and saves DIR/model.safetensors and a "
               "checkpoint. With a\nHugging Face folder as --weights, DIR becomes one too. " PLAN_OR_MODEL,
               train_command},
    [EVAL] = {"eval", "PLAN [--weights W] --data FILE [--json]", "measure the loss and the metrics on a file",
              "A mean over targets is that of the whole file, whatever the batch size. A language model also "
              "gets its\nperplexity and token accuracy. " PLAN_OR_MODEL,
              eval_command},
    [GENERATE] =
        {"generate", "PLAN [--weights W] (--prompt TEXT | --tokens IDS | --prompts FILE) [FLAGS]",
         "sample from a causal language model",
         "Prints a line for each completion: the text with its prompt, or the sampled ids. " PLAN_OR_MODEL,
         generate_command},
    [BENCH] = {"bench", "PLAN [--steps N] [--json]", "time training steps on random data",
               "Times whole steps: forward, backward, clipping and the optimizer. " PLAN_OR_MODEL,
               bench_command},
    [INSPECT] = {"inspect", "PLAN [--schedule] [--memory] [--kernels] [--json] [--html FILE]",
                 "show a step's parameters, memory and kernels",
                 "Shows what one training step takes, without running it. " PLAN_OR_MODEL, inspect_command},
    [CHECK] = {"check", "PLAN [--weights W] [--data FILE] [--autocast TYPE] [--json]",
               "diagnose gradients, and choose the precision",
               "Names the parameters that the loss cannot reach. Then runs one step in four set-ups of "
               "precision, compares\ntheir gradients, and says which flags to use. Exits 1 when gradients do "
               "not flow.\n" PLAN_OR_MODEL,
               check_command},
    [IMPORT] = {"import", "(HF_MODEL_DIR | keras.json) -o model.json",
                "write the model file for a Hugging Face config or a Keras model",
                "Reads config.json, and writes a model whose parameters have the checkpoint's names, so "
                "that\n--weights HF_MODEL_DIR works. Or reads what a Keras 3 model's to_json() gave.",
                import_command},
    [MERGE] = {"merge", "RUN_DIR -o DIR", "fold a run's low-rank adapters into its weights",
               "Takes what `train --lora` saved, and writes weights that need no --lora.", merge_command},
    [TEST] = {"test", "CASE_DIR... [--record] [--bisect] [--junit FILE] [FLAGS]",
              "hold models against their golden results",
              "A case is a folder with model.json, inputs.safetensors, weights.safetensors and "
              "expected.safetensors. With\n"
              "data.safetensors it is also trained for two epochs, against expected-train.safetensors. Exits "
              "1 if one fails.",
              test_command},
    [DIFF] = {"diff", "A B [--tolerance X]", "compare two files of tensors",
              "Shows each tensor of A that differs from B's, with its relative L2 error and worst element. "
              "Exits 1 if any does.",
              diff_command},
    [OPT] = {"opt", "FILE [--passes a,b] [-o FILE]", "run passes on a dump of the IR",
             "Reads what --dump-ir wrote, from a file or from -, and writes the dump after the passes.",
             opt_command},
    [PRINT] = {"print", "schema | ops | man | completion",
               "print a reference that tpcc makes from its own tables",
               "The JSON Schema of model files, the table of ops, the man page, or completion for bash.",
               print_command},
};
