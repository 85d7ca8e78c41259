// The opt command.
#include <string.h>

#include "base/bounds.h"
#include "base/files.h"
#include "cli/cli.h"
#include "diagnose/opt.h"

bool opt_command(Arguments *arguments, Error *error) {
    DumpWriter writer = {arguments};
    Strings passes = split_list(arguments->passes, &arguments->arena);
    Bytes text;
    return guard_inputs(arguments, NULL, error) &&
           read_file_up_to(&arguments->arena, strcmp(arguments->path, "-") ? arguments->path : "/dev/stdin",
                           LARGEST_PLAN, &text, error) &&
           (strlen(text.data) == text.length ||
            FAIL(error, "%s is not text; opt takes what --dump-ir writes", arguments->path)) &&
           run_passes_on_text(arguments->path, text.data, &passes, (DumpSink){write_dump, &writer},
                              (Sink){print_warning}, error) &&
           finish_dumps(&writer, error);
}
