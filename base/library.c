#include "base/library.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

void *open_toolkit_library(const char *const *names, Arena *arena, const char **prefix) {
    const char *const toolkits[] = {getenv("CUDA_HOME"), getenv("CUDA_PATH"), "", "/usr/local/cuda",
                                    "/opt/cuda"};
    for (int t = 0; t < COUNT_OF(toolkits); t++)
        for (const char *const *name = names; toolkits[t] && *name; name++) {
            const char *folder = *toolkits[t] ? arena_format(arena, "%s/lib64/", toolkits[t]) : "";
            void *library = dlopen(arena_format(arena, "%s%s", folder, *name), RTLD_NOW);
            if (prefix) *prefix = folder;
            if (library) return library;
        }
    return NULL;
}

const char *find_functions(void *library, const LibraryFunction *functions, int count) {
    for (int i = 0; i < count; i++) {
        void *symbol = dlsym(library, functions[i].name);
        if (!symbol) return functions[i].name;
        memcpy(functions[i].pointer, &symbol, sizeof symbol);
    }
    return NULL;
}
