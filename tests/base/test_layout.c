// Each folder includes only those above it in docs/architecture.md, and the runtime only the first two.
#include <string.h>

#include "ir/op.h"
#include "support/support.h"

static const char *const folders[] = {"base",    "model",   "ir",     "frontend", "passes",
                                      "codegen", "runtime", "engine", "train",    "diagnose",
                                      "api",     "cli",     NULL};

static bool may_include(int folder, int included) {
    bool is_runtime = !strcmp(folders[folder], "runtime");
    return included == folder || included < (is_runtime ? word_index(folders, "ir") : folder);
}

static void includes_point_upwards(void **state) {
    for (int folder = 0; folders[folder]; folder++) {
        char *lines =
            (char *)shell(0, "cd \"$SOURCE\" && grep -rE '^#include \"[a-z]+/' %s", folders[folder]);
        for (char *line; (line = strtok_r(lines, "\n", &lines));) {
            const char *path = strchr(line, '"') + 1;
            int included = word_index(folders, arena_substring(&test_arena, path, strcspn(path, "/")));
            if (included < 0 || !may_include(folder, included)) fail_test(FORMAT("out of order: %s", line));
        }
    }
}

// The other folders have tables, of ops, layers, passes or devices, whose entries may call back.
static void no_files_call_each_other_in_a_circle(void **state) {
    const char *order = shell(0,
                              "\"$SOURCE/tests/base/calls_between_files.sh\" \"$(dirname '%s')\" | "
                              "grep -E '^(base|model|frontend|engine|train|diagnose)/[^/]* ' | tsort",
                              TPCC_COMMAND);
    expect_contains(order, "engine/engine.c");
}

static void sharding_names_no_library_op(void **state) {
    for (int i = 0; op_at(i); i++)
        if (op_at(i)->kind == KIND_LIBRARY)
            shell(1, "grep -rw op_%s \"$SOURCE/passes/shard\"", op_at(i)->name);
}

static void the_manual_lists_the_folders_in_that_order(void **state) {
    const char *page = read_text(SOURCE_FOLDER "/docs/architecture.md");
    for (const char *const *folder = folders; *folder; folder++) {
        page = strstr(page, FORMAT("\n| `%s/` |", *folder));
        if (!page) fail_test(FORMAT("%s/ is missing, or out of order", *folder));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(includes_point_upwards),
        cmocka_unit_test(no_files_call_each_other_in_a_circle),
        cmocka_unit_test(sharding_names_no_library_op),
        cmocka_unit_test(the_manual_lists_the_folders_in_that_order),
    };
    return RUN_TESTS(tests);
}
