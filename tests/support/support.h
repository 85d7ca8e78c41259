// What the tests share. Each test program works in a temporary folder of its own.
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/files.h"
#include "engine/engine.h"
#include "runtime/files/tensor_file.h"

enum { EXIT_SKIPPED = 77 };

// Freed when the test program ends.
extern Arena test_arena;
#define FORMAT(...) arena_format(&test_arena, __VA_ARGS__)

int enter_scratch_folder(void **state);
int leave_scratch_folder(void **state);
#define RUN_TESTS(tests) cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder)

// If so, it says that the test program is skipped.
bool lacks_mpi(void);

// Fails with the error's message.
#define EXPECT(succeeded, error) ((succeeded) ? (void)0 : fail_test((error)->message))
_Noreturn void fail_test(const char *message);
void expect_contains(const char *text, const char *part);
void expect_near(double got, double want, double tolerance);

// Writes JSON given with single quotes, and returns the path.
const char *write_json(const char *path, const char *text);
const char *read_text(const char *path);
// The files of the checkout that match, of which there must be some.
Strings find_sources(const char *pattern);

// Runs a shell command in which `tpcc` is the program under test. Returns all that it printed.
PRINTF_LIKE(2) const char *shell(int expected_status, const char *format, ...);

typedef struct {
    const char *name;
    DType dtype;
    Shape shape;
    const double *values;
} TestTensor;

#define VALUES(...) ((const double[]){__VA_ARGS__})
#define WRITE_TENSORS(path, ...)                                                                             \
    write_tensors(path, (TestTensor[]){__VA_ARGS__}, COUNT_OF(((TestTensor[]){__VA_ARGS__})))
void write_tensors(const char *path, const TestTensor *tensors, int count);
TestTensor read_tensor(const char *path, const char *name);
Strings tensor_names(const char *path);
// `count` seeded values: whole ones below `bound`, or real ones from -1 to 1 if `bound` is 0.
double *random_values(int64_t count, int64_t bound, uint64_t seed);

// Relative L2 error, with `floor` as the scale of a tensor that is about zero. A NaN or infinity that only
// one side has makes it infinite.
double relative_error(const double *got, const double *want, int64_t count, double floor);
double root_mean_square(const double *values, int64_t count);
void expect_tensor(const char *path, TestTensor want, double tolerance);

// A key's value on each line of a training log, or NaN where the line lacks it.
double *log_column(const char *path, const char *key, int expected_lines);
// A number in the JSON object that a command printed.
double json_figure(const char *text, const char *key);
