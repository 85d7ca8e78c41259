// Where dumps of the IR go, and the opt command.
#include <stdio.h>
#include <string.h>

#include "diagnose/opt.h"
#include "base/bounds.h"
#include "base/files.h"
#include "cli/cli.h"

// With --json, standard output holds the one object and nothing else.
void write_dump(void *context, const char *pass, const char *text) {
    DumpWriter *writer = context;
    Arguments *arguments = writer->arguments;
    const char *path = arguments->command == OPT ? arguments->output : NULL;
    if (arguments->dump_folder && make_folders(arguments->dump_folder, 0777, &writer->error))
        path = arena_format(&arguments->arena, "%s/%02d-%s.ir", arguments->dump_folder,
                            word_index(pass_names, pass), pass);
    if (path)
        (void)!write_file(path, (Bytes){text, strlen(text)}, &writer->error);
    else if (!writer->error.status)
        fputs(text, arguments->json ? stderr : stdout);
}

bool finish_dumps(const DumpWriter *writer, Error *error) {
    if (writer->error.status) error_set(error, writer->error.status, "%s", writer->error.message);
    return !error->status;
}

bool opt_command(Arguments *arguments, Error *error) {
    DumpWriter writer = {arguments};
    Strings passes = split_list(arguments->passes, &arguments->arena);
    Bytes text;
    return read_file_up_to(&arguments->arena, strcmp(arguments->path, "-") ? arguments->path : "/dev/stdin",
                           LARGEST_PLAN, &text, error) &&
           (strlen(text.data) == text.length ||
            FAIL(error, "%s is not text; opt takes what --dump-ir writes", arguments->path)) &&
           run_passes_on_text(arguments->path, text.data, &passes, (DumpSink){write_dump, &writer},
                              (Sink){print_warning}, error) &&
           finish_dumps(&writer, error);
}
