// Finding the CUDA libraries: in a toolkit, in conda's environment, and in NVIDIA's wheels.
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "codegen/cuda/nvrtc.h"
#include "model/toolkit.h"
#include "support/support.h"

#define WHEELS "lib/python3.12/site-packages/nvidia"

// A name that this machine's own toolkit cannot answer to.
static const char *const names[] = {"libplanted.so.13", "libplanted.so.12", NULL};

static const char *absolute(const char *path) {
    char folder[4096];
    assert_non_null(getcwd(folder, sizeof folder));
    return FORMAT("%s/%s", folder, path);
}

// Returns the first file that the search offers while the variable is set, or NULL.
static const char *find_with(const char *variable, const char *value) {
    const char *before = getenv(variable) ? FORMAT("%s", getenv(variable)) : NULL;
    setenv(variable, value, true);
    Strings paths = toolkit_paths(names, &test_arena);
    assert_int_equal(before ? setenv(variable, before, true) : unsetenv(variable), 0);
    for (int i = 0; i < paths.count; i++)
        if (strchr(paths.items[i], '/')) return paths.items[i];
    return NULL;
}

static void every_layout_is_searched_under_every_root(void **state) {
    static const char *const files[] = {"lib64/libplanted.so.13",
                                        "lib/libplanted.so.12",
                                        WHEELS "/cu13/lib/libplanted.so.13",
                                        WHEELS "/cuda_nvrtc/lib/libplanted.so.12",
                                        "lib/python3.11/dist-packages/nvidia/nccl/lib/libplanted.so.12",
                                        "nvidia/cublas/lib/libplanted.so.12"};
    static const char *const roots[] = {"CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX",
                                        "PYTHONPATH"};
    for (int i = 0; i < COUNT_OF(files); i++) {
        const char *root = absolute(FORMAT("root [%d]", i)), *file = FORMAT("%s/%s", root, files[i]);
        shell(0, "mkdir -p '%s/bin' '%s' && touch '%s'", root, path_folder(&test_arena, file), file);
        for (int r = 0; r < COUNT_OF(roots); r++) {
            const char *found = find_with(roots[r], root);
            assert_non_null(found);
            assert_string_equal(found, file);
        }
        assert_non_null(find_with("PATH", FORMAT("/absent:%s/bin", root)));
        assert_null(find_with("PATH", FORMAT("root [%d]/bin", i)));
    }
}

static void the_newer_of_two_wheels_comes_first(void **state) {
    shell(0, "mkdir -p both/nvidia/cu13/lib both/nvidia/a/lib && "
             "touch both/nvidia/cu13/lib/libplanted.so.13 both/nvidia/a/lib/libplanted.so.12");
    assert_string_equal(find_with("CUDA_HOME", "both"), "both/nvidia/cu13/lib/libplanted.so.13");
}

// A copy of this program stands for the tpcc that pip installs, in an environment that is not active.
static void the_environment_that_holds_the_program_is_searched(void **state) {
    shell(0, "mkdir -p own/bin own/" WHEELS "/cu13/lib && touch own/" WHEELS "/cu13/lib/libplanted.so.13");
    expect_contains(shell(0, "cp /proc/%ld/exe own/bin/search && own/bin/search --list", (long)getpid()),
                    "own/bin/../" WHEELS "/cu13/lib/libplanted.so.13");
}

static const char *file_of(void *library) {
    struct link_map *loaded;
    assert_int_equal(dlinfo(library, RTLD_DI_LINKMAP, &loaded), 0);
    return loaded->l_name;
}

// This machine's NVRTC is linked into a wheel's layout, and the loader says where it took each library from.
static void nvrtc_and_its_builtins_load_from_a_wheel(void **state) {
    Nvrtc nvrtc;
    Error error = {0};
    if (!nvrtc_open(&nvrtc, &error)) {
        print_message("skipped: %s\n", error.message);
        skip();
    }
    assert_non_null(nvrtc.builtins);
    const char *wheel = absolute("venv/" WHEELS "/cu13/lib");
    shell(0, "mkdir -p %s && ln -s '%s' '%s' %s", wheel, file_of(nvrtc.library), file_of(nvrtc.builtins),
          wheel);
    write_json("m.json", "{'tpcc': 1, 'inputs': {'x': {'shape': [4]}}, 'outputs': ['y'],"
                         "'nodes': [{'out': 'y', 'op': 'exp', 'in': ['x']}]}");
    const char *loaded = shell(0, "CUDA_HOME=$PWD/venv TPCC_CACHE_DIR=$PWD/cache LD_DEBUG=files "
                                  "tpcc compile m.json --target cuda:sm_90");
    expect_contains(loaded, FORMAT("calling init: %s/libnvrtc.so", wheel));
    expect_contains(loaded, FORMAT("calling init: %s/libnvrtc-builtins.so", wheel));
}

int main(int count, char **words) {
    if (count > 1 && !strcmp(words[1], "--list")) {
        Strings paths = toolkit_paths(names, &test_arena);
        for (int i = 0; i < paths.count; i++) puts(paths.items[i]);
        return 0;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_layout_is_searched_under_every_root),
        cmocka_unit_test(the_newer_of_two_wheels_comes_first),
        cmocka_unit_test(the_environment_that_holds_the_program_is_searched),
        cmocka_unit_test(nvrtc_and_its_builtins_load_from_a_wheel),
    };
    return RUN_TESTS(tests);
}
