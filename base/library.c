#include "base/library.h"

#include <dlfcn.h>
#include <link.h>
#include <string.h>

#include "base/files.h"

void *open_library_beside(void *library, const char *name) {
    struct link_map *loaded;
    if (dlinfo(library, RTLD_DI_LINKMAP, &loaded)) return NULL;
    Arena arena = {0};
    void *neighbour = dlopen(path_join(&arena, path_folder(&arena, loaded->l_name), name), RTLD_NOW);
    arena_free(&arena);
    return neighbour;
}

const char *find_functions(void *library, const LibraryFunction *functions, int count) {
    for (int i = 0; i < count; i++) {
        void *symbol = dlsym(library, functions[i].name);
        if (!symbol) return functions[i].name;
        memcpy(functions[i].pointer, &symbol, sizeof symbol);
    }
    return NULL;
}
