// The manual is true: its commands run, and what is generated is up to date.
//
// A comment on the line before a block says what to do with it. `file: NAME` saves it, `slow` leaves it to
// --slow, and `not run` gives a reason. Each page has a folder of its own, which looks like a built checkout.
#include <string.h>

#include "support/support.h"

static bool slow;

static void run_page(const char *path) {
    shell(0,
          "rm -rf page; mkdir -p page/build; "
          "for part in .venv examples include models python scripts tests; do ln -s \"$SOURCE/$part\" page; "
          "done; "
          "ln -s '%s' '%s'/libtpcc.* '%s/grpo' page/build; "
          "cat \"$SOURCE/docs/\"*.md | tee page/notes.txt >page/my-text.txt",
          TPCC_COMMAND, path_folder(&test_arena, TPCC_COMMAND), path_folder(&test_arena, TPCC_COMMAND));
    for (const char *text = read_text(path), *fence; (fence = strstr(text, "\n```"));) {
        const char *body = strchr(fence + 1, '\n') + 1, *end = strstr(body - 1, "\n```"), *above = fence;
        while (above > text && above[-1] != '\n') above--;
        Bytes block = {body, (size_t)(end + 1 - body)};
        Error error = {0};
        text = end + strlen("\n```");
        if (starts_with(above, "<!-- file: ")) {
            above += strlen("<!-- file: ");
            EXPECT(write_file(FORMAT("page/%.*s", (int)strcspn(above, " "), above), block, &error), &error);
        } else if (starts_with(fence, "\n```sh") && !starts_with(above, "<!-- not run: ") &&
                   (slow || !starts_with(above, "<!-- slow"))) {
            EXPECT(write_file("block.sh", block, &error), &error);
            shell(0, "cd page && PATH=$PWD/build:$PATH bash -eux -o pipefail ../block.sh; status=$?; cd ..; "
                     "exit $status");
        }
    }
}

static void its_commands_run(void **state) {
    Strings pages = find_sources("docs/*.md");
    if (lacks_mpi()) skip();
    run_page(SOURCE_FOLDER "/README.md");
    for (int i = 0; i < pages.count; i++) run_page(pages.items[i]);
}

static void generated_references_are_current(void **state) {
    expect_contains(read_text(SOURCE_FOLDER "/docs/ops.md"), shell(0, "tpcc print ops"));
    shell(0, "tpcc print schema >schema.json && cmp schema.json \"$SOURCE/docs/model.schema.json\"");
}

// The front end lists the keys that an object takes when it meets another.
static void the_schema_has_the_front_ends_keys(void **state) {
    static const char *const objects[][2] = {
        {"", "'?': 1"},
        {"properties/train", "'train': {'?': 1}"},
        {"properties/generate", "'generate': {'?': 1}"},
        {"definitions/input", "'inputs': {'x': {'?': 1}}"},
        {"definitions/param", "'params': {'w': {'?': 1}}"},
        {"definitions/init", "'params': {'w': {'shape': [], 'init': {'?': 1}}}"},
        {"definitions/module", "'modules': {'M': {'?': 1}}"}};
    Error error = {0};
    const Json *schema = json_read(&test_arena, SOURCE_FOLDER "/docs/model.schema.json", &error);
    EXPECT(schema, &error);
    for (int i = 0; i < COUNT_OF(objects); i++) {
        const Json *object = schema;
        for (char *rest = FORMAT("%s/properties", objects[i][0]), *key; (key = strtok_r(rest, "/", &rest));)
            object = json_get(object, key);
        char *rest = strstr(shell(2, "tpcc compile %s",
                                  write_json("m.json", FORMAT("{'tpcc': 1, %s}", objects[i][1]))),
                            "which takes ") +
                     strlen("which takes ");
        rest[strcspn(rest, ";")] = '\0';
        int count = 1; // for "comment"
        for (const char *key; (key = strtok_r(rest, ", \n", &rest));)
            if (strcmp(key, "or") != 0 && count++ && !json_get(object, key))
                fail_test(FORMAT("the schema's %s lacks '%s'", objects[i][0], key));
        assert_int_equal(count, object->count);
    }
}

static void completion_knows_commands_flags_and_words(void **state) {
    static const char *const cases[][2] = {{"tr", "train\n"},
                                           {"train --sched", "--schedule\n"},
                                           {"run --autocast b", "bf16\n"},
                                           {"run mod", "\n"}};
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_string_equal(shell(0,
                                  "tpcc print completion >c.bash; bash -c '. ./c.bash; COMP_WORDS=(tpcc %s); "
                                  "COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _tpcc; echo $COMPREPLY'",
                                  cases[i][0]),
                            cases[i][1]);
}

int main(int count, char **arguments) {
    slow = count > 1 && !strcmp(arguments[1], "--slow");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(its_commands_run),
        cmocka_unit_test(generated_references_are_current),
        cmocka_unit_test(the_schema_has_the_front_ends_keys),
        cmocka_unit_test(completion_knows_commands_flags_and_words),
    };
    return RUN_TESTS(tests);
}
