// The text that the JSON writer prints, and that it reads back as what was put in.
#include <float.h>
#include <math.h>
#include <string.h>

#include "base/json.h"
#include "base/json_writer.h"
#include "support/support.h"

// Frees the tree.
static const char *printed(JsonTree *tree, int levels) {
    Text text = {0};
    json_print_indented(&text, tree, levels);
    json_free(tree);
    return text_finish(&text, &test_arena).data;
}

static const Json *parsed(const char *text) {
    Error error = {0};
    const Json *value = json_parse(&test_arena, "printed", (Bytes){text, strlen(text)}, &error);
    EXPECT(value, &error);
    return value;
}

static JsonTree *nested_sample(void) {
    JsonTree *root = json_new_object();
    json_add_integer(root, "step", 1);
    JsonTree *nodes = json_add_list(root, "nodes");
    json_add_integers(json_add_object(nodes, NULL), "shape", (int64_t[]){2, 3}, 2);
    json_add_bool(nodes, NULL, true);
    json_add_object(root, "none");
    return root;
}

static void there_are_three_layouts(void **state) {
    assert_string_equal(printed(nested_sample(), 0),
                        "{\"step\": 1, \"nodes\": [{\"shape\": [2, 3]}, true], \"none\": {}}\n");
    assert_string_equal(printed(nested_sample(), 2), "{\n"
                                                     "  \"step\": 1,\n"
                                                     "  \"nodes\": [\n"
                                                     "    {\"shape\": [2, 3]},\n"
                                                     "    true\n"
                                                     "  ],\n"
                                                     "  \"none\": {}\n"
                                                     "}\n");
    Text text = {0};
    JsonTree *tree = nested_sample();
    json_print_compact(&text, tree);
    assert_string_equal(text.data, "{\"step\":1,\"nodes\":[{\"shape\":[2,3]},true],\"none\":{}}");
    json_free(tree);
    text_free(&text);
}

static void strings_and_keys_are_left_alone(void **state) {
    static const char *const awkward[] = {"a,b:c", "\",[{", "\\", "\\\",", "}]\n\t\x01", "", "caf\xc3\xa9"};
    JsonTree *tree = json_new_object();
    for (int i = 0; i < COUNT_OF(awkward); i++) json_add_string(tree, awkward[i], awkward[i]);
    const Json *back = parsed(printed(tree, 1));
    assert_int_equal(back->count, COUNT_OF(awkward));
    for (int i = 0; i < COUNT_OF(awkward); i++)
        assert_string_equal(json_get_string(back, awkward[i]), awkward[i]);
}

static void a_lone_string_is_quoted(void **state) {
    Text text = {0};
    json_print_string(&text, "a \"b\"\n");
    assert_string_equal(text.data, "\"a \\\"b\\\"\\n\"");
    text_free(&text);
}

static void numbers_are_exact_and_short(void **state) {
    JsonTree *tree = json_new_list();
    json_add_integer(tree, NULL, INT64_MAX);
    json_add_integer(tree, NULL, INT64_MIN);
    json_add_f32(tree, NULL, 0.1F);
    json_add_f32(tree, NULL, nextafterf(1000, 2000));
    json_add_double(tree, NULL, 0.1 + 0.2);
    json_add_double(tree, NULL, 12);
    assert_string_equal(
        printed(tree, 0),
        "[9223372036854775807, -9223372036854775808, 0.1, 1000.00006, 0.30000000000000004, 12]\n");
}

static void what_is_not_finite_is_null(void **state) {
    JsonTree *tree = json_new_list();
    json_add_double(tree, NULL, NAN);
    json_add_double(tree, NULL, -INFINITY);
    json_add_f32(tree, NULL, NAN);
    json_add_f32(tree, NULL, 2.0 * FLT_MAX);
    assert_string_equal(printed(tree, 0), "[null, null, null, null]\n");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(there_are_three_layouts),    cmocka_unit_test(strings_and_keys_are_left_alone),
        cmocka_unit_test(a_lone_string_is_quoted),    cmocka_unit_test(numbers_are_exact_and_short),
        cmocka_unit_test(what_is_not_finite_is_null),
    };
    return RUN_TESTS(tests);
}
