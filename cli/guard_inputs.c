// What each command reads and writes. It is refused before any work if the one would replace the other.
#include <string.h>

#include "cli/cli.h"
#include "engine/paths.h"
#include "runtime/hugging_face_files.h"
#include "runtime/shards.h"
#include "train/run_folder.h"

static void read_weights(const Arguments *arguments, FileUses *uses) {
    for (int i = 0; i < arguments->train.weights.count; i++)
        will_read_weights(uses, weights_path(arguments->train.weights.items[i]), "part of --weights");
}

static void read_all_but_weights(const Arguments *arguments, Engine *engine, FileUses *uses) {
    // A plan that is compiled again keeps all that it held.
    bool extends_plan = arguments->command == COMPILE && engine->plan.files.count;
    if (engine && !extends_plan) will_read(uses, arguments->path, "the model");
    if (engine) will_read_sources(uses, &engine->sources);
    will_read_data(uses, arguments->inputs, "part of --inputs");
    will_read_data(uses, arguments->train.data, "part of --data");
    will_read_data(uses, arguments->train.eval_data, "part of --eval-data");
    will_read(uses, arguments->prompt_file, "--prompts");
}

static void read_operands(const Arguments *arguments, FileUses *uses) {
    static const char *const of_case[] = {"model.json",           "inputs.safetensors",
                                          "weights.safetensors",  "data.safetensors",
                                          "expected.safetensors", "expected-train.safetensors"};
    const char *path = arguments->path;
    if (arguments->command == OPT) will_read(uses, path, "the dump");
    if (arguments->family) will_read(uses, arguments->family, "the family");
    if (arguments->command == IMPORT || arguments->command == MERGE)
        will_read_weights(uses, path, "the source");
    if (arguments->command == IMPORT && !strcmp(path_name(path), "config.json"))
        will_read_weights(uses, path_folder(&uses->arena, path), "the source");
    for (int i = 0; arguments->command == TEST && i < arguments->paths.count; i++)
        for (int k = 0; k < COUNT_OF(of_case); k++)
            will_read(uses, path_join(&uses->arena, arguments->paths.items[i], of_case[k]), "part of a case");
}

static void write_reports(const Arguments *arguments, FileUses *uses) {
    will_write(uses, arguments->train.log, "--log");
    will_write(uses, arguments->trace, "--trace");
    will_write(uses, arguments->html, "--html");
    will_write(uses, arguments->junit, "--junit");
    for (int pass = 0; arguments->dump_folder && pass_names[pass]; pass++)
        will_write(uses, dump_path(arguments->dump_folder, pass_names[pass], &uses->arena), "--dump-dir");
}

static bool has_config(const Strings *weights, Arena *arena) {
    HuggingFaceFiles files = {0};
    return read_hugging_face_files(weights, arena, &files, &(Error){0}) && files.count;
}

// It would be trained on when the run resumes.
static bool log_joins_data(const char *log, const char *data, Arena *arena) {
    Strings shards = {0};
    return log && data && ends_with(log, ".txt") && is_same_file(path_folder(arena, log), data) &&
           list_shards(arena, data, ALL_DATA, (Sink){0}, &shards, &(Error){0}) &&
           ends_with(shards.items[0], ".txt");
}

// A run that resumes reads its checkpoint and not --weights, which may then be its own folder.
static bool guard_run_folder(Arguments *arguments, Engine *engine, Error *error) {
    const TrainOptions *options = &arguments->train;
    Arena *arena = &arguments->arena;
    if (log_joins_data(options->log, options->data, arena) ||
        log_joins_data(options->log, options->eval_data, arena))
        return FAIL(error, "--log %s would become part of the data in its folder; choose another path",
                    options->log);
    FileUses uses = {0};
    read_all_but_weights(arguments, engine, &uses);
    if (!options->resume || !path_exists(path_join(arena, arguments->output, CHECKPOINT_NAME)))
        read_weights(arguments, &uses);
    will_write_run(&uses, arguments->output, has_config(&options->weights, arena));
    write_reports(arguments, &uses);
    return check_file_uses(&uses, error);
}

bool guard_inputs(Arguments *arguments, Engine *engine, Error *error) {
    FileUses uses = {0};
    read_all_but_weights(arguments, engine, &uses);
    read_weights(arguments, &uses);
    read_operands(arguments, &uses);
    write_reports(arguments, &uses);
    if (arguments->command == MERGE)
        will_write_weights(&uses, arguments->output, true, "-o");
    else if (arguments->command != TRAIN)
        will_write(&uses, arguments->output, "-o");
    return check_file_uses(&uses, error) &&
           (arguments->command != TRAIN || guard_run_folder(arguments, engine, error));
}
