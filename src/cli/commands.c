// Each command: from its flags to the library, and back to the terminal.
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "api/import.h"
#include "api/merge.h"
#include "api/run.h"
#include "base/files.h"
#include "cli/cli.h"

static void print_warning(void *context, const char *text) { fprintf(stderr, "tpcc: warning: %s\n", text); }
static void print_dump(void *stream, const char *text) { fputs(text, stream); }

static bool required(const Arguments *arguments, bool given, const char *flag, Error *error) {
    const Command *command = &commands[arguments->command];
    return given ||
           FAIL(error, "%s needs %s; usage: tpcc %s %s", command->name, flag, command->name, command->usage);
}

static bool with_engine(Arguments *arguments, bool (*action)(Engine *, Arguments *, Text *out, Error *),
                        Error *error) {
    EngineOptions options;
    if (!engine_options(arguments, &options, error)) return false;
    // With --json, standard output holds the one object and nothing else.
    options.dumps = (Sink){print_dump, arguments->json ? stderr : stdout};
    options.warnings = (Sink){print_warning};
    Engine engine;
    Text out = {0};
    bool ok = engine_open(&engine, &options, error);
    if (ok && options.will_run && engine_needs_ranks(&engine))
        ok = launch_ranks(mesh_size(engine.device->mesh), arguments, error);
    else
        ok = ok && action(&engine, arguments, &out, error);
    if (ok) engine_leave_ranks(&engine);
    if (engine_leads(&engine)) fwrite(text_string(&out), 1, out.length, stdout);
    text_free(&out);
    engine_close(&engine);
    return ok;
}

static bool write_plan(Engine *engine, Arguments *arguments, Text *out, Error *error) {
    const char *name = path_name(arguments->path), *dot = strrchr(name, '.');
    const char *path = arguments->output
                           ? arguments->output
                           : arena_format(&arguments->arena, "%.*s.plan",
                                          (int)(dot ? (size_t)(dot - name) : strlen(name)), name);
    double start = seconds_now();
    if (!engine_write_plan(engine, path, error)) return false;
    fprintf(stderr, "compiled %s for %s in %.1f s\n", path, target_name(engine->target).text,
            seconds_now() - start);
    return true;
}

static bool run_inputs(Engine *engine, Arguments *arguments, Text *out, Error *error) {
    RunOptions options = {arguments->inputs, arguments->output, weight_source(arguments),
                          .gradients = arguments->gradients};
    for (const char *rest = arguments->outputs; rest;
         rest = strchr(rest, ',') ? strchr(rest, ',') + 1 : NULL) {
        const char *name = arena_substring(&arguments->arena, rest, strcspn(rest, ","));
        if (strings_find(&options.outputs, name) < 0) VEC_PUSH(&arguments->arena, options.outputs, name);
    }
    return run_file(engine, &options, error);
}

static bool train_model(Engine *engine, Arguments *arguments, Text *out, Error *error) {
    ProgressMeter meter = {.terminal = isatty(STDERR_FILENO)};
    TrainOptions options = arguments->train;
    options.folder = arguments->output;
    options.on_step = arguments->quiet ? NULL : show_progress;
    options.context = &meter;
    bool ok = train(engine, &options, error);
    end_progress(&meter);
    if (ok && !arguments->quiet && engine_leads(engine))
        fprintf(stderr, "saved %s%s\n", path_join(&arguments->arena, options.folder, "model.safetensors"),
                engine->adaptation.lora.count ? ", with its adapters apart; `tpcc merge` folds them in" : "");
    return ok;
}

static bool time_steps(Engine *engine, Arguments *arguments, Text *out, Error *error) {
    enum { MOST_STEPS = 100000000 };
    if (arguments->train.steps > MOST_STEPS) return FAIL(error, "bench times at most %d steps", MOST_STEPS);
    BenchResult result;
    if (!bench(engine, max64(arguments->train.steps, 0), arguments->profile, &result, error)) return false;
    report_bench(engine, &result, arguments->json, out);
    return true;
}

static bool describe_plan(Engine *engine, Arguments *arguments, Text *out, Error *error) {
    Request request;
    const Program *program =
        engine_main_request(engine, &request, error) ? engine_program(engine, &request, error) : NULL;
    Model *model = program ? engine_lower(engine, &request, error) : NULL;
    if (!model) return false;
    report_plan(engine, model, program, request.goal == GOAL_TRAIN, arguments, out);
    model_free(model);
    return true;
}

static bool compile_command(Arguments *arguments, Error *error) {
    return with_engine(arguments, write_plan, error);
}
static bool bench_command(Arguments *arguments, Error *error) {
    return with_engine(arguments, time_steps, error);
}
static bool inspect_command(Arguments *arguments, Error *error) {
    return with_engine(arguments, describe_plan, error);
}

static bool generate_command(Arguments *arguments, Error *error) {
    return with_engine(arguments, generate_completions, error);
}

static bool run_command(Arguments *arguments, Error *error) {
    return required(arguments, arguments->inputs, "--inputs", error) &&
           required(arguments, arguments->output, "-o", error) && with_engine(arguments, run_inputs, error);
}

static bool train_command(Arguments *arguments, Error *error) {
    const TrainOptions *options = &arguments->train;
    if (options->eval_every > 0 && !options->eval_data) return FAIL(error, "--eval-every needs --eval-data");

    return required(arguments, options->data, "--data", error) &&
           required(arguments, (options->steps >= 0) != (options->epochs >= 0), "either --steps or --epochs",
                    error) &&
           required(arguments, arguments->output, "-o", error) && with_engine(arguments, train_model, error);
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
    if (!required(arguments, arguments->output, "-o", error) ||
        !import_model(arguments->path, (ImportedLoss)arguments->loss, arguments->output,
                      (Sink){print_warning}, error))
        return false;
    fprintf(stderr, "wrote %s\n", arguments->output);
    return true;
}

static bool merge_command(Arguments *arguments, Error *error) {
    if (!required(arguments, arguments->output, "-o", error) ||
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
             run_command},
    [TRAIN] = {"train", "PLAN [--weights W] --data FILE (--steps N | --epochs N) [FLAGS] -o DIR",
               "train or fine-tune a model",
               "Trains with the model's \"train\" settings, and saves DIR/model.safetensors and a "
               "checkpoint. With a\nHugging Face folder as --weights, DIR becomes one too. " PLAN_OR_MODEL,
               train_command},
    [GENERATE] =
        {"generate", "PLAN [--weights W] (--prompt TEXT | --tokens IDS | --prompts FILE) [FLAGS]",
         "sample from a causal language model",
         "Prints a line for each completion: the text with its prompt, or the sampled ids. " PLAN_OR_MODEL,
         generate_command},
    [BENCH] = {"bench", "PLAN [--steps N] [--json]", "time training steps on random data",
               "Times whole steps: forward, backward, clipping and the optimizer. " PLAN_OR_MODEL,
               bench_command},
    [INSPECT] = {"inspect", "PLAN [--launches] [--json]", "show a step's parameters, memory and kernels",
                 "Shows what one training step takes, without running it. " PLAN_OR_MODEL, inspect_command},
    [CHECK] = {"check", "PLAN [--weights W] [--data FILE] [--autocast f16] [--json]",
               "diagnose gradients, and choose the precision",
               "Names the parameters that the loss cannot reach. Then runs one step in four set-ups of "
               "precision, compares\ntheir gradients, and says which flags to use. Exits 1 when gradients do "
               "not flow.\n" PLAN_OR_MODEL,
               check_command},
    [IMPORT] = {"import", "HF_MODEL_DIR -o model.json",
                "write the model file for a Hugging Face GPT-2, Llama, Qwen2 or OPT",
                "Reads config.json, and writes a model whose parameters have the checkpoint's names, so "
                "that\n--weights HF_MODEL_DIR works.",
                import_command},
    [MERGE] = {"merge", "RUN_DIR -o DIR", "fold a run's low-rank adapters into its weights",
               "Takes what `train --lora` saved, and writes weights that need no --lora.", merge_command},
};
