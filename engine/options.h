// The structs that flags fill. Their fields come from flags.def, which says what each one means.
#pragma once

#include "frontend/model.h"
#include "passes/pipeline.h"

// The field for each kind of flag.
#define FIELD_SWITCH bool
#define FIELD_TEXT const char *
#define FIELD_TEXTS Strings     // one for each time that the flag is given
#define FIELD_WORD const char * // one of the flag's words
#define FIELD_CHOICE int64_t    // the place of one of its words
#define FIELD_COUNT int64_t     // from 0
#define FIELD_POSITIVE int64_t  // from 1
#define FIELD_POSITIVES Counts
#define FIELD_SIZE int64_t  // in bytes
#define FIELD_NUMBER double // from 0
#define FIELD_POSITIVE_NUMBER double
#define FIELD_SHARE double // from 0 to 1
#define FIELD_DIMS DimSettings

#define DECLARE_FIELD(field, kind, ...) FIELD_##kind field;

// How to compile. A field that is zero was not given.
typedef struct {
#define HOW_FLAG DECLARE_FIELD
#include "engine/flags.def"
} How;

// These add to a plan's own flags, or override them.
typedef struct {
    const char *path;
#define ENGINE_FLAG DECLARE_FIELD
#include "engine/flags.def"
    How how;
    Intent intent;
    bool will_run;  // so the target must be one that this machine can run
    bool generates; // and does nothing else
    DumpSink dumps;
    Sink warnings;
    bool alone;           // so the plan's mesh is ignored
    bool embedded;        // in a caller's program, which by default shards over all the tasks of its job
    Strings weights;      // that will be loaded, which tell whether text may be read as bytes
    struct Engine *owner; // whose device and weights to share, if any; it must be settled
} EngineOptions;

// A number that was not given is 0 if it must be positive, and otherwise negative.
typedef struct {
#define TRAINING_FLAG DECLARE_FIELD
#include "engine/flags.def"
    const char *folder; // the command's -o
    bool profile;       // its --profile, or --trace
} TrainOptions;

typedef enum {
    COMPILE,
    RUN,
    TRAIN,
    EVAL,
    GENERATE,
    BENCH,
    INSPECT,
    CHECK,
    IMPORT,
    MERGE,
    TEST,
    DIFF,
    OPT,
    PRINT,
    COMMAND_COUNT,
    LIBRARY_COMPILE,
    LIBRARY_LOAD,
    LIBRARY_TRAIN,
} CommandId;

// What a command, or a function of the library, was given.
typedef struct {
    Arena arena;
    CommandId command;
    const char *const *words;
    bool help;
    const char *path;
    Strings paths;     // the first is `path`
    Strings how_words; // the flags that any command which runs a model takes, as they were given
#define COMMAND_FLAG DECLARE_FIELD
#include "engine/flags.def"
    TrainOptions train;
    EngineOptions engine;
} Arguments;
