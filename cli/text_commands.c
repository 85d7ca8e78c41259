// The commands that work on text live in the Python package, with the tokenizers and templates that define
// it.
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"

#define PROGRAM "tpcc-text"

const TextCommand text_commands[] = {
    {"tune", "fine-tune a Hugging Face model on a file of conversations"},
    {"chat", "talk to a model, or to a run that tune wrote"},
    {"export", "write a run for transformers, peft or llama.cpp"},
    {0},
};

// pip puts both programs in one folder, which need not be on the PATH.
bool hand_to_python(const char *command, const char *const *words, Error *error) {
    Arena arena = {0};
    char self[PATH_MAX] = "";
    if (readlink("/proc/self/exe", self, sizeof self - 1) > 0) setenv("TPCC_COMMAND", self, true);
    const char *beside = path_join(&arena, path_folder(&arena, self), PROGRAM);
    Strings call = {0};
    VEC_PUSH(&arena, call, path_exists(beside) ? beside : PROGRAM);
    VEC_PUSH(&arena, call, command);
    for (; *words; words++) VEC_PUSH(&arena, call, *words);
    VEC_PUSH(&arena, call, NULL);
    fflush(NULL);
    execvp(call.items[0], (char **)call.items);
    if (errno == ENOENT)
        error_set(error, STATUS_ENVIRONMENT,
                  "to work on text, `tpcc %s` needs tpcc's Python package; run `pip install .` in a copy of "
                  "tpcc's source, "
                  "and use the tpcc that it installs",
                  command);
    else
        error_set(error, STATUS_ENVIRONMENT, "cannot run %s: %s", call.items[0], strerror(errno));
    arena_free(&arena);
    return false;
}
