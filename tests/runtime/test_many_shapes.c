// One engine that meets many shapes.
#include <dirent.h>

#include "support/support.h"

static int open_files(void) {
    DIR *folder = opendir("/proc/self/fd");
    if (!folder) fail_test("cannot list the open files");
    int count = 0;
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

// Each program has a kernel of its own, so one that was taken for another would give the wrong sum.
static void a_shape_keeps_no_file_open(void **state) {
    write_json(
        "m.json",
        "{'tpcc': 1, 'dims': {'N': 2}, 'nodes': [{'out': 'all', 'op': 'arange', 'end': 'N', 'dtype': 'f32'},"
        "{'out': 'y', 'op': 'sum', 'in': ['all']}], 'outputs': ['y']}");
    Error error = {0};
    Engine engine;
    EXPECT(engine_open(&engine, &(EngineOptions){"m.json", .target = "cpu", .threads = 1, .will_run = true},
                       &error),
           &error);
    int before = open_files();
    static const int sizes[] = {2, 3, 4, 2, 3};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        Request request = {GOAL_FORWARD};
        VEC_PUSH(&test_arena, request.bound, (DimSetting){"N", FORMAT("%d", sizes[i])});
        Executable *executable = engine_load(&engine, &request, &error);
        EXPECT(executable && engine_step(&engine, executable, &(StepSettings){0}, &error), &error);
        expect_near(executable_scalar(executable, 0), sizes[i] * (sizes[i] - 1) / 2.0, 0);
        assert_int_equal(open_files(), before);
    }
    engine_close(&engine);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_shape_keeps_no_file_open)};
    return RUN_TESTS(tests);
}
