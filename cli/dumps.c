// Where dumps of the IR go.
#include <stdio.h>
#include <string.h>

#include "base/files.h"
#include "cli/cli.h"

const char *dump_path(const char *folder, const char *pass, Arena *arena) {
    return arena_format(arena, "%s/%02d-%s.ir", folder, word_index(pass_names, pass), pass);
}

// With --json, standard output holds the one object and nothing else.
void write_dump(void *context, const char *pass, const char *text) {
    DumpWriter *writer = context;
    Arguments *arguments = writer->arguments;
    const char *path = arguments->command == OPT ? arguments->output : NULL;
    if (arguments->dump_folder && make_folders(arguments->dump_folder, 0777, &writer->error))
        path = dump_path(arguments->dump_folder, pass, &arguments->arena);
    if (path)
        (void)!write_file(path, (Bytes){text, strlen(text)}, &writer->error);
    else if (!writer->error.status)
        fputs(text, arguments->json ? stderr : stdout);
}

bool finish_dumps(const DumpWriter *writer, Error *error) {
    if (writer->error.status) error_set(error, writer->error.status, "%s", writer->error.message);
    return !error->status;
}
