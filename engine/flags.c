// One table drives both parsing and --help.
#include "engine/flags.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/import/importer.h"
#include "runtime/cpu/pool.h"

typedef enum { SWITCH, STRING, STRINGS, COUNT, POSITIVE, POSITIVES, NUMBER, WORD, SIZE } FlagKind;

typedef struct {
    const char *name, *value_name;
    FlagKind kind;
    unsigned commands; // bit by CommandId
    size_t offset;
    const char *help;
    const char *const *words;
} Flag;

#define IN(command) (1U << (command))
#define EXECUTING (IN(RUN) | IN(TRAIN) | IN(GENERATE) | IN(BENCH) | IN(TEST) | IN(LIBRARY_COMPILE))
#define LOADING (IN(RUN) | IN(TRAIN) | IN(GENERATE) | IN(CHECK) | IN(LIBRARY_LOAD))
#define STEPPING (IN(TRAIN) | IN(LIBRARY_COMPILE))

#define COMPILING (EXECUTING | IN(COMPILE) | IN(INSPECT))
#define DUMPING (COMPILING & ~(IN(LIBRARY_COMPILE) | IN(TEST)))
#define AT(field) offsetof(Arguments, field)

static const char *const autocast_types[] = {"bf16", "f16", "none", NULL}, *const storage_types[] = {
                                                                               "f32", "bf16", NULL};

static const char *const half_types[] = {"bf16", "f16", NULL};
static const char *const recompute_words[] = {"none", "all", NULL};

static const Flag flags[] = {
    {"-o", "FILE", STRING, IN(COMPILE), AT(output),
     "the plan to write (default: the model's file name with .plan, here)"},
    {"-o", "FILE", STRING, IN(RUN), AT(output), "the safetensors file to write"},
    {"-o", "DIR", STRING, IN(TRAIN), AT(output), "the folder for model.safetensors and the checkpoint"},
    {"-o", "FILE", STRING, IN(IMPORT), AT(output), "the model file to write"},
    {"--loss", "KIND", WORD, IN(IMPORT), AT(loss), "cross-entropy (default) or grpo", imported_loss_names},
    {"-o", "DIR", STRING, IN(MERGE), AT(output), "the folder to write"},
    {"--prompt", "TEXT", STRINGS, IN(GENERATE), AT(prompts), "for a model of bytes; repeatable"},
    {"--tokens", "IDS", STRINGS, IN(GENERATE), AT(token_prompts), "a prompt such as 464,3290; repeatable"},
    {"--prompts", "FILE", STRING, IN(GENERATE), AT(prompt_file),
     "one prompt a line: text for a model of bytes, and otherwise ids"},
    {"--max-tokens", "N", POSITIVE, IN(GENERATE), AT(max_tokens),
     "for each completion (default 64, or as many as fit)"},
    {"--samples", "N", POSITIVE, IN(GENERATE), AT(samples), "completions of each prompt"},
    {"--temperature", "X", NUMBER, IN(GENERATE), AT(temperature),
     "0 is greedy, and the default unless one of the next two makes it 1"},
    {"--top-k", "N", POSITIVE, IN(GENERATE), AT(top_k), "sample from the N likeliest tokens"},
    {"--top-p", "X", NUMBER, IN(GENERATE), AT(top_p),
     "sample from the fewest that have this much probability"},
    {"--stop", "IDS", STRINGS, IN(GENERATE), AT(stop),
     "tokens that end a completion, or none (default: the model's)"},
    {"-o", "FILE", STRING, IN(GENERATE), AT(output),
     "write tokens, logprobs and mask to this safetensors file"},
    {"--inputs", "FILE", STRING, IN(RUN), AT(inputs), "safetensors, .npz or .npy, with any number of rows"},
    {"--outputs", "A,B", STRING, IN(RUN), AT(outputs),
     "write these named values instead; only their inputs are needed"},
    {"--grads", NULL, SWITCH, IN(RUN), AT(gradients), "add grad.NAME for each trainable parameter"},
    {"--data", "PATH", STRING, IN(TRAIN), AT(train.data),
     "safetensors or .npz of inputs; tokens as .npy or .bin; text; or a folder of these"},
    {"--data", "FILE", STRING, IN(CHECK), AT(train.data),
     "use this file's first batch (default: a random one)"},
    {"--inputs", "FILE", STRING, IN(CHECK), AT(train.data), "the same as --data"},
    {"--autocast", "TYPE", STRING, IN(CHECK), AT(autocast), "the autocast to try: bf16 (default) or f16",
     half_types},
    {"--steps", "N", COUNT, STEPPING, AT(train.steps),
     "train until step N, counted from the start of the run"},
    {"--epochs", "N", COUNT, IN(TRAIN), AT(train.epochs), "train for N passes over the data"},
    {"--weights", "[PREFIX=]PATH", STRINGS, LOADING, AT(train.weights),
     "safetensors, .npz or a Hugging Face folder; repeatable (default: each \"init\")"},
    {"--init-missing", "GLOB", STRINGS, LOADING, AT(train.init_missing),
     "initialise matching parameters that --weights lacks; repeatable"},
    {"--seed", "N", COUNT, LOADING | IN(LIBRARY_COMPILE), AT(train.seed),
     "for initial weights, shuffling, dropout and sampling (default 0)"},
    {"--no-shuffle", NULL, SWITCH, IN(TRAIN), AT(train.no_shuffle), "take the rows in the file's order"},
    {"--lr", "X", NUMBER, STEPPING, AT(train.lr),
     "the peak learning rate (this and the next three need no recompiling)"},
    {"--warmup", "N", COUNT, STEPPING, AT(train.warmup), "raise the rate linearly over the first N steps"},
    {"--schedule", "KIND", WORD, STEPPING, AT(train.schedule),
     "after warm-up: constant, or linear or cosine decay to zero", schedule_names},
    {"--weight-decay", "X", NUMBER, STEPPING, AT(train.weight_decay), "replaces the model's weight decay"},
    {"--eval-data", "FILE", STRING, IN(TRAIN), AT(train.eval_data),
     "evaluate on this after each epoch and at the end"},
    {"--eval-every", "N", POSITIVE, IN(TRAIN), AT(train.eval_every),
     "evaluate every N steps instead of after each epoch"},
    {"--log", "FILE", STRING, IN(TRAIN), AT(train.log), "write one JSON line a step"},
    {"--save-every", "N", POSITIVE, IN(TRAIN), AT(train.save_every),
     "save every N steps, as well as at the end"},
    {"--save-minutes", "X", NUMBER, IN(TRAIN), AT(train.save_minutes),
     "save whenever this long has passed since the last save"},
    {"--keep", "N", POSITIVE, IN(TRAIN), AT(train.keep), "keep the last N checkpoints, each under its step"},
    {"--keep-best", NULL, SWITCH, IN(TRAIN), AT(train.keep_best),
     "keep the weights with the lowest evaluation loss, in DIR/best"},
    {"--allow-changes", NULL, SWITCH, IN(TRAIN), AT(train.allow_changes),
     "resume though the model's nodes or the data's values have changed"},
    {"--resume", NULL, SWITCH, IN(TRAIN), AT(train.resume),
     "continue from the folder's checkpoint, if it has one"},
    {"--overwrite", NULL, SWITCH, IN(TRAIN), AT(train.overwrite),
     "replace a run that is in the folder already"},
    {"--quiet", NULL, SWITCH, IN(TRAIN), AT(quiet), "show no progress"},
    {"--steps", "N", POSITIVE, IN(BENCH), AT(train.steps),
     "time N steps (default: at least 5, for about 3 seconds)"},
    {"--profile", NULL, SWITCH, IN(BENCH) | IN(TRAIN), AT(profile),
     "time each kernel against the machine's ceilings, and write a trace"},
    {"--trace", "FILE", STRING, IN(BENCH) | IN(TRAIN), AT(trace),
     "where that trace goes (default: MODEL.trace.json, or DIR/trace.json)"},
    {"--also-batch", "N", POSITIVES, IN(COMPILE), AT(more_batches),
     "compile for this batch size too, such as a last batch's; repeatable"},
    {"--record", NULL, SWITCH, IN(TEST), AT(record), "write the expected files from what tpcc computes now"},
    {"--bisect", NULL, SWITCH, IN(TEST), AT(bisect),
     "for a failure, name the first pass or kernel that leaves the f64 interpreter"},
    {"--junit", "FILE", STRING, IN(TEST), AT(junit), "write a JUnit XML report"},
    {"--tolerance", "X", NUMBER, IN(DIFF), AT(tolerance),
     "the relative L2 error that counts as alike (default 0)"},
    {"--passes", "A,B", STRING, IN(OPT), AT(passes), "the passes to run, in order (default: none)"},
    {"-o", "FILE", STRING, IN(OPT), AT(output), "the file to write (default: standard output)"},
    {"--memory", NULL, SWITCH, IN(INSPECT), AT(memory_map),
     "list the arena's buffers, and mark those alive at the peak"},
    {"--kernels", NULL, SWITCH, IN(INSPECT), AT(kernels), "list the kernels"},
    {"--kernel", "N", STRING, IN(INSPECT), AT(kernel),
     "show one kernel's nodes and source, or with all, every one's"},
    {"--why", "A,B", STRING, IN(INSPECT), AT(why), "say why these two values are not computed in one kernel"},
    {"--dot", NULL, SWITCH, IN(INSPECT), AT(dot), "print the graph of launches, for Graphviz"},
    {"--html", "FILE", STRING, IN(INSPECT), AT(html),
     "write a page with the graph, the memory, a timeline and the kernels"},
    {"--schedule", NULL, SWITCH, IN(INSPECT), AT(launches), "the same as --launches"},
    {"--launches", NULL, SWITCH, IN(INSPECT), AT(launches),
     "list each launch: bytes, FLOPs, and for CUDA registers and modelled time"},
    {"--json", NULL, SWITCH, IN(GENERATE) | IN(BENCH) | IN(INSPECT) | IN(CHECK), AT(json),
     "print one JSON object"},
    {"--threads", "N", POSITIVE, COMPILING | IN(CHECK), AT(threads),
     "threads to run on (default: all processors); results do not depend on it"},
    {"-D", "DIM=N", STRINGS, COMPILING | IN(CHECK), AT(dims), "set a dim; repeatable"},
    {"--target", "T", STRING, COMPILING | IN(CHECK), AT(target),
     "cpu, cpu:avx2, cuda, cuda:sm_90 and the like (default: the GPU if there is one)"},
    {"--inference", NULL, SWITCH, COMPILING, AT(inference), "no backward pass or optimizer"},
    {"--dump-ir", "PASS", STRING, DUMPING, AT(dump), "print the IR after a pass, or after all"},
    {"--dump-dir", "DIR", STRING, DUMPING, AT(dump_folder),
     "write dumps to numbered files here; all, unless --dump-ir names one"},
    {"--autocast", "TYPE", STRING, COMPILING, AT(autocast),
     "bf16 or f16 operands for matmuls and attention, or none", autocast_types},
    {"--tf32", NULL, SWITCH, COMPILING | IN(CHECK), AT(tf32),
     "let f32 matmuls round their operands to TF32, on a GPU's tensor cores"},
    {"--param-dtype", "TYPE", STRING, COMPILING, AT(param_dtype),
     "store parameters as f32, or as bf16 with stochastic rounding", storage_types},
    {"--state-dtype", "TYPE", STRING, COMPILING, AT(state_dtype),
     "the same for optimizer state (default f32)", storage_types},
    {"--freeze", "GLOB", STRINGS, COMPILING | IN(CHECK), AT(adaptation.freeze),
     "do not train matching parameters or modules; repeatable"},
    {"--lora", "GLOB", STRINGS, COMPILING | IN(CHECK), AT(adaptation.lora),
     "train only low-rank adapters on matching linear layers; repeatable"},
    {"--lora-rank", "N", POSITIVE, COMPILING | IN(CHECK), AT(adaptation.rank), "their rank (default 8)"},
    {"--lora-alpha", "X", NUMBER, COMPILING | IN(CHECK), AT(adaptation.alpha),
     "they are scaled by alpha / rank (default: twice the rank)"},
    {"--unfreeze", "GLOB", STRINGS, COMPILING | IN(CHECK), AT(adaptation.unfreeze),
     "train these all the same; repeatable"},
    {"--fsdp", "N", POSITIVE, COMPILING, AT(fsdp),
     "shard parameters, gradients and optimizer state, and the batch, over N ranks"},
    {"--keep-gathered", NULL, SWITCH, COMPILING, AT(keep_gathered),
     "with --fsdp, keep parameters whole for the backward pass (ZeRO-2)"},
    {"--tp", "N", POSITIVE, COMPILING, AT(tp), "split matmuls, heads and the vocabulary over N ranks"},
    {"--dp", "N", POSITIVE, COMPILING, AT(dp), "split the batch over N copies; the three multiply"},
    {"--timeout", "SECONDS", NUMBER, EXECUTING, AT(timeout),
     "how long to wait for another rank (default 600)"},
    {"--micro-batches", "N", POSITIVE, COMPILING, AT(micro_batches),
     "take the batch in N turns, to save memory"},
    {"--recompute", "WHAT", STRING, COMPILING, AT(recompute),
     "none, or all: compute activations again in the backward pass", recompute_words},
    {"--memory-limit", "SIZE", SIZE, COMPILING, AT(memory_limit),
     "choose those two so that a rank fits, as in 24GiB or 500M"},
};

static bool parse_count(const Flag *flag, const char *text, int64_t *count, Error *error) {
    char *end;
    errno = 0;
    *count = strtoll(text, &end, 10);
    int least = flag->kind != COUNT;
    return (end != text && !*end && !errno && *count >= least) ||
           FAIL(error, "%s takes a whole number from %d up, not '%s'", flag->name, least, text);
}

static bool parse_number(const Flag *flag, const char *text, double *number, Error *error) {
    char *end;
    *number = strtod(text, &end);
    return (end != text && !*end && isfinite(*number) && *number >= 0) ||
           FAIL(error, "%s takes a number from 0 up, not '%s'", flag->name, text);
}

// K, M, G and T are powers of 1024, as are KiB and the rest. KB and the rest are powers of 1000.
static bool parse_size(const Flag *flag, const char *text, int64_t *bytes, Error *error) {
    static const char prefixes[] = "KMGT";
    char *unit;
    double size = strtod(text, &unit);
    unit += strspn(unit, " ");
    const char *prefix = *unit ? strchr(prefixes, toupper((unsigned char)*unit)) : NULL;
    if (prefix) size *= pow(strcasecmp(++unit, "B") ? 1024 : 1000, (double)(prefix - prefixes + 1));
    bool valid = size >= 1 && size < 0x1p62 &&
                 (!*unit || !strcasecmp(unit, "B") || (prefix && !strcasecmp(unit, "iB")));
    *bytes = valid ? (int64_t)size : 0;
    return valid || FAIL(error, "%s takes a size such as 24GiB or 500M, not '%s'", flag->name, text);
}

static bool parse_word(const Flag *flag, const char *text, int64_t *index, Error *error) {
    int found = 0;
    bool ok = json_expect_word(&(Json){JSON_STRING, .string = text}, flag->words, flag->name, &found, error);
    *index = found;
    return ok;
}

static bool set_flag(const Flag *flag, const char *value, Arguments *arguments, Error *error) {
    void *field = (char *)arguments + flag->offset;
    switch (flag->kind) {
    case SWITCH: *(bool *)field = true; return !value || FAIL(error, "%s takes no value", flag->name);
    case STRING:
        *(const char **)field = value;
        return flag->words ? parse_word(flag, value, &(int64_t){0}, error)
                           : *value || FAIL(error, "%s needs a value", flag->name);
    case STRINGS: VEC_PUSH(&arguments->arena, *(Strings *)field, value); return true;
    case POSITIVES:
        VEC_PUSH(&arguments->arena, *(Counts *)field, 0);
        return parse_count(flag, value, &((Counts *)field)->items[((Counts *)field)->count - 1], error);
    case NUMBER: return parse_number(flag, value, field, error);
    case WORD: return parse_word(flag, value, field, error);
    case SIZE: return parse_size(flag, value, field, error);
    default: return parse_count(flag, value, field, error);
    }
}

// Takes "--name=value" and "-Dvalue" too, setting `value`.
static const Flag *find_flag(CommandId command, const char *name, const char *word, const char **value,
                             Arena *arena, Error *error) {
    bool is_long = starts_with(word, "--");
    size_t length = is_long ? strcspn(word, "=") : 2;
    *value = word[length] ? word + length + is_long : NULL;
    Suggestion near = {.wanted = arena_substring(arena, word, length)};
    for (const Flag *flag = flags; flag < flags + COUNT_OF(flags); flag++) {
        if (!(flag->commands & IN(command))) continue;
        if (!strcmp(flag->name, near.wanted)) return flag;
        if (is_long) suggest(&near, flag->name);
    }
    error_set(error, STATUS_BAD_INPUT, "%s has no flag %s%s", name, word,
              near.best ? did_you_mean(&near).text : "; see --help");
    return NULL;
}

bool parse_arguments(CommandId command, const char *name, const char *const *words, Arguments *arguments,
                     Error *error) {
    *arguments = (Arguments){
        .command = command, .words = words, .adaptation.alpha = -1, .temperature = -1, .top_p = -1};
    arguments->train = (TrainOptions){.steps = -1,
                                      .epochs = -1,
                                      .seed = -1,
                                      .save_every = -1,
                                      .eval_every = -1,
                                      .lr = -1,
                                      .weight_decay = -1,

                                      .warmup = -1,
                                      .schedule = -1};
    for (; *words; words++) {
        const char *word = *words, *value;
        if (!strcmp(word, "--help") || !strcmp(word, "-h")) {
            arguments->help = true;
            return true;
        }
        if (word[0] != '-' || !word[1]) {
            if (arguments->path && command != TEST && command != DIFF)
                return FAIL(error, "unexpected argument '%s' for %s; see --help", word, name);
            VEC_PUSH(&arguments->arena, arguments->paths, word);
            arguments->path = arguments->paths.items[0];
            continue;
        }
        const Flag *flag = find_flag(command, name, word, &value, &arguments->arena, error);
        if (!flag) return false;
        if (flag->kind != SWITCH && !value && !(value = *++words))
            return FAIL(error, "%s needs a value", flag->name);
        if (!set_flag(flag, value, arguments, error)) return false;
        if ((flag->commands & EXECUTING) != EXECUTING) continue;
        VEC_PUSH(&arguments->arena, arguments->how, flag->name);
        if (value) VEC_PUSH(&arguments->arena, arguments->how, value);
    }
    return arguments->adaptation.alpha != 0 || FAIL(error, "--lora-alpha must be over 0");
}

bool flag_of(CommandId command, int index, FlagHelp *help) {
    for (const Flag *flag = flags; flag < flags + COUNT_OF(flags); flag++) {
        if (!(flag->commands & IN(command)) || index--) continue;
        *help = (FlagHelp){flag->name, flag->value_name ? flag->value_name : "", flag->help,
                           flag->offset == AT(dump) ? pass_names : flag->words};
        return true;
    }
    return false;
}

void describe_flags(CommandId command, Text *out) {
    enum { HELP_COLUMN = 24 };
    FlagHelp flag;
    for (int i = 0; flag_of(command, i, &flag); i++)
        text_printf(out, "  %s %-*s%s\n", flag.name, HELP_COLUMN - (int)strlen(flag.name), flag.value_name,
                    flag.help);
    if ((DUMPING | IN(OPT)) & IN(command))
        text_printf(out, "\nA pass is %s.\nPass names and the IR's text may change between versions.\n",
                    phrase_words(pass_names).text);
}

bool engine_options(Arguments *arguments, EngineOptions *options, Error *error) {
    *options = (EngineOptions){arguments->path,
                               .target = arguments->target,
                               .inference = arguments->inference,
                               .will_run = arguments->command != COMPILE && arguments->command != INSPECT,
                               .dump = arguments->dump_folder && !arguments->dump ? "all" : arguments->dump,

                               .autocast = arguments->autocast,
                               .param_dtype = arguments->param_dtype,
                               .state_dtype = arguments->state_dtype,
                               .tf32 = arguments->tf32,
                               arguments->keep_gathered,
                               arguments->fsdp,
                               arguments->tp,
                               arguments->dp,
                               arguments->micro_batches,
                               arguments->memory_limit,
                               arguments->recompute,
                               arguments->timeout,
                               arguments->adaptation};
    if (arguments->train.steps > INT32_MAX || arguments->train.warmup > INT32_MAX)
        return FAIL(error, "--steps and --warmup are at most %d", INT32_MAX);
    if (arguments->threads > MOST_THREADS) return FAIL(error, "--threads is at most %d", MOST_THREADS);
    options->threads = (int)arguments->threads;
    int pass;
    if (options->dump && strcmp(options->dump, "all") != 0 &&
        !json_expect_word(&(Json){JSON_STRING, .string = options->dump}, pass_names,
                          "--dump-ir, unless it is all,", &pass, error))
        return false;
    for (int i = 0; i < arguments->dims.count; i++) {
        const char *text = arguments->dims.items[i], *equals = strchr(text, '=');
        if (!equals) return FAIL(error, "-D takes DIM=VALUE, as in -D B=8, not '%s'", text);
        VEC_PUSH(&arguments->arena, options->dims,
                 (DimSetting){arena_substring(&arguments->arena, text, (size_t)(equals - text)), equals + 1});
    }
    return true;
}

WeightSource weight_source(const Arguments *arguments) {
    const TrainOptions *shared = &arguments->train;
    return (WeightSource){shared->weights, shared->init_missing, (uint64_t)max64(shared->seed, 0),
                          .lenient = arguments->command == CHECK};
}
