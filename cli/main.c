#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"

static bool find_command(const char *name, CommandId *id, Error *error) {
    Suggestion near = {.wanted = name};
    for (*id = 0; *id < COMMAND_COUNT; ++*id) {
        if (!strcmp(commands[*id].name, name)) return true;
        suggest(&near, commands[*id].name);
    }
    for (const TextCommand *command = text_commands; command->name; command++) suggest(&near, command->name);
    return FAIL(error, "unknown command '%s'%s", name,
                near.best ? did_you_mean(&near).text : "; see tpcc --help");
}

static void print_overview(Text *out) {
    text_put(out, "tpcc compiles a model, written as a JSON graph, into a fused native training "
                  "step.\n\nusage: tpcc COMMAND [ARGUMENTS]\n\n");
    for (const TextCommand *command = text_commands; command->name; command++)
        text_printf(out, "  %-9s %s\n", command->name, command->summary);
    text_put(out, "\n");
    for (int i = 0; i < COMMAND_COUNT; i++)
        text_printf(out, "  %-9s %s\n", commands[i].name, commands[i].summary);
    text_put(
        out,
        "\nThe first three come with the Python package. Run `tpcc COMMAND --help` for its flags. To start:\n"
        "  tpcc tune HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --lora all-linear -o run\n"
        "  tpcc train models/gpt-mini.json --data notes.txt --steps 500 --lr 0.002 -o run\n\n"
        "Kernels are cached in $TPCC_CACHE_DIR (default ~/.cache/tpcc), and compiled with $TPCC_CC (default "
        "cc).\n"
        "Exit status: 0 done, 1 a check failed or training diverged, 2 bad model, data or usage, 3 the "
        "environment failed,\n75 a signal stopped training, which was saved.\n");
}

static void print_help(CommandId id, Text *out) {
    const Command *command = &commands[id];
    text_printf(out, "usage: tpcc %s %s\n\n%s\n\n", command->name, command->usage, command->details);
    describe_flags(id, out);
}

static bool dispatch(char **words, Text *out, Error *error) {
    static const char *const help_words[] = {"help", "--help", "-h", NULL};
    bool help = word_index(help_words, *words) >= 0;
    CommandId id;
    if (!strcmp(*words, "--version")) {
        text_put(out, "tpcc " TPCC_VERSION "\n");
        return true;
    }
    if (help && !words[1]) {
        print_overview(out);
        return true;
    }
    for (const TextCommand *command = text_commands; command->name; command++)
        if (!strcmp(command->name, words[help]))
            return hand_to_python(
                command->name, help ? (const char *const[]){"--help", NULL} : (const char *const *)words + 1,
                error);
    if (!find_command(words[help], &id, error)) return false;
    Arguments arguments = {.help = true};
    const Command *command = &commands[id];
    bool ok = help || parse_arguments(id, command->name, (const char *const *)words + 1, &arguments, error);
    if (ok && arguments.help)
        print_help(id, out);
    else if (ok)
        ok = arguments.path ? command->run(&arguments, error)
                            : FAIL(error, "usage: tpcc %s %s", command->name, command->usage);
    arena_free(&arguments.arena);
    return ok;
}

static void end_process(void *context, bool internal, const char *message) {
    fprintf(stderr, "tpcc: %s\n", message);
    if (internal) abort();
    _Exit(STATUS_ENVIRONMENT);
}

int main(int count, char **words) {
    Text out = {0};
    Error error = {0};
    on_fatal((FatalHandler){end_process});
    signal(SIGXFSZ, SIG_IGN); // so that a file size limit is a write error, which is reported
    if (count < 2) {
        print_overview(&out);
        error.status = STATUS_BAD_INPUT;
    } else if (!dispatch(words + 1, &out, &error)) {
        INVARIANT(error.status != STATUS_OK);
    }
    fputs(text_string(&out), count < 2 ? stderr : stdout);
    text_free(&out);
    if (fflush(stdout) || ferror(stdout))
        error_set(&error, STATUS_ENVIRONMENT, "cannot write to standard output: %s", strerror(errno));
    // Most faults strike every rank. The first one's exit ends the others before they repeat it.
    if (error.status == STATUS_STOPPED && find_task().rank) *error.message = '\0';
    if (error.status && find_task().rank) sleep(3);
    if (*error.message) fprintf(stderr, "%s%s\n", error.located ? "" : "tpcc: ", error.message);
    return (int)error.status;
}
