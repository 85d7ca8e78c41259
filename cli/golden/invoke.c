// A case is run through this program's own commands, as a user would run it, so a crash fails only that case.
#include <math.h>
#include <string.h>

#include "base/files.h"
#include "base/process.h"
#include "cli/golden/case.h"

const char *in_case(Case *c, const char *name) { return path_join(&c->arena, c->folder, name); }
const char *in_scratch(Case *c, const char *name) { return path_join(&c->arena, c->scratch, name); }

static bool call(Case *c, const char *const *words) {
    Strings command = {0};
    const char *log = in_scratch(c, arena_format(&c->arena, "%s.txt", words[0])),
               *weights = in_case(c, "weights.safetensors");
    VEC_PUSH(&c->arena, command, "/proc/self/exe");
    for (const char *const *word = words; *word; word++) VEC_PUSH(&c->arena, command, *word);
    for (int i = 0; i < c->arguments->how_words.count; i++)
        VEC_PUSH(&c->arena, command, c->arguments->how_words.items[i]);
    if (path_exists(weights)) VEC_PUSH(&c->arena, command, arena_format(&c->arena, "--weights=%s", weights));
    int status;
    Bytes said;
    if (!run_command(&command, log, &status, &c->error)) return false;
    if (status && read_file(&c->arena, log, &said, &c->error))
        error_set(&c->error, status <= STATUS_ENVIRONMENT ? (Status)status : STATUS_FAILED,
                  "`tpcc %s` ended with status %d:\n%.*s", words[0], status,
                  (int)(said.length - (said.length > 0)), said.data);
    return !c->error.status;
}

bool run_inputs(Case *c, bool gradients) {
    return call(c, (const char *const[]){"run", c->options.path, "--inputs", in_case(c, "inputs.safetensors"),
                                         "-o", in_scratch(c, "out.safetensors"), gradients ? "--grads" : NULL,
                                         NULL});
}

bool run_training(Case *c) {
    return call(c, (const char *const[]){"train", c->options.path, "--data", in_case(c, "data.safetensors"),
                                         "--epochs", "2", "--no-shuffle", "--quiet", "--log",
                                         in_scratch(c, "log"), "-o", in_scratch(c, "run"), NULL});
}

Elements logged(Case *c, const char *key, int64_t *count) {
    VEC(Scalar) values = {0};
    Bytes log;
    for (char *rest = read_file(&c->arena, in_scratch(c, "log"), &log, &c->error) ? (char *)log.data : "",
              *line;
         *rest && (line = strtok_r(rest, "\n", &rest));) {
        const Json *value =
            json_get(json_parse(&c->arena, "log", (Bytes){line, strlen(line)}, &c->error), key);
        VEC_PUSH(&c->arena, values, (Scalar){.f = value && value->kind == JSON_NUMBER ? value->number : NAN});
    }
    *count = values.count;
    return (Elements){NULL, values.items, F32};
}
