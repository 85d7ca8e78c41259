// The store of choices: in the cache, in a checkpoint's notes, and between ranks.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/choices.h"
#include "support/support.h"

static const char *program;
static const ChoiceKey first = {"card; library 1; first"}, second = {"card; library 1; second"};

static void a_later_run_finds_a_choice_in_the_cache(void **state) {
    setenv("TPCC_CACHE_DIR", "later", 1);
    Choices one = {0}, other = {0};
    assert_int_equal(choices_find(&one, &first), -1);
    choices_keep(&one, &first, 3, (Sink){0});
    assert_int_equal(choices_find(&other, &first), 3);
    assert_int_equal(choices_find(&other, &second), -1);
    arena_free(&one.arena);
    arena_free(&other.arena);
}

static void count_warning(void *count, const char *text) {
    expect_contains(text, "may choose other kernels");
    ++*(int *)count;
}

static void without_a_cache_choices_last_for_the_run_and_it_warns_once(void **state) {
    setenv("TPCC_CACHE_DIR", FORMAT("%s/inside", write_json("a-file", "")), 1);
    Choices choices = {0};
    int warnings = 0;
    choices_keep(&choices, &second, 2, (Sink){count_warning, &warnings});
    choices_keep(&choices, &first, 1, (Sink){count_warning, &warnings});
    assert_int_equal(warnings, 1);
    assert_int_equal(choices_find(&choices, &first), 1);
    assert_int_equal(choices_find(&choices, &second), 2);
    arena_free(&choices.arena);
}

static void a_checkpoint_wins_for_its_run_and_odd_notes_are_passed_over(void **state) {
    setenv("TPCC_CACHE_DIR", "resumed", 1);
    Error error = {0};
    const char *notes = FORMAT("{'step': '4', 'choice/%s': '5', 'choice/a': '-1', 'choice/b': '1x', "
                               "'choice/c': '', 'choice/d': 1, 'choice/%0*d': '1'}",
                               first.text, CHOICE_KEY_BYTES, 0);
    const Json *metadata = json_read(&test_arena, write_json("notes.json", notes), &error);
    EXPECT(metadata, &error);
    Choices choices = {0};
    choices_keep(&choices, &first, 1, (Sink){0});
    assert_true(choices_adopt(&choices, metadata));
    assert_false(choices_adopt(&choices, metadata));
    assert_int_equal(choices.made.count, 1);
    assert_int_equal(choices_find(&choices, &first), 5);
    assert_int_equal(choice_in_cache(&first), 1);
    arena_free(&choices.arena);
}

// Each has a cache of its own, as on three hosts. Only the last two share the second shape.
static int act_as_a_rank(void) {
    static const int64_t firsts[] = {2, 1, 1}, seconds[] = {-1, 4, 3};
    Error error = {0};
    Mesh mesh = {.dp = 3, .rank = find_task().rank};
    setenv("TPCC_CACHE_DIR", FORMAT("host%d", mesh.rank), 1);
    Ranks *ranks = ranks_join(mesh, 60, &error);
    Choices choices = {0};
    choices_keep(&choices, &first, firsts[mesh.rank], (Sink){0});
    if (seconds[mesh.rank] >= 0) choices_keep(&choices, &second, seconds[mesh.rank], (Sink){0});
    bool changed;
    if (!ranks || !choices_agree(&choices, ranks, (Sink){0}, &changed, &error)) return 1;
    printf("rank %d: %" PRId64 " and %" PRId64 ", cached %" PRId64 "\n", mesh.rank,
           choices_find(&choices, &first), choices_find(&choices, &second), choice_in_cache(&first));
    printf("rank %d %s\n", mesh.rank, changed ? "gave way" : "kept its own");
    ranks_leave(ranks, true);
    arena_free(&choices.arena);
    arena_free(&test_arena);
    return 0;
}

static void ranks_with_uneven_shapes_agree_on_the_safest(void **state) {
    if (lacks_mpi()) skip();
    const char *out = shell(0, "mpirun --allow-run-as-root --oversubscribe -n 3 %s --rank", program);
    for (int rank = 0; rank < 3; rank++) {
        expect_contains(out, FORMAT("rank %d: 1 and 3, cached 1", rank));
        expect_contains(out, FORMAT("rank %d %s", rank, rank < 2 ? "gave way" : "kept its own"));
    }
}

int main(int count, char **arguments) {
    if (count > 1) return act_as_a_rank();
    program = path_resolve(&test_arena, arguments[0]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_later_run_finds_a_choice_in_the_cache),
        cmocka_unit_test(without_a_cache_choices_last_for_the_run_and_it_warns_once),
        cmocka_unit_test(a_checkpoint_wins_for_its_run_and_odd_notes_are_passed_over),
        cmocka_unit_test(ranks_with_uneven_shapes_agree_on_the_safest),
    };
    return RUN_TESTS(tests);
}
