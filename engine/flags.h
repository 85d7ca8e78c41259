// The table of flags, which is made from flags.def.
#pragma once

#include "engine/options.h"

// options.h has the field that each one fills.
typedef enum {
    FLAG_SWITCH,
    FLAG_TEXT,
    FLAG_TEXTS,
    FLAG_WORD,
    FLAG_CHOICE,
    FLAG_COUNT,
    FLAG_POSITIVE,
    FLAG_POSITIVES,
    FLAG_SIZE,
    FLAG_NUMBER,
    FLAG_POSITIVE_NUMBER,
    FLAG_SHARE,
    FLAG_DIMS,
} FlagKind;

// A flag's traits.
enum {
    OF_MODEL = 1,         // it belongs to the model and not to one machine, so Python's save remembers it
    OF_WEIGHTS = 2,       // it decides what the weights are or where, so a plan that shares them inherits it
    OF_RUN = 4,           // a HOW flag that checkpoints note, so that resuming with another value is refused
    MULTIPLIES_RANKS = 8, // its value is a factor of the number of ranks
};

typedef struct {
    const char *name, *value_name, *help;
    FlagKind kind;
    unsigned commands;        // a bit for each CommandId
    size_t offset;            // of its field, in Arguments
    bool is_how;              // it was declared by HOW_FLAG
    const char *const *words; // that its value may be; for a TEXT, completion only offers them
    int absent;               // a number's value when it is not given
    int64_t most;             // a whole number's limit, unless it is 0
    unsigned traits;
} Flag;

// A row with no name ends it.
extern const Flag all_flags[];

static inline bool command_takes(CommandId command, const Flag *flag) {
    return flag->commands & 1U << command;
}
// Whether every command that runs a model takes it.
bool flag_is_for_any_run(const Flag *flag);
// The command's flags, for index from 0 until it returns NULL.
const Flag *flag_of(CommandId command, int index);
void describe_flags(CommandId command, Text *out);
// Parses one value into the flag's field, which may then point into `text`. A switch ignores it.
MUST_USE bool parse_flag(const Flag *flag, const char *text, void *field, Arena *arena, Error *error);
