#include "model/toolkit.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>

#include "base/files.h"

// Where a root keeps its libraries: as a toolkit or conda does, as a Python environment with NVIDIA's wheels,
// or as a folder of those wheels. CUDA 12's have a folder each, and most of CUDA 13's share nvidia/cu13.
static const char *const layouts[] = {"lib64", "lib", "lib/python3*/*-packages/nvidia/*/lib", "nvidia/*/lib"};

typedef struct {
    const char *const *names;
    Arena *arena;
    Strings paths;
} Search;

static const char *escape_for_glob(const char *path, Arena *arena) {
    Text text = {0};
    for (const char *c = path; *c; c++) {
        if (strchr("*?[\\", *c)) text_put(&text, "\\");
        text_append(&text, c, 1);
    }
    return text_finish(&text, arena).data;
}

static void search_root(Search *search, const char *root) {
    if (!root || !*root) return;
    Arena *arena = search->arena;
    const char *escaped = escape_for_glob(root, arena);
    for (const char *const *name = search->names; *name; name++)
        for (int layout = 0; layout < COUNT_OF(layouts); layout++) {
            glob_t found = {0};
            glob(arena_format(arena, "%s/%s/%s", escaped, layouts[layout], *name), 0, NULL, &found);
            for (size_t i = 0; i < found.gl_pathc; i++)
                VEC_PUSH(arena, search->paths, arena_string(arena, found.gl_pathv[i]));
            globfree(&found);
        }
}

// A relative entry is passed over, so that no code is loaded from wherever the user happens to stand.
static void search_listed(Search *search, const char *variable, const char *way_to_root) {
    char *rest = arena_string(search->arena, getenv(variable) ? getenv(variable) : "");
    for (const char *entry; (entry = strsep(&rest, ":"));)
        if (*entry == '/') search_root(search, arena_format(search->arena, "%s%s", entry, way_to_root));
}

static const char *folder_of(const struct link_map *loaded, Arena *arena) {
    char path[PATH_MAX];
    bool is_program = !*loaded->l_name;
    if (is_program && !realpath("/proc/self/exe", path)) return NULL;
    return path_folder(arena, is_program ? path : loaded->l_name);
}

// pip puts the command in ENVIRONMENT/bin, and the library in site-packages/tpcc.
static void search_own_installation(Search *search) {
    Dl_info symbol;
    struct link_map *own;
    if (!dladdr1(layouts, &symbol, (void **)&own, RTLD_DL_LINKMAP)) return;
    const char *folder = folder_of(own, search->arena);
    if (folder) search_root(search, path_join(search->arena, folder, ".."));
}

Strings toolkit_paths(const char *const *names, Arena *arena) {
    Search search = {names, arena};
    search_root(&search, getenv("CUDA_HOME"));
    search_root(&search, getenv("CUDA_PATH"));
    for (const char *const *name = names; *name; name++) VEC_PUSH(arena, search.paths, *name);
    search_root(&search, "/usr/local/cuda");
    search_root(&search, "/opt/cuda");
    search_root(&search, getenv("VIRTUAL_ENV"));
    search_root(&search, getenv("CONDA_PREFIX"));
    search_own_installation(&search);
    search_listed(&search, "PYTHONPATH", "");
    search_listed(&search, "PATH", "/..");
    return search.paths;
}

void *open_toolkit_library(const char *const *names) {
    Arena arena = {0};
    Strings paths = toolkit_paths(names, &arena);
    void *library = NULL;
    for (int i = 0; !library && i < paths.count; i++) library = dlopen(paths.items[i], RTLD_NOW);
    arena_free(&arena);
    return library;
}
