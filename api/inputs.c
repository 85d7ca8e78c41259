// The files that a context has read, which no call may replace.
#include "api/library.h"

void remember_file(Arena *arena, Strings *files, const char *path) {
    if (path_exists(path)) VEC_PUSH(arena, *files, path_resolve(arena, path));
}

bool spares_files(const Strings *inputs, const char *output, Error *error) {
    for (int i = 0; i < inputs->count; i++)
        if (path_exists(inputs->items[i]) && is_same_file(output, inputs->items[i]))
            return FAIL(error, "writing %s would replace %s, which is an input; choose another path", output,
                        inputs->items[i]);
    return true;
}

bool spares_inputs(tpcc_context *context, const char *output) {
    return spares_files(&context->model_files, output, &context->error) &&
           spares_files(&context->provenance.files, output, &context->error);
}
