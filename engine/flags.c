#include "engine/flags.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/import/importer.h"
#include "model/attention.h"
#include "runtime/cpu/pool.h"

#define IN(command) (1U << (command))
#define EXECUTING (IN(RUN) | IN(TRAIN) | IN(EVAL) | IN(GENERATE) | IN(BENCH) | IN(TEST) | IN(LIBRARY_COMPILE))
#define LOADING (IN(RUN) | IN(TRAIN) | IN(EVAL) | IN(GENERATE) | IN(CHECK) | IN(LIBRARY_LOAD))
#define TRAINING (IN(TRAIN) | IN(LIBRARY_TRAIN))
#define STEPPING (TRAINING | IN(LIBRARY_COMPILE))
#define COMPILING (EXECUTING | IN(COMPILE) | IN(INSPECT))
#define DUMPING (COMPILING & ~(IN(LIBRARY_COMPILE) | IN(TEST)))

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})
#define ROW(of_how, field, its_kind, its_name, its_value, its_commands, ...)                                 \
    {.name = (its_name),                                                                                     \
     .value_name = (its_value),                                                                              \
     .kind = FLAG_##its_kind,                                                                                \
     .commands = (its_commands),                                                                             \
     .offset = offsetof(Arguments, field),                                                                   \
     .is_how = (of_how),                                                                                     \
     .help = __VA_ARGS__},

#define COMMAND_FLAG(...) ROW(false, __VA_ARGS__)
#define TRAINING_FLAG(...) ROW(false, train.__VA_ARGS__)
#define ENGINE_FLAG(...) ROW(false, engine.__VA_ARGS__)
#define HOW_FLAG(...) ROW(true, engine.how.__VA_ARGS__)
#define ALSO(...) ROW(false, __VA_ARGS__)

const Flag all_flags[] = {
#include "engine/flags.def"
    {0},
};

bool flag_is_for_any_run(const Flag *flag) { return (flag->commands & EXECUTING) == EXECUTING; }

const Flag *flag_of(CommandId command, int index) {
    for (const Flag *flag = all_flags; flag->name; flag++)
        if (command_takes(command, flag) && !index--) return flag;
    return NULL;
}

void describe_flags(CommandId command, Text *out) {
    enum { HELP_COLUMN = 24 };
    for (const Flag *flag = all_flags; flag->name; flag++) {
        if (!command_takes(command, flag)) continue;
        int width = HELP_COLUMN - (int)strlen(flag->name);
        text_printf(out, "  %s %-*s%s\n", flag->name, width, flag->value_name, flag->help);
    }
    if ((DUMPING | IN(OPT)) & IN(command))
        text_printf(out, "\nA pass is %s.\nPass names and the IR's text may change between versions.\n",
                    phrase_words(pass_names).text);
}

static bool parse_count(const Flag *flag, const char *text, int64_t *count, Error *error) {
    char *end;
    errno = 0;
    *count = strtoll(text, &end, 10);
    int least = flag->kind == FLAG_COUNT ? 0 : 1;
    if (end == text || *end || errno || *count < least)
        return FAIL(error, "%s takes a whole number from %d up, not '%s'", flag->name, least, text);
    if (flag->most && *count > flag->most)
        return FAIL(error, "%s is at most %" PRId64, flag->name, flag->most);
    return true;
}

static bool append_count(const Flag *flag, const char *text, Counts *counts, Arena *arena, Error *error) {
    int64_t count;
    if (!parse_count(flag, text, &count, error)) return false;
    VEC_PUSH(arena, *counts, count);
    return true;
}

static bool parse_number(const Flag *flag, const char *text, double *number, Error *error) {
    char *end;
    *number = strtod(text, &end);
    if (end == text || *end || !isfinite(*number) || *number < 0)
        return FAIL(error, "%s takes a number from 0 up, not '%s'", flag->name, text);
    if (flag->kind == FLAG_POSITIVE_NUMBER && *number == 0)
        return FAIL(error, "%s must be over 0", flag->name);
    if (flag->kind == FLAG_SHARE && *number > 1)
        return FAIL(error, "%s takes a share from 0 to 1, not '%s'", flag->name, text);
    return true;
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

static bool parse_choice(const Flag *flag, const char *text, int64_t *index, Error *error) {
    int found = 0;
    bool ok = json_expect_word(&(Json){JSON_STRING, .string = text}, flag->words, flag->name, &found, error);
    *index = found;
    return ok;
}

static bool append_dim(const char *text, DimSettings *dims, Arena *arena, Error *error) {
    const char *equals = strchr(text, '=');
    if (!equals) return FAIL(error, "-D takes DIM=VALUE, as in -D B=8, not '%s'", text);
    const char *name = arena_substring(arena, text, (size_t)(equals - text));
    if (starts_with(name, "--")) return FAIL(error, "-D %s: that is not a dim's name", name);
    VEC_PUSH(arena, *dims, (DimSetting){name, equals + 1});
    return true;
}

bool parse_flag(const Flag *flag, const char *text, void *field, Arena *arena, Error *error) {
    switch (flag->kind) {
    case FLAG_SWITCH: *(bool *)field = true; return true;
    case FLAG_TEXT: *(const char **)field = text; return *text || FAIL(error, "%s needs a value", flag->name);
    case FLAG_TEXTS: VEC_PUSH(arena, *(Strings *)field, text); return true;
    case FLAG_WORD: *(const char **)field = text; return parse_choice(flag, text, &(int64_t){0}, error);
    case FLAG_CHOICE: return parse_choice(flag, text, field, error);
    case FLAG_COUNT:
    case FLAG_POSITIVE: return parse_count(flag, text, field, error);
    case FLAG_POSITIVES: return append_count(flag, text, field, arena, error);
    case FLAG_SIZE: return parse_size(flag, text, field, error);
    case FLAG_NUMBER:
    case FLAG_SHARE:
    case FLAG_POSITIVE_NUMBER: return parse_number(flag, text, field, error);
    case FLAG_DIMS: return append_dim(text, field, arena, error);
    }
    return false;
}
