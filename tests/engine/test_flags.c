// What follows from a flag's entry. These go through the table, so a new flag is tested as it is added.
#include <string.h>

#include "engine/arguments.h"
#include "support/support.h"

static const char *sample_value(const Flag *flag) {
    if (flag->kind == FLAG_SWITCH) return NULL;
    if (!flag->words) return "3";
    // A default, which plans leave out, comes first or is "none".
    return flag->words[1] && strcmp(flag->words[1], "none") != 0 ? flag->words[1] : flag->words[0];
}

// The key of a program compiled with that flag, once a plan has kept it. Some flags need --lora.
static const char *key_through_plan(const Flag *flag) {
    const char *const words[] = {"--lora", "*", flag ? flag->name : NULL, flag ? sample_value(flag) : NULL,
                                 NULL};
    Arguments arguments;
    Error error = {0};
    EXPECT(parse_arguments(COMPILE, "compile", words, &arguments, &error), &error);
    Plan plan = {0};
    keep_how(&plan, &arguments.engine.how);
    How how;
    DimSettings dims;
    EXPECT(read_how(&plan, &how, &dims, &error), &error);
    Text key = {0};
    describe_how(&how, &key);
    plan_free(&plan);
    arena_free(&arguments.arena);
    return text_finish(&key, &test_arena).data;
}

static void a_plan_keeps_each_flag_that_says_how_to_compile(void **state) {
    const char *plain = key_through_plan(NULL);
    for (const Flag *flag = all_flags; flag->name; flag++) {
        if (!flag->is_how) continue;
        const char *key = key_through_plan(flag), *value = sample_value(flag);
        assert_string_not_equal(key, plain);
        expect_contains(key, FORMAT(" %s=%s", flag->name, value ? value : "1"));
    }
}

static void no_command_has_two_flags_of_one_name(void **state) {
    for (const Flag *flag = all_flags; flag->name; flag++)
        for (const Flag *other = flag + 1; other->name; other++)
            if (flag->commands & other->commands) assert_string_not_equal(flag->name, other->name);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_plan_keeps_each_flag_that_says_how_to_compile),
        cmocka_unit_test(no_command_has_two_flags_of_one_name),
    };
    return RUN_TESTS(tests);
}
