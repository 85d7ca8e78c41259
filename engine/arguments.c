#include "engine/arguments.h"

#include <string.h>

static void *field_of(Arguments *arguments, const Flag *flag) { return (char *)arguments + flag->offset; }

static void mark_absent(Arguments *arguments) {
    for (const Flag *flag = all_flags; flag->name; flag++) {
        if (!flag->absent) continue;
        if (flag->kind == FLAG_NUMBER || flag->kind == FLAG_SHARE)
            *(double *)field_of(arguments, flag) = flag->absent;
        else
            *(int64_t *)field_of(arguments, flag) = flag->absent;
    }
}

// Takes "--name=value" and "-Dvalue" too, setting `value`.
static const Flag *find_flag(CommandId command, const char *name, const char *word, const char **value,
                             Arena *arena, Error *error) {
    bool is_long = starts_with(word, "--");
    size_t length = is_long ? strcspn(word, "=") : 2;
    *value = word[length] ? word + length + is_long : NULL;
    Suggestion near = {.wanted = arena_substring(arena, word, length)};
    for (const Flag *flag = all_flags; flag->name; flag++) {
        if (!command_takes(command, flag)) continue;
        if (!strcmp(flag->name, near.wanted)) return flag;
        if (is_long) suggest(&near, flag->name);
    }
    error_set(error, STATUS_BAD_INPUT, "%s has no flag %s%s", name, word,
              near.best ? did_you_mean(&near).text : "; see --help");
    return NULL;
}

static bool add_path(Arguments *arguments, const char *name, const char *word, Error *error) {
    bool takes_several = arguments->command == TEST || arguments->command == DIFF;
    if (arguments->path && !takes_several)
        return FAIL(error, "unexpected argument '%s' for %s; see --help", word, name);
    VEC_PUSH(&arguments->arena, arguments->paths, word);
    arguments->path = arguments->paths.items[0];
    return true;
}

static bool add_flag(Arguments *arguments, const Flag *flag, const char *value, Error *error) {
    Arena *arena = &arguments->arena;
    if (flag->kind == FLAG_SWITCH && value) return FAIL(error, "%s takes no value", flag->name);
    if (flag->kind != FLAG_SWITCH && !value) return FAIL(error, "%s needs a value", flag->name);
    if (flag_is_for_any_run(flag)) {
        VEC_PUSH(arena, arguments->how_words, flag->name);
        if (value) VEC_PUSH(arena, arguments->how_words, value);
    }
    return parse_flag(flag, value, field_of(arguments, flag), arena, error);
}

bool parse_arguments(CommandId command, const char *name, const char *const *words, Arguments *arguments,
                     Error *error) {
    *arguments = (Arguments){.command = command, .words = words};
    mark_absent(arguments);
    for (; *words; words++) {
        const char *word = *words, *value;
        if (!strcmp(word, "--help") || !strcmp(word, "-h")) {
            arguments->help = true;
            return true;
        }
        if (word[0] != '-' || !word[1]) {
            if (!add_path(arguments, name, word, error)) return false;
            continue;
        }
        const Flag *flag = find_flag(command, name, word, &value, &arguments->arena, error);
        if (!flag) return false;
        if (flag->kind != FLAG_SWITCH && !value) value = *++words;
        if (!add_flag(arguments, flag, value, error)) return false;
    }
    return arguments->train.warmup < 0 || arguments->train.warmup_share < 0 ||
           FAIL(error, "give either --warmup or --warmup-share");
}

static Intent intent_of(const Arguments *arguments) {
    switch (arguments->command) {
    case LIBRARY_COMPILE:
    case LIBRARY_LOAD: return MAY_TRAIN;
    case EVAL:
    case GENERATE: return NEVER_TRAINS;
    case RUN: return arguments->gradients ? WILL_TRAIN : NEVER_TRAINS;
    default: return WILL_TRAIN;
    }
}

bool engine_options(const Arguments *arguments, EngineOptions *options, Error *error) {
    *options = arguments->engine;
    options->path = arguments->path;
    options->will_run = arguments->command != COMPILE && arguments->command != INSPECT;
    options->intent = intent_of(arguments);
    options->generates = arguments->command == GENERATE;
    options->weights = arguments->train.weights;
    if (arguments->dump_folder && !options->dump) options->dump = "all";
    if (!options->dump || !strcmp(options->dump, "all")) return true;
    int pass;
    return json_expect_word(&(Json){JSON_STRING, .string = options->dump}, pass_names,
                            "--dump-ir, unless it is all,", &pass, error);
}

WeightSource weight_source(const Arguments *arguments) {
    const TrainOptions *shared = &arguments->train;
    return (WeightSource){shared->weights, shared->init_missing, (uint64_t)max64(shared->seed, 0),
                          .lenient = arguments->command == CHECK};
}

Strings split_list(const char *list, Arena *arena) {
    Strings items = {0};
    for (const char *rest = list; rest; rest = strchr(rest, ',') ? strchr(rest, ',') + 1 : NULL) {
        const char *item = arena_substring(arena, rest, strcspn(rest, ","));
        if (strings_find(&items, item) < 0) VEC_PUSH(arena, items, item);
    }
    return items;
}
